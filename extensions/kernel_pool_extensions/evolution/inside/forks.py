"""Measures each candidate in a fork of the kernel, and then ends all that it has started."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import tempfile
import time
from typing import Any

from kernel_pool.sdk.inside import Fork

from .scoring import measure

_SUBREAPER = 36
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


def run(order: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Gives the `answer` or how the fork `ended`, and whether this sandbox is still `clean`."""
    folder = tempfile.mkdtemp()

    def work(parent: Fork) -> None:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        parent.send(measure(order))

    worker, answer, is_late = Fork(work, detached=True), None, False
    try:
        answer = next(worker.messages(seconds), None)
    except TimeoutError:
        is_late = True
    exit_code = worker.end()
    are_gone = _end_the_rest()
    shutil.rmtree(folder, ignore_errors=True)
    is_clean = are_gone and _files() == _untouched
    return {"answer": answer, "ended": None if is_late else exit_code, "clean": is_clean}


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
