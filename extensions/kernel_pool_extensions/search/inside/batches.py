"""Runs jobs in supervised forks, so that a hang or a crash fails only its own job."""

from __future__ import annotations

import contextlib
import mmap
import select
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from kernel_pool.sdk.inside import Fork

CRASHED, STALLED = "crashed", "stalled"
_IDLE = -1


class Hung(BaseException):
    """The code used up its time or its fuel. `except Exception` does not catch it."""


def hang(*_: Any) -> bool:
    raise Hung("it did not finish")


def shared_numbers(count: int) -> Any:
    """An array of floats, all zero at first, that later forks share with this process."""
    return memoryview(mmap.mmap(-1, 8 * max(count, 1))).cast("d")


def alarm(seconds: float) -> None:
    """Raise Hung after this long, and repeatedly in case it is swallowed. 0 cancels the alarm."""
    signal.signal(signal.SIGALRM, hang)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.5)


@contextlib.contextmanager
def within(seconds: float) -> Iterator[None]:
    alarm(max(seconds, 0.001))
    try:
        yield
    finally:
        alarm(0)


class Batch:
    """Calls `work(n)` for each n below `count`, in order, and gathers the results except None.

    A job that ends its process gives CRASHED, and one that exceeds its `allow` gives STALLED.
    """

    def __init__(self, count: int, work: Callable[[int], Any], workers: int = 1) -> None:
        self._count, self._work, self._workers = count, work, min(workers, count)
        # Two workers may race for the counter. Then a job is done twice, but none is left out.
        self._next = shared_numbers(1)
        self._jobs, self._deadlines = shared_numbers(workers), shared_numbers(workers)
        self._running: dict[Fork, int] = {}
        self._slot, self._last_start = 0, 0.0
        self.results: dict[int, Any] = {}

    @property
    def begun(self) -> int:
        return min(int(self._next[0]), self._count)

    def allow(self, seconds: float) -> None:
        """Called by a job, to have its worker killed if it takes longer than this from now."""
        self._deadlines[self._slot] = time.monotonic() + seconds

    def run(self, seconds: float, grace: float = 0) -> dict[int, Any]:
        """Run the jobs. None begins after `seconds`, and those still running get `grace` more."""
        self._last_start = time.monotonic() + seconds
        for slot in range(self._workers):
            self._start(slot)
        while self._running:
            ready = select.select(list(self._running), [], [], 0.05)[0]
            now = time.monotonic()
            for worker, slot in list(self._running.items()):
                if worker in ready:
                    with contextlib.suppress(TimeoutError):  # so it is still at work
                        for job, result in worker.messages(0):
                            self.results[job] = result
                        self._end(worker, CRASHED)
                elif now > min(self._deadlines[slot], self._last_start + grace):
                    self._end(worker, STALLED)
        return self.results

    def _start(self, slot: int) -> None:
        def work(parent: Fork) -> None:
            self._slot = slot
            while (job := self.begun) < self._count and time.monotonic() < self._last_start:
                self._jobs[slot], self._next[0] = job, job + 1
                if (result := self._work(job)) is not None:
                    parent.send([job, result])
            self._jobs[slot] = _IDLE

        self._jobs[slot], self._deadlines[slot] = _IDLE, float("inf")
        self._running[Fork(work)] = slot

    def _end(self, worker: Fork, why: str) -> None:
        slot, exit_code = self._running.pop(worker), worker.end()
        if (job := int(self._jobs[slot])) != _IDLE:
            self.results.setdefault(job, STALLED if exit_code == -signal.SIGVTALRM else why)
            if self.begun < self._count and time.monotonic() < self._last_start:
                self._start(slot)
