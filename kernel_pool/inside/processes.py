"""Finding, waiting for and ending the processes below a subreaper."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Collection, Iterator

_EXITING, _SIGKILL = 4, 1 << 8


def stat_fields(pid: int) -> list[bytes] | None:
    """The fields of /proc/PID/stat that follow the name, or None if the process is gone."""
    data = read_proc(f"/proc/{pid}/stat")
    return data.rpartition(b") ")[2].split() if data else None


def is_dying(pid: int) -> bool:
    """Whether a process has been killed, is exiting or is gone."""
    # The process's SIGKILL stays pending. Its thread's is cleared a moment before the exit begins.
    found = re.search(rb"^ShdPnd:\s*(\w+)", read_proc(f"/proc/{pid}/status"), re.MULTILINE)
    if found and int(found[1], 16) & _SIGKILL:
        return True
    fields = stat_fields(pid)
    return not fields or bool(int(fields[6]) & _EXITING or int(fields[28]) & _SIGKILL)


def read_proc(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(fd, 4096)
    except OSError:
        return b""
    finally:
        os.close(fd)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def open_paths(pid: int) -> Iterator[tuple[str, bool]]:
    """Its current folder and what it has open, each with whether it can write through that."""
    with contextlib.suppress(OSError):  # it has ended, or is outside the sandbox
        yield os.readlink(f"/proc/{pid}/cwd"), False
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                link = f"/proc/{pid}/fd/{fd}"
                yield os.readlink(link), bool(os.lstat(link).st_mode & stat.S_IWUSR)


def children(parent: int | None = None) -> list[int]:
    """The children of this process, or of `parent`."""
    wanted = b"%d" % (parent or os.getpid())
    return [pid for pid in all_pids() if (fields := stat_fields(pid)) and fields[1] == wanted]


def child_names(parent: int, skipped: Collection[int] = ()) -> list[str]:
    """Name the living children of a process, for a message."""
    try:
        pids = []
        for task in os.listdir(f"/proc/{parent}/task"):
            with open(f"/proc/{parent}/task/{task}/children", "rb", 0) as file:
                pids += map(int, file.read().split())
    except OSError:
        pids = children(parent)
    found = (read_proc(f"/proc/{pid}/stat") for pid in pids if pid not in skipped)
    parts = (re.match(rb"(\d+) \((.*)\) [^ZX]", line, re.DOTALL) for line in found)
    return [f"the child process {os.fsdecode(each[2])!r}" for each in parts if each]


def reap() -> Iterator[tuple[int, int]]:
    """Yield (pid, return code) of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            yield found[0], os.waitstatus_to_exitcode(found[1])


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def wait_for(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def kill_descendants(
    spare: Callable[[int], bool] | None = None, wait: Callable[[list[int]], None] = wait_for
) -> None:
    """Kill and reap all that is below this process, but for the children that are to be spared.

    Only direct children and their groups are signalled: their ids cannot be reused before we reap
    them, and their own children become ours as they die.
    """
    while has_children():
        doomed = [pid for pid in children() if not (spare and spare(pid))]
        if not doomed:
            if spare:
                return
            time.sleep(0.001)  # a fork raced the scan
        for pid in doomed:
            kill_group(pid)
        wait(doomed)


def kill_group(child: int) -> None:
    """Kill a child, and the process group that it leads if it leads one."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)


def die_like(returncode: int) -> None:
    """End this process the way that a child ended."""
    if returncode < 0:
        with contextlib.suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    os._exit(returncode & 0xFF)


class ChildWatch:
    """A descriptor that becomes readable when a child ends, or a traced thread stops."""

    def __init__(self) -> None:
        self.fd, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.siginterrupt(signal.SIGCHLD, False)  # or a call that `notices` holds would fail

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.fd, 4096)

    def close(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        os.close(self.fd)
        os.close(self._write_end)
