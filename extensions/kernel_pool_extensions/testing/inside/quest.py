"""A `Quest` is the state of the search for one function: its goals, seeds and best trials.

It lives in the parent process, which forks each search.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from typing import Any

from . import hints
from .drawing import edges, ordinary
from .harvest import Constants
from .isolation import DEEP, HUNGRY, SLOW
from .loading import Target
from .recipes import UNMADE
from .shapes import ANY, Shape, record, shape_like
from .trials import LONG, Bench, Case, Goal, Trial

_MAX_PATHS, _MAX_HITS = 500, 30


def features(trial: Trial) -> list[Any]:
    """What a trial reached: goals, aims and its exception. For a mistyped case, only the goals."""
    if not trial.fits:
        return [*trial.goals]
    met = [aim for aim, gap in trial.near.items() if not gap]
    return [*trial.goals, *met, trial.raised or "returns"]


def path_of(trial: Trial) -> int:
    met = frozenset([aim for aim, gap in trial.near.items() if not gap])
    return hash((trial.goals, met, trial.raised or 0))


class Corpus:
    """The trials of one function that are worth keeping.

    Only `add` changes it, so a fork's copy and its parent's stay alike.
    """

    def __init__(self) -> None:
        self.best: dict[Any, Trial] = {}
        """The cheapest trial with each feature."""
        self.nearest: dict[int, Trial] = {}
        """The trial that came nearest to each aim that has not been met."""
        self.furthest: dict[int, Trial] = {}
        """The trial that met each aim most often, and so got furthest through a loop."""
        self.pool: list[Trial] = []
        """The first trial to take each path."""
        self.labelled: list[Trial] = []
        self._most_hits: dict[int, int] = {}
        self._paths: dict[int, float] = {}
        self._fewest_steps: dict[Goal, int] = {}

    def may_want(self, trial: Trial) -> bool:
        """Whether the trial could be worth keeping, before its full cost is known."""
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
        """A number of steps that is enough to reach any of the goals reached so far."""
        return min(100_000, max(2500, 3 * max(self._fewest_steps.values(), default=0)))


def goals_within(bench: Bench, lines: list[int]) -> set[Goal]:
    return {goal for goal in bench.goals if lines[0] <= (goal[0] or goal[1]) <= lines[1]}


def shape_of_target(target: Target, node: ast.AST | None) -> Shape:
    """The shape of the target's arguments, with `self`. Raises NoShape if they have none."""
    defined = getattr(inspect.unwrap(target.function), "__module__", None)
    names = vars(sys.modules[getattr(target.owner, "__module__", defined) or "builtins"])
    shape = hints.shape_of_parameters(target.parameters, names, node)
    if not target.has_self:
        return shape
    return record({"self": hints.shape_of_class(target.owner), **shape.fields}, shape.about)


class Quest:
    def __init__(self, bench: Bench, about: dict[str, Any]) -> None:
        """Raises NoShape if a test could not write one of the function's arguments."""
        self.name, self.is_public = about["name"], about["public"]
        self.target = Target(bench.module, self.name)
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
        defined = (each for each in ast.walk(bench.tree) if isinstance(each, kinds))
        node = next(each for each in defined if each.lineno == about["line"])
        self.shape = shape_of_target(self.target, node)
        self.is_typed = all(p.annotation is not p.empty for p in self.target.parameters)
        self.constants = Constants(node, bench.tree, vars(bench.module))
        self.goals = goals_within(bench, about["body"])
        """The lines and branches that this function's own cases must still reach."""
        self.corpus = Corpus()
        self.seeds: list[tuple[str, Case]] = []
        """Cases to be tried as they are, each with its label."""
        self.refusals: dict[str, None] = {}
        self.blocked: set[Goal] = set()
        """The goals that only calls with side effects have reached."""
        self.fatal: set[str] = set()
        self.digits = 60
        """Numbers with this many digits are not tried. It is lowered if one makes a call hang."""
        self.forks = 0

    @property
    def missing(self) -> set[Goal]:
        return self.goals - self.corpus.best.keys() - self.blocked

    def take_example(self, case: Case) -> None:
        """Add a call found in the code, which also shows what an unannotated parameter takes."""
        if len(self.seeds) < 40 and len(repr(case)) < 3000:
            self.seeds.append(("example", case))
            for name, shape in self.shape.fields.items():
                if (
                    name in case
                    and (shape is ANY or ANY in shape.parts[-1:])
                    and len(shape.parts) < 20
                    and shape.kind in ("any", "union")
                ):
                    like = [shape_like(case[name])] * 3
                    self.shape.fields[name] = Shape("union", *like, *(shape.parts or [ANY]))

    def add_plain_seeds(self) -> None:
        usual = [ordinary(self.shape, turn) for turn in (0, 3, 6)]
        base = self.seeds[0][1] if self.seeds else usual[0]
        self.seeds += [("normal", case) for case in usual]
        for name, shape in self.shape.fields.items():
            self.seeds += [("edge", {**base, name: edge}) for edge in edges(shape)]

    def refused(self, why: str, goals: frozenset[Goal], case: str) -> None:
        self.refusals[why] = None
        if why in (SLOW, HUNGRY):
            longest = max(map(len, re.findall(r"(?<![.\d])\d+", case)), default=0)
            self.digits = min(self.digits, longest) if longest > 3 else self.digits
        elif why not in (LONG, DEEP, UNMADE):
            self.blocked |= goals - self.corpus.best.keys()
