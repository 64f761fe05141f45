"""Gathers, from every part of the grammar, the terms that could be a result or a piece of one."""

import re
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal

from ..verifier import same
from . import arithmetic, date_reading, dates, spans
from .bank import Bank
from .number_formats import Style
from .problem import Problem
from .terms import Operator, Term, cost_of, holds
from .text import CAPITALIZE, LOWER, MASK, TITLE, UPPER, Terms

_CASES = ((UPPER, 0.4), (LOWER, 0.4), (TITLE, 0.45), (CAPITALIZE, 0.5))
_ZERO_FILL = Operator("{0}.zfill({1})", str.zfill, "padded")
_PAD_LEFT = Operator("{0}.rjust({1}, {2})", str.rjust, "padded")
_PAD_RIGHT = Operator("{0}.ljust({1}, {2})", str.ljust, "padded")
_CENTRE = Operator("{0}.center({1}, {2})", str.center, "padded")
_INT = Operator("int({0})", int, "number")
_FLOAT = Operator("float({0})", float, "number")


class Pieces:
    """One sweep over a bank. A greater `depth` looks at more of it."""

    def __init__(self, bank: Bank, depth: int) -> None:
        self.problem, self.depth = bank.problem, depth
        self.columns, self.terms = bank.columns, bank.terms()
        self.moments = date_reading.read(self.columns, self.terms, self.problem, 5 + 3 * depth)
        derived = sorted([*self.terms, *filter(None, dates.numbers(self.moments))], key=cost_of)
        self.numbers = arithmetic.read(derived, self.problem, 16 + 24 * depth)
        self.style, self.targets = Style(self.problem), arithmetic.Targets(self.problem)

    def texts(self) -> Iterator[Term]:
        """Terms whose value on each example is a part of its result."""
        problem = self.problem
        for term in self._cuts():
            if term and all(map(str.__contains__, problem.folded, map(str.lower, term.values))):
                problem.deadline.check()
                yield from _dressed(term, problem)
        for number in self._arithmetic():
            problem.deadline.check()
            yield from self.style.written(number, self.targets)
        bare = dates.cost_of_bare(problem)
        for moment in self._moved():
            problem.deadline.check()
            yield from dates.written(moment, problem, bare)

    def wholes(self) -> Iterator[Term]:
        """Terms that give every result, where those are not all text."""
        results = self.problem.results
        found: list[Term | None] = [*self.terms]
        if isinstance(results[0], date | time):
            found += [term for moment in self._moved() for term in dates.objects(moment)]
        elif all(type(result) in (int, float, Decimal) for result in results):
            found += [term for n in self._arithmetic() for term, _ in self.style.rounded(n)]
        kinds = set(map(type, results))
        for term in filter(None, found):
            if same(results[0], term.values[0]) and all(map(same, results, term.values)):
                if kinds == {int} and not holds(term, int):
                    term = term.then(_INT, 0.5)
                elif kinds == {float} and holds(term, int, Decimal):
                    term = term.then(_FLOAT, 0.05)
                yield from filter(None, [term])

    def _cuts(self) -> Terms:
        texts = [term for term in self.terms if holds(term, str)]
        yield from texts
        texts = [term for term in texts[:200] if term.operator is not MASK]
        for term in texts[: len(self.columns) + 1 + 12 * self.depth]:
            yield from spans.offsets(term, self.problem)
        for term in texts[: len(self.columns) * self.depth]:
            yield from spans.between(term, self.problem)

    def _arithmetic(self) -> list[Term]:
        if not all(self.targets.rows):
            return []
        return arithmetic.candidates(self.numbers, self.targets, self.problem, self.depth)

    def _moved(self) -> Iterator[date_reading.Moment]:
        whole = [column for column in self.columns if holds(column, int)]
        whole += filter(None, (each.then(_INT, 0.2) for each in self.columns if holds(each, str)))
        return dates.moved(self.moments, whole, self.problem)


def _dressed(term: Term, problem: Problem) -> Iterator[Term]:
    """The text in each case that the results show, and padded as they are."""
    cased = (term.then(case, cost) for case, cost in _CASES)
    for each in (term, *(new for new in cased if new and new.values != term.values)):
        if any(each.values) and problem.shows(each.values):
            yield each
            if each.cost < 3.2 and all(each.values):
                yield from (
                    new for new in _padded(each, problem) if new and problem.shows(new.values)
                )


def _padded(term: Term, problem: Problem) -> Terms:
    found: dict[tuple[Operator, int, str], None] = {}
    for value, output in zip(term.values, problem.outputs, strict=True):
        for start in {output.find(value), output.rfind(value)}:
            left, right = _run(output[:start][::-1]), _run(output[start + len(value) :])
            for operator, run in ((_PAD_LEFT, left), (_PAD_RIGHT, right)):
                if run:
                    found[operator, len(value) + len(run), run[0]] = None
            if left and left[0] == right[:1]:
                found[_CENTRE, len(value) + len(left) + len(right), left[0]] = None
    even = len(set(map(len, term.values))) == 1
    for operator, width, filler in found:
        if operator is _PAD_LEFT and filler == "0":
            yield term.then(_ZERO_FILL, 0.55, width)
        elif not even:
            yield term.then(operator, 1.3 if filler != "0" else 1.0, width, filler)


def _run(text: str) -> str:
    match = re.match(r"([\W_0xX])\1*", text)
    return match[0] if match else ""
