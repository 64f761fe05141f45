"""The grammar over numbers: reading them, arithmetic on them, rounding and formatting.

A number read from text for a result that is text is a `Decimal`, so that 2.675 rounds as it does
on paper. Other numbers stay as they are.
"""

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import ROUND_DOWN, ROUND_HALF_UP, ROUND_UP, Decimal
from typing import Any

from .problem import Problem
from .terms import FORMAT, Operator, Row, Term, combine, cost_of, has_type
from .text import REPLACE, Terms

_PLAIN = re.compile(r"\s*[-+]?(\d{1,24}(,\d{3}){0,8}(\.\d{0,24})?|\.\d{1,24})([eE][-+]?\d\d?)?\s*")
_CONTINENTAL = re.compile(r"-?\d{1,24}(\.\d{3}){0,8}(,\d{1,24})?")
_SHOWN = re.compile(r"\d{1,30}(?:[,.' ]\d{1,30}){0,8}")

_EXACT = Operator("Decimal(str({0}))", lambda number: Decimal(str(number)), "number")
_BARE = {
    kind: Operator(f"{kind.__name__}({{0}})", kind, "number") for kind in (Decimal, float, int)
}
_GROUPED = {
    kind: Operator(
        f'{kind.__name__}({{0}}.replace(",", ""))',
        lambda s, kind=kind: kind(s.replace(",", "")),
        "number",
    )
    for kind in _BARE
}
_POINT = Operator(
    '{0}.replace(".", "").replace(",", ".")',
    lambda s: s.replace(".", "").replace(",", "."),
    "plain",
)
_ADD = Operator("{0} + {1}", operator.add, "total")
_SUBTRACT = Operator("{0} - {1}", operator.sub, "difference")
_TIMES = Operator("{0} * {1}", operator.mul, "product")
_DIVIDE = Operator("{0} / {1}", operator.truediv, "ratio")
_FLOOR_DIVIDE = Operator("{0} // {1}", operator.floordiv, "whole")
_REMAINDER = Operator("{0} % {1}", operator.mod, "remainder")
_TAKEN_FROM = Operator("{1} - {0}", lambda number, total: total - number, "difference")
_ABS = Operator("abs({0})", abs, "size")
_BINARY = (
    (_ADD, 0.6),
    (_SUBTRACT, 0.65),
    (_TIMES, 0.6),
    (_DIVIDE, 0.7),
    (Operator("max({0}, {1})", max, "larger"), 0.9),
    (Operator("min({0}, {1})", min, "smaller"), 0.9),
    (Operator("abs({0} - {1})", lambda a, b: abs(a - b), "gap"), 1.0),
    (Operator("({0} + {1}) / 2", lambda a, b: (a + b) / 2, "mean"), 1.1),
    (Operator("({1} - {0}) / {0}", lambda a, b: (b - a) / a, "change"), 1.3),
    (Operator("({0} - {1}) / {0}", lambda a, b: (a - b) / a, "share"), 1.4),
    (Operator("{0} * (100 - {1}) / 100", lambda a, b: a * (100 - b) / 100, "net"), 1.3),
    (Operator("{0} * (100 + {1}) / 100", lambda a, b: a * (100 + b) / 100, "gross"), 1.3),
    (Operator("{0} * 60 + {1}", lambda a, b: a * 60 + b, "total"), 1.2),
    (Operator("{0} * 12 + {1}", lambda a, b: a * 12 + b, "total"), 1.5),
    (Operator("{0} / ({1} * {1})", lambda a, b: a / (b * b), "ratio"), 1.7),
    (_FLOOR_DIVIDE, 1.2),
    (_REMAINDER, 1.2),
)
_FLOOR = Operator("math.floor({0} / {1}) * {1}", lambda x, step: math.floor(x / step) * step, "low")
_CEIL = Operator("math.ceil({0} / {1}) * {1}", lambda x, step: math.ceil(x / step) * step, "high")
_NEAREST = Operator(
    "math.floor({0} / {1} + 0.5) * {1}",
    lambda x, step: math.floor(x / step + 0.5) * step,
    "rounded",
)
_NEAREST_EVEN = Operator("round({0} / {1}) * {1}", lambda x, s: round(x / s) * s, "rounded")
_NEAREST_EXACT = Operator(
    "({0} / {1}).quantize(1, ROUND_HALF_UP) * {1}",
    lambda x, step: (x / step).quantize(1, ROUND_HALF_UP) * step,
    "rounded",
)
_FLOOR_FROM = Operator(
    "math.floor(({0} - {2}) / {1}) * {1} + {2}",
    lambda x, step, zero: math.floor((x - zero) / step) * step + zero,
    "low",
)
_UPPER_END = Operator(_ADD.source, operator.add, "high")
_LOWER_END = Operator(_SUBTRACT.source, operator.sub, "low")
_STEPS = "10 100 1000 5 50 500 25 20 10000 0.5 0.25 0.05 1 2 15 200 250 5000 100000 1000000 0.1 30"
_SCALES = (100, 1000, 10, 1_000_000, 2, 60, 1024, 1_000_000_000, 3600, 1024**2, 12, 1024**3)


