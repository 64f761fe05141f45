"""A whole search: from its files to a winner that is proposed as a modification."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool.sdk import in_thread, mask
from kernel_pool.sdk.project import cores

from ..diffs import unified
from ..model import Model, fenced
from ..verifier import Verifier
from . import baseline as baselines
from .attempts import Attempt
from .baseline import Baseline
from .confirming import Jury
from .gauges import Gauge
from .program import Program
from .results import Evolution
from .runner import AnyRunner, Layout, Runner
from .runs import Runs
from .searching import Plan, Search
from .strategies import Advice

_MOST_WORKERS = 12
_PAUSE = 0.5  # seconds between saves of the attempts, and between lines of progress
_MOST_SHOWN = 8000  # characters of an evaluator or a benchmark that a model sees
_GOALS = {
    "evaluator": "This evaluator gives the score",
    "benchmark": "The score is the speed of this script, whose output must stay the same",
}


@dataclass(frozen=True)
class Problem:
    program: Program
    layout: Layout
    seed: int
    strategies: list[str]
    model: Model | None

    @property
    def digest(self) -> str:
        whole = (
            self.program.name,
            self.program.code,
            self.layout.kind,
            [*self.layout.judges.values()][:1],
        )
        return hashlib.sha256(ascii((whole, self.seed, self.strategies)).encode()).hexdigest()


@dataclass(frozen=True)
class Bounds:
    seconds: float
    attempts: float
    timeout: float | None
    resume: bool


class Run:
    def __init__(
        self, problem: Problem, bounds: Bounds, runs: Runs, report: Callable[[str], None]
    ) -> None:
        self._problem, self._bounds, self._runs, self._report = problem, bounds, runs, report
        self._unsaved: list[Attempt] = []
        self._number, self._began, self._last = 0, 0.0, 0.0

    async def run(self, verifier: Verifier, copy: Path, scheduler: str | None) -> Evolution:
        layout, pool, policy = self._problem.layout, verifier.pool, verifier.policy
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._save)
            if scheduler is None:
                width = max(min(cores(), _MOST_WORKERS, pool.max_sessions // 2), 1)
                runner = Runner(layout, copy, pool, policy, width)
                stack.push_async_callback(runner.renew)
            else:
                from .remote import on_a_cluster

                runner = await stack.enter_async_context(
                    on_a_cluster(scheduler, layout, copy, policy)
                )
            return await self._run(verifier, runner)

    def _save(self) -> None:
        if self._unsaved:
            self._runs.record(self._number, self._unsaved)
        self._unsaved = []

    async def _run(self, verifier: Verifier, runner: AnyRunner) -> Evolution:
        problem, bounds, secrets = self._problem, self._bounds, verifier.secrets
        patience = bounds.timeout or verifier.policy.timeout or 86_400
        self._report(f"measuring {problem.program.name} as it is")
        gauge, held_out, baseline = await self._gauges(runner, patience)
        earlier = []
        if bounds.resume:
            self._number, baseline, earlier = self._runs.latest(problem.digest)
            await baselines.originals(gauge, problem.program, baseline.seeds, patience)
        else:
            self._number = self._runs.begin(problem.digest, baseline)
        limit = bounds.timeout or min(baseline.limit, patience)
        advice = problem.model and Advice(
            problem.model, problem.model.budget(), secrets, self._goal(secrets), ()
        )
        plan = Plan(
            problem.program,
            gauge,
            baseline,
            problem.seed,
            problem.strategies,
            limit,
            advice,
            secrets,
        )
        self._search = search = Search(plan, earlier, self._ended)
        self._began = time.monotonic()
        await search.run(bounds.seconds, len(earlier) + bounds.attempts)
        seconds = time.monotonic() - self._began
        self._report("measuring the best again")
        decision = await Jury(plan, held_out, max(seconds / 2, 10), patience).decide(
            search.standing
        )
        self._unsaved += [each for each in search.attempts if "finalist" in each.trail]
        code = decision.code if decision.verdict.ok else problem.program.code
        records = [(each.number, each.score or 0) for each in search.standing.records]
        return Evolution(
            run=self._number,
            program=problem.program.name,
            seed=problem.seed,
            seconds=seconds,
            code=code,
            diff=await in_thread(unified, problem.program.code, code, problem.program.name),
            verdict=decision.verdict,
            fitness=decision.fitness,
            held_out=decision.held_out,
            progress=[(0, baseline.score), *records],
            attempts=search.attempts,
            notes=search.notes,
        )

    async def _gauges(
        self, runner: AnyRunner, limit: float
    ) -> tuple[Gauge, Gauge | None, Baseline]:
        problem, program, layout = self._problem, self._problem.program, self._problem.layout
        gauge, *others = (Gauge(layout.kind, each, runner) for each in layout.judges)
        for each in others:  # so that a fault in it shows before the search, not after
            await baselines.originals(each, program, [0], limit)
        if layout.kind == "tests":
            [found] = await baselines.originals(gauge, program, [0], limit)
            if all(found.tests.values()):
                raise InvalidRequest(
                    f"no test in {gauge.file} fails, so none can tell a better program; "
                    "give an evaluator or a benchmark"
                )
            rest = Gauge("tests", gauge.file, runner)
            if not others and baselines.hold_out_tests(gauge, rest, found.tests):
                others = [rest]
        baseline = await baselines.measured(gauge, program, problem.seed, limit)
        return gauge, others[0] if others else None, baseline

    def _goal(self, secrets: Sequence[str]) -> str:
        """The model is shown no tests, since some are held out."""
        if (said := _GOALS.get(self._problem.layout.kind)) is None:
            return "The score is the share of its tests that pass, and it has a fault."
        text = mask(next(iter(self._problem.layout.judges.values())), secrets)
        return f"{said}:\n{fenced(text[:_MOST_SHOWN], 'python')}"

    def _ended(self, attempt: Attempt) -> None:
        self._unsaved.append(attempt)
        if (now := time.monotonic()) - self._last < _PAUSE:
            return
        self._save()
        self._last = now
        standing, budget = self._search.standing, self._bounds.seconds
        spent = f"{now - self._began:.0f}" + ("" if math.isinf(budget) else f" of {budget:g}")
        best = f"best {standing.population[0].score:.6g}, after {len(standing.records)} gains"
        self._report(f"{spent} s, {attempt.number:,} attempts, {best}")
