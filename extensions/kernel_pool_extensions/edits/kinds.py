"""The types of values, as far as they were observed or can be told from the text.

A kind is a path from a container to what it holds, as in `list/list/int`. A dict names its keys, as
in `dict=str/int`, an object its class, as in `@Node`, and a method its arguments, as in `method/1`.
"""

import ast
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

Kinds = frozenset[str]
"""The types that a value may have. An empty set means that they are unknown."""

UNKNOWN: Kinds = frozenset()
INT, BOOL, TEXT = frozenset({"int"}), frozenset({"bool"}), frozenset({"str"})
NUMBERS = frozenset({"int", "float"})
SEQUENCES = frozenset({"list", "tuple", "str", "deque"})
CONTAINERS = SEQUENCES | {"set", "dict"}
ITERABLES = CONTAINERS | {"iter"}

_DISPLAYS = {
    **dict.fromkeys((ast.List, ast.ListComp), "list"),
    **dict.fromkeys((ast.Set, ast.SetComp), "set"),
    **dict.fromkeys((ast.Dict, ast.DictComp), "dict"),
    ast.Tuple: "tuple",
    ast.Compare: "bool",
    ast.GeneratorExp: "iter",
    ast.JoinedStr: "str",
}
_RESULTS = {
    **{name: name for name in "int float str list set dict tuple bool deque".split()},
    "len": "int",
    "ord": "int",
    "sorted": "list",
    "range": "iter/int",
    "chr": "str",
}


@dataclass(frozen=True)
class Types:
    """The types that were observed in a run of the program."""

    spans: Mapping[tuple[int, int, int, int], Kinds] = field(default_factory=dict)
    """The kinds of each expression, by its first line and column and its last."""
    names: Mapping[tuple[int, str], Kinds] = field(default_factory=dict)
    """The kinds of each variable, by its function's line and its name."""
    members: Mapping[str, Mapping[str, Kinds]] = field(default_factory=dict)
    """The kinds of each attribute, by class."""

    def at(self, node: ast.expr) -> Kinds:
        place = node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0
        return self.spans.get(place, UNKNOWN)

    def members_of(self, kinds: Kinds) -> dict[str, Kinds]:
        classes = (self.members.get(head, {}) for head in sorted(outer_kinds(kinds)))
        return {name: found for each in classes for name, found in each.items()}


@functools.lru_cache(4096)
def outer_kinds(kinds: Kinds) -> Kinds:
    return frozenset(kind.partition("/")[0].partition("=")[0] for kind in kinds)


@functools.lru_cache(4096)
def items(kinds: Kinds) -> Kinds:
    """The kinds of `value[key]`."""
    return frozenset(kind.partition("/")[2] for kind in kinds if "/" in kind) | (kinds & TEXT)


@functools.lru_cache(4096)
def keys(kinds: Kinds) -> Kinds:
    """The kinds of the key in `value[key]`."""
    named = frozenset(kind.partition("/")[0].partition("=")[2] for kind in kinds) - {""}
    return named | (INT if outer_kinds(kinds) & SEQUENCES else UNKNOWN)


def elements(kinds: Kinds) -> Kinds:
    """The kinds of the item in `for item in value`."""
    return keys(kinds) if "dict" in outer_kinds(kinds) else items(kinds)


def container_of(container: str, kinds: Kinds) -> Kinds:
    return frozenset(f"{container}/{kind}" for kind in kinds) or frozenset({container})


def seen_as(kinds: Kinds, among: Kinds) -> bool:
    return bool(outer_kinds(kinds) & among)


def may_be(kinds: Kinds, among: Kinds) -> bool:
    return not kinds or seen_as(kinds, among)


@functools.lru_cache(1 << 14)
def mismatch_cost(wanted: Kinds, given: Kinds) -> float:
    """The extra cost of an edit that uses a `given` value where a `wanted` one belongs."""
    if not (wanted - {"None"}) or not given:
        return 0.5
    if given == {"None"}:
        return 0 if "None" in wanted else 1.5
    if (outer_kinds(wanted) & outer_kinds(given)) - {"None"}:
        return 0 if mismatch_cost(items(wanted - TEXT), items(given - TEXT)) <= 0.5 else 1.5
    if seen_as(wanted, NUMBERS) and seen_as(given, NUMBERS):
        return 0.3
    return 2 if seen_as(wanted, ITERABLES - TEXT) and seen_as(given, ITERABLES) else 3.5


def from_syntax(node: ast.expr) -> Kinds:
    """The kinds that an expression's syntax shows, such as `list` for `[1, 2]`."""
    if isinstance(node, ast.Constant):
        return frozenset({"None" if node.value is None else type(node.value).__name__})
    if isinstance(node, ast.UnaryOp):
        return BOOL if isinstance(node.op, ast.Not) else from_syntax(node.operand)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return frozenset(filter(None, [_RESULTS.get(node.func.id)]))
    return frozenset(filter(None, [_DISPLAYS.get(type(node))]))
