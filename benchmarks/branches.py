"""Forks, atomic cells and sweeps, beside stock ipykernel and papermill.

The peers are unsandboxed. The pickle has protocol 5 and is read from the page cache.
"""

import contextlib
import itertools
import logging
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import numpy
import psutil

import kernel_pool as kp
from report import SANDBOXES, describe_machine, print_table
from sessions import CELLS, IMPORTS, STACK, Stock, contestants, medians, run

STATE_MB = 1024
STATE = "arrays = [numpy.random.default_rng(n).random(1 << 23) for n in range(16)]"
FIRST = "float(arrays[-1][-1])"
BRANCHES = 4
SLOW = "import time; time.sleep(10)"
VALUES = range(4)
BIN = Path(sys.executable).parent


@contextlib.contextmanager
def holding_the_state():
    with contextlib.ExitStack() as stack:
        sessions = {}
        for name in SANDBOXES:
            pool = stack.enter_context(kp.Pool(kp.Policy(sandbox=name), warm=0))
            sessions[name] = pool.session()
            run(sessions[name], f"import numpy; {STATE}")
        yield sessions


def fork(sessions, folder):
    exec(STATE, state := {"numpy": numpy})  # kpool: ignore[S102]
    with open(path := folder / "state.pickle", "wb") as file:
        pickle.dump(state.pop("arrays"), file, 5)

    def sample(opener):
        load = f"import pickle; arrays = pickle.load(open({str(path)!r}, 'rb'))\n"
        began = time.perf_counter()
        with contextlib.closing(opener()) as session:
            run(session, load * (opener is Stock) + FIRST)
            return (time.perf_counter() - began) * 1000

    return medians({"peer": Stock} | {name: each.fork for name, each in sessions.items()}, sample)


def idle_memory(sessions):
    """What the branches add to the sandbox's proportional set size, so their parent's copies too."""
    me, figures = psutil.Process(), {"peer": STATE_MB}

    def total():
        time.sleep(2)
        return sum(each.memory_full_info().pss for each in me.children(recursive=True))

    for name, session in sessions.items():
        before = total()
        with contextlib.ExitStack() as stack:
            for _ in range(BRANCHES):
                run(stack.enter_context(session.fork()), FIRST)
            figures[name] = (total() - before) / BRANCHES / 2**20
    return figures


def atomic():
    def sample(opener):
        with contextlib.closing(opener()) as session:
            run(session, f"{IMPORTS}; x = 0")
            if is_peer := isinstance(session, Stock):
                session.subscribe()
            times = []
            for _ in range(CELLS):
                began = time.perf_counter()
                result = session.run("x += 1; x", **{} if is_peer else {"atomic": True})
                times.append((time.perf_counter() - began) * 1000)
                assert is_peer or result.ok
            return statistics.median(times)

    with contestants(warm=0, preload=STACK) as openers:
        return medians(openers, sample)


def sweep(parent, above, *flags):
    folder = Path(tempfile.mkdtemp(dir=parent))
    new = nbformat.v4.new_code_cell
    cells = [
        new(f"{above}\ndata = list(range(1000))"),
        new("a = 0\nb = 0", metadata={"tags": ["parameters"]}),
        new("print(sum(data) * a + b)"),
    ]
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    book = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec})
    nbformat.write(book, folder / "sweep.ipynb")
    pairs = list(itertools.product(VALUES, VALUES))

    def call(*words):
        subprocess.run(list(map(str, words)), cwd=folder, check=True, capture_output=True)

    def papermill(pair):
        out = "peer/sweep.a={},b={}.ipynb".format(*pair)
        values = ("-p", "a", pair[0], "-p", "b", pair[1])
        call(BIN / "papermill", "sweep.ipynb", out, *values, "--no-progress-bar")

    figures, listed = {}, ",".join(map(str, VALUES))
    for name in ("peer", *SANDBOXES):
        (folder / name).mkdir()
        began = time.perf_counter()
        if name == "peer":
            with ThreadPoolExecutor(2) as two:
                list(two.map(papermill, pairs))
        else:
            matrix = ("--matrix", f"a={listed}", "--matrix", f"b={listed}", *flags)
            call(BIN / "kpool", "run", "sweep.ipynb", *matrix, "-j2", "-o", name, "--sandbox", name)
        figures[name] = time.perf_counter() - began
        for a, b in pairs:
            saved = nbformat.read(folder / name / f"sweep.a={a},b={b}.ipynb", 4)
            assert saved.cells[-1].outputs[0].text == f"{499500 * a + b}\n"
    return figures


if __name__ == "__main__":
    logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    describe_machine("ipykernel", "numpy", "pandas", "papermill")
    with tempfile.TemporaryDirectory() as name:
        with holding_the_state() as sessions:
            rows = [
                ("Fork to first result, with 1 GiB", "ms", 50, fork(sessions, Path(name))),
                ("Memory of an idle branch, against the state", "MB", 50, idle_memory(sessions)),
            ]
        rows += [
            ("A small atomic cell with the stack, against a plain one", "ms", 0.5, atomic()),
            (
                "16 combinations after 10 s of cells, with --share",
                "s",
                7,
                sweep(name, SLOW, "--share"),
            ),
            ("16 separate combinations that import the stack", "s", 3, sweep(name, IMPORTS)),
        ]
    sys.exit(0 if print_table(rows) else 1)
