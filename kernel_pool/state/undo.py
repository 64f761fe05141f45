"""The states before a session's last cells, which are kept without being asked for.

A state is copied a moment after a call has ended, while nobody waits. The next cell uses that copy
if nothing can have changed since, and otherwise waits for a new one.
"""

import asyncio
import itertools
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ..errors import KernelPoolError
from ..kernels.kernel import Kernel
from .checkpoints import Checkpoint, Checkpoints
from .project_files import Changed, Listing, ProjectFiles
from .state import CHECKPOINT, State

MAX_UNDO = 50
_DELAY = 0.05  # seconds, in which a result reaches its reader and a queued cell begins
_PATIENCE = 2  # seconds that a call waits for a copy which it did not order
_GLANCE = 0.1


@dataclass(eq=False)
class Saved:
    """The state between two cells, or the reason why it is not kept."""

    state: State | None = None
    why_gone: str = "it was not copied"
    files: Listing | None = None
    checkpoint: Checkpoint | None = None
    """A checkpoint of the same moment, which serves if the state is gone."""
    made: float = field(default_factory=time.monotonic)

    @property
    def is_kept(self) -> bool:
        return bool(self.state and not any(slot.kernel.exited for slot in self.state.slots))

    def drop(self, why: str) -> None:
        if self.state:
            self.state.discard()
            self.state, self.why_gone = None, why


@dataclass(eq=False, repr=False)
class Step:
    """A cell that has run, or a rollback."""

    code: str
    before: Saved
    """The state to which undoing it leads."""
    start: Saved
    """The state on which its code ran. That is an earlier one if the cell was rewound."""
    parent: "Step | None"
    """The step that led to `start`."""
    cell_id: str | None = None
    outdated: "Sequence[Step]" = ()
    """The cells that a rewind has taken back, and that have not run since."""
    is_deleted: bool = False
    """Whether its cell has been removed from the notebook since."""
    lost_state: bool = False
    """Whether the kernel died in it."""
    count: int | None = None
    began: int = field(default_factory=time.time_ns)
    ended: int | None = None
    then: dict[str, None] = field(default_factory=dict)
    """What else has changed the state, between it and the next step."""


