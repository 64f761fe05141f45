"""A review as one page, with no script and nothing to fetch."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from kernel_pool import Finding
from kernel_pool.sdk.text import html_page, html_text, one_line, read_text

from ..project.results import Review
from ..source import SEVERITIES
from . import text

_WORST_FIRST = SEVERITIES[::-1]
_BARS, _LISTED, _OPEN = 10, 5000, 12
_RANKS = (
    (5, "1 to 5", "good"),
    (10, "6 to 10", "good"),
    (20, "11 to 20", "info"),
    (40, "21 to 40", "warning"),
    (10**9, "over 40", "error"),
)

Bars = Mapping[str, Mapping[str, float]]
"""A chart's bars by label. Each has the sizes of its parts by colour."""


def render(review: Review) -> str:
    title = one_line(f"Review of {Path(review.root).name}")
    body = [
        f"<h1>{_safe(title)}</h1>",
        *_verdict(review),
        f'<div class="tiles">{"".join(_tiles(review))}</div>',
        f'<div class="charts">{"".join(_charts(review))}</div>',
        *_findings(review),
    ]
    return html_page(title, body, read_text(Path(__file__).with_suffix(".css")))


def _safe(value: object) -> str:
    return html_text(one_line(str(value)))


def _name(review: Review, file: str) -> str:
    """A file's name, relative to the project's root."""
    return os.path.relpath(review._documents[file].path or file, review.root)


def _verdict(review: Review) -> Iterator[str]:
    reasons = [text.failure(gate) for gate in review.gates if not gate.passed]
    reasons += [each.message for each in review.findings if each.category == "tool"]
    word = "Passed" if review.ok else "Failed" if review.complete else "Incomplete"
    said = "; ".join(reasons) or ", ".join(gate.name for gate in review.gates) or "no gate is set"
    yield f'<p class="verdict {"good" if review.ok else "error"}"><b>{word}</b> {_safe(said)}</p>'


def _tiles(review: Review) -> Iterator[str]:
    totals, counts = review.metrics, Counter(each.severity for each in review.findings)
    tiles = {
        "errors": counts["error"],
        "warnings": counts["warning"],
        "in the baseline": review.in_baseline or None,
        "files": totals.files,
        "lines": totals.lines,
        "top complexity": totals.max_complexity,
        "maintainability": totals.maintainability,
        "% duplicated": totals.duplicated,
        "% documented": totals.documented,
    }
    for label, value in tiles.items():
        if value is not None:
            yield f"<div><b>{value:,}</b>{label}</div>"


def _charts(review: Review) -> Iterator[str]:
    findings = review.findings
    yield _chart("Findings by kind", _by_severity((f.category or "other", f) for f in findings))
    yield _chart(
        "Files with the most findings",
        _by_severity((_name(review, f.file), f) for f in findings if f.file),
    )
    ranks = Counter(_rank(each) for each in review._complexities)
    bars = {label: {colour: ranks[label, colour]} for _, label, colour in _RANKS}
    yield _chart("Functions by complexity", bars if ranks else {})
    named = (
        (f"{each.name} in {Path(each.file or '').name}:{each.line}", each.complexity)
        for each in review.most_complex
    )
    yield _chart("Most complex", {label: {_rank(size)[1]: size} for label, size in named})
    indexes = sorted(
        (each.metrics.maintainability, _name(review, each.file))
        for each in review.files
        if each.metrics.maintainability is not None
    )
    bars = {file: {"warning" if index < 20 else "good": index} for index, file in indexes[:_BARS]}
    yield _chart("Least maintainable, out of 100", bars, 100)
    sizes: Counter[str] = Counter()
    for each in review.files:
        sizes[each.language] += each.metrics.code_lines
    yield _chart("Lines of code", {name: {"info": size} for name, size in sizes.most_common()})


def _rank(complexity: int) -> tuple[str, str]:
    return next((label, colour) for most, label, colour in _RANKS if complexity <= most)


def _by_severity(labelled: Iterable[tuple[str, Finding]]) -> Bars:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for label, finding in labelled:
        counts[label][finding.severity] += 1
    bars = {label: {each: count[each] for each in _WORST_FIRST} for label, count in counts.items()}
    return dict(sorted(bars.items(), key=lambda bar: [-size for size in bar[1].values()])[:_BARS])


def _chart(title: str, bars: Bars, full: float = 0) -> str:
    full = full or max((sum(parts.values()) for parts in bars.values()), default=0) or 1
    rows = []
    for label, parts in bars.items():
        starts = itertools.accumulate(parts.values(), initial=0)
        shapes = "".join(
            f'<rect class="{colour}" x="{start / full:.2%}" width="{size / full:.2%}" '
            'height="100%">'
            f"<title>{size:,} {colour if len(parts) > 1 else ''}</title></rect>"
            for (colour, size), start in zip(parts.items(), starts, strict=False)
            if size
        )
        short = label if len(label) <= 32 else f"…{label[-31:]}"
        name = f'<th title="{_safe(label)}">{_safe(short)}</th>'
        rows.append(
            f'<tr>{name}<td><svg role="presentation">{shapes}</svg><td>{sum(parts.values()):,}'
        )
    return (
        f"<figure><figcaption>{title}</figcaption><table>{''.join(rows)}</table></figure>"
        if rows
        else ""
    )


def _findings(review: Review) -> Iterator[str]:
    listed = sorted(review.findings, key=text.rank)[:_LISTED]
    counts = Counter(each.severity for each in review.findings)
    yield "<h2>Findings</h2>"
    if not listed:
        yield "<p>None.</p>"
        return
    for each in _WORST_FIRST:
        label = f'<label for="{each}">{text.counted(counts[each], each)}</label>'
        yield f'<input type="checkbox" id="{each}" checked>{label}'
    by_file: dict[str | None, list[Finding]] = defaultdict(list)
    for each in listed:
        by_file[each.file].append(each)
    for index, (file, findings) in enumerate(by_file.items()):
        kinds = " ".join(sorted({f"has-{each.severity}" for each in findings}))
        yield f'<details class="{kinds}"{" open" * (index < _OPEN)}>'
        name = _safe(_name(review, file) if file else "Tools")
        yield f"<summary>{name} <small>{len(findings):,}</small></summary>"
        yield f"<table>{''.join(_rows(review, findings))}</table></details>"
    if more := len(review.findings) - len(listed):
        yield f"<p>and {more:,} more; --format json has them all</p>"


def _rows(review: Review, findings: Sequence[Finding]) -> Iterator[str]:
    for each in findings:
        document = review._documents.get(each.file)
        line = document.line(each).strip()[:200] if document else ""
        code = f"<pre>{_safe(line)}</pre>" if line else ""
        fix = (
            f"<p>Fix: {_safe(each.fix.message)}</p>"
            if each.fix and each.fix.message != each.message
            else ""
        )
        where = text.place(each.model_copy(update={"file": None}))
        yield (
            f'<tr class="is-{each.severity}">'
            f'<td><span class="{each.severity}">{each.severity}</span>'
            f"<td>{where}<td>{_safe(each.message)}{code}{fix}<td><code>{_safe(each.rule)}</code>"
        )
