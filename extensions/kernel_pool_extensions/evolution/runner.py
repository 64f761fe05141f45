"""Scores one version of the program with one judging file, here or on a Dask cluster."""

import asyncio
import contextlib
import functools
import math
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, Field, ValidationError

from kernel_pool import AsyncPool, AsyncSession, InvalidRequest, Policy, sdk
from kernel_pool.sdk.project import Program

from .. import search
from ..texts import Saved

_INSIDE = f"{__package__}.inside.scoring"
_NOISY = {"antigravity", "this"}  # to import them is to run them
_GRACE = 3  # seconds

Kind = Literal["evaluator", "benchmark", "tests"]
_Finite = Annotated[float, Field(allow_inf_nan=False, gt=-1e150, lt=1e150)]


class Forked(BaseModel):
    answer: Any = None
    ended: int | str | None = None
    """The fork's exit code, or what became of its worker. None if the time was up."""
    clean: bool = False


class Workers:
    """Sessions that wait with the libraries loaded, and give each candidate a fork.

    Each has a sandbox to itself, so a candidate shares its limits with no other.
    """

    def __init__(self, pool: AsyncPool, policy: Policy, count: int, codes: Sequence[str]) -> None:
        """Workers preload the modules that `codes` import, where those are safe to fork."""
        self._pool, self._policy, self._codes = pool, policy, codes
        named = re.findall(r"(?m)^(?:import|from) +([\w.]+)", "\n".join(codes))
        standard = sys.stdlib_module_names - _NOISY
        self._modules = [name for name in named if name.partition(".")[0] in standard]
        self._idle: list[AsyncSession] = []
        self._free = asyncio.Semaphore(count)

    async def measure(self, order: dict[str, Any], limit: float) -> Forked:
        """Measure a candidate. Close the worker if it does not answer or is left unclean."""
        async with self.worker() as worker:
            running = asyncio.create_task(_measured(worker, order, limit))
            found = Forked()
            try:
                await asyncio.wait([running], timeout=limit + _GRACE)
                if running.done():
                    found = running.result()
            finally:
                if not found.clean:
                    running.add_done_callback(lambda task: task.cancelled() or task.exception())
                    await worker.close()
            return found

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator[AsyncSession]:
        async with self._free:
            session = await self._take()
            try:
                yield session
            finally:
                self._idle.append(session)

    async def close(self) -> None:
        """Close the idle workers. Later candidates get new ones."""
        idle, self._idle = self._idle, []
        await asyncio.gather(*(session.close() for session in idle))

    async def _take(self) -> AsyncSession:
        while self._idle:
            session = self._idle.pop()
            if not (session.closed or sdk.Details(session).kernel_died):
                return session
            await session.close()
        session = await Program(self._codes, self._policy).preloaded(self._pool)
        try:
            await session.pin()
            inside = await sdk.load(session, _INSIDE)
            await inside.call("preload", self._modules)
            if self._policy.workdir:  # which only tests need
                await search.preload(session)
            else:
                has_mounts = sdk.Details(session).sandbox not in ("process", "none")
                await inside.call("note_clean_state", has_mounts)
        except BaseException:
            await session.close()
            raise
        return session


async def _measured(worker: AsyncSession, order: dict[str, Any], limit: float) -> Forked:
    try:
        inside = await sdk.load(worker, _INSIDE)
        return await inside.call("run", order, limit, shape=Forked, timeout=math.inf)
    except sdk.NoAnswer as error:
        return Forked(ended=str(error))


class Measured(BaseModel):
    status: Literal["scored", "timed_out", "crashed", "failed"]
    score: _Finite = 0
    seconds: _Finite = 0
    metrics: Annotated[dict[str, _Finite], Field(max_length=100)] = {}
    output: str = ""
    """A digest of what a benchmark printed."""
    tests: dict[str, bool] = {}
    faults: dict[Literal["timed_out", "crashed"], int] = {}
    """How many hangs and crashes of the program the evaluator caught."""
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "scored"