class Targets:
    """The numbers that appear in each result, with the unit of each one's last digit."""

    def __init__(self, problem: Problem) -> None:
        self.rows = [sorted(set(_readings(output)))[:60] for output in problem.outputs]
        listed = [re.findall(r"(?<!\d)-?\d{1,24}(?:,\d{3})*(?:\.\d+)?", s) for s in problem.outputs]
        self.columns = [
            [Decimal(text.replace(",", "")) for text in column]
            for column in itertools.islice(zip(*listed, strict=False), 4)
        ]
        """The first number of every result, then the second, and so on."""

    def near(self, term: Term, within: float = 1.0) -> bool:
        """Whether every result has a number `within` this many units of the term's value."""
        for value, row in zip(term.values, self.rows, strict=True):
            size = abs(value)
            if not size < 1e30:
                return False
            size = float(size)
            if not any(abs(size - shown) < unit * within + shown * 1e-12 for shown, unit in row):
                return False
        return True


def read(terms: Iterable[Term], problem: Problem, most: int) -> list[Term]:
    """The cheapest numeric terms: those given, and numbers that are parsed from text terms."""
    exact = problem.textual or isinstance(problem.results[0], Decimal)
    found: dict[Any, Term] = {}
    for term in sorted(itertools.islice(terms, 6000), key=_rank):
        for number in filter(None, _numbers_in(term, exact)):
            if all(abs(value) < 1e30 for value in number.values):
                known = found.setdefault((number.values, has_type(number, Decimal)), number)
                if known is not number:
                    known.add_rival(number)
        if len(found) >= most * 2:
            break
    return sorted(found.values(), key=_rank)[:most]


def _rank(term: Term) -> float:
    """Order terms by cost, but put lengths and counts later, as every text has those."""
    counted = term.operator.name in ("length", "count", "position")
    return term.cost + (1.0 if counted else 0.0)


def candidates(numbers: list[Term], targets: Targets, problem: Problem, depth: int) -> list[Term]:
    """The cheapest arithmetic on these numbers whose value appears in every result."""
    found = [number for number in numbers if targets.near(number)]
    varied = [number for number in numbers if problem.count == 1 or len(set(number.values)) > 1]
    for rank, base in enumerate([*varied[:8], *_combinations(numbers, depth)]):
        problem.deadline.check()
        derived = [base, *_scaled(base)]
        if base.cost <= 2.6 and rank < 150:
            derived += _fitted(base, targets)
        if rank < min(8, len(varied)):
            derived += [*_stepped(base, targets), *_units(base)]
        found += [term for term in derived if term and targets.near(term)]
    seen: Counter[Row] = Counter()
    kept = []
    for term in sorted(dict.fromkeys(found), key=cost_of):
        seen[term.values] += 1
        kept += [term] * (seen[term.values] <= 5)
    return kept[: 200 + 100 * depth]


def _readings(output: str) -> Iterator[tuple[float, float]]:
    for run in _SHOWN.findall(output):
        pieces = [run, *run.split(" "), *re.split("[, ]", run), *re.split(r"\D", run)]
        for piece in (*pieces, run.translate(str.maketrans(",.", ".,"))):
            whole, _, fraction = re.sub("[,' ]", "", piece).partition(".")
            if "." not in fraction:
                shown = float(f"{whole}.{fraction}")
                yield shown, 10.0 ** -len(fraction)


