"""Keeps the spare copies, which nobody asked for, out of the way of all that somebody did.

They are in no table of kernels and in no cell's usage. The least useful go when room is short.
"""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from .. import processes
from ..branching import Refused
from ..branching.held import Held
from ..protocol import MAX_SPARES, MIB
from ..tracing.stops import Stops
from ..workdir.snapshots import Node
from . import holdings, oom
from .channel import Channel
from .folder_table import FolderTable
from .limits import Limits
from .process_tree import ProcessTree
from .tasks import Tasks
from .watchdog import Watchdog

_RESERVE = 128 * MIB  # stays free of their files, for what a cell writes between two samples
_FASTEST_WRITE = 8 << 30  # bytes in a second
_SHORTEST_INTERVAL = 0.005
_TIME_TO_EXIT = 0.25
_SMALL = 16 * MIB
_FDS_EACH, _FDS_BESIDE = 6, 192
_NO_ROOM = "there is no room for a spare copy of its {}; raise {}"


class Spares:
    def __init__(
        self,
        kernels: Mapping[int, Channel],
        limits: Limits,
        tree: ProcessTree,
        watchdog: Watchdog,
        folders: FolderTable,
        stops: Stops,
        tasks: Tasks,
        end: Callable[[Channel, str], None],
    ) -> None:
        """`kernels` has all the others. `end` ends a copy, and then calls `remove`."""
        self.channels: dict[int, Channel] = {}
        """The oldest is first."""
        self._in_use: list[Channel] = []
        self._kernels, self._limits, self._tree = kernels, limits, tree
        self._watchdog, self._folders, self._end = watchdog, folders, end
        self._stops, self._tasks = stops, tasks
        self._ledger = holdings.Ledger(tree)
        self._tables: dict[int, int] = {}  # by process id, as are the next
        self._leaving: dict[int, Held] = {}
        self._dying: set[int] = set()
        self._measured_at = self._next_measure = 0.0
        self._is_stale = self._is_calm = self._is_counting = False
        self._counted: object = None
        self._wanted_files = self._held_before = 0
        self._little = max(limits.memory // 32, _SMALL)
        self._most_files = limits.disk // (4 if limits.disk >= 2 * _RESERVE else 64)

    @property
    def lifeline(self) -> Channel | None:
        """The newest copy for undo, unless the cells since have replaced much of what it holds."""
        newest = next(reversed(self.channels.values()), None)
        if not (newest and newest.setup.options.is_lifeline and newest.sleeper):
            return None
        self._held_before = min(self._held_before, held := self._held())
        return newest if held - self._held_before <= self._little else None

    @contextlib.contextmanager
    def using(self, channel: Channel) -> Iterator[None]:
        """A copy is not dropped while it is being forked."""
        self._in_use.append(channel)
        try:
            yield
        finally:
            self._in_use.remove(channel)

    def admit(self, parent: Channel) -> None:
        """Make room for a new spare copy, or raise Refused."""
        if self._limits.kills_all_at_once():
            raise Refused("its cgroup has memory.oom.group set, so no spare copy could give way")
        self._count_files()
        watchdog = self._watchdog
        if self._files_to_save(watchdog.files_in_use()) > self._most_files:
            watchdog.measure_files()
        unsaved = self._files_to_save(watchdog.files_in_use())
        if unsaved > MIB and unsaved > min(self._most_files, self._room() - self._reserve()):
            raise Refused(_NO_ROOM.format("private files", "disk_mb or memory_mb"))
        self._measure()
        if self._budget() < holdings.page_tables(parent.child.pid) + MIB:
            raise Refused(_NO_ROOM.format("memory", "memory_mb"))
        self.review(stirred=False)
        self._free_descriptors(parent)
        self._allow_tasks(more=1)

    def make_way(self, parent: Channel | None, copies: int) -> None:
        """Drop those that could keep a fork from being made, with so many copies of the files."""
        if self.channels:
            saved = parent and parent.snapshot
            self.free_files(copies * (saved.bytes if saved else self._watchdog.files_in_use()))
            self._free_descriptors(parent)
            if parent and not parent.parked and not self._is_busy():
                self._measure()

    def note_birth(self, channel: Channel) -> None:
        """Any kind of copy has got its process."""
        pid, tables = channel.child.pid, 0
        if channel.is_spare:
            self._tree.add_spare(pid, holdings.anonymous(pid))
            tables = self._tables[pid] = holdings.page_tables(pid)
        if self._tree.spares and not channel.setup.options.brief:
            self._ledger.note_fork(tables)
        self._allow_tasks()

    def settle(self, channel: Channel) -> None:
        """Hold them to their limits, now that this one is made. Raises Refused if it must go."""
        self._count_files()
        if self._watchdog.spare_files > self._most_files:
            alone = holdings.files([channel.snapshot], self._wanted())[0] + channel.copied
            if alone > self._most_files:
                raise Refused(_NO_ROOM.format("private files", "disk_mb"))
        self.free_files()
        # Each has its own page tables, even for huge pages: 2 MB for each GB that it shares.
        most_tables = max(64 * MIB, max(self._tree.spares.values(), default=0) // 16)
        most = min(MAX_SPARES, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // (4 * _FDS_EACH))
        while len(self.channels) > most or sum(self._tables.values()) > most_tables:
            if not self._drop_one():
                break
        self._held_before = self._held()

    def review(self, *, stirred: bool) -> None:
        """Drop what is over the budget. `stirred` says that a process may have run since."""
        self._is_stale |= stirred
        if not self._tree.spares:
            return
        if self._is_stale and time.monotonic() > self._next_measure and not self._all_fit():
            self._measure()
        self.free_files()
        if "memory" in self._limits.hard:
            least = oom.least_spare(self._kernels.values(), self._limits.memory, self._watchdog)
            for each in self._droppable():
                if self._tree.spares[each.child.pid] < least and each is not self.lifeline:
                    self._end(each, "dropped")
        if self._may_kill():
            for pid in [*self._leaving]:
                self._kill(pid)
            if not (self._dying or self._is_counting) and self._held() > self._budget():
                self._tasks.start(self._free_memory())
        self._is_calm = False

    def free_files(self, wanted: int = 0) -> None:
        """Hold their files to their share, and leave the reserve free, or so many bytes if more."""
        self._count_files()
        while held := self._watchdog.spare_files:
            room = self._room(with_memory=held + wanted > MIB) - held
            if (excess := max(wanted - room, self._reserve() - room, held - self._most_files)) <= 0:
                return
            sizes = self._files_of_each(self._folders.latest())
            if sum(sizes.values()) < excess:  # they cannot even share the present files
                sizes = self._files_of_each([])
            if not self._shed(sizes, excess):
                return

    def drop_all(self) -> None:
        while self._drop_one():
            pass
        for pid in [*self._leaving]:
            self._kill(pid)
        self._wait_for_deaths()

    def interval(self) -> float:
        """The seconds for which a running cell cannot use up the room that their files leave."""
        if (held := self._watchdog.spare_files) <= MIB:
            return 1.0
        return max(_SHORTEST_INTERVAL, (self._room() - held - self._reserve()) / _FASTEST_WRITE)

    def own_memory(self, kernel: int) -> int:
        """The bytes that ending a sleeping copy would free, whether it is spare or not."""
        everyone = {**self._kernels, **self.channels}
        snapshots = {**self._folders.saved, **{key: e.snapshot for key, e in everyone.items()}}
        own = snapshots.pop(kernel, None)
        size = holdings.files([own], [*snapshots.values(), *self._folders.latest()])[0]
        if channel := everyone.get(kernel):
            pid = channel.child.pid
            size += holdings.pages(pid).private + holdings.page_tables(pid) + channel.copied
        return size

    def remove(self, channel: Channel) -> None:
        """Free all that a copy holds. Its process waits, if to kill it now could harm a cell."""
        pid, sleeper, snapshot = channel.child.pid, channel.sleeper, channel.snapshot
        channel.sleeper = None
        self._tables.pop(pid, None)
        if sleeper:
            self._leaving[pid] = sleeper.process
        if not sleeper or self._may_kill() or processes.is_dying(pid):
            self._kill(pid)
        kept = [each.snapshot for each in self.channels.values() if each.private is channel.private]
        named = [each.snapshot for each in self._kernels.values()]
        if snapshot and snapshot not in (*kept, *named):
            self._folders.let_go(channel.private, snapshot, next(filter(None, kept[::-1]), None))
        self._count_files()

    def note_death(self, pid: int) -> None:
        """The process of a copy has been reaped, whoever killed it."""
        self._dying.discard(pid)
        for channel in [each for each in self.channels.values() if each.child.pid == pid]:
            self._end(channel, "dropped")
        if process := self._leaving.pop(pid, None):
            process.close()
        self._watchdog.forget_spare(pid)
        self._allow_tasks()

    def before_cell(self) -> None:
        """Near the limit, let those that were killed free their memory first."""
        self._is_calm = False
        if self._dying and self._memory_left() - self._held() < oom.MOST_BETWEEN_SAMPLES:
            self._wait_for_deaths()

    def _kill(self, pid: int) -> None:
        if _is_our_child(pid):
            processes.kill_group(pid)
            self._dying.add(pid)
            if process := self._leaving.pop(pid, None):
                process.close()
        elif pid:
            self.note_death(pid)

    def _wait_for_deaths(self) -> None:
        dying = [*self._dying]
        self._stops.wait_for([*filter(_is_our_child, dying)])
        for pid in dying:
            self.note_death(pid)

    def _is_busy(self) -> bool:
        return any(each.requested for each in self._kernels.values())

    def _may_kill(self) -> bool:
        """Linux waits for the memory of its own victims, but not for ours. If a cell reached the
        limit while ours was exiting, the cell would be killed. So Linux deals with a fast one.
        """
        is_up_to_linux = "memory" in self._limits.hard and holdings.HAS_SHARES  # not under gVisor
        return not is_up_to_linux or self._is_calm or not self._is_busy()

    def _allow_tasks(self, more: int = 0) -> None:
        unborn = sum(not each.child.pid for each in self.channels.values())
        tree = self._tree
        self._limits.allow_tasks(len(tree.spares) + unborn + more, (*tree.ours, *tree.spares))

    def _free_descriptors(self, parent: Channel | None) -> None:
        """For a fork, the supervisor borrows all that the kernel has open, and opens each again."""
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _FDS_BESIDE
        with contextlib.suppress(OSError):
            room -= 2 * len(os.listdir(f"/proc/{parent.child.pid}/fd")) if parent else 0
        while _FDS_EACH * (len(self._kernels) + len(self.channels)) > room and self._drop_one():
            pass

    # Memory.

    def _measure(self) -> None:
        """Walking the running processes gets a twentieth of the time."""
        before, began = self._ledger.total, time.monotonic()
        self._ledger.refresh(self._watchdog.in_processes)
        rate = max(0, self._ledger.total - before) / max(began - self._measured_at, 0.001)
        left = self._memory_left() - self._held() - self._limits.memory // 32
        self._is_calm, self._is_stale = left > rate * _TIME_TO_EXIT, False
        self._measured_at = time.monotonic()
        self._next_measure = began + 20 * (self._measured_at - began)

    def _all_fit(self) -> bool:
        """Whether states for resuming would be far within the budget if they shared no page."""
        if self._leaving or any(each.setup.options.is_lifeline for each in self.channels.values()):
            return False
        return 2 * (sum(self._tree.spares.values()) + self._held()) < self._budget()

    def _held(self) -> int:
        watchdog = self._watchdog
        files = watchdog.spare_files * watchdog.has_files_in_memory
        return self._ledger.held(watchdog.in_processes) + files

    def _memory_left(self) -> int:
        """As of the same moment as `_held`."""
        return self._watchdog.memory_left() - self._ledger.growth_since(self._watchdog.in_processes)

    def _budget(self) -> int:
        limit, machine = self._limits.memory, holdings.sizes("/proc/meminfo")
        left = self._memory_left() - limit // 8
        if "memory" not in self._limits.hard:  # so little cannot harm, and may undo a runaway cell
            left = max(left, limit // 32)
        if self.lifeline:
            left = max(left, self._little)
        if b"MemAvailable" in machine:
            to_spare = machine[b"MemAvailable"] - min(machine[b"MemTotal"] // 20, 1024 * MIB)
            left = min(left, self._held() + to_spare)
        # After a crash, a state for undo holds all of its memory alone.
        for_undo = (e.child.pid for e in self.channels.values() if e.setup.options.is_lifeline)
        largest = max((self._tree.spares.get(pid, 0) for pid in for_undo), default=0)
        return min(max(limit // 2, largest * 5 // 4), left)

    async def _free_memory(self) -> None:
        """Go an eighth below the budget, since a count is slow and the next should not be soon."""
        self._is_counting = True
        try:
            pages = await self._ledger.count(self._watchdog.in_processes)
        finally:
            self._is_counting = False
        self._ledger.refresh(self._watchdog.in_processes)  # a kernel may have died meanwhile
        in_memory = self._watchdog.has_files_in_memory
        files = self._files_of_each(self._folders.latest()).items()
        sizes = {each: pages.get(each.child.pid, 1) + size * in_memory for each, size in files}
        if lifeline := self.lifeline:
            sizes.pop(lifeline, None)
        self._shed(sizes, self._held() - self._budget() * 7 // 8)

    # Files.

    def _wanted(self) -> list[Node | None]:
        """The snapshots that the sandbox would have without any spare copy."""
        spare = {each.snapshot for each in self.channels.values()}
        latest = [each for each in self._folders.latest() if each not in spare]
        named = [each.snapshot for each in self._kernels.values()]
        return [*latest, *named, *self._folders.saved.values()]

    def _count_files(self) -> None:
        copied = sum(each.copied for each in self.channels.values())
        groups = {e.snapshot for e in self.channels.values()}, {*self._wanted()}
        # To keep the snapshots themselves here would keep their contents.
        key = copied, [{(id(e), e.bytes, e.count) for e in group if e} for group in groups]
        if key != self._counted:
            spare, wanted = groups
            sizes = holdings.files([*wanted, *spare], [])
            self._counted, self._wanted_files = key, sum(sizes[: len(wanted)])
            self._watchdog.spare_files = sum(sizes[len(wanted) :]) + copied

    def _files_to_save(self, in_use: int) -> int:
        """About how much of the present files no checkpoint has. `in_use` counts theirs too."""
        return in_use - 2 * self._wanted_files

    def _files_of_each(self, shared: Collection[Node | None]) -> dict[Channel, int]:
        """A content counts for the newest copy that has it. The oldest copy is first."""
        copies = self._droppable()
        sizes = holdings.files([e.snapshot for e in copies[::-1]], [*self._wanted(), *shared])
        return {each: size + each.copied for each, size in zip(copies, sizes[::-1])}

    def _room(self, with_memory: bool = True) -> int:
        """The bytes that the private folders could still take, if there were no spare copy."""
        watchdog = self._watchdog
        room = self._limits.disk - watchdog.files_in_use()
        is_memory = with_memory and watchdog.has_files_in_memory
        return min(room, watchdog.memory_left()) if is_memory else room

    def _reserve(self) -> int:
        return min(_RESERVE, self._limits.disk // 2, self._limits.memory // 4)

    # Which of them go.

    def _droppable(self) -> list[Channel]:
        return [e for e in self.channels.values() if e.sleeper and e not in self._in_use]

    def _drop_one(self) -> bool:
        return self._shed(dict.fromkeys(self._droppable(), 1), 1)

    def _shed(self, sizes: dict[Channel, int], excess: int) -> bool:
        """Drop the least useful that hold so many bytes. Returns whether there were any."""
        rough, doomed = _roughly(sizes), []
        for each in sorted(rough, key=lambda e: (e.setup.options.worth or 0) / rough[e]):
            if excess > 0:
                doomed.append(each)
                excess -= sizes[each]
        for each in reversed(doomed):
            if rough[each] < rough[doomed[-1]] and excess + sizes[each] <= 0:
                excess += sizes[each]  # a larger one had to go in any case
            else:
                self._end(each, "dropped")
        return bool(doomed)


def _roughly(sizes: dict[Channel, int]) -> dict[Channel, int]:
    """The sizes above 0, with those that are alike made equal, so that age decides among them."""
    rough, step = {}, _SMALL
    for size in sorted(sizes.values()):
        rough[size] = step = size if size > step * 3 // 2 else step
    return {each: rough[size] for each, size in sizes.items() if size}


def _is_our_child(pid: int) -> bool:
    """It may have been reaped, or a kernel may have given a false id for its copy."""
    fields = processes.stat_fields(pid)
    return fields is not None and int(fields[1]) == os.getpid()