@dataclass(frozen=True)
class Layout:
    """Where a search's files are. Names are relative to `top`, of which candidates see a copy."""

    kind: Kind
    top: Path
    program: str
    saved: Saved
    judges: dict[str, str]
    """The file that gives the fitness, and then any held-out one, each with its text."""
    start: str
    """The folder that the judges run in."""

    @classmethod
    def of(cls, kind: Kind, program: Path, saved: Saved, judges: dict[Path, str]) -> "Layout":
        """Choose a top folder that holds the judges, and the whole of the program's package."""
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
class Job:
    judge: str
    code: str
    seed: int
    limit: float
    watch: bool
    """Whether to trace the program for exceptions that the evaluator catches."""


class AnyRunner(Protocol):
    width: int
    """How many jobs run at once."""

    async def run(self, job: Job) -> Measured: ...

    async def renew(self) -> None:
        """Give later jobs new sandboxes, all on one machine."""


class Runner:
    def __init__(
        self, layout: Layout, copy: Path, pool: AsyncPool, policy: Policy, width: int
    ) -> None:
        self._layout, self._copy, self.width = layout, copy, width
        codes = [*layout.judges.values(), layout.saved.text]
        opened = {"read": (*policy.read, copy), "workdir": copy if layout.kind == "tests" else None}
        self._workers = Workers(pool, policy.model_copy(update=opened), width, codes)
        self._secrets = (*sdk.secrets_of(pool), *sdk.secrets_of(policy))

    async def run(self, job: Job) -> Measured:
        found = await self._measure(job)
        return found.model_copy(update={"detail": sdk.mask(found.detail, self._secrets)})

    async def _measure(self, job: Job) -> Measured:
        layout = self._layout
        if layout.kind == "tests":
            async with self._workers.worker() as worker:
                return await self._by_tests(worker, job)
        try:
            data = layout.saved.encoded(job.code)
        except InvalidRequest as error:
            return Measured(status="failed", detail=str(error))
        order: dict[str, object] = {
            "kind": layout.kind,
            "top": str(self._copy),
            "start": layout.start,
            "data": data.decode("latin-1"),
        }
        order |= {"program": layout.program, "judge": job.judge, "seed": job.seed}
        order["watch"] = job.watch
        return _read(await self._workers.measure(order, job.limit), job.limit)

    async def renew(self) -> None:
        await self._workers.close()

    async def _by_tests(self, worker: AsyncSession, job: Job) -> Measured:
        program, began = self._layout.program, time.monotonic()
        try:
            async with sdk.trial(worker, offline=False) as branch:
                ran = await search.run_tests(branch, program, job.code, job.judge, job.limit)
        except sdk.NoAnswer as error:
            return Measured(status="crashed", detail=str(error))
        for each in ran.failures:
            if each.status == "hung" or each.error == "Crashed" or each.name == job.judge:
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


@dataclass(frozen=True)
class _Order:
    job: Job = field(repr=False)
    is_renewed: bool


class _OnAWorker:
    def __init__(self, layout: Layout, copy: Path, pool: AsyncPool, width: int) -> None:
        self._runner, self._is_renewed = Runner(layout, copy, pool, pool.policy, width), False

    async def __call__(self, order: _Order) -> Measured:
        if order.is_renewed and not self._is_renewed:
            self._is_renewed = True
            await self._runner.renew()
        return await self._runner.run(order.job)


class RemoteRunner:
    def __init__(self, cluster: Any) -> None:
        self._cluster, self.width = cluster, cluster.width
        self._is_renewed = False
        self._last: str | None = None

    async def run(self, job: Job) -> Measured:
        near = self._last if self._is_renewed else None
        try:
            self._last, found = await self._cluster.call(_Order(job, self._is_renewed), near=near)
        except sdk.WorkerLost as error:
            return Measured(status="crashed", detail=str(error))
        return found

    async def renew(self) -> None:
        self._is_renewed = True


@contextlib.asynccontextmanager
async def on_a_cluster(
    address: str, layout: Layout, copy: Path, policy: Policy
) -> AsyncIterator[RemoteRunner]:
    start = functools.partial(_OnAWorker, layout)
    async with sdk.on_cluster(address, copy, policy, start) as cluster:
        yield RemoteRunner(cluster)