def _numbers_in(term: Term, exact: bool) -> Terms:
    if has_type(term, int, float) or has_type(term, Decimal):
        if all(value == value for value in term.values):  # kpool: ignore[PLR0124]
            yield term
            if (
                exact
                and not has_type(term, Decimal)
                and (not term.parts or not has_type(term, int))
            ):
                yield term.then(_EXACT, 0.25)
    elif has_type(term, str):
        if all(map(_PLAIN.fullmatch, term.values)):
            readers = _BARE if _has_no_commas(term) else _GROUPED
            yield term.then(readers[Decimal if exact else int], 0.3)
            yield None if exact else term.then(readers[float], 0.31)
        elif all(map(_CONTINENTAL.fullmatch, term.values)) and (plain := term.then(_POINT, 0.4)):
            yield plain.then(_BARE[Decimal if exact else float], 0.3)


def _has_no_commas(term: Term) -> bool:
    """Whether the term is extracted by patterns that cannot match a thousands separator."""
    patterns = [c for node in term.nodes for c in node.constants if isinstance(c, re.Pattern)]
    return bool(patterns) and not any("," in each.pattern for each in patterns)


def _constant(value: Decimal, like: Term) -> Any:
    if value == value.to_integral_value():
        return int(value)
    return value.normalize() if has_type(like, Decimal) else float(value)


def _digits(value: Decimal) -> int:
    return len(value.normalize().as_tuple().digits)


def _combinations(numbers: list[Term], depth: int) -> list[Term]:
    """Combine two numbers by arithmetic, and then three and four."""
    few = [number for number in numbers[: 4 + 2 * depth] if number.cost <= 2.2 + 0.5 * depth]
    found: dict[Any, Term] = {}

    def keep(terms: Terms) -> None:
        for term in sorted(filter(None, terms), key=cost_of):
            found.setdefault(repr(term.values), term)

    pairs = list(itertools.permutations(few, 2))
    keep(combine(op, cost, pair) for op, cost in _BINARY for pair in pairs)
    keep(number.then(Operator("{0} * {0}", lambda x: x * x, "square"), 1.0) for number in few[:2])
    for _ in range(depth + 1):
        latest = sorted(found.values(), key=cost_of)
        keep(
            combine(op, cost + 0.1, pair)
            for inner in latest[: 40 + 100 * depth]
            for third in few[:4]
            if third not in inner.nodes
            for op, cost in (*_BINARY[:4], *_BINARY[10:13])
            for pair in ((inner, third), (third, inner))
        )
    for count in range(3, min(len(few), 6) + 1):
        total = few[0]
        for number in few[1:count]:
            total = combine(_ADD, 0.4, (total, number)) or total
        keep(iter([total, total.then(_DIVIDE, 0.6, count)]))
    return sorted(found.values(), key=cost_of)[: 300 + 700 * depth]


def _scaled(base: Term) -> Terms:
    for rank, factor in enumerate(_SCALES if base.cost < 2.6 else _SCALES[:1]):
        yield base.then(_TIMES, 0.6 + 0.05 * rank, factor)
        yield base.then(_DIVIDE, 0.6 + 0.05 * rank, factor)


def _units(base: Term) -> Terms:
    """Split a number into units, such as hours and minutes, or change its sign."""
    yield base.then(_ABS, 0.6)
    yield base.then(Operator("-{0}", operator.neg, "negated"), 0.8)
    for size in (60, 3600, 12, 24, 7, 100, 2, 10):
        yield base.then(_FLOOR_DIVIDE, 1.0, size)
        yield (rest := base.then(_REMAINDER, 1.1, size))
        yield rest.then(_FLOOR_DIVIDE, 0.5, 60) if rest and size == 3600 else None


def _stepped(base: Term, targets: Targets) -> Terms:
    """Round a number to a multiple, and give the other end of the range that it falls in."""
    steps = {Decimal(step): 0.8 + 0.015 * rank for rank, step in enumerate(_STEPS.split())}
    for low, high in itertools.pairwise(targets.columns):
        for width in (high[0] - low[0], high[0] - low[0] + 1):
            if width > 0:
                steps.setdefault(width, 1.3)
    for size, cost in steps.items():
        step = _constant(size, base)
        if has_type(base, Decimal):
            yield base.then(_NEAREST_EXACT, cost, step)
        else:
            yield base.then(_NEAREST, cost, step)
        yield base.then(_NEAREST_EVEN, cost + 0.4, step)
        lows = [base.then(_FLOOR, cost + 0.05, step)]
        for column in targets.columns[:1]:
            if zero := size < 10**9 and abs(column[0]) < 10**15 and column[0] % size:
                lows.append(base.then(_FLOOR_FROM, cost + 0.9, step, _constant(zero, base)))
        widths = [_constant(size - Decimal(gap), base) for gap in ("0", "1", "0.01", "0.1")]
        for low in filter(None, lows):
            yield low
            yield from (low.then(_UPPER_END, 0.5, width) for width in widths if width > 0)
        if high := base.then(_CEIL, cost + 0.1, step):
            yield high
            yield from (high.then(_LOWER_END, 0.5, width) for width in widths if width > 0)


