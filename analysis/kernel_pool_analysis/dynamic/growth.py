"""`profile_growth`: how the time of a call grows with the size of its input."""

import ast
import os
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from kernel_pool import AsyncPool, InvalidRequest, Policy, Result, sdk

from . import probe
from .fitting import fit
from .models import Growth, Point
from .subject import Show, in_pool, load, shared

_MAX_SIZES = 100


class _Timing(BaseModel):
    cpu: probe.Amount
    wall: probe.Amount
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
        raise InvalidRequest(f"growth is measured only in Python, not {subject.language.name}")
    build, timed = _expression("input", input), _expression("call", call)
    timed, notes = _applied(timed)
    functions = f"lambda n: ({build}), lambda n, data: ({timed})"
    timings: list[_Timing] = []

    async def run(pool: AsyncPool, _: Show) -> Result:
        async with await subject.open(pool) as session:
            inside = await sdk.load(session, probe.INSIDE)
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

    result = in_pool(subject.policy, hooks, audit, run)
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
