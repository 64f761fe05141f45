"""A session of a server, which any door may reach and any number of front ends may watch."""

import asyncio
import time
from typing import TYPE_CHECKING, Protocol

from ..errors import KernelPoolError, PoolBusy
from ..inside.protocol import Message
from ..jupyter.bridge import Bridge
from ..result import Result
from ..sandboxes.denials import Flag
from ..session.session import AsyncSession

if TYPE_CHECKING:
    from .jobs import Job
    from .sessions import Sessions

MAX_CALLS = 64


class Audience(Protocol):
    @property
    def connections(self) -> int: ...

    def publish(self, message: Message) -> None: ...

    def dismiss(self) -> None:
        """The session has closed."""


class Hosted(Bridge):
    def __init__(self, live: AsyncSession, sessions: "Sessions") -> None:
        super().__init__(live._state.main.language, self._publish)
        self.live = live
        self.audiences: list[Audience] = []
        self.last_used = time.time()
        self.jobs: list[Job] = []
        """Its cells from HTTP and MCP that have not ended."""
        self.added: set[str] = set()
        """The packages that joined it after its start."""
        self._sessions = sessions
        self._attach(live)

    @property
    def busy(self) -> bool:
        return bool(self.live._queued or self.jobs or self.has_work)

    @property
    def watched(self) -> bool:
        return any(each.connections for each in self.audiences)

    async def session(self) -> AsyncSession:
        self.last_used = time.time()
        return self.live

    def why_refuse(self) -> KernelPoolError | None:
        return self._sessions.why_closed() or super().why_refuse()

    def use(self) -> AsyncSession:
        """For a call that has to wait for its turn."""
        self._sessions.check_open()
        if max(self.live._queued, len(self.jobs)) >= MAX_CALLS:
            raise PoolBusy(f"{MAX_CALLS} calls are waiting for this session; let them finish")
        self.last_used = time.time()
        return self.live

    def after_cell(self, code: str, result: Result, denied: tuple[Flag, ...]) -> str:
        self.last_used = time.time()
        self._sessions.recent.add(self.live, code, result)
        return ""

    async def restart(self) -> None:
        self.drop_queued()
        for job in self.jobs:
            job.stop()
        await self.live.restart()
        self._count = 0

    async def end(self) -> None:
        """The session is closing. A cell that was running says so before its front ends go."""
        await self.live.close()
        if self._worker:
            self._queue.clear()
            await asyncio.wait([self._worker], timeout=1)
        await self.close()
        self.voice.status("dead", {})
        for each in [*self.audiences]:
            each.dismiss()

    def _publish(self, message: Message) -> None:
        for each in self.audiences:
            each.publish(message)
