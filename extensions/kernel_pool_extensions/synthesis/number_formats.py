"""Rounding a number to a place, and writing it as the results do."""

import math
import re
from collections.abc import Iterator
from decimal import ROUND_DOWN, ROUND_HALF_UP, ROUND_UP, Decimal

from .arithmetic import Targets
from .problem import Problem
from .terms import FORMAT, Operator, Term, holds
from .text import REPLACE, Terms

_ROUND = Operator("round({0}, {1})", round, "rounded")
_QUANTIZE = [
    (
        Operator(
            f"{{0}}.quantize({{1}}, {mode})", lambda x, q, m=mode: x.quantize(q, m), "rounded"
        ),
        c,
    )
    for mode, c in ((ROUND_HALF_UP, 0.3), (ROUND_DOWN, 0.75), (ROUND_UP, 0.8))
]
_WHOLE = (
    (Operator("round({0})", round, "rounded"), 0.45),
    (Operator("int({0})", int, "whole"), 0.6),
    (Operator("math.floor({0})", math.floor, "whole"), 0.7),
    (Operator("math.ceil({0})", math.ceil, "whole"), 0.7),
)
_HALF_UP = Operator("math.floor({0} + 0.5)", lambda x: math.floor(x + 0.5), "rounded")
_CUT = Operator("int({0} * {1}) / {1}", lambda x, scale: int(x * scale) / scale, "cut")
_TRIMMED = Operator("{0}.normalize()", Decimal.normalize)
_AT_LEAST = Operator(
    'f"{{{0}:.{{max({1}, -{0}.as_tuple().exponent)}}f}}"',
    lambda x, places: f"{x:.{max(places, -x.as_tuple().exponent)}f}",
    "formatted",
)
_AFTER_SIGN = Operator(
    'f"{{{0}:0{{{1} + ({0} < 0)}}.{2}f}}"',
    lambda x, width, places: f"{x:0{width + (x < 0)}.{places}f}",
    "formatted",
)
_SWAP_MARKS = Operator(
    '{0}.translate(str.maketrans(",.", ".,"))', lambda s: s.translate(str.maketrans(",.", ".,"))
)
_SUFFIXES = {1: "st", 2: "nd", 3: "rd"}
ORDINAL = Operator(
    "ordinal({0})",
    lambda n: f"{n}{'th' if n % 100 in (11, 12, 13) else _SUFFIXES.get(n % 10, 'th')}",
    "nth",
)


class Style:
    """How the results write their numbers."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        shown = "\n".join(problem.outputs)
        places = {len(digits) for digits in re.findall(r"\d[.,](\d{1,12})(?!\d)", shown)}
        self.places = sorted(places | {0})
        padded = re.findall(r"(?<![\d.,])0\d+(?:\.\d+)?", shown)
        self.widths = sorted({len(number) for number in padded})[:4]
        self.groups = sorted(set(re.findall(r"\d([,.' ])\d{3}(?!\d)", shown)))
        self.signs = ["", "+"] if re.search(r"\+\d", shown) else [""]
        self.commas = bool(re.search(r"\d,\d", shown))
        self.ordinals = bool(re.search(r"\d(st|nd|rd|th)", shown))

    def rounded(self, number: Term) -> Iterator[tuple[Term, int | None]]:
        """The number as it is and rounded, each with the places that it was rounded to."""
        yield number, None
        if holds(number, int):
            return
        found: list[tuple[Term | None, int]] = []
        for places in self.places:
            if holds(number, Decimal):
                unit = Decimal(1).scaleb(-places) if places else 1
                found += [(number.then(op, cost, unit), places) for op, cost in _QUANTIZE]
            elif places:
                found.append((number.then(_ROUND, 0.4, places), places))
                found.append((number.then(_CUT, 1.0, 10**places), places))
        found += [(number.then(operator, cost), 0) for operator, cost in _WHOLE]
        if not holds(number, Decimal):
            found.append((number.then(_HALF_UP, 0.65), 0))
        yield from ((term, places) for term, places in found if term)

    def written(self, number: Term, targets: Targets) -> Iterator[Term]:
        """The ways to write this number that every result has in it."""
        for term, places in self.rounded(number):
            if not targets.near(term, 1e-6 if places is not None or not self.places[-1] else 0.51):
                continue
            for text in filter(None, self._texts(term, places)):
                for marked in filter(None, self._marks(text)):
                    if self.problem.shows(marked.values):
                        yield marked

    def _texts(self, term: Term, places: int | None) -> Terms:
        exact, whole = holds(term, Decimal), holds(term, int)
        fixed = [places] if places is not None and not whole else self.places
        trimmed = term.then(_TRIMMED, 0.1) if exact else None
        # A format that rounds a Decimal takes ties to even, which is seldom what is meant.
        loss = 0.6 if exact and places is None else 0.0
        for flags, cost in self._flags():
            for count in fixed:
                spec = flags if whole and not count else f"{flags}.{count}f"
                yield term.then(FORMAT, cost + loss + 0.1 * bool(whole and count), spec)
            if trimmed:
                yield trimmed.then(FORMAT, cost + 0.05, f"{flags}f")
                yield term.then(FORMAT, cost + 0.1, f"{flags}f")
            elif not whole:
                yield term.then(FORMAT, cost + 0.1, flags)
                yield term.then(FORMAT, cost + 0.3, f"{flags}.12g")
        yield from self._padded(term, exact, trimmed)
        if whole and self.ordinals:
            yield term.then(ORDINAL, 0.3)

    def _padded(self, term: Term, exact: bool, trimmed: Term | None) -> Terms:
        for count in self.places:
            yield term.then(_AT_LEAST, 1.0, count) if exact and count else None
            yield trimmed.then(_AT_LEAST, 1.0, count) if trimmed and count else None
            yield from (term.then(_AFTER_SIGN, 1.0, width, count) for width in self.widths)

    def _flags(self) -> Iterator[tuple[str, float]]:
        for sign in self.signs:
            cost = 0.2 + 0.3 * len(sign)
            yield sign, cost
            yield f"{sign},", cost + 0.4
            yield from ((f"{sign}0{width}", cost + 0.3) for width in self.widths)

    def _marks(self, text: Term) -> Terms:
        yield text
        if self.commas or "." in self.groups:
            yield text.then(_SWAP_MARKS, 0.5)
        for mark in self.groups:
            if mark in " '" and (spaced := text.then(REPLACE, 0.3, ",", mark)):
                yield spaced
                yield spaced.then(REPLACE, 0.3, ".", ",") if self.commas else None
