"""The loop of a search, and its record of the best candidates and strategies.

An attempt is made from the results of all but the last few before it, in their order, and with
random numbers of its own. So a seed gives the same search on up to 12 cores, resumed or not.
"""

import asyncio
import collections
import contextlib
import inspect
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernel_pool import InvalidRequest
from kernel_pool.sdk import in_thread, mask

from ..model import ModelFailed
from ..verifier import honesty, reading
from .attempts import Attempt
from .measuring import Baseline, Scorer
from .program import Program
from .strategies import NEED_PYTHON, STRATEGIES, Advice, Member, Situation

_SIZE, _MOST_ALIKE = 16, 2
_MEMORY = 0.02  # the weight of a strategy's latest attempt
_FLOOR = 0.2  # of the effort, shared equally

_WINDOW = 12  # attempts that may be under way, whose results a new one does not see
_EXHAUSTED = 500  # attempts in a row with nothing new to run
_LONG = 20_000  # characters, past which an edit would hold up the loop


class Leaderboard:
    def __init__(self, program: Program, baseline: Baseline, strategies: Sequence[str]) -> None:
        self._program = program
        original = Attempt(number=0, strategy="", scores=baseline.scores, score=baseline.score)
        self.leaders = [original]
        """The best attempts, in order. One is never dropped for a worse one."""
        self.population = [Member(program.code, baseline.score)]
        self.records: list[Attempt] = []
        """Each attempt that was the best when it was made."""
        self._pay = dict.fromkeys(strategies, 0.1)

    def choose(self, among: Sequence[str], rng: random.Random) -> str:
        total = sum(self._pay[each] for each in among) or 1
        weights = [_FLOOR / len(among) + (1 - _FLOOR) * self._pay[each] / total for each in among]
        return rng.choices(among, weights)[0]

    def take(self, attempt: Attempt) -> None:
        is_whole = attempt.score is not None and len(attempt.scores) == len(self.leaders[0].scores)
        is_record = is_whole and (attempt.score or 0) > self.population[0].score
        if attempt.strategy in self._pay:
            self._pay[attempt.strategy] += _MEMORY * (is_record - self._pay[attempt.strategy])
        if is_record:
            self.records.append(attempt)
        if is_whole:
            self._admit(attempt, attempt.score or 0)

    def _admit(self, attempt: Attempt, score: float) -> None:
        place = sum(each.score >= score for each in self.population)
        if place < _SIZE and sum(each.score == score for each in self.population) < _MOST_ALIKE:
            self.leaders.insert(place, attempt)
            self.population.insert(place, Member(self._program.patched(attempt.patch), score))
            del self.leaders[_SIZE:], self.population[_SIZE:]


@dataclass(frozen=True)
class Plan:
    program: Program
    scorer: Scorer
    baseline: Baseline
    seed: int
    strategies: Sequence[str]
    limit: float
    """Seconds for one run of a candidate."""
    advice: Advice | None
    secrets: Sequence[str] = ()


