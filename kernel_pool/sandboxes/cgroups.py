"""Control groups, of version 1 or 2: the hard limits on memory, processes and CPU.

They are made only beneath this process's own.
"""

import asyncio
import contextlib
import errno
import functools
import os
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..inside import owner, processes
from ..inside.protocol import METERS
from . import shortages
from .limits import Limits

_CONTROLLERS = ("memory", "pids", "cpu", "cpuacct")
_HOST_LEAF = "kpool-host"
_PERIOD = 100_000
_MOST_TASKS = 1 << 22
_looking = threading.Lock()


@dataclass(frozen=True)
class Parent:
    """A cgroup that we can make children in."""

    path: Path
    version: int
    controllers: frozenset[str]


def parents() -> tuple[Parent, ...]:
    with _looking:
        return _parents()


@functools.cache
def _parents() -> tuple[Parent, ...]:
    found = []
    for path, version, offered in _own_cgroups():
        with shortages.suppressed(errno.EAGAIN):  # which here means that none may be this deep
            if version == 2:
                path, offered = _delegate(path)
            if wanted := frozenset(offered).intersection(_CONTROLLERS):
                trial = path / owner.new_name()
                trial.mkdir()
                trial.rmdir()
                found.append(Parent(path, version, wanted))
    return tuple(found)


def _own_cgroups() -> Iterator[tuple[Path, int, list[str]]]:
    memberships, mounts = [], []
    with shortages.suppressed():
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    for _, names, own in (line.split(":", 2) for line in memberships):
        controllers = names.split(",") if names else []
        for _, _, _, root, point, *_, kind, _, options in mounts:
            matches = set(controllers) <= set(options.split(","))
            within = Path(own).is_relative_to(root) and ".." not in Path(own).parts
            if kind == ("cgroup" if names else "cgroup2") and matches and within:
                yield Path(point, Path(own).relative_to(root)), 1 if names else 2, controllers
                break


def _delegate(path: Path) -> tuple[Path, list[str]]:
    """Version 2 gives controllers only to the children of a cgroup that holds no process. So if
    ours holds nobody else, we move to a leaf of it.
    """
    if path.name == _HOST_LEAF:  # the program that started us has done so
        path = path.parent
    offered = (path / "cgroup.controllers").read_text().split()
    wanted = [name for name in offered if name in _CONTROLLERS]
    control = path / "cgroup.subtree_control"
    if not set(wanted) <= set(control.read_text().split()):
        if (path / "cgroup.type").exists():  # the root has none, and may hold processes
            members = [int(pid) for pid in (path / "cgroup.procs").read_text().split()]
            if not all(map(_is_us, members)):
                return path, []
            (path / _HOST_LEAF).mkdir(exist_ok=True)
            for pid in members:
                (path / _HOST_LEAF / "cgroup.procs").write_text(str(pid))
        control.write_text(" ".join(f"+{name}" for name in wanted))
    return path, wanted


def _is_us(pid: int) -> bool:
    """Whether the process is this one, or one that it started."""
    while pid != os.getpid():
        if not (fields := processes.stat_fields(pid)):
            return False
        pid = int(fields[1])
    return True


