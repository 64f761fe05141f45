"""The pool: it hands out sessions, and owns every process behind them."""

import asyncio
import functools
import os
import time
from collections.abc import Coroutine, Generator, Iterable
from typing import Any, Self

from .admission import Admission
from .audit import AuditFile
from .engine import Engine
from .errors import Closed, InvalidRequest
from .hook_chain import load_hooks
from .kernels import languages
from .kernels.family import Preload
from .kernels.kernel import Kernel
from .kernels.languages import PYTHON, Language
from .kernels.launcher import Launcher, policy_key
from .monitor import Monitor, SessionUse, Stats
from .policy import Policy
from .sandboxes import choice
from .sandboxes.grants import check_paths
from .session import AsyncSession
from .tasks import Tasks
from .warm import Stock

QUEUE_TIMEOUT = 60


class AsyncPool:
    """Sessions on sandboxed kernels. A kernel serves one session and is then destroyed.

    `preload` names modules that Python sessions find already imported. `warm` kernels are kept
    ready for Python, and for each other language from its first use. Past `max_sessions`, callers
    queue. `hooks` are objects or entry-point names, called in this order. `audit` is a file that
    gets a line of JSON for each cell.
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
    ) -> None:
        self.policy = _checked(policy, Policy())
        self.preload = _module_names(preload)
        self.warm = _at_least(0, "warm", warm)
        self.max_sessions = _at_least(1, "max_sessions", max_sessions)
        self.hooks = load_hooks(hooks)
        self._monitor = Monitor(None if audit is None else AuditFile(audit))
        self._key = policy_key(self.policy)
        self._launcher = Launcher()
        self._admission = Admission(max_sessions)
        self._stocks: dict[Language, Stock] = {}
        self._sessions: dict[AsyncSession, None] = {}
        self._named: dict[str, asyncio.Future[AsyncSession | None]] = {}
        self._tasks = Tasks()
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
        monitor, engines = self._monitor, [session._engine for session in list(self._sessions)]
        return Stats(
            sessions=len(engines),
            waiting=self._admission.waiting,
            warm=sum(map(len, list(self._stocks.values()))),
            warm_hits=monitor.warm_hits,
            cold_starts=monitor.cold_starts,
            cells=dict(monitor.cells),
            queue_wait_ms=monitor.queue_wait.summary(),
            start_ms=monitor.start.summary(),
            run_ms=monitor.run.summary(),
            live=[_use(engine) for engine in engines],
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
        wanted = PYTHON if language is None else languages.resolve(language, chosen._in_image)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidRequest(f"timeout is {timeout!r}; give seconds to wait, or None")
        if name is None:
            return await self._open(wanted, chosen, timeout)
        if not isinstance(name, str):
            raise InvalidRequest(f"a session's name must be text, not {type(name).__name__}")
        while name in self._named:  # open, or being opened by another caller
            found = await asyncio.shield(self._named[name])
            if found and not found.closed:
                if (language and found.language != wanted.name) or policy not in (
                    None,
                    found.policy,
                ):
                    raise InvalidRequest(
                        f"the session {name!r} is open with another language or policy; "
                        "close it, or choose another name"
                    )
                return found
        opening = self._named[name] = asyncio.get_running_loop().create_future()
        try:
            session = await self._open(wanted, chosen, timeout, name=name)
        except BaseException:
            del self._named[name]
            opening.set_result(None)
            raise
        opening.set_result(session)
        return session

    async def _open(
        self,
        language: Language,
        policy: Policy,
        timeout: float | None,
        *,
        name: str | None = None,
        notebook_preload: Preload | None = None,
    ) -> AsyncSession:
        """The notebook runner gives `notebook_preload`, and gets nbclient's conventions."""
        as_notebook = notebook_preload is not None
        if notebook_preload is None and policy_key(policy) == self._key:
            start = self._stock(language).take
        else:
            preload = notebook_preload or self._preload(policy)
            start = functools.partial(self._launcher.start, language, policy, preload)
        asked = time.perf_counter()
        await self._admission.enter(timeout)
        admitted = time.perf_counter()
        try:
            kernel = await start()
            if self._closing:
                self._launcher.discard(kernel)
                self._check_open()
        except BaseException:
            self._admission.leave()
            raise
        engine = Engine(kernel, language, policy, start, as_notebook, name, self._monitor)
        times = admitted - asked, time.perf_counter() - admitted
        self._monitor.opened(engine.origin, kernel.sandbox.name, kernel.warm, *times)
        session = AsyncSession(engine, name, self.hooks, lambda: self._release(session))
        self._sessions[session] = None
        return session

    def _release(self, session: AsyncSession) -> asyncio.Task[None]:
        async def release() -> None:
            try:
                await session._engine.close()
            finally:
                del self._sessions[session]
                self._admission.leave()

        if session.name is not None:
            del self._named[session.name]
        return self._tasks.start(release())

    def _stock(self, language: Language) -> Stock:
        self._check_open()
        if language not in self._stocks:

            async def start() -> Kernel:
                return await self._launcher.start(language, self.policy, self._preload(self.policy))

            self._stocks[language] = Stock(self.warm, start, self._launcher.discard)
        return self._stocks[language]

    def _preload(self, policy: Policy) -> Preload:
        if not self.preload:
            return Preload()
        return Preload((self.preload,), policy.workdir and str(policy.workdir.resolve()))

    async def _close(self) -> None:
        self._admission.close()
        await asyncio.gather(
            *(stock.close() for stock in self._stocks.values()),
            *(session.close() for session in list(self._sessions)),
        )
        await self._launcher.close()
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
        return self._session

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()


def _use(engine: Engine) -> SessionUse:
    kernel, origin = engine.kernel, engine.origin
    about = (engine.id, origin.name, origin.language, kernel.sandbox.name)
    return SessionUse(*about, engine.execution is not None, engine.cells_run, **vars(kernel.live))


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
