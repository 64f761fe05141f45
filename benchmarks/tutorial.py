"""A whole `kpool run` from cold, beside `pytest --nbmake -n 2`, on a tutorial repository.

Both run two notebooks at a time with one BLAS thread each. pytest loads only the two plugins that
it needs. Contestants take turns, and each figure is a median.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from report import SANDBOXES, describe_machine, print_table
from tutorial_notebooks import NOTEBOOKS, write_all

ROUNDS = 3
BIN = Path(sys.executable).parent
ENV = {
    **os.environ,
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "VIRTUAL_ENV": sys.prefix,
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
COMMANDS = {
    "peer": "pytest -q -p nbmake.pytest_plugin -p xdist.plugin --nbmake -n 2 .",
    **{name: f"kpool run . -j 2 --sandbox {name}" for name in SANDBOXES},
}


def seconds_inside_cells(folder):
    """Under nbclient. This also fills the caches, for every contestant alike."""
    total = 0
    for path in sorted(folder.glob("*.ipynb")):
        notebook = nbformat.read(path, 4)
        NotebookClient(notebook).execute(cwd=folder, env=ENV, stderr=subprocess.DEVNULL)
        for times in (cell.metadata.execution for cell in notebook.cells[1:]):
            busy, idle = (
                datetime.fromisoformat(times[f"iopub.status.{s}"]) for s in ("busy", "idle")
            )
            total += (idle - busy).total_seconds()
    return total


def timed(command, folder):
    shutil.rmtree(Path(ENV["XDG_CACHE_HOME"], "kpool"), ignore_errors=True)  # the last run's times
    began = time.perf_counter()
    done = subprocess.run(command.split(), cwd=folder, env=ENV, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    assert done.returncode == 0 and f"{NOTEBOOKS} passed" in done.stdout, done
    return seconds


if __name__ == "__main__":
    describe_machine("ipykernel", "nbmake", "pytest-xdist")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "notebooks")
        folder.mkdir()
        ENV["XDG_CACHE_HOME"] = f"{name}/cache"
        write_all(folder)
        print(f"Inside cells under nbclient: {seconds_inside_cells(folder):.1f} s\n")
        samples = {name: [] for name in COMMANDS}
        for _ in range(ROUNDS):
            for name, command in COMMANDS.items():
                samples[name].append(timed(command, folder))
    figures = {name: statistics.median(values) for name, values in samples.items()}
    sys.exit(0 if print_table([("Tutorial repository, from cold", "s", 3, figures)]) else 1)