class Cgroup:
    """One group in each hierarchy. If the host allows none, this object limits nothing."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name = name
        self.hard: set[str] = set()
        """The controllers that enforce the group's limits."""
        self._inner_ids: dict[str, int] = {}
        self._kills = 0
        self._made: list[tuple[Path, Parent]] = []
        with contextlib.ExitStack() as on_failure:
            for parent in parents():
                with shortages.suppressed():
                    (parent.path / name).mkdir()
                    on_failure.callback((parent.path / name).rmdir)
                    self._made.append((parent.path / name, parent))
            self.limit(limits)
            on_failure.pop_all()

    @property
    def join_files(self) -> list[str]:
        """A process of one thread joins by writing 0 to each of these files."""
        # `tasks` moves only the caller, which spares it a pause of some milliseconds.
        return [
            str(path / ("tasks" if parent.version == 1 else "cgroup.procs"))
            for path, parent in self._made
        ]

    def limit(self, limits: Limits) -> None:
        for path, parent in self._made:
            for controller in parent.controllers:
                # It fails for a quota above an ancestor's, say. The watchdog then steps in.
                with shortages.suppressed():
                    _set(path, controller, parent.version, limits)
                    self.hard.add(controller)

    @contextlib.contextmanager
    def opened(self) -> Iterator[list[tuple[str, int]]]:
        """Open the cgroup's join and usage files for a supervisor, as (role, descriptor) pairs."""
        with contextlib.ExitStack() as stack:
            handles = []
            for path in self.join_files:
                handles.append(("join", os.open(path, os.O_WRONLY)))
                stack.callback(os.close, handles[-1][1])
            for path, parent in self._made:
                for role, controller, name in METERS[parent.version]:
                    if controller in parent.controllers:
                        handles.append((role, os.open(path / name, os.O_RDONLY)))
                        stack.callback(os.close, handles[-1][1])
                if "pids" in parent.controllers & self.hard:  # spare copies are allowed on top
                    handles.append(("most_tasks", os.open(path / "pids.max", os.O_WRONLY)))
                    stack.callback(os.close, handles[-1][1])
            yield handles

    def has_killed(self) -> bool:
        """Whether a process in it was killed for want of memory, since the last call."""
        before = self._kills
        with contextlib.suppress(OSError), self.opened() as handles:
            text = b"".join(os.read(fd, 1024) for role, fd in handles if role == "kills")
            self._kills = sum(map(int, re.findall(rb"oom_kill (\d+)", text)))
        return self._kills > before

    def rank(self, scores: Mapping[int, int]) -> None:
        """Set the out-of-memory scores of the group's processes, given by their ids in the sandbox.
        No score goes below our own.
        """
        members = [
            pid
            for path, parent in self._made
            if "memory" in parent.controllers
            for pid in _read_words(path / "cgroup.procs")
        ]
        self._inner_ids = {pid: self._inner_ids.get(pid) or _inner_id(pid) for pid in members}
        least = int(processes.read_proc("/proc/self/oom_score_adj") or 0)
        for pid, inner in self._inner_ids.items():
            if inner in scores:
                with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", 0) as f:
                    f.write(b"%d" % min(max(least, 0) + max(scores[inner], 0), 1000))

    async def remove(self) -> None:
        """Wait a little for its processes to be gone. The keeper removes one that is not empty."""
        for delay in (0.002, 0.02, 0.2, 2, 5, 0):
            for made in list(self._made):
                with contextlib.suppress(OSError):
                    if made[0].exists():
                        made[0].rmdir()
                    self._made.remove(made)
            if not self._made:
                return
            await asyncio.sleep(delay)


def _read_words(path: Path) -> list[str]:
    with contextlib.suppress(OSError), open(path, "rb", 0) as file:
        return file.read().decode().split()
    return []


def _inner_id(pid: str) -> int:
    found = re.search(rb"NSpid:.*?(\d+)\n", processes.read_proc(f"/proc/{pid}/status"))
    return int(found[1] if found else pid)


def _set(path: Path, controller: str, version: int, limits: Limits) -> None:
    def write(name: str, value: object) -> None:
        fd = os.open(f"{path}/{name}", os.O_WRONLY)
        try:
            os.write(fd, str(value).encode())
        finally:
            os.close(fd)

    quota = max(1000, round((limits.cpus or 0) * _PERIOD))
    if controller == "pids":
        write("pids.max", min(limits.tasks, _MOST_TASKS))
    elif controller == "cpu" and limits.cpus:
        write(*(("cpu.cfs_quota_us", quota) if version == 1 else ("cpu.max", f"{quota} {_PERIOD}")))
    elif controller == "memory" and version == 2:
        write("memory.max", limits.memory)
        with contextlib.suppress(FileNotFoundError):
            write("memory.swap.max", 0)
    elif controller == "memory":
        # Memory and swap together may never be set below memory alone, so one order always fails.
        with contextlib.suppress(OSError):
            write("memory.memsw.limit_in_bytes", limits.memory)
        write("memory.limit_in_bytes", limits.memory)
        try:
            write("memory.memsw.limit_in_bytes", limits.memory)
        except FileNotFoundError:
            write("memory.swappiness", 0)


def describe() -> str:
    versions = sorted({f"v{parent.version}" for parent in parents()})
    controllers = sorted({name for parent in parents() for name in parent.controllers})
    return f"{' and '.join(versions)}: {', '.join(controllers)}" if versions else "none"
