"""Runs in the kernel: unpacks the other modules, and starts a new interpreter for each stage.

Only a new one can have another hash seed, and the kernel then never imports the user's code.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from typing import Any

_START = (
    "import json, sys; order = json.load(open(sys.argv.pop())); sys.path[:] = order['sys_path']; "
    "from kpool_testing.stages import main; main(order)"
)
_SOLVER_WORK = "3000000"  # a limit on work repeats, where one on time does not


class Launcher:
    def __init__(self, modules: dict[str, str], source: str | None) -> None:
        self._scratch = os.path.realpath(tempfile.mkdtemp())
        # Hypothesis takes constants from every module that is not in a folder of tests.
        self._ours = os.path.join(self._scratch, "tests")
        os.makedirs(f"{self._ours}/kpool_testing")
        for name, text in modules.items():
            _write(f"{self._ours}/kpool_testing/{name}.py", text)
        self._place: dict[str, Any] = {}
        if source is not None:
            os.mkdir(folder := f"{self._scratch}/source")
            _write(f"{folder}/subject.py", source)
            self._place = {"file": f"{folder}/subject.py", "paths": [folder], "start": folder}
        self.answer: dict[str, Any] = {}

    def run(self, order: dict[str, Any], hash_seed: int, patience: float) -> None:
        """It sets `answer`, which has a `failure` if the process gave none."""
        scratch = tempfile.mkdtemp(dir=self._scratch)
        known = [path for path in sys.path if path and path != os.getcwd()]
        order = {**order, **self._place, "scratch": scratch, "answer": f"{scratch}/answer"}
        _write(f"{scratch}/order", json.dumps({**order, "sys_path": [*known, self._ours]}))
        added = {
            "PYTHONHASHSEED": str(hash_seed),
            "CROSSHAIR_SMT_RLIMIT": _SOLVER_WORK,
            "HYPOTHESIS_STORAGE_DIRECTORY": scratch,
            "PYTHONUTF8": "1",
        }
        with open(f"{scratch}/said", "w+b") as said:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    "import sys; del sys.path[0]; " + _START,
                    f"{scratch}/order",
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=said,
                cwd=order.get("start"),
                env={**os.environ, **added},
                start_new_session=True,
            )
            failure = _wait(process, patience)
            said.seek(max(0, said.seek(0, os.SEEK_END) - 2000))
            last = said.read().decode(errors="replace").strip()
        try:
            with open(order["answer"], encoding="ascii") as file:
                self.answer = json.load(file)
        except (OSError, ValueError):
            self.answer = {"failure": f"{failure}: {last.splitlines()[-1]}" if last else failure}
        if last:
            print(last, file=sys.stderr)


def _wait(process: subprocess.Popen[bytes], patience: float) -> str:
    try:
        return f"its process ended with status {process.wait(patience)}"
    except subprocess.TimeoutExpired:
        return f"it did not end in {patience:.0f} s"
    finally:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
