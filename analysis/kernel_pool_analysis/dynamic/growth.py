"""`profile_growth`: how the time of a call grows with the size of its input."""

import ast
import math
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from kernel_pool import AsyncPool, InvalidRequest, Policy, Result, sdk

from . import tracing
from .models import Growth, Point
from .subject import Show, in_pool, load, shared

_CURVES: dict[str, Callable[[float], float]] = {
    "O(log n)": math.log,
    "O(n)": lambda n: n,
    "O(n log n)": lambda n: n * math.log(n),
    "O(n^2)": lambda n: n**2,
    "O(n^3)": lambda n: n**3,
}
_FLAT = 1.3  # a time that grows by less is taken for constant
_WORST = 0.2  # the typical relative error past which a class does not fit
_NOISE = 0.04
_TOO_CLOSE = "the sizes do not tell the classes apart; spread them over a wider range"

_MAX_SIZES = 100


@dataclass(frozen=True)
class Fit:
    complexity: str | None
    exponent: float | None = None
    alternatives: tuple[str, ...] = ()
    doubt: str = ""
    """Why no class of growth fits, and what to try."""


def fit(sizes: Sequence[int], times: Sequence[float]) -> Fit:
    """Find the class of growth that best fits the times at these rising sizes, if any does."""
    times = [max(time, 1e-12) for time in times]
    logs = [math.log(time) for time in times]
    if len(sizes) < 2:
        return Fit(None, doubt="fewer than three sizes were timed")
    if sizes[-1] / sizes[0] < 1 + 1e-9:  # their logarithms may be the same float
        return Fit(None, doubt=_TOO_CLOSE)
    exponent = round(statistics.linear_regression([*map(math.log, sizes)], logs).slope, 2) + 0.0
    if len(sizes) < 3:
        return Fit(None, exponent, doubt="fewer than three sizes were timed")
    predicted = {"O(1)": [statistics.geometric_mean(times)] * len(times)}
    for name, curve in _CURVES.items():
        predicted[name] = _with_overhead([*map(curve, sizes)], times)
    slope, start = statistics.linear_regression(sizes, logs)
    if slope > 0.05:  # below a base of 1.05, it is a polynomial seen over too short a range
        predicted["exponential"] = [math.exp(start + slope * size) for size in sizes]
    errors = {
        name: _error(values, times)
        for name, values in predicted.items()
        if name == "O(1)" or (min(values) > 0 and values[-1] > _FLAT * values[0])
    }
    ranked = sorted(errors, key=errors.__getitem__)
    least = errors[ranked[0]]
    close = [name for name in ranked if errors[name] <= 1.5 * least + _NOISE]
    # Caches bend every curve, and the more so the further the times range.
    fits = least <= max(_WORST, 0.15 * statistics.pstdev(logs))
    if not fits:
        doubt = "the times fit no class; use larger sizes, or a quieter machine"
    elif len(close) > 2 or (sizes[-1] < 4 * sizes[0] and ranked[0] != "exponential"):
        doubt = _TOO_CLOSE
    else:
        return Fit(ranked[0], exponent, tuple(close[1:]))
    return Fit(None, exponent, tuple(close) if fits else (), doubt)


def _with_overhead(curve: Sequence[float], times: Sequence[float]) -> list[float]:
    """The best `a + b * curve` by relative error, where a call's overhead `a` is not negative."""
    weights = [time**-2 for time in times]
    x, y = statistics.fmean(curve, weights), statistics.fmean(times, weights)
    rows = list(zip(weights, curve, times, strict=True))
    spread = sum(w * (c - x) ** 2 for w, c, _ in rows)
    factor = sum(w * (c - x) * (t - y) for w, c, t in rows) / spread if spread else 0.0
    overhead = y - factor * x
    if overhead < 0:
        factor = sum(w * c * t for w, c, t in rows) / sum(w * c * c for w, c, _ in rows)
        overhead = 0
    return [overhead + factor * value for value in curve]


def _error(predicted: Sequence[float], times: Sequence[float]) -> float:
    pairs = zip(predicted, times, strict=True)
    return math.sqrt(statistics.fmean(math.log(value / time) ** 2 for value, time in pairs))


