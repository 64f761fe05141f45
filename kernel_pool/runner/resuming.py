"""Runs a notebook again from the first cell that a change affects.

A `Resumer` keeps sleeping copies of a session between the cells, and what each cell used. The next
run goes back to the latest copy whose cells would still do the same.
"""

import asyncio
import contextlib
import copy
import functools
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import CannotFork, InvalidRequest
from ..formats.notebook_file import MAX_SIZE
from ..inside.protocol import ListAccesses, Observe
from ..kernels.kernel import EXIT_GRACE, Kernel
from ..local_run import Caller, withheld
from ..sandboxes import tracing
from ..sandboxes.base import CannotStart
from ..session.safeguards import Safeguards
from ..session.session import AsyncSession
from ..state.log import CellLog
from ..state.state import CHECKPOINT, State
from ..tasks import in_thread
from . import sweeps
from .cache.passes import watch_python
from .cache.states import States
from .conventions import Plan, Step
from .notebook import Head
from .observations import Observation, Scope
from .options import Rules
from .private_files import PrivateFiles

MAX_STATES = 24
_WORTH_A_FORK = 0.5  # seconds. With pandas, a fork and the pages that are then copied take 50 ms.
_FEW_CELLS = 8  # so few can each have a state, however quick they are
ALWAYS_RUN, KEEP = "always-run", "keep"


@dataclass(eq=False)
class _Passed:
    """A cell that passed, and the state after it if that was kept."""

    key: str
    number: int
    seconds: float
    """How long it took to get from the top to the end of this cell."""
    used: Observation
    why_run: str | None
    """Why it has to run again, as a clause about it."""
    saved: State | None = None
    head: Head | None = None
    start: Kernel | None = None
    """The private files that its run began with."""
    why_unsaved: str = "it would have saved little time"


class Place(NamedTuple):
    name: str = ""
    """It tells the notebook from the session's others."""
    folder: str = ""
    """Where its cells start, below the working folder."""


@dataclass
class Resumption:
    session: AsyncSession
    """The handle on which to run the rest."""
    head: Head | None
    reason: str
    """Why no more cells were kept."""

    @property
    def kept(self) -> int:
        return len(self.head.cells) if self.head else 0

    @property
    def seconds_saved(self) -> float:
        return self.head.seconds if self.head else 0


