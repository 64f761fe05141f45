"""Rewrites a module's conditions to report how near each came to going the other way.

A site is the number of a condition, and an aim is one outcome at a site. Lines keep their numbers,
so the arcs are those of the real module.
"""

from __future__ import annotations

import ast
import copy
import functools
import operator
from typing import Any

NAME = "__kpool_probe__"
EQUAL = 2
"""The outcome in which both sides are equal. An aim is `3 * site` plus False, True or EQUAL."""

_FAR = 1e300
_OPERATORS = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "In": lambda a, b: a in b,
    "NotIn": lambda a, b: a not in b,
}
_ORDERINGS = ("Lt", "LtE", "Gt", "GtE")
_NUMBERS, _TEXTS = (int, float), (str, bytes)
_HOLDERS = (list, tuple, set, frozenset, dict, range, str, bytes, type({}.keys()))
_METHODS = (
    "startswith endswith isdigit isdecimal isnumeric isalpha isalnum isupper islower isspace"
).split()
_PURE = ("len", "int", "float", "ord", "abs")


class Probe:
    """Notes how near each condition came to going the other way, during one call."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self.near: dict[int, float] = {}
        """The least distance from each aim, which is 0 if it was met."""
        self.hits: dict[int, int] = {}
        self.seen: dict[int, tuple[str, Any, Any]] = {}
        """A site's operands when it came nearest, or the last time if it went both ways."""
        self.last: tuple[str, Any, Any] | None = None

    def compare(self, site: int, how: str, a: Any, b: Any) -> Any:
        result = _OPERATORS[how](a, b)
        if result is not True and result is not False:
            if type(result).__name__ not in ("bool", "bool_"):  # NumPy's
                return result
            self.truth(site, result)
            return result
        near, hits, aim = self.near, self.hits, 3 * site + result
        near[aim], hits[aim] = 0, hits.get(aim, 0) + 1
        self.last = how, a, b
        other = 3 * site + (not result)
        if type(a) in _NUMBERS and type(b) in _NUMBERS and a == b and how in _ORDERINGS:
            near[3 * site + EQUAL] = 0
        if not (least := near.get(other, _FAR)):
            self.seen[site] = self.last
        elif (gap := 1 + _gap(how, a, b)) < least:
            near[other], self.seen[site] = gap, self.last
        return result

    def truth(self, site: int, value: Any) -> bool:
        result = bool(value)
        aim = 3 * site + result
        self.near[aim], self.hits[aim] = 0, self.hits.get(aim, 0) + 1
        other, kind = 3 * site + (not result), type(value)
        size = len(value) if kind in (str, list) else _gap("Eq", value, 0)
        if 1 + size < self.near.get(other, _FAR):
            self.near[other] = 1 + size
            if kind in _NUMBERS:
                self.seen[site] = self.last = "Eq", value, 0
        return result

    def method(self, site: int, owner: Any, name: str, *arguments: Any) -> Any:
        result = getattr(owner, name)(*arguments)
        if type(owner) in _TEXTS and not result:
            self.seen[site] = self.last = name, owner, arguments[0] if arguments else None
        return result

    def match(self, site: int, subject: Any, matching: str) -> Any:
        self.seen[site] = self.last = "In", subject, _literal(matching)
        return subject


_literal = functools.cache(ast.literal_eval)


def _gap(how: str, a: Any, b: Any) -> float:
    kind = type(a)
    if how[-2:] == "In":
        return 0
    if kind in _NUMBERS and type(b) in _NUMBERS:
        try:
            gap = float(abs(a - b))
        except OverflowError:
            return 1e200
        return gap if gap < 1e200 else 1e200
    if kind is type(b) and kind in (str, bytes, list, tuple):
        plain = (*_NUMBERS, str)
        same = sum([type(x) is type(y) in plain and x == y for x, y in zip(a[:30], b[:30])])
        return max(len(a), len(b)) - same
    return 0


def members(holder: Any) -> list[Any]:
    """Some members of the container that an `in` looked through."""
    if type(holder) not in _HOLDERS:
        return []
    if type(holder) is range:
        return [*holder[:2], *holder[-2:]]
    return [each for _, each in zip(range(100), holder)]


class Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.lines: list[int] = []
        """Where each site's statement begins."""
        self._line = self._depth = 0

    def visit(self, node: Any) -> Any:
        if issubclass(type(node), ast.stmt):
            self._line = node.lineno
        is_function = type(node) in (ast.FunctionDef, ast.AsyncFunctionDef)
        self._depth += is_function
        if self._depth and hasattr(node, "test"):
            node.test = self._condition(node.test)
        elif self._depth and hasattr(node, "ifs"):
            node.ifs = [self._condition(each) for each in node.ifs]
        elif self._depth and type(node).__name__ == "Match":
            matching = [each for case in node.cases for each in _matching(case.pattern)]
            node.subject = self._probe(
                node.subject, "match", node.subject, ast.Constant(repr(matching))
            )
        self.generic_visit(node)
        self._depth -= is_function
        if self._depth and isinstance(node, ast.Compare):
            return self._comparison(node)
        if self._depth and _is_text_test(node):
            name = ast.Constant(node.func.attr)
            return self._probe(node, "method", node.func.value, name, *node.args)
        return node

    def _condition(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            node.values = [self._condition(each) for each in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._condition(node.operand)
        elif not isinstance(node, (ast.Compare, ast.Constant)):
            return self._probe(node, "truth", node)
        return node

    def _comparison(self, node: ast.Compare) -> ast.expr:
        """Rewrite a comparison. A chain is split only if its middle can be worked out twice."""
        if not all(_is_pure(each) for each in node.comparators[:-1]):
            return node
        lefts = [node.left, *copy.deepcopy(node.comparators[:-1])]
        links = [
            self._probe(node, "compare", ast.Constant(type(how).__name__), left, right)
            for how, left, right in zip(node.ops, lefts, node.comparators)
        ]
        return ast.copy_location(ast.BoolOp(ast.And(), links), node) if links[1:] else links[0]

    def _probe(self, place: ast.expr, method: str, *arguments: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(NAME, ast.Load()), method, ast.Load())
        made = ast.Call(function, [ast.Constant(len(self.lines)), *arguments], [])
        self.lines.append(self._line)
        return ast.fix_missing_locations(ast.copy_location(made, place))


def _matching(pattern: Any) -> list[Any]:
    """Values that a `case` pattern might match. Classes go by name, as Python 3.9 lacks them."""
    if hasattr(pattern, "keys"):
        keys = [getattr(key, "value", None) for key in pattern.keys]
        pairs = zip(keys, pattern.patterns)
        return [{key: _matching(each)[0] for key, each in pairs if type(key) in (str, int)}]
    kind = type(pattern).__name__
    if kind == "MatchOr":
        return [each for part in pattern.patterns for each in _matching(part)]
    if kind == "MatchSequence":
        return [[_matching(part)[end] for part in pattern.patterns] for end in (0, -1)]
    if getattr(pattern, "pattern", None):
        return _matching(pattern.pattern)
    value = getattr(getattr(pattern, "value", None), "value", None)
    return [value if type(value) in (int, str, bytes) else "1"]


def _is_text_test(node: ast.AST) -> bool:
    is_call = isinstance(node, ast.Call) and not node.keywords
    return is_call and getattr(getattr(node, "func", None), "attr", "") in _METHODS


def _is_pure(node: ast.expr) -> bool:
    return not any(
        isinstance(each, (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom))
        or (isinstance(each, ast.Call) and getattr(each.func, "id", "") not in _PURE)
        for each in ast.walk(node)
    )
