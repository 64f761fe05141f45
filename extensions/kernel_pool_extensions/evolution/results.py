"""What a search gives back, as data, as text and as a page."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pydantic import BaseModel, ConfigDict, PrivateAttr, computed_field

from kernel_pool.sdk import mask
from kernel_pool.sdk.text import html_page, html_table, html_text

from ..changes.modification import Modification
from ..verifier import Verdict
from .attempts import Attempt
from .confirming import Comparison

_WIDTH, _HEIGHT = 60, 6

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


class Effort(BaseModel):
    attempts: int
    records: int
    """How many of the attempts were the best so far."""


class Evolution(BaseModel):
    model_config = ConfigDict(frozen=True)

    run: int
    program: str
    seed: int
    seconds: float
    code: str
    """The winner's code, or the original's if there is no winner."""
    diff: str
    verdict: Verdict
    fitness: Comparison | None
    held_out: Comparison | None
    progress: list[tuple[int, float]]
    """The number and the score of each attempt that was the best so far. 0 is the original."""
    attempts: list[Attempt]
    notes: list[str]
    _modification: Modification | None = PrivateAttr(None)

    @computed_field
    @property
    def improved(self) -> bool:
        return self.verdict.ok

    @property
    def modification(self) -> Modification | None:
        """The winner, for `Workspace.apply`."""
        return self._modification

    @computed_field
    @property
    def states(self) -> dict[str, int]:
        return dict(Counter(each.state for each in self.attempts).most_common())

    @computed_field
    @property
    def strategies(self) -> dict[str, Effort]:
        tried = Counter(each.strategy for each in self.attempts)
        best = Counter(self.attempts[number - 1].strategy for number, _ in self.progress[1:])
        return {name: Effort(attempts=n, records=best[name]) for name, n in tried.most_common()}

    def html(self) -> str:
        """The report as one page, with no script and nothing to fetch."""
        return _page(self)

    def __repr__(self) -> str:
        return f"<Evolution of {self.program}: {self.verdict.summary}>"

    def __str__(self) -> str:
        states = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in self.states.items())
        efforts = (f"{name} {e.attempts:,} ({e.records})" for name, e in self.strategies.items())
        lines = [
            *self._plot(),
            f"{len(self.attempts):,} attempts in {self.seconds:.1f} s: {states}",
            f"By strategy (and new bests): {', '.join(efforts)}",
            *(f"Note: {each}" for each in self.notes),
            "",
        ]
        if rows := self._rows:
            width = max(len(name) for name, _, _ in rows)
            lines.append(f"{'':{width}}  {'before':>12}  {'after':>12}")
            lines += [*(f"{name:{width}}  {a:12.6g}  {b:12.6g}" for name, a, b in rows), ""]
        return "\n".join([*lines, self.diff + self._outcome])

    @property
    def _outcome(self) -> str:
        return self.verdict.summary.replace("Refused", "No winner", 1)

    @property
    def _rows(self) -> list[tuple[str, float, float]]:
        if not (fitness := self.fitness):
            return []
        held = {"held-out score": self.held_out} if self.held_out not in (None, fitness) else {}
        rows = [(n, e.before, e.after) for n, e in ({"score": fitness} | held).items() if e]
        return rows + [(n, *pair) for n, pair in fitness.metrics.items() if n != "combined_score"]

    def _plot(self) -> list[str]:
        """A text plot of the best score, from the first attempt to the last."""
        if len(self.progress) < 2:
            return []
        low, high, count = self.progress[0][1], self.progress[-1][1], len(self.attempts)
        ends = (count * column / (_WIDTH - 1) for column in range(_WIDTH))
        best = [max(score for number, score in self.progress if number <= end) for end in ends]
        levels = [round((each - low) / (high - low) * (_HEIGHT - 1)) for each in best]
        labels = {0: f"{low:.5g}", _HEIGHT - 1: f"{high:.5g}"}
        return [
            f"{labels.get(row, ''):>11} |{''.join(' *'[each == row] for each in levels)}".rstrip()
            for row in reversed(range(_HEIGHT))
        ]


def _page(run: Evolution) -> str:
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


def _plot(run: Evolution) -> Iterator[str]:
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
