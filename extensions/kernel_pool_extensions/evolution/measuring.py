"""Gives a program its fitness, and measures the original's score, time and noise."""

import ast
import asyncio
import random
import statistics
from collections.abc import Sequence

from pydantic import BaseModel

from kernel_pool import InvalidRequest

from ..edits.source import Function, parse
from .program import Program
from .runner import AnyRunner, Job, Kind, Measured

_SEEDS = 6  # for each candidate, where the score depends on the seed or on chance


class Scorer:
    """Scores programs by one evaluator, benchmark or file of tests. Higher is better.

    A program that hangs or crashes has no score. If `some` is set, only the tests in it count.
    """

    def __init__(self, kind: Kind, file: str, runner: AnyRunner) -> None:
        self.kind, self.file, self.runner = kind, file, runner
        self.some: frozenset[str] | None = None
        self.watches = False
        """Whether candidates are traced for exceptions, as the evaluator would reward a crash."""
        self.failure_scores: set[float] = set()
        """The scores that the evaluator gives to programs whose failure cannot be traced."""
        self._originals: dict[int, Measured] = {}

    async def original(self, code: str, seed: int, limit: float) -> Measured:
        """Measure the original again. Candidates with the same seed must then behave as it did."""
        found = await self.runner.run(Job(self.file, code, seed, limit, self.watches))
        if found.ok:
            self._originals[seed] = found
        return self._counted(found, found)

    async def measure(self, code: str, seed: int, limit: float) -> Measured:
        found, before = (
            await self.runner.run(Job(self.file, code, seed, limit, self.watches)),
            self._originals.get(seed),
        )
        if not found.ok:
            return found
        for kind, count in found.faults.items():
            if count > (before.faults.get(kind, 0) if before else 0):
                return Measured(status=kind, detail="the evaluator caught that, and gave a score")
        if found.score in self.failure_scores:
            return Measured(status="failed", detail="it scores just as a program that fails does")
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


class Baseline(BaseModel):
    seeds: list[int]
    scores: list[float]
    seconds: float
    jitter: float
    """How much the score varies from run to run with one seed."""
    has_new_cases: bool
    """Whether another seed makes the evaluator or the benchmark use other cases."""

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float:
        return statistics.pstdev(self.scores)

    @property
    def limit(self) -> float:
        """How many seconds one run of a candidate may take."""
        return 5 * self.seconds + 0.3


def seeds_for(seed: int, purpose: str, count: int) -> list[int]:
    rng = random.Random(f"{seed} {purpose}")
    return [rng.getrandbits(31) for _ in range(count)]


async def measured(scorer: Scorer, program: Program, seed: int, limit: float) -> Baseline:
    seeds = seeds_for(seed, "search", _SEEDS)
    if scorer.kind == "tests":
        [_, only] = found = await originals(scorer, program, seeds[:1] * 2, limit)
        if found[0].tests != only.tests:
            raise InvalidRequest(f"the tests in {scorer.file} are flaky; make them repeatable")
        return Baseline(
            seeds=seeds[:1],
            scores=[only.score],
            seconds=only.seconds,
            jitter=0,
            has_new_cases=False,
        )
    again, *found = await originals(scorer, program, [seeds[0], *seeds[:3]], limit)
    if len({each.score for each in (again, *found)}) > 1:
        found += await originals(scorer, program, seeds[3:], limit)
    else:
        found = found[:1]
    scores, is_steady = [each.score for each in found], again.score == found[0].score
    if scorer.kind == "benchmark":
        _check_output(scorer, again.output, found[0].output)
    baseline = Baseline(
        seeds=seeds[: len(found)],
        scores=scores,
        seconds=statistics.median(each.seconds for each in found),
        jitter=0 if is_steady else statistics.pstdev(scores),
        has_new_cases=(is_steady and len(found) > 1)
        or (again.output == found[0].output and len({each.output for each in found}) > 1),
    )
    await learn_failure_scores(scorer, program, baseline.score, seeds[0], baseline.limit)
    if scorer.watches:  # the original may raise too, where the evaluator wants it to
        watched = await originals(scorer, program, baseline.seeds, limit)
        baseline.seconds = statistics.median(each.seconds for each in watched)
        baseline.scores = [each.score for each in watched]
    return baseline


async def originals(
    scorer: Scorer, program: Program, seeds: Sequence[int], limit: float
) -> list[Measured]:
    found = await asyncio.gather(*(scorer.original(program.code, each, limit) for each in seeds))
    for each in (each for each in found if not each.ok):
        remedy = "raise --timeout" if each.status == "timed_out" else "mend that first"
        if each.detail.startswith("FileNotFoundError"):
            remedy = "grant what is elsewhere, or what git ignores, with --read"
        raise InvalidRequest(
            f"{program.name}, as it is, gets no score from {scorer.file} "
            f"({each.detail:.300}); {remedy}"
        )
    return found


async def learn_failure_scores(
    scorer: Scorer, program: Program, score: float, seed: int, limit: float
) -> None:
    """Find out whether the evaluator would reward a program that crashes or hangs.

    Many catch every error and give 0, which beats a score below 0. So the evaluator is shown such
    programs. If one would win, candidates are watched for exceptions.
    """
    if scorer.kind != "evaluator" or not program.is_python:
        return
    failing = ["raise RuntimeError", *["__import__('time').sleep(1e6)"] * (score < 0)]
    codes = [f"{failing[0]}\n", *(_each_function_doing(program.code, each) for each in failing)]

    async def winners(watch: bool) -> list[Measured]:
        jobs = (Job(scorer.file, code, seed, limit, watch) for code in codes)
        found = await asyncio.gather(*map(scorer.runner.run, jobs))
        return [each for each in found if each.ok and each.score > score]

    if await winners(False):
        scorer.watches = True
        scorer.failure_scores |= {
            e.score for e in await winners(True) if not any(e.faults.values())
        }


def _each_function_doing(code: str, statement: str) -> str:
    """The code with this statement at the start of each function."""
    tree = parse(code)
    for node in (each for each in ast.walk(tree) if isinstance(each, Function)):
        node.body[:0] = ast.parse(statement).body
    return ast.unparse(tree)


def hold_out_tests(scorer: Scorer, other: Scorer, tests: dict[str, bool]) -> bool:
    """Move a third of the failing and of the passing tests to `other`. Return whether any moved."""
    kinds = ([name for name, passed in tests.items() if passed == each] for each in (False, True))
    other.some = frozenset(name for names in kinds for name in names[1::3])
    scorer.some = frozenset(tests) - other.some
    return bool(other.some)


def _check_output(scorer: Scorer, one: str, other: str) -> None:
    """A benchmark must print its results, or the fastest program is one that does nothing."""
    if not one or one != other:
        fault = "prints something else each time" if one else "prints nothing"
        raise InvalidRequest(
            f"{scorer.file} {fault}, so no candidate's results can be checked; "
            "have it print its results, and no timings"
        )
