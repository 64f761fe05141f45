"""Has coverage.py say which statements and branches a trace covers.

It reads copies of the sources that the sandbox sent, so no path of the sandbox's is opened here.
"""

import io
import json
import re
import tempfile
import tokenize
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import coverage

from kernel_pool.runner.coverage_settings import CoverageSettings

from .models import Coverage, FileCoverage
from .probe import TracedUnit

_COUNTS = {
    "statements": "num_statements",
    "covered_statements": "covered_lines",
    "branches": "num_branches",
    "covered_branches": "covered_branches",
}
_CODING = re.compile(r"\A((?:.*\n)?[ \t\f]*#.*?)coding[:=]")


def coverage_of(
    units: Sequence[TracedUnit],
    name_of: Callable[[TracedUnit], str | None],
    settings: CoverageSettings | None,
    notes: list[str],
) -> Coverage | None:
    """None if there is nothing that it can count. A unit that it cannot parse adds a note."""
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
    """A cell magic and the rest of its cell are two units of one cell."""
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
    """The same lines and branches in code that compiles as a module, where `await` cannot stand."""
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