class _Timing(BaseModel):
    cpu: tracing.Amount
    wall: tracing.Amount
    waits: bool


def profile_growth(
    code: str | os.PathLike[str],
    call: str,
    sizes: Iterable[int],
    *,
    input: str = "n",
    policy: Policy | None = None,
    hooks: Iterable[Any] = (),
    audit: str | None = None,
) -> Growth:
    """Run Python code or a file, and then time `call` several times at each size `n`.

    `input` is an expression of `n`, which is not timed. `call` is a function that takes
    it, or an expression of `n` and that input, `data`. If a size fails, those below it are fitted.
    """
    subject, sizes = load(code, None, policy), _checked_sizes(sizes)
    if not subject.is_python:
        raise InvalidRequest(f"growth is measured only in Python, not {subject.program.language}")
    build, timed = _expression("input", input), _expression("call", call)
    timed, notes = _applied(timed)
    functions = f"lambda n: ({build}), lambda n, data: ({timed})"
    timings: list[_Timing] = []

    async def run(pool: AsyncPool, _: Show) -> Result:
        async with await subject.open(pool) as session:
            inside = await sdk.load(session, tracing.INSIDE)
            await inside.call("scaling.prepare", subject.script)
            measure = inside.expression("scaling.measure")
            result = await subject.run_cells(session, None, None)
            for size in sizes if result.ok else ():
                step = await session.run(f"{measure}({size}, {functions})")
                if not step.ok:
                    # Its line is one of our cell, and would be taken for one of the user's file.
                    error = step.error and step.error.model_copy(update={"line": None})
                    message = f"at n = {size}: {step.message}"
                    return step.model_copy(update={"message": message, "error": error})
                try:
                    timings.append(await inside.call("scaling.take_timing", shape=_Timing))
                except sdk.NoAnswer:
                    lost = f"at n = {size}: the kernel ended, and its times with it"
                    return step.model_copy(update={"status": "crashed", "message": lost})
            return result

    result = in_pool(subject.program.policy, hooks, audit, run)
    waits = bool(timings) and timings[-1].waits
    found = fit(sizes[: len(timings)], [each.wall if waits else each.cpu for each in timings])
    return Growth(
        **shared(result),
        points=[
            Point(size=size, cpu_ms=round(each.cpu * 1000, 6), wall_ms=round(each.wall * 1000, 6))
            for size, each in zip(sizes, timings, strict=False)
        ],
        clock="wall" if waits else "cpu",
        complexity=found.complexity,
        alternatives=list(found.alternatives),
        exponent=found.exponent,
        notes=[*notes, found.doubt] if found.doubt and timings else notes,
    )


def _checked_sizes(sizes: Iterable[int]) -> list[int]:
    given = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    for size in given:
        if type(size) is not int or not 0 < size < 10**30:
            raise InvalidRequest(f"a size cannot be {size!r}; give whole numbers above 0")
    if not 3 <= len(set(given)) <= _MAX_SIZES:
        raise InvalidRequest(
            f"growth needs from 3 to {_MAX_SIZES} different sizes, not {len(set(given))}; "
            "give some such as 1000,4000,16000,64000"
        )
    return sorted(set(given))


def _applied(call: str) -> tuple[str, list[str]]:
    """The expression to time, and a note if it seems to ignore the size."""
    tree = ast.parse(call, mode="eval").body
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if isinstance(tree, ast.Lambda) or all(part.isidentifier() for part in call.split(".")):
        return f"({call})(data)", []
    if names & {"n", "data"}:
        return call, []
    if isinstance(tree, ast.Subscript | ast.Attribute):  # such as `sorters["quick"]`
        return f"({call})(data)", []
    return call, [f"the call uses neither n nor data; if it gives a function, write {call}(data)"]


def _expression(what: str, text: str) -> str:
    try:
        return ast.unparse(ast.parse(text.strip(), mode="eval"))
    except (SyntaxError, ValueError, AttributeError, RecursionError):
        raise InvalidRequest(f"the {what} cannot be {text!r}; give a Python expression") from None
