"""The pool: it hands out sessions, and owns every process behind them."""

import asyncio
import os
from collections.abc import Awaitable, Coroutine, Generator, Iterable
from typing import Any, Self

from .. import machine
from ..errors import Closed, InvalidRequest
from ..kernels import languages
from ..kernels.family import Preload
from ..kernels.kernel import Kernel
from ..kernels.languages import PYTHON, Language
from ..kernels.launcher import Launcher, policy_key
from ..policy import Policy
from ..sandboxes import choice
from ..sandboxes.grants import check_paths
from ..session.audit import AuditFile
from ..session.hook_chain import close_hooks, load_hooks
from ..session.monitor import Monitor, SessionUse, Stats
from ..session.run import Context
from ..session.session import QUEUE_TIMEOUT, AsyncSession
from ..state.log import CellLog
from ..state.state import Slot, State
from ..state.undo import MAX_UNDO
from ..tasks import Tasks
from .registry import Registry
from .warm import Stock

_OTHER_STOCKS = 4
_LOG_SIZE = 32 << 20  # bytes of output that a session keeps for `to_notebook`


class AsyncPool:
    """Sessions on sandboxed kernels. A kernel serves one session and is then destroyed.

    `preload` names modules that Python sessions find already imported. `warm` kernels are kept
    ready for Python, and for each other language from its first use. Past `max_sessions`, callers
    queue. `hooks` are objects or entry-point names, called in this order. `audit` is a file that
    gets a line of JSON for each cell. Each session keeps `max_checkpoints`. With `evict`, idle
    sessions are closed to stay within `max_sessions` and `max_memory_mb`. Each session keeps the
    states before its last `undo` cells, for `session.undo`.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        preload: Iterable[str] = (),
        warm: int = 1,
        max_sessions: int = 64,
        hooks: Iterable[Any] = (),
        audit: str | os.PathLike[str] | None = None,
        max_checkpoints: int = 16,
        evict: bool = False,
        max_memory_mb: int | None = None,
        undo: int = 0,
    ) -> None:
        self.policy = _checked(policy, Policy())
        self.preload = _module_names(preload)
        self.warm = _at_least(0, "warm", warm)
        self.max_sessions = _at_least(1, "max_sessions", max_sessions)
        self.hooks = load_hooks(hooks)
        self._max_checkpoints = _at_least(1, "max_checkpoints", max_checkpoints)
        if _at_least(0, "undo", undo) > MAX_UNDO:
            raise InvalidRequest(f"undo is {undo}; give at most {MAX_UNDO}")
        memory = _eviction_limit(evict, max_memory_mb)
        self._monitor = Monitor(None if audit is None else AuditFile(audit))
        self._key = policy_key(self.policy)
        self._launcher = Launcher()
        self._registry = Registry(self.hooks, self._monitor, max_sessions, memory, undo)
        self._stocks: dict[tuple[Language, object], Stock] = {}  # the latest used is last
        self._retiring = Tasks()
        self._closing: asyncio.Task[None] | None = None

    def session(
        self,
        language: str | None = None,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> "_Opening":
        """A new session, or the live one of that name. Await it, or use it in `async with`.

        The language is Python unless named. `policy` replaces the pool's. After `timeout` seconds
        in the queue it raises `PoolBusy`.
        """
        return _Opening(self._session(language, name, policy, timeout))

    async def wait_ready(self) -> None:
        """Wait until the warm kernels are up, and raise what keeps them from starting."""
        self._check_open()
        await self._launcher.template(PYTHON, self.policy, self._preload(self.policy))
        self._stock(PYTHON)
        for stock in list(self._stocks.values()):
            await stock.full()

    def stats(self) -> Stats:
        """A snapshot. It waits for nothing, and any thread may call it."""
        monitor, sessions = self._monitor, list(self._registry.sessions.values())
        return Stats(
            sessions=len(sessions),
            waiting=self._registry.admission.waiting,
            warm=sum(map(len, list(self._stocks.values()))),
            warm_hits=monitor.warm_hits,
            cold_starts=monitor.cold_starts,
            cells=dict(monitor.cells),
            queue_wait_ms=monitor.queue_wait.summary(),
            start_ms=monitor.start.summary(),
            run_ms=monitor.run.summary(),
            live=[_use(session) for session in sessions],
            forks=monitor.forks,
            evictions=monitor.evictions,
        )

    async def close(self) -> None:
        """Close every session. It returns when all the pool's processes are gone."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def __aenter__(self) -> Self:
        self._check_open()
        self._stock(PYTHON).refill()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _session(
        self, language: str | None, name: str | None, policy: Policy | None, timeout: float | None
    ) -> AsyncSession:
        self._check_open()
        chosen = _checked(policy, self.policy)
        wanted = PYTHON if language is None else languages.resolve(language, chosen.in_image)
        if name is None or not (found := await self._registry.named(name)):
            return await self._open(wanted, chosen, timeout, name=name)
        check_same(found, language, policy)
        return found

    async def _open(
        self,
        language: Language,
        policy: Policy,
        timeout: float | None,
        *,
        name: str | None = None,
        notebook_preload: Preload | None = None,
        stock_key: object = None,
    ) -> AsyncSession:
        """Open a session. With a `notebook_preload` it follows nbclient's conventions.

        Only the pool's own policy has warm kernels, unless another comes with a `stock_key`.
        """
        as_notebook = notebook_preload is not None
        is_stocked = not as_notebook and policy_key(policy) == self._key
        preload = notebook_preload or self._preload(policy)

        async def new_kernel(wanted: Language) -> Kernel:
            if stock_key is not None:
                return await self._stock(wanted, policy, stock_key).take()
            if is_stocked:
                return await self._stock(wanted).take()
            return await self._launcher.start(wanted, policy, preload)

        async def start() -> Context:
            main = Slot(language, await new_kernel(language))
            state = State([main], policy, new_kernel, CellLog(None if as_notebook else _LOG_SIZE))
            context = Context(state, self._monitor, self._max_checkpoints, as_notebook)
            context.undo.keep(0 if as_notebook else self._registry.undo)
            return context

        return await self._registry.open(start, timeout, name)

    def _stock(self, language: Language, other: Policy | None = None, key: object = None) -> Stock:
        self._check_open()
        if (stock := self._stocks.pop((language, key), None)) is None:
            policy = other or self.policy

            def start() -> Awaitable[Kernel]:  # the folder of the preloads may be a link that moves
                return self._launcher.start(language, policy, self._preload(policy))

            stock = Stock(self.warm, self._launcher, start)
        self._stocks[language, key] = stock
        for old in [each for each in self._stocks if each[1] is not None][:-_OTHER_STOCKS]:
            self._retiring.start(self._stocks.pop(old).close())
        return stock

    def _preload(self, policy: Policy) -> Preload:
        if not self.preload:
            return Preload(rehearse_after=0 if self.warm else 2)
        folder = policy.workdir and str(policy.workdir.resolve())
        return Preload((self.preload,), folder, rehearse_after=0, may_be_edited=True)

    async def _close(self) -> None:
        self._registry.admission.close()
        await asyncio.gather(
            *(stock.close() for stock in self._stocks.values()),
            self._registry.close(),
            self._retiring.wait(),
        )
        await self._launcher.close()
        await close_hooks(self.hooks)
        if self._monitor.audit:
            self._monitor.audit.close()

    def _check_open(self) -> None:
        if self._closing:
            raise Closed("the pool is closed; make another")