class Resumer:
    """The kept states of one session."""

    def __init__(self, state: State) -> None:
        self._state, self._files, self._digests = state, PrivateFiles(state), States()
        self._log_limit = state.log.max_size  # which would drop a notebook's first outputs
        self._passed: list[_Passed] = []
        self._setting: object = None
        self._name: str | None = None
        self._failed: str | None = None  # the key of the cell at which the last run stopped
        self._scope: Scope | None = None
        self._sandbox = state.main.kernel.supervisor
        self._never: str | None = None  # why nothing can be kept
        self._steps: Sequence[Step] = ()
        self._keys: list[str] = []
        self._handle: AsyncSession | None = None
        self._interrupts = self._kept = 0
        self._edited = 0  # how many cells lie above the first that had to run
        self._is_running = self._was_connected = False
        self.observations: list[Observation] = []
        """What the cells of the latest run used, the kept ones too."""
        self.stop_early = False
        """Set this to end the run once its present cell has passed and been kept."""

    @property
    def was_interrupted(self) -> bool:
        """Whether an interrupt has come during this run, if only between two cells."""
        return self._state.interrupts > self._interrupts

    @contextlib.asynccontextmanager
    async def resumed(
        self, session: AsyncSession, plan: Plan, rules: Rules, caller: Caller | None, place: Place
    ) -> AsyncIterator[Resumption]:
        """Go back as far as is needed. The block runs the rest, and calls `after_cell`.

        With a `caller`, the cells stand in for a run outside a sandbox.
        """
        state, folder = self._state, place.folder
        async with session._turn():
            if self._name not in (None, place.name):  # what the other one wrote is now the user's
                await state.settle()
                self.clear()
            self._name = place.name
            session._context.undo.clear()
            self._handle = handle = _as_notebook(session)
            self._steps, self._keys = plan.steps, keys_of(plan, rules)
            self._interrupts, self.stop_early, self.observations = state.interrupts, False, []
            # A hook may look at the cells to come, and under --strict what it finds fails a cell.
            whole = self._keys if rules.strict and session._hooks else None
            setting = (rules, plan.execution, plan.is_kept, folder, whole)
            try:
                await self._end_kernels()
                reason = await self._drop_stale(setting, caller)
                resumption = await self._go_back(handle, reason, folder)
                self._kept = resumption.kept
                self._is_running, self._was_connected = True, False  # a copy has no connection
                try:
                    yield resumption
                finally:
                    await self._finish()
            finally:
                self._handle, state.trace, state.main.kernel.subfolder = None, None, ""
                state.log.max_size = self._log_limit
                handle._context.checkpoints.clear()
                session._context.cells_run += handle._context.cells_run
                if not state.closed:
                    state.defer(self._tidy_up())

    async def after_cell(self, head: Head) -> None:
        """Note what the cell that has just passed used, and keep the state if that is of use."""
        if self._log_limit and self._state.log.size > MAX_SIZE:
            raise InvalidRequest(f"the notebook's outputs are over {MAX_SIZE >> 20} MB; show less")
        count, passed = len(head.cells), self._passed
        if self._never or len(passed) != count - 1 or (passed and passed[-1].why_run):
            await self._note_cell(reads_files=False)
        else:
            await self._keep(self._steps[count - 1], head)
        is_done = count == len(self._steps)
        if not is_done and (self.stop_early or self.was_interrupted):
            raise asyncio.CancelledError

    async def so_far(self) -> list[Observation]:
        """`observations`, and what the cell that is running has used until now."""
        while self._is_running:
            finished = [*self.observations]
            running = await self._observe(reads_files=False, again=True)
            if finished == self.observations:
                return [*finished, running]
        return self.observations

    def clear(self) -> None:
        self._drop_from(0)
        self._files.clear()
        self._setting = None

    # Before the run.

    async def _end_kernels(self) -> None:
        """End the last run, and note which of its cells used a private file that has changed."""
        state = self._state
        await state.settle()
        if state.main.kernel.lost or state.main.kernel.supervisor is not self._sandbox:
            self.clear()
            self._sandbox = (await state.ready()).supervisor
        changed = await self._files.before_a_run()
        untraced = next((name for name in changed if name.startswith("/")), None)
        for each in self._passed:
            if not each.why_run and (name := each.used.used_one_of(changed)):
                each.why_run = f"{name} has changed since it used it"
            elif not each.why_run and untraced:
                each.why_run = f"{untraced} has changed, and it may have used it"
        await asyncio.gather(*(slot.kernel.end(EXIT_GRACE) for slot in state.slots))

    async def _drop_stale(self, setting: object, caller: Caller | None) -> str:
        """Forget the cells that have to run again, and say why the first of them has to."""
        before, self._setting = self._setting, setting
        sources = self._sandbox.basis.sources
        if before != setting or (sources and sources.changed()):
            self._drop_from(0)
            return "its settings have changed" if before else "this is its first run"
        count, reason = await in_thread(self._first_stale, caller)
        self._edited = count
        if count < len(self._steps):
            self._drop_from(count)
        return self._never or reason

    def _first_stale(self, caller: Caller | None) -> tuple[int, str]:
        for index, (step, key) in enumerate(zip(self._steps, self._keys, strict=True)):
            cell = _name(step.number)
            if index == len(self._passed):
                why = (
                    "failed or was stopped last time"
                    if key == self._failed
                    else "is new or was edited"
                )
                return index, f"{cell} {why}"
            earlier = self._passed[index]
            if earlier.key != key:
                return index, f"{cell} is new or was edited"
            if earlier.why_run:
                return index, f"{cell} cannot be kept, as {earlier.why_run}"
            if path := earlier.used.change(self._digests):
                return index, f"{path} has changed since {cell} used it"
            lookups = earlier.head.lookups if earlier.head else ()
            if caller and any(withheld.among(lookups, caller, self._state.policy)):
                return index, f"something that {cell} looked for is now outside its sandbox"
        return len(self._steps), "nothing has changed" if self._steps else "it has no code to run"

    async def _go_back(self, handle: AsyncSession, reason: str, folder: str) -> Resumption:
        state, more = self._state, ""
        for count in range(min(len(self._passed), len(self._steps)), 0, -1):
            cell = self._passed[count - 1]
            if cell.head and await self._restore(cell):
                if count < len(self._steps):
                    self._drop_from(count)
                self.observations = [each.used for each in self._passed[:count]]
                state.trace, state.main.kernel.subfolder = self._plan(), folder
                return Resumption(handle, self._renumbered(cell.head), reason + more)
            name = _name(self._steps[count - 1].number)
            more = more or f", and there is no state from after {name}: {cell.why_unsaved}"
        self._drop_from(0)
        await self._start_clean(handle, folder)
        return Resumption(handle, None, self._never or reason + more)

    async def _restore(self, cell: _Passed) -> bool:
        if not _is_alive(cell) or not cell.saved:
            return False
        try:
            await self._state.restore(cell.saved)
            _check_whole(self._state)
            await self._files.catch_up(cell.start)
        except CannotFork as error:
            cell.why_unsaved = str(error)
            await self._state.main.kernel.end(0)
            return False
        return True

    async def _start_clean(self, handle: AsyncSession, folder: str) -> None:
        state, kernel = self._state, self._state.main.kernel
        await self._files.put_back()
        self._scope = Scope.of(kernel, state.policy, (await kernel.observe(Observe())).root)
        state.trace, kernel.subfolder, state.log = self._plan(), folder, CellLog(None)
        await state.restart(state.trace)
        if not state.can_fork:
            name = "Deno" if handle.language == "deno" else "its kernel"
            self._never = f"{name} cannot be copied, so it runs from the top"
        is_python = state.trace and state.main.language.dialect == "python"
        if is_python and (problem := await watch_python(handle, hasten=True)):
            raise InvalidRequest(f"the session's Python cannot be watched: {problem}")

    def _plan(self) -> dict[str, Any] | None:
        """The order for a kernel's tracer."""
        assert self._scope
        try:
            if self._state.main.kernel.sandbox.name == "none":
                raise CannotStart("with no sandbox, what its cells use cannot be watched")
            within = [*self._scope.key.mounts, self._scope.work, *self._scope.unsaved]
            where = {"within": within, "without": ["/sys"]}
            return tracing.plan() | where | {"network": self._scope.has_network}
        except CannotStart as reason:
            self._never = f"it runs from the top: {reason}"
            return None

    def _renumbered(self, head: Head) -> Head:
        """A text cell that was added or removed changes the numbers of the cells below it."""
        now = {old.cell: step.number for old, step in zip(head.cells, self._steps, strict=False)}
        cells = [replace(each, cell=now[each.cell]) for each in head.cells]
        warnings = [replace(each, cell=now.get(each.cell or 0)) for each in head.warnings]
        return replace(head, cells=cells, warnings=warnings)

    # During the run, and after it.

    async def _keep(self, step: Step, head: Head) -> None:
        """Record a cell above which all can be kept, with the state after it if that is of use."""
        count, tags = len(head.cells), step.cell["metadata"].get("tags", ())
        why_run = f"it is tagged {ALWAYS_RUN}" if ALWAYS_RUN in tags and KEEP not in tags else None
        saved, why_unsaved, was_connected = None, _Passed.why_unsaved, self._was_connected
        with contextlib.ExitStack() as unless_kept:
            # The copy comes first, or a thread could read a file for it after the report.
            if not why_run and (worth := self._worth(count, head.seconds)) is not None:
                try:
                    saved = await self._save(worth)
                    unless_kept.callback(saved.discard)
                except CannotFork as error:
                    why_unsaved = str(error)
            used = await self._note_cell(reads_files=True)
            online = None if KEEP in tags else _network(used, was_connected)
            why_run = why_run or used.doubt or online
            cell = _Passed(self._keys[count - 1], step.number, head.seconds, used, why_run)
            cell.why_unsaved = why_unsaved
            self._passed.append(cell)
            if saved and not why_run:
                cell.saved, cell.head, cell.start = saved, head, self._files.start
                unless_kept.pop_all()
                self._thin_out()

    async def _note_cell(self, *, reads_files: bool) -> Observation:
        self.observations.append(used := await self._observe(reads_files=reads_files))
        self._was_connected = used.stays_connected
        for each in self._passed if used.reads_details else ():
            each.used.note_details(used)
        return used

    async def _observe(self, *, reads_files: bool, again: bool = False) -> Observation:
        assert self._scope
        question = ListAccesses(so_far=True, again=again)
        answers = [(await slot.kernel.ask(question)).data for slot in self._state.slots]
        made = functools.partial(Observation, answers, self._scope)
        return await in_thread(made, self._digests if reads_files else None)

    def _worth(self, count: int, seconds: float) -> float | None:
        """The time that a state after so many cells would save. None if others save more."""
        gaps = self._gaps()
        worth = seconds - max((each.seconds for each in gaps), default=0)
        is_near_the_end = count == len(self._steps) - 1 or self.stop_early
        is_one_of_few = len(self._steps) - self._kept <= _FEW_CELLS
        least = _WORTH_A_FORK if len(gaps) < MAX_STATES else max(_WORTH_A_FORK, min(gaps.values()))
        is_before_the_edit = count == self._edited  # where the next edit is likely to be
        is_of_use = is_near_the_end or is_one_of_few or is_before_the_edit or worth > least
        return worth if is_of_use else None

    def _gaps(self) -> dict[_Passed, float]:
        """For each kept state, the seconds since the one before it."""
        gaps, before = {}, 0.0
        for each in filter(_is_alive, self._passed):
            gaps[each], before = each.seconds - before, each.seconds
        return gaps

    def _thin_out(self) -> None:
        if len(gaps := self._gaps()) > MAX_STATES:
            _let_go(min([*gaps][:-2], key=gaps.__getitem__))

    async def _save(self, worth: float) -> State:
        assert self._handle
        if not self._state.can_fork:
            raise CannotFork("it has run JavaScript, and Deno cannot be copied")
        await sweeps.check_forkable(self._handle)
        saved = await self._state.fork(CHECKPOINT._replace(own_record=True, worth=worth))
        try:
            _check_whole(saved)
        except CannotFork:
            saved.discard()
            raise
        return saved

    async def _finish(self) -> None:
        """Note what the cell that failed used, and what threads and exit handlers did."""
        self._is_running, count = False, len(self.observations)
        self._failed = self._keys[count] if count < len(self._keys) else None
        if not self._state.closed:
            self.observations.append(await self._observe(reads_files=False))

    async def _tidy_up(self) -> None:
        await self._files.after_a_run()
        self._files.release(but=(each.start for each in self._passed))

    def _drop_from(self, index: int) -> None:
        for each in self._passed[index:]:
            _let_go(each)
        del self._passed[index:]


