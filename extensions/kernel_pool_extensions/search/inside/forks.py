"""Runs jobs in forks under a watch, so that a hang, a crash or a blow-up costs only its own job."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

CRASHED, STALLED = "crashed", "stalled"
_IDLE = -1


class Hung(BaseException):
    """The code used up its time or its fuel. `except Exception` does not catch it."""


def hang(*_: Any) -> bool:
    raise Hung("it did not finish")


def shared_numbers(count: int) -> Any:
    """Floats, at first zero, that later forks share."""
    return memoryview(mmap.mmap(-1, 8 * max(count, 1))).cast("d")


def limit_memory(megabytes: int) -> None:
    """Beyond this much more, an allocation raises MemoryError."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as file:
        limit = int(file.read().split()[5]) * resource.getpagesize() + (megabytes << 20)
        resource.setrlimit(
            resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1])
        )


def alarm(seconds: float) -> None:
    """Raise Hung after this long, and again and again in case it is swallowed. 0 calls it off."""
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
    """Calls `work(n)` for each n below `count`, in order, and gathers what is not None.

    A job that ends its process gives CRASHED, and one that outstays `allow` gives STALLED.
    """

    def __init__(self, count: int, work: Callable[[int], Any], workers: int = 1) -> None:
        self._count, self._work, self._workers = count, work, min(workers, count)
        # Two workers may race for the counter. Then a job is done twice, but none is left out.
        self._next = shared_numbers(1)
        self._jobs, self._deadlines = shared_numbers(workers), shared_numbers(workers)
        self._running: dict[int, tuple[int, int, bytearray]] = {}
        self._slot, self._last_start = 0, 0.0
        self.results: dict[int, Any] = {}

    @property
    def begun(self) -> int:
        return min(int(self._next[0]), self._count)

    def allow(self, seconds: float) -> None:
        """For a job: it is to be killed if it takes longer than this from now."""
        self._deadlines[self._slot] = time.monotonic() + seconds

    def run(self, seconds: float, grace: float = 0) -> dict[int, Any]:
        """No job begins after `seconds`, and those that are running then have `grace` more."""
        self._last_start = time.monotonic() + seconds
        for slot in range(self._workers):
            self._start(slot)
        while self._running:
            ready = select.select(list(self._running), [], [], 0.05)[0]
            now = time.monotonic()
            for pipe, (slot, _, heard) in list(self._running.items()):
                if pipe in ready:
                    heard += (data := os.read(pipe, 1 << 16))
                    if not data:
                        self._end(pipe, CRASHED)
                elif now > min(self._deadlines[slot], self._last_start + grace):
                    self._end(pipe, STALLED)
        return self.results

    def _start(self, slot: int) -> None:
        self._jobs[slot], self._deadlines[slot] = _IDLE, float("inf")
        pipe, mouth = os.pipe()
        if pid := os.fork():
            os.close(mouth)
            self._running[pipe] = slot, pid, bytearray()
            return
        try:
            self._slot = slot
            with open(mouth, "w") as out:
                while (job := self.begun) < self._count and time.monotonic() < self._last_start:
                    self._jobs[slot], self._next[0] = job, job + 1
                    if (result := self._work(job)) is not None:
                        out.write(json.dumps([job, result]) + "\n")
                        out.flush()
                self._jobs[slot] = _IDLE
        finally:
            os._exit(0)

    def _end(self, pipe: int, why: str) -> None:
        slot, pid, heard = self._running.pop(pipe)
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        os.close(pipe)
        self.results.update(map(json.loads, heard.split(b"\n")[:-1]))
        if (job := int(self._jobs[slot])) != _IDLE:
            by_timer = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGVTALRM
            self.results.setdefault(job, STALLED if by_timer else why)
            if self.begun < self._count and time.monotonic() < self._last_start:
                self._start(slot)
