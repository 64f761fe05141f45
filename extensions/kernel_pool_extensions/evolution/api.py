"""`evolve`: checks what it is given, and proposes the winner."""

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernel_pool import InvalidRequest, Policy, Pool
from kernel_pool.sdk import did_you_mean, require_extra, run_async
from kernel_pool.sdk.project import cores, defaults_for

from .. import texts
from ..changes.modification import Level
from ..changes.workspace import Workspace
from ..model import Model, required
from ..verifier import Verifier
from ..versions.schema import root_for
from ..worktree import Snapshot, StrPath
from .evolving import Bounds, Problem, Run
from .program import Program
from .results import Evolution
from .runner import Kind, Layout
from .runs import Runs
from .strategies import NEED_PYTHON, STRATEGIES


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
        policy = Policy(**defaults_for(cores()))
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
            raise InvalidRequest(f"{path.name} cannot judge; name a Python file of its own")
        found[path] = text = texts.plain(texts.Saved.of(texts.read_bytes(path), path).text)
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
        raise InvalidRequest(f"only a model can change {program.name} by {name}; allow llm one")
    return names, chosen


def _number(name: str, value: Any, kinds: Any, above: int = 0) -> Any:
    is_number = isinstance(value, kinds) and not isinstance(value, bool)
    if value is not None and not (is_number and above < value < 1 << 62):
        kind = "whole number" if kinds is int else "number"
        raise InvalidRequest(f"{name} is {value!r:.80}; give a {kind} above {above}")
    return value