def keys_of(plan: Plan, rules: Rules) -> list[str]:
    """For each step, all in the notebook that decides what it does and whether it passes."""

    def key(step: Step) -> str:
        tags = [tag for tag in (ALWAYS_RUN, KEEP) if tag in step.cell["metadata"].get("tags", ())]
        errors = [each.get("ename") for each in step.saved or () if rules.expect_saved_errors]
        parts = step.source, step.may_raise, step.mocks, step.afterwards, step.hidden, tags, errors
        return json.dumps(parts, default=str)

    return [*map(key, plan.steps)]


def _as_notebook(session: AsyncSession) -> AsyncSession:
    """A second handle on the session, whose cells follow a notebook's conventions."""
    context = session._context.for_fork(session._state)
    context.origin, context.as_notebook = copy.copy(session._context.origin), True
    context.safeguards = Safeguards(session.policy, as_notebook=True)
    return AsyncSession(context, session._registry)


def _network(used: Observation, was_connected: bool) -> str | None:
    advice = f"tag it {KEEP} if its result may be used again"
    if used.connected:
        return f"it used the network; {advice}"
    if was_connected:
        return f"it began with a connection open, which it may have used; {advice}"
    return None


def _check_whole(state: State) -> None:
    if left := state.left_behind:
        raise CannotFork(f"a copy would lose {left[0]}")


def _is_alive(cell: _Passed) -> bool:
    if cell.saved and any(slot.kernel.exited for slot in cell.saved.slots):
        _let_go(cell)
        cell.why_unsaved = "it was dropped to make room"
    return cell.saved is not None


def _let_go(cell: _Passed) -> None:
    if cell.saved:
        cell.saved.discard()
    cell.saved = cell.start = None


def _name(number: int) -> str:
    return f"cell {number}" if number else "the cell of parameters"
