"""Separates one session from its template and from other sessions.

The host puts the template in a sandbox that holds all the grants. Each fork of it then narrows that
to a sandbox of its own, in the way that the host's plan names.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import resource
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from . import landlock, linux, processes
from .job import CONTROL_FD

NEW_MOUNTS, _NEW_UTS, _NEW_IPC = 0x20000, 0x4000000, 0x8000000
_NEW_USER, _NEW_PID, _NEW_NET = 0x10000000, 0x20000000, 0x40000000
_RDONLY, _NOSUID, _NODEV, _NOEXEC, _BIND, _RECURSIVE = 1, 2, 4, 8, 0x1000, 0x4000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class Isolation:
    """Private folders and nothing more, for the `none` sandbox."""

    folders_on_host = True
    proxy_port: int | None = None

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan

    def root(self, name: str) -> str:
        """Where the private folders of a session, or of the template, are."""
        return f"{self.plan['folder']}/{name}"

    def in_memory(self, root: str) -> list[str]:
        """A folder on each tmpfs that the session has to itself."""
        return []

    def aliases(self) -> dict[str, str]:
        """The private folders that have a fixed path, by name."""
        return {}

    def outside(self, root: str) -> list[tuple[str, int]]:
        """Landlock's rules for all that a session may use but its private folders."""
        return [(path, landlock.WRITE) for path in _all_but(root)]

    def prepare(self) -> None:
        """Called once, first. It returns in the process that is to be the template."""

    def fork(self) -> int:
        """Fork the process that is to be a session's supervisor, and to call `enter`."""
        return os.fork()

    def enter(self, root: str, disk: int) -> None:
        os.mkdir(root, 0o700)
        linux.become_subreaper()

    def leave_supervisor(self) -> None:
        """Called in each fork of the supervisor, to give up what only that may do."""

    def confine_kernel(self, ports: Sequence[int] = ()) -> None:
        """Called in the process that will run cells, which may listen on `ports`."""


class Landlock(Isolation):
    def outside(self, root: str) -> list[tuple[str, int]]:
        return self.plan["rules"]

    def enter(self, root: str, disk: int) -> None:
        super().enter(root, disk)
        landlock.restrict_files(self.plan["abi"], [*self.plan["rules"], (root, landlock.WRITE)])
        # joblib would choose /dev/shm, and fail: it lists its folder, which is not allowed there.
        os.environ.setdefault("JOBLIB_TEMP_FOLDER", f"{root}/tmp")

    def confine_kernel(self, ports: Sequence[int] = ()) -> None:
        abi = self.plan["abi"]
        landlock.restrict_kernel(abi, None if self.plan["network"] else ports, self.proxy_port)
        if self.plan["seccomp"]:
            linux.load_seccomp(bytes.fromhex(self.plan["seccomp"]))


class Standalone(Isolation):
    """For a container or another package's sandbox, which was made for this session alone."""

    folders_on_host = False

    def in_memory(self, root: str) -> list[str]:
        return self.plan.get("tmpfs", [])

    def aliases(self) -> dict[str, str]:
        fixed = {"system-tmp": "/tmp", "shm": "/dev/shm"}
        return {name: path for name, path in fixed.items() if path in self.in_memory("")}

    def outside(self, root: str) -> list[tuple[str, int]]:
        closed = self.aliases().get("system-tmp", root)
        grants = (path for path in mount_points() if path.startswith(f"{closed}/"))
        return [(path, landlock.WRITE) for path in (*_all_but(closed), *grants)]

    def prepare(self) -> None:
        linux.set_dumpable(False)
        linux.become_subreaper()
        linux.drop_privileges()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if self.plan.get("seccomp"):
            linux.load_seccomp(bytes.fromhex(self.plan["seccomp"]))


