"""Copies a kernel that cannot fork, such as Deno's, by running its cells again in a new one.

The cells run on the private files as they first found them. Those are noted before the first cell,
and again whenever something other than a replayed cell has changed them.
"""

import contextlib
import dataclasses
import io
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import CannotFork
from ..inside.exchange import Unfit, value_file
from ..inside.exchange.value_file import ValueFile
from ..inside.protocol import MIB, Key, NoteFiles, Problem, RestoreFiles, RewindTrial, SaveFiles
from ..kernels.kernel import Code, Kernel
from ..kernels.link import Note
from ..workdir import transfer
from .project_files import ProjectFiles

if TYPE_CHECKING:
    from .state import Slot, State

MAX_SIZE = 64 * MIB
_OVERHEAD, _PER_ENTRY = 256, 16  # bytes, for a step and for each entry of a note


@dataclass(frozen=True)
class Step:
    code: Code
    status: str
    """How it ended, as in `Execution.status`."""
    requests: Sequence[ValueFile] = ()
    """For a step that set variables or called a function, what was sent in place of code."""
    files: Note | None = None
    """The private files that it began with, unless the step before left them so."""


@dataclass
class History:
    """What a kernel has run. Past `MAX_SIZE` it is dropped, and the kernel cannot be copied."""

    steps: list[Step] = field(default_factory=list)
    size: int = 0
    began: int = 0
    """When its first step began, as `time.time_ns` tells."""
    trial_from: int | None = None
    """The first step that ran in a trial. What the earlier ones wrote is in the real files."""
    _files: Note | None = None  # for the next step
    _knows_files: bool = False

    async def note_files(self, kernel: Kernel) -> None:
        """Call this before each step. If it fails, only a replay is refused."""
        supervisor, folders = kernel.supervisor, kernel.folders
        self.began = self.began if self.steps else time.time_ns()
        if kernel.trial:
            self.trial_from = len(self.steps) if self.trial_from is None else self.trial_from
            return
        self._knows_files &= folders not in supervisor.edited_folders | supervisor.shared_folders
        if self._knows_files or self.size > MAX_SIZE:
            return
        supervisor.edited_folders.discard(folders)
        needed = [each.number for each in supervisor.notes]
        supervisor.notes.add(note := Note(supervisor.new_note()))
        count = (await kernel.ask(NoteFiles(folders, note.number, needed))).data[:9]
        self.size += _PER_ENTRY * int(count) if count.isdigit() else 0
        self._files, self._knows_files = note, True

    def add_code(self, code: Code, status: str) -> None:
        again = Code(code.text, code.timeout, code.stdin or "", silent=True)
        self._add(Step(again, status, files=self._files), len(code.text) + len(code.stdin or ""))

    def add_values(self, requests: Sequence[ValueFile], timeout: float | None, status: str) -> None:
        step = Step(Code("", timeout, "", silent=True), status, requests, self._files)
        self._add(step, len(requests[0].values))

    def copy(self) -> "History":
        return dataclasses.replace(self, steps=[*self.steps])

    def _add(self, step: Step, size: int) -> None:
        self.size += size + _OVERHEAD
        self.steps.append(step)
        self._files = None
        self._knows_files &= step.status != "stopped"  # a replay skips it
        if self.size > MAX_SIZE:
            self.steps.clear()


def check(slots: Sequence["Slot"], allowed: bool) -> None:
    """Raise if one of these needs a replay, and that is not `allowed` or not possible."""
    for slot in (each for each in slots if not each.kernel.forks):
        if not allowed:
            name = "ipykernel" if slot.language.name == "python" else slot.language.name
            raise CannotFork(
                f"a {name} kernel cannot be forked; pass replay=True to run its cells again in a "
                "new one, which repeats their side effects"
            )
        if slot.history.size > MAX_SIZE:
            raise CannotFork(
                f"the session's cells and values are over {MAX_SIZE >> 20} MB, and were not kept "
                "for a replay; put large data in files"
            )


async def save_files(placeholder: Kernel) -> None:
    """Have a kernel with no process keep a snapshot of the private folders that it could change."""
    if placeholder.changes_real_files:
        await _save(placeholder, SaveFiles(placeholder.folders, placeholder.saved_like))


