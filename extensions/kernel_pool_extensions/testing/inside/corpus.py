"""The trials of one function that are worth keeping."""

from __future__ import annotations

from typing import Any

from .trials import Goal, Trial

_MAX_PATHS, _MAX_HITS = 500, 30


def features(trial: Trial) -> list[Any]:
    """Its goals, the aims that it met, and what it raised. A mistyped case has only its goals."""
    if not trial.fits:
        return [*trial.goals]
    met = [aim for aim, gap in trial.near.items() if not gap]
    return [*trial.goals, *met, trial.raised or "returns"]


def path_of(trial: Trial) -> int:
    met = frozenset([aim for aim, gap in trial.near.items() if not gap])
    return hash((trial.goals, met, trial.raised or 0))


class Corpus:
    """Only `add` changes it, so a fork's copy and its parent's stay alike."""

    def __init__(self) -> None:
        self.best: dict[Any, Trial] = {}
        """The cheapest with each feature."""
        self.nearest: dict[int, Trial] = {}
        """For each aim that has not been met."""
        self.furthest: dict[int, Trial] = {}
        """What met each aim most often, and so got furthest through a loop that can refuse."""
        self.pool: list[Trial] = []
        """The first to take each path."""
        self.labelled: list[Trial] = []
        self._most_hits: dict[int, int] = {}
        self._paths: dict[int, float] = {}
        self._fewest_steps: dict[Goal, int] = {}

    def may_want(self, trial: Trial) -> bool:
        """A quick test, before the trial's full cost is known."""
        if trial.cost < self._paths.get(path_of(trial), 1e9):
            return True
        return self._is_nearer(trial)

    def wants(self, trial: Trial) -> bool:
        best = self.best
        if any(each not in best or trial.cost < best[each].cost for each in features(trial)):
            return True
        if not trial.fits:
            return not trial.is_accident and self._is_nearer(trial)
        return self._is_new_path(trial) or self._is_nearer(trial)

    def _is_new_path(self, trial: Trial) -> bool:
        return len(self._paths) < _MAX_PATHS and path_of(trial) not in self._paths

    def _is_nearer(self, trial: Trial) -> bool:
        nearest, best, most = self.nearest, self.best, self._most_hits
        if any(most.get(aim, 0) < hits <= _MAX_HITS for aim, hits in trial.hits.items()):
            return True
        return any(
            aim not in nearest or gap < nearest[aim].near[aim]
            for aim, gap in trial.near.items()
            if gap and aim not in best
        )

    def add(self, trial: Trial) -> None:
        is_new = any(goal not in self.best for goal in trial.goals)
        if is_new or (trial.fits and self._is_new_path(trial)):
            self.pool.append(trial)
        if trial.fits:
            path = path_of(trial)
            self._paths[path] = min(trial.cost, self._paths.get(path, 1e9))
        if trial.label:
            self.labelled.append(trial)
        for each in features(trial):
            if each not in self.best or trial.cost < self.best[each].cost:
                self.best[each] = trial
            self.nearest.pop(each, None)
        for goal in trial.goals:
            self._fewest_steps[goal] = min(trial.steps, self._fewest_steps.get(goal, 1 << 30))
        for aim, hits in trial.hits.items():
            if self._most_hits.get(aim, 0) <= hits <= _MAX_HITS:
                self._most_hits[aim], self.furthest[aim] = hits, trial
        for aim, gap in trial.near.items():
            # An equal one takes its place, which lets the search cross a plateau.
            if gap and aim not in self.best and gap <= self.nearest.get(aim, trial).near[aim]:
                self.nearest[aim] = trial

    def usual_steps(self) -> int:
        """Enough for any of the goals so far."""
        return min(100_000, max(2500, 3 * max(self._fewest_steps.values(), default=0)))
