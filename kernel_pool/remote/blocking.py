"""The blocking form of a gateway's pool: an `AsyncRemotePool` on a thread of its own."""

import asyncio
import contextlib
import threading
import weakref
from typing import TYPE_CHECKING, Self, cast

from ..errors import Closed
from ..policy import Policy
from ..session.blocking import Portal, Session
from ..session.monitor import Stats
from ..session.session import QUEUE_TIMEOUT
from ..tasks import in_thread
from ..workdir.transfer import StrPath
from .connection import CONNECT_TIMEOUT, Connection
from .pool import AsyncRemotePool
from .session import RemoteCheckpoint  # noqa: F401  (what `checkpoint` returns here)

if TYPE_CHECKING:
    from nbformat import NotebookNode


class RemoteSession(Session):
    """A session of a gateway."""

    def to_notebook(self, path: StrPath | None = None) -> "NotebookNode":
        """As `Session.to_notebook`, but only while the session is open."""
        return self._portal.call(lambda _: self._session.to_notebook(path))

    def __enter__(self) -> Self:
        return self

    def _abandon(self) -> None:
        """The pool closes it as it closes."""


class RemotePool:
    """The pool of a gateway. Several threads may use it. `hooks` names the server's hooks.

    `async with` gives its asynchronous form instead.
    """

    def __init__(self, url: str, token: str | None) -> None:
        pool = self._pool = AsyncRemotePool(url, token)
        self.policy, self.preload, self.hooks = pool.policy, pool.preload, pool.hooks
        self.warm, self.max_sessions = pool.warm, pool.max_sessions
        self._address = url, token
        self._entered: list[AsyncRemotePool] = []
        loop, stop = asyncio.new_event_loop(), asyncio.Event()
        # A cancelled call has to tell the server, before Ctrl-C ends the program.
        self._portal = Portal(loop, RemoteSession, grace=CONNECT_TIMEOUT)
        self._stop = weakref.finalize(self._portal, loop.call_soon_threadsafe, stop.set)
        self._stop.atexit = False
        threading.Thread(
            target=_serve, args=(loop, stop, pool._http), name="kpool", daemon=True
        ).start()

    def session(
        self,
        language: str | None = None,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> RemoteSession:
        """As `Pool.session`. A `policy` can only tighten the server's. It has the grants that it
        names, and the server's value of any other field that it leaves unset.
        """
        start = self._pool.session
        opened = self._portal.open(
            lambda: start(language, name=name, policy=policy, timeout=timeout)
        )
        return cast(RemoteSession, opened)

    def wait_ready(self) -> None:
        """Return once the gateway answers, which it does only when its warm kernels are up."""
        self._portal.call(lambda _: self._pool.wait_ready())

    def stats(self) -> Stats:
        """The figures of the whole server, not only of this client."""
        return self._pool.stats()

    def close(self) -> None:
        """Close the unnamed sessions that were opened here. Named ones stay, to be found again."""
        with contextlib.suppress(Closed):
            self._portal.call(lambda _: self._pool.close())
        self._portal.shut()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> AsyncRemotePool:
        """An HTTP client serves one event loop, so the caller's loop gets its own."""
        self._entered.append(await in_thread(AsyncRemotePool, *self._address))
        return self._entered[-1]

    async def __aexit__(self, *_: object) -> None:
        await self._entered.pop().close()
        await in_thread(self.close)


def _serve(loop: asyncio.AbstractEventLoop, stop: asyncio.Event, http: Connection) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stop.wait())
        runner.run(http.close())