class Namespaces(Isolation):
    """New namespaces below bubblewrap's. The mounts that it made stay locked as they are."""

    folders_on_host = False

    def root(self, name: str) -> str:
        return self.plan["folder"]

    def in_memory(self, root: str) -> list[str]:
        return [root]

    def aliases(self) -> dict[str, str]:
        return self.plan["scratch"]

    def prepare(self) -> None:
        # Only a child enters a new pid namespace, and forking a loaded template is the dearest step
        # of a start. With namespaces of its own, the template can make a session's in one fork.
        self._proc = os.open("/proc", os.O_PATH)  # writable, unlike those mounted from here on
        self._unshare_with_user(NEW_MOUNTS | _NEW_PID)
        if child := os.fork():
            os.close(CONTROL_FD)
            processes.die_like(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        mount("proc", "/proc", "proc", _RDONLY | _NOSUID | _NODEV | _NOEXEC)
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)

    def fork(self) -> int:
        linux.call("unshare", _NEW_PID)
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid:
                linux.call("setns", self._own_pids, _NEW_PID)
        return pid

    def enter(self, root: str, disk: int) -> None:
        linux.call("unshare", NEW_MOUNTS)
        self._mount(root, disk)
        self._unshare_with_user(_NEW_IPC | _NEW_UTS | (0 if self.plan["network"] else _NEW_NET))
        if not self.plan["network"]:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
                fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # A branch's files need a few capabilities. They hold only in this last user namespace,
        # which owns nothing but a copy of the mounts, and in which those are locked.
        self._unshare_with_user(NEW_MOUNTS)
        os.close(self._proc)
        os.close(self._own_pids)
        linux.drop_privileges(kept=linux.TO_MOUNT | linux.OVER_FILES)
        linux.set_capabilities(linux.TO_MOUNT, linux.TO_MOUNT | linux.OVER_FILES)

    def leave_supervisor(self) -> None:
        """The filter leaves one use for the capabilities: to join a branch's namespace."""
        linux.set_capabilities(linux.TO_MOUNT, linux.TO_MOUNT)
        linux.load_seccomp(bytes.fromhex(self.plan["seccomp"]))

    def cover(self, folders: str) -> None:
        """In a new mount namespace, put a branch's private folders in the place of the first."""
        covered = self._hold_covered()
        mount(folders, self.plan["folder"], None, _BIND)
        for name, path in self.plan["scratch"].items():
            mount(_unlinked(f"{self.plan['folder']}/{name}"), path, None, _BIND)
        self._uncover(covered)

    def _unshare_with_user(self, flags: int) -> None:
        uid, gid = os.getuid(), os.getgid()
        linux.call("unshare", _NEW_USER | flags)
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            fd = os.open(f"self/{name}", os.O_WRONLY, dir_fd=self._proc)
            os.write(fd, text.encode())
            os.close(fd)

    def _mount(self, root: str, disk: int) -> None:
        covered = self._hold_covered()
        mount("proc", "/proc", "proc", _RDONLY | _NOSUID | _NODEV | _NOEXEC)
        mount("devpts", "/dev/pts", "devpts", _NOSUID | _NOEXEC, "newinstance,ptmxmode=0666")
        size = f"size={disk},nr_inodes={disk // 4096 + 4096}"  # empty files take memory too
        mount("tmpfs", root, "tmpfs", _NOSUID | _NODEV, f"{size},mode=0700")
        for name, path in self.plan["scratch"].items():
            os.mkdir(f"{root}/{name}", 0o700)
            mount(f"{root}/{name}", path, None, _BIND)
        for path, target in self.plan["covered_links"]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)
        self._uncover(covered)

    def _hold_covered(self) -> list[tuple[str, int]]:
        """Open the grants below /tmp, which is about to be covered."""
        return [(each, os.open(_unlinked(each), os.O_PATH)) for each in self.plan["covered_mounts"]]

    def _uncover(self, covered: list[tuple[str, int]]) -> None:
        for path, fd in covered:
            _unlinked(path)
            source = f"/proc/self/fd/{fd}"
            if os.path.isdir(source):
                os.makedirs(path, exist_ok=True)
            else:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.close(os.open(path, os.O_CREAT))
            mount(source, path, None, _BIND | _RECURSIVE)
            os.close(fd)


def mount(
    source: str, target: str, kind: str | None, flags: int = _NOSUID | _NODEV, options: str = ""
) -> None:
    try:
        linux.call(
            "mount",
            os.fsencode(source),
            os.fsencode(target),
            kind and kind.encode(),
            flags,
            options.encode(),
        )
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None


def _unlinked(path: str) -> str:
    """The path, unless a cell has put a link on the way to it, which must not steer a mount."""
    if os.path.realpath(path) != path:
        raise OSError(errno.ELOOP, "a link has taken its place", path)
    return path


def _all_but(closed: str) -> Iterator[str]:
    """What lies beside a path, and beside each folder above it."""
    while closed != "/":
        folder, name = os.path.split(closed)
        others = (os.path.join(folder, each) for each in os.listdir(folder) if each != name)
        yield from (each for each in others if not os.path.islink(each))
        closed = folder


def mount_points() -> Iterator[str]:
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            path = re.sub(rb"\\(\d{3})", lambda found: bytes([int(found[1], 8)]), line.split()[4])
            yield os.fsdecode(path)


def from_plan(plan: dict[str, Any]) -> Isolation:
    return {"folders": Isolation, "landlock": Landlock, "namespaces": Namespaces}[plan["by"]](plan)
