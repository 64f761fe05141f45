"""`AsyncSession`: the public methods of a session. `run.py` has the path of each cell."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from ..errors import CallFailed, Closed, InvalidRequest
from ..formats import notebook_file
from ..formats.terminal import log_line
from ..inside.protocol import MIB, ForkOptions
from ..masking import secrets_of
from ..policy import Policy
from ..result import Result
from ..state.checkpoints import Checkpoint
from ..workdir import transfer
from ..workdir.transfer import FileInfo, StrPath
from . import undoing
from .race import Combine, Race, Rules, Score, Select, run_race
from .run import CellRun, Context, OnOutput, Perform, Request, check_cell, time_limit
from .undoing import Undone
from .values import Merge, Values, check_name

if TYPE_CHECKING:
    from nbformat import NotebookNode

    from ..pool.registry import Registry
    from ..runner.in_session import Run

log = logging.getLogger("kernel_pool")

QUEUE_TIMEOUT = 60
_EXIT_LIMIT, _JUPYTERS_EXIT_LIMIT = 30, 5  # seconds for exit handlers; Jupyter waits no longer
_CALLS = {"deno": "{}(...[])", "bash": '{} "$@"', "sql": "SELECT {}()"}  # as hooks see a call


class AsyncSession:
    """Made by `AsyncPool.session`. Calls on one session run in the order that they were made."""

    def __init__(
        self,
        context: Context,
        registry: "Registry",
        ancestors: tuple[str, ...] = (),
        lender: "AsyncSession | None" = None,
    ) -> None:
        """With a `lender`, this is a hook's second handle on that session."""
        self._context, self._state = context, context.state
        self._registry, self._ancestors, self._lender = registry, ancestors, lender
        self._hooks: Sequence[Any] = () if lender else registry.hooks
        self._borrower: Any = None  # the hook that holds this handle
        self._closing: asyncio.Future[None] | None = None
        self._lock = asyncio.Lock()
        self._holder: asyncio.Task[Any] | None = None
        self._returned = self._pinned = False
        self._cut_short: str | None = None  # why its exit handlers did not finish
        self._last_used = time.monotonic()
        self._calls = self._queued = self._attached = 0
        if audit := context.monitor.audit:
            audit.hide(secrets_of(self))

    @property
    def id(self) -> str:
        return self._context.origin.session

    @property
    def name(self) -> str | None:
        return self._context.origin.name

    @property
    def language(self) -> str:
        return self._state.main.language.name

    @property
    def policy(self) -> Policy:
        return self._state.policy

    @property
    def closed(self) -> bool:
        return self._state.closed or self._returned

    @property
    def pinned(self) -> bool:
        return self._owner._pinned

    @property
    def read_only(self) -> bool:
        return bool(self._state.main.kernel.read_only_area)

    @property
    def left_behind(self) -> tuple[str, ...]:
        """The child processes and connections that a fork or a rollback did not carry over."""
        return self._state.left_behind

    @property
    def parent(self) -> "AsyncSession | None":
        """The nearest open session that it was forked from."""
        found = map(self._registry.sessions.get, reversed(self._ancestors))
        return next((each for each in found if each and not each.closed), None)

    @property
    def children(self) -> "list[AsyncSession]":
        others = list(self._registry.sessions.values())
        return [each for each in others if each.parent is self._owner and not each.closed]

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str | None = None,
        on_output: OnOutput | None = None,
        atomic: bool = False,
        replay: bool = False,
    ) -> Result:
        """Run a cell. A cell that fails gives a `Result` that says so.

        `timeout` replaces the policy's; `math.inf` lifts it. `stdin` is all that the cell can read.
        `on_output`, plain or async, gets each nbformat output as it comes. If the call is cancelled
        or `on_output` raises, the cell is stopped as at a timeout. If an `atomic` cell does not
        succeed, the variables and the private files are put back. `replay` is as for `fork`.
        """
        check_cell(code, stdin, on_output)
        limit = time_limit(timeout, self.policy)
        request = Request(limit, stdin, on_output, atomic=bool(atomic), replay=replay)
        async with self._turn():
            return await self._run(code, request)

    async def run_notebook(
        self,
        notebook: "StrPath | Mapping[str, Any]",
        *,
        until: int | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> "Run":
        """Run a notebook, given as a path or as a notebook, in place of the session's variables.

        Called again, it goes back to the state before the first cell that a change affects, and
        runs the rest. The outputs and files are those of a clean run. `until` is the number, id or
        tag of the last cell to run. `parameters` replace the defaults in the cell of that tag.
        """
        from ..runner.in_session import run_notebook

        return await run_notebook(self, notebook, until, parameters)

    async def get(self, name: str) -> Any:
        """A copy of a variable, which must be plain data, an array or a table."""
        async with self._turn():
            return await Values(self._context).get(name)

    async def set(self, name: str, value: Any) -> None:
        """Give a variable a copy of plain data, an array or a table."""
        await self._set_all({name: value} if isinstance(name, str) else {None: value})

    async def call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function of the session. If it fails, this raises `CallFailed`."""
        name, returned = check_name(self._state.main.language, name, callable=True), []

        async def perform(cell: CellRun) -> None:
            returned.append(await Values(self._context).call(cell, name, arguments, keywords))

        code = _CALLS.get(self.language, "{}(...)").format(name)
        async with self._turn():
            result = await self._run(code, Request(self.policy.timeout, silent=True), perform)
        if not (result.ok and returned and not result.state_lost):
            raise CallFailed(f"{name}: {result.message or 'a hook answered for it'}", result)
        return returned[0]

    async def fork(
        self,
        *,
        name: str | None = None,
        files: Literal["own", "shared"] = "own",
        read_only: bool = False,
        reseed: bool = False,
        replay: bool = False,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> "AsyncSession":
        """A new session with a copy of this one's variables, threads and private files. With
        `files="shared"` the two use the same files. They always share a sandbox and its limits.

        With `read_only` it cannot change files. With `reseed` its random numbers differ. `replay`
        lets a kernel that cannot fork, such as Deno's, run its cells again, which may change files
        again. `timeout` is for the pool's queue.
        """
        if files not in ("own", "shared"):
            raise InvalidRequest(f"files is {files!r:.80}; use 'own' or 'shared'")
        how = ForkOptions(own_files=files == "own", read_only=bool(read_only), reseed=bool(reseed))

        async def start() -> Context:
            made = self._context.for_fork(await self._state.fork(how, replay=replay))
            made.undo.keep(self._registry.undo)
            return made

        async with self._turn():
            return await self._registry.open(start, timeout, name, (*self._ancestors, self.id))

    async def checkpoint(self, *, replay: bool = False) -> Checkpoint:
        """Save the present state, with the private files, so that `rollback` can return to it. Past
        the pool's limit, 16 by default, the checkpoint that was unused for longest is dropped.

        `replay` lets a kernel that cannot fork, such as Deno's, run its cells again.
        """
        async with self._turn():
            made = await self._context.checkpoints.add(self._state, replay)
            if not self._lender:  # or its cell goes on to change the state
                self._context.undo.note_checkpoint(made)
            return made

    async def rollback(self, checkpoint: Checkpoint) -> None:
        """Go back or forward to a checkpoint, even after a crash. Every checkpoint is kept."""
        async with self._turn():
            if self._lender:  # its cell is still adding to the log
                await self._context.checkpoints.roll_back(self._state, checkpoint, keep_log=True)
            else:
                await undoing.roll_back(self._context, checkpoint, None)

    async def undo(self, cells: int = 1) -> Undone:
        """Go back to the state before the last `cells`, even after a crash. Files in granted
        folders stay as they are, and the result names those that changed.

        The pool must keep states, as with `Pool(undo=10)`. If the one that is asked for is gone,
        this raises `InvalidRequest` and changes nothing.
        """
        if type(cells) is not int or cells < 1:
            raise InvalidRequest(f"cells is {cells!r:.80}; give a whole number of 1 or more")
        if self._lender:
            raise InvalidRequest("a hook cannot undo cells; use checkpoint and rollback")
        async with self._turn():
            return await undoing.undo(self._context, cells, keep_log=False)

    async def race(
        self,
        paths: Mapping[str, str],
        *,
        select: Select = "fastest",
        score: Score | None = None,
        merge: Combine = False,
        adopt: bool = False,
        timeout: float | None = None,
        replay: bool = False,
    ) -> Race:
        """Run each cell on a branch of its own. The winner's files are kept, and with
        `select="all"` those of every success.

        `score` is a function of a `Result`, or an expression to run in the branch; the highest
        wins. `adopt` makes the winner's state this session's. `timeout` is for each cell.
        """
        rules = Rules(paths, select, score, merge, adopt, replay)
        for code in paths.values():
            check_cell(code)
        request = Request(time_limit(timeout, self.policy))
        async with self._turn():
            return await run_race(self, rules, request)

    async def merge(
        self, other: "AsyncSession", names: Iterable[str], *, overwrite: bool = True
    ) -> Merge:
        """Copy variables from `other`, all or none. A variable that has a different value here is a
        conflict, and keeps its value unless `overwrite`.
        """
        is_peer = isinstance(other, AsyncSession) and other._registry is self._registry
        if not is_peer or other._state is self._state:
            raise InvalidRequest("merge(other, names): other must be another session of this pool")
        if not isinstance(names, Iterable):
            raise InvalidRequest(f"names must be a list of names, not {type(names).__name__}")
        listed = [names] if isinstance(names, str) else names
        chosen = [*dict.fromkeys(check_name(self._state.main.language, name) for name in listed)]
        first, second = sorted((self, other), key=lambda each: each.id)  # or two could deadlock
        async with first._turn(), second._turn():
            self._note_change("merge")
            return await Values(self._context).merge(Values(other._context), chosen, overwrite)

    async def pin(self, pinned: bool = True) -> None:
        """A pinned session is never evicted, and a server does not close it for being idle."""
        self._state.check_open()
        self._owner._pinned = bool(pinned)

    async def interrupt(self) -> None:
        """Interrupt the running cell, as Ctrl-C would. It does nothing if none is running."""
        self._state.interrupt()

    async def restart(self) -> None:
        """Stop any running cell and start a new kernel. The working folder's files stay."""
        self._state.interrupt(insist=True)
        async with self._turn():
            self._context.atomic_cells, self._context.undo.rewinds = None, False
            self._context.undo.clear()
            await self._state.restart()

    async def close(self) -> None:
        """End the kernel and delete the private folders. A running cell raises `Closed`."""
        if self._owner is not self:
            raise InvalidRequest("a hook cannot close the session that it was lent")
        await asyncio.shield(self._begin_closing())

    async def upload(self, source: StrPath | bytes, name: StrPath | None = None) -> str:
        """Put bytes, or a file or folder of the host, in the session. Returns its `name` there,
        which is an absolute path or one in the working folder.
        """
        async with self._turn():
            self._note_change("upload")
            return await transfer.upload(await self._state.ready(), source, name)

    @overload
    async def download(self, name: StrPath) -> bytes: ...
    @overload
    async def download(self, name: StrPath, to: StrPath) -> Path: ...
    async def download(self, name: StrPath, to: StrPath | None = None) -> bytes | Path:
        """A file as bytes. With `to`, a file or a folder is saved at that host path, or in it."""
        async with self._turn():
            kernel, limit = await self._state.ready(), self.policy.disk_mb * MIB
            if to is None:
                return await transfer.download(kernel, name, limit)
            return await transfer.download_to(kernel, name, to, limit)

    async def list_files(self, path: StrPath = ".") -> list[FileInfo]:
        """List a folder, with sizes and times. `path` is absolute, or in the working folder."""
        async with self._turn():
            return await transfer.list_files(await self._state.ready(), path)

    async def remove(self, path: StrPath) -> None:
        """Remove a file, a link, or a folder with all that is in it. `path` is absolute, or in the
        working folder.
        """
        async with self._turn():
            self._note_change("remove")
            await transfer.remove(await self._state.ready(), path)

    async def to_notebook(self, path: StrPath | None = None) -> "NotebookNode":
        """The cells so far, with their outputs, also saved at `path` if one is given."""
        return self._notebook(path)

    async def __aenter__(self) -> Self:
        self._attached += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _owner(self) -> "AsyncSession":
        """The session behind a hook's handle. Not an attribute: a cycle would hold its outputs."""
        return self._lender or self

    @property
    def _is_idle(self) -> bool:
        return not (self.closed or self._pinned or self._attached or self._queued)

    async def _run(
        self, code: str, request: Request, perform: Perform | None = None, logged: bool = True
    ) -> Result:
        """Run a cell. The caller must hold the turn."""
        cell = CellRun(self._context, code, request, logged and not self._lender)
        return await cell.run(self._hooks, self._lend, perform)

    async def _run_hidden(self, code: str, timeout: float | None, *, internal: bool) -> Result:
        """Run code without adding it to the session's notebook."""
        async with self._turn():
            return await self._run(code, Request(timeout, silent=True, internal=internal))

    @contextlib.asynccontextmanager
    async def _trials(
        self, count: int, how: ForkOptions, *, replay: bool, hooks: Sequence[Any]
    ) -> AsyncIterator["list[AsyncSession]"]:
        """Sessions on forks that end with the block. They take no place in the pool.

        The caller must hold the turn as it enters.
        """
        async with self._state.trials(count, how, replay=replay) as forks:
            made = [AsyncSession(self._context.for_fork(each), self._registry) for each in forks]
            for each in made:
                each._hooks, each._context.origin.name = hooks, self.name
            try:
                yield made
            finally:
                for each in made:
                    each._context.checkpoints.clear()

    async def _set_all(self, variables: Mapping[Any, Any]) -> None:
        async with self._turn():
            self._note_change("set")
            await Values(self._context).set(variables)

    def _note_change(self, what: str) -> None:
        """What a hook does belongs to its cell."""
        if not self._lender:
            self._context.undo.note_change(what)

    def _notebook(self, path: StrPath | None) -> "NotebookNode":
        main = self._state.main
        notebook = self._state.log.to_notebook(main.language, main.kernel.language_info)
        if path is not None:
            notebook_file.write(notebook, Path(path).parent.resolve() / Path(path).name)
        return notebook

    def _begin_closing(self) -> asyncio.Future[None]:
        if self._closing is None:
            self._state.closed = True
            self._closing = self._registry.release(self)
        return self._closing

    async def _end(self) -> None:
        """Let the exit handlers run, and end every kernel."""
        safeguards, state = self._context.safeguards, self._state
        in_jupyter = bool(safeguards.local_run and safeguards.local_run.interactive)
        limit = _JUPYTERS_EXIT_LIMIT if in_jupyter else self.policy.timeout or _EXIT_LIMIT
        alive = [slot.kernel for slot in state.slots if not slot.kernel.exited]
        self._context.checkpoints.clear()
        if self._context.resumer:
            self._context.resumer.clear()
        try:
            await self._context.undo.close()
            if in_jupyter:
                await self._end_as_in_jupyter()
        finally:
            await state.close(limit)
        if any(kernel.exited and kernel.exited.cause == "late" for kernel in alive):
            remedy = "save in a cell" if in_jupyter else "raise --timeout (timeout=)"
            self._cut_short = (
                f"its exit handlers ran past the limit of {limit:g} s, and were killed; {remedy}"
            )
            log.warning("kpool: a session was closed, and %s", self._cut_short)

    async def _end_as_in_jupyter(self) -> None:
        """End the kernels, and copy out what their exit handlers save. The sandboxes stay."""
        slots = self._state.slots
        await asyncio.gather(*(slot.kernel.end(_JUPYTERS_EXIT_LIMIT) for slot in slots))
        for slot in slots:
            if said := await self._context.safeguards.last_look(slot):
                log.warning("kpool: as a kernel ended: %s", log_line(said))

    def _with_its_end(self, result: Result) -> Result:
        """The result of a closed session's only cell, failed if the exit handlers were killed."""
        if not (result.ok and self._cut_short):
            return result
        failed = {"status": "timeout", "message": self._cut_short, "exit_code": 1}
        return result.model_copy(update=failed)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Wait until the calls before this one have ended."""
        if self._holder is asyncio.current_task():
            raise InvalidRequest("on_output cannot wait for its own session; call it afterwards")
        self._queued += 1
        try:
            async with self._lock:
                if self._returned:
                    raise Closed("a hook may use the session only until it returns")
                self._state.check_open()
                self._holder = asyncio.current_task()
                undo = self._context.undo
                try:
                    if undo.is_on and not self._lender:
                        await undo.begin_turn()
                    yield
                finally:
                    self._holder = None
                    if undo.is_on and not self._lender:
                        undo.end_turn()
        finally:
            self._queued -= 1
            self._calls += 1
            self._last_used = time.monotonic()

    @contextlib.asynccontextmanager
    async def _lend(self, hook: Any, blocking: bool) -> AsyncIterator[Any]:
        """A second handle on the session, for a hook, while this one holds the turn."""
        from .blocking import Portal

        lent = AsyncSession(self._context, self._registry, self._ancestors, lender=self)
        lent._borrower = hook
        try:
            yield Portal(asyncio.get_running_loop()).wrap(lent) if blocking else lent
        finally:
            lent._returned = True
            if lent._holder:  # the hook ran out of time, and its thread is still waiting
                lent._holder.cancel()
                await asyncio.wait([lent._holder])
