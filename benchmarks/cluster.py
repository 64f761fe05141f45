"""What one task costs the caller and the scheduler, which is what limits a large cluster."""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import psutil

from kernel_pool.cli.main import main
from report import describe_machine

ROUNDS = 3
OUTPUT = "print('x' * 10_000)"
EVALUATOR = (
    "import runpy\ndef evaluate(path):\n    return -abs(sum(runpy.run_path(path)['x']) - 3.14159)\n"
)


@contextlib.contextmanager
def dask(folder):
    """Gives the scheduler's process and its file."""
    file = folder / "scheduler.json"
    flags = [
        "--host",
        "127.0.0.1",
        "--scheduler-file",
        file,
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    worker = ["worker", "--no-nanny", "--nthreads", "1", "--local-directory", folder]
    with contextlib.ExitStack() as stack:
        started = []
        for kind, *more in (["scheduler", "--port", "0"], worker, worker):
            words = [sys.executable, "-m", f"distributed.cli.dask_{kind}", *flags, *more]
            started.append(stack.enter_context(subprocess.Popen(words, stderr=subprocess.DEVNULL)))
            stack.callback(started[-1].kill)
        time.sleep(5)
        yield psutil.Process(started[0].pid), str(file)


def cost(scheduler, words):
    """Seconds: of the clock, of our processor time, and of the scheduler's."""

    def now():
        return time.perf_counter(), time.process_time(), sum(scheduler.cpu_times()[:2])

    before = now()
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
        assert main(words) == 0
    return [after - each for after, each in zip(now(), before, strict=True)]


def notebooks(count):
    for number in range(count):
        cells = [
            nbformat.v4.new_code_cell(OUTPUT),
            *(nbformat.v4.new_code_cell("1") for _ in range(9)),
        ]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), f"{number}.ipynb")
    return ["run", *(f"{number}.ipynb" for number in range(count)), "-o", "out"]


def combinations(count):
    new = nbformat.v4.new_code_cell
    cells = [*(new("1") for _ in range(8)), new("n = 0", metadata={"tags": ["parameters"]})]
    nbformat.write(nbformat.v4.new_notebook(cells=[*cells, new(OUTPUT)]), "sweep.ipynb")
    return ["run", "sweep.ipynb", "--matrix", f"n={','.join(map(str, range(count)))}", "-o", "out"]


def shared_combinations(count):
    """They all run on one worker."""
    return [*combinations(count), "--share"]


def candidates(count):
    Path("program.py").write_text("x = [0.11, 0.22, 0.33, 0.44, 0.55, 0.66, 0.77]\n")
    Path("evaluator.py").write_text(EVALUATOR)
    return [
        "evolve",
        "run",
        "program.py",
        "--evaluator",
        "evaluator.py",
        "--attempts",
        str(count),
        "--strategy",
        "evolutionary",
    ]


def for_each(scheduler, make, flags, few=20, many=220):
    """In milliseconds, from the difference between two sizes."""
    pairs = [[cost(scheduler, [*make(n), *flags]) for n in (few, many)] for _ in range(ROUNDS)]
    return [
        statistics.median(1000 * (b[at] - a[at]) / (many - few) for a, b in pairs)
        for at in range(3)
    ]


if __name__ == "__main__":
    describe_machine("distributed")
    print(
        "| For each | Locally | On two workers | Caller's CPU | Scheduler's CPU |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as name, dask(Path(name)) as (scheduler, file):
        os.environ["KPOOL_VERSIONS"] = name
        for make in (notebooks, combinations, shared_combinations, candidates):
            os.chdir(tempfile.mkdtemp(dir=name))
            figures = [
                for_each(scheduler, make, [])[0],
                *for_each(scheduler, make, ["--scheduler", file]),
            ]
            kind = make.__name__[:-1].replace("_", " ")
            print(f"| {kind} | {' | '.join(f'{each:.1f} ms' for each in figures)} |")
