"""Sessions that wait with the libraries loaded, and give each candidate a fork of its own."""

import asyncio
import contextlib
import math
import re
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from kernel_pool import AsyncPool, AsyncSession, Policy, Result, sdk
from kernel_pool.kernels.family import Preload
from kernel_pool.kernels.languages import PYTHON
from kernel_pool.runner import imports, preloads, probes
from kernel_pool.session.session import QUEUE_TIMEOUT

from .. import sending
from ..search import child

_NOISY = {"antigravity", "this"}  # to import them is to run them
_GRACE = 3  # seconds


class Forked(BaseModel):
    answer: str = ""
    ended: int | str | None = None
    """The fork's exit code, or what became of its worker. None if the time was up."""
    clean: bool = False


class Workers:
    """Each has a sandbox to itself, so a candidate shares its limits with no other."""

    def __init__(self, pool: AsyncPool, policy: Policy, count: int, codes: Sequence[str]) -> None:
        """What the `codes` import is loaded ahead, if it is safe to fork."""
        self._pool, self._policy = pool, policy
        found = frozenset().union(*(imports.preloadable([code]) for code in codes))
        self._libraries = tuple(name for name in imports.SAFE_TO_FORK if name in found)
        named = re.findall(r"(?m)^(?:import|from) +([\w.]+)", "\n".join(codes))
        standard = sys.stdlib_module_names - _NOISY
        self._modules = [name for name in named if name.partition(".")[0] in standard]
        self._preload: Preload | None = None
        self._idle: list[tuple[AsyncSession, Any]] = []
        self._free = asyncio.Semaphore(count)
        self._scoring = self._forks = ""

    async def measure(self, order: dict[str, Any], limit: float) -> Forked:
        """A worker in which anything is left, or that does not answer, serves no other."""
        async with self.worker() as worker:
            call = f"{self._forks}.run({self._scoring}.measure, {order!r}, {limit})"
            running = asyncio.create_task(sdk.run_hidden(worker, call, timeout=math.inf))
            found = Forked()
            try:
                await asyncio.wait([running], timeout=limit + _GRACE)
                if running.done():
                    found = _read(running.result())
            finally:
                if not found.clean:
                    running.add_done_callback(lambda task: task.cancelled() or task.exception())
                    await worker.close()
            return found

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator[AsyncSession]:
        async with self._free:
            session, kernel = await self._take()
            try:
                yield session
            finally:
                self._idle.append((session, kernel))

    async def close(self) -> None:
        """Those that are needed after this are new."""
        idle, self._idle = self._idle, []
        await asyncio.gather(*(session.close() for session, _ in idle))

    async def _take(self) -> tuple[AsyncSession, Any]:
        while self._idle:
            session, kernel = self._idle.pop()
            if not (session.closed or kernel.exited) and session._state.main.kernel is kernel:
                return session, kernel
            await session.close()
        if self._preload is None:
            stages = (self._libraries,) if self._libraries else ()
            self._preload = await preloads.usable(self._pool._launcher, self._policy, stages)
        session = await self._pool._open(
            PYTHON, self._policy, QUEUE_TIMEOUT, notebook_preload=self._preload
        )
        try:
            await session.pin()
            self._forks = await sending.installed(session, "evolution/inside/forks")
            self._scoring = await sending.installed(session, "evolution/inside/scoring")
            await probes.tell(session, f"{self._scoring}.prepare({self._modules!r})")
            if self._policy.workdir:  # which only tests need
                await child.preload(session)
            else:
                has_mounts = sdk.Details(session).sandbox not in ("process", "none")
                await probes.tell(session, f"{self._forks}.prepare({has_mounts})")
        except BaseException:
            await session.close()
            raise
        return session, session._state.main.kernel


def _read(result: Result) -> Forked:
    try:
        return Forked.model_validate_json(result.stdout if result.ok else "")
    except ValidationError:
        return Forked(ended=result.message or "its score arrived malformed")
