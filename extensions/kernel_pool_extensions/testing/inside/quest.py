"""All that is known of one function, kept by the process that forks the searches."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from typing import Any

from . import hints
from .corpus import Corpus
from .drawing import edges, ordinary
from .harvest import Constants
from .isolation import DEEP, HUNGRY, SLOW
from .loading import Target
from .recipes import UNMADE
from .shapes import ANY, Shape, record, shape_like
from .trials import LONG, Bench, Case, Goal


def goals_within(bench: Bench, lines: list[int]) -> set[Goal]:
    return {goal for goal in bench.goals if lines[0] <= (goal[0] or goal[1]) <= lines[1]}


def shape_of_target(target: Target, node: ast.AST | None) -> Shape:
    """Raises NoShape."""
    defined = getattr(inspect.unwrap(target.function), "__module__", None)
    names = vars(sys.modules[getattr(target.owner, "__module__", defined) or "builtins"])
    shape = hints.shape_of_parameters(target.parameters, names, node)
    if not target.has_self:
        return shape
    return record({"self": hints.shape_of_class(target.owner), **shape.fields}, shape.about)


class Quest:
    def __init__(self, bench: Bench, about: dict[str, Any]) -> None:
        """Raises NoShape."""
        self.name, self.is_public = about["name"], about["public"]
        self.target = Target(bench.module, self.name)
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
        defined = (each for each in ast.walk(bench.tree) if isinstance(each, kinds))
        node = next(each for each in defined if each.lineno == about["line"])
        self.shape = shape_of_target(self.target, node)
        self.is_typed = all(p.annotation is not p.empty for p in self.target.parameters)
        self.constants = Constants(node, bench.tree, vars(bench.module))
        self.goals = goals_within(bench, about["body"])
        """Those that are still its to reach."""
        self.corpus = Corpus()
        self.seeds: list[tuple[str, Case]] = []
        """Cases to be tried as they are, each with its label."""
        self.refusals: dict[str, None] = {}
        self.blocked: set[Goal] = set()
        """Reached by calls that had side effects."""
        self.fatal: set[str] = set()
        self.digits = 60
        """Numbers of this length have made it hang."""
        self.forks = 0

    @property
    def missing(self) -> set[Goal]:
        return self.goals - self.corpus.best.keys() - self.blocked

    def take_example(self, case: Case) -> None:
        """It also shows what a parameter with no annotation takes."""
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
