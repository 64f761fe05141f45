"""Copies a kernel that cannot fork, such as Deno's, by running its cells again in a new one."""

import dataclasses
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import CannotFork
from ..inside.exchange import Unfit, value_file
from ..inside.exchange.value_file import ValueFile
from ..inside.protocol import MIB, Key, Problem
from ..kernels.kernel import Code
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
