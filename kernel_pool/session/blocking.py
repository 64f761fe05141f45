"""The blocking form of a session. Each method runs `AsyncSession`'s on the pool's thread."""

import asyncio
import contextlib
import functools
import inspect
import os
import queue
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from ..errors import Closed, InvalidRequest
from ..policy import Policy
from ..result import Output, Result
from ..workdir.transfer import StrPath
from .session import AsyncSession
from .values import Merge

if TYPE_CHECKING:
    from nbformat import NotebookNode

T = TypeVar("T")
P = ParamSpec("P")


class Portal:
    """Runs coroutines on a loop in another thread."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, kind: "type[Session] | None" = None, grace: float = 0
    ) -> None:
        """`kind` wraps its sessions. A caller waits `grace` seconds for work that it cancels."""
        self._loop, self._kind, self._grace = loop, kind or Session, grace
        self._pid = os.getpid()
        self._guard = threading.Lock()
        self._open = True
        self._sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()

    def wrap(self, session: AsyncSession) -> "Session":
        """The blocking form of a session, which is the same object each time."""
        return self._sessions.setdefault(id(session), self._kind(session, self))

    def open(self, start: Callable[[], Awaitable[AsyncSession]]) -> "Session":
        async def wrapped(_: object) -> Session:
            return self.wrap(await start())

        def undo(session: Session) -> None:
            if session.name is None:  # a named one can be found again
                session._abandon()

        return self.call(wrapped, undo=undo)

    def shut(self) -> None:
        """Refuse calls from now on. Those already made are on the loop's queue."""
        with self._guard:
            self._open = False

    def call(
        self,
        start: Callable[[Callable[[Any], None]], Coroutine[Any, Any, T]],
        on_item: Callable[[Any], object] | None = None,
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """Run `start(put)`. What it puts is passed to `on_item` on the calling thread.

        If that raises, or Ctrl-C comes, the work is cancelled, or undone if it had just ended.
        """
        self.check_caller()
        items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        tasks: list[asyncio.Task[T]] = []
        ended = threading.Lock()

        def begin() -> None:
            tasks.append(self._loop.create_task(start(items.put)))
            tasks[0].add_done_callback(items.put)

        def abandon() -> None:
            for task in tasks:
                if not task.cancel() and undo and not task.cancelled() and not task.exception():
                    undo(task.result())
                task.add_done_callback(lambda _: ended.release())
            if not tasks:
                ended.release()

        try:
            with self._guard:
                if not self._open:
                    raise Closed("the pool is closed; make another")
                self._loop.call_soon_threadsafe(begin)
            while not isinstance(item := items.get(), asyncio.Task):
                if on_item:
                    on_item(item)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                ended.acquire()
                self._loop.call_soon_threadsafe(abandon)
                ended.acquire(timeout=self._grace if self._open else 0)
            raise
        if item.cancelled():
            raise Closed("the session was closed during this call")
        return item.result()

    def check_caller(self) -> None:
        if os.getpid() != self._pid:
            raise InvalidRequest("a pool cannot be used after a fork; make one in each process")
        with contextlib.suppress(RuntimeError):  # no loop is running here
            if asyncio.get_running_loop() is self._loop:
                raise InvalidRequest("an async hook cannot make blocking calls; use cell.session")


def _blocking(
    method: Callable[Concatenate[AsyncSession, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Session", P], T]:
    """The blocking form of a method. A `Session` among its arguments is passed as the async one."""

    @functools.wraps(method)
    def call(self: "Session", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        named = {name: _unwrapped(value) for name, value in keywords.items()}
        own = getattr(self._session, method.__name__)  # a gateway's session has its own
        bound = functools.partial(own, *map(_unwrapped, arguments), **named)
        return self._portal.call(lambda _: bound())

    return call


def _unwrapped(argument: Any) -> Any:
    return argument._session if isinstance(argument, Session) else argument


def _opening(
    method: Callable[Concatenate[AsyncSession, P], Awaitable[AsyncSession]],
) -> Callable[Concatenate["Session", P], "Session"]:
    """As `_blocking`, for a method that returns a new session."""

    @functools.wraps(method)
    def call(self: "Session", /, *arguments: P.args, **keywords: P.kwargs) -> "Session":
        own = getattr(self._session, method.__name__)
        return self._portal.open(lambda: own(*arguments, **keywords))

    return call


def _shared(member: Any) -> Any:
    return property(lambda self: getattr(self._session, member.fget.__name__), doc=member.__doc__)


class Session:
    """Made by `Pool.session`. Safe to use from several threads, and inside a running loop."""

    def __init__(self, session: AsyncSession, portal: Portal) -> None:
        self._session = session
        self._portal = portal

    id: str = _shared(AsyncSession.id)
    name: str | None = _shared(AsyncSession.name)
    language: str = _shared(AsyncSession.language)
    policy: Policy = _shared(AsyncSession.policy)
    closed: bool = _shared(AsyncSession.closed)
    pinned: bool = _shared(AsyncSession.pinned)
    read_only: bool = _shared(AsyncSession.read_only)
    left_behind: tuple[str, ...] = _shared(AsyncSession.left_behind)

    run_notebook = _blocking(AsyncSession.run_notebook)
    get = _blocking(AsyncSession.get)
    set = _blocking(AsyncSession.set)
    call = _blocking(AsyncSession.call)
    fork = _opening(AsyncSession.fork)
    checkpoint = _blocking(AsyncSession.checkpoint)
    rollback = _blocking(AsyncSession.rollback)
    undo = _blocking(AsyncSession.undo)
    race = _blocking(AsyncSession.race)
    merge: Callable[..., Merge] = _blocking(AsyncSession.merge)
    pin = _blocking(AsyncSession.pin)
    interrupt = _blocking(AsyncSession.interrupt)
    restart = _blocking(AsyncSession.restart)
    upload = _blocking(AsyncSession.upload)
    download = _blocking(AsyncSession.download)
    list_files = _blocking(AsyncSession.list_files)
    remove = _blocking(AsyncSession.remove)

    @property
    def parent(self) -> "Session | None":
        """The nearest open session that it was forked from."""
        return (parent := self._session.parent) and self._portal.wrap(parent)

    @property
    def children(self) -> "list[Session]":
        return [*map(self._portal.wrap, self._session.children)]

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str | None = None,
        on_output: Callable[[Output], object] | None = None,
        atomic: bool = False,
        replay: bool = False,
    ) -> Result:
        """Run a cell, as `AsyncSession.run` does. `on_output` is called on this thread."""
        if on_output and (not callable(on_output) or inspect.iscoroutinefunction(on_output)):
            raise InvalidRequest(
                "on_output must be a plain function; for an async one use an asynchronous pool"
            )
        return self._portal.call(
            lambda put: self._session.run(
                code,
                timeout=timeout,
                stdin=stdin,
                on_output=put if on_output else None,
                atomic=atomic,
                replay=replay,
            ),
            on_output,
        )

    def close(self) -> None:
        """End the kernel and delete the private folders. A running cell raises `Closed`."""
        with contextlib.suppress(Closed):
            self._portal.call(lambda _: self._session.close())

    def to_notebook(self, path: StrPath | None = None) -> "NotebookNode":
        """The cells so far, with their outputs, also saved at `path` if one is given."""
        try:
            return self._portal.call(lambda _: self._session.to_notebook(path))
        except Closed:  # the loop has ended, so nothing else can be using the session
            return self._session._notebook(path)

    def __enter__(self) -> Self:
        self._session._attached += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _abandon(self) -> None:
        """Close a session that its caller never got. This runs on the pool's thread."""
        self._session._begin_closing()
