"""Which processes are below the supervisor, and which of its kernels each belongs to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from .. import processes

_MAX_DEPTH = 64


class ProcessTree:
    """Kernels are known here by their process ids. Each leads a process group."""

    def __init__(self, expecting: Callable[[], bool]) -> None:
        """`expecting()` is true while a branch has yet to tell its id, and looks like an orphan."""
        self._expecting = expecting
        self.ours: set[int] = set()
        self.kernels: set[int] = set()
        self.parked: set[int] = set()
        """The kernels that are snapshots, and run nothing."""
        self.spares: dict[int, int] = {}
        """The size of each spare copy. These are in none of the sets above."""
        self._foreign: set[int] = set()
        self._owners: dict[int, int] = {}  # as last seen, since an orphan no longer shows it

    @property
    def awake(self) -> int:
        return len(self.kernels) - len(self.parked)

    def is_complete(self) -> bool:
        """Whether every kernel is known, so that an orphan is not one."""
        return not self._expecting()

    def running(self) -> set[int]:
        return self.ours - self.parked

    def add(self, kernel: int) -> None:
        self.ours.add(kernel)
        self.kernels.add(kernel)
        self._foreign.discard(kernel)

    def add_spare(self, pid: int, size: int) -> None:
        self.spares[pid] = size
        self.ours.discard(pid)

    def remove(self, kernel: int) -> None:
        for group in (self.ours, self.kernels, self.parked):
            group.discard(kernel)

    def holds(self, pid: int) -> bool:
        """Whether a process is below this one."""
        return any(parent == os.getpid() for _, parent, _ in _lineage(pid))

    def owner(self, pid: int) -> int | None:
        """The kernel that a process or a thread came from, if that can be told."""
        remembered = None
        if pid in self.kernels:
            return pid
        for each, _, group in _lineage(pid):
            if each in self.kernels or group in self.kernels:
                return each if each in self.kernels else group
            remembered = remembered or self._owners.get(each) or self._owners.get(group)
        return remembered

    def scan(self) -> None:
        me = os.getpid()
        alive = set(processes.all_pids()).difference(above := {me, *self.spares})
        self._foreign &= alive
        self.ours &= alive
        parents = {
            pid: int(fields[1])
            for pid in alive - self._foreign - self.ours
            if (fields := processes.stat_fields(pid))
        }
        while found := [pid for pid, up in parents.items() if up in above or up in self.ours]:
            for pid in found:
                self.ours.add(pid)
                del parents[pid]
        # One whose parent died during the scan is looked at again next time.
        known = {0, *self._foreign, *parents}
        self._foreign.update(pid for pid, up in parents.items() if up in known)
        if len(self.kernels) > 1:
            self.note_owners()

    def note_owners(self) -> None:
        is_alone = self.awake == 1 and not self._expecting()
        only = min(self.kernels - self.parked) if is_alone else None
        found = ((pid, self.owner(pid) or only) for pid in self.ours - self.kernels)
        self._owners = {pid: owner for pid, owner in found if owner}


def _lineage(first: int) -> Iterator[tuple[int, int, int]]:
    """(id, parent, group) of a process and of those above it, up to this one."""
    pid = first
    for _ in range(_MAX_DEPTH):
        if pid in (0, os.getpid()):
            return
        if fields := processes.stat_fields(pid):
            yield pid, int(fields[1]), int(fields[2])
            pid = int(fields[1])
        elif pid == first:
            return
        else:  # a parent has just ended, and its children have another
            pid = first
