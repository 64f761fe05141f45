"""A search's report as one page."""

import html
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from kernel_pool.sdk import mask
from kernel_pool.sdk.text import inert

if TYPE_CHECKING:
    from .results import Evolution

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: 1rem 3rem 1rem 0; display: inline-table }
th, td { padding: .2rem .8rem; border-bottom: 1px solid #8884; text-align: right }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
pre { overflow: auto; padding: .8rem; background: #8881 }
ins { background: #2a63; text-decoration: none } del { background: #d443; text-decoration: none }
svg { width: 100%; fill: currentColor; font-size: 12px } circle { fill: #8887 }
.best { fill: none; stroke: #27c; stroke-width: 2 } .axis { fill: none; stroke: #888 }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 790, 10, 260
_MOST_DOTS = 3000


def render(run: "Evolution") -> str:
    title = _safe(f"Evolution of {run.program}")
    scores = [(name, f"{before:.6g}", f"{after:.6g}") for name, before, after in run._rows]
    efforts = [(name, each.attempts, each.records) for name, each in run.strategies.items()]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        f"<p><b>{_safe(run._outcome)}</b></p>",
        *(f"<p>{_safe(each)}</p>" for each in run.notes),
        _table(("", "Before", "After"), scores) if scores else "",
        "<h2>Fitness</h2>",
        *_plot(run),
        f"<h2>Change</h2><pre>{''.join(_diff(run.diff))}</pre>" if run.diff else "",
        f"<h2>{len(run.attempts):,} attempts in {run.seconds:.1f} s, with seed {run.seed}</h2>",
        _table(("Strategy", "Attempts", "New bests"), efforts),
        _table(("State", "Attempts"), run.states.items()),
    ]
    return "\n".join([*parts, "</html>\n"])


def _safe(value: object) -> str:
    return html.escape(inert(str(value)))


def _table(heads: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ("".join(f"<td>{_safe(each)}" for each in row) for row in rows)
    return f"<table><tr><th>{'<th>'.join(heads)}<tr>{'<tr>'.join(lines)}</table>"


def _diff(diff: str) -> Iterator[str]:
    for line in mask(diff).split("\n")[3:]:
        tag = {"+": "ins", "-": "del"}.get(line[:1], "span")
        yield f"<{tag}>{_safe(line)}</{tag}>\n"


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
