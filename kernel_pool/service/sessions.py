"""The sessions of a server: found by id or name, bounded, and closed when idle."""

import asyncio
import functools
import inspect
import re
import tarfile
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

from ..errors import InvalidRequest, KernelPoolError, KernelStartError, PoolBusy
from ..formats import requirements
from ..inside.protocol import Message
from ..jupyter.bridge import Bridge
from ..policy import Policy
from ..pool.pool import AsyncPool, check_same
from ..result import Result
from ..sandboxes.denials import Flag
from ..session.control import Control
from ..session.session import AsyncSession
from ..tasks import Tasks, in_thread
from .methods import Method
from .names import Names
from .recent import Recent
from .refusals import Draining, NotFound, narrowed

if TYPE_CHECKING:
    from .service import Job


MAX_CALLS = 64

_ID = re.compile(r"[0-9a-f]{16}")
_FOR_A_CLOSE = 5  # seconds that a new session waits for the place of one that is closing
_CULLED_KEPT = 1000
_CLOSED = "the session has been closed; open another"
_LOST = "ended when its server stopped or found it idle, and its state is lost"


class Viewer(Protocol):
    """What passes a session's Jupyter messages on to front ends."""

    @property
    def connections(self) -> int: ...

    def publish(self, message: Message) -> None: ...

    def dismiss(self) -> None:
        """Disconnect the front ends, since the session has closed."""


class Hosted(Bridge):
    """A session of a server. Any client may reach it, and many front ends may watch it."""

    def __init__(self, live: AsyncSession, sessions: "Sessions") -> None:
        self.live, self.control = live, Control(live)
        super().__init__(self.control.language, self._publish)
        self.viewers: list[Viewer] = []
        self.last_used = time.time()
        self.jobs: list[Job] = []
        """The session's cells from HTTP and MCP that have not ended."""
        self.added: set[str] = set()
        """The packages that were added after the session's start."""
        self._sessions = sessions
        self._attach(live)

    @property
    def busy(self) -> bool:
        return bool(self.control.calls or self.jobs or self.has_work)

    @property
    def watched(self) -> bool:
        return any(each.connections for each in self.viewers)

    async def session(self) -> AsyncSession:
        self.last_used = time.time()
        return self.live

    def why_refuse(self) -> KernelPoolError | None:
        return self._sessions.why_closed() or super().why_refuse()

    def use(self) -> AsyncSession:
        """The session, for a call that has to wait for its turn. Raises if too many are waiting."""
        self._sessions.check_open()
        if max(self.control.calls, len(self.jobs)) >= MAX_CALLS:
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
        """Close the session. A running cell reports that before its front ends are disconnected."""
        await self.live.close()
        if self._worker:
            self._queue.clear()
            await asyncio.wait([self._worker], timeout=1)
        await self.close()
        self.outgoing.status("dead", {})
        for each in [*self.viewers]:
            each.dismiss()

    def _publish(self, message: Message) -> None:
        for each in self.viewers:
            each.publish(message)


# The methods that do not wait for the session's turn, and what a server calls for each.
_AT_ONCE: dict[str, Callable[..., Any]] = {
    "interrupt": Hosted.interrupt,
    "restart": Hosted.restart,
    "pin": lambda hosted, pinned: hosted.live.pin(pinned),
}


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
        """The open session with this id, or else with this name."""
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
        """A new session, or the open one of that name or id."""
        policy = asked and narrowed(self.pool.policy, asked, self.allow_packages)
        if name is not None and _ID.fullmatch(name):
            check_same((found := self.find(name)).live, language, policy)
            return found
        return await self._host(
            lambda wait: self.pool.session(language, name=name, policy=policy, timeout=wait), name
        )

    async def call(self, hosted: Hosted, method: Method, given: inspect.BoundArguments) -> Any:
        """Call a method of a session for a client. A session that it opens comes as a `Hosted`."""
        if instead := _AT_ONCE.get(method.name):
            outcome = instead(hosted, *given.args, **given.kwargs)
            return outcome and await outcome
        call = functools.partial(method.function, hosted.use(), *given.args, **given.kwargs)
        if not method.opens_session:
            return await call()
        if (name := given.arguments["name"]) is not None and _ID.fullmatch(name):
            raise InvalidRequest(f"{name!r} looks like a session's id; choose another name")
        return await self._host(lambda wait: call(timeout=wait), name)

    def close(self, hosted: Hosted) -> Awaitable[None]:
        """Close a session and free its name at once. Await this to know that its processes are
        gone.
        """
        closing = hosted.control.begin_closing((NotFound, _CLOSED))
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
        """Take no more work. The names count as lost now, since the next server may start soon."""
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
            raise InvalidRequest(
                f"{name[:80]!r} cannot name a session; use 1 to 128 printable characters and no '/'"
            )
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
            hosted.control.report_loss(f"An earlier session of this name {why}")

    def _cull(self, hosted: Hosted) -> None:
        self.culled += 1
        self._culled |= dict.fromkeys(filter(None, (hosted.live.id, hosted.live.name)))
        while len(self._culled) > _CULLED_KEPT:
            del self._culled[next(iter(self._culled))]
        self.names.let_go(hosted.live.name)
        self.close(hosted)

    def _why_culled(self) -> str:
        return f"was closed after {self.idle_timeout:g} s idle, and its state is lost"


async def add_packages(sessions: Sessions, hosted: Hosted, asked: Policy) -> None:
    """Add packages to an open Python session, which may have no network.

    They are fetched as for a new session, and copied to where `%pip` would put them.
    """
    live = hosted.use()
    policy = narrowed(live.policy, asked, sessions.allow_packages)
    new = set(policy.packages) - set(live.policy.packages) - hosted.added
    if not new:
        return
    is_python = hosted.control.kernel.forked_python and not any(map(requirements.for_deno, new))
    if not is_python or policy.in_image:
        raise InvalidRequest(
            "only Python packages can be added to an open session, and only to a Python one; "
            "name a new session"
        )
    wanted = (*policy.packages, *sorted(hosted.added - set(policy.packages)))
    launcher = sessions.pool._launcher
    _, added = await launcher.describe(
        hosted.language, policy.model_copy(update={"packages": wanted})
    )
    assert added.python is not None
    with tempfile.TemporaryFile() as archive:
        await in_thread(_pack, added.python, archive)
        try:
            done = await hosted.control.add_packages(archive)
        except OSError as error:
            raise KernelStartError(_failed(error.strerror)) from None
    if done.status != "ok":
        raise KernelStartError(_failed(done.message))
    hosted.added |= new


def _pack(folder: Path, archive: IO[bytes]) -> None:
    """Write the folder as a tar file. Links that a build has left are not followed."""
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, ".")
    archive.seek(0)


def _failed(why: str | None) -> str:
    return f"the packages could not be copied in ({why}); name a new session, which needs no copy"
