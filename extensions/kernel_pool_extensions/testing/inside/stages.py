"""Runs each stage of test generation in a new interpreter.

Only a new one can have another hash seed, and the kernel then never imports the user's code. `run`
is the kernel's side, and `main` is the new interpreter's.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from typing import Any

from kernel_pool.sdk.inside import python_command

from . import loading

_SOLVER_WORK = "3000000"  # a limit on work repeats, where one on time does not


def run(order: dict[str, Any], hash_seed: int, patience: float) -> dict[str, Any]:
    """The stage's answer, which has a `failure` if the process gave none."""
    scratch = os.path.realpath(tempfile.mkdtemp())
    known = [path for path in sys.path if path and path != os.getcwd()]
    order |= {"scratch": scratch, "answer": f"{scratch}/answer", "sys_path": known}
    start = None
    if order["file"] is None:
        start = _folder_with(order["source"])
        order |= {"file": f"{start}/subject.py", "paths": [start]}
    added = {
        "PYTHONHASHSEED": str(hash_seed),
        "CROSSHAIR_SMT_RLIMIT": _SOLVER_WORK,
        "HYPOTHESIS_STORAGE_DIRECTORY": scratch,
        "PYTHONUTF8": "1",
    }
    with open(f"{scratch}/said", "w+b") as said:
        process = subprocess.Popen(
            python_command(f"{__name__}.main", order),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=said,
            cwd=start,
            env={**os.environ, **added},
            start_new_session=True,
        )
        failure = _wait(process, patience)
        said.seek(max(0, said.seek(0, os.SEEK_END) - 2000))
        log = said.read().decode(errors="replace").strip()
    try:
        with open(order["answer"], encoding="ascii") as file:
            return {**json.load(file), "log": log}
    except (OSError, ValueError):
        return {"failure": f"{failure}: {log.splitlines()[-1]}" if log else failure, "log": log}


@functools.lru_cache(1)
def _folder_with(source: str) -> str:
    """A folder in which the source text is `subject.py`."""
    folder = os.path.realpath(tempfile.mkdtemp())
    with open(f"{folder}/subject.py", "w", encoding="utf-8") as file:
        file.write(source)
    return folder


def _wait(process: subprocess.Popen[bytes], patience: float) -> str:
    try:
        return f"its process ended with status {process.wait(patience)}"
    except subprocess.TimeoutExpired:
        return f"it did not end in {patience:.0f} s"
    finally:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(order: dict[str, Any]) -> None:
    began, sys.path[:] = time.monotonic(), order["sys_path"]
    warnings.simplefilter("ignore")
    faulthandler.disable()
    loading.open_paths(order)
    answer = _answer(order, began)
    with open(order["answer"], "w", encoding="ascii") as file:
        json.dump(answer, file)
    os._exit(0)  # without waiting for threads that the module started


def _answer(order: dict[str, Any], began: float) -> dict[str, Any]:
    if order["stage"] == "observe":
        from .observing import observe

        return observe(order)
    if order["stage"] == "measure":
        from .measuring import measure

        return measure(order)
    if lacking := [name for name in ("pytest", "coverage") if not importlib.util.find_spec(name)]:
        return {"cannot_start": True, "lacking": lacking}
    from .campaign import Campaign
    from .trials import Bench

    try:
        bench = Bench(order)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"line {each.lineno}: " for each in frames if each.filename == order["file"]]
        said = f"{''.join(lines[-1:])}{type(error).__name__}: {error}"
        return {"cannot_start": True, "import_error": said[:500]}
    return Campaign(order, bench, began).run()
