"""The life of a server's pool."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ..pool.pool import AsyncPool
from ..tasks import Tasks
from .jobs import Jobs
from .names import Names
from .sessions import Sessions

_TO_COLLECT = 1  # seconds that a server which is stopping gives a client to fetch a result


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
