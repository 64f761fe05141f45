"""Samples what a session's processes use, and says when that is over its limits."""

from __future__ import annotations

import os

from . import processes

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")


class Watchdog:
    def __init__(self, memory: int, max_processes: int, tmpfs: str | None) -> None:
        self._memory = memory
        self._max_processes = max_processes
        self._tmpfs = tmpfs
        self._ours: set[int] = set()
        self._foreign: set[int] = set()
        self._cpu_ms = self._cpu_ms_before = 0.0
        self._peak = 0

    def watch(self, pid: int) -> None:
        self._ours = {pid}
        self._cpu_ms = self._cpu_ms_before = 0.0

    def begin_cell(self) -> None:
        self._cpu_ms_before = self._cpu_ms
        self._peak = 0

    def usage(self) -> dict[str, float]:
        cpu_ms = max(0.0, self._cpu_ms - self._cpu_ms_before)
        return {"cpu_ms": cpu_ms, "peak_memory_mb": round(self._peak / (1 << 20), 1)}

    def sample(self, *, rescan: bool) -> str | None:
        """Measure, and return "memory" or "processes" if that limit is passed."""
        if rescan:
            self._find_new()
        ticks = memory = 0
        for pid in list(self._ours):
            fields = processes.stat_fields(pid)
            pages = processes.read_proc(f"/proc/{pid}/statm").split()
            if not fields or not pages:
                self._ours.discard(pid)
                continue
            ticks += sum(map(int, fields[11:15]))
            memory += (int(pages[1]) - int(pages[2])) * _PAGE
        if memory > self._memory and len(self._ours) > 1:
            # Forks share pages, which the cheap sum counts once for each of them.
            memory = sum(map(_proportional, self._ours))
        if self._tmpfs:
            space = os.statvfs(self._tmpfs)
            memory += (space.f_blocks - space.f_bfree) * space.f_frsize
        self._cpu_ms = ticks * _TICK_MS
        self._peak = max(self._peak, memory)
        if memory > self._memory:
            return "memory"
        return "processes" if len(self._ours) > self._max_processes else None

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


def _proportional(pid: int) -> int:
    lines = processes.read_proc(f"/proc/{pid}/smaps_rollup").splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(b"Pss_Anon:"))
