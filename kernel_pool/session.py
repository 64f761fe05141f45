"""A stateful conversation with one kernel."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from . import notebook_file, transfer
from .cell_flow import OnOutput, Request
from .engine import Engine
from .errors import Closed, InvalidRequest
from .facade import Portal, Session
from .hook_chain import HookChain
from .hooks import Cell
from .inside.frames import MIB
from .policy import Policy
from .result import Result
from .transcript import Transcript
from .transfer import StrPath

if TYPE_CHECKING:
    from nbformat import NotebookNode

MAX_INPUT = 4 * MIB  # characters of code, and of standard input
_TRANSCRIPT_SIZE = 32 * MIB


class AsyncSession:
    """Made by `AsyncPool.session`. Calls on one session run in the order that they were made."""

    def __init__(
        self,
        engine: Engine,
        name: str | None,
        hooks: Sequence[Any],
        on_close: Callable[[], "asyncio.Future[None]"] | None,
    ) -> None:
        self._name = name
        self._engine = engine
        self._hooks = hooks
        self._on_close = on_close
        self._closing: asyncio.Future[None] | None = None
        self._transcript = Transcript(None if engine.as_notebook else _TRANSCRIPT_SIZE)
        self._lock = asyncio.Lock()
        self._holder: asyncio.Task[Any] | None = None
        self._returned = False

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def language(self) -> str:
        return self._engine.language.name

    @property
    def policy(self) -> Policy:
        return self._engine.policy

    @property
    def closed(self) -> bool:
        return self._engine.closed or self._returned

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """Run a cell. A cell that fails gives a `Result` that says so.

        `timeout` replaces the policy's; `math.inf` lifts it. `stdin` is all that the cell can read.
        `on_output`, plain or async, gets each nbformat output as it comes. If the call is cancelled
        or `on_output` raises, the cell is stopped as at a timeout.
        """
        _check_text("code", code)
        if stdin is not None:
            _check_text("stdin", stdin)
        if on_output is not None and not callable(on_output):
            raise InvalidRequest(f"on_output must be a function, not {type(on_output).__name__}")
        request = Request(_limit(timeout, self.policy), stdin, on_output)
        async with self._turn():
            cell = Cell(code, self.language, len(self._transcript.cells) + 1, self._engine.id)
            chain = HookChain(self._hooks, cell, self._lend)
            return await self._engine.run(chain, self._transcript, request)

    async def interrupt(self) -> None:
        """Interrupt the running cell, as Ctrl-C would. It does nothing if none is running."""
        self._engine.interrupt()

    async def restart(self) -> None:
        """Stop any running cell and start a new kernel. The working folder's files stay."""
        self._engine.interrupt(insist=True)
        async with self._turn():
            await self._engine.restart()

    async def close(self) -> None:
        """End the kernel and delete the private folders. A running cell raises `Closed`."""
        if self._on_close is None:
            raise InvalidRequest("a hook cannot close the session that it was lent")
        if self._closing is None:
            self._engine.closed = True
            self._closing = self._on_close()
        await asyncio.shield(self._closing)

    async def upload(self, source: StrPath | bytes, name: StrPath | None = None) -> str:
        """Put a host file, or bytes, in the working folder. Returns its name there."""
        async with self._turn():
            return await transfer.upload(await self._engine.ready(), source, name)

    @overload
    async def download(self, name: StrPath) -> bytes: ...
    @overload
    async def download(self, name: StrPath, to: StrPath) -> Path: ...
    async def download(self, name: StrPath, to: StrPath | None = None) -> bytes | Path:
        """A file of the working folder as bytes, or saved at `to`, a host file or folder."""
        async with self._turn():
            kernel, limit = await self._engine.ready(), self.policy.disk_mb * MIB
            if to is None:
                return await transfer.download(kernel, name, limit)
            return await transfer.download_to(kernel, name, to, limit)

    async def to_notebook(self, path: StrPath | None = None) -> "NotebookNode":
        """The cells so far, with their outputs, also saved at `path` if one is given."""
        return self._notebook(path)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_aside(self, code: str, timeout: float | None, *, ours: bool) -> Result:
        """Run code that is no cell of the notebook. Unless it is ours, it passes the hooks."""
        request = Request(timeout, None, None, silent=True, ours=ours)
        async with self._turn():
            cell = Cell(code, self.language, len(self._transcript.cells), self._engine.id)
            hooks = [hook for hook in self._hooks if not ours or getattr(hook, "_masks", False)]
            chain = HookChain(hooks, cell, self._lend)
            return await self._engine.run(chain, Transcript(None), request)

    def _notebook(self, path: StrPath | None) -> "NotebookNode":
        engine = self._engine
        notebook = notebook_file.from_transcript(
            self._transcript, engine.language, engine.kernel.language_info
        )
        if path is not None:
            notebook_file.write(notebook, Path(path).parent.resolve() / Path(path).name)
        return notebook

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._holder is asyncio.current_task():
            raise InvalidRequest("on_output cannot wait for its own session; call it afterwards")
        async with self._lock:
            if self._returned:
                raise Closed("a hook may use the session only until it returns")
            self._engine.check_open()
            self._holder = asyncio.current_task()
            try:
                yield
            finally:
                self._holder = None

    @contextlib.asynccontextmanager
    async def _lend(self, blocking: bool) -> AsyncIterator[Any]:
        """A second handle on the kernel, for a hook, while this one holds the turn."""
        lent = AsyncSession(self._engine, self.name, (), None)
        try:
            yield Session(lent, Portal(asyncio.get_running_loop())) if blocking else lent
        finally:
            lent._returned = True
            if lent._holder:  # the hook ran out of time, and its thread is still waiting
                lent._holder.cancel()
                await asyncio.wait([lent._holder])


def _check_text(what: str, text: str) -> None:
    if not isinstance(text, str):
        raise InvalidRequest(f"{what} must be text, not {type(text).__name__}")
    if len(text) > MAX_INPUT:
        raise InvalidRequest(
            f"{what} has {len(text):,} characters, over the limit of {MAX_INPUT:,}; "
            "put large data in a file"
        )


def _limit(timeout: float | None, policy: Policy) -> float | None:
    if timeout is None:
        return policy.timeout
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidRequest(f"timeout is {timeout!r}; give a number of seconds above 0")
    return None if math.isinf(timeout) else timeout
