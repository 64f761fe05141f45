"""What several test modules use."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
SANDBOXES = ["bubblewrap", "process"]
LANGUAGES = ["python", "deno", "bash", "sql"]
PATIENCE = 60  # for things that take milliseconds, on a machine that may be very busy


def tool_python(name):
    """An interpreter that tests/prepare.sh made. Outside CI, a missing one skips the test."""
    python = ROOT / ".tools" / name / "bin" / "python"
    if not python.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {python}; run tests/prepare.sh")
    return python


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return value


def descendants(of=None):
    return set(psutil.Process(of).children(recursive=True))


def running(processes):
    """Those that are neither gone nor zombies."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not running(processes))


def kpool(*arguments, cwd=None, env=None, input=""):
    return subprocess.run(
        [sys.executable, "-P", "-m", "kernel_pool", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=input,
        capture_output=True,
        text=True,
    )


def notebook(path, *cells, kernel="python3", language="python"):
    """Save a notebook. A cell is source text, or a ready-made cell."""
    made = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    spec = {"name": kernel, "display_name": kernel, "language": language}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": spec}), path)
    return path


def saved(path):
    found = nbformat.read(path, 4)
    nbformat.validate(found)
    return found


def printed(path):
    outputs = (output for cell in saved(path).cells for output in cell.get("outputs", ()))
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def succeeds(session, code, **options):
    result = session.run(code, **options)
    assert result.ok, (result.message, result.stderr)
    return result
