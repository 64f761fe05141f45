"""Tracks a pool's open sessions by id and name, limits their number, and evicts idle ones."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..errors import Closed, Evicted, InvalidRequest, PoolBusy
from ..session.monitor import Monitor
from ..session.run import Context
from ..session.session import AsyncSession
from ..tasks import Tasks
from .eviction import Attention

MAX_WAITING = 10_000
_TICK = 0.25
_FIRST_USE = 1.0  # for which a new session is waited for
_REMEASURE = 1.5  # until a sandbox has told what the end of a branch freed
_EVICTED_KEPT = 1000


class Registry:
    def __init__(
        self,
        hooks: Sequence[Any],
        monitor: Monitor,
        max_sessions: int,
        evict_above_mb: float | None,
        undo: int = 0,
    ) -> None:
        """With `evict_above_mb` None, nothing is evicted."""
        self.hooks = hooks
        self.undo = undo
        """How many cells each session can undo."""
        self.sessions: dict[str, AsyncSession] = {}
        """The open sessions, by id."""
        self.admission = Admission(max_sessions)
        self.tasks = Tasks()
        self._monitor = monitor
        self._most, self._most_mb = max_sessions, evict_above_mb
        self._named: dict[str, asyncio.Future[AsyncSession | None]] = {}
        self._attention: Attention[AsyncSession] = Attention()
        self._counted: dict[str, int] = {}  # by session, the calls that `_attention` knows of
        self._evicted: deque[tuple[str, str]] = deque(maxlen=_EVICTED_KEPT)  # (name, why)
        self._ticking: asyncio.TimerHandle | None = None
        self._measured_by = 0.0
        self._closed = False

    async def named(self, name: str) -> AsyncSession | None:
        """The open session of this name. If None, the name is free until the next await."""
        if not isinstance(name, str):
            raise InvalidRequest(f"a session's name must be text, not {type(name).__name__}")
        while name in self._named:  # open, or being opened by another caller
            found = await asyncio.shield(self._named[name])
            if found and not found.closed:
                self._count_uses()
                self._attention.touch(found)
                return found
        return None

    async def open(
        self,
        start: Callable[[], Awaitable[Context]],
        timeout: float | None,
        name: str | None = None,
        ancestors: tuple[str, ...] = (),
    ) -> AsyncSession:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidRequest(f"timeout is {timeout!r}; give seconds to wait, or None")
        if name is None:
            return await self._open(start, timeout, None, ancestors)
        if await self.named(name):
            raise InvalidRequest(f"a session named {name!r} is open; close it, or choose another")
        opening = self._named[name] = asyncio.get_running_loop().create_future()
        try:
            session = await self._open(start, timeout, name, ancestors)
        except BaseException:
            del self._named[name]
            opening.set_result(None)
            raise
        opening.set_result(session)
        return session

    async def adopt(self, context: Context) -> AsyncSession:
        """A session for a fork that is running already."""

        async def start() -> Context:
            return context

        try:
            return await self.open(start, None)
        except BaseException:
            context.state.discard()
            raise

    def release(self, session: AsyncSession) -> asyncio.Task[None]:
        async def release() -> None:
            try:
                await session._end()
            finally:
                del self.sessions[session.id]
                self.admission.leave()

        self._attention.remove(session)
        self._counted.pop(session.id, None)
        if session.name is not None:
            del self._named[session.name]
        return self.tasks.start(release())

    def memory_mb(self) -> float:
        """The memory that all open sessions hold. Branches share a sandbox, which counts once."""
        states = (each._state for each in self.sessions.values() if not each.closed)
        sandboxes = {slot.kernel.supervisor for state in states for slot in state.slots}
        return sum(each.live.memory_mb for each in sandboxes)

    async def close(self) -> None:
        self._closed = True
        self.admission.close()
        if self._ticking:
            self._ticking.cancel()
        await asyncio.gather(*(session.close() for session in list(self.sessions.values())))

    async def _open(
        self,
        start: Callable[[], Awaitable[Context]],
        timeout: float | None,
        name: str | None,
        ancestors: tuple[str, ...],
    ) -> AsyncSession:
        asked = time.perf_counter()
        leaving = self._make_room(wanted=1)
        await self.admission.enter(None if leaving else timeout)
        admitted = time.perf_counter()
        try:
            context = await start()
            if self._closed:
                context.state.discard()
                raise Closed("the pool is closed; make another")
        except BaseException:
            self.admission.leave()
            raise
        main, context.origin.name = context.state.main, name
        for record in [each for each in self._evicted if each[0] == name]:
            self._evicted.remove(record)
            main.loss = None if ancestors else f"An earlier session of this name {record[1]}"
        times, kernel = (admitted - asked, time.perf_counter() - admitted), main.kernel
        self._monitor.opened(context.origin, kernel.sandbox.name, kernel.warm, *times, ancestors)
        session = AsyncSession(context, self, ancestors)
        self.sessions[session.id] = session
        if self._most_mb is not None:
            self._count_uses()
            self._attention.add(session, (*ancestors, session.id))
            self._ticking = self._ticking or asyncio.get_running_loop().call_later(
                _TICK, self._tick
            )
        return session

    def _count_uses(self) -> None:
        """Tell `_attention` of the calls that sessions have had since it was last told."""
        sessions = self.sessions.values() if self._most_mb is not None else ()
        used = [each for each in sessions if each._calls > self._counted.get(each.id, 0)]
        for each in sorted(used, key=lambda each: each._last_used):
            if not each.closed:
                new = each._calls - self._counted.get(each.id, 0)
                self._counted[each.id] = each._calls
                self._attention.touch(each, new, each._last_used)

    def _tick(self) -> None:
        self._ticking = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self._make_room(wanted=0)
        self._free_memory()

    def _make_room(self, wanted: int) -> bool:
        """Evict idle sessions. Returns whether the waiting callers and `wanted` more now fit."""
        if self._most_mb is None:
            return False
        self._count_uses()
        leaving = sum(each.closed for each in self.sessions.values())
        short = self.admission.taken - leaving + self.admission.waiting + wanted - self._most
        why = f"all {self._most} places were taken; pin it, or raise max_sessions"
        return all(self._evict(why, spare=None) for _ in range(short))

    def _free_memory(self) -> None:
        used = self.memory_mb()
        if self._most_mb and used > self._most_mb and time.monotonic() > self._measured_by:
            why = f"the sessions held {used:.0f} MB of {self._most_mb}"
            why += "; pin it, or raise max_memory_mb"
            chosen = self._evict(why, spare=self._attention.active)
            if chosen and chosen._state.main.kernel.supervisor.users > 1:
                self._measured_by = time.monotonic() + _REMEASURE

    def _evict(self, why: str, spare: AsyncSession | None) -> AsyncSession | None:
        settled = time.monotonic() - _FIRST_USE
        idle = (
            each
            for each in self.sessions.values()
            if each._is_idle and each is not spare and (each._calls or each._last_used < settled)
        )
        if chosen := self._attention.least(idle):
            why = f"was evicted while idle, and its state is lost, as {why}"
            shown = "the session" if chosen.name is None else f"the session {chosen.name!r}"
            chosen._state.why_closed = Evicted, f"{shown} {why}"
            if chosen.name is not None:
                self._evicted.append((chosen.name, why))
            self._monitor.evicted(chosen._context.origin, why)
            chosen._begin_closing()
        return chosen


class Admission:
    """Bounds the number of open sessions, and serves those who wait in order."""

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
