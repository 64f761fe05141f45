"""A copy lacks its original's child processes. To the copy they look killed, and get no signal.

Otherwise `subprocess` would take a missing child for one that succeeded, and `kill` would end the
original's. A copy's threads run before any code of ours does, so all is put in place before the
fork, and takes effect when the process id changes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from .. import processes
from ..noticing.wrapping import wrap

_noted: dict[int, dict[int, int]] = {}
"""By the id of each kernel that was copied: its children, and the wait status that a copy sees."""
_is_installed = False
os.register_at_fork(after_in_child=_noted.clear)  # a plain fork runs this, and a copy does not


def note() -> None:
    """Call this in the original, before each copy."""
    statuses = _noted[os.getpid()] = {}
    has_children = processes.has_children()
    if has_children or threading.active_count() > 1:  # a thread may still start one
        _install()
    for pid in _list() if has_children else ():
        with contextlib.suppress(ChildProcessError):
            statuses[pid] = _status_in_copy(pid)


def is_original(pid: int) -> bool:
    """Whether this process is a copy of that one, or a copy of such a copy."""
    return pid in _noted and pid != os.getpid()


def is_lost(pid: int) -> bool:
    """Whether the process is below an original. Each kernel leads a session of its own."""
    if _noted.keys() <= {os.getpid()} or is_original(pid) or _is_own(pid):
        return False
    return _noted_status(pid) is not None or is_original(_session_of(pid))


def were_lost() -> bool:
    """Whether this is a copy of a kernel that had children."""
    return any(found for kernel, found in [*_noted.items()] if is_original(kernel))


def living() -> list[int]:
    found = []
    for pid in _list():
        with contextlib.suppress(ChildProcessError):
            found += [] if _ending(pid) else [pid]
    return found


def orphans() -> list[int]:
    """The living processes that its children have left behind, such as a shell's `job &`."""
    found, own = [], os.getpid()
    for pid in processes.all_pids():
        if pid != own and _session_of(pid) == own and (fields := processes.stat_fields(pid)):
            is_orphan = _session_of(int(fields[1])) != own
            found += [pid] * (is_orphan and fields[0] != b"Z")
    return found


def _list() -> list[int]:
    try:
        found = []
        for task in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{task}/children", "rb", 0) as file:
                found += map(int, file.read().split())
    except OSError:
        return processes.children(os.getpid())
    return found


def _ending(pid: int) -> os.waitid_result | None:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def _status_in_copy(pid: int) -> int:
    """The real status of a child that has ended, which stays there for the original to collect."""
    if (ended := _ending(pid)) is None:
        return signal.SIGKILL.value
    return ended.si_status << 8 if ended.si_code == os.CLD_EXITED else ended.si_status


def _is_own(pid: int) -> bool:
    try:
        _status_in_copy(pid)
    except OSError:
        return False
    _forget(pid)
    return True


def _forget(pid: int) -> None:
    """Linux may give a child of ours the id that a lost one had."""
    for kernel in filter(is_original, [*_noted]):
        _noted[kernel].pop(pid, None)


def _session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return 0


def _noted_status(pid: int) -> int | None:
    found = (each.get(pid) for kernel, each in [*_noted.items()] if is_original(kernel))
    return next((status for status in found if status is not None), None)


def _lost_status(pid: int) -> int | None:
    """The wait status of a child that was left behind, or None for any other process."""
    if pid <= 0 or _noted.keys() <= {os.getpid()} or _is_own(pid):
        return None
    if (status := _noted_status(pid)) is not None:
        return status
    # A thread may have started it between `note` and the fork, and it may be gone by now.
    was_missed = is_lost(pid) or (pid < os.getpid() and not _session_of(pid))
    return signal.SIGKILL.value if was_missed else None


def _install() -> None:
    global _is_installed
    if not _is_installed:
        _is_installed = True
        wrap(os, "waitpid", _wait)
        wrap(os, "kill", _signal)
        wrap(os, "killpg", _signal_group)
        wrap(subprocess.Popen, "_internal_poll", _poll)
        wrap(subprocess.Popen, "_handle_exitstatus", _take_status)
        asyncio = sys.modules["asyncio"]  # the supervisor loads this file too, and does without
        wrap(asyncio.base_subprocess.BaseSubprocessTransport, "_process_exited", _take_code)
        asyncio.log.logger.addFilter(_is_about_no_lost_child)
        if hasattr(os, "pidfd_open"):
            wrap(os, "pidfd_open", _open)


def _wait(real: Any, pid: int, options: int) -> tuple[int, int]:
    try:
        found = real(pid, options)
    except ChildProcessError:
        if (status := _lost_status(pid)) is None:
            raise
        return pid, status
    _forget(pid)
    return found


def _signal(real: Any, pid: int, number: int) -> None:
    if isinstance(pid, int) and (is_lost(abs(pid)) or is_original(-pid)):
        raise ProcessLookupError(errno.ESRCH, "that process was left behind by a fork")
    real(pid, number)


def _signal_group(real: Any, group: int, number: int) -> None:
    _signal(lambda *_: real(group, number), -group, number)


def _open(real: Any, pid: int, flags: int = 0) -> int:
    """`signal.pidfd_send_signal` needs such a descriptor. A copy inherits none."""
    _signal(lambda *_: None, pid, 0)
    return real(pid, flags)


def _poll(real: Any, child: Any, *arguments: Any, **options: Any) -> int | None:
    """`Popen` polls through its own reference to the real `waitpid`."""
    if child.returncode is None and (status := _lost_status(child.pid)) is not None:
        child.returncode = os.waitstatus_to_exitcode(status)
    return real(child, *arguments, **options)


def _take_status(real: Any, child: Any, status: int) -> None:
    """A thread that began to wait before `_install` gets 0 for a missing child."""
    real(child, status or _noted_status(child.pid) or 0)


def _take_code(real: Any, transport: Any, code: int) -> None:
    """Such a thread of asyncio's gives 255 instead."""
    status = _noted_status(transport.get_pid()) if code == 255 else None
    real(transport, code if status is None else os.waitstatus_to_exitcode(status))


def _is_about_no_lost_child(record: Any) -> bool:
    is_unknown = str(record.msg).startswith("Unknown child process")
    return not (is_unknown and _noted_status(record.args[0]) is not None)
