"""Looks for programs about as simple as the best that disagree with it on a plausible input."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

from ..verifier import same
from .problem import Problem
from .search import first_wrong
from .terms import CLOSE, MISFITS, Row, Term

_MOST = 3


@dataclass(frozen=True)
class Disagreement:
    program: Term
    row: Row
    theirs: Any
    ours: Any


def disagreements(programs: list[Term], problem: Problem) -> Iterator[Disagreement]:
    """Up to three rivals of the first program, no two of which behave alike."""
    best = programs[0]
    probes = list(itertools.islice(_probes(problem.rows[:6]), 150))
    ours = [_outcome(best, row) for row in probes]
    seen = []
    for rival in _rivals(programs):
        problem.deadline.check()
        theirs = [_outcome(rival, row) for row in probes]
        # An input on which either has no answer is not like the examples.
        differing = [
            Disagreement(rival, row, their, our)
            for row, their, our in zip(probes, theirs, ours, strict=True)
            if their not in (None, "") and our not in (None, "") and not same(our, their)
        ]
        if differing and theirs not in seen and first_wrong(rival, problem) is None:
            seen.append(theirs)
            yield differing[0]
            if len(seen) == _MOST:
                return


def _rivals(programs: list[Term]) -> list[Term]:
    best = programs[0]
    found = [(other.cost - best.cost, other) for other in programs[1:]]
    for node in dict.fromkeys(best.walk()):
        found += [(rival.cost - node.cost, best.replacing(node, rival)) for rival in node.rivals]
    return [rival for gap, rival in sorted(found, key=lambda pair: pair[0]) if gap <= CLOSE][:30]


def _outcome(program: Term, row: Row) -> Any:
    try:
        return program.evaluate(row)
    except MISFITS:
        return None


def _probes(rows: tuple[Row, ...]) -> Iterator[Row]:
    """The examples' arguments, each with one small change."""
    changed = [
        [(*row[:at], value, *row[at + 1 :]) for value in itertools.islice(_variants(row[at]), 40)]
        for row in rows
        for at in range(len(row))
    ]
    for group in itertools.zip_longest(*changed):
        yield from filter(None, group)


def _variants(value: Any) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (
            value + 1,
            value - 1,
            value + 5,
            value // 10 * 10,
            value // 10 * 10 + 5,
            value * 10,
        )
    elif isinstance(value, float):
        yield from (value + 0.25, value // 1 + 0.5, value // 1, value * 1000)
    elif isinstance(value, date) and 1 < value.year < 9999:
        yield from (value.replace(day=3), value.replace(month=1, day=28), value + timedelta(200))
        if isinstance(value, datetime):
            yield from (value.replace(hour=hour) for hour in (0, 9, 15))
    elif isinstance(value, list) and value:
        yield from (value[::-1], [*value, value[0]], [*value[1:], value[0]], value[1:] or value)
    elif isinstance(value, str):
        yield from _texts(value)


def _texts(text: str) -> Iterator[str]:
    tokens = list(re.finditer(r"[^\W\d_]+|[0-9]+", text))[:12]
    for token in tokens:
        word = token[0]
        if word.isdigit():
            others = [word[:-1] + digit for digit in "059"] + [
                "1" + word[1:],
                "0" * (len(word) - 1) + "3",
            ]
            others += [word[1:]] if len(word) == 2 else [word + "7"] if len(word) == 1 else []
        else:
            others = [word + word[-1]] if len(word) > 3 else []
        yield from (text[: token.start()] + other + text[token.end() :] for other in others)
    # One more word, as a middle name is.
    if words := re.search(r"([^\W\d_]{2,}) (?=[^\W\d_]{2})", text):
        extra = "Lee" if words[1].istitle() else "LEE" if words[1].isupper() else "new"
        yield f"{text[: words.end()]}{extra} {text[words.end() :]}"
