"""Turns a trace into the tables and the coverage of a report."""

import io
import json
import re
import tempfile
import tokenize
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import coverage

from kernel_pool.sdk import CoverageSettings, mask
from kernel_pool.sdk.project import host_path, sandbox_path

from .models import Allocation, Coverage, FileCoverage, FunctionTime, LineTime, Memory
from .tracing import DISPLACED, Trace, TracedUnit

_ROWS = 200
_MB = 1 << 20
_Place = tuple[str | None, int | None, int]

_COUNTS = {
    "statements": "num_statements",
    "covered_statements": "covered_lines",
    "branches": "num_branches",
    "covered_branches": "covered_branches",
}
_CODING = re.compile(r"\A((?:.*\n)?[ \t\f]*#.*?)coding[:=]")


class Reading:
    def __init__(self, trace: Trace, root: Path | None, secrets: Sequence[str]) -> None:
        self._trace, self._root, self._secrets = trace, root, secrets
        self.units = trace.units or []
        self.notes: list[str] = []
        self._texts: dict[_Place, str] = {}

    def name_of(self, unit: TracedUnit) -> str | None:
        if unit.file is None:
            return None
        path, root = PurePosixPath(unit.file), self._root and sandbox_path(self._root)
        return str(path.relative_to(root)) if root and path.is_relative_to(root) else path.name

    def tables(self, measure: frozenset[str], ended_well: bool) -> dict[str, Any]:
        """The members of a `Profile` for time and memory."""
        if self._trace.displaced and ended_well:  # an interrupt may stop it too, as the code ends
            self.notes.append(f"only part of the run is measured, as {DISPLACED}")
        timed = {"functions": self._functions(), "lines": self._lines()}
        return {
            **(timed if "time" in measure else {}),
            **({"memory": self._memory()} if "memory" in measure else {}),
        }

    def coverage(self, settings: CoverageSettings | None, keep: Path | None) -> Coverage | None:
        """The coverage of the cells, of the file `keep`, and of the modules in the settings."""

        def wanted(unit: TracedUnit) -> bool:
            path = unit.file and Path(host_path(unit.file))
            return not path or not settings or path == keep or settings.reports(path)

        return coverage_of([*filter(wanted, self.units)], self.name_of, settings, self.notes)

    def _functions(self) -> list[FunctionTime]:
        rows = [
            FunctionTime(
                file=self.name_of(unit),
                cell=unit.cell,
                name=name[:200],
                line=line + unit.offset,
                calls=calls,
                own_ms=round(own * 1000, 3),
                total_ms=round(total * 1000, 3),
            )
            for unit in self.units
            for name, line, calls, own, total in unit.functions
        ]
        return sorted(rows, key=lambda row: -row.own_ms)[:_ROWS]

    def _lines(self) -> list[LineTime]:
        hits: Counter[_Place] = Counter()
        seconds: dict[_Place, float] = {}
        for unit in self.units:
            places = self._places(unit, [row[0] for row in unit.lines])
            for place, (_, count, spent) in zip(places, unit.lines, strict=True):
                hits[place] += count
                seconds[place] = seconds.get(place, 0) + spent
        return [
            LineTime(**self._about(place), hits=hits[place], own_ms=round(seconds[place] * 1000, 3))
            for place in sorted(seconds, key=lambda place: -seconds[place])[:_ROWS]
        ]

    def _memory(self) -> Memory | None:
        if not (traced := self._trace.memory):
            return None
        if not traced.complete:
            self.notes.append("memory was traced for only part of the run")
        sizes: dict[_Place, float] = {}
        for unit in self.units:
            places = self._places(unit, [row[0] for row in unit.allocations])
            for place, (_, size) in zip(places, unit.allocations, strict=True):
                sizes[place] = sizes.get(place, 0) + size
        lines = [
            Allocation(**self._about(place), size_mb=round(sizes[place] / _MB, 3))
            for place in sorted(sizes, key=lambda place: -sizes[place])[:_ROWS]
            if sizes[place] >= 4096
        ]
        return Memory(peak_mb=round(traced.peak / _MB, 3), lines=lines)

    def _places(self, unit: TracedUnit, numbers: list[int]) -> list[_Place]:
        name, source = self.name_of(unit), (unit.shown or unit.source) if numbers else ""
        texts = mask(source, self._secrets).split("\n")
        places = [(name, unit.cell, number + unit.offset) for number in numbers]
        for place in places:
            is_there = 0 < place[2] <= len(texts)
            self._texts[place] = texts[place[2] - 1][:400].strip()[:200] if is_there else ""
        return places

    def _about(self, place: _Place) -> dict[str, Any]:
        return {"file": place[0], "cell": place[1], "line": place[2], "source": self._texts[place]}


