"""What a review gives back, and the gates that it must pass."""

import statistics
from collections.abc import Iterator, Sequence

from pydantic import PrivateAttr, computed_field

from kernel_pool import Finding

from ..documents import Document
from ..measures import Definition, Metrics, Model
from ..source import at_least
from .baseline import Baseline
from .settings import Settings


class File(Model):
    file: str
    language: str
    metrics: Metrics


class Totals(Model):
    files: int
    lines: int
    code_lines: int
    functions: int
    classes: int
    max_complexity: int
    mean_complexity: float | None
    """The mean complexity of the functions."""
    maintainability: float | None
    """The mean maintainability index of the Python files."""
    documented: float | None
    duplicated: float
    """The percentage of lines that repeat others."""


class Gate(Model):
    name: str
    limit: float | str
    value: float
    passed: bool


class Review(Model):
    root: str
    findings: list[Finding]
    """The findings that the baseline does not hold."""
    in_baseline: int = 0
    metrics: Totals
    files: list[File]
    most_complex: list[Definition]
    gates: list[Gate]
    _documents: dict[str | None, Document] = PrivateAttr(default_factory=dict)
    _complexities: list[int] = PrivateAttr(default_factory=list)

    @computed_field
    @property
    def complete(self) -> bool:
        """Whether every tool ran to its end."""
        return all(each.category != "tool" for each in self.findings)

    @computed_field
    @property
    def ok(self) -> bool:
        return self.complete and all(gate.passed for gate in self.gates)

    def to_text(self, everything: bool = False, more: str = "--all shows them") -> str:
        """The report that `kpool review` prints. `more` says how to see findings left out of it."""
        from ..reports import text

        return text.render(self, everything, more)


def mean(values: Sequence[float]) -> float | None:
    return round(statistics.fmean(values), 1) if values else None


def gates(
    settings: Settings, findings: Sequence[Finding], totals: Totals, before: Baseline | None
) -> Iterator[Gate]:
    """Apply the gates. A percentage that already failed in the baseline passes until it worsens."""
    own = [each for each in findings if each.category != "tool"]
    if (bar := settings.fail_on) != "never":
        count = sum(at_least(each.severity, bar) for each in own)
        yield Gate(name="fail_on", limit=bar, value=count, passed=not count)
    if (most := settings.max_warnings) is not None:
        count = sum(each.severity == "warning" for each in own)
        yield Gate(name="max_warnings", limit=most, value=count, passed=count <= most)
    for name, rule in (
        ("max_complexity", "too-complex"),
        ("min_maintainability", "hard-to-maintain"),
    ):
        if (limit := getattr(settings, name)) is not None:
            count = sum((each.rule, each.severity) == (rule, "error") for each in own)
            yield Gate(name=name, limit=limit, value=count, passed=not count)
    if (most := settings.max_duplicated) is not None:
        share, allowed = totals.duplicated, max(most, (before and before.duplicated) or 0)
        yield Gate(name="max_duplicated", limit=most, value=share, passed=share <= allowed)
    if (least := settings.min_documented) is not None and (share := totals.documented) is not None:
        earlier = before.documented if before else None
        allowed = least if earlier is None else min(least, earlier)
        yield Gate(name="min_documented", limit=least, value=share, passed=share >= allowed)
