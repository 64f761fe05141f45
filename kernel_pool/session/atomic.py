"""Atomic cells: fork the state before the cell, and restore that fork if the cell fails."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from ..errors import KernelPoolError
from ..inside.protocol import ForkOptions
from ..state.state import Slot, State

if TYPE_CHECKING:
    from .run import CellRun

_SNAPSHOT = ForkOptions(park=True, brief=True, own_files=True)


async def execute(cell: "CellRun", code: str) -> None:
    """Run code on the main kernel, atomically if the cell's request says so."""
    async with undone_on_failure(cell, [cell.state.main]):
        await cell.execute(code)


@contextlib.asynccontextmanager
async def undone_on_failure(cell: "CellRun", slots: Sequence[Slot]) -> AsyncIterator[None]:
    """The original kernels run the cell, so one that succeeds keeps its child processes."""
    if not cell.request.atomic:
        yield
        return
    state, outcome = cell.state, cell.outcome
    snapshot = await state.begin_fork(_SNAPSHOT, replay=cell.request.replay, only=slots)
    lost_before = any(slot.loss for slot in slots)
    failed, problems = True, []
    try:
        if len(slots) == 1 and snapshot.can_fork:
            cell.snapshot = snapshot  # the cell is sent right behind the order to fork
        else:
            await state.finish_fork(snapshot)
        yield
        failed = outcome.status != "ok" or cell.rejection is not None
    finally:
        if failed and cell.sent and not state.closed:
            state.defer(_restore(state, snapshot, problems))  # also if the call is cancelled
        else:
            snapshot.discard()
    if not (failed and cell.sent):
        return
    before = state.left_behind
    await state.settle()
    if problems:
        fate = "Its state is lost" if outcome.state_lost else "Its changes stay"
        outcome.note(f"It could not be rolled back: {problems[0]}. {fate}")
        return
    outcome.rolled_back, outcome.state_lost = True, lost_before
    outcome.note("It was rolled back, so the variables are as they were before it")
    if gone := [name for name in state.left_behind if name not in before]:
        outcome.note(f"These did not survive: {', '.join(gone)}")


async def _restore(state: State, snapshot: State, problems: list[str]) -> None:
    try:
        await state.restore(snapshot, keep_log=True)
    except KernelPoolError as error:
        problems.append(str(error))
