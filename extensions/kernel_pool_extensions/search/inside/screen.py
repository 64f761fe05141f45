"""Tries edits against the tests, thousands a second, and drops each at its first failure."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from typing import Any

from .forks import Batch, Hung, alarm, hang, shared_numbers
from .fuel import Tank
from .plain import is_skip

FUEL = (2_000, 40_000, 1_000_000, 30_000_000)
"""Loops and calls for a test, at each level. An edit that runs out may be tried at the next."""

_SECONDS_A_STEP = 4e-6
_REORDER_EVERY = 16

PASSED, FAILED, STARVED = "passed", "failed", "starved"


def prepare_timers() -> None:
    signal.signal(signal.SIGPROF, hang)
    alarm(0)


def bounded(run: Callable[[], object], steps: int, seconds: float = 0) -> str:
    """Fuel ends most hangs. Timers end those in other code, and the last of them the process."""
    limit = 0.02 + seconds + steps * _SECONDS_A_STEP
    Tank(steps)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1 + limit * 2)
            signal.setitimer(signal.ITIMER_PROF, limit, 0.02)
            signal.setitimer(signal.ITIMER_REAL, 0.2 + limit * 4, 0.1)
            run()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except Hung:
        return STARVED
    except BaseException as error:
        return PASSED if is_skip(error) else FAILED
    return PASSED


class Screen:
    def __init__(self, subject: Any, surveyed: list[list[dict[str, Any]]], workers: int) -> None:
        self.subject, self._workers = subject, workers
        statuses = [{part["status"] for part in parts} for parts in surveyed]
        self.numbers = [n for n, found in enumerate(statuses) if found - {"skipped"}]
        self._failing = {n for n in self.numbers if statuses[n] & {"failed", "hung"}}
        ended = [[part for part in parts if part["status"] != "hung"] for parts in surveyed]
        self._steps = [3 * sum(part["steps"] for part in parts) for parts in ended]
        self._seconds = [2 * sum(part["seconds"] for part in parts) for parts in ended]
        # Which test rejects the most for its time is learnt as it goes, and shared by all forks.
        self._rejected, self._spent = shared_numbers(len(surveyed)), shared_numbers(len(surveyed))
        for number in self.numbers:
            self._rejected[number] = 1 if number in self._failing else 0.05
            self._spent[number] = 1e-4 + sum(part["seconds"] for part in surveyed[number]) / 10
        self._order = self.numbers

    def batch(self, edits: list[Any], seconds: float, grace: float) -> dict[str, Any]:
        """Each edit is its start, end, text and level. Of those that fail, nothing is said."""

        def work(job: int) -> Any:
            if job % _REORDER_EVERY < self._workers or self._order is self.numbers:
                self._order = sorted(self.numbers, key=lambda n: self._spent[n] / self._rejected[n])
            return self._judge(*edits[job])

        batch = Batch(len(edits), work, self._workers)
        found = batch.run(seconds, grace)
        results = [[job, *result] for job, result in found.items() if isinstance(result, list)]
        return {"begun": batch.begun, "results": results}

    def apply(self, start: int, end: int, text: str) -> bool:
        return bounded(lambda: self.subject.apply(start, end, text), FUEL[1], 1) == PASSED

    def run(self, number: int, level: int) -> str:
        steps = max(FUEL[level], self._steps[number])
        return bounded(lambda: self.subject.run(number), steps, self._seconds[number])

    def _judge(self, start: int, end: int, text: str, level: int) -> list[Any] | None:
        """The verdict and the share of the failing tests that it mended, or None if it fails."""
        if not self.apply(start, end, text):
            return None
        mended = starved = 0
        for number in self._order:
            began = time.perf_counter()
            verdict = self.run(number, level)
            self._spent[number] += min(time.perf_counter() - began, 0.01)
            if verdict == FAILED:
                self._rejected[number] += 1
                return None
            mended += verdict == PASSED and number in self._failing
            starved += verdict == STARVED
            if starved > (level == 0):
                break
        return [STARVED if starved else PASSED, mended / max(len(self._failing), 1)]
