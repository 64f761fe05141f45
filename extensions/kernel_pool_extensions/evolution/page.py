"""A search's report as one page."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from kernel_pool.sdk import mask
from kernel_pool.sdk.text import html_page, html_table, html_text

if TYPE_CHECKING:
    from .results import Evolution

_STYLE = """
body { max-width: 52rem }
table { width: auto; margin: 1rem 3rem 1rem 0; display: inline-table }
tr > :not(:first-child) { text-align: right }
ins { background: #2a63; text-decoration: none } del { background: #d443; text-decoration: none }
svg { width: 100%; fill: currentColor; font-size: 12px } circle { fill: #8887 }
.best { fill: none; stroke: #27c; stroke-width: 2 } .axis { fill: none; stroke: #888 }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 790, 10, 260
_MOST_DOTS = 3000


def render(run: "Evolution") -> str:
    title = f"Evolution of {run.program}"
    scores = [(name, f"{before:.6g}", f"{after:.6g}") for name, before, after in run._rows]
    efforts = [(name, each.attempts, each.records) for name, each in run.strategies.items()]
    parts = [
        f"<h1>{html_text(title)}</h1>",
        f"<p><b>{html_text(run._outcome)}</b></p>",
        *(f"<p>{html_text(each)}</p>" for each in run.notes),
        _table(("", "Before", "After"), scores),
        "<h2>Fitness</h2>",
        *_plot(run),
        f"<h2>Change</h2><pre>{''.join(_diff(run.diff))}</pre>" if run.diff else "",
        f"<h2>{len(run.attempts):,} attempts in {run.seconds:.1f} s, with seed {run.seed}</h2>",
        _table(("Strategy", "Attempts", "New bests"), efforts),
        _table(("State", "Attempts"), run.states.items()),
    ]
    return html_page(title, parts, _STYLE)


def _table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    return html_table(headings, (map(html_text, row) for row in rows))


def _diff(diff: str) -> Iterator[str]:
    for line in mask(diff).split("\n")[3:]:
        tag = {"+": "ins", "-": "del"}.get(line[:1], "span")
        yield f"<{tag}>{html_text(line)}</{tag}>\n"


def _plot(run: "Evolution") -> Iterator[str]:
    """The line is the best score. The dots are candidates, but for those far below the original."""
    first, high, count = run.progress[0][1], run.progress[-1][1], max(len(run.attempts), 1)
    low = first - ((high - first) or abs(first) or 1) / 3

    def x(number: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * number / count:.1f}"

    def y(score: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (score - low) / (high - low):.1f}"

    yield '<svg viewBox="0 0 800 300" role="img" aria-label="The score of each attempt">'
    dots = [
        (e.number, e.score) for e in run.attempts if e.score is not None and low <= e.score <= high
    ]
    for number, score in dots[:: len(dots) // _MOST_DOTS + 1]:
        yield f'<circle cx="{x(number)}" cy="{y(score)}" r="1.5"/>'
    steps = "".join(f"H{x(number)}V{y(score)}" for number, score in run.progress)
    yield f'<path class="best" d="M{_LEFT} {y(first)}{steps}H{_RIGHT}"/>'
    yield f'<path class="axis" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>'
    for score in {first, high}:
        yield f'<text x="{_LEFT - 6}" y="{y(score)}" dy="4" text-anchor="end">{score:.5g}</text>'
    yield f'<text x="{_LEFT}" y="280">0</text>'
    yield f'<text x="{_RIGHT}" y="280" text-anchor="end">{count:,} attempts</text></svg>'
