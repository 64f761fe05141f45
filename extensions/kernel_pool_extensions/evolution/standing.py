"""Who leads a search: the best candidates, and the strategies that have been paying."""

import random
from collections.abc import Sequence

from .attempts import Attempt
from .baseline import Baseline
from .program import Program
from .strategies import Member

_SIZE, _MOST_ALIKE = 16, 2
_MEMORY = 0.02  # the weight of a strategy's latest attempt
_FLOOR = 0.2  # of the effort, shared equally


class Standing:
    def __init__(self, program: Program, baseline: Baseline, strategies: Sequence[str]) -> None:
        self._program = program
        original = Attempt(number=0, strategy="", scores=baseline.scores, score=baseline.score)
        self.leaders = [original]
        """The best first. One is never dropped for a worse one."""
        self.population = [Member(program.code, baseline.score)]
        self.records: list[Attempt] = []
        """Each that was the best in its time."""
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
