"""Cells that leave the variables as they were if they fail."""

from collections.abc import Awaitable, Callable

from ..errors import CannotFork, KernelPoolError
from ..kernels.kernel import describe
from . import branches
from .cell_flow import CellFlow, Snapshot
from .engine import Engine


async def run(cell: CellFlow, engines: list[Engine], work: Callable[[], Awaitable[None]]) -> None:
    """The originals do the `work`, so a cell that succeeds keeps its threads and children."""
    if not cell.request.atomic:
        await work()
        return
    for each in engines:
        await each.ready()
    branches.check(engines, cell.request.replay)
    lost_before = any(each.loss for each in engines)
    saved: dict[Engine, Engine] = {}
    problems: list[str] = []
    failed = True
    try:
        if len(engines) == 1 and (only := engines[0]).kernel.forks:
            saved[only] = branches.begin(only, park=True, brief=True)
            cell.snapshot = Snapshot(saved[only].kernel.id, lambda: _born(cell, saved[only], only))
        else:
            for each in engines:
                saved[each] = await branches.copy_kernel(each, park=True, brief=True)
        await work()
        failed = cell.outcome.fields["status"] != "ok" or cell.chain.rejection is not None
    finally:
        for each, snapshot in saved.items():
            if failed and cell.sent and not each.closed:
                each.defer(_restore(each, snapshot, problems))
            else:
                snapshot.kernel.discard()
    if failed and cell.sent:
        before = {name for each in engines for name in each.left_behind}
        for each in engines:
            await each.settle()
        gone = [name for each in engines for name in each.left_behind if name not in before]
        _tell(cell, problems, gone, lost_before)


async def _born(cell: CellFlow, snapshot: Engine, original: Engine) -> None:
    try:
        await branches.finish(snapshot, original)
    except CannotFork:
        cell.sent = snapshot.kernel.was_ready  # if so, it has died since, and the cell is running
        if not cell.sent:
            raise


async def _restore(engine: Engine, snapshot: Engine, problems: list[str]) -> None:
    snapshot.loss, engine.loss = engine.loss, None
    try:
        if not snapshot.kernel.forks:
            branches.check([snapshot], replay=True)
            replayed = await branches.copy_kernel(snapshot, replacing=True)
            engine.take_over(replayed)
            if engine.closed:
                replayed.kernel.discard()
        elif exited := snapshot.kernel.exited:
            problems.append(f"its snapshot is gone, as {describe(exited)}")
        elif not engine.closed:
            await branches.finish(snapshot, engine)  # the call may have been cancelled before that
            engine.check_open()
            engine.take_over(snapshot)
            snapshot.kernel.wake()
            await snapshot.kernel.started()
    except KernelPoolError as error:
        problems.append(str(error))
    finally:
        if engine.kernel is not snapshot.kernel:
            snapshot.kernel.discard()


def _tell(cell: CellFlow, problems: list[str], gone: list[str], lost_before: bool) -> None:
    outcome = cell.outcome
    if problems:
        state = "Its state is lost" if outcome.fields.get("state_lost") else "Its changes stay"
        outcome.note(f"It could not be rolled back: {problems[0]}. {state}")
        return
    outcome.fields.update(rolled_back=True, state_lost=lost_before)
    outcome.note("It was rolled back, so the variables are as they were before it")
    if gone:
        outcome.note(f"These did not survive: {', '.join(gone)}")
