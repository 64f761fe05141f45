"""Puts a kernel under its session's limits, and reads what its cgroup has counted."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections.abc import Iterable, Sequence

from .. import processes
from ..protocol import METERS, SPARE_TASKS, SessionPlan

_SPARE_ADDRESSES = 4 << 30  # for what allocators and thread stacks reserve and never touch
_OTHERS_TASKS = 4096


class Limits:
    def __init__(self, plan: SessionPlan, handles: Sequence[tuple[str, int]]) -> None:
        """`handles` are the cgroup's open files, by role."""
        self.memory = plan.memory
        self.tasks = plan.tasks
        self.cpus = plan.cpus
        self.disk = plan.disk
        self.hard = plan.hard
        self._only_private = plan.only_private
        self._handles = handles
        self._meters = dict(handles)
        self._extra_tasks = 0

    def impose(self) -> None:
        """Put this process, a kernel, under the limits. The supervisor stays outside them."""
        for role, fd in self._handles:
            if role == "join":
                os.write(fd, b"0")
            os.close(fd)
        # In a container the supervisor shares the cgroup, so be the first to go.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
        # The rest only bound what can happen between two samples of the watchdog.
        if "memory" not in self.hard:
            data = int(processes.read_proc("/proc/self/statm").split()[5]) * resource.getpagesize()
            _lower(resource.RLIMIT_DATA, data + 2 * self.memory + _SPARE_ADDRESSES)
        if "pids" not in self.hard:
            # This counts the supervisor too or, with no namespace, all of the user's tasks.
            found = re.search(rb"/(\d+)", processes.read_proc("/proc/loadavg"))
            others = 1 if "nproc" in self.hard else int(found[1] if found else 0) + _OTHERS_TASKS
            _lower(resource.RLIMIT_NPROC, self.tasks + others + SPARE_TASKS)
            self._set_most_tasks(0, self.tasks + others + self._extra_tasks)
        if "disk" not in self.hard and self._only_private:
            _lower(resource.RLIMIT_FSIZE, self.disk)

    def allow_tasks(self, extra: int, pids: Iterable[int]) -> None:
        """Allow these processes so many tasks beyond the limit. For a container, the host does."""
        before, self._extra_tasks = self._extra_tasks, min(extra, SPARE_TASKS)
        most = self.tasks + self._extra_tasks
        if "most_tasks" in self._meters and before != self._extra_tasks:
            with contextlib.suppress(OSError):  # it is more than Linux can have
                os.pwrite(self._meters["most_tasks"], b"%d" % most, 0)
        if "nproc" in self.hard and "pids" not in self.hard and (before or extra):
            for pid in pids:
                self._set_most_tasks(pid, most + 1)

    def kills_all_at_once(self) -> bool:
        """Whether Linux would end the whole cgroup with any process that it kills for memory."""
        return bool(self._count("kills_all", rb"(\d+)"))

    def kills(self) -> int:
        """How many processes were killed for want of memory."""
        return self._count("kills", rb"oom_kill (\d+)") or 0

    def refusals(self) -> int:
        """How many forks the limit of processes has refused."""
        return self._count("refusals", rb"max (\d+)") or 0

    def cpu_ms(self) -> float | None:
        if (nanoseconds := self._count("cpu_ns", rb"(\d+)")) is not None:
            return nanoseconds / 1e6
        microseconds = self._count("cpu_us", rb"usage_usec (\d+)")
        return None if microseconds is None else microseconds / 1e3

    def _set_most_tasks(self, pid: int, most: int) -> None:
        with contextlib.suppress(OSError):
            hard = resource.prlimit(pid, resource.RLIMIT_NPROC)[1]
            resource.prlimit(pid, resource.RLIMIT_NPROC, (min(most, hard), hard))

    def _count(self, role: str, pattern: bytes) -> int | None:
        if role in self._meters:
            with contextlib.suppress(OSError):
                if found := re.search(pattern, os.pread(self._meters[role], 1024, 0)):
                    return int(found[1])
        return None


def container_meters() -> list[tuple[str, int]]:
    """Open the counters of the cgroup that a container engine has mounted."""
    version = 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1
    handles = []
    for role, controller, name in (*METERS[version], ("kills_all", "memory", "memory.oom.group")):
        folder = "/sys/fs/cgroup" if version == 2 else f"/sys/fs/cgroup/{controller}"
        with contextlib.suppress(OSError):
            handles.append((role, os.open(f"{folder}/{name}", os.O_RDONLY)))
    return handles


def _lower(which: int, limit: int) -> None:
    soft = resource.getrlimit(which)[0]
    limit = min(limit, (1 << 62) if soft == resource.RLIM_INFINITY else soft)
    resource.setrlimit(which, (limit, limit))
