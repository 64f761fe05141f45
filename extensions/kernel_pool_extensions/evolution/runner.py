"""Runs one version of the program by one file that judges it."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, Field, ValidationError

from kernel_pool import AsyncPool, AsyncSession, InvalidRequest, Policy, sdk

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
    faults: dict[Literal["timed_out", "crashed"], int] = {}
    """Those that the evaluator caught."""
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "scored"


@dataclass(frozen=True)
class Layout:
    """Files are named from `top`, the folder of which candidates see a copy."""

    kind: Kind
    top: Path
    program: str
    saved: Saved
    judges: dict[str, str]
    """The file that gives the fitness, and then any held-out one, each with its text."""
    start: str
    """The folder that they run in."""

    @classmethod
    def of(cls, kind: Kind, program: Path, saved: Saved, judges: dict[Path, str]) -> "Layout":
        """The top holds them all, and the whole of the program's package."""
        package = program.parent
        while (package / "__init__.py").exists() and package != package.parent:
            package = package.parent
        top = Path(os.path.commonpath([package, *(each.parent for each in judges)]))
        if Path.home().resolve().is_relative_to(top):
            raise InvalidRequest(
                f"candidates would see all of {top}, which holds a home folder; "
                f"put {program.name} and what judges it in one folder of their own"
            )
        first, here = next(iter(judges)), Path.cwd()
        start = here if here.is_relative_to(top) and here in first.parents else first.parent
        name, folder, *named = (e.relative_to(top).as_posix() for e in (program, start, *judges))
        return cls(kind, top, name, saved, dict(zip(named, judges.values(), strict=True)), folder)


@dataclass(frozen=True)
class Trial:
    judge: str
    code: str
    seed: int
    limit: float
    watch: bool
    """For exceptions that leave the program."""


class AnyRunner(Protocol):
    width: int
    """How many trials run at once."""

    async def run(self, trial: Trial) -> Measured: ...

    async def renew(self) -> None:
        """Later trials have new sandboxes, on one machine."""


class Runner:
    def __init__(
        self, layout: Layout, copy: Path, pool: AsyncPool, policy: Policy, width: int
    ) -> None:
        self._layout, self._copy, self.width = layout, copy, width
        codes = [*layout.judges.values(), layout.saved.text]
        opened = {"read": (*policy.read, copy), "workdir": copy if layout.kind == "tests" else None}
        self._workers = Workers(pool, policy.model_copy(update=opened), width, codes)

    async def run(self, trial: Trial) -> Measured:
        layout = self._layout
        if layout.kind == "tests":
            async with self._workers.worker() as worker:
                return await self._by_tests(worker, trial)
        try:
            data = layout.saved.encoded(trial.code)
        except InvalidRequest as error:
            return Measured(status="failed", detail=str(error))
        order: dict[str, object] = {
            "kind": layout.kind,
            "top": str(self._copy),
            "start": layout.start,
            "data": data.decode("latin-1"),
        }
        order |= {"program": layout.program, "judge": trial.judge, "seed": trial.seed}
        order["watch"] = trial.watch
        return _read(await self._workers.measure(order, trial.limit), trial.limit)

    async def renew(self) -> None:
        await self._workers.close()

    async def _by_tests(self, worker: AsyncSession, trial: Trial) -> Measured:
        program, began = self._layout.program, time.monotonic()
        try:
            async with sdk.trial(worker, offline=False, needs=[program]) as branch:
                ran = await search.run_tests(branch, program, trial.code, trial.judge, trial.limit)
        except sdk.NoAnswer as error:
            return Measured(status="crashed", detail=str(error))
        for each in ran.failures:
            if each.status == "hung" or each.error == "Crashed" or each.name == trial.judge:
                status = "timed_out" if each.status == "hung" else "crashed"
                return Measured(status=status, detail=f"{each.name}: {each.error} {each.message}")
        found = {e.name: e.status == "passed" for e in ran.tests if e.status != "skipped"}
        return Measured(status="scored", tests=found, seconds=time.monotonic() - began)


def _read(forked: Forked, limit: float) -> Measured:
    if (ended := forked.ended) is None:
        return Measured(status="timed_out", detail=f"it ran for over {limit:.3g} s")
    with contextlib.suppress(ValidationError):
        return Measured.model_validate(forked.answer)
    if isinstance(ended, int):
        ended = f"its process ended with {'signal' if ended < 0 else 'exit code'} {abs(ended)}"
    return Measured(
        status="crashed", detail="its score is out of range" if forked.answer else ended
    )
