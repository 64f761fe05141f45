"""Sends the code of `inside/` to a kernel, and gives the shapes of what may come back."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kernel_pool import AsyncSession, CellError
from kernel_pool.runner import probes
from kernel_pool.runner.coverage_data import Arc, LineNumber
from kernel_pool.sandboxes.grants import INSIDE
from kernel_pool.sdk.project import sandbox_path

PROBE = f"{probes.SHELL}.kpool_profile"
TRACING = ("arcs", "allocations", "stopwatch")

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
    arcs: list[Arc]
    functions: list[tuple[str, LineNumber, _Count, Amount, Amount]] = []
    lines: list[tuple[LineNumber, _Count, Amount]] = []
    allocations: list[tuple[LineNumber, Amount]] = []


class TracedMemory(BaseModel):
    peak: Amount
    complete: bool


class Trace(BaseModel):
    """With no `units`, nothing was measured."""

    units: Annotated[list[TracedUnit], Field(max_length=20_000)] | None = None
    memory: TracedMemory | None = None
    displaced: bool = False
    cell: int | None = None
    """The last that was measured."""
    error: CellError | None = None
    status: Annotated[int, Field(ge=-255, le=255)] | None = None
    """How a program's process ended."""
    runner: Literal["pytest", "unittest"] | None = None
    finished: bool = False
    tests: list[tuple[str, Literal["passed", "failed", "error", "skipped"], _Name]] = []


@functools.cache
def text_of(module: str) -> str:
    folder = INSIDE / "sdk" if module == "arcs" else Path(__file__).with_name("inside")
    return (folder / f"{module}.py").read_text(encoding="utf-8")


async def install(session: AsyncSession, modules: tuple[str, ...], call: str) -> None:
    """Run the modules and then `call`, in a namespace of their own. Raises NoAnswer."""
    load = "for text in texts: exec(compile(text, '<kpool>', 'exec'), globals())"
    texts = [*map(text_of, modules), call]
    names = f"{{'__name__': 'kpool', 'shell': {probes.SHELL}, 'texts': {texts!r}}}"
    await probes.tell(session, f"exec({load!r}, {names})")


async def install_for_cells(session: AsyncSession, root: Path | None) -> None:
    """With no `root`, the modules in the private working folder are the user's."""
    folder = repr(sandbox_path(root)) if root else "os.path.realpath(shell.starting_dir)"
    await install(session, (*TRACING, "cells"), f"Cells(shell, {folder})")


async def arm(
    session: AsyncSession,
    number: int,
    code: str,
    measure: frozenset[str],
    *,
    adds_up: bool,
    patience: int | None = None,
) -> None:
    """Have the next cell measured. With `adds_up`, its data joins that of the cells before."""
    how: tuple[Any, ...] = "time" in measure, "memory" in measure, patience, adds_up
    await probes.tell(session, f"{PROBE}.arm{(number, code[:200], *how)!r}")


async def trace(session: AsyncSession) -> Trace:
    return await probes.ask(session, f"{PROBE}.report()", Trace)
