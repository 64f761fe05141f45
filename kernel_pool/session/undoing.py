"""Undoing and rewinding cells: when each is possible, and what the user is told."""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import InvalidRequest
from ..formats.terminal import one_line
from ..inside.protocol import MIB
from ..state.checkpoints import Checkpoint
from ..state.project_files import Changed
from ..state.state import State
from ..state.undo import Saved, Step, UndoHistory

if TYPE_CHECKING:
    from .run import CellRun, Context

_LISTED = 10
_MAX_FILES = 1000
_WIDTH = 60


@dataclass(frozen=True)
class Undone:
    """What `undo` took back, and what it could not."""

    cells: list[str]
    """The code of each cell, in the order that they ran."""
    files: list[str]
    """The files in granted folders that changed while those cells ran. They stay as they are."""
    message: str
    """All of that in sentences, with what else went back or did not survive."""


# Around a cell.


async def begin_step(cell: "CellRun", *, rewind: bool = False) -> None:
    """Have the state saved, once, before the cell changes it. With `rewind`, a cell that has run
    before then goes back to the state of that run, or this raises InvalidRequest or CannotFork.
    """
    history = cell.context.undo
    if cell.step or not (history.is_on and cell.logged):
        return
    again = history.since(cell.id) if rewind and cell.id else ()
    if again and not history.can_restore(again[0].start):
        raise InvalidRequest(
            f"this cell was not run, as the state before its last run is gone: "
            f"{history.why_gone(again[0].start)}. {_way_back(history, again[0])}, or "
            "put %rewind off on its first line to run it on the present state"
        )
    written, deadline = cell.log.cells[-1]["source"], cell.request.timeout
    deadline = deadline and time.monotonic() + deadline
    before = await history.present(
        lambda: cell.interrupted or bool(deadline and time.monotonic() > deadline), in_a_cell=True
    )
    if not again or cell.interrupted:
        # An interrupted cell will not run, so a rewind must not take this for its last run.
        cell.step = history.add(written, before, None if cell.interrupted else cell.id)
        return
    changed = await history.changed_by(again)
    await history.restore(again[0].start, keep_log=False)
    cell.log = cell.state.log
    cell.log.begin(written)
    step = cell.step = history.add(written, before, cell.id, again)
    lines = ["Rewound to before this cell's last run."]
    if step.outdated:
        lines += ["These later cells are now out of date:", *_listed(step.outdated)]
    await cell.say("\n".join([*lines, *_remarks(cell.state, again, changed)]))


def _way_back(history: UndoHistory, step: Step) -> str:
    """How to get the state on which a step ran, now that it is gone."""
    if earlier := history.rewindable_before(step):
        return f"Run {_title(earlier)} again and go on from there"
    return "Restart the kernel and run the cells above"


async def end_step(cell: "CellRun") -> None:
    """Tell of the way back after a loss, and, once, that there is none."""
    context, outcome = cell.context, cell.outcome
    if outcome.state_lost or (outcome.status == "out_of_memory" and not outcome.rolled_back):
        outcome.note(await _offer(context))
    if not (step := cell.step):
        return
    step.lost_state = outcome.state_lost and not outcome.rolled_back
    step.count = cell.log.cells[-1]["execution_count"] or step.count
    if (
        outcome.status == "error"
        and step.cell_id
        and step.start is not step.before
        and step.outdated
    ):
        # No front end tells where a cell stands, so one that was added above counts as later.
        first = f"run {_title(step.parent)} again" if step.parent else "restart the kernel"
        outcome.note(f"If it needs a cell that is out of date, {first}, then that cell, then this")
    if (refusal := context.undo.refusal) and refusal != context.refusal_told:
        remedy = "" if cell.state.can_fork else ". %checkpoint --replay NAME saves a state instead"
        outcome.note(f"%undo is off while the session cannot be copied: {refusal}{remedy}")
    context.refusal_told = refusal


async def _offer(context: "Context") -> str:
    """The nearest way back that the files allow, and why a nearer one would be refused."""
    cell, first_problem = context.running[-1], ""
    async for offer, saved in _ways_back(context):
        if not (problem := await saved.why_not_restorable()):
            return f"{offer}. No later state works: {first_problem}" if first_problem else offer
        first_problem = first_problem or problem
    if cell.step and cell.step.before.state and not cell.step.before.is_kept:
        return (
            "The states for %undo are gone too; %checkpoint NAME saves one that does not give way"
        )
    return first_problem and f"%undo would be refused: {first_problem}"


async def _ways_back(context: "Context") -> AsyncIterator[tuple[str, State]]:
    cell = context.running[-1]
    for count, step in enumerate(context.undo.steps[::-1][: context.undo.limit], 1):
        saved = step.before.state
        # Only its sandbox knows yet whether the copy was killed along with the cell.
        if saved and cell.outcome.status == "out_of_memory" and not await saved.own_memory():
            continue
        if saved and step.before.is_kept and not saved.main.loss:
            where = "this cell" if step is cell.step else _title(step)
            yield f"{_command(count)} goes back to before {where}", saved
    for each, saved in context.checkpoints.all():
        yield f"%undo {each._key} goes back to checkpoint {each._name}", saved


# Going back.