class UndoHistory:
    """The steps of one session, and the states before the last `limit` of them."""

    def __init__(self, state: State, checkpoints: Checkpoints) -> None:
        self.is_on = False
        """Whether steps are recorded. Until then, nothing here costs a cell any time."""
        self.limit = 0
        self.rewinds = False
        """Set while `%rewind on` holds."""
        self.steps: list[Step] = []
        self.files = ProjectFiles(state.policy)
        self.refusal = ""
        """Why the last copy failed, if it did."""
        self._state, self._checkpoints = state, checkpoints
        self._kept: list[Saved] = []
        self._present: Saved | None = None
        self._checkpoint: Checkpoint | None = None  # one of the present state
        self._heads: weakref.WeakKeyDictionary[Checkpoint, Step | None]
        self._heads = weakref.WeakKeyDictionary()  # the step that led to each checkpoint
        self._still: tuple[Kernel, int] | None = None  # a kernel that does nothing until asked
        self._disturbed = False
        self._seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._copying: asyncio.Task[None] | None = None

    @property
    def last(self) -> Step | None:
        return self.steps[-1] if self.steps else None

    def keep(self, limit: int) -> None:
        """Keep the states before so many cells, from now on."""
        self.limit, self.is_on = limit, self.is_on or limit > 0
        self._trim()

    def clear(self) -> None:
        """Forget every step and free its state, since the session has begun anew."""
        self.steps.clear()
        self._heads.clear()
        self._present = self._checkpoint = self._still = None
        if self._timer:
            self._timer.cancel()
        self._trim()

    async def close(self) -> None:
        self.clear()
        if self._copying:
            self._copying.cancel()
            await asyncio.wait([self._copying])

    # Knowing whether the present state has been copied.

    async def begin_turn(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._trim()
        self._timer, self._still, self._disturbed = None, None, False
        deadline = time.monotonic() + _PATIENCE
        await self._wait_for_copy(lambda: time.monotonic() > deadline)

    def end_turn(self) -> None:
        """Any call may have changed the state, so it is copied again."""
        self._end_step()
        self._present = None
        if (self._kept or self._still) and not self._state.closed:
            self._timer = asyncio.get_running_loop().call_later(_DELAY, self._copy_ahead)

    def note_still(self, is_still: bool) -> None:
        """Note whether the main kernel will leave its state alone until the next request."""
        kernel = self._state.main.kernel
        self._still = (kernel, kernel.id) if is_still else None

    def note_change(self, what: str) -> None:
        """Note that something other than a cell changes the state. `what` names it to the user."""
        self._present = self._checkpoint = None
        self._disturbed = True
        if self.last and what:
            self.last.then[what] = None

    def note_deleted(self, cell_ids: Collection[str]) -> None:
        """A front end tells this once, with whichever cell it runs next."""
        for step in self.steps:
            step.is_deleted |= step.cell_id in cell_ids

    def note_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._heads[checkpoint] = checkpoint, self.last

    def note_code(self, step: Step | None) -> None:
        """Note that a cell's code is about to run, after the magics on its first lines."""
        checkpoint, self._checkpoint, self._present = self._checkpoint, None, None
        if step and checkpoint:
            step.start.checkpoint, self._heads[checkpoint] = checkpoint, step.parent

    async def present(self, gives_up: Callable[[], bool] = bool, in_a_cell: bool = False) -> Saved:
        """The state as it is. `in_a_cell`, the log has a cell that is no part of it yet."""
        saved = self._present
        # Child processes and connections go on between cells.
        if not (saved and saved.is_kept and saved.state and not _has_company(saved.state)):
            saved = self._begin_copy(in_haste=True)
            await self._wait_for_copy(gives_up)
            if in_a_cell and saved.state:
                saved.state.log.drop_last()
        saved.checkpoint = self._checkpoint
        return saved

    def _copy_ahead(self) -> None:
        """Also free what is no longer wanted, which a cell would otherwise wait for."""
        self._timer = None
        self._trim()
        state, kernel = self._state, self._state.main.kernel
        is_whole = not (state.closed or any(slot.kernel.exited for slot in state.slots))
        if self._still == (kernel, kernel.id) and is_whole and not self._disturbed:
            self._begin_copy(in_haste=False)

    def _begin_copy(self, in_haste: bool) -> Saved:
        saved = self._present = Saved()
        self._kept.append(saved)
        self._trim()
        if not self.limit:
            saved.why_gone = "no states were being kept"
        elif not self._state.can_fork:
            name = next(each.language.name for each in self._state.slots if not each.kernel.forks)
            self.refusal = saved.why_gone = f"the {name} kernel cannot be forked"
        else:
            self._copying = asyncio.create_task(self._copy(saved, in_haste))
        return saved

    async def _copy(self, saved: Saved, in_haste: bool) -> None:
        listing = asyncio.ensure_future(self.files.listing(in_haste=in_haste))
        try:
            # A later state saves all the time that an earlier one would, so it is dropped later.
            how = CHECKPOINT._replace(worth=self._seconds + 1, is_lifeline=True)
            saved.state = await self._state.fork(how)
            saved.files, self.refusal = await listing, ""
        except KernelPoolError as error:
            self.refusal = saved.why_gone = str(error)
        finally:
            listing.cancel()
            if saved not in self._kept:
                saved.drop("it was out of date")

    async def _wait_for_copy(self, gives_up: Callable[[], bool]) -> None:
        while self._copying and not self._copying.done():
            if not (await asyncio.wait([self._copying], timeout=_GLANCE))[0] and gives_up():
                self._copying.cancel()

    # Steps.

    def add(
        self, code: str, before: Saved, cell_id: str | None = None, again: Sequence[Step] = ()
    ) -> Step:
        """Begin a step. It takes the place of those in `again`, which are from `since`."""
        self._end_step()
        start, parent = (again[0].start, again[0].parent) if again else (before, self.last)
        outdated = (*again[1:], *(self.last.outdated if self.last else ()))
        cells = {each.cell_id: each for each in outdated if each.cell_id not in (None, cell_id)}
        to_run = [each for each in cells.values() if not each.is_deleted]
        self.steps.append(step := Step(code, before, start, parent, cell_id, to_run))
        self._present = self._checkpoint = None
        return step

    def follow(self, step: Step, checkpoint: Checkpoint) -> Sequence[Step]:
        """Note that a step has gone to a checkpoint. Returns the steps that it took back."""
        head = self._heads.get(checkpoint)
        reached = {*_back_from(head)}
        left = [*itertools.takewhile(lambda each: each not in reached, _back_from(step.parent))]
        step.parent, self._checkpoint = head, checkpoint
        return left[::-1]

    def since(self, cell_id: str) -> Sequence[Step]:
        """The steps that led to the present state, from this cell's last run on, if it had one."""
        found = []
        for step in _back_from(self.last):
            found.append(step)
            if step.cell_id == cell_id:
                return found[::-1]
        return []

    def rewindable_before(self, step: Step) -> Step | None:
        """The nearest step before this one to whose state a rewind can go."""
        for each in _back_from(step.parent):
            is_kept = not each.is_deleted and self.can_restore(each.start)
            if is_kept and each.cell_id and self.since(each.cell_id)[0] is each:
                return each
        return None

    def can_restore(self, saved: Saved) -> bool:
        return saved.is_kept or saved.checkpoint in self._checkpoints

    async def restore(self, saved: Saved, *, keep_log: bool) -> None:
        if saved.state and saved.is_kept:
            await self._state.restore(saved.state, keep_log=keep_log)
        elif saved.checkpoint:
            await self._checkpoints.roll_back(self._state, saved.checkpoint, keep_log=keep_log)

    async def undo(self, count: int, *, keep_log: bool) -> Sequence[Step]:
        """Go back to before the last steps, and return them. Ask `can_restore` first."""
        self._end_step()
        undone = self.steps[-count:]
        await self.restore(saved := undone[0].before, keep_log=keep_log)
        del self.steps[-count:]
        self._present, self._checkpoint = saved, saved.checkpoint
        return undone

    async def changed_by(self, steps: Sequence[Step]) -> Changed:
        if not steps:
            return Changed([], [], True)
        periods = [(each.began, each.ended or time.time_ns()) for each in steps]
        return await self.files.changed(steps[0].before.files, periods)

    def why_gone(self, saved: Saved) -> str:
        return "it was dropped to free memory or disk" if saved.state else saved.why_gone

    def _end_step(self) -> None:
        if (step := self.last) and step.ended is None:
            step.ended = time.time_ns()
            self._seconds += max(0, step.ended - step.began) / 1e9 + 1

    def _trim(self) -> None:
        """Free the states that no undo or rewind may go to."""
        wanted = {
            self._present,
            *(each.before for each in self.steps[-self.limit :] * bool(self.limit)),
        }
        why = f"only those before the last {self.limit} cells were kept"
        if self.rewinds:
            wanted |= {each.start for each in self._rewindable()}
            why += f", and before up to {MAX_UNDO} that led to them"
        for saved in [*self._kept]:  # the oldest is first
            if saved not in wanted:
                saved.drop(why)
                saved.files = None
                self._kept.remove(saved)
            elif saved.state and not saved.is_kept:
                saved.drop(self.why_gone(saved))

    def _rewindable(self) -> set[Step]:
        """The steps that led to the present state, or to one that an undo may go back to."""
        found: set[Step] = set()
        for head in self.steps[-self.limit - 1 :][::-1]:
            unseen = itertools.takewhile(lambda each: each not in found, _back_from(head))
            found.update(itertools.islice(unseen, MAX_UNDO))
        return found


def _back_from(step: Step | None) -> Iterator[Step]:
    while step:
        yield step
        step = step.parent


def _has_company(state: State) -> bool:
    return any(slot.kernel.ready.left_behind for slot in state.slots)