class _Opening(Coroutine[Any, Any, AsyncSession]):
    """A coroutine, so that it can be a task, which also works in `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, AsyncSession]) -> None:
        self._opening = opening

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, AsyncSession]:
        return self._opening.__await__()

    async def __aenter__(self) -> AsyncSession:
        self._session = await self._opening
        return await self._session.__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()


def check_same(found: AsyncSession, language: str | None, policy: Policy | None) -> None:
    """Raise unless an open session has this language and policy. None matches any."""
    wanted = language and languages.resolve(language, found.policy.in_image).name
    if wanted not in (None, found.language) or policy not in (None, found.policy):
        raise InvalidRequest(
            f"the session {found.name or found.id!r} is open with another language or policy; "
            "close it, or choose another name"
        )


def _use(session: AsyncSession) -> SessionUse:
    state, parent = session._state, session.parent
    about = (session.id, session.name, session.language, state.main.kernel.sandbox.name)
    lives = [slot.kernel.supervisor.live._asdict() for slot in state.slots]
    use = {key: sum(live[key] for live in lives) for key in lives[0]}
    tree = {"parent": parent and parent.id, "pinned": session.pinned}
    return SessionUse(*about, state.is_busy, session._context.cells_run, **use, **tree)


def _eviction_limit(evict: bool, max_memory_mb: int | None) -> int | None:
    if max_memory_mb is None:
        return machine.memory_mb() * 3 // 4 if evict else None
    if not evict:
        raise InvalidRequest("max_memory_mb is kept by closing idle sessions; add evict=True")
    return _at_least(1, "max_memory_mb", max_memory_mb)


def _checked(policy: Policy | None, default: Policy) -> Policy:
    if policy is None:
        return default
    if not isinstance(policy, Policy):
        raise InvalidRequest(f"policy must be a Policy, not {type(policy).__name__}")
    choice.candidates(policy)
    check_paths(policy)
    return policy


def _at_least(least: int, name: str, value: int) -> int:
    if type(value) is not int or value < least:
        raise InvalidRequest(f"{name} is {value!r}; give a whole number of {least} or more")
    return value


def _module_names(preload: Iterable[str]) -> tuple[str, ...]:
    names = (preload,) if isinstance(preload, str) else tuple(preload)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise InvalidRequest(f"preload has {name!r}; give module names, such as 'pandas'")
    return names
