"""Forks this process, as a child or as an orphan."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import warnings

_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the interpreter's lock
_fork, _setsid = _libc.fork, _libc.setsid
_before, _in_parent, _in_child = (
    ctypes.PYFUNCTYPE(None)((f"PyOS_{name}", ctypes.pythonapi))
    for name in ("BeforeFork", "AfterFork_Parent", "AfterFork_Child")
)


def fork() -> int:
    if sys.version_info < (3, 12):
        return os.fork()
    with warnings.catch_warnings():  # about other threads, which are reported
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def fork_orphan() -> bool:
    """True in a copy that leads a session and is the subreaper's child. Raises OSError."""
    # Only the second fork needs a working interpreter, unless a thread may ask for its lock.
    alone = len(sys._current_frames()) == 1  # pyright: ignore[reportPrivateUsage]
    if pid := _bare_fork() if alone else fork():
        with contextlib.suppress(ChildProcessError):
            if (error := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) > 0:
                raise OSError(error, os.strerror(error))
        return False
    _setsid()
    try:
        if pid := _fork() if alone else fork():
            os._exit(ctypes.get_errno() if pid < 0 else 0)
    except BaseException as error:
        os._exit(getattr(error, "errno", None) or 1)
    if alone:
        _in_child()
    _setsid()
    return True


def _bare_fork() -> int:
    _before()
    if pid := _fork():
        error = ctypes.get_errno()
        _in_parent()
        if pid < 0:
            raise OSError(error, os.strerror(error))
    return pid
