"""The blocking form of the pool: an `AsyncPool` on a thread of its own."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from ..errors import InvalidRequest
from ..policy import Policy
from ..result import Output, Result
from ..session.blocking import Portal, Session
from ..session.monitor import Stats
from ..session.session import QUEUE_TIMEOUT
from .pool import AsyncPool


class Pool:
    """`AsyncPool` with blocking methods. Safe to use from several threads, and inside a running
    loop. Warm kernels start at once.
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
        pool = AsyncPool(
            policy,
            preload=preload,
            warm=warm,
            max_sessions=max_sessions,
            hooks=hooks,
            audit=audit,
            max_checkpoints=max_checkpoints,
            evict=evict,
            max_memory_mb=max_memory_mb,
            undo=undo,
        )
        self.policy, self.preload, self.hooks = pool.policy, pool.preload, pool.hooks
        self.warm, self.max_sessions = pool.warm, pool.max_sessions
        self._pool = pool
        self._loop = asyncio.new_event_loop()
        self._portal = Portal(self._loop)
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="kpool", daemon=True)
        self._thread.start()

    def session(
        self,
        language: str | None = None,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> Session:
        """A new session, or the live one of that name. See `AsyncPool.session`."""
        return self._portal.open(
            lambda: self._pool.session(language, name=name, policy=policy, timeout=timeout)
        )

    def wait_ready(self) -> None:
        """Wait until the warm kernels are up, and raise what keeps them from starting."""
        self._portal.call(lambda _: self._pool.wait_ready())

    def stats(self) -> Stats:
        return self._pool.stats()

    def close(self) -> None:
        """Close every session. It returns when all the pool's processes are gone."""
        self._portal.check_caller()
        with contextlib.suppress(RuntimeError):  # closed already
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self) -> None:
        async def serve() -> None:
            async with self._pool:
                await self._stop.wait()
            self._portal.shut()
            await asyncio.sleep(0)  # calls that were just made begin, and find the pool closed

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())


def execute(
    code: str,
    language: str = "python",
    *,
    policy: Policy | None = None,
    stdin: str | None = None,
    timeout: float | None = None,
    on_output: Callable[[Output], object] | None = None,
    hooks: Iterable[Any] = (),
    variables: Mapping[str, Any] | None = None,
) -> Result:
    """Run one cell in a new sandbox, and leave nothing behind. For more, keep a `Pool`.

    `variables` are set first, as by `Session.set`.
    """
    if not isinstance(variables, Mapping | None):
        raise InvalidRequest(f"variables must map names to values, not {type(variables).__name__}")
    with Pool(policy, warm=0, hooks=hooks) as pool, pool.session(language) as session:
        if variables:
            pool._portal.call(lambda _: session._session._set_all(variables))
        result = session.run(code, timeout=timeout, stdin=stdin, on_output=on_output)
    return session._session._with_its_end(result)
