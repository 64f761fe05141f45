"""Bounds the number of open sessions, and serves those who wait in order."""

import asyncio
from collections import deque

from ..errors import Closed, PoolBusy

MAX_WAITING = 10_000


class Admission:
    def __init__(self, places: int) -> None:
        self._places = places
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @property
    def taken(self) -> int:
        return self._taken

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def enter(self, timeout: float | None) -> None:
        if self._taken < self._places:
            self._taken += 1
            return
        busy = f"all {self._places} sessions are in use"
        if len(self._waiting) >= MAX_WAITING:
            raise PoolBusy(f"{busy} and {MAX_WAITING:,} callers are waiting; raise max_sessions")
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            async with asyncio.timeout(timeout):
                await turn
        except BaseException as error:
            if turn in self._waiting:
                self._waiting.remove(turn)
            elif not turn.cancelled() and not turn.exception():
                self.leave()  # the place came just as the caller gave up
            if isinstance(error, TimeoutError):
                remedy = "close some, or raise max_sessions or timeout"
                raise PoolBusy(f"{busy} and none came free in {timeout:g} s; {remedy}") from None
            raise

    def leave(self) -> None:
        """Give up a place. It goes straight to the next in line, so a newcomer cannot take it
        first.
        """
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                return
        self._taken -= 1

    def close(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_exception(Closed("the pool was closed while this call waited"))
