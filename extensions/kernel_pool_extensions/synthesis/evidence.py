"""Tells a program that explains the results from one that only matches them.

Among enough programs some fit anything. One counts only if it is shorter than what it explains.
"""

import re
from collections.abc import Sequence
from typing import Any

from .problem import Problem
from .terms import CONCAT, LITERAL, Term

_ALLOWANCE = 1.0
"""The simplest programs are too few to fit by luck."""


def supported(program: Term, problem: Problem) -> bool:
    if program.operator is LITERAL:
        return problem.count > 1
    pieces = program.parts if program.operator is CONCAT else (program,)
    computed = [piece for piece in pieces if piece.operator is not LITERAL]
    constants = [piece for piece in pieces if piece.operator is LITERAL]
    if problem.count == 1 and _mostly_copied(computed, constants):
        return False
    cost = program.cost - sum(piece.cost + 0.4 for piece in constants)
    return cost <= worth(list(zip(*(piece.values for piece in computed), strict=True)))


def worth(values: Sequence[Any]) -> float:
    """The most that a term may cost, for it to be no accident that it gives these values."""
    distinct = {repr(value): value for value in values}
    return (
        _ALLOWANCE + sum(map(_information, distinct.values())) + 0.4 * (len(values) - len(distinct))
    )


def _mostly_copied(computed: list[Term], constants: list[Term]) -> bool:
    """With one example nothing confirms a constant, so letters that merely recur do not count."""
    letters = sum(c.isalnum() for piece in constants for c in piece.values[0])
    return letters > 0 and all(piece.parts and len(piece.values[0]) < 2 for piece in computed)


def _information(value: Any) -> float:
    if isinstance(value, list | tuple):
        return sum(map(_information, value))
    text = str(value)
    digits, letters = len(re.findall(r"\d", text)), len(re.findall(r"[^\W\d]", text))
    return 0.5 * digits + 0.7 * letters + 0.3 * (len(text) - digits - letters)
