"""Sessions that wait with the libraries loaded, and give each candidate a fork of its own."""

import asyncio
import contextlib
import math
import re
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic import BaseModel

from kernel_pool import AsyncPool, AsyncSession, Policy, sdk

from .. import search

_INSIDE = f"{__package__}.inside"
_NOISY = {"antigravity", "this"}  # to import them is to run them
_GRACE = 3  # seconds


class Forked(BaseModel):
    answer: Any = None
    ended: int | str | None = None
    """The fork's exit code, or what became of its worker. None if the time was up."""
    clean: bool = False


class Workers:
    """Each has a sandbox to itself, so a candidate shares its limits with no other."""

    def __init__(self, pool: AsyncPool, policy: Policy, count: int, codes: Sequence[str]) -> None:
        """What the `codes` import is loaded ahead, if it is safe to fork."""
        self._pool, self._policy, self._codes = pool, policy, codes
        named = re.findall(r"(?m)^(?:import|from) +([\w.]+)", "\n".join(codes))
        standard = sys.stdlib_module_names - _NOISY
        self._modules = [name for name in named if name.partition(".")[0] in standard]
        self._idle: list[AsyncSession] = []
        self._free = asyncio.Semaphore(count)

    async def measure(self, order: dict[str, Any], limit: float) -> Forked:
        """A worker in which anything is left, or that does not answer, is not used again."""
        async with self.worker() as worker:
            running = asyncio.create_task(_measured(worker, order, limit))
            found = Forked()
            try:
                await asyncio.wait([running], timeout=limit + _GRACE)
                if running.done():
                    found = running.result()
            finally:
                if not found.clean:
                    running.add_done_callback(lambda task: task.cancelled() or task.exception())
                    await worker.close()
            return found

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator[AsyncSession]:
        async with self._free:
            session = await self._take()
            try:
                yield session
            finally:
                self._idle.append(session)

    async def close(self) -> None:
        """Close the idle workers. Later candidates get new ones."""
        idle, self._idle = self._idle, []
        await asyncio.gather(*(session.close() for session in idle))

    async def _take(self) -> AsyncSession:
        while self._idle:
            session = self._idle.pop()
            if not (session.closed or sdk.Details(session).kernel_died):
                return session
            await session.close()
        session = await sdk.session_for(self._pool, self._policy, self._codes)
        try:
            await session.pin()
            inside = await sdk.load(session, _INSIDE)
            await inside.call("scoring.prepare", self._modules)
            if self._policy.workdir:  # which only tests need
                await search.preload(session)
            else:
                has_mounts = sdk.Details(session).sandbox not in ("process", "none")
                await inside.call("forks.prepare", has_mounts)
        except BaseException:
            await session.close()
            raise
        return session


async def _measured(worker: AsyncSession, order: dict[str, Any], limit: float) -> Forked:
    try:
        inside = await sdk.load(worker, _INSIDE)
        return await inside.call("forks.run", order, limit, shape=Forked, timeout=math.inf)
    except sdk.NoAnswer as error:
        return Forked(ended=str(error))
