"""The `profile` hook: a few findings under each cell, on its time, memory and coverage."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kernel_pool import AsyncSession, Result, sdk
from kernel_pool.hooks import Cell, Finding
from kernel_pool.sdk import in_thread, mask, secrets_of

from . import text, tracing
from .models import Allocation, FunctionTime, LineTime
from .profiling import MEASURES, checked_measures
from .reading import Reading, coverage_of

_PATIENCE = 200_000  # lines, after which tracing memory as well would keep people waiting
_SHOWN = 3


class Profiler:
    """A hook that adds findings on each cell's time, memory and coverage.

    A cell runs once, so its memory is traced along with its time, which inflates the time.
    `Profiler(measure=["time"])` has truer times, and costs less.
    """

    name = "profile"
    timeout = 60

    def __init__(self, measure: Iterable[str] = MEASURES) -> None:
        self._measure = checked_measures(measure)

    async def before_cell(self, cell: Cell) -> None:
        session: AsyncSession = cell.session
        if not _is_python(session):
            return
        patience = _PATIENCE if "time" in self._measure else None
        await tracing.arm(
            session,
            _root(session),
            _number(cell),
            cell.code,
            self._measure,
            adds_up=False,
            patience=patience,
        )

    async def after_cell(self, cell: Cell, result: Result) -> list[Finding]:
        session: AsyncSession = cell.session
        usage = [_finding("usage", text.used(result.usage))] if result.usage.wall_ms else []
        if not _is_python(session) or result.state_lost:
            return usage
        try:
            trace = await tracing.trace_of_cells(session)
        except sdk.NoAnswer as error:
            return [*usage, _finding("note", f"there are no measurements: {error}")]
        if result.rolled_back:
            return [*usage, _finding("note", "its measurements were rolled back with it")]
        if trace.cell != _number(cell):  # as after %undo
            return usage
        reading = Reading(trace, _root(session), secrets := secrets_of(session))
        found = self._findings(reading, _number(cell), cell.code, secrets, result.ok)
        return usage + await in_thread(list, found)

    def _findings(
        self, reading: Reading, number: int, code: str, secrets: Sequence[str], ended_well: bool
    ) -> Iterator[Finding]:
        pairs = zip(code.split("\n"), mask(code, secrets).split("\n"), strict=True)
        secret = {line for line, (written, shown) in enumerate(pairs, 1) if written != shown}
        tables = reading.tables(self._measure, ended_well)

        def at(row: FunctionTime | LineTime | Allocation) -> tuple[str, dict[str, Any]]:
            """Locate a row: as " at PLACE" for the message, or as a line if it is in this cell."""
            if row.cell == number and row.line not in secret:  # a runner quotes that line
                return "", {"line": row.line}
            return f" at {text.place(row.file, row.cell, row.line)}", {}

        lines: list[LineTime] = tables.get("lines", [])
        notable = max(1.0, sum(line.own_ms for line in lines) / 20)
        named = [each for each in tables.get("functions", ()) if each.name != "<module>"]
        for function in (each for each in named[:_SHOWN] if each.own_ms >= notable):
            words, where = at(function)
            spent, calls = text.duration(function.own_ms), _times(function.calls, "call")
            yield _finding("function", f"{spent} in {calls} of {function.name}{words}", **where)
        for line in (each for each in lines[:_SHOWN] if each.own_ms >= notable):
            words, where = at(line)
            spent, hits = text.duration(line.own_ms), _times(line.hits, "hit")
            yield _finding("line", f"{spent} in {hits}{words}: {line.source[:60]}", **where)
        if (memory := tables.get("memory")) and memory.peak_mb >= 1:
            message, where = f"{text.size(memory.peak_mb)} allocated at the peak", {}
            for most in memory.lines[:1]:
                words, where = at(most)
                message += f", {text.size(most.size_mb)} of it{words or ' here'}"
            yield _finding("memory", message, **where)
        yield from _coverage(reading, number) if "coverage" in self._measure else ()
        yield from (_finding("note", note) for note in reading.notes)


def _coverage(reading: Reading, number: int) -> Iterator[Finding]:
    own = [unit for unit in reading.units if unit.cell == number]
    coverage = coverage_of(own, reading.name_of, None, reading.notes) if own else None
    for file in coverage.files if coverage else ():
        gaps = f"; missing {text.missing(file)}" if file.percent < 100 else ""
        yield _finding("coverage", f"coverage {text.covered(file)}{gaps}")


def _finding(kind: str, message: str, **where: Any) -> Finding:
    rule = f"profile-{kind}"
    return Finding(rule=rule, severity="info", category="performance", message=message, **where)


def _times(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _is_python(session: AsyncSession) -> bool:
    return sdk.Details(session).dialect == "python"


def _number(cell: Cell) -> int:
    """The cell's number, which under the notebook runner is its place in the file."""
    place = sdk.Details(cell.session).notebook_cell
    return cell.number if place is None else place


def _root(session: AsyncSession) -> Path | None:
    """The granted folder that the session works in, whose modules are the user's."""
    policy = session.policy
    if not (folder := policy.workdir and policy.workdir.resolve()):
        return None
    granted = (path.resolve() for path in (*policy.write, *policy.read))
    return max(filter(folder.is_relative_to, granted), key=lambda p: len(p.parts), default=folder)
