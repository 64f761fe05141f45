"""A session of a server, which any door may reach and any number of front ends may watch."""

import asyncio
import time
from typing import TYPE_CHECKING, Protocol

from ..checkpoints import Checkpoint
from ..denials import Flag
from ..errors import InvalidRequest, PoolBusy
from ..jupyter.bridge import Bridge
from ..kernels.events import Message
from ..result import Result
from ..session import AsyncSession

if TYPE_CHECKING:
    from .sessions import Sessions

MAX_CALLS = 64
_CHECKPOINTS_KEPT = 256


class Audience(Protocol):
    @property
    def connections(self) -> int: ...

    def publish(self, message: Message) -> None: ...

    def dismiss(self) -> None:
        """The session has closed."""


class Hosted(Bridge):
    def __init__(self, live: AsyncSession, sessions: "Sessions") -> None:
        super().__init__(live._engine.language, self._publish)
        self.live = live
        self.audiences: list[Audience] = []
        self.last_used = time.time()
        self.calls = 0
        """Those that have been accepted, and may not have reached the session's queue."""
        self.added: set[str] = set()
        """The packages that joined it after its start."""
        self._sessions = sessions
        self._checkpoints: dict[int, Checkpoint] = {}
        self._attach(live)

    @property
    def busy(self) -> bool:
        return bool(self.live._queued or self.calls or self.has_work)

    @property
    def watched(self) -> bool:
        return any(each.connections for each in self.audiences)

    async def session(self) -> AsyncSession:
        self._sessions.check_open()
        self.last_used = time.time()
        return self.live

    def use(self) -> AsyncSession:
        """For a call that has to wait for its turn."""
        self._sessions.check_open()
        if max(self.live._queued, self.calls) >= MAX_CALLS:
            raise PoolBusy(f"{MAX_CALLS} calls are waiting for this session; let them finish")
        self.last_used = time.time()
        return self.live

    def after_cell(self, code: str, result: Result, denied: tuple[Flag, ...]) -> str:
        self.last_used = time.time()
        self._sessions.recent.add(self.live, code, result)
        return ""

    async def restart(self) -> None:
        self.drop_queued()
        await self.live.restart()
        self._count = 0

    async def checkpoint(self, replay: bool) -> Checkpoint:
        made = await self.use().checkpoint(replay=replay)
        self._checkpoints[made.number] = made
        if len(self._checkpoints) > _CHECKPOINTS_KEPT:
            self._checkpoints.pop(next(iter(self._checkpoints))).release()
        return made

    def find_checkpoint(self, number: int | None) -> Checkpoint:
        """None is the latest."""
        number = max(self._checkpoints, default=0) if number is None else number
        if found := self._checkpoints.get(number):
            return found
        known = ", ".join(map(str, [*self._checkpoints][-16:]))
        remedy = f"use one of {known}" if known else "make one first"
        raise InvalidRequest(f"this session has no such checkpoint; {remedy}")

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
