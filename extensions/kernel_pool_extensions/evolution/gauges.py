"""The three kinds of fitness. Higher is better, and what hangs or crashes has no score at all."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from kernel_pool.errors import InvalidRequest
from kernel_pool.runner.probes import NoAnswer
from kernel_pool.session import AsyncSession

from .. import search
from ..texts import Saved
from .workers import Forked, Workers

Kind = Literal["evaluator", "benchmark", "tests"]
_Finite = Annotated[float, Field(allow_inf_nan=False, gt=-1e150, lt=1e150)]


class Measured(BaseModel):
    status: Literal["scored", "timed_out", "crashed", "failed"]
    score: _Finite = 0
    seconds: _Finite = 0
    metrics: Annotated[dict[str, _Finite], Field(max_length=100)] = {}
    output: str = ""
    """A digest of what a benchmark printed."""
    tests: dict[str, bool] = {}
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "scored"


@dataclass(frozen=True)
class Layout:
    """The folder of which candidates see a `copy`, and the program in it."""

    top: Path
    copy: Path
    program: Path
    saved: Saved

    def name(self, path: Path) -> str:
        return path.relative_to(self.top).as_posix()


class Gauge:
    """One file that judges. Of a file of tests, it may count only `some`."""

    def __init__(self, kind: Kind, file: Path, layout: Layout, workers: Workers) -> None:
        self.kind, self.file, self._layout, self.workers = kind, file, layout, workers
        self.some: frozenset[str] | None = None
        self.pardoned: list[dict[str, float]] = []
        """The metrics that the evaluator gives to programs that crash."""
        self._originals: dict[int, Measured] = {}

    async def original(self, code: str, seed: int, limit: float) -> Measured:
        """Always anew. Candidates with the same seed are then held to what it did."""
        found = await self._run(code, seed, limit)
        if found.ok:
            self._originals[seed] = found
        return self._counted(found, found)

    async def measure(self, code: str, seed: int, limit: float) -> Measured:
        found, before = await self._run(code, seed, limit), self._originals.get(seed)
        if not found.ok:
            return found
        if found.metrics in self.pardoned:
            return Measured(status="failed", detail="it scores just as a program that crashes does")
        if before and found.output != before.output:
            return Measured(status="failed", detail="the benchmark prints something else with it")
        return self._counted(found, before or found)

    def _counted(self, found: Measured, before: Measured) -> Measured:
        if self.kind != "tests" or not found.ok:
            return found
        names = [name for name in before.tests if self.some is None or name in self.some]
        for name in (each for each in names if before.tests[each] and not found.tests.get(each)):
            return Measured(status="failed", detail=f"it breaks {name}")
        count = sum(found.tests.get(name, False) for name in names)
        scores = {"score": count / max(len(names), 1), "metrics": {"tests passed": count}}
        return found.model_copy(update=scores)

    async def _run(self, code: str, seed: int, limit: float) -> Measured:
        if self.kind == "tests":
            async with self.workers.worker() as worker:
                return await self._by_tests(worker, code, limit)
        try:
            data = self._layout.saved.encoded(code)
        except InvalidRequest as error:
            return Measured(status="failed", detail=str(error))
        layout = self._layout
        here = Path.cwd() if self.file.is_relative_to(Path.cwd()) else self.file.parent
        start = here if here.is_relative_to(layout.top) else self.file.parent
        order = {"kind": self.kind, "top": str(layout.copy), "start": layout.name(start)}
        order |= {"program": layout.name(layout.program), "judge": layout.name(self.file)}
        return _read(
            await self.workers.measure({**order, "data": data, "seed": seed}, limit), limit
        )

    async def _by_tests(self, worker: AsyncSession, code: str, limit: float) -> Measured:
        program, tests = (self._layout.name(each) for each in (self._layout.program, self.file))
        began = time.monotonic()
        try:
            async with worker._trial(offline=False, needed=[program]) as trial:
                ran = await search.run_tests(trial, program, code, tests, limit)
        except NoAnswer as error:
            return Measured(status="crashed", detail=str(error))
        for each in ran.failures:
            if each.status == "hung" or each.error == "Crashed" or each.name == tests:
                status = "timed_out" if each.status == "hung" else "crashed"
                return Measured(status=status, detail=f"{each.name}: {each.error} {each.message}")
        found = {e.name: e.status == "passed" for e in ran.tests if e.status != "skipped"}
        return Measured(status="scored", tests=found, seconds=time.monotonic() - began)


def _read(forked: Forked, limit: float) -> Measured:
    if (ended := forked.ended) is None:
        return Measured(status="timed_out", detail=f"it ran for over {limit:.3g} s")
    with contextlib.suppress(ValidationError):
        return Measured.model_validate_json(forked.answer)
    if isinstance(ended, int):
        ended = f"its process ended with {'signal' if ended < 0 else 'exit code'} {abs(ended)}"
    return Measured(
        status="crashed", detail="its score is out of range" if forked.answer else ended
    )


def layout_of(program: Path, saved: Saved, judges: list[Path]) -> Layout:
    """The folder that holds them all, and the whole of the program's package."""
    start = program.parent
    while (start / "__init__.py").exists() and start != start.parent:
        start = start.parent
    top = Path(os.path.commonpath([start, *(each.parent for each in judges)]))
    if Path.home().resolve().is_relative_to(top):
        raise InvalidRequest(
            f"candidates would see all of {top}, which holds a home folder; "
            f"put {program.name} and what judges it in one folder of their own"
        )
    return Layout(top, top, program, saved)
