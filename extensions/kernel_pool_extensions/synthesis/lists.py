"""The grammar over lists: picking, reordering, filtering, aggregating and joining."""

import math
import statistics
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from .problem import Problem
from .terms import AT, ITEM, LENGTH, SLICE, Operator, Term, combine, has_type
from .text import FIND_ALL, SPLIT, Terms


def _mean(items: list[float]) -> float:
    return sum(items) / len(items)  # kpool: ignore[division-by-length]


_JOIN = Operator("{1}.join({0})", lambda items, separator: separator.join(items), "joined")
_END = Operator('{0}[{1}] if {0} else ""', lambda items, i: items[i] if items else "", ITEM)
_INNER = Operator(
    '{0}[{1}] if len({0}) > {2} else ""',
    lambda items, i, n: items[i] if len(items) > n else "",
    ITEM,
)


_MIDDLE = Operator(
    '{0}[1] if len({0}) > 2 else ""', lambda items: items[1] if len(items) > 2 else "", "middle"
)


def _each(source: str, run: Callable[[Any], Any], name: str = "") -> Operator:
    return Operator(f"[{source} for item in {{0}}]", lambda items: list(map(run, items)), name)


def _where(source: str, test: Callable[[Any], Any]) -> Operator:
    kept = f"[item for item in {{0}} if {source}]"
    return Operator(kept, lambda items: list(filter(test, items)), "kept")


_ANY = (
    (Operator("sorted({0})", sorted), 0.8),
    (Operator("sorted({0}, reverse=True)", lambda items: sorted(items, reverse=True)), 1.0),
    (Operator("list(dict.fromkeys({0}))", lambda items: list(dict.fromkeys(items)), "unique"), 0.9),
    (Operator("max({0}, key={0}.count)", lambda xs: max(xs, key=xs.count), "commonest"), 1.7),
    (_where("item", bool), 0.9),
    (_where("item is not None", lambda item: item is not None), 0.85),
)
_TEXTS = (
    (_each("item[:1]", lambda item: item[:1], "initials"), 0.7),
    (_each("item.strip()", str.strip), 0.5),
    (_each("item.capitalize()", str.capitalize), 0.9),
    (_each("item.lower()", str.lower), 1.0),
    (_each("int(item)", int, "numbers"), 0.6),
    (_each("float(item)", float, "numbers"), 0.8),
    (_each("len(item)", len, "lengths"), 1.1),
    (_where("item[:1].isupper()", lambda item: item[:1].isupper()), 1.3),
    (Operator("max({0}, key=len)", lambda items: max(items, key=len), "longest"), 1.5),
    (Operator("min({0}, key=len)", lambda items: min(items, key=len), "shortest"), 1.7),
    (Operator("sorted({0}, key=len)", lambda items: sorted(items, key=len)), 1.3),
    (Operator("sorted({0}, key=str.lower)", lambda items: sorted(items, key=str.lower)), 1.1),
)
_NUMBERS = (
    (Operator("sum({0})", sum, "total"), 0.5),
    (Operator("max({0})", max, "largest"), 0.7),
    (Operator("min({0})", min, "smallest"), 0.7),
    (Operator("sum({0}) / len({0})", _mean, "mean"), 0.8),
    (Operator("max({0}) - min({0})", lambda items: max(items) - min(items), "spread"), 1.2),
    (Operator("statistics.median({0})", statistics.median, "median"), 1.1),
    (Operator("math.prod({0})", math.prod, "product"), 1.1),
    (Operator("list(accumulate({0}))", lambda items: list(accumulate(items)), "totals"), 1.2),
    (
        Operator(
            "[after - before for before, after in zip({0}, {0}[1:])]",
            lambda items: [items[i + 1] - items[i] for i in range(len(items) - 1)],
            "steps",
        ),
        1.3,
    ),
    (_each("str(item)", str, "texts"), 0.4),
    (_each("abs(item)", abs), 1.1),
    (_each("item * item", lambda item: item * item, "squares"), 1.2),
    (_where("item > 0", lambda item: item > 0), 0.9),
    (_where("item >= 0", lambda item: item >= 0), 1.0),
    (_where("item < 0", lambda item: item < 0), 1.0),
    (_where("item % 2 == 0", lambda item: item % 2 == 0), 1.0),
    (_where("item % 2 == 1", lambda item: item % 2 == 1), 1.0),
)
_NESTED = (
    (
        Operator(
            "[item for inner in {0} for item in inner]",
            lambda lists: [item for inner in lists for item in inner],
            "flat",
        ),
        0.8,
    ),
)
_SPANS = (
    (slice(1, None), 0.7),
    (slice(None, -1), 0.7),
    (slice(None, None, -1), 0.8),
    (slice(1, -1), 0.9),
    (slice(None, 2), 0.9),
    (slice(-2, None), 0.95),
    (slice(2, None), 1.0),
    (slice(None, 3), 1.05),
    (slice(None, -2), 1.1),
    (slice(-3, None), 1.2),
    (slice(3, None), 1.25),
    (slice(None, 4), 1.3),
    (slice(None, None, 2), 1.5),
)
_PAIRS = (
    Operator("{0} + {1}", lambda a, b: a + b, "items"),
    Operator("[item for item in {0} if item in {1}]", lambda a, b: [x for x in a if x in b]),
    Operator(
        "[item for item in {0} if item not in {1}]", lambda a, b: [x for x in a if x not in b]
    ),
    Operator(
        "[left + right for left, right in zip({0}, {1})]",
        lambda a, b: [x + y for x, y in zip(a, b, strict=False)],
        "sums",
    ),
)


