"""Turns a trace into the tables of a `Profile`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from kernel_pool.runner.coverage_settings import CoverageSettings
from kernel_pool.sdk import mask
from kernel_pool.sdk.project import host_path, sandbox_path

from .covering import coverage_of
from .models import Allocation, Coverage, FunctionTime, LineTime, Memory
from .probe import DISPLACED, Trace, TracedUnit

_ROWS = 200
_MB = 1 << 20
_Place = tuple[str | None, int | None, int]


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
        """Cells, the file to `keep`, and the modules that the project's settings want."""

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
