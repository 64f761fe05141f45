"""Substrings between two positions, for what no short chain of splits reaches."""

import re
from collections.abc import Iterator

from .problem import Problem
from .terms import SLICE, Operator, Term, combine, literal
from .text import Terms, delimiters, offset_surcharge

_BETWEEN = Operator("{0}[{1}:{2}]", lambda text, start, end: text[start:end], "piece")
_FROM = Operator("{0}[{1}:]", lambda text, start: text[start:], "rest")
_UP_TO = Operator("{0}[:{1}]", lambda text, end: text[:end], "head")
_RUN = Operator("{0}[{1} : {1} + {2}]", lambda text, at, size: text[at : at + size], "piece")
_RUN_BEFORE = Operator("{0}[:{1}][-{2}:]", lambda text, at, size: text[:at][-size:], "piece")
_EDGES = (
    Operator(
        "[match.start() for match in re.finditer({1}, {0})][{2}]",
        lambda text, pattern, index: [match.start() for match in pattern.finditer(text)][index],
        "position",
    ),
    Operator(
        "[match.end() for match in re.finditer({1}, {0})][{2}]",
        lambda text, pattern, index: [match.end() for match in pattern.finditer(text)][index],
        "position",
    ),
)
_CLASSES = (r"\d+", r"[A-Za-z]+", r"[A-Z]", r"[a-z]+", r"[A-Z][a-z]+", r"[A-Z]{2,}", r" \d", r"\d ")


def offsets(term: Term, problem: Problem) -> Terms:
    """Slices at fixed offsets that give a part of every result."""
    folded = [value.lower() for value in term.values]
    size = min(max(map(len, folded)), 64)
    # In texts of one length, such as codes, an offset is a position like any other.
    base = (1.35 if len(set(map(len, folded))) == 1 else 1.7) + offset_surcharge(term)
    for near in range(size):
        problem.deadline.check()
        for backward in (False, True):
            for far in range(near + 1, size + 1):
                span = slice(-far, -near or None) if backward else slice(near or None, far)
                if not all(s[span] in out for s, out in zip(folded, problem.folded, strict=True)):
                    break
                yield term.then(SLICE, base + 0.2 * (near > 0) + 0.1 * backward + far / 80, span)
        for span in (slice(near, None), slice(None, -near), slice(1, -near), slice(near, -1)):
            if all(s[span] in out for s, out in zip(folded, problem.folded, strict=True)):
                yield term.then(SLICE, base + 0.3 + near / 40, span)


def between(term: Term, problem: Problem) -> Terms:
    """Slices from or to the edge of a token that give a part of every result."""
    folded = [value.lower() for value in term.values]
    places = _positions(term, problem)
    fixed = [literal(at, 0.9, problem.count) for at in (1, 2, -1, -2)]
    for place in places:
        problem.deadline.check()
        yield combine(_FROM, 0.7, (term, place))
        yield combine(_UP_TO, 0.7, (term, place))
        for edge in fixed:
            yield combine(
                _BETWEEN, 0.7, (term, edge, place) if edge.values[0] > 0 else (term, place, edge)
            )
        for size in range(1, 9):
            yield combine(_RUN_BEFORE, 1.7, (term, place), size)
        reach = list(map(_reach, folded, place.values, problem.folded))
        for size in range(1, min(map(int.__sub__, reach, place.values)) + 1):
            yield combine(_RUN, 1.6, (term, place), size)
        for end in places:
            if all(map(int.__lt__, place.values, end.values)) and all(
                map(int.__le__, end.values, reach)
            ):
                yield combine(_BETWEEN, 0.6, (term, place, end))


def _reach(text: str, start: int, output: str) -> int:
    end = start
    while end < len(text) and text[start : end + 1] in output:
        end += 1
    return end


def _positions(term: Term, problem: Problem) -> list[Term]:
    best: dict[tuple[int, ...], Term] = {}
    for pattern, cost in _landmarks(term, problem):
        problem.deadline.check()
        found = min(len(pattern.findall(value)) for value in term.values)
        for nth in range(min(found, 8)):
            for index, extra in ((nth, 0.0), (-1 - nth, 0.05)):
                for edge in _EDGES:
                    place = term.then(edge, cost + extra + 0.3 * nth**0.5, pattern, index)
                    if place and place.cost < best.setdefault(place.values, place).cost:
                        best[place.values] = place
    return sorted(best.values(), key=lambda place: place.cost)[:150]


def _landmarks(term: Term, problem: Problem) -> Iterator[tuple[re.Pattern[str], float]]:
    for mark, missing in delimiters(term.values):
        if not missing:
            yield re.compile(re.escape(mark)), 1.0
    yield from ((re.compile(pattern), 1.15) for pattern in _CLASSES)
    yield from ((re.compile(re.escape(word)), 1.3) for word in problem.keywords[:16])