def coverage_of(
    units: Sequence[TracedUnit],
    name_of: Callable[[TracedUnit], str | None],
    settings: CoverageSettings | None,
    notes: list[str],
) -> Coverage | None:
    """Have coverage.py count what the units cover, or give None if there is nothing to count.

    A unit that cannot be parsed adds a note. Only copies of the sources that the sandbox sent are
    read, so no path of the sandbox's is opened here.
    """
    found: dict[tuple[str | None, int | None], FileCoverage] = {}
    with tempfile.TemporaryDirectory() as folder:
        for index, unit in enumerate(units):
            place = name_of(unit), unit.cell
            try:
                counted = _analysed(unit, Path(folder).resolve() / f"unit{index}.py", settings)
            except (coverage.CoverageException, SyntaxError, RecursionError, ValueError):
                name = place[0] or f"cell {unit.cell}"
                notes.append(f"{name} has no coverage, as the Python of kpool cannot parse it")
                continue
            found[place] = _joined(place, counted, unit.offset, found.get(place))
    files = [each for each in found.values() if each.statements]
    files.sort(key=lambda each: (each.file or "", each.cell or 0))
    totals = {name: sum(getattr(each, name) for each in files) for name in _COUNTS}
    return Coverage(files=files, **totals) if files else None


def _analysed(unit: TracedUnit, path: Path, settings: CoverageSettings | None) -> dict[str, Any]:
    source = unit.source if unit.cell is None else _without_awaits(unit.source)
    path.write_bytes(_CODING.sub(r"\1", source).encode(errors="replace"))
    counter = coverage.Coverage(data_file=None, config_file=False, branch=True)
    if settings:
        for option in ("report:exclude_lines", "report:partial_branches"):
            counter.set_option(option, settings.listed(option))
    data = counter.get_data()
    try:
        data.add_arcs({str(path): unit.arcs or [(-1, -1)]})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the source's own, such as a bad escape
            counter.json_report([str(path)], outfile=str(report := path.with_suffix(".json")))
    finally:
        data.close(force=True)
    return next(iter(json.loads(report.read_bytes())["files"].values()))


def _joined(
    place: tuple[str | None, int | None],
    counted: dict[str, Any],
    offset: int,
    earlier: FileCoverage | None,
) -> FileCoverage:
    """Add a unit's counts to the earlier ones of its cell, as a cell magic makes two units."""
    counts = {
        ours: counted["summary"].get(theirs, 0) + getattr(earlier, ours, 0)
        for ours, theirs in _COUNTS.items()
    }
    lines = [line + offset for line in counted["missing_lines"]]
    branches = [
        (start + offset, end + offset if end > 0 else end - offset)
        for start, end in counted.get("missing_branches", ())
    ]
    return FileCoverage(
        file=place[0],
        cell=place[1],
        missing_lines=sorted([*lines, *(earlier.missing_lines if earlier else ())]),
        missing_branches=sorted([*branches, *(earlier.missing_branches if earlier else ())]),
        **counts,
    )


def _without_awaits(source: str) -> str:
    """Remove `await` and `async`, so that a cell compiles as a module with the same branches."""
    if "await" not in source and "async" not in source:
        return source
    lines = io.StringIO(source).readlines()
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except tokenize.TokenError as error:
        raise SyntaxError from error
    for token in reversed(tokens):
        if token.type == tokenize.NAME and token.string in ("await", "async"):
            (row, start), (_, end) = token.start, token.end
            line, instead = lines[row - 1], "+" if token.string == "await" else ""
            lines[row - 1] = line[:start] + instead + line[end:].lstrip(" \t")
    return "".join(lines)
