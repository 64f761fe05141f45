"""Measures the original, to learn its score, its time and how much of the score is noise."""

import ast
import asyncio
import random
import statistics
from collections.abc import Sequence

from pydantic import BaseModel

from kernel_pool import InvalidRequest

from ..edits.source import Function, parse
from .gauges import Gauge
from .program import Program
from .runner import Measured, Trial

_SEEDS = 6  # for each candidate, where the score depends on the seed or on chance


class Baseline(BaseModel):
    seeds: list[int]
    scores: list[float]
    seconds: float
    jitter: float
    """How much the score varies from run to run with one seed."""
    has_new_cases: bool
    """Another seed gives other cases."""

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float:
        return statistics.pstdev(self.scores)

    @property
    def limit(self) -> float:
        """Seconds for a candidate."""
        return 5 * self.seconds + 0.3


def seeds_for(seed: int, purpose: str, count: int) -> list[int]:
    rng = random.Random(f"{seed} {purpose}")
    return [rng.getrandbits(31) for _ in range(count)]


async def measured(gauge: Gauge, program: Program, seed: int, limit: float) -> Baseline:
    seeds = seeds_for(seed, "search", _SEEDS)
    if gauge.kind == "tests":
        [_, only] = found = await originals(gauge, program, seeds[:1] * 2, limit)
        if found[0].tests != only.tests:
            raise InvalidRequest(f"the tests in {gauge.file} are flaky; make them repeatable")
        return Baseline(
            seeds=seeds[:1],
            scores=[only.score],
            seconds=only.seconds,
            jitter=0,
            has_new_cases=False,
        )
    again, *found = await originals(gauge, program, [seeds[0], *seeds[:3]], limit)
    if len({each.score for each in (again, *found)}) > 1:
        found += await originals(gauge, program, seeds[3:], limit)
    else:
        found = found[:1]
    scores, is_steady = [each.score for each in found], again.score == found[0].score
    if gauge.kind == "benchmark":
        _check_output(gauge, again.output, found[0].output)
    baseline = Baseline(
        seeds=seeds[: len(found)],
        scores=scores,
        seconds=statistics.median(each.seconds for each in found),
        jitter=0 if is_steady else statistics.pstdev(scores),
        has_new_cases=(is_steady and len(found) > 1)
        or (again.output == found[0].output and len({each.output for each in found}) > 1),
    )
    await learn_pardons(gauge, program, baseline.score, seeds[0], baseline.limit)
    if gauge.watches:  # the original may raise too, where the evaluator wants it to
        watched = await originals(gauge, program, baseline.seeds, limit)
        baseline.seconds = statistics.median(each.seconds for each in watched)
        baseline.scores = [each.score for each in watched]
    return baseline


async def originals(
    gauge: Gauge, program: Program, seeds: Sequence[int], limit: float
) -> list[Measured]:
    found = await asyncio.gather(*(gauge.original(program.code, each, limit) for each in seeds))
    for each in (each for each in found if not each.ok):
        remedy = "raise --timeout" if each.status == "timed_out" else "mend that first"
        if each.detail.startswith("FileNotFoundError"):
            remedy = "grant what is elsewhere, or what git ignores, with --read"
        raise InvalidRequest(
            f"{program.name}, as it is, gets no score from {gauge.file} "
            f"({each.detail:.300}); {remedy}"
        )
    return found


async def learn_pardons(
    gauge: Gauge, program: Program, score: float, seed: int, limit: float
) -> None:
    """Many evaluators catch every error and give 0, which beats a score that is below 0. So it is
    shown programs that crash and that hang. If one would win, candidates are watched.
    """
    if gauge.kind != "evaluator" or not program.is_python:
        return
    failing = ["raise RuntimeError", *["__import__('time').sleep(1e6)"] * (score < 0)]
    codes = [f"{failing[0]}\n", *(_spoilt(program.code, each) for each in failing)]

    async def winners(watch: bool) -> list[Measured]:
        trials = (Trial(gauge.file, code, seed, limit, watch) for code in codes)
        found = await asyncio.gather(*map(gauge.runner.run, trials))
        return [each for each in found if each.ok and each.score > score]

    if await winners(False):
        gauge.watches = True
        gauge.pardons |= {e.score for e in await winners(True) if not any(e.faults.values())}


def _spoilt(code: str, statement: str) -> str:
    """Each function begins with the statement."""
    tree = parse(code)
    for node in (each for each in ast.walk(tree) if isinstance(each, Function)):
        node.body[:0] = ast.parse(statement).body
    return ast.unparse(tree)


def hold_out_tests(gauge: Gauge, other: Gauge, tests: dict[str, bool]) -> bool:
    """Gives `other` every third of those that fail, and of those that pass. Says if it got any."""
    kinds = ([name for name, passed in tests.items() if passed == each] for each in (False, True))
    other.some = frozenset(name for names in kinds for name in names[1::3])
    gauge.some = frozenset(tests) - other.some
    return bool(other.some)


def _check_output(gauge: Gauge, one: str, other: str) -> None:
    """Without it, the fastest program is one that does nothing."""
    if not one or one != other:
        fault = "prints something else each time" if one else "prints nothing"
        raise InvalidRequest(
            f"{gauge.file} {fault}, so no candidate's results can be checked; "
            "have it print its results, and no timings"
        )
