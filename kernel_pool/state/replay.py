"""Copies a kernel that cannot fork, such as Deno's, by running its cells again in a new one."""

import contextlib
import dataclasses
import io
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import CannotFork
from ..inside.exchange import Unfit, value_file
from ..inside.exchange.value_file import ValueFile
from ..inside.protocol import MIB, Key, Problem, RestoreFiles, SaveFiles
from ..kernels.kernel import Code, Kernel
from ..workdir import transfer

if TYPE_CHECKING:
    from .state import Slot, State

MAX_SIZE = 64 * MIB
_OVERHEAD = 256


@dataclass(frozen=True)
class Step:
    code: Code
    status: str
    """How it ended, as in `Execution.status`."""
    requests: Sequence[ValueFile] = ()
    """For a step that set variables or called a function, what was sent in place of code."""


@dataclass
class History:
    """What a kernel has run. Past `MAX_SIZE` it is dropped, and the kernel cannot be copied."""

    steps: list[Step] = field(default_factory=list)
    size: int = 0

    def add_code(self, code: Code, status: str) -> None:
        again = Code(code.text, code.timeout, code.stdin or "", silent=True)
        self._add(Step(again, status), len(code.text) + len(code.stdin or ""))

    def add_values(self, requests: Sequence[ValueFile], timeout: float | None, status: str) -> None:
        step = Step(Code("", timeout, "", silent=True), status, requests)
        self._add(step, len(requests[0].values))

    def copy(self) -> "History":
        return History([*self.steps], self.size)

    def _add(self, step: Step, size: int) -> None:
        self.size += size + _OVERHEAD
        self.steps.append(step)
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
    """Have a kernel with no process keep a snapshot of its private folders."""
    if placeholder.changes_real_files:
        await _ask(placeholder, SaveFiles(placeholder.folders, placeholder.saved_like))
        placeholder.has_saved_files = True


@contextlib.asynccontextmanager
async def on_saved_files(saver: Kernel, user: Callable[[], "Slot"]) -> AsyncIterator[None]:
    """The block replays on the files that `saver` has, and what it writes again is then undone.

    If it raises, the files are as they were before. `user()` is the slot that has the folders.
    """
    present = saver.placeholder()
    present.saved_like = None
    try:
        await save_files(present)
        try:
            await _restore_files(saver, user())
            yield
        except BaseException:
            with contextlib.suppress(CannotFork):
                await _restore_files(present, user())
            raise
        try:
            left = await _restore_files(saver, user())
        except CannotFork as error:  # the old kernel is gone, so the new one must go on
            left = f"some private files ({error})"
        user().left_behind += (left,) if left else ()
    finally:
        present.discard()
        saver.discard()


async def run_in_a_branch(state: "State", slot: "Slot") -> None:
    """Run the history on a copy of the files, which already has what the cells wrote."""
    saver = slot.kernel.placeholder()
    try:
        await save_files(saver)
        await run_again(state, slot)
        await _restore_files(saver, slot)
    finally:
        saver.discard()


async def _restore_files(saver: Kernel, user: "Slot") -> str:
    question = RestoreFiles(saver.folders, user.kernel.id)
    return await _ask(saver, question) if saver.has_saved_files else ""


async def _ask(kernel: Kernel, question: SaveFiles | RestoreFiles) -> str:
    _, problem, data = await kernel.ask(question)
    if problem:
        raise CannotFork(f"cannot copy the session's files: {problem[:500]}")
    return data[:200].decode(errors="replace")


async def run_again(state: "State", slot: "Slot") -> None:
    """Run the slot's history on its kernel, which is new."""
    history, slot.history = slot.history, History()
    for number, step in enumerate(history.steps, 1):
        if step.status == "stopped":  # there is no telling how far it got
            slot.left_behind = ("what a cell that was stopped had done",)
            continue
        try:
            if not step.requests:
                await _execute(state, slot, step.code, step.status)
            for request in step.requests:
                await _send_values(state, slot, step, request)
        except (Unfit, OSError) as error:
            why = getattr(error, "strerror", None) or error
            raise CannotFork(f"cell {number} failed when it was run again: {why}") from None
    slot.history = history


async def _execute(state: "State", slot: "Slot", code: Code, expected: str) -> bool:
    """Returns whether it succeeded. Raises Unfit if it did worse than the first time."""
    with state.executing(slot, code) as execution:
        execution.start_clock()
        await execution.drain()
    if execution.lost_state or execution.status not in ("ok", expected):
        raise Unfit(execution.failure)
    return execution.status == "ok"


async def _send_values(state: "State", slot: "Slot", step: Step, request: ValueFile) -> None:
    path = await transfer.send(slot.kernel, "", io.BytesIO(request.dump()))
    code = dataclasses.replace(step.code, metadata={Key.VALUE_FILE: path})
    if await _execute(state, slot, code, step.status):
        reply = io.BytesIO()
        await transfer.fetch(slot.kernel, "", reply, state.policy.disk_mb * MIB)
        if isinstance(problem := value_file.load_reply(reply.getvalue()).header, Problem):
            raise Unfit(problem.text)
