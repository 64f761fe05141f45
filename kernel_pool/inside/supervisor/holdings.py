"""Measures what sleeping copies hold: pages, page tables and the contents of saved files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import processes
from ..workdir.snapshots import Node, Owned
from .process_tree import ProcessTree
from .tasks import take_turns

HAS_SHARES = os.path.exists("/proc/self/smaps_rollup")
"""Whether Linux tells which pages a process shares. gVisor does not."""
_PAGE = os.sysconf("SC_PAGE_SIZE")
_WRITTEN_BY_A_COPY = 256 << 10
_NOT_EXECED = 0x40  # among the flags of a process
_SIZES = re.compile(rb"^(\w+):\s*(\d+) kB", re.MULTILINE)


class Pages(NamedTuple):
    """A process's bytes. In the first two, a page is divided among the processes that have it."""

    anonymous: int
    shared_memory: int
    private: int
    resident: int
    """All of its anonymous memory, shared or not, at the same moment."""


class Sample(NamedTuple):
    """The memory of all processes but the spare copies, at one moment."""

    in_use: int = 0
    plain_sum: int = 0
    """The sizes of those that run, from which `in_use` was worked out."""

    def brought_up_to(self, running: list[Pages]) -> int:
        """`in_use` at the time of a later reading. A cell can allocate 100 MB between the two."""
        sizes = [each.resident for each in running]
        return max(self.in_use + sum(sizes) - self.plain_sum, *sizes, 0)


def pages(pid: int) -> Pages:
    """Linux walks the process's page tables for this, which takes milliseconds for each GB."""
    is_borrowed = borrows_memory(pid, processes.stat_fields(pid))
    found = {} if is_borrowed else sizes(f"/proc/{pid}/smaps_rollup")
    anonymous = found.get(b"Pss_Anon", 0)
    private = min(anonymous, found.get(b"Private_Dirty", 0))
    return Pages(anonymous, found.get(b"Pss_Shmem", 0), private, found.get(b"Anonymous", 0))


def borrows_memory(pid: int, fields: list[bytes] | None) -> bool:
    """Whether a process runs in its parent's memory, as `subprocess` has it do until it execs.

    Linux then shows all of that memory for both. A true fork shows fewer pages of mapped files.
    `fields` are those of its `stat`.
    """
    if not fields or not int(fields[6]) & _NOT_EXECED or (parent := int(fields[1])) == os.getpid():
        return False
    readings = zip(*map(_page_counts, (parent, pid, parent)))
    return all(min(before, after) <= own <= max(before, after) for before, own, after in readings)


def anonymous(pid: int) -> int:
    """The anonymous memory of a process, shared or not."""
    _, resident, of_files = _page_counts(pid)
    return (resident - of_files) * _PAGE


def _page_counts(pid: int) -> list[int]:
    """The pages that a process has mapped, those that are resident, and those of them in files."""
    return [*map(int, processes.read_proc(f"/proc/{pid}/statm").split()[:3])] or [0] * 3


def all_anonymous() -> int:
    """The anonymous memory of the whole machine, for gVisor, which lists none by process."""
    return sizes("/proc/meminfo").get(b"AnonPages", 1 << 62)


def page_tables(pid: int) -> int:
    return sizes(f"/proc/{pid}/status").get(b"VmPTE", 0)


def sizes(path: str) -> dict[bytes, int]:
    """The sizes that a file of /proc lists, in bytes."""
    return {name: int(size) << 10 for name, size in _SIZES.findall(processes.read_proc(path))}


class Ledger:
    """An upper bound on the pages of a sandbox that has spare copies, which walks none of them.

    A sleeping copy makes no pages. So all that is new since a count is private to what runs, or was
    so at a fork.
    """

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._old = self._new = 0
        self._in_use = 0  # by all but the spare copies, from the same reading as those two
        self._sample = Sample()  # the last one before that reading

    @property
    def total(self) -> int:
        return self._old + self._new

    def held(self, sample: Sample) -> int:
        """What only the spare copies hold. That may be all that a later sample shows as freed."""
        return max(0, self.total - min(self._in_use, sample.in_use + self.growth_since(sample)))

    def growth_since(self, sample: Sample) -> int:
        """How much more is in use than in the sample, if the ledger has a later reading."""
        return self._in_use - sample.in_use if sample is self._sample else 0

    def refresh(self, sample: Sample) -> None:
        """Walk the running processes."""
        self._sample = sample
        if not HAS_SHARES:
            self._old, self._new, self._in_use = 0, all_anonymous(), sample.in_use
            return
        found = [*map(pages, self._tree.running())]
        self._new, self._in_use = _new_in(found), sample.brought_up_to(found)
        self._old = max(self._old if self._tree.spares else 0, self._in_use - self._new)

    def note_fork(self, tables: int) -> None:
        self._old, self._new = self.total + tables + _WRITTEN_BY_A_COPY, 0

    async def count(self, sample: Sample) -> dict[int, int]:
        """Walk every process, which makes `total` exact at the next `refresh`. Returns each spare
        copy's part of what only they hold, by its process id.
        """
        spares = [*self._tree.spares]
        if not HAS_SHARES:
            return dict.fromkeys(spares, max(1, self.held(sample) // max(1, len(spares))))
        used = await _walk(self._tree.ours)
        running = [each for pid, each in used.items() if pid not in self._tree.parked]
        before, in_use, kept = self._old, sample.brought_up_to(running), await _walk(spares)
        tables = {pid: page_tables(pid) for pid in spares}
        held = sum(each.anonymous for each in (*used.values(), *kept.values())) - in_use
        held = max(held, sum(each.private for each in kept.values())) + sum(tables.values())
        self._old += in_use + held - _new_in(running) - before
        common = max((each.anonymous - each.private for each in used.values()), default=0)
        return {pid: max(e.private, e.anonymous - common) + tables[pid] for pid, e in kept.items()}


def _new_in(running: list[Pages]) -> int:
    return running[0].private if len(running) == 1 else sum(each.anonymous for each in running)


async def _walk(pids: Iterable[int]) -> dict[int, Pages]:
    found = {}
    for pid in [*pids]:
        await take_turns()
        found[pid] = pages(pid)
    return found


def files(snapshots: Iterable[Node | None], others: Iterable[Node | None]) -> list[int]:
    """For each snapshot, the bytes of the contents that `others` and those before it lack."""
    nodes: set[Node] = set()
    contents: set[Owned] = set()

    def unseen(snapshot: Node | None) -> Iterator[int]:
        pending = {snapshot} - nodes if snapshot else set()
        while pending:
            nodes.add(node := pending.pop())
            if node.children:
                pending |= {*node.children.values()} - nodes
            elif node.content and node.content not in contents:
                contents.add(node.content)
                yield -(-node.bytes // _PAGE) * _PAGE or 1  # an empty one takes an inode

    for each in others:
        sum(unseen(each))
    return [sum(unseen(each)) for each in snapshots]
