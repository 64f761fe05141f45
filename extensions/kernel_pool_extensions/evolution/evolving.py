"""`evolve`: a whole search, from its files to a winner that is proposed as a modification."""

import contextlib
import hashlib
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_pool import InvalidRequest, Policy, Pool
from kernel_pool.sdk import did_you_mean, in_thread, mask, require_extra, run_async
from kernel_pool.sdk.project import cores, default_policy

from .. import texts
from ..changes.modification import Level
from ..changes.workspace import Workspace
from ..diffs import unified
from ..model import Model, fenced, required
from ..verifier import Verifier
from ..versions.schema import root_for
from ..worktree import Snapshot, StrPath
from . import measuring
from .attempts import Attempt, Runs
from .confirming import Confirmation
from .measuring import Baseline, Scorer
from .program import Program
from .results import Evolution
from .runner import AnyRunner, Kind, Layout, Runner, on_a_cluster
from .searching import Plan, Search
from .strategies import NEED_PYTHON, STRATEGIES, Advice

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
        scorer, held_out, baseline = await self._scorers(runner, patience)
        earlier = []
        if bounds.resume:
            self._number, baseline, earlier = self._runs.latest(problem.digest)
            await measuring.originals(scorer, problem.program, baseline.seeds, patience)
        else:
            self._number = self._runs.begin(problem.digest, baseline)
        limit = bounds.timeout or min(baseline.limit, patience)
        advice = problem.model and Advice(
            problem.model, problem.model.budget(), secrets, self._goal(secrets), ()
        )
        plan = Plan(
            problem.program,
            scorer,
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
        decision = await Confirmation(plan, held_out, max(seconds / 2, 10), patience).decide(
            search.leaderboard
        )
        self._unsaved += [each for each in search.attempts if "finalist" in each.trail]
        code = decision.code if decision.verdict.ok else problem.program.code
        records = [(each.number, each.score or 0) for each in search.leaderboard.records]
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

    async def _scorers(
        self, runner: AnyRunner, limit: float
    ) -> tuple[Scorer, Scorer | None, Baseline]:
        problem, program, layout = self._problem, self._problem.program, self._problem.layout
        scorer, *others = (Scorer(layout.kind, each, runner) for each in layout.judges)
        for each in others:  # so that a fault in it shows before the search, not after
            await measuring.originals(each, program, [0], limit)
        if layout.kind == "tests":
            [found] = await measuring.originals(scorer, program, [0], limit)
            if all(found.tests.values()):
                raise InvalidRequest(
                    f"no test in {scorer.file} fails, so none can tell a better program; "
                    "give an evaluator or a benchmark"
                )
            rest = Scorer("tests", scorer.file, runner)
            if not others and measuring.hold_out_tests(scorer, rest, found.tests):
                others = [rest]
        baseline = await measuring.measured(scorer, program, problem.seed, limit)
        return scorer, others[0] if others else None, baseline

    def _goal(self, secrets: Sequence[str]) -> str:
        """Tell the model what the score is. It is shown no tests, since some are held out."""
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
        leaderboard, budget = self._search.leaderboard, self._bounds.seconds
        spent = f"{now - self._began:.0f}" + ("" if math.isinf(budget) else f" of {budget:g}")
        best = f"best {leaderboard.population[0].score:.6g}, after {len(leaderboard.records)} gains"
        self._report(f"{spent} s, {attempt.number:,} attempts, {best}")


def evolve(
    program: StrPath,
    *,
    evaluator: StrPath | None = None,
    benchmark: StrPath | None = None,
    tests: StrPath | None = None,
    holdout: StrPath | None = None,
    strategy: str = "auto",
    seed: int = 0,
    budget: float | None = None,
    attempts: int | None = None,
    timeout: float | None = None,
    resume: bool = False,
    level: Level | None = None,
    model: Model | bool = True,
    workspace: Workspace | None = None,
    scheduler: str | None = None,
    on_progress: Callable[[str], object] | None = None,
) -> Evolution:
    """Search for a version of the file `program` that is fitter by an `evaluator`, a `benchmark`
    or `tests`. Beside one of the first two, `tests` are those that validate the winner.

    It goes on for `budget` seconds, or `attempts`, or with neither for a minute. `timeout` is for
    one run of a candidate. It runs under the policy of the `workspace`, here or on the
    workers of a Dask `scheduler`, and changes no file.
    """
    if not isinstance(workspace, Workspace | None):
        raise InvalidRequest(f"workspace must be a Workspace, not {type(workspace).__name__}")
    if scheduler is not None:
        require_extra("dask", "--scheduler", "distributed")
    path = _file(program, "program")
    workspace = workspace or Workspace(project_of(path))
    kind, judges = _judges(path, evaluator, benchmark, tests, holdout)
    draft = workspace._draft()
    code = draft.text(name := draft.name(path))
    file = draft.file(name)
    assert file
    subject = Program(name, code)
    layout = Layout.of(kind, path, texts.Saved.of(file.data, name), judges)
    seed = _number("seed", seed, int, -1) or 0
    problem = Problem(subject, layout, seed, *_strategies(strategy, subject, model))
    inside = [each for each in judges if each.is_relative_to(workspace.root)]
    gate = None if tests is None else [draft.name(_file(tests, "tests"))]
    protected = {
        each: found.digest for each in map(draft.name, inside) if (found := draft.file(each))
    }
    terms = workspace._terms(level=level, tests=gate, protected=protected)
    seconds = _number("budget", budget, int | float) or (math.inf if attempts else 60)
    most, limit = _number("attempts", attempts, int), _number("timeout", timeout, int | float)
    bounds = Bounds(seconds, most or math.inf, limit, bool(resume))
    result = _searched(problem, bounds, workspace, scheduler, on_progress)
    if result.improved:
        draft.put_text(name, result.code)
        said = f"Evolve {name}: {result.fitness}".partition(" over ")[0]
        # It is the program that was named, though it may lie among tests.
        terms = terms.but(scope=terms.scope.model_copy(update={"allow_tests": True}))
        result._modification = workspace._add(
            said, draft.changes(), terms, *result.verdict.evidence
        )
    return result


def project_of(program: Path) -> Path:
    here, home = Path.cwd(), Path.home().resolve()
    is_here = program.is_relative_to(root := root_for(here)) and not home.is_relative_to(root)
    return root if is_here else root_for(program.parent)


def _searched(
    problem: Problem,
    bounds: Bounds,
    workspace: Workspace,
    scheduler: str | None,
    on_progress: Callable[[str], object] | None,
) -> Evolution:
    policy, pool = workspace._given, workspace._pool
    if not (policy or pool):
        policy = default_policy(cores())
    runs = Runs(workspace._history.database)
    layout, granted = problem.layout, policy or (pool and pool.policy) or Policy()
    with (
        Snapshot(layout.top).on_the_host(policy=granted) as top,
        contextlib.nullcontext(pool) if pool else Pool(policy, warm=0) as chosen,
    ):
        return run_async(
            chosen,
            lambda live, put: Run(problem, bounds, runs, put).run(
                Verifier(live, policy), top, scheduler
            ),
            on_progress,
        )


def _file(path: object, what: str) -> Path:
    if not isinstance(path, str | Path) or "\0" in str(path) or not Path(path).is_file():
        raise InvalidRequest(f"the {what} {path!s:.200} is not a file; correct its name")
    return Path(path).resolve()


def _judges(
    program: Path, evaluator: Any, benchmark: Any, tests: Any, holdout: Any
) -> tuple[Kind, dict[Path, str]]:
    given: dict[Kind, Any] = {"evaluator": evaluator, "benchmark": benchmark, "tests": tests}
    kinds: list[Kind] = [kind for kind, path in given.items() if path is not None]
    if not kinds or (evaluator and benchmark):
        raise InvalidRequest("give one measure of fitness: --evaluator, --benchmark or --test")
    kind, found = kinds[0], {}
    for path in (_file(each, kind) for each in (given[kind], holdout) if each is not None):
        if path == program or path in found or path.suffix != ".py":
            raise InvalidRequest(f"{path.name} cannot score the program; give a separate .py file")
        found[path] = text = texts.read_source(path)
        if kind == "evaluator" and not re.search(r"\bevaluate\b|import \*", text):
            raise InvalidRequest(f"{path.name} has no evaluate(program_path); define it")
    return kind, found


def _strategies(name: object, program: Program, model: Any) -> tuple[list[str], Model | None]:
    if not isinstance(name, str) or name not in (known := ["auto", *STRATEGIES]):
        raise InvalidRequest(
            f"there is no strategy {name!r:.80}{did_you_mean(str(name), ['auto', *STRATEGIES])}; "
            "`kpool evolve strategies` lists them"
        )
    names = known[1:] if name == "auto" else [name]
    if not program.is_python:
        names = [each for each in names if STRATEGIES[each] not in NEED_PYTHON]
    chosen = None
    if "llm" in names and model is not False:
        given = None if model is True else model
        is_needed = names == ["llm"] or given is not None
        chosen = required(given, "the strategy llm") if is_needed else Model.configured()
    if not (names := [each for each in names if chosen or each != "llm"]):
        raise InvalidRequest(
            f"the strategy {name} cannot change {program.name}; use llm, and set a model"
        )
    return names, chosen


def _number(name: str, value: Any, kinds: Any, above: int = 0) -> Any:
    is_number = isinstance(value, kinds) and not isinstance(value, bool)
    if value is not None and not (is_number and above < value < 1 << 62):
        kind = "whole number" if kinds is int else "number"
        raise InvalidRequest(f"{name} is {value!r:.80}; give a {kind} above {above}")
    return value
