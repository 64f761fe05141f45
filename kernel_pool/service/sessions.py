"""The sessions of a server: found by id or name, bounded, and closed when idle."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable

from ..errors import InvalidRequest, KernelPoolError, PoolBusy
from ..policy import Policy
from ..pool.pool import AsyncPool, check_same
from ..session.session import AsyncSession
from ..tasks import Tasks
from .hosted import Hosted
from .names import Names
from .recent import Recent
from .refusals import Draining, NotFound
from .tightening import tightened

_ID = re.compile(r"[0-9a-f]{16}")
_FOR_A_CLOSE = 5  # seconds that a new session waits for the place of one that is closing
_CULLED_KEPT = 1000
_LOST = "ended when its server stopped or found it idle, and its state is lost"


class Sessions:
    def __init__(
        self, pool: AsyncPool, names: Names, idle_timeout: float | None, allow_packages: bool
    ) -> None:
        self.pool, self.idle_timeout, self.allow_packages = pool, idle_timeout, allow_packages
        self.names, self.recent = names, Recent()
        self.draining = False
        self.culled = 0
        self._hosted: dict[str, Hosted] = {}
        self._culled: dict[str, None] = {}  # their ids and names
        self._ending = Tasks()

    def all(self) -> list[Hosted]:
        return [*self._hosted.values()]

    def get(self, key: str) -> Hosted | None:
        """By id, or else by name."""
        named = (each for each in self._hosted.values() if each.live.name == key)
        return self._hosted.get(key) or next(named, None)

    def find(self, key: str) -> Hosted:
        if found := self.get(key):
            return found
        why, hint = _LOST if self.names.is_lost(key) else "is not open", ""
        if _ID.fullmatch(key):
            why += ": if it was closed, or the server has restarted, its state is lost"
            hint = ", with a name that is not 16 hex digits"
        why = self._why_culled() if key in self._culled else why
        raise NotFound(f"the session {key[:128]!r} {why}; open another{hint}")

    async def open(
        self, language: str | None, name: str | None = None, asked: Policy | None = None
    ) -> Hosted:
        """A new session, or the live one of that name or id."""
        policy = asked and tightened(self.pool.policy, asked, self.allow_packages)
        if name is not None and _ID.fullmatch(name):
            check_same((found := self.find(name)).live, language, policy)
            return found
        return await self._host(
            lambda wait: self.pool.session(language, name=name, policy=policy, timeout=wait), name
        )

    async def fork(self, parent: Hosted, name: str | None, **how: bool) -> Hosted:
        if name is not None and _ID.fullmatch(name):
            raise InvalidRequest(f"{name!r} looks like a session's id; choose another name")
        live = parent.use()
        return await self._host(lambda wait: live.fork(name=name, timeout=wait, **how), name)

    def close(self, hosted: Hosted) -> Awaitable[None]:
        """Its name is free at once. Await this to know that its processes are gone."""
        hosted.live._state.why_closed = NotFound, "the session has been closed; open another"
        closing = hosted.live._begin_closing()
        if self._hosted.pop(hosted.live.id, None):
            self.names.forget(hosted.live.name)
            self._ending.start(hosted.end())
        return closing

    def check_open(self) -> None:
        if error := self.why_closed():
            raise error

    def why_closed(self) -> Draining | None:
        return Draining("the server is stopping, and takes no more work") if self.draining else None

    async def cull_forever(self) -> None:
        while self.idle_timeout:
            await asyncio.sleep(min(self.idle_timeout / 4, 30))
            for each in self.all():
                if each.busy or each.watched or each.live.pinned:
                    each.last_used = time.time()
                elif time.time() - each.last_used > self.idle_timeout:
                    self._cull(each)

    def begin_draining(self) -> None:
        """The next server may start before this one has ended."""
        self.draining = True
        for each in self.all():
            self.names.lose(each.live.name)

    async def close_all(self) -> None:
        self.draining = True
        for each in self.all():
            self.names.let_go(each.live.name)
            self.close(each)
        await self._ending.wait()

    async def _host(
        self, start: Callable[[float], Awaitable[AsyncSession]], name: str | None
    ) -> Hosted:
        self.check_open()
        if name is not None and not (
            0 < len(name) <= 128 and name.isprintable() and "/" not in name
        ):
            raise InvalidRequest("a session's name has 1 to 128 printable characters, and no '/'")
        registry = self.pool._registry
        leaving = sum(each.closed for each in registry.sessions.values())
        try:
            live = await start(_FOR_A_CLOSE if leaving > registry.admission.waiting else 0)
        except PoolBusy:
            raise PoolBusy(
                f"all {self.pool.max_sessions} sessions are in use; close one, try again later, "
                "or raise the server's --max-sessions"
            ) from None
        if live.id not in self._hosted:
            self._hosted[live.id] = Hosted(live, self)
            if name is not None:
                self._take_name(name, self._hosted[live.id])
        self._hosted[live.id].last_used = time.time()
        return self._hosted[live.id]

    def _take_name(self, name: str, hosted: Hosted) -> None:
        try:
            why = self.names.take(name) and _LOST
        except KernelPoolError:
            self.close(hosted)
            raise
        if name in self._culled:
            del self._culled[name]
            why = self._why_culled()
        if why and hosted.live.parent is None:
            hosted.live._state.main.loss = f"An earlier session of this name {why}"

    def _cull(self, hosted: Hosted) -> None:
        self.culled += 1
        self._culled |= dict.fromkeys(filter(None, (hosted.live.id, hosted.live.name)))
        while len(self._culled) > _CULLED_KEPT:
            del self._culled[next(iter(self._culled))]
        self.names.let_go(hosted.live.name)
        self.close(hosted)

    def _why_culled(self) -> str:
        return f"was closed after {self.idle_timeout:g} s idle, and its state is lost"
