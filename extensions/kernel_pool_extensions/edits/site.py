"""An expression that is to be edited, and what is known about its place in the program."""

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
        self.term = Term(0, self.text, self.kinds, self.source.precedence(node))
        self._required = self.source.required_precedence(node)

    @property
    def terms(self) -> Terms:
        return self._terms()

    @functools.cached_property
    def is_condition(self) -> bool:
        """Whether the expression is only tested for truth."""
        parent = self.parent
        if isinstance(parent, ast.comprehension):
            return self.node in parent.ifs
        if isinstance(parent, ast.UnaryOp):
            return isinstance(parent.op, ast.Not)
        return isinstance(parent, ast.BoolOp) or getattr(parent, "test", None) is self.node

    @property
    def is_whole(self) -> bool:
        """Whether the expression is the whole value that is returned, assigned or looped over."""
        return isinstance(self.parent, ast.stmt | ast.Yield | ast.comprehension)

    @functools.cached_property
    def wanted(self) -> k.Kinds:
        """The types that fit here: the expression's own, and those of related expressions."""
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

    def put(self, text: str, cost: float, why: str, precedence: int = ATOM) -> Edit:
        """Make the edit that replaces the expression with `text`, in brackets if need be."""
        if precedence < self._required:
            text = f"({text})"
        code = self.source.code
        if code[self.start - 1 : self.start].isalnum():  # as in `return[]`
            text = f" {text}"
        if code[self.end : self.end + 1].isalnum():
            text = f"{text} "
        return Edit(self.start, self.end, text, cost, why)

    def exchange(self, first: ast.expr, second: ast.expr, cost: float, why: str) -> Edit:
        """Make the edit that swaps two expressions. `first` must come before `second`."""
        source = self.source
        (start, gap), (after, end) = source.span(first), source.span(second)
        early = source.operand(second, source.required_precedence(first))
        late = source.operand(first, source.required_precedence(second))
        return Edit(start, end, early + source.code[gap:after] + late, cost, why)
