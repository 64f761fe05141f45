"""An expression that is to be edited, with what the operators need to know of its place."""

import ast
import functools
from collections.abc import Callable

from . import kinds as k
from .scope import Region, Term
from .source import ATOM, Edit, Source
from .terms import Terms


class Site:
    def __init__(
        self, region: Region, node: ast.expr, terms: Callable[[], Terms], budget: float
    ) -> None:
        self.region, self.node, self.budget, self._terms = region, node, budget, terms
        self.source: Source = region.source
        self.parent = self.source.parents[node]
        self.start, self.end = self.source.span(node)
        self.text = self.source.code[self.start : self.end]
        self.kinds = region.kinds(node)
        self.term = Term(0, self.text, self.kinds, self.source.strength(node))
        self._needed = self.source.needed(node)

    @property
    def terms(self) -> Terms:
        return self._terms()

    @functools.cached_property
    def is_condition(self) -> bool:
        """Whether only its truth matters."""
        parent = self.parent
        if isinstance(parent, ast.comprehension):
            return self.node in parent.ifs
        if isinstance(parent, ast.UnaryOp):
            return isinstance(parent.op, ast.Not)
        return isinstance(parent, ast.BoolOp) or getattr(parent, "test", None) is self.node

    @property
    def is_whole(self) -> bool:
        """Whether it is all that is returned, assigned or looped over."""
        return isinstance(self.parent, ast.stmt | ast.Yield | ast.comprehension)

    @functools.cached_property
    def wanted(self) -> k.Kinds:
        """What belongs here. If the expression is wrong, so may its own kind be."""
        parent, peers = self.parent, []
        if isinstance(parent, ast.Return):
            owner = self.region.owner(parent)
            returns = (s for s in self.region.statements if isinstance(s, ast.Return))
            peers = [s.value for s in returns if s.value and self.region.owner(s) is owner]
        elif isinstance(parent, ast.Assign):
            peers = parent.targets
        elif isinstance(parent, ast.Compare) and not isinstance(parent.ops[0], ast.In | ast.NotIn):
            peers = [parent.left, *parent.comparators]
        elif isinstance(parent, ast.Subscript) and self.node is parent.slice:
            return self.kinds | k.keys(self.region.kinds(parent.value))
        return self.kinds.union(*map(self.region.kinds, peers))

    def put(self, text: str, cost: float, why: str, strength: int = ATOM) -> Edit:
        """The edit that puts this expression in its place."""
        if strength < self._needed:
            text = f"({text})"
        code = self.source.code
        if code[self.start - 1 : self.start].isalnum():  # as in `return[]`
            text = f" {text}"
        if code[self.end : self.end + 1].isalnum():
            text = f"{text} "
        return Edit(self.start, self.end, text, cost, why)

    def exchange(self, first: ast.expr, second: ast.expr, cost: float, why: str) -> Edit:
        """`first` comes before `second`."""
        source = self.source
        (start, gap), (after, end) = source.span(first), source.span(second)
        early = source.operand(second, source.needed(first))
        late = source.operand(first, source.needed(second))
        return Edit(start, end, early + source.code[gap:after] + late, cost, why)