class Search:
    def __init__(
        self, plan: Plan, earlier: list[Attempt], ended: Callable[[Attempt], None]
    ) -> None:
        self._plan, self._ended = plan, ended
        self.leaderboard = Leaderboard(plan.program, plan.baseline, plan.strategies)
        self.attempts, self.notes = earlier, list[str]()
        self._names = [*plan.strategies]
        self._seen = {plan.program.digest(plan.program.code), *(each.digest for each in earlier)}
        self._window: collections.deque[tuple[Attempt, asyncio.Future[None] | None]]
        self._size = (
            _WINDOW if plan.scorer.runner.width <= _WINDOW else 2 * plan.scorer.runner.width
        )
        self._window = collections.deque((each, None) for each in earlier[-self._size :])
        self._slow: dict[str, asyncio.Future[str | None]] = {}
        """The async strategies that are at work, by name."""
        self._feedback: list[str] = []
        self._idle = 0
        for each in earlier[: -self._size]:
            self.leaderboard.take(each)

    async def run(self, seconds: float, most: float) -> None:
        """Search for `seconds`, or until there have been `most` attempts in all."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                    await self._loop(most)
        finally:
            running = [task for _, task in self._window if task]
            for task in (*running, *self._slow.values()):
                task.cancel()
            await asyncio.gather(*running, *self._slow.values(), return_exceptions=True)
            while self._window:
                if (attempt := self._window[0][0]).state in ("proposed", "running"):
                    attempt._become("cancelled")
                self._take()

    async def _loop(self, most: float) -> None:
        while True:
            is_open = len(self.attempts) < most and self._idle < _EXHAUSTED and bool(self._names)
            if is_open and len(self._window) < self._size and await self._propose():
                await asyncio.sleep(0)
            elif self._window:
                if task := self._window[0][1]:
                    await asyncio.shield(task)
                self._take()
            elif is_open and self._slow:
                await asyncio.wait(self._slow.values(), return_when=asyncio.FIRST_COMPLETED)
            elif not is_open:
                break
        if self._idle >= _EXHAUSTED:
            self.notes.append(f"it stopped early, after {_EXHAUSTED} attempts with nothing new")

    def _take(self) -> None:
        attempt, _ = self._window.popleft()
        self.leaderboard.take(attempt)
        if attempt.strategy == "llm":
            outcome = attempt.detail if attempt.score is None else f"{attempt.score:.6g}"
            changed = "".join(text for _, _, text in attempt.patch)
            self._feedback.append(f"{attempt.state}: {outcome}. Its lines were:\n{changed:.600}")
        self._ended(attempt)

    async def _propose(self) -> bool:
        """Start a new attempt. Returns False if only slow strategies are left, and none
        is ready.
        """
        plan, number = self._plan, len(self.attempts) + 1
        rng = random.Random(f"{plan.seed} {number}")
        advice = plan.advice and replace(plan.advice, failures=self._feedback)
        now = Situation(tuple(self.leaderboard.population), rng, plan.program, advice)
        name = next((name for name, task in self._slow.items() if task.done()), None)
        while name is None:
            if not (free := [each for each in self._names if each not in self._slow]):
                return False
            if inspect.iscoroutinefunction(
                strategy := STRATEGIES[name := self.leaderboard.choose(free, rng)]
            ):
                if len(free) > 1 or not self._window:  # alone, it waits to hear how it has done
                    self._slow[name], name = asyncio.ensure_future(strategy(now)), None
                else:
                    return False
        attempt = Attempt(number=number, strategy=name)
        code = await self._code(attempt, now)
        self.attempts.append(attempt)
        is_new = code is not None and self._admit(attempt, code)
        self._idle = 0 if is_new else self._idle + 1
        bar = self.leaderboard.leaders[0].scores
        task = asyncio.ensure_future(self._try(attempt, code, bar)) if code and is_new else None
        self._window.append((attempt, task))
        return True

    async def _code(self, attempt: Attempt, now: Situation) -> str | None:
        name = attempt.strategy
        try:
            if name in self._slow:
                code = self._slow.pop(name).result()
            elif len(self._plan.program.code) > _LONG:
                code = await in_thread(STRATEGIES[name], now)
            else:
                code = STRATEGIES[name](now)
        except ModelFailed as error:
            if self._names == [name] and not self.attempts:
                raise
            self._names.remove(name)
            self.notes.append(str(error))
            attempt._become("invalid", str(error))
        except InvalidRequest as error:
            attempt._become("invalid", str(error))
        else:
            if isinstance(code, str) and code.strip():
                return code
            attempt._become("invalid", "the strategy gave no code")
        return None

    def _admit(self, attempt: Attempt, code: str) -> bool:
        program = self._plan.program
        if fault := program.fault(code):
            attempt._become("invalid", fault)
            return False
        attempt.digest = program.digest(code)
        if attempt.digest in self._seen:
            attempt._become("duplicate")
            return False
        self._seen.add(attempt.digest)
        attempt.patch = program.patch(code)
        return True

    async def _try(self, attempt: Attempt, code: str, bar: Sequence[float]) -> None:
        """Score an attempt seed after seed, while it keeps up with `bar`, the leader's scores."""
        plan = self._plan
        if STRATEGIES[attempt.strategy] not in NEED_PYTHON and (
            fault := await in_thread(why_refused, plan.program, code)
        ):
            attempt._become("invalid", fault)
            return
        attempt._become("running")
        scores, slack = [], plan.baseline.spread / 4
        for seed in plan.baseline.seeds:
            if not (found := await plan.scorer.measure(code, seed, plan.limit)).ok:
                attempt._become(found.status, mask(found.detail, plan.secrets))
                return
            scores.append(found.score)
            behind = statistics.fmean(bar[: len(scores)]) - statistics.fmean(scores)
            is_same = len(scores) > 2 and scores == bar[: len(scores)]
            if is_same or behind > slack / math.sqrt(len(scores)):
                break
        attempt.scores = scores
        attempt.score = statistics.fmean(scores)
        if len(scores) < len(bar):  # as far behind the leader as it was so far
            attempt.score += statistics.fmean(bar) - statistics.fmean(bar[: len(scores)])
        attempt._become("scored")


def why_refused(program: Program, code: str) -> str | None:
    """Why the verifier refuses this code without running it, or None if it does not."""
    if not program.is_python:
        return None
    verdict = reading.check(code, "python", program.code, alone=True, excused=())
    return verdict.plus(honesty.tampering(program.code, code, of_a_score=True)).feedback or None
