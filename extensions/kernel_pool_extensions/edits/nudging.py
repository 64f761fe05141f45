"""Changes the numeric constants of a program by random steps, for searches that tune them."""

import ast
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..splicing import Splice, spliced
from .source import SIGN, Source, expressions_of

_LARGEST = 1e30


@dataclass(frozen=True)
class Number:
    start: int
    end: int
    value: float
    is_bare: bool
    """Whether a negative number can stand here without brackets."""


def numbers(source: Source, lines: Collection[int] | None = None) -> list[Number]:
    """Find the numeric constants on these lines, in order. A minus sign is a part of each."""
    found = []
    for node in (each for statement in source.statements for each in expressions_of(statement)):
        if not isinstance(node, ast.Constant) or type(node.value) not in (int, float):
            continue
        value, parent = node.value, source.parents[node]
        assert isinstance(value, int | float)
        if abs(value) < _LARGEST and (lines is None or node.lineno in lines):
            if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.USub):
                node, value = parent, -value
            found.append(
                Number(*source.span(node), value, source.required_precedence(node) <= SIGN)
            )
    return sorted(found, key=lambda number: number.start)


def nudged(code: str, found: Sequence[Number], rng: random.Random) -> str:
    """Change one number at random, or a few, or all the floats."""
    values = [each.value for each in found]
    count = rng.choice((1, 1, 1, 2, 3, len(found)))
    smooth = [index for index, value in enumerate(values) if isinstance(value, float)]
    pool = smooth if smooth and (count > 3 or rng.random() < 0.6) else range(len(found))
    size = 10 ** rng.uniform(-2.3, 0.3)
    for index in rng.sample(pool, min(count, len(pool))):
        values[index] = _stepped(values[index], size, rng)
    return with_values(code, found, values)


def with_values(code: str, found: Sequence[Number], values: Sequence[float]) -> str:
    splices = []
    for number, value in zip(found, values, strict=True):
        if value != number.value and abs(value) < _LARGEST:
            text = repr(value) if value >= 0 or number.is_bare else f"({value!r})"
            splices.append(Splice(number.start, number.end, text))
    return spliced(code, splices)


def moved(value: float, step: float) -> float:
    """Add the step, keeping no more digits than it needs. An integer stays an integer."""
    if isinstance(value, int):
        return value + round(step)
    return round(value + step, min(1 - math.floor(math.log10(abs(step))), 12)) if step else value


def _stepped(value: float, size: float, rng: random.Random) -> float:
    if value and rng.random() < 0.15:
        return moved(value, value * (rng.choice((0.1, 0.3, 0.5, 2, 3, 10)) - 1))
    scale = abs(value) if value and rng.random() < 0.8 else max(abs(value), 1)
    step = rng.gauss(0, size * scale)
    if isinstance(value, int):
        step = math.copysign(max(abs(step), 1), step)
    return moved(value, step)
