"""A review in plain lines, few enough to act on. Each is safe to print."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kernel_pool import Finding
from kernel_pool.sdk.text import log_line, one_line

from ..project.results import Gate, Review
from ..source import SEVERITIES

_SHOWN, _OF_A_RULE, _RULES_NAMED = 30, 5, 8
_FIRST = ("tool", "syntax", "security", "notebook", "correctness", "architecture", "complexity")
_LAST = ("style", "documentation")
_GATES = {
    "fail_on": "{value} at or above {limit}",
    "max_warnings": "{value} warnings, over {limit}",
    "max_complexity": "{value} over a complexity of {limit}",
    "min_maintainability": "{value} under a maintainability of {limit}",
    "max_duplicated": "{value}% duplicated, over {limit}%",
    "min_documented": "{value}% documented, under {limit}%",
}


def render(review: Review, everything: bool, more: str) -> str:
    shown = review.findings if everything else _chosen(review.findings)
    kept = {*map(id, shown)}
    lines = [line for each in review.findings if id(each) in kept for line in _lines(each)]
    if rest := Counter(each.rule for each in review.findings if id(each) not in kept):
        named = [f"{count} {rule}" for rule, count in rest.most_common(_RULES_NAMED)]
        others = ", and others" if len(rest) > _RULES_NAMED else ""
        lines.append(f"and {rest.total():,} more ({', '.join(named)}{others}); {more}")
    lines += [""] * bool(lines) + [*_summary(review)]
    return "".join(f"{log_line(line)}\n" for line in lines)


def place(finding: Finding) -> str:
    cell = finding.cell and f"cell {finding.cell}"
    return ":".join(map(str, filter(None, (finding.file, cell, finding.line, finding.column))))


def rank(finding: Finding) -> tuple[int, int]:
    """A sort key that puts the most serious finding first."""
    category = finding.category
    order = _FIRST.index(category) if category in _FIRST else len(_FIRST) + (category in _LAST)
    return -SEVERITIES.index(finding.severity), order


def failure(gate: Gate) -> str:
    limit = gate.limit if isinstance(gate.limit, str) else f"{gate.limit:g}"
    return f"{_GATES[gate.name].format(value=f'{gate.value:g}', limit=limit)} ({gate.name})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 or noun == 'info' else 's'}"


def _chosen(findings: Sequence[Finding]) -> list[Finding]:
    """The most serious findings, with a limit for each rule so that none crowds out the others."""
    if len(findings) <= _SHOWN:
        return [*findings]
    counts: Counter[tuple[str, str]] = Counter()
    chosen = []
    for each in sorted(findings, key=lambda each: (*rank(each), -_complexity(each))):
        counts[each.rule, each.severity] += 1
        room = _SHOWN if each.severity != "info" else 0 if each.category in _LAST else _SHOWN // 2
        if counts[each.rule, each.severity] <= _OF_A_RULE and len(chosen) < room:
            chosen.append(each)
    return chosen


def _complexity(finding: Finding) -> int:
    words = finding.message.partition("complexity of ")[2].partition(",")[0]
    return int(words) if finding.rule == "too-complex" and words.isdigit() else 0


def _lines(finding: Finding) -> Iterator[str]:
    said = f"{finding.severity}: {finding.message} [{finding.rule}]"
    yield one_line(": ".join(filter(None, (place(finding), said))))
    if finding.fix and finding.rule == "too-complex":
        yield from (f"    {one_line(each)}" for each in finding.fix.message.split("; "))
    elif finding.fix and not finding.fix.edits and finding.severity == "error":
        yield f"    {one_line(finding.fix.message)}"


def _summary(review: Review) -> Iterator[str]:
    totals, counts = review.metrics, Counter(each.severity for each in review.findings)
    measures = [f"complexity up to {totals.max_complexity}", f"{totals.duplicated:g}% duplicated"]
    if totals.maintainability is not None:
        measures.insert(1, f"maintainability {totals.maintainability:.0f}")
    if totals.documented is not None:
        measures.append(f"{totals.documented:.0f}% documented")
    yield f"{counted(totals.files, 'file')}, {counted(totals.lines, 'line')}: {', '.join(measures)}"
    found = ", ".join(counted(counts[each], each) for each in reversed(SEVERITIES))
    yield found + (f", and {review.in_baseline:,} in the baseline" if review.in_baseline else "")
    if failed := [failure(gate) for gate in review.gates if not gate.passed]:
        yield f"FAILED: {'; '.join(failed)}"
    if not review.complete:
        yield "INCOMPLETE: a tool did not do its part"
    elif not failed:
        yield "passed"