@contextlib.asynccontextmanager
async def in_place_of(user: Callable[[], "Slot"], saved: Kernel) -> AsyncIterator[Kernel]:
    """The block replays in the folders of the slot `user()`, and replaces its kernel.

    The files are then those that `saved` has. If it raises, they are as they were before. The block
    gets the `saver` for `run_again`.
    """
    present = saved.placeholder()
    saver = saved if saved.has_saved_files else present
    try:
        try:
            await _save(present, SaveFiles(present.folders, open_in=user().kernel.id))
            yield saver
        except BaseException:
            with contextlib.suppress(CannotFork):
                await _ask(present, RestoreFiles(present.folders, user().kernel.id))
            raise
        try:
            left = await _restore_files(saver, user())
        except CannotFork as error:  # the old kernel is gone, so the new one must go on
            left = f"some private files ({error})"
        user().note_left_behind(left)
    finally:
        present.discard()
        saved.discard()


async def run_in_a_fork(state: "State", slot: "Slot", has_own_files: bool) -> None:
    """Run the history in a fork, whose files already have what the cells wrote."""
    saver = slot.kernel.placeholder()
    try:
        if has_own_files:
            await _save(saver, SaveFiles(saver.folders))
        await run_again(state, slot, saver)
        await _restore_files(saver, slot)
    finally:
        saver.discard()


async def run_again(
    state: "State", slot: "Slot", saver: Kernel, replaced: int | None = None
) -> None:
    """Run the slot's history on its kernel, which is new. `saver` has the newest files."""
    history, slot.history, kernel = slot.history, History(), slot.kernel
    await _name_changed_host_files(state, slot, history)
    for number, step in enumerate(history.steps):
        if kernel.trial and number == history.trial_from:
            await _ask(kernel, RewindTrial(None))
        if step.status == "stopped":  # there is no telling how far it got
            slot.note_left_behind("what a cell that was stopped had done")
            continue
        if step.files and kernel.trial:
            await _ask(kernel, RewindTrial(step.files.number))
        elif step.files:
            rewind = RestoreFiles(saver.folders, kernel.id, step.files.number, replaced)
            slot.note_left_behind(await _ask(saver, rewind))
        await _run_step(state, slot, step, number + 1)
    if kernel.trial and history.steps and history.trial_from in (None, len(history.steps)):
        await _ask(kernel, RewindTrial(None))
    slot.history = history


async def _name_changed_host_files(state: "State", slot: "Slot", history: History) -> None:
    """They cannot be rewound, and nothing tells whether a cell has read them."""
    if history.steps:
        period = history.began, time.time_ns()
        if written := (await ProjectFiles(state.policy).changed(None, [period])).written:
            names = ", ".join(f"{each!r:.200}" for each in written[:3])
            more = " and more" * (len(written) > 3)
            slot.note_left_behind(f"what cells read from {names}{more} before that changed")


async def _save(placeholder: Kernel, question: SaveFiles) -> None:
    if not placeholder.trial:
        await _ask(placeholder, question)
        placeholder.has_saved_files = True


async def _restore_files(saver: Kernel, user: "Slot") -> str:
    question = RestoreFiles(saver.folders, user.kernel.id)
    return await _ask(saver, question) if saver.has_saved_files else ""


async def _ask(kernel: Kernel, question: SaveFiles | RestoreFiles | RewindTrial) -> str:
    _, problem, data = await kernel.ask(question)
    if problem:
        raise CannotFork(f"cannot copy the session's files: {problem[:500]}")
    return data[:200].decode(errors="replace")


async def _run_step(state: "State", slot: "Slot", step: Step, number: int) -> None:
    try:
        is_ok = not step.requests and await _execute(state, slot, step.code, step.status)
        for request in step.requests:
            await _send_values(state, slot, step, request)
    except (Unfit, OSError) as error:
        why = getattr(error, "strerror", None) or error
        raise CannotFork(f"cell {number} failed when it was run again: {why}") from None
    if is_ok and step.status != "ok":
        slot.note_left_behind(f"the failure of cell {number}, which succeeded when run again")


async def _execute(state: "State", slot: "Slot", code: Code, expected: str) -> bool:
    """Returns whether it succeeded. Raises Unfit if it did worse than the first time."""
    with state.executing(slot, code) as execution:
        execution.start_clock()
        await execution.drain()
    if execution.lost_state or execution.status not in ("ok", expected):
        raise Unfit(execution.failure)
    return execution.status == "ok"


async def _send_values(state: "State", slot: "Slot", step: Step, request: ValueFile) -> None:
    path = await transfer.send(slot.kernel, io.BytesIO(request.dump()))
    code = dataclasses.replace(step.code, metadata={Key.VALUE_FILE: path})
    if await _execute(state, slot, code, step.status):
        reply = io.BytesIO()
        await transfer.fetch(slot.kernel, "", reply, state.policy.disk_mb * MIB)
        if isinstance(problem := value_file.load_reply(reply.getvalue()).header, Problem):
            raise Unfit(problem.text)
