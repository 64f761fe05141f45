"""From examples to a function that has been run on them in a sandbox."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kernel_pool import InvalidRequest, Policy, Pool

from ..verifier import Claim, Example, Verdict, Verifier, with_verifier
from ..verifier.running import brief
from .ambiguity import disagreements
from .checking import checked, contradiction
from .problem import Deadline, OutOfTime, Problem
from .rendering import render
from .search import search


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
        """The code gave every example's result in a sandbox."""
        return self.verdict.verified

    @property
    def ambiguous(self) -> bool:
        """Another function, about as simple, fits too and differs on a plausible input."""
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
    end = time.monotonic() + _checked_seconds(seconds)
    given = checked(examples)
    return with_verifier(lambda verifier: _synthesize(verifier, given, end), policy, pool)


async def synthesize(verifier: Verifier, examples: Iterable[Any], seconds: float) -> Synthesis:
    """`from_examples`, for a caller that has a loop and a verifier."""
    end = time.monotonic() + _checked_seconds(seconds)
    return await _synthesize(verifier, checked(examples), end)


def propose(examples: tuple[Example, ...], deadline: Deadline) -> Synthesis:
    """The search alone. It blocks, and what it returns has not been verified."""
    if why := contradiction(examples):
        return _nothing(why)
    distinct = list({repr(each.arguments): each for each in examples}.values())
    problem = Problem([e.arguments for e in distinct], [e.result for e in distinct], deadline)
    programs, late = search(problem)
    if not programs:
        return _nothing(
            "the time ran out before a function was found; allow more seconds"
            if late
            else "no function in the grammar explains these examples; check them, or add more"
        )
    alternatives = []
    deadline.at = max(deadline.at, time.monotonic()) + 0.1
    with contextlib.suppress(OutOfTime):
        for other in disagreements(programs, problem):
            code = render(other.program, problem.rows)
            alternatives.append(Alternative(code, other.row, other.theirs, other.ours))
    code = render(programs[0], problem.rows)
    return Synthesis(code, "", Verdict.unverified("it was not run"), tuple(alternatives))


async def _synthesize(verifier: Verifier, examples: tuple[Example, ...], end: float) -> Synthesis:
    left = end - time.monotonic()
    deadline = Deadline(end - min(left * 0.4, 4.0))
    try:
        found = await asyncio.to_thread(propose, examples, deadline)
    finally:
        deadline.at = 0.0  # Stops the thread, if this was cancelled.
    if not found.code:
        return found
    try:
        # The rest is for closing the sandbox.
        async with asyncio.timeout(end - time.monotonic() - min(left * 0.05, 0.4)):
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


def _nothing(why: str) -> Synthesis:
    return Synthesis("", f"Nothing fits: {why}.", Verdict.unverified("there is no code"))


def _checked_seconds(seconds: object) -> float:
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not 0 < seconds < math.inf
    ):
        raise InvalidRequest(f"seconds must be a number over 0, not {seconds!r:.80}")
    return seconds
