"""A stateful conversation with one kernel."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from ..errors import CallFailed, CannotFork, Closed, InvalidRequest
from ..formats import notebook_file
from ..hooks import Cell
from ..inside.frames import MIB
from ..masking import secrets_of
from ..policy import Policy
from ..result import Result
from ..workdir import transfer
from ..workdir.transfer import StrPath
from . import branches, values
from .arguments import check_cell, time_limit
from .blocking import QUEUE_TIMEOUT, Portal
from .cell_flow import CellFlow, OnOutput, Request
from .checkpoints import Checkpoint, Checkpoints, left_behind
from .engine import Engine, Perform
from .hook_chain import HookChain
from .magics import Magics, hook_for, with_hook
from .race import Combine, Contest, Race, Rules, Score, Select
from .transcript import Transcript
from .values import Merge

if TYPE_CHECKING:
    from nbformat import NotebookNode

    from ..pool.registry import Registry

_TRANSCRIPT_SIZE = 32 * MIB
_CALLS = {"deno": "{}(...[])", "bash": '{} "$@"', "sql": "SELECT {}()"}  # as hooks see a call


class AsyncSession:
    """Made by `AsyncPool.session`. Calls on one session run in the order that they were made."""

    def __init__(
        self,
        engine: Engine,
        registry: "Registry",
        transcript: Transcript | None = None,
        ancestors: tuple[str, ...] = (),
        lender: "AsyncSession | None" = None,
    ) -> None:
        """One with a `lender` is a hook's handle on that session."""
        self._engine, self._registry, self._ancestors = engine, registry, ancestors
        self._lender = lender
        self._hooks: Sequence[Any] = () if lender else registry.hooks
        self._closing: asyncio.Future[None] | None = None
        self._transcript = transcript or Transcript(
            None if engine.as_notebook else _TRANSCRIPT_SIZE
        )
        self._checkpoints = lender._checkpoints if lender else Checkpoints(registry.max_checkpoints)
        self._magics = Magics(engine, self._checkpoints)
        self._lock = asyncio.Lock()
        self._holder: asyncio.Task[Any] | None = None
        self._returned = self._pinned = False
        self._failed: tuple[str, Result] | None = None  # the last cell that did, for %fix
        self._opened = time.monotonic()
        self._calls = self._queued = self._attached = 0
        if audit := engine._monitor.audit:
            audit.hide(secrets_of(self))

    @property
    def id(self) -> str:
        return self._engine.id

    @property
    def name(self) -> str | None:
        return self._engine.origin.name

    @property
    def language(self) -> str:
        return self._engine.language.name

    @property
    def policy(self) -> Policy:
        return self._engine.policy

    @property
    def closed(self) -> bool:
        return self._engine.closed or self._returned

    @property
    def pinned(self) -> bool:
        return self._owner._pinned

    @property
    def read_only(self) -> bool:
        return "read_only" in self._engine.kernel.confinement

    @property
    def left_behind(self) -> tuple[str, ...]:
        """The threads, child processes and sockets that a fork or a rollback did not carry over."""
        return left_behind(self._engine)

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
        succeed, the variables are put back. `replay` is as for `fork`.
        """
        check_cell(code, stdin, on_output)
        limit = time_limit(timeout, self.policy)
        request = Request(limit, stdin, on_output, atomic=bool(atomic), replay=replay)
        async with self._turn():
            return await self._run(code, request)

    async def get(self, name: str) -> Any:
        """A copy of a variable, which must be plain data, an array or a table."""
        async with self._turn():
            return await values.get(self._engine, name)

    async def set(self, name: str, value: Any) -> None:
        """Give a variable a copy of plain data, an array or a table."""
        await self._set_all({name: value} if isinstance(name, str) else {None: value})

    async def call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function of the session. If it fails, this raises `CallFailed`."""
        engine, returned = self._engine, []
        name = values.check_name(engine, name, callable=True)

        async def perform(cell: CellFlow) -> None:
            request = await values.prepare_call(engine, name, arguments, keywords)
            returned.append(await values.call(engine, request, cell))

        code = _CALLS.get(self.language, "{}(...)").format(name)
        async with self._turn():
            request = Request(self.policy.timeout, None, None, silent=True)
            result = await self._run(code, request, perform)
        if not (result.ok and returned and not result.state_lost):
            raise CallFailed(f"{name}: {result.message or 'a hook answered for it'}", result)
        return returned[0]

    async def fork(
        self,
        *,
        name: str | None = None,
        read_only: bool = False,
        reseed: bool = False,
        replay: bool = False,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> "AsyncSession":
        """A new session with a copy of this one's state, in the same sandbox.

        With `read_only` it cannot change files. With `reseed` its random numbers differ. `replay`
        lets a kernel that cannot fork run its cells again. `timeout` is for the pool's queue.
        """
        how = {"read_only": bool(read_only), "reseed": bool(reseed)}
        async with self._turn():
            start = functools.partial(branches.copy_live, self._engine, replay, **how)
            transcript, ancestors = self._owner._transcript.copy(), (*self._ancestors, self.id)
            return await self._registry.open(start, timeout, name, transcript, ancestors)

    async def checkpoint(self, *, replay: bool = False) -> Checkpoint:
        """Keep the present state, but for files, to go back to."""
        async with self._turn():
            return await self._checkpoints.add(self._engine, self._owner._transcript, replay)

    async def rollback(self, checkpoint: Checkpoint) -> None:
        """Go back, or forward, to one of this session's checkpoints. They all stay."""
        async with self._turn():
            self._transcript = await self._checkpoints.roll_back(self._engine, checkpoint)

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
        wins. `adopt` makes the winner's state this session's. `timeout` is for each path.
        """
        rules = Rules(paths, select, score, merge, adopt, replay, bool(self._hooks))
        for code in paths.values():
            check_cell(code)
        request = Request(time_limit(timeout, self.policy), None, None)
        racers: dict[str, AsyncSession] = {}

        async def run_cell(name: str, engine: Engine, code: str, is_score: bool) -> Result:
            if is_score:
                return await racers[name]._run(code, request, kept=False)
            racer = racers[name] = AsyncSession(engine, self._registry, self._transcript.copy())
            racer._hooks, engine.origin.name = self._hooks, self.name
            try:
                return await racer._run(code, request)
            finally:
                racer._checkpoints.clear()

        async with self._turn():
            contest = Contest(self._engine, rules, run_cell)
            outcome = await contest.run()
            if adopt and outcome.winner is not None and contest.can_adopt:
                self._transcript = racers[outcome.winner]._transcript
            elif adopt and outcome.winner is not None:
                outcome.results[outcome.winner] = await self._run(paths[outcome.winner], request)
            return outcome

    async def merge(
        self, other: "AsyncSession", names: Iterable[str], *, overwrite: bool = True
    ) -> Merge:
        """Copy variables from `other`, all or none. One that has another value here is a conflict,
        and is kept unless `overwrite`.
        """
        is_peer = isinstance(other, AsyncSession) and other._registry is self._registry
        if not is_peer or other._engine is self._engine:
            raise InvalidRequest("merge takes another session of the same pool, and then names")
        if not isinstance(names, Iterable):
            raise InvalidRequest(f"names must be a list of names, not {type(names).__name__}")
        listed = [names] if isinstance(names, str) else names
        chosen = [*dict.fromkeys(values.check_name(self._engine, name) for name in listed)]
        first, second = sorted((self, other), key=lambda each: each.id)  # or two could deadlock
        async with first._turn(), second._turn():
            return await values.merge(self._engine, other._engine, chosen, overwrite)

    async def pin(self, pinned: bool = True) -> None:
        """A pinned session is never evicted."""
        self._engine.check_open()
        self._owner._pinned = bool(pinned)

    async def interrupt(self) -> None:
        """Interrupt the running cell, as Ctrl-C would. It does nothing if none is running."""
        self._engine.interrupt()

    async def restart(self) -> None:
        """Stop any running cell and start a new kernel. The working folder's files stay."""
        self._engine.interrupt(insist=True)
        async with self._turn():
            self._magics = Magics(self._engine, self._checkpoints)
            await self._engine.restart()

    async def close(self) -> None:
        """End the kernel and delete the private folders. A running cell raises `Closed`."""
        if self._owner is not self:
            raise InvalidRequest("a hook cannot close the session that it was lent")
        await asyncio.shield(self._begin_closing())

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
        self._attached += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _owner(self) -> "AsyncSession":
        """No attribute holds it, or a closed session's outputs would wait for the collector."""
        return self._lender or self

    @property
    def _is_idle(self) -> bool:
        return not (self.closed or self._pinned or self._attached or self._queued)

    def _begin_closing(self) -> asyncio.Future[None]:
        if self._closing is None:
            self._engine.closed = True
            self._closing = self._registry.release(self)
        return self._closing

    async def _run(
        self, code: str, request: Request, perform: Perform | None = None, kept: bool = True
    ) -> Result:
        """The caller has the turn. Our own code passes only the hooks that mask secrets."""
        kept &= not request.silent
        engine, number = self._engine, len(self._transcript.cells) + kept
        cell = Cell(code, self.language, number, self.id, None, engine.memory, engine.later)
        hooks = [hook for hook in self._hooks if not request.ours or getattr(hook, "_masks", False)]
        magic = hook_for(code) if kept else None
        if magic:  # it comes first, so that the others see the code that it may put in its place
            hooks = await with_hook(magic, hooks)
        chain = HookChain(hooks, cell, self._lend)
        result = await engine.run(
            chain,
            self._transcript if kept else Transcript(None),
            request,
            perform or self._magics.perform,
        )
        result = result if request.ours else chain.masked(result)
        is_about_another = magic and chain.cell.code == code
        if kept and not is_about_another and result.status not in ("ok", "rejected"):
            self._failed = chain.cell.code, result.model_copy(update={"outputs": [], "stdout": ""})
        return result

    async def _run_aside(self, code: str, timeout: float | None, *, ours: bool) -> Result:
        """Run code that is no cell of the notebook."""
        async with self._turn():
            return await self._run(code, Request(timeout, None, None, silent=True, ours=ours))

    @contextlib.asynccontextmanager
    async def _trial(
        self, *, offline: bool, needed: Sequence[str] = ()
    ) -> AsyncIterator["AsyncSession"]:
        """A branch whose changes to files are its own, and are dropped with it. It passes only the
        hooks that guard or mask. A kernel that cannot fork runs its cells again, in the branch.
        It can change the files that are `needed`, however large their folder is.
        """
        engine = self._engine
        offline &= self.policy.network or bool(self.policy.allow_hosts)
        async with self._turn():
            if offline and not all(each.kernel.forks for each in engine.family):
                raise CannotFork("its cells would have to run again, with the network open")
            how = {"trial": "offline" if offline else True, "needed": [*needed]}
            branch = await branches.copy_live(engine, True, **how)
        engine.racers.append(branch)
        trial = AsyncSession(branch, self._registry)
        trial._hooks = [hook for hook in self._owner._hooks if _protects(hook)]
        try:
            yield trial
        finally:
            with contextlib.suppress(ValueError):
                engine.racers.remove(branch)
            branch.closed = True
            trial._checkpoints.clear()
            branches.discard(branch)
            await asyncio.shield(branch.close())

    async def _set_all(self, variables: Mapping[Any, Any]) -> None:
        async with self._turn():
            await values.put(self._engine, variables)

    def _notebook(self, path: StrPath | None) -> "NotebookNode":
        engine = self._engine
        notebook = self._transcript.to_notebook(engine.language, engine.kernel.language_info)
        if path is not None:
            notebook_file.write(notebook, Path(path).parent.resolve() / Path(path).name)
        return notebook

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._holder is asyncio.current_task():
            raise InvalidRequest("on_output cannot wait for its own session; call it afterwards")
        self._queued += 1
        try:
            async with self._lock:
                if self._returned:
                    raise Closed("a hook may use the session only until it returns")
                self._engine.check_open()
                self._holder = asyncio.current_task()
                try:
                    yield
                finally:
                    self._holder = None
        finally:
            self._queued -= 1
            self._calls += 1
            self._registry.used(self)

    @contextlib.asynccontextmanager
    async def _lend(self, blocking: bool) -> AsyncIterator[Any]:
        """A second handle on the kernel, for a hook, while this one holds the turn."""
        lent = AsyncSession(self._engine, self._registry, None, self._ancestors, lender=self)
        try:
            yield Portal(asyncio.get_running_loop()).wrap(lent) if blocking else lent
        finally:
            lent._returned = True
            if lent._holder:  # the hook ran out of time, and its thread is still waiting
                lent._holder.cancel()
                await asyncio.wait([lent._holder])


def _protects(hook: object) -> bool:
    return bool(getattr(hook, "required", False) or getattr(hook, "_masks", False))
