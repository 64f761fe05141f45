"""Bottom-up enumeration, the cheapest first, keeping one term for each vector of values."""

import heapq
from collections.abc import Hashable
from datetime import date, datetime, time
from decimal import Decimal

from . import lists, text
from .problem import Problem
from .terms import AT, LIST, STR, Operator, Term, arguments, combine, cost_of, holds

_MOST_TERMS = 80_000
_MOST_CHARACTERS = 20_000_000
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
            if holds(column, int, float, Decimal, date, datetime, time):
                self._add(column.then(STR, 0.4))
            elif holds(column, str, int, float, type(None)):
                self._add(column.then(_OR_EMPTY, 0.5))
        if len(self.columns) > 1:
            self._add(combine(LIST, 0.7, self.columns))

    def terms(self) -> list[Term]:
        """All so far, the cheapest first."""
        return sorted(self._terms.values(), key=cost_of)

    def grow(self, steps: int) -> None:
        """Goes on until `steps` terms in all have been built upon, or the bank is full."""
        while self._queue and self._grown < steps:
            if len(self._terms) > _MOST_TERMS or self._characters > _MOST_CHARACTERS:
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
        textual = holds(term, str)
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
        if (textual and size > len(values) and term.operator is not text.MASK) or holds(term, list):
            rank = term.cost + (self._irrelevance(term) if textual else 0.0)
            heapq.heappush(self._queue, (rank, self._added, key, term))

    def _charge_for_blanks(self, term: Term) -> None:
        """A piece that is sometimes missing fits by luck more often than by design."""
        if "" not in term.parts[0].values and any(
            output and not value
            for value, output in zip(term.values, self.problem.outputs, strict=True)
        ):
            term.charge(0.7)

    def _irrelevance(self, term: Term) -> float:
        """Puts off a text that has no two characters in common with some result."""
        for value, pairs in zip(term.values, self._pairs, strict=True):
            folded = value.lower()
            if term.parts and pairs and not any(pair in folded for pair in pairs):
                return 0.8
        return 0.0


def _fields(term: Term, depth: int = 0) -> list[Term]:
    found: list[Term | None] = []
    if holds(term, dict) and depth < 3:
        found = [term.then(AT, 0.1, key) for key in term.values[0] if isinstance(key, str | int)]
        found += [term.then(view, 0.6) for view in _VIEWS]
    elif holds(term, tuple) and depth < 3:
        if len(sizes := set(map(len, term.values))) == 1:
            found = [term.then(AT, 0.1, index) for index in range(min(*sizes, 8))]
        found.append(term.then(_AS_LIST, 0.1))
    return [field for inner in found if inner for field in _fields(inner, depth + 1)] or [term]
