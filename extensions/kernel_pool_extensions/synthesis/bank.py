"""Enumerates terms from the cheapest up, and picks those that could be a part of the results.

Of the terms that give the same values on every example, only the cheapest is kept.
"""

import heapq
import re
from collections.abc import Hashable, Iterator
from datetime import date, datetime, time
from decimal import Decimal

from ..verifier import same
from . import arithmetic, date_reading, dates, lists, text
from .arithmetic import Style
from .problem import Problem
from .terms import AT, LIST, STR, Operator, Term, arguments, combine, cost_of, has_type
from .text import CAPITALIZE, LOWER, MASK, TITLE, UPPER, Terms

_MAX_TERMS = 80_000
_MAX_CHARACTERS = 20_000_000
_LONGEST = 20_000
_AS_LIST = Operator("list({0})", list)
_OR_EMPTY = Operator(
    '"" if {0} is None else str({0})', lambda v: "" if v is None else str(v), "text"
)
_VIEWS = (
    Operator("list({0})", list, "keys"),
    Operator("list({0}.values())", lambda record: list(record.values()), "values"),
)


class Bank:
    """All the terms that have been enumerated, one for each distinct row of values."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.columns = [field for term in arguments(problem.rows) for field in _fields(term)][:16]
        """The arguments, and the fields of those that are records."""
        self._terms: dict[Hashable, Term] = {}
        self._queue: list[tuple[float, int, Hashable, Term]] = []
        self._grown = self._added = self._characters = 0
        self._pairs = [{s[i : i + 2] for i in range(len(s) - 1)} for s in problem.folded]
        for column in self.columns:
            self._add(column)
            if has_type(column, int, float, Decimal, date, datetime, time):
                self._add(column.then(STR, 0.4))
            elif has_type(column, str, int, float, type(None)):
                self._add(column.then(_OR_EMPTY, 0.5))
        if len(self.columns) > 1:
            self._add(combine(LIST, 0.7, self.columns))

    def terms(self) -> list[Term]:
        """All the terms so far, the cheapest first."""
        return sorted(self._terms.values(), key=cost_of)

    def grow(self, steps: int) -> None:
        """Build on the cheapest terms, until `steps` terms in all are done or the bank is full."""
        while self._queue and self._grown < steps:
            if len(self._terms) > _MAX_TERMS or self._characters > _MAX_CHARACTERS:
                return
            self.problem.deadline.check()
            *_, key, term = heapq.heappop(self._queue)
            if self._terms[key] is term:
                self._grown += 1
                for new in self._steps(term):
                    self._add(new)

    def _steps(self, term: Term) -> text.Terms:
        grammar = text if isinstance(term.values[0], str) else lists
        yield from grammar.grow(term, self.problem)
        if term.cost < 0.7:
            for other in self.columns:
                if other not in term.nodes:
                    yield from text.pair(term, other, self.columns)
                    yield from lists.pair(term, other) if grammar is lists else ()

    def _add(self, term: Term | None) -> None:
        if term is None:
            return
        values = term.values
        textual = has_type(term, str)
        try:
            key = values if textual else repr(values)
        except ValueError:  # A product too long to print.
            return
        size = sum(map(len, values)) if textual else len(key)
        if not size or size > _LONGEST * len(values):
            return
        if textual and term.parts and "" in values:
            self._charge_for_blanks(term)
        if known := self._terms.get(key):
            if known.cost <= term.cost:
                if known not in term.parts:
                    known.add_rival(term)
                return
            for rival in (known, *known.rivals):
                term.add_rival(rival)
        self._terms[key] = term
        self._added += 1
        self._characters += size
        if (textual and size > len(values) and term.operator is not text.MASK) or has_type(
            term, list
        ):
            rank = term.cost + (self._irrelevance(term) if textual else 0.0)
            heapq.heappush(self._queue, (rank, self._added, key, term))

    def _charge_for_blanks(self, term: Term) -> None:
        """Raise the cost of a piece that is sometimes empty, as that often fits by luck."""
        if "" not in term.parts[0].values and any(
            output and not value
            for value, output in zip(term.values, self.problem.outputs, strict=True)
        ):
            term.charge(0.7)

    def _irrelevance(self, term: Term) -> float:
        """A penalty for a text that shares no pair of adjacent characters with some result."""
        for value, pairs in zip(term.values, self._pairs, strict=True):
            folded = value.lower()
            if term.parts and pairs and not any(pair in folded for pair in pairs):
                return 0.8
        return 0.0


def _fields(term: Term, depth: int = 0) -> list[Term]:
    found: list[Term | None] = []
    if has_type(term, dict) and depth < 3:
        found = [term.then(AT, 0.1, key) for key in term.values[0] if isinstance(key, str | int)]
        found += [term.then(view, 0.6) for view in _VIEWS]
    elif has_type(term, tuple) and depth < 3:
        if len(sizes := set(map(len, term.values))) == 1:
            found = [term.then(AT, 0.1, index) for index in range(min(*sizes, 8))]
        found.append(term.then(_AS_LIST, 0.1))
    return [field for inner in found if inner for field in _fields(inner, depth + 1)] or [term]


_CASES = ((UPPER, 0.4), (LOWER, 0.4), (TITLE, 0.45), (CAPITALIZE, 0.5))
_ZERO_FILL = Operator("{0}.zfill({1})", str.zfill, "padded")
_PAD_LEFT = Operator("{0}.rjust({1}, {2})", str.rjust, "padded")
_PAD_RIGHT = Operator("{0}.ljust({1}, {2})", str.ljust, "padded")
_CENTRE = Operator("{0}.center({1}, {2})", str.center, "padded")
_INT = Operator("int({0})", int, "number")
_FLOAT = Operator("float({0})", float, "number")


class Pieces:
    """Picks the terms of a bank that appear in the results. A greater `depth` tries more."""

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
                yield from _cased_and_padded(term, problem)
        for number in self._arithmetic():
            problem.deadline.check()
            yield from self.style.written(number, self.targets)
        no_zero_cost = dates.cost_of_no_zero(problem)
        for moment in self._moved():
            problem.deadline.check()
            yield from dates.written(moment, problem, no_zero_cost)

    def whole_results(self) -> Iterator[Term]:
        """Yield the terms that equal every result, for results that are not all text."""
        results = self.problem.results
        found: list[Term | None] = [*self.terms]
        if isinstance(results[0], date | time):
            found += [term for moment in self._moved() for term in dates.objects(moment)]
        elif all(type(result) in (int, float, Decimal) for result in results):
            found += [term for n in self._arithmetic() for term, _ in self.style.rounded(n)]
        kinds = set(map(type, results))
        for term in filter(None, found):
            if same(results[0], term.values[0]) and all(map(same, results, term.values)):
                if kinds == {int} and not has_type(term, int):
                    term = term.then(_INT, 0.5)
                elif kinds == {float} and has_type(term, int, Decimal):
                    term = term.then(_FLOAT, 0.05)
                yield from filter(None, [term])

    def _cuts(self) -> Terms:
        texts = [term for term in self.terms if has_type(term, str)]
        yield from texts
        texts = [term for term in texts[:200] if term.operator is not MASK]
        for term in texts[: len(self.columns) + 1 + 12 * self.depth]:
            yield from text.offsets(term, self.problem)
        for term in texts[: len(self.columns) * self.depth]:
            yield from text.between(term, self.problem)

    def _arithmetic(self) -> list[Term]:
        if not all(self.targets.rows):
            return []
        return arithmetic.candidates(self.numbers, self.targets, self.problem, self.depth)

    def _moved(self) -> Iterator[date_reading.Moment]:
        whole = [column for column in self.columns if has_type(column, int)]
        whole += filter(
            None, (each.then(_INT, 0.2) for each in self.columns if has_type(each, str))
        )
        return dates.moved(self.moments, whole, self.problem)


def _cased_and_padded(term: Term, problem: Problem) -> Iterator[Term]:
    """Yield the text in each letter case and with each padding that the results show."""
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
