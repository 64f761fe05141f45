"""Measures what a session uses, and holds it to the limits that no cgroup or tmpfs holds."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from typing import Any

from . import folders, processes
from .frames import MIB
from .limits import Limits

_TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")
_STATUS = re.compile(rb"^(VmHWM|VmRSS|RssAnon|RssShmem):\s*(\d+)", re.MULTILINE)
_SHARES = re.compile(rb"Pss_(Anon|Shmem):\s*(\d+)")
_BUSY_SAMPLE, _IDLE_SAMPLE = 0.05, 1.0
_QUICK = 0.015
_PAGE = os.sysconf("SC_PAGE_SIZE")
_BURST_MS = 50  # of its share of the CPU, that a session may be ahead by
_ROOM_TO_RESTART = 96 * MIB


class Watchdog:
    def __init__(self, limits: Limits, root: str, tmpfs: list[str]) -> None:
        """`tmpfs` has a path on each file system in memory that the session can write to."""
        self._limits = limits
        self._root = root
        self._tmpfs = tmpfs
        self._throttled = bool(limits.cpus) and "cpu" not in limits.hard
        self._ours: set[int] = set()
        self._foreign: set[int] = set()
        self._high_water: dict[int, int] = {}
        self._cpu_ms = self._cpu_ms_before = self._debt_ms = 0.0
        self._memory = self._peak = self._tasks = self._kills = self._refusals = 0
        self._began = self._sampled = self._walked = time.monotonic()
        self._paused = self._interrupted = False
        self._walk_time = self._next_share = 0.0
        self._repeats = (0, 0)
        self._sharers = 0

    def begin_kernel(self) -> None:
        self._kills, self._refusals = self._limits.kills(), self._limits.refusals()
        self.begin_cell()

    def watch(self, pid: int) -> None:
        self._ours = {pid}

    def begin_cell(self) -> None:
        self._cpu_ms_before = self._cpu_ms
        self._peak = 0
        self._interrupted = False
        self._began = time.monotonic()

    def interval(self, busy: bool) -> float:
        return _BUSY_SAMPLE if busy or self._throttled else _IDLE_SAMPLE

    def cell_usage(self) -> dict[str, Any]:
        refusals, self._refusals = self._refusals, self._limits.refusals()
        return {
            "cpu_ms": round(max(0.0, self._cpu_ms - self._cpu_ms_before), 3),
            "peak_memory_mb": round(self._peak / MIB, 1),
            "fork_refused": self._refusals > refusals,
        }

    def live_usage(self) -> dict[str, float]:
        memory = round(self._memory / MIB, 1)
        return {"cpu_ms": round(self._cpu_ms), "memory_mb": memory, "processes": self._tasks}

    def sample(self, *, rescan: bool) -> str | None:
        """Measure, and return "memory", "processes" or "disk" if that limit is passed."""
        limits = self._limits
        if rescan:
            self._find_new()
        cpu_before = self._cpu_ms
        self._measure(at_leisure=rescan)
        if self.out_of_memory() or self._memory > limits.memory:
            return "memory"
        if "pids" not in limits.hard and self._tasks > limits.tasks:
            return "processes"
        if "disk" not in limits.hard and self._over_disk():
            return "disk"
        now = time.monotonic()
        if self._throttled:
            self._throttle(self._cpu_ms - cpu_before, (now - self._sampled) * 1000, may_stop=rescan)
        self._sampled = now
        return None

    def end_cell(self) -> str | None:
        """A last sample. The caller is waiting, so after a quick cell it reads very little."""
        counted = self._limits.cpu_ms() if time.monotonic() < self._began + _QUICK else None
        if counted is None or len(self._ours) != 1:
            return self.sample(rescan=False)
        pages = processes.read_proc(f"/proc/{min(self._ours)}/statm").split() or [0] * 3
        self._memory = (int(pages[1]) - int(pages[2])) * _PAGE + self._in_tmpfs()
        self._peak = max(self._peak, self._memory)
        self._cpu_ms = counted
        return "memory" if self.out_of_memory() or self._memory > self._limits.memory else None

    def out_of_memory(self) -> bool:
        """Whether the cgroup has killed a process, which it does at the limit."""
        if self._limits.kills() > self._kills:
            self._peak = max(self._peak, self._limits.memory)
            return True
        return False

    def let_run(self) -> None:
        """An interrupt must be heard now. What the session owes, it pays after this cell."""
        self._interrupted = True
        self._pause(False)

    def make_room(self, cause: str | None) -> list[str]:
        """Remove the largest private files, if a new kernel would be over the limit with them."""
        limits = self._limits
        if cause == "disk":
            return folders.shrink([self._root], limits.disk // 2)
        room = max(limits.memory // 4, limits.memory - _ROOM_TO_RESTART)
        if cause == "memory" and self._in_tmpfs() > room:
            return folders.shrink(self._tmpfs, room)
        return []

    def _measure(self, at_leisure: bool) -> None:
        ticks = spike = tasks = 0
        own, mapped = [], []
        high_water = {}
        exact = True
        for pid in list(self._ours):
            fields = processes.stat_fields(pid)
            if not fields:
                self._ours.discard(pid)
                continue
            found = _STATUS.findall(processes.read_proc(f"/proc/{pid}/status"))
            sizes = {name: int(size) << 10 for name, size in found}
            ticks += sum(map(int, fields[11:15]))
            tasks += int(fields[17])
            own.append(sizes.get(b"RssAnon", sizes.get(b"VmRSS", 0)))
            exact &= b"RssAnon" in sizes or not sizes
            mapped.append(sizes.get(b"RssShmem", 0))
            high_water[pid] = high = sizes.get(b"VmHWM", 0)
            if high > self._high_water.get(pid, 0):  # it rose and fell between two samples
                spike = max(spike, high - sizes.get(b"VmRSS", high))
        memory, shared = self._counted_once(own, mapped, at_leisure and exact)
        memory = memory if exact else min(memory, _all_anonymous())
        self._memory = memory + max(shared, self._in_tmpfs())  # a mapped file would be in both
        self._peak = max(self._peak, self._memory + spike)
        self._high_water, self._tasks = high_water, tasks
        counted = self._limits.cpu_ms()
        if counted is None:
            reaped = os.times()
            counted = ticks * _TICK_MS + (reaped.children_user + reaped.children_system) * 1000
        self._cpu_ms = max(self._cpu_ms, counted)

    def _counted_once(self, own: list[int], mapped: list[int], at_leisure: bool) -> tuple[int, int]:
        """Private and shared memory, of which a plain sum counts a page for each fork.

        Finding those pages is slow, so it gets a twentieth of the time, unless near the limit.
        """
        totals, began = (sum(own), sum(mapped)), time.monotonic()
        due = len(own) != self._sharers or began > self._next_share
        if len(own) < 2:
            self._repeats, self._sharers = (0, 0), 0
        elif sum(totals) + self._in_tmpfs() > self._limits.memory or (at_leisure and due):
            private, shared = map(sum, zip(*map(_proportional, self._ours)))
            self._repeats = (totals[0] - private, totals[1] - shared) if private else (0, 0)
            self._next_share = began + 20 * (time.monotonic() - began)
            self._sharers = len(own)
        return max(totals[0] - self._repeats[0], 0, *own), max(
            totals[1] - self._repeats[1], 0, *mapped
        )

    def _in_tmpfs(self) -> int:
        spaces = map(os.statvfs, self._tmpfs)
        return sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)

    def _over_disk(self) -> bool:
        began = time.monotonic()
        if began < self._walked + 20 * self._walk_time:  # walking gets a twentieth of the time
            return False
        size = sum(size for size, _ in folders.sizes(self._root))
        self._walked = time.monotonic()
        self._walk_time = min(self._walked - began, 0.25)
        return size > self._limits.disk + MIB

    def _throttle(self, used_ms: float, passed_ms: float, may_stop: bool) -> None:
        share = self._limits.cpus or 0
        self._debt_ms = max(0.0, self._debt_ms + used_ms - share * passed_ms)
        if may_stop:
            self._pause(self._debt_ms > share * _BURST_MS and not self._interrupted)
        else:
            self._interrupted = False

    def _pause(self, paused: bool) -> None:
        if paused or self._paused:
            for pid in self._ours:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGSTOP if paused else signal.SIGCONT)
        self._paused = paused

    def _find_new(self) -> None:
        me = os.getpid()
        alive = set(processes.all_pids()) - {me}
        self._foreign &= alive
        self._ours &= alive
        parents = {
            pid: int(fields[1])
            for pid in alive - self._foreign - self._ours
            if (fields := processes.stat_fields(pid))
        }
        while found := [pid for pid, up in parents.items() if up == me or up in self._ours]:
            for pid in found:
                self._ours.add(pid)
                del parents[pid]
        # One whose parent died during the scan is looked at again next time.
        known = {0, *self._foreign, *parents}
        self._foreign.update(pid for pid, up in parents.items() if up in known)


def _proportional(pid: int) -> tuple[int, int]:
    sizes = dict(_SHARES.findall(processes.read_proc(f"/proc/{pid}/smaps_rollup")))
    return int(sizes.get(b"Anon", 0)) << 10, int(sizes.get(b"Shmem", 0)) << 10


def _all_anonymous() -> int:
    """gVisor does not say it for each process, but its whole machine is the one session."""
    found = re.search(rb"AnonPages:\s*(\d+)", processes.read_proc("/proc/meminfo"))
    return int(found[1]) << 10 if found else 1 << 62
