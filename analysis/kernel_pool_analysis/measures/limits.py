"""The findings for code that is too complex."""

from collections.abc import Iterator

from kernel_pool import Finding

from ..names import FUNCTIONS
from ..source import Severity, Source, finding
from . import Definition, Measured, Metrics

NOTABLE, HIGH = 10, 20
"""radon's ranks C and D begin above these."""
UNMAINTAINABLE = 10


def too_complex(source: Source, measured: Measured, limit: int | None) -> Iterator[Finding]:
    """Above a project's own `limit` it is an error, and below that only of interest."""
    bar = NOTABLE if limit is None else min(NOTABLE, limit)
    for each in measured.definitions:
        if each.kind != "class" and each.complexity > bar:
            severity: Severity = "warning" if limit is None and each.complexity > HIGH else "info"
            what = "the top-level code" if each.kind == "top-level" else f"`{each.name}`"
            message = f"{what} has a complexity of {each.complexity}"
            if limit is not None and each.complexity > limit:
                severity, message = "error", f"{message}, over the limit of {limit}"
            place = {"file": each.file, "cell": each.cell, "line": each.line}
            advice = "; ".join(_suggestions(source, each)) or "split it into smaller functions"
            yield finding("complexity", "too-complex", severity, message, advice, **place)


def hard_to_maintain(file: str | None, metrics: Metrics, least: float | None) -> Iterator[Finding]:
    index, bar = metrics.maintainability, UNMAINTAINABLE if least is None else least
    if index is not None and index < bar:
        message = f"its maintainability index is {index:g}, under {bar:g}"
        severity, advice = "info" if least is None else "error", "split it into smaller files"
        yield finding("maintainability", "hard-to-maintain", severity, message, advice, file=file)


def _suggestions(source: Source, definition: Definition) -> list[str]:
    if source.language != "python" or source._above:
        return []
    from .suggestions import suggest

    if definition.kind == "top-level":
        return suggest(source.tree)
    return suggest(
        next(n for n in source._nodes if type(n) in FUNCTIONS and n.lineno == definition.line)
    )
