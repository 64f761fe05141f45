"""The grammar of conditions, for branches, filters and results that are bools."""

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from .bank import Pieces
from .terms import Operator, Term, combine, cost_of, has_type
from .text import LOWER, Terms, delimiters


def _test(source: str, run: Callable[..., Any]) -> Operator:
    return Operator(source, run, "test")


# Operators are told apart by identity, and only the first of these two is among the ABSENCES.
_BLANK = _test("not {0}", operator.not_)
NOT = _test("not {0}", operator.not_)
_SPACE = _test("not {0}.strip()", lambda text: not text.strip())
_NONE = _test("{0} is None", lambda value: value is None)
_HAS = _test("{1} in {0}", operator.contains)
_STARTS = _test("{0}.startswith({1})", str.startswith)
_ENDS = _test("{0}.endswith({1})", str.endswith)
_MORE = _test("{0}.count({1}) > {2}", lambda text, mark, count: text.count(mark) > count)
_SIZED = _test("len({0}) == {1}", lambda text, size: len(text) == size)
_EQUAL = _test("{0} == {1}", operator.eq)
_AT_LEAST = _test("{0} >= {1}", operator.ge)
_OVER = _test("{0} > {1}", operator.gt)
_EVEN = _test("{0} % 2 == 0", lambda number: number % 2 == 0)
_WEEKEND = _test("{0}.weekday() >= 5", lambda when: when.weekday() >= 5)
_KINDS = (
    (_test("{0}.isdigit()", str.isdigit), 0.8),
    (_test("{0}[:1].isdigit()", lambda text: text[:1].isdigit()), 1.0),
    (_test("any(map(str.isdigit, {0}))", lambda text: any(map(str.isdigit, text))), 0.9),
    (_test("{0}.isupper()", str.isupper), 1.0),
    (_test("{0}[:1].isupper()", lambda text: text[:1].isupper()), 1.0),
    (_test("{0}.isalpha()", str.isalpha), 1.2),
    (_test("{0} == {0}[::-1]", lambda text: text == text[::-1]), 1.4),
)
ABSENCES = (_BLANK, _SPACE, _NONE)
"""Tests for a missing value. Such a test may get a branch even if only one example takes it."""


def cheapest_tests(pieces: Pieces) -> list[Term]:
    """Find the cheapest test for each way of splitting the examples in two."""
    best: dict[tuple[bool, ...], Term] = {}
    for test in sorted(filter(None, _tests(pieces)), key=cost_of):
        if len(set(test.values)) == 2:
            known = best.setdefault(test.values, test)
            if known is not test:
                known.add_rival(test)
    return list(best.values())


def _tests(pieces: Pieces) -> Terms:
    for column in pieces.columns:
        yield column.then(_NONE, 0.25)
        if has_type(column, bool):
            yield column
        elif has_type(column, str):
            yield from _of_text(column)
        if not has_type(column, int, float, bool):
            yield column.then(_BLANK, 0.3)
    for one, other in itertools.permutations(pieces.columns, 2):
        yield combine(_EQUAL, 0.6, (one, other))
        yield combine(_HAS, 0.8, (one, other))
    for number in pieces.numbers[:6]:
        yield from _of_number(number)
    for one, other in itertools.permutations(pieces.numbers[:3], 2):
        yield combine(_OVER, 0.7, (one, other))
    for moment in pieces.moments[:1]:
        yield moment.term.then(_WEEKEND, 0.9) if moment.fields.issuperset("ymd") else None
    for first, second in itertools.permutations(pieces.moments[:2], 2):
        yield combine(_OVER, 0.5, (first.term, second.term))


def _of_text(text: Term) -> Terms:
    yield text.then(_SPACE, 0.35)
    yield from (text.then(test, cost) for test, cost in _KINDS)
    for mark, _ in delimiters(text.values):
        yield text.then(_HAS, 0.7 + 0.02 * len(mark), mark)
        yield text.then(_STARTS, 0.71, mark)
        yield text.then(_ENDS, 0.75, mark)
        yield from (text.then(_MORE, 1.0 + 0.05 * count, mark, count) for count in (1, 2, 3))
    sizes = Counter(map(len, text.values))
    yield from (text.then(_SIZED, 1.3, size) for size, count in sizes.items() if count > 1)
    folded = text.then(LOWER, 0.15)
    for term in filter(None, (text, folded)):
        # A word that only one example has would single that example out.
        seen = Counter(
            word for value in term.values for word in sorted(set(re.findall(r"[^\W_]+", value)))
        )
        for word in (word for word, count in seen.most_common(12) if count > 1):
            cost = 1.4 if word.isdigit() else 1.0
            yield term.then(_HAS, cost, word)
            yield term.then(_STARTS, cost + 0.05, word)
            yield term.then(_ENDS, cost + 0.05, word)
    for test, end in ((_STARTS, slice(1)), (_ENDS, slice(-1, None))):
        seen = Counter(value[end] for value in text.values)
        yield from (text.then(test, 1.5, c) for c, count in seen.items() if c and count > 1)


def _of_number(number: Term) -> Terms:
    yield number.then(_EVEN, 1.0) if all(value % 1 == 0 for value in number.values) else None
    yield number.then(_EQUAL, 1.1, 1)
    yield number.then(_EQUAL, 1.0, 0)
    for low, high in itertools.pairwise(sorted(set(number.values))):
        for test, limit in ((_AT_LEAST, _roundest(low, high)), (_OVER, -_roundest(-high, -low))):
            digits = len(Decimal(str(limit)).normalize().as_tuple().digits)
            cost = (0.7 + 0.3 * digits if limit else 0.5) + 0.02 * (test is _OVER)
            yield number.then(test, cost, limit)


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is over `low` and not over `high`."""
    if low < 0 <= high:
        return 0
    for power in range(30, -13, -1):
        for step in (Decimal(10) ** power, Decimal(10) ** power / 2):
            limit = math.floor(Decimal(str(high)) / step) * step
            if limit > low:
                return int(limit) if limit == limit.to_integral_value() else float(limit)
    return high
