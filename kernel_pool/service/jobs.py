"""Cells that go on while their client is away, and are kept for it to come back to."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
from typing import Any

from ..errors import KernelPoolError
from ..result import Output, Result
from ..session.run import Request, time_limit
from .hosted import Hosted
from .refusals import Forbidden, NotFound
from .sessions import Sessions

log = logging.getLogger("kernel_pool")

KEPT_FOR = 900
_MOST = 1000
_MOST_SIZE = 128 << 20


def within_limit(hosted: Hosted, timeout: float | None) -> float | None:
    """A client's timeout cannot be longer than the session's."""
    most = hosted.live.policy.timeout
    if most and timeout and timeout > most:
        raise Forbidden(f"this timeout would loosen the session's policy; ask for {most:g} at most")
    return time_limit(timeout, hosted.live.policy)


class Job:
    def __init__(self, id: str, hosted: Hosted, code: str, request: Request, once: bool) -> None:
        """With `once`, its session is there for this cell alone."""
        self.id, self.hosted, self.once = id, hosted, once
        self.outputs: list[Output] = []
        self.outcome: Result | KernelPoolError | None = None
        self.began = time.monotonic()
        self.ended: float | None = None
        self.size = 0
        self.collected = False
        self.reader: Any = None
        """For a door to note how far its client has read."""
        self._news = asyncio.Event()
        hosted.jobs.append(self)
        request = dataclasses.replace(request, on_output=self._add)
        self.task = asyncio.create_task(hosted.run(hosted.live, code, request))
        self.task.add_done_callback(self._finish)

    @property
    def has_begun(self) -> bool:
        return self.hosted.live._holder is self.task

    async def wait(self, seconds: float | None, outputs_seen: int | None = None) -> None:
        """Until it ends, or has more outputs than were seen."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.ended and (
                    outputs_seen is None or len(self.outputs) <= outputs_seen
                ):
                    self._news.clear()
                    await self._news.wait()

    def result(self) -> Result | None:
        """None while it runs. It raises if the platform failed."""
        self.collected = self.outcome is not None
        if isinstance(self.outcome, KernelPoolError):
            raise self.outcome
        return self.outcome

    def stop(self) -> None:
        """As at a timeout. One that is still in the queue never runs."""
        if self.has_begun:
            self.hosted.live._state.interrupt(insist=True)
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
            sandbox = self.hosted.live._state.main.kernel.sandbox
            why = "it was stopped before it began"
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
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._jobs: dict[tuple[str, str], Job] = {}  # by owner and id; the oldest is first

    def start(
        self, hosted: Hosted, code: str, request: Request, *, once: bool, owner: str, id: str = ""
    ) -> Job:
        try:
            hosted.use()
            request = dataclasses.replace(request, timeout=within_limit(hosted, request.timeout))
        except KernelPoolError:
            if once:
                self._sessions.close(hosted)
            raise
        job = Job(id or os.urandom(6).hex(), hosted, code, request, once)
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
        """Its client has gone for good. Cells in sessions are their sessions' concern."""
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
