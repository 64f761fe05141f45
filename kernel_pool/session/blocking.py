"""The blocking form of a session. The behaviour is `AsyncSession`'s."""

import asyncio
import contextlib
import inspect
import os
import queue
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from ..errors import Closed, InvalidRequest
from ..policy import Policy
from ..result import Output, Result

if TYPE_CHECKING:
    from nbformat import NotebookNode

    from ..workdir.transfer import StrPath
    from .checkpoints import Checkpoint
    from .race import Combine, Race, Score, Select
    from .session import AsyncSession
    from .values import Merge

T = TypeVar("T")

QUEUE_TIMEOUT = 60


class Portal:
    """Runs coroutines on a loop in another thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pid = os.getpid()
        self._guard = threading.Lock()
        self._open = True
        self._sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()

    def wrap(self, session: "AsyncSession") -> "Session":
        """The same one each time."""
        return self._sessions.setdefault(id(session), Session(session, self))

    def open(self, start: Callable[[], Awaitable["AsyncSession"]]) -> "Session":
        async def wrapped(_: object) -> Session:
            return self.wrap(await start())

        def undo(session: Session) -> None:
            if session.name is None:  # a named one can be found again
                session._session._begin_closing()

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

        def begin() -> None:
            tasks.append(self._loop.create_task(start(items.put)))
            tasks[0].add_done_callback(items.put)

        def abandon() -> None:
            for task in tasks:
                if not task.cancel() and undo and not task.cancelled() and not task.exception():
                    undo(task.result())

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
                self._loop.call_soon_threadsafe(abandon)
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


class Session:
    """Made by `Pool.session`. Safe to use from several threads, and inside a running loop."""

    def __init__(self, session: "AsyncSession", portal: Portal) -> None:
        self._session = session
        self._portal = portal

    @property
    def id(self) -> str:
        return self._session.id

    @property
    def name(self) -> str | None:
        return self._session.name

    @property
    def language(self) -> str:
        return self._session.language

    @property
    def policy(self) -> Policy:
        return self._session.policy

    @property
    def closed(self) -> bool:
        return self._session.closed

    @property
    def pinned(self) -> bool:
        return self._session.pinned

    @property
    def read_only(self) -> bool:
        return self._session.read_only

    @property
    def left_behind(self) -> tuple[str, ...]:
        """The threads, child processes and sockets that a fork or a rollback did not carry over."""
        return self._session.left_behind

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
                "on_output must be a plain function; for an async one use AsyncPool"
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

    def get(self, name: str) -> Any:
        """A copy of a variable, which must be plain data, an array or a table."""
        return self._portal.call(lambda _: self._session.get(name))

    def set(self, name: str, value: Any) -> None:
        """Give a variable a copy of plain data, an array or a table."""
        self._portal.call(lambda _: self._session.set(name, value))

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function of the session. If it fails, this raises `CallFailed`."""
        return self._portal.call(lambda _: self._session.call(name, *arguments, **keywords))

    def fork(
        self,
        *,
        name: str | None = None,
        read_only: bool = False,
        reseed: bool = False,
        replay: bool = False,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> "Session":
        """A new session with a copy of this one's state. See `AsyncSession.fork`."""
        return self._portal.open(
            lambda: self._session.fork(
                name=name, read_only=read_only, reseed=reseed, replay=replay, timeout=timeout
            )
        )

    def checkpoint(self, *, replay: bool = False) -> "Checkpoint":
        """Keep the present state, but for files, to go back to."""
        return self._portal.call(lambda _: self._session.checkpoint(replay=replay))

    def rollback(self, checkpoint: "Checkpoint") -> None:
        """Go back, or forward, to one of this session's checkpoints. They all stay."""
        self._portal.call(lambda _: self._session.rollback(checkpoint))

    def race(
        self,
        paths: Mapping[str, str],
        *,
        select: "Select" = "fastest",
        score: "Score | None" = None,
        merge: "Combine" = False,
        adopt: bool = False,
        timeout: float | None = None,
        replay: bool = False,
    ) -> "Race":
        """Run each cell on a branch of its own. See `AsyncSession.race`."""
        return self._portal.call(
            lambda _: self._session.race(
                paths,
                select=select,
                score=score,
                merge=merge,
                adopt=adopt,
                timeout=timeout,
                replay=replay,
            )
        )

    def merge(self, other: "Session", names: Iterable[str], *, overwrite: bool = True) -> "Merge":
        """Copy variables from `other`. See `AsyncSession.merge`."""
        source: Any = getattr(other, "_session", None)
        return self._portal.call(lambda _: self._session.merge(source, names, overwrite=overwrite))

    def pin(self, pinned: bool = True) -> None:
        """A pinned session is never evicted."""
        self._portal.call(lambda _: self._session.pin(pinned))

    def interrupt(self) -> None:
        """Interrupt the running cell, as Ctrl-C would. It does nothing if none is running."""
        self._portal.call(lambda _: self._session.interrupt())

    def restart(self) -> None:
        """Stop any running cell and start a new kernel. The working folder's files stay."""
        self._portal.call(lambda _: self._session.restart())

    def close(self) -> None:
        """End the kernel and delete the private folders. A running cell raises `Closed`."""
        with contextlib.suppress(Closed):
            self._portal.call(lambda _: self._session.close())

    def upload(self, source: "StrPath | bytes", name: "StrPath | None" = None) -> str:
        """Put a host file, or bytes, in the working folder. Returns its name there."""
        return self._portal.call(lambda _: self._session.upload(source, name))

    @overload
    def download(self, name: "StrPath") -> bytes: ...
    @overload
    def download(self, name: "StrPath", to: "StrPath") -> Path: ...
    def download(self, name: "StrPath", to: "StrPath | None" = None) -> bytes | Path:
        """A file of the working folder as bytes, or saved at `to`, a host file or folder."""
        if to is None:
            return self._portal.call(lambda _: self._session.download(name))
        return self._portal.call(lambda _: self._session.download(name, to))

    def to_notebook(self, path: "StrPath | None" = None) -> "NotebookNode":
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