def grow(term: Term, problem: Problem) -> Terms:
    """Yield every term that applies one more operator to this list."""
    kinds = {type(item) for items in term.values for item in items}
    yield from _items(term, kinds == {str})
    operators = list(_ANY)
    if kinds == {str}:
        operators += _TEXTS
        for separator in dict.fromkeys(["", " ", *problem.separators]):
            # Splitting only to join again is a replacement, and reads better as one.
            yield term.then(_JOIN, 0.8 if term.operator is SPLIT else 0.5, separator)
        yield term.then(_MIDDLE, 0.6) if min(map(len, term.values)) == 2 else None
    elif kinds <= {int, float}:
        operators += _NUMBERS
    elif kinds <= {list, tuple}:
        operators += _NESTED
    yield term.then(LENGTH, 0.5)
    longest = max(map(len, term.values))
    if longest > 1:
        # A very short list often looks sorted by luck.
        few = longest == 2 or min(map(len, term.values)) == 1
        luck = 0.0 if not term.parts else 1.6 if few else 0.5 if kinds == {str} else 0.0
        yield from (term.then(op, cost + luck * _reorders(op)) for op, cost in operators)
        yield from (term.then(SLICE, cost + luck * bool(at.step), at) for at, cost in _SPANS)


def _reorders(operator: Operator) -> bool:
    return operator.source.startswith(("sorted(", "max(", "min("))


def pair(term: Term, other: Term) -> Terms:
    if has_type(other, list):
        yield from (combine(operator, 1.0, (term, other)) for operator in _PAIRS)


def _items(term: Term, texts: bool) -> Terms:
    extra = 1.2 if texts and _reorders(term.operator) else 0.0
    # A token's index shifts if a field holds two tokens. An index among delimiters does not.
    inner = (
        0.3 if term.operator.run is FIND_ALL.run and len(set(map(len, term.values))) > 1 else 0.0
    )
    for index in range(min(max(map(len, term.values)), 24)):
        forward = 0.4 if index == 0 else 0.65 + 0.25 * math.log2(index)
        backward = 0.45 if index == 0 else 0.85 + 0.35 * math.log2(index)
        for at, cost in ((index, forward + extra), (-1 - index, backward + extra)):
            if not texts or (index == 0 and term.operator is SPLIT):
                yield term.then(AT, cost, at)
            elif index == 0:
                yield term.then(_END, cost, at)
            else:
                yield term.then(_INNER, cost + inner, at, index)
