"""Runs a function in a fork of the kernel, and then ends all that it has started.

A session's own `fork` costs twice as much, since its copy must be a whole kernel.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import select
import shutil
import signal
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

_SUBREAPER = 36
_LONGEST_ANSWER = 1 << 16
_PATIENCE = 1  # seconds for the processes that are left to end

_private: list[str] = []
_untouched: list[object] = []


def prepare(has_mounts: bool) -> None:
    """Once, when all is imported."""
    with contextlib.suppress(AttributeError):  # Linux alone has it
        ctypes.CDLL(None).prctl(_SUBREAPER, 1, 0, 0, 0)
    _private[:] = os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()
    _private.extend(["/tmp", "/dev/shm"] * has_mounts)
    _untouched[:] = _files()
    gc.freeze()  # or each fork would copy the pages that a collection touches


def run(work: Callable[[Any], Any], order: Any, seconds: float) -> None:
    """Prints JSON: the `answer` or how it `ended`, and whether this sandbox is still `clean`."""
    folder, (ours, theirs) = tempfile.mkdtemp(), os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pid = os.fork()
    if not pid:
        _in_the_fork(work, order, folder, theirs)
    os.close(theirs)
    answer = _line(ours, pid, time.monotonic() + seconds)
    os.close(ours)
    with contextlib.suppress(OSError):
        os.kill(-pid, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    ended = None if answer is None else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    are_gone = _end_the_rest()
    shutil.rmtree(folder, ignore_errors=True)
    text = answer.decode(errors="replace") if answer else ""
    print(
        json.dumps({"answer": text, "ended": ended, "clean": are_gone and _files() == _untouched})
    )


def _in_the_fork(work: Callable[[Any], Any], order: Any, folder: str, out: int) -> None:
    dumps, write, leave, process = json.dumps, os.write, os._exit, os.getpid()
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in {*map(int, os.listdir("/dev/fd"))} - {out, nowhere}:
            with contextlib.suppress(OSError):  # it must not speak for the kernel
                if descriptor < 3 or not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    os.dup2(nowhere, descriptor, descriptor < 3)
        sys.stdin = sys.stdout = sys.stderr = open(os.devnull, "r+")  # noqa: SIM115
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        answer = dumps(work(order)).encode() + b"\n"
        if os.getpid() == process:  # and not a copy that it has forked
            write(out, answer)
    finally:
        leave(1)


def _line(descriptor: int, pid: int, deadline: float) -> bytes | None:
    """None if the time is up. A child of the fork may hold the pipe open after it has ended."""
    heard, waits = b"", select.poll()
    waits.register(descriptor, select.POLLIN)
    while not heard.endswith(b"\n") and len(heard) < _LONGEST_ANSWER:
        if (left := deadline - time.monotonic()) < 0:
            return None
        if waits.poll(min(left, 0.1) * 1000):
            if not (data := os.read(descriptor, _LONGEST_ANSWER)):
                break
            heard += data
        elif os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
    return heard


def _end_the_rest() -> bool:
    """Those that left its group come to us as their parents end."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        with contextlib.suppress(OSError), open("/proc/thread-self/children") as children:
            for each in children.read().split():
                os.kill(int(each), signal.SIGKILL)
        time.sleep(0.001)
    return False


def _files() -> list[object]:
    """Of the private folders, but not of grants in them. Any change to a file sets its `ctime`."""
    found: list[object] = []
    for up, folders, names in (step for top in _private for step in os.walk(top)):
        found.append(sorted(folders))
        folders[:] = sorted(each for each in folders if os.access(os.path.join(up, each), os.W_OK))
        with contextlib.suppress(OSError):
            found += [
                (each, os.lstat(os.path.join(up, each)).st_ctime_ns) for each in sorted(names)
            ]
    return found
