"""A whole `kpool run` from cold, beside nbmake, papermill and ploomber-engine, on a tutorial.

All run two notebooks at a time with one BLAS thread each. pytest loads only the two plugins that it
needs. papermill is imported once by each of two processes. ploomber-engine runs cells in its own
process, so each notebook gets a fork of one that has imported it. Contestants take turns, and each
figure is a median.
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
    "PLOOMBER_STATS_ENABLED": "false",
    "PLOOMBER_VERSION_CHECK_DISABLED": "true",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
PLOOMBER = "ploomber-engine==0.0.33"
IN_TWO_PROCESSES = """
import glob, multiprocessing.pool, sys
sys.path.append(sys.argv[2])
from {} import execute_notebook
def run(path):
    execute_notebook(path, None, progress_bar=False)
    return 1
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=int(sys.argv[1])) as pool:
    print(sum(pool.map(run, sorted(glob.glob("*.ipynb")), 1)), "passed")
"""
# What no runner can save: the cells under `exec`, with their plots drawn and their imports free.
CELLS_ALONE = """
import glob, io, json, multiprocessing, sys, time
import matplotlib.pyplot as plt, pandas, scipy.stats, sklearn.linear_model, sklearn.model_selection
import IPython.display
def draw():
    if plt.get_fignums():
        plt.savefig(io.BytesIO(), format="png", bbox_inches="tight")
        plt.close()
def run(path):
    sys.stdout, names = io.StringIO(), {"__name__": "__main__"}
    for cell in json.load(open(path))["cells"][1:]:
        exec("".join(line for line in cell["source"] if not line.startswith("%")), names)
        draw()
plt.switch_backend("agg"), plt.plot([1]), draw()
with multiprocessing.get_context("fork").Pool(2) as pool:
    began = time.perf_counter()
    pool.map(run, sorted(glob.glob("*.ipynb")), 1)
    print(time.perf_counter() - began)
"""


def commands(extra):
    """`extra` is a folder with ploomber-engine, which the tests have no use for."""
    flags = ["--quiet", "--compile-bytecode", "--target", extra, "--python", sys.executable]
    subprocess.run([BIN / "uv", "pip", "install", *flags, PLOOMBER], check=True)
    return {
        "nbmake": "pytest -q -p nbmake.pytest_plugin -p xdist.plugin --nbmake -n 2 .".split(),
        "papermill": ["python", "-c", IN_TWO_PROCESSES.format("papermill"), "1000", extra],
        "ploomber-engine": ["python", "-c", IN_TWO_PROCESSES.format("ploomber_engine"), "1", extra],
        **{name: f"kpool run . -j 2 --sandbox {name}".split() for name in SANDBOXES},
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
    done = subprocess.run(command, cwd=folder, env=ENV, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    assert done.returncode == 0 and f"{NOTEBOOKS} passed" in done.stdout, done
    return seconds


if __name__ == "__main__":
    describe_machine("ipykernel", "nbmake", "papermill", "pytest-xdist")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "notebooks")
        folder.mkdir()
        ENV["XDG_CACHE_HOME"] = f"{name}/cache"
        write_all(folder)
        print(f"Inside cells under nbclient: {seconds_inside_cells(folder):.1f} s\n")
        ENV["PLOOMBER_HOME_DIR"] = name
        contestants = commands(f"{name}/extra")
        samples = {name: [] for name in contestants}
        alone = []
        for _ in range(ROUNDS):
            floor = ["python", "-c", CELLS_ALONE]
            alone.append(float(subprocess.check_output(floor, cwd=folder, env=ENV)))
            for name, command in contestants.items():
                samples[name].append(timed(command, folder))
    figures = {name: statistics.median(values) for name, values in samples.items()}
    peers = {name: figure for name, figure in figures.items() if name not in SANDBOXES}
    print(", ".join(f"{name} {figure:.1f} s" for name, figure in peers.items()), end="\n\n")
    print(f"The cells alone, with no runner and no imports: {statistics.median(alone):.1f} s\n")
    figures["peer"] = min(peers.values())
    sys.exit(0 if print_table([("Tutorial repository, from cold", "s", 4, figures)]) else 1)
