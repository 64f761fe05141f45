"""The kernel's side: it forks a worker for each run of tests or search, and relays its messages."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import sys
import traceback
from typing import Any

from kernel_pool.sdk.inside import Fork

from . import imports
from .finding import suits_pytest

_workers: dict[str, Fork] = {}


def start(key: str, role: str, order: dict[str, Any]) -> None:
    """Have a worker run `serve` of the module `role`."""
    _keep_the_project_out()
    module = importlib.import_module(f"{__package__}.{role}")
    for name in ("path", "test_path"):
        order[name] = os.path.abspath(order[name])
    if not os.path.isfile(order["test_path"]):
        raise FileNotFoundError(f"there is no {os.path.relpath(order['test_path'])}")
    if suits_pytest(order["test_path"]):
        preload()

    def work(parent: Fork) -> None:
        try:
            imports.prefer_this_folder(order["path"], order["test_path"])
            module.serve(order, parent)
        except BaseException:
            parent.send({"failure": traceback.format_exc()[-1000:]})

    _workers[key] = Fork(work, detached=True)


@functools.lru_cache(1)
def preload() -> None:
    """Import pytest once for all workers. Its plugins can take longer to load than tests to run."""
    _keep_the_project_out()
    importlib.import_module(f"{__package__}.running")
    if not importlib.util.find_spec("pytest"):
        return
    importlib.import_module("pytest")
    for package in importlib.metadata.distributions():
        for entry in package.entry_points:
            if entry.group == "pytest11":
                with contextlib.suppress(Exception):  # pytest will say what is wrong
                    entry.load()


def exchange(key: str, order: Any, seconds: float) -> dict[str, Any]:
    """Send the order, unless it is None, and wait for the worker's next message."""
    worker = _workers[key]
    try:
        if order is not None:
            worker.send(order)
        message = worker.receive(seconds)
    except TimeoutError:
        return {}
    except (EOFError, OSError):
        return {"ended": True}
    return message if "failure" in message else {"message": message}


def stop(key: str) -> None:
    """End the worker and all that it started."""
    _workers.pop(key).end()


def _keep_the_project_out() -> None:
    """The kernel must import nothing of the project's. Each worker puts the folder back."""
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != os.getcwd()]
