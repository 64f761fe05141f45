"""`Service`: the sessions of a server, and the cells that run on while their client is away."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from ..errors import KernelPoolError
from ..pool.pool import AsyncPool
from ..result import Output, Result
from ..session.run import OnOutput, Request
from ..tasks import Tasks
from .names import Names
from .refusals import NotFound, within_limit
from .sessions import Hosted, Sessions

log = logging.getLogger("kernel_pool")

KEPT_FOR = 900
_MOST = 1000
_MOST_SIZE = 128 << 20

_TO_COLLECT = 1  # seconds that a server which is stopping gives a client to fetch a result

Work = Callable[[OnOutput], Coroutine[Any, Any, Result]]


class Job:
    """A cell, or a notebook, that runs on while its client is away."""

    def __init__(self, id: str, hosted: Hosted, work: Work, once: bool) -> None:
        """With `once`, the session was opened for this cell alone, and closes after it."""
        self.id, self.hosted, self.once = id, hosted, once
        self.outputs: list[Output] = []
        self.outcome: Result | KernelPoolError | None = None
        self.began = time.monotonic()
        self.ended: float | None = None
        self.size = 0
        self.collected = False
        self.reader: Any = None
        """Where the MCP server notes how far its client has read."""
        self._news = asyncio.Event()
        hosted.jobs.append(self)
        self.task = asyncio.create_task(work(self._add))
        self.task.add_done_callback(self._finish)

    @property
    def has_begun(self) -> bool:
        return self.hosted.control.has_turn(self.task)

    async def wait(self, seconds: float | None, outputs_seen: int | None = None) -> None:
        """Wait until the cell ends, or has more outputs than were seen."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.ended and (
                    outputs_seen is None or len(self.outputs) <= outputs_seen
                ):
                    self._news.clear()
                    await self._news.wait()

    def result(self) -> Result | None:
        """The cell's result, or None while it runs. Raises if the platform failed."""
        self.collected = self.outcome is not None
        if isinstance(self.outcome, KernelPoolError):
            raise self.outcome
        return self.outcome

    def stop(self) -> None:
        """Stop the cell as a timeout would. A cell that is still in the queue never runs."""
        if self.has_begun:
            self.hosted.control.interrupt(insist=True)
        else:
            self.task.cancel()

    def _add(self, output: Output) -> None:
        self.outputs.append(output)
        parts = output.get("data", output).values()
        self.size += 200 + sum(len(part if isinstance(part, str) else str(part)) for part in parts)
        self._news.set()

    def _finish(self, task: asyncio.Task[Result]) -> None:
        self.hosted.jobs.remove(self)
        if task.cancelled():
            sandbox = self.hosted.control.kernel.sandbox
            why = "the cell was stopped before it began"
            self.outcome = Result(status="interrupted", message=why, exit_code=1, sandbox=sandbox)
        elif (error := task.exception()) is None:
            self.outcome = task.result()
        elif isinstance(error, KernelPoolError):
            self.outcome = error
        else:
            log.error("kpool: a cell failed in the server", exc_info=error)
            self.outcome = KernelPoolError(f"the server failed with {type(error).__name__}")
        self.ended = time.monotonic()
        self._news.set()


class Jobs:
    """The jobs of a server, which are kept for a while for their clients to come back to."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._jobs: dict[tuple[str, str], Job] = {}  # by owner and id; the oldest is first

    def start(
        self, hosted: Hosted, code: str, request: Request, *, once: bool, owner: str, id: str = ""
    ) -> Job:
        try:
            hosted.use()
            request = dataclasses.replace(
                request, timeout=within_limit(hosted.live.policy, request.timeout)
            )
        except KernelPoolError:
            if once:
                self._sessions.close(hosted)
            raise

        def work(on_output: OnOutput) -> Coroutine[Any, Any, Result]:
            return hosted.run(code, dataclasses.replace(request, on_output=on_output))

        return self.begin(hosted, work, once=once, owner=owner, id=id)

    def begin(self, hosted: Hosted, work: Work, *, once: bool, owner: str, id: str = "") -> Job:
        job = Job(id or os.urandom(6).hex(), hosted, work, once)
        self._jobs[owner, job.id] = job
        job.task.add_done_callback(lambda _: self._after(job))
        return job

    def get(self, owner: str, id: str) -> Job | None:
        return self._jobs.get((owner, id))

    def find(self, owner: str, id: str) -> Job:
        if job := self.get(owner, id):
            return job
        raise NotFound(
            f"no cell has the handle {id[:80]!r}; one is kept for at most {KEPT_FOR // 60} minutes "
            "after its end"
        )

    def forget(self, owner: str, job: Job) -> None:
        self._jobs.pop((owner, job.id), None)

    def abandon(self, owner: str) -> None:
        """Stop the one-off cells of a client that has gone for good, by closing their sessions."""
        for (whose, _), job in self._jobs.items():
            if whose == owner and job.once and not job.ended:
                self._sessions.close(job.hosted)

    def awaiting_collection(self, within: float) -> bool:
        """Whether a client may be just about to fetch a result."""
        since = time.monotonic() - within
        return any(not job.collected and (job.ended or 0) > since for job in self._jobs.values())

    def _after(self, job: Job) -> None:
        if job.once:
            self._sessions.close(job.hosted)
        ended = [(key, each) for key, each in self._jobs.items() if each.ended and each is not job]
        count, size = len(ended), sum(each.size for _, each in ended)
        # Those that nobody has read go last.
        for key, each in sorted(ended, key=lambda pair: not pair[1].collected):
            if (
                count >= _MOST
                or size > _MOST_SIZE
                or time.monotonic() - (each.ended or 0) > KEPT_FOR
            ):
                del self._jobs[key]
                count, size = count - 1, size - each.size


@dataclass(frozen=True)
class Service:
    sessions: Sessions
    jobs: Jobs

    async def drain(self, seconds: float) -> None:
        """Take no more work, and wait for what has been accepted."""
        self.sessions.begin_draining()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._is_working():
                    await asyncio.sleep(0.02)

    def _is_working(self) -> bool:
        busy = any(each.busy for each in self.sessions.all())
        return busy or self.jobs.awaiting_collection(_TO_COLLECT)


@contextlib.asynccontextmanager
async def running(
    pool: AsyncPool, idle_timeout: float | None, allow_packages: bool, port: int | None = None
) -> AsyncIterator[Service]:
    sessions, tasks = Sessions(pool, Names(port), idle_timeout, allow_packages), Tasks()
    async with pool:
        tasks.start(sessions.cull_forever())
        try:
            yield Service(sessions, Jobs(sessions))
        finally:
            tasks.cancel()
            await sessions.close_all()
            await tasks.wait()
