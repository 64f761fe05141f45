"""Decides whether a search has a winner, on measurements that the search never saw."""

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from kernel_pool.sdk import in_thread

from ..verifier import Evidence, Verdict
from .attempts import Attempt
from .measuring import Scorer, learn_failure_scores, seeds_for
from .runner import Measured
from .searching import Leaderboard, Plan, why_refused

_LOOKS = (3, 8, 24, 72, 216)  # pairs of runs; the first is enough only if they do not vary
_LEVEL = 0.002  # for each look at each of three finalists, so at most 2.4% in all
_ROUNDING, _LEAST_SPEED = 1e-9, 0.03  # the least gain that counts, as a share of the score
_FINALISTS, _CHOOSING_SEEDS = 6, 12  # with noise, so many leaders are ranked on so many new seeds
_TRIED = 3  # of those, compared with the original


def chance(gains: Sequence[float]) -> float:
    """The chance of so high a mean if there were no gain, by Student's paired, one-sided test."""
    mean, spread = statistics.fmean(gains), statistics.stdev(gains)
    if not spread:
        return float(mean <= 0)
    freedom = len(gains) - 1
    angle = math.atan(mean / spread * math.sqrt(len(gains) / freedom))
    # The finite series for a whole number of degrees of freedom.
    is_odd = freedom % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = total * math.sin(angle)
    return (1 - ((angle + within) * 2 / math.pi if is_odd else within)) / 2


class Comparison(BaseModel):
    """The original and a candidate, run in turn with the same seeds."""

    model_config = ConfigDict(frozen=True)

    before: float
    after: float
    runs: int
    p: float | None
    """The chance of such a gain from noise alone. None if the scores did not vary."""
    metrics: dict[str, tuple[float, float]]

    def __str__(self) -> str:
        noise = "" if self.p is None else f" over {self.runs} runs, p = {self.p:.1g}"
        digits = next(
            (n for n in range(4, 12) if f"{self.before:.{n}g}" != f"{self.after:.{n}g}"), 4
        )
        return f"{self.before:.{digits}g} to {self.after:.{digits}g}{noise}"


@dataclass(frozen=True)
class Decision:
    code: str
    verdict: Verdict
    fitness: Comparison | None = None
    held_out: Comparison | None = None


class _Lost(Exception):
    """The candidate hung, crashed or failed."""


