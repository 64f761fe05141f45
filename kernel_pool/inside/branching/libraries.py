"""What well-known Python libraries need around a fork of a live kernel."""

from __future__ import annotations

import contextlib
import gc
import io
import sys
from typing import Any

from ..protocol import Paused

_TRACKERS = (
    "multiprocessing.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
    "loky.backend.resource_tracker",
)
_EXECUTORS = ("joblib.externals.loky.reusable_executor", "loky.reusable_executor")


def before_fork() -> Paused:
    """Stop joblib's idle workers. It starts new ones when it next needs them."""
    for name in _EXECUTORS:
        executor = getattr(sys.modules.get(name), "_executor", None)
        if executor is not None and not getattr(executor, "_pending_work_items", None):
            executor.shutdown(wait=True)
    return Paused(own_children=[each._pid for each in _trackers() if each._pid])


def in_copy() -> None:
    for tracker in _trackers():
        tracker._fd = tracker._pid = None
    getattr(sys.modules.get("multiprocessing.process"), "_children", set()).clear()


def _trackers() -> list[Any]:
    """The resource trackers, which watch the original's semaphores. A copy starts its own."""
    found = (getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS)
    return [each for each in found if each is not None]


def flush_files() -> None:
    for file in gc.get_objects():  # only what this kernel made: the template's are frozen
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