async def undo(context: "Context", count: int, *, keep_log: bool) -> Undone:
    """Go back to before the last cells, exactly, or raise and change nothing."""
    history = context.undo
    if problem := _why_not(context, count):
        raise InvalidRequest(". ".join([problem, *_other_ways(context)]))
    changed = await history.changed_by(history.steps[-count:])
    steps = await history.undo(count, keep_log=keep_log)
    lines = (
        [f"Undid {_title(steps[0])}"] if count == 1 else [f"Undid {count} cells:", *_listed(steps)]
    )
    lines += _remarks(context.state, steps, changed)
    if (last := history.last) and last.lost_state and history.can_restore(last.before):
        lines.append(f"The state was lost in {_title(last)}; %undo again goes back to before that")
    if (latest := context.checkpoints.latest) and latest is not steps[0].before.checkpoint:
        lines.append(f"To go to checkpoint {latest._name} instead, run %undo {latest._key}")
    files = sorted([*changed.written, *changed.removed])[:_MAX_FILES]
    return Undone([each.code for each in steps], files, "\n".join(lines))


def _why_not(context: "Context", count: int) -> str:
    history, ran = context.undo, len(context.undo.steps)
    if count <= ran and history.can_restore(history.steps[-count].before):
        return ""
    if context.as_notebook:
        return (
            "a notebook's run keeps no state between cells unasked. Put %checkpoint NAME where "
            "this is to go back to, and write %undo NAME"
        )
    if not history.is_on:
        return "this session keeps no states between cells; use Pool(undo=10), or a server's --undo"
    if count > ran:
        so_far = f"cannot undo {count} cells, as the session has run {ran}"
        return so_far if ran else "there is no cell to undo"
    step = history.steps[-count]
    why = history.why_gone(step.before)
    return f"nothing was undone, as the state before {_title(step)} is gone: {why}"


def _other_ways(context: "Context") -> Iterator[str]:
    history = context.undo
    counts = [n for n, each in enumerate(history.steps[::-1], 1) if each.before.is_kept]
    if counts:
        yield f"The counts that work are {', '.join(map(str, counts))}"
    if latest := context.checkpoints.latest:
        yield f"%undo {latest._key} goes back to checkpoint {latest._name}"


async def roll_back(
    context: "Context", checkpoint: Checkpoint, cell: "CellRun | None"
) -> list[str]:
    """Go to a checkpoint, as a step that can be undone. Returns remarks for the user.

    A `cell` keeps the log, so that the session's notebook runs again the same way.
    """
    history, state, step = context.undo, context.state, cell and cell.step
    await context.checkpoints.check(checkpoint)
    is_new_step = history.is_on and not step and (cell is None or cell.logged)
    before = await history.present(in_a_cell=bool(cell)) if is_new_step else None
    await context.checkpoints.roll_back(state, checkpoint, keep_log=bool(cell))
    if before:
        step = history.add(cell.code if cell else f"rollback({checkpoint!r})", before)
        step.start = Saved(checkpoint=checkpoint)
    if not step:
        history.note_change("a rollback")
        return [*_left_behind(state)]
    left = history.follow(step, checkpoint)
    if not cell:
        return []
    cell.step = step
    return [*_remarks(state, (), await history.changed_by(left))]


# Telling.


def _remarks(state: State, steps: Sequence[Step], changed: Changed) -> Iterator[str]:
    if others := dict.fromkeys(what for each in steps for what in each.then):
        yield f"Changes between cells went back too, made by: {', '.join(others)}."
    names = [*changed.written, *(f"{name} (removed)" for name in changed.removed)]
    if names:
        shown = ", ".join(one_line(_printable(name))[:200] for name in names[:_LISTED])
        more = f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)
        yield f"These project files changed, and are left as they are: {shown}{more}"
    if not changed.is_whole:
        yield "Project files are not restored, and there are too many to tell of every change."
    yield from _left_behind(state)


def _left_behind(state: State) -> Iterator[str]:
    if state.left_behind:
        yield f"These did not survive: {', '.join(state.left_behind)}."


async def table(context: "Context") -> str:
    """The states that the session can go back to, with their cells, ages and sizes."""
    steps = enumerate(context.undo.steps[::-1], 1)
    kept = [
        (_command(count), f"before {_title(step)}", step.before.made, step.before.state)
        for count, step in steps
        if step.before.state and step.before.is_kept
    ]
    for checkpoint, state in context.checkpoints.all():
        ran = (each for each in reversed(state.log.cells) if each["execution_count"] is not None)
        last = next(ran, None)
        where = (
            f"after {_heading(last['execution_count'], last['source'])}" if last else "at the start"
        )
        kept.append((f"%undo {checkpoint._key}", where, checkpoint._made, state))
    if not kept:
        return "No state is kept yet. %checkpoint NAME saves one."
    rows = [("Go back with", "State", "Age", "Size")]
    for command, where, made, state in kept:
        size = f"{await state.own_memory() / MIB:,.1f} MB"
        rows.append((command, where, _age(time.monotonic() - made), size))
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{w:{a}}  {x:{b}}  {y:>{c}}  {z:>{d}}" for w, x, y, z in rows)


def _listed(steps: Sequence[Step]) -> Iterator[str]:
    yield from (f"  {_title(each)}" for each in steps[:_LISTED])
    if more := len(steps[_LISTED:]):
        yield f"  and {more:,} more"


def _title(step: Step) -> str:
    return _heading(step.count, step.code)


def _heading(count: object, code: str) -> str:
    """A cell's number and its first line. After a magic such as `%%sql`, its second too."""
    first, _, rest = code.strip().partition("\n")
    if first.startswith("%") and rest:
        second, _, rest = rest.lstrip().partition("\n")
        first = f"{first.rstrip()} / {second}"
    line = one_line(_printable(first[: 4 * _WIDTH]))
    line = f"{line[:_WIDTH]} ..." if rest or len(line) > _WIDTH else line
    return f"[{count}] {line}" if type(count) is int else line


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _command(count: int) -> str:
    return "%undo" if count == 1 else f"%undo {count}"


def _age(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
