"""What a search gives back, and how it reads."""

from collections import Counter

from pydantic import BaseModel, ConfigDict, PrivateAttr, computed_field

from ..changes.modification import Modification
from ..verifier import Verdict
from .attempts import Attempt
from .confirming import Comparison

_WIDTH, _HEIGHT = 60, 6


class Effort(BaseModel):
    attempts: int
    records: int
    """How many of them were the best so far."""


class Evolution(BaseModel):
    model_config = ConfigDict(frozen=True)

    run: int
    program: str
    seed: int
    seconds: float
    code: str
    """The winner's, or the original's if there is none."""
    diff: str
    verdict: Verdict
    fitness: Comparison | None
    held_out: Comparison | None
    progress: list[tuple[int, float]]
    """The number and the score of each attempt that was the best so far, from 0, the original."""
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
        from .page import render

        return render(self)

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
        """The best score, from the first attempt to the last."""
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
