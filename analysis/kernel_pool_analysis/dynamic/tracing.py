"""Has the tracers of `inside/` measure cells and programs, and checks what they report."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kernel_pool import AsyncSession, CellError, Result, sdk

from .subject import Show

INSIDE = f"{__package__}.inside"
DISPLACED = "a debugger, another tracer or a RecursionError stopped the tracing"
_UNSAVED = "the program ended before it could save them"

LineNumber = Annotated[int, Field(gt=-(1 << 24), lt=1 << 24)]
Amount = Annotated[float, Field(ge=0, lt=1e15)]
_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Name = Annotated[str, Field(max_length=4096)]
_Source = Annotated[str, Field(max_length=4 << 20)]


class TracedUnit(BaseModel):
    """A file or a cell, as `inside/stopwatch.py` reports it."""

    file: _Name | None
    cell: LineNumber | None
    offset: LineNumber
    source: _Source
    shown: _Source
    arcs: list[tuple[LineNumber, LineNumber]]
    functions: list[tuple[str, LineNumber, _Count, Amount, Amount]] = []
    lines: list[tuple[LineNumber, _Count, Amount]] = []
    allocations: list[tuple[LineNumber, Amount]] = []


class TracedMemory(BaseModel):
    peak: Amount
    complete: bool


class Trace(BaseModel):
    """What a tracer reports. With no `units`, nothing was measured."""

    units: Annotated[list[TracedUnit], Field(max_length=20_000)] | None = None
    memory: TracedMemory | None = None
    displaced: bool = False
    cell: int | None = None
    """The number of the last cell that was measured."""
    error: CellError | None = None
    status: Annotated[int, Field(ge=-255, le=255)] | None = None
    """How a program's process ended."""
    runner: Literal["pytest", "unittest"] | None = None
    finished: bool = False
    tests: list[tuple[str, Literal["passed", "failed", "error", "skipped"], _Name]] = []


async def arm(
    session: AsyncSession,
    root: Path | None,
    number: int,
    code: str,
    measure: frozenset[str],
    *,
    adds_up: bool,
    patience: int | None = None,
) -> None:
    """Have the next cell measured. With `adds_up`, its data joins that of the cells before."""
    how = {"number": number, "mark": code[:200], "patience": patience, "adds_up": adds_up}
    how |= {"timed": "time" in measure, "memory": "memory" in measure}
    await (await sdk.load(session, INSIDE)).call("cells.arm", root, how)


async def trace_of_cells(session: AsyncSession) -> Trace:
    return await (await sdk.load(session, INSIDE)).call("cells.report", shape=Trace)


async def run_program(
    session: AsyncSession, code: str, order: dict[str, Any], stdin: str | None, show: Show | None
) -> tuple[Result, Trace | sdk.NoAnswer]:
    """Run a script or a test suite as one cell. Hooks and the audit see `code`, its source."""
    inside = await sdk.load(session, INSIDE)

    async def launcher(lent: AsyncSession, source: str) -> str:
        await (await sdk.load(lent, INSIDE)).call("program.prepare", {**order, "source": source})
        return f"{inside.expression('program.run')}()"

    result = await sdk.run_through(session, code, launcher, stdin=stdin, on_output=show)
    if result.status == "rejected" or result.state_lost:
        why = "its kernel was killed" if result.state_lost else "it did not run"
        return result, sdk.NoAnswer(why)
    try:
        trace = await inside.call("program.report", shape=Trace)
    except sdk.NoAnswer as error:
        return _as_it_ended(result, Trace()), error
    return _as_it_ended(result, trace), sdk.NoAnswer(_UNSAVED) if trace.units is None else trace


def _as_it_ended(result: Result, trace: Trace) -> Result:
    """Add the program's failing line and exit code to the result, as the kernel lacks them."""
    line = trace.error and trace.error.line
    changes: dict[str, Any] = {
        "error": result.error and result.error.model_copy(update={"line": line}),
        "message": result.message.removesuffix(". Its state is kept"),
    }
    if result.status == "error" and (status := trace.status):
        changes["exit_code"] = status if status > 0 else 128 - status
        if status < 0:
            changes |= {"status": "crashed", "error": None}
            changes["message"] = f"the program was ended by signal {-status}"
    return result.model_copy(update=changes)