class Confirmation:
    """Measures the leaders again, and names a winner only if its gain is more than noise.

    It takes about `seconds`, or longer if the minimum number of runs needs that.
    """

    def __init__(
        self, plan: Plan, held_out: Scorer | None, seconds: float, patience: float
    ) -> None:
        self._plan, self._held_out, self._patience = plan, held_out, patience
        self._began, self._seconds = time.monotonic(), seconds
        self._limit = min(3 * plan.limit + 2, patience)

    async def decide(self, leaderboard: Leaderboard) -> Decision:
        await self._plan.scorer.runner.renew()  # nothing that a candidate did can linger
        decision = None
        for index, attempt in enumerate(await self._finalists(leaderboard)):
            if decision and (decision.verdict.ok or self._is_past(1)):
                break
            attempt._become("finalist")
            latest = await self._judge(await self._polished(attempt), index)
            attempt._become(
                "confirmed" if latest.verdict.ok else "rejected", latest.verdict.summary
            )
            decision = latest if latest.verdict.ok else decision or latest
        none = Evidence("fitness", False, "no candidate scored above the original")
        return decision or Decision(self._plan.program.code, Verdict(evidence=[none]))

    def _is_past(self, share: float) -> bool:
        return time.monotonic() - self._began > self._seconds * share

    async def _finalists(self, leaderboard: Leaderboard) -> list[Attempt]:
        """Choose the attempts to compare with the original.

        If scores are noisy, the leaders may only be lucky, so they are ranked on new seeds. If not,
        the best comes first, then earlier records, which have had less time to overfit.
        """
        plan, records = self._plan, leaderboard.records
        if len(plan.baseline.seeds) == 1 or len(records) < 2:
            ranks = dict.fromkeys((len(records) - 1, (len(records) - 1) // 2, len(records) // 5))
            return [records[each] for each in ranks if records]
        ahead = [each for each in leaderboard.leaders if (each.score or 0) > plan.baseline.score]
        totals = {each.number: 0.0 for each in ahead[:_FINALISTS]}
        for seed in seeds_for(plan.seed, "choosing", _CHOOSING_SEEDS):
            if self._is_past(0.25):
                break
            await plan.scorer.original(plan.program.code, seed, self._patience)
            left = [each for each in ahead if each.number in totals]
            codes = (plan.program.patched(each.patch) for each in left)
            runs = (plan.scorer.measure(code, seed, self._limit) for code in codes)
            for each, found in zip(left, await asyncio.gather(*runs), strict=True):
                totals[each.number] += found.score if found.ok else float("-inf")
        ranked = sorted((e for e in ahead if e.number in totals), key=lambda e: -totals[e.number])
        return ranked[:_TRIED]

    async def _polished(self, attempt: Attempt) -> str:
        """The attempt's code without the changes that its score does not need."""
        plan, patch = self._plan, attempt.patch

        async def score(code: str) -> float:
            runs = (plan.scorer.measure(code, seed, self._limit) for seed in plan.baseline.seeds)
            found = await asyncio.gather(*runs)
            return statistics.fmean(e.score if e.ok else float("-inf") for e in found)

        bar = attempt.score or 0
        if plan.baseline.jitter and patch[1:]:  # its own score was a lucky one
            bar = await score(plan.program.patched(patch))
            bar -= plan.baseline.jitter * (
                bar / plan.baseline.score if plan.scorer.kind == "benchmark" else 0.5
            )
        for change in attempt.patch:
            code = plan.program.patched(fewer := [each for each in patch if each is not change])
            if (
                fewer
                and not (self._is_past(0.6) or plan.program.fault(code))
                and await score(code) >= bar
            ):
                patch = fewer
        return plan.program.patched(patch)

    async def _judge(self, code: str, index: int) -> Decision:
        plan = self._plan
        if fault := await in_thread(why_refused, plan.program, code):
            return Decision(code, Verdict(evidence=[Evidence("security", False, fault)]))
        fitness, evidence = await self._compared(plan.scorer, code, "fitness", index)
        verdict, held_out = Verdict(evidence=[evidence]), None
        if not verdict.ok:
            return Decision(code, verdict, fitness)
        if self._held_out:
            held_out, evidence = await self._compared(self._held_out, code, "held-out", index)
        elif plan.baseline.has_new_cases:
            held_out = fitness
            evidence = Evidence("held-out", True, "those runs had cases that the search never saw")
        else:
            evidence = Evidence(
                "held-out", None, "no cases were held out, which --holdout would do"
            )
        return Decision(code, verdict.plus(evidence), fitness, held_out)

    async def _compared(
        self, scorer: Scorer, code: str, kind: str, index: int
    ) -> tuple[Comparison | None, Evidence]:
        pairs: list[tuple[Measured, Measured]] = []
        seeds = seeds_for(self._plan.seed, f"{kind} {index}", _LOOKS[-1])
        what = "on held-out cases its score goes" if kind == "held-out" else "its score goes"
        try:
            for look in _LOOKS:
                for seed in seeds[len(pairs) : look]:
                    if len(pairs) < _LOOKS[1] or not self._is_past(1):
                        pairs += await self._pair(scorer, code, seed, pairs)
                if len(pairs) > 1 and self._is_settled(scorer, found := _comparison(pairs)):
                    break
        except _Lost as lost:
            return None, Evidence(kind, False, f"when it ran again, by {scorer.file}, {lost}")
        if len(pairs) < 2:
            return None, Evidence(kind, False, f"the original gets no score from {scorer.file}")
        if (found := _comparison(pairs)).before == found.after == 1 and scorer.kind == "tests":
            return found, Evidence(kind, None, "the held-out tests still pass, but none had failed")
        if _is_a_gain(scorer, found):
            return found, Evidence(kind, True, f"{what} from {found}")
        return found, Evidence(kind, False, f"{what} from {found}, which is no gain beyond noise")

    def _is_settled(self, scorer: Scorer, found: Comparison) -> bool:
        if found.p is None or found.runs < _LOOKS[1]:
            return found.p is None
        return _is_a_gain(scorer, found) or found.p > 0.9 or self._is_past(1)

    async def _pair(
        self, scorer: Scorer, code: str, seed: int, earlier: Sequence[object]
    ) -> list[tuple[Measured, Measured]]:
        program = self._plan.program
        before = await scorer.original(program.code, seed, self._patience)
        if not before.ok:
            return []
        limit = max(self._limit, 5 * before.seconds + 2)
        if not earlier and scorer is self._held_out:
            await learn_failure_scores(
                scorer, program, before.score, seed, 5 * before.seconds + 0.3
            )
            before = (
                await scorer.original(program.code, seed, self._patience)
                if scorer.watches
                else before
            )
        if not (after := await scorer.measure(code, seed, limit)).ok:
            raise _Lost(f"it {after.status.replace('_', ' ')}: {after.detail:.200}")
        return [(before, after)]


def _comparison(pairs: Sequence[tuple[Measured, Measured]]) -> Comparison:
    sides, metrics = [*zip(*pairs, strict=True)], {}
    for name in pairs[0][0].metrics:
        with contextlib.suppress(KeyError):
            one, other = (statistics.fmean(each.metrics[name] for each in side) for side in sides)
            metrics[name] = one, other
    before, after = (statistics.fmean(each.score for each in side) for side in sides)
    varies = len({(one.score, other.score) for one, other in pairs}) > 1
    p = chance([other.score - one.score for one, other in pairs]) if varies else None
    return Comparison(before=before, after=after, runs=len(pairs), p=p, metrics=metrics)


def _is_a_gain(scorer: Scorer, found: Comparison) -> bool:
    least = abs(found.before) * (_LEAST_SPEED if scorer.kind == "benchmark" else _ROUNDING)
    return found.after - found.before > least and (found.p or 0) < _LEVEL
