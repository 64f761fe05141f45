"""`from_examples`: checks the examples, searches for a function, and runs that in a sandbox."""

import asyncio
import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice
from time import monotonic
from typing import Any

from kernel_pool import InvalidRequest, Policy, Pool

from ..verifier import Claim, Example, Verdict, Verifier, examples_of, same, with_verifier
from ..verifier.claims import MAX_EXAMPLES
from ..verifier.running import brief
from .problem import Deadline, OutOfTime, Problem
from .rendering import render
from .search import disagreements, search


@dataclass(frozen=True)
class Alternative:
    """Another function that fits the examples, and an input that tells it from the chosen one."""

    code: str
    arguments: tuple[Any, ...]
    result: Any
    """What this function gives for `arguments`."""
    instead_of: Any
    """What the chosen function gives."""


@dataclass(frozen=True)
class Synthesis:
    code: str
    """Python that defines `f`. It is empty if nothing fits."""
    message: str
    verdict: Verdict
    alternatives: tuple[Alternative, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the code gave every example's result in a sandbox."""
        return self.verdict.verified

    @property
    def ambiguous(self) -> bool:
        """Whether another function, about as simple, fits too but differs on other input."""
        return bool(self.alternatives)


def from_examples(
    examples: Iterable[Any],
    *,
    seconds: float = 10,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Synthesis:
    """The simplest function `f` that gives each result, from pairs of (arguments, result).

    A tuple or a list is the arguments, and any other value is the only one. Lists of different
    lengths are each one argument. `seconds` bounds the search and the run in a sandbox together.
    """
    end = monotonic() + _checked_seconds(seconds)
    given = checked(examples)
    return with_verifier(lambda verifier: _synthesize(verifier, given, end), policy, pool)


async def synthesize(verifier: Verifier, examples: Iterable[Any], seconds: float) -> Synthesis:
    """Do what `from_examples` does, for an async caller that has a verifier."""
    end = monotonic() + _checked_seconds(seconds)
    return await _synthesize(verifier, checked(examples), end)


def propose(examples: tuple[Example, ...], deadline: Deadline) -> Synthesis:
    """Search for a function without verifying it. This blocks."""
    if why := contradiction(examples):
        return _no_function(why)
    distinct = list({repr(each.arguments): each for each in examples}.values())
    problem = Problem([e.arguments for e in distinct], [e.result for e in distinct], deadline)
    programs, late = search(problem)
    if not programs:
        return _no_function(
            "the time ran out before a function was found; allow more seconds"
            if late
            else "the search found no function for these examples; check them, or add more"
        )
    alternatives = []
    deadline.at = max(deadline.at, monotonic()) + 0.1
    with contextlib.suppress(OutOfTime):
        for other in disagreements(programs, problem):
            code = render(other.program, problem.rows)
            alternatives.append(Alternative(code, other.row, other.theirs, other.ours))
    code = render(programs[0], problem.rows)
    return Synthesis(code, "", Verdict.unverified("it was not run"), tuple(alternatives))


async def _synthesize(verifier: Verifier, examples: tuple[Example, ...], end: float) -> Synthesis:
    left = end - monotonic()
    deadline = Deadline(end - min(left * 0.4, 4.0))
    try:
        found = await asyncio.to_thread(propose, examples, deadline)
    finally:
        deadline.at = 0.0  # Stops the thread, if this was cancelled.
    if not found.code:
        return found
    try:
        # The rest is for closing the sandbox.
        async with asyncio.timeout(end - monotonic() - min(left * 0.05, 0.4)):
            verdict = await verifier.verify(found.code, "python", Claim("f", examples))
    except TimeoutError:
        verdict = Verdict.unverified("the time ran out before it had run; allow more seconds")
    message = f"{verdict.summary}."
    for other in found.alternatives[:1]:
        message += (
            f" The examples are ambiguous: f({', '.join(map(brief, other.arguments))}) gives "
            f"{brief(other.instead_of)}, but a function about as simple gives "
            f"{brief(other.result)}. Add that input as an example."
        )
    return Synthesis(found.code, message, verdict, found.alternatives)


def _no_function(why: str) -> Synthesis:
    return Synthesis("", f"Nothing fits: {why}.", Verdict.unverified("there is no code"))


def _checked_seconds(seconds: object) -> float:
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not 0 < seconds < math.inf
    ):
        raise InvalidRequest(f"seconds must be a number over 0, not {seconds!r:.80}")
    return seconds


_MAX_ARGUMENTS = 12
_MAX_SIZE = 2000
_MAX_DEPTH = 4


def checked(given: Iterable[Any]) -> tuple[Example, ...]:
    """Check the examples, and convert them to built-in values with one number of arguments."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        given = list(islice(given, MAX_EXAMPLES + 1))
    examples = examples_of(given)
    if not examples:
        raise InvalidRequest('there are no examples; give some, as in [("John Smith", "Smith")]')
    counts = {len(each.arguments) for each in examples}
    if len(counts) > 1 and all(map(_takes_a_list, given)):
        examples = tuple(Example((list(each.arguments),), each.result) for each in examples)
    elif len(counts) > 1 or not 0 < min(counts) <= _MAX_ARGUMENTS:
        raise InvalidRequest(
            f"the examples have {' or '.join(map(str, sorted(counts)))} arguments; give each the "
            f"same number, from 1 to {_MAX_ARGUMENTS}, and write one list as ([1, 2],)"
        )
    return tuple(
        Example(
            tuple(_plain_value(value, n) for value in each.arguments), _plain_value(each.result, n)
        )
        for n, each in enumerate(examples, 1)
    )


def contradiction(examples: tuple[Example, ...]) -> str | None:
    first: dict[str, tuple[int, Any]] = {}
    for number, each in enumerate(examples, 1):
        earlier, result = first.setdefault(repr(each.arguments), (number, each.result))
        if not same(result, each.result):
            return (
                f"examples {earlier} and {number} contradict each other, giving {brief(result)} "
                f"and {brief(each.result)} for the same arguments"
            )
    return None


def _plain_value(value: Any, number: int) -> Any:
    try:
        return _plain(value, 0, [_MAX_SIZE])
    except ValueError as error:
        raise InvalidRequest(f"example {number} has {error}") from None


def _plain(value: Any, depth: int, room: list[int]) -> Any:
    """Copy a value into built-in types. `room[0]` counts down the size that is allowed."""
    room[0] -= len(value) if isinstance(value, str) else depth > 0
    if room[0] < 0 or depth > _MAX_DEPTH:
        raise ValueError(
            f"a value of over {_MAX_SIZE:,} characters and items, or over {_MAX_DEPTH} levels "
            "deep; give a smaller one"
        )
    if isinstance(value, list | tuple):
        items = [_plain(item, depth + 1, room) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {_plain(k, depth + 1, room): _plain(v, depth + 1, room) for k, v in value.items()}
    for method in ("to_pydatetime", "tolist"):
        if hasattr(value, method):
            return _plain(getattr(value, method)(), depth + 1, room)
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if type(value) in (int, float, Decimal):
        finite = value.is_finite() if isinstance(value, Decimal) else value == value != math.inf
        if not finite or (value and not 1e-30 < abs(value) < 1e30):
            raise ValueError("a number that is not finite or has over 30 digits; give it as text")
    elif value is not None and type(value) not in (str, bool, date, datetime, time):
        raise ValueError(
            f"a {type(value).__name__}; give text, numbers, dates, times, None, or lists, tuples "
            "and dicts of those"
        )
    return value


def _takes_a_list(pair: Any) -> bool:
    return not isinstance(pair, Example) and isinstance(pair[0], list)
