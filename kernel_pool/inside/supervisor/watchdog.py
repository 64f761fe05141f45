"""Measures what a session uses, and holds it to the limits that no cgroup or tmpfs holds."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable

from .. import processes
from ..protocol import MIB, Finished, Live
from ..workdir import folders
from . import holdings
from .limits import Limits
from .process_tree import ProcessTree

_TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")
_STATUS = re.compile(rb"^(VmHWM|VmRSS|RssAnon|RssShmem):\s*(\d+)", re.MULTILINE)
_BUSY_SAMPLE, _IDLE_SAMPLE = 0.05, 1.0
_QUICK = 0.015
_INODE = 4096  # a tmpfs has one for so many bytes
_BURST_MS = 50  # of its share of the CPU, that a session may be ahead by
_ROOM_TO_RESTART = 96 * MIB


class CellUse:
    """The readings at the start of a cell, and its peak so far."""

    def __init__(self, cpu_ms: float, refusals: int, own_ms: float | None) -> None:
        self.cpu_ms, self.refusals, self.own_ms = cpu_ms, refusals, own_ms
        self.began = time.monotonic()
        self.peak = 0


class Watchdog:
    """The limits are for a whole sandbox, with all its kernels but the spare copies."""

    def __init__(self, limits: Limits, root: str, tmpfs: list[str], tree: ProcessTree) -> None:
        """`tmpfs` has a path on each file system in memory that the session can write to."""
        self.in_processes = holdings.Sample()
        """The part of the memory that is not files, at the last sample."""
        self.spare_files = 0
        """The bytes in the private folders that only spare copies need."""
        self.has_files_in_memory = bool(tmpfs)
        self._limits = limits
        self._root = root
        self._tmpfs = tmpfs
        self._tree = tree
        self._throttled = bool(limits.cpus) and "cpu" not in limits.hard
        self._cells: dict[int, CellUse] = {}  # by their kernel's process id
        self._high_water: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        self._cpu_ms = self._debt_ms = 0.0
        self._memory = self._tasks = self._kills = self._sampled_tmpfs = 0
        self._sampled = self._walked = time.monotonic()
        self._paused = self._interrupted = False
        self._walk_time = self._next_share = 0.0
        self._repeats = (0, 0)
        self._sharers = self._on_disk = 0
        self._excused: set[int] = set()
        self._settled_at: float | None = None

    def forget_kills(self) -> None:
        self._kills = self._limits.kills()

    def note_fork(self, pid: int) -> None:
        """Note a new branch, all of whose memory is counted already."""
        self._repeats = (self._repeats[0] + holdings.anonymous(pid), self._repeats[1])

    def forget_spare(self, pid: int) -> None:
        """Note that a spare copy is gone. Neither its death nor its time is any cell's doing."""
        self._excuse_spares()
        self._excused.discard(pid)
        if self._tree.spares.pop(pid, None) is not None and not self._cells:
            self._measure(at_leisure=False)

    def begin_cell(self, kernel: int) -> None:
        own = _cpu_of(kernel) if self._tree.awake > 1 else None
        self._cells[kernel] = CellUse(self._cpu_ms, self._limits.refusals(), own)
        self._interrupted = False

    def interval(self, busy: bool) -> float:
        return _BUSY_SAMPLE if busy or self._throttled else _IDLE_SAMPLE

    def stir(self) -> None:
        """Have the next sample taken, since the supervisor may have changed something itself."""
        self._settled_at = None

    def is_still(self) -> bool:
        """Whether the cgroup has used no CPU since a whole sample, so that another would show the
        same. If not, take one now.
        """
        used, before = self._limits.cpu_ms(), self._settled_at
        put_off = time.monotonic() < max(self._next_share, self._walked + 20 * self._walk_time)
        self._settled_at = None if put_off or self._throttled else used
        return used is not None and used == before

    def cell_usage(self, kernel: int) -> Finished:
        """What the kernel's cell used. This ends the cell's account."""
        refusals = self._limits.refusals()
        cell = self._cells.pop(kernel, None) or CellUse(self._cpu_ms, refusals, None)
        used = self._cpu_ms - cell.cpu_ms if cell.own_ms is None else _cpu_of(kernel) - cell.own_ms
        return Finished(
            cpu_ms=round(max(0.0, used), 3),
            peak_memory_mb=round(cell.peak / MIB, 1),
            fork_refused=refusals > cell.refusals,
            live=self.live_usage(),
        )

    def live_usage(self) -> Live:
        return Live(round(self._cpu_ms), round(self._memory / MIB, 1), self._tasks)

    def memory_left(self) -> int:
        return self._limits.memory - self._memory

    def room_for_files(self) -> int:
        """How many more bytes the private folders can take, within the limits."""
        if not self._tmpfs:
            self.measure_files()
            return self._limits.disk - self._on_disk
        space = os.statvfs(self._root)
        since_sample = self._in_tmpfs() - self._sampled_tmpfs
        return min(space.f_bavail * space.f_frsize, self.memory_left() - since_sample)

    def files_in_use(self) -> int:
        """The bytes in the private folders. On a disk, that is as `measure_files` last found it."""
        if not self._tmpfs:
            return self._on_disk
        space = os.statvfs(self._root)
        inodes = (space.f_files - space.f_ffree) * _INODE
        return max((space.f_blocks - space.f_bfree) * space.f_frsize, inodes) - self.spare_files

    def measure_files(self) -> None:
        if not self._tmpfs:
            self._on_disk = sum(size for size, _ in folders.sizes(self._root)) - self.spare_files

    def size_of(self, kernel: int) -> int:
        """The memory of a kernel's processes, shared or not, when it was last measured."""
        return sum(size for pid, size in self._sizes.items() if self._tree.owner(pid) == kernel)

    def sample(self, *, rescan: bool) -> str | None:
        """Measure, and return "memory", "processes" or "disk" if that limit is passed."""
        limits = self._limits
        if rescan:
            self._tree.scan()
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

    def end_cell(self, kernel: int) -> str | None:
        """Take a cell's last sample. After a quick cell it reads little, to save time."""
        cell = self._cells.get(kernel)
        quick = cell and time.monotonic() < cell.began + _QUICK
        counted = self._limits.cpu_ms() if quick else None
        if counted is not None and self._tree.running() == {kernel}:
            self._sampled_tmpfs = self._in_tmpfs()
            own = holdings.anonymous(kernel)
            self.in_processes = holdings.Sample(own + max(0, -self._repeats[0]), own)
            self._memory = self.in_processes.in_use + self._sampled_tmpfs
            if self._memory <= self._limits.memory:
                self._note_peak(self._memory)
                self._cpu_ms = counted
                return "memory" if self.out_of_memory() else None
        return self.sample(rescan=False)

    def out_of_memory(self) -> bool:
        """Whether the cgroup has killed a process, which it does at the limit."""
        if self._limits.kills() > self._kills and not self._excuse_spares():
            self._note_peak(self._limits.memory)
            return True
        return False

    def let_run(self) -> None:
        """Lift the CPU throttle so that an interrupt is heard. The debt is paid after this cell."""
        self._interrupted = True
        self._pause(False)

    def make_room(self, cause: str | None, may_remove: Callable[[str], bool]) -> list[str]:
        """Remove the largest private files, if a new kernel would be over the limit with them."""
        limits = self._limits
        if cause == "disk":
            return folders.shrink([self._root], limits.disk // 2, may_remove)
        if cause != "memory" or not self._tmpfs:
            return []
        held = sum(holdings.pages(pid).anonymous for pid in self._tree.ours)
        room = max((limits.memory - held) // 4, limits.memory - held - _ROOM_TO_RESTART)
        spare = limits.memory // 16 if held else 0  # then small files are not what filled it
        is_full = self._in_tmpfs() > max(room, spare)
        return folders.shrink(self._tmpfs, room, may_remove) if is_full else []

    def _excuse_spares(self) -> bool:
        """Put a kill down to each spare copy that has died. Returns whether that leaves none."""
        kills = self._limits.kills()
        for pause in (0, 0.002, 0.01):  # Linux counts a kill just before it sends the signal
            if kills <= self._kills or not (living := self._tree.spares.keys() - self._excused):
                break
            time.sleep(pause)
            dead = [*filter(processes.is_dying, living)]
            self._excused.update(dead)
            self._kills = min(self._kills + len(dead), self._limits.kills())  # it may kill on
        return kills <= self._kills

    def _note_peak(self, memory: int) -> None:
        for cell in self._cells.values():
            cell.peak = max(cell.peak, memory)

    def _measure(self, at_leisure: bool) -> None:
        ticks = spike = 0
        tasks = len(self._tree.parked)
        own, mapped = {}, []
        high_water = {}
        exact = True
        for pid in self._tree.running():
            fields = processes.stat_fields(pid)
            if not fields:
                self._tree.ours.discard(pid)
                continue
            ticks += sum(map(int, fields[11:15]))
            tasks += int(fields[17])
            if holdings.borrows_memory(pid, fields):
                continue
            found = _STATUS.findall(processes.read_proc(f"/proc/{pid}/status"))
            sizes = {name: int(size) << 10 for name, size in found}
            own[pid] = sizes.get(b"RssAnon", sizes.get(b"VmRSS", 0))
            exact &= b"RssAnon" in sizes or not sizes
            mapped.append(sizes.get(b"RssShmem", 0))
            high_water[pid] = high = sizes.get(b"VmHWM", 0)
            if high > self._high_water.get(pid, 0):  # it rose and fell between two samples
                spike = max(spike, high - sizes.get(b"VmRSS", high))
        (memory, plain), shared = self._counted_once([*own.values()], mapped, at_leisure and exact)
        memory = memory if exact else min(memory, holdings.all_anonymous())
        self.in_processes = holdings.Sample(memory, plain)
        self._sampled_tmpfs = self._in_tmpfs()
        self._memory = memory + max(shared, self._sampled_tmpfs)  # a mapped file would be in both
        self._note_peak(self._memory + spike)
        self._high_water, self._sizes, self._tasks = high_water, own, tasks
        counted = self._limits.cpu_ms()
        if counted is None:
            reaped = os.times()
            counted = ticks * _TICK_MS + (reaped.children_user + reaped.children_system) * 1000
        self._cpu_ms = max(self._cpu_ms, counted)

    def _counted_once(
        self, own: list[int], mapped: list[int], at_leisure: bool
    ) -> tuple[holdings.Sample, int]:
        """Private and shared memory, of which a plain sum counts a page for each fork, and misses
        those that only snapshots hold.

        Finding those pages is slow, so it gets a twentieth of the time, unless near the limit.
        """
        totals, began = (sum(own), sum(mapped)), time.monotonic()
        branched = len(self._tree.kernels) > 1  # then a plain sum is often far past the limit
        due = began > self._next_share or (len(own) != self._sharers and not branched)
        trusted = (each if branched else min(each, 0) for each in self._repeats)
        rough = sum(totals) - sum(trusted) + self._in_tmpfs()
        if len(own) < 2 and not branched:
            self._repeats, self._sharers = (0, 0), 0
        elif rough > self._limits.memory or (at_leisure and due):
            # A process may have grown since `own` was read, and that is no snapshot's memory.
            resident, private, shared = self._proportional()
            if private:
                totals = (resident, totals[1])
            self._repeats = (resident - private, totals[1] - shared) if private else (0, 0)
            self._next_share = began + 20 * (time.monotonic() - began)
            self._sharers = len(own)
        in_use = max(totals[0] - self._repeats[0], 0, *own)
        return holdings.Sample(in_use, totals[0]), max(totals[1] - self._repeats[1], 0, *mapped)

    def _proportional(self) -> tuple[int, int, int]:
        """The plain sum for what runs, then private and shared memory with each page once."""
        found = {pid: holdings.pages(pid) for pid in self._tree.ours}
        private, shared, alone, _ = map(sum, zip((0, 0, 0, 0), *found.values()))
        if private and self._tree.spares:  # which take their part of each page that they share
            common = max(each.resident - each.private for each in found.values())
            private = max(private, alone + common)
        return sum(found[pid].resident for pid in self._tree.running()), private, shared

    def _in_tmpfs(self) -> int:
        spaces = map(os.statvfs, self._tmpfs)
        used = sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)
        return max(0, used - self.spare_files)

    def _over_disk(self) -> bool:
        began = time.monotonic()
        if began < self._walked + 20 * self._walk_time:  # walking gets a twentieth of the time
            return False
        self.measure_files()
        self._walked = time.monotonic()
        self._walk_time = min(self._walked - began, 0.25)
        return self._on_disk > self._limits.disk + MIB

    def _throttle(self, used_ms: float, passed_ms: float, may_stop: bool) -> None:
        share = self._limits.cpus or 0
        self._debt_ms = max(0.0, self._debt_ms + used_ms - share * passed_ms)
        if may_stop:
            self._pause(self._debt_ms > share * _BURST_MS and not self._interrupted)
        else:
            self._interrupted = False

    def _pause(self, paused: bool) -> None:
        if paused or self._paused:
            for pid in self._tree.running():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGSTOP if paused else signal.SIGCONT)
        self._paused = paused


def _cpu_of(pid: int) -> float:
    return sum(map(int, (processes.stat_fields(pid) or [])[11:15])) * _TICK_MS