def _fitted(base: Term, targets: Targets) -> Terms:
    """Solve for a constant from some examples, but only if others are left to check it."""
    xs = [Decimal(str(value)) for value in base.values]
    if len(set(xs)) < 2:
        return
    low, high = xs.index(min(xs)), xs.index(max(xs))
    far = max(low, high, key=lambda index: abs(xs[index]))
    for ys in targets.columns:
        if len(set(ys)) < 2:
            continue
        yield _shifted(base, ys[low] - xs[low])
        if _digits(total := ys[low] + xs[low]) <= 4:
            yield base.then(_TAKEN_FROM, 0.9 + 0.3 * _digits(total), _constant(total, base))
        for factor in _shortened(ys[far] / xs[far], 6):
            yield base.then(_TIMES, 0.8 + 0.3 * _digits(factor), _constant(factor, base))
        for divisor in _shortened(xs[far] / ys[far], 6) if ys[far] else ():
            yield base.then(_DIVIDE, 0.85 + 0.3 * _digits(divisor), _constant(divisor, base))
        if len(set(xs)) > 2 and base.cost < 1.6:
            yield from _linear_fits(
                base, (ys[high] - ys[low]) / (xs[high] - xs[low]), xs[low], ys[low]
            )


def _linear_fits(base: Term, slope: Decimal, x: Decimal, y: Decimal) -> Terms:
    for factor in _shortened(slope, 3):
        if scaled := base.then(_TIMES, 0.9 + 0.4 * _digits(factor), _constant(factor, base)):
            yield from (_shifted(scaled, shift) for shift in _shortened(y - factor * x, 4))
    for divisor in _shortened(1 / slope, 2) if slope else ():
        for shift in _shortened(y * divisor - x, 3):
            if shifted := _shifted(base, shift):
                yield shifted.then(_DIVIDE, 0.9 + 0.4 * _digits(divisor), _constant(divisor, base))


def _shifted(base: Term, shift: Decimal) -> Term | None:
    if not shift or _digits(shift) > 5:
        return None
    cost = 0.7 if abs(shift) == 1 else 0.8 + 0.3 * _digits(shift)
    return base.then(_ADD if shift > 0 else _SUBTRACT, cost, _constant(abs(shift), base))


def _shortened(value: Decimal, most: int) -> list[Decimal]:
    """Round the value to one significant digit, to two, and so on."""
    return list({Decimal(f"{value:.{places}e}"): None for places in range(most)}) if value else []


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
_TO_WHOLE = (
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
        """Yield the number and its roundings, each with the decimal places it was rounded to."""
        yield number, None
        if has_type(number, int):
            return
        found: list[tuple[Term | None, int]] = []
        for places in self.places:
            if has_type(number, Decimal):
                unit = Decimal(1).scaleb(-places) if places else 1
                found += [(number.then(op, cost, unit), places) for op, cost in _QUANTIZE]
            elif places:
                found.append((number.then(_ROUND, 0.4, places), places))
                found.append((number.then(_CUT, 1.0, 10**places), places))
        found += [(number.then(operator, cost), 0) for operator, cost in _TO_WHOLE]
        if not has_type(number, Decimal):
            found.append((number.then(_HALF_UP, 0.65), 0))
        yield from ((term, places) for term, places in found if term)

    def written(self, number: Term, targets: Targets) -> Iterator[Term]:
        """Yield the formattings of the number that appear in every result."""
        for term, places in self.rounded(number):
            if not targets.near(term, 1e-6 if places is not None or not self.places[-1] else 0.51):
                continue
            for text in filter(None, self._texts(term, places)):
                for marked in filter(None, self._marks(text)):
                    if self.problem.shows(marked.values):
                        yield marked

    def _texts(self, term: Term, places: int | None) -> Terms:
        exact, whole = has_type(term, Decimal), has_type(term, int)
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
