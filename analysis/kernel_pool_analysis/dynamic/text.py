"""Reports as short text, with all that came from a sandbox made inert."""

from collections.abc import Iterator, Sequence

from kernel_pool import Usage
from kernel_pool.sdk.text import log_line, one_line

from .models import Coverage, FileCoverage, Growth, Profile, Report, Suite

_SOURCE_WIDTH, _MISSING_SHOWN = 60, 8


def render(report: Report, top: int) -> str:
    """The report as text, with `top` rows in each table."""
    lines: list[str] = []
    if isinstance(report, Profile):
        lines += _profile(report, top)
    elif isinstance(report, Growth):
        lines += _growth(report)
    elif isinstance(report, Suite):
        lines += _suite(report, top)
    lines += ["", *(f"Note: {note}" for note in report.notes)] if report.notes else []
    return "\n".join(map(log_line, lines)).strip("\n")


def duration(ms: float) -> str:
    if ms >= 999.5:
        return f"{ms / 1000:,.2f} s"
    return f"{ms:.3g} ms" if ms >= 0.9995 else f"{ms * 1000:.3g} us"


def size(mb: float) -> str:
    return f"{mb:,.1f} MB" if mb >= 1 else f"{mb * 1024:.0f} kB"


def used(usage: Usage) -> str:
    return (
        f"{duration(usage.wall_ms)} wall, {duration(usage.cpu_ms)} CPU, "
        f"{size(usage.peak_memory_mb)} in the sandbox at most"
    )


def place(file: str | None, cell: int | None, line: int | None = None) -> str:
    name = one_line(file)[-80:] if file else f"cell {cell}"
    return f"{name}:{line}" if line else name


def covered(counted: Coverage | FileCoverage) -> str:
    return (
        f"{counted.percent:g}%, {counted.covered_statements} of {counted.statements} lines and "
        f"{counted.covered_branches} of {counted.branches} branches"
    )


def missing(file: FileCoverage) -> str:
    """The missing lines as coverage.py lists them, without branches of lines that did not run."""
    spans: list[list[int]] = []
    for line in file.missing_lines:
        if spans and spans[-1][1] == line - 1:
            spans[-1][1] = line
        else:
            spans.append([line, line])
    parts = [(a, f"{a}-{b}" if b > a else str(a)) for a, b in spans]
    unrun = set(file.missing_lines)
    parts += [
        (start, f"{start}->{end if end > 0 else 'exit'}")
        for start, end in file.missing_branches
        if not {start, end} & unrun
    ]
    more = f" and {len(parts) - _MISSING_SHOWN} more" if parts[_MISSING_SHOWN:] else ""
    return ", ".join(text for _, text in sorted(parts)[:_MISSING_SHOWN]) + more


def _profile(report: Profile, top: int) -> Iterator[str]:
    traced = ", with the tracing" if report.lines else ""
    yield f"{report.status}: {used(report.usage)}{traced}"
    least = sum(line.own_ms for line in report.lines) / 1000
    functions = [
        (
            duration(f.own_ms),
            duration(f.total_ms),
            f"{f.calls:,}",
            one_line(f.name),
            place(f.file, f.cell, f.line),
        )
        for f in report.functions[:top]
        if f.total_ms >= least
    ]
    yield from _table("Time by function", ("own", "total", "calls", "", ""), functions, 3)
    lines = [
        (duration(n.own_ms), f"{n.hits:,}", place(n.file, n.cell, n.line), _source(n.source))
        for n in report.lines[:top]
        if n.own_ms >= least
    ]
    yield from _table("Time by line", ("own", "hits", "", ""), lines, 2)
    if memory := report.memory:
        rows = [
            (size(n.size_mb), place(n.file, n.cell, n.line), _source(n.source))
            for n in memory.lines[:top]
            if n.size_mb >= memory.peak_mb / 100
        ]
        yield from ("", f"Memory: {size(memory.peak_mb)} allocated at the peak", *_rows(rows, 1))
    yield from _coverage(report.coverage, top)


def _growth(report: Growth) -> Iterator[str]:
    rows = [(f"{p.size:,}", duration(p.cpu_ms), duration(p.wall_ms)) for p in report.points]
    yield from _table("Time of one call", ("n", "CPU", "wall"), rows, 3)
    others = " or ".join(report.alternatives)
    if report.complexity:
        verdict = report.complexity + (f", though {others} fits about as well" if others else "")
    else:
        verdict = "cannot tell" + (f" between {others.replace(' or ', ', ')}" if others else "")
    clock = "wall" if report.clock == "wall" else "CPU"
    power = "" if report.exponent is None else f"; {clock} time goes as n^{report.exponent:g}"
    yield from ("", f"Growth: {verdict}{'' if report.complexity == 'exponential' else power}")


def _suite(report: Suite, top: int) -> Iterator[str]:
    rate = report.pass_rate
    share = "" if rate is None else f"; pass rate {int(rate * 1000) / 10:g}%"
    yield (
        f"{report.runner or 'tests'}: {report.passed} passed, {report.failed} failed, "
        f"{report.errors} with errors, {report.skipped} skipped{share}"
    )
    for test in report.failures[:top]:
        yield f"  {test.outcome} {one_line(test.name)}: {one_line(test.message)[:160]}"
    yield from _more(len(report.failures) - top)
    yield from _coverage(report.coverage, top)


def _coverage(coverage: Coverage | None, top: int) -> Iterator[str]:
    if coverage:
        partial = sorted((f for f in coverage.files if f.percent < 100), key=lambda f: f.percent)
        rows = [
            (f"{f.percent:g}%", place(f.file, f.cell), f"missing {missing(f)}") for f in partial
        ]
        yield from ("", f"Coverage: {covered(coverage)}", *_rows(rows[:top], 1))
        yield from _more(len(rows) - top)


def _more(count: int) -> list[str]:
    return [f"  and {count} more; raise --top"] if count > 0 else []


def _source(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= _SOURCE_WIDTH else f"{text[: _SOURCE_WIDTH - 3]}..."


def _table(
    title: str, heads: Sequence[str], rows: Sequence[Sequence[str]], numbers: int
) -> list[str]:
    return ["", title, *_rows([heads, *rows], numbers)] if rows else []


def _rows(rows: Sequence[Sequence[str]], numbers: int) -> Iterator[str]:
    """Lay rows out in columns, of which the first `numbers` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        yield "  " + "  ".join(
            text.rjust(width) if index < numbers else text.ljust(width)
            for index, (text, width) in enumerate(cells)
        )
