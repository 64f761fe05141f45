"""Resuming a notebook: an edit beside papermill, what the states cost, and the differential test.

papermill is imported before its clock starts, and saves no notebook until its end. Ours is timed
from the save of the notebook to that of its output. Contestants take turns, and each figure is a
median.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import papermill
import psutil
from nbformat import v4, write

import kernel_pool as kp
from kernel_pool.runner import in_session, resuming
from kernel_pool.runner.notebook import NotebookRun, Observer
from report import describe_machine
from tutorial_notebooks import write_all

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from resume_model import Model

ROUNDS = 3
POLICY = {"sandbox": "bubblewrap", "memory_mb": 4096}
FIT = [
    "import time, numpy, pandas\nfrom sklearn.ensemble import RandomForestClassifier",
    "began = time.monotonic()\nframe = pandas.read_csv('data.csv')",
    "X, y = frame.drop(columns='0').to_numpy(), frame['0'] > 0",
    "model = RandomForestClassifier(1, max_depth=8, warm_start=True, random_state=0)\n"
    "while time.monotonic() < began + 30:\n    model.fit(X, y).n_estimators += 1",
]
LAST = "print('edit {}', frame.shape, len(model.estimators_) > 0, y.mean())"
ARRAYS = "import numpy\narrays = [numpy.random.default_rng(n).random(1 << 23) for n in range(16)]"


def save(path, cells):
    notebook = v4.new_notebook(cells=[*map(v4.new_code_cell, cells)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "", "language": "python"}
    write(notebook, partial := path.with_name(".partial"))
    partial.replace(path)
    return path


def an_edit(folder):
    """The seconds that papermill takes, and those from a save to its output and its verdict."""
    import numpy
    import pandas

    pandas.DataFrame(numpy.random.default_rng(0).normal(size=(200_000, 20))).to_csv(
        folder / "data.csv", index=False
    )
    path, peers, ours = save(folder / "fit.ipynb", [*FIT, LAST.format("first")]), [], []
    ends = []
    peers_path = save(folder / "peer.ipynb", [*FIT, LAST.format("peer")])
    command = [sys.executable, "-m", "kernel_pool", "run", "--watch", path.name, "-o", "out"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as watch:

        def until(start):
            assert any(line.startswith(start) for line in watch.stdout), start

        try:
            until("Watching")
            for turn in range(ROUNDS):
                began = time.perf_counter()
                options = {"progress_bar": False, "request_save_on_cell_execute": False}
                papermill.execute_notebook(peers_path, folder / "p.ipynb", cwd=folder, **options)
                peers.append(time.perf_counter() - began)
                for edit in (f"{turn}.{n}" for n in range(5)):
                    time.sleep(1.3)
                    save(path, [*FIT, LAST.format(edit)])
                    began = time.perf_counter()
                    while f"edit {edit} (200000" not in (folder / "out/fit.ipynb").read_text():
                        assert time.perf_counter() < began + 60
                        time.sleep(0.002)
                    ours.append(time.perf_counter() - began)
                    until("ok")
                    ends.append(time.perf_counter() - began)
        finally:
            watch.terminate()
    return map(statistics.median, (peers, ours, ends))


def first_runs(folder):
    """The seconds for the tutorial's notebooks, each in a new session: without states, and with."""
    write_all(folder)
    paths = sorted(folder.glob("*.ipynb"))

    def plainly(session, path):
        """The same run of the notebook, with nothing traced and nothing kept."""
        job, options, plan = in_session._planned(session._session, path, None, None)
        about = options.rules, options.secrets, job.progress, Observer()
        run = NotebookRun(resuming._as_notebook(session._session), plan, *about, caller=None)
        session._portal.call(lambda _: run.run())
        assert len(job.progress.cells) == len(plan.steps) and not job.progress.failures

    def with_states(session, path):
        assert session.run_notebook(path).ok

    samples = {plainly: [], with_states: []}
    with kp.Pool(kp.Policy(**POLICY, workdir=folder), warm=0) as pool:
        for _ in range(ROUNDS):
            totals = dict.fromkeys(samples, 0)
            for path in paths:
                for run in samples:
                    began = time.perf_counter()
                    with pool.session() as session:
                        run(session, path)
                    totals[run] += time.perf_counter() - began
            for run, total in totals.items():
                samples[run].append(total)
    return [*map(statistics.median, samples.values())]


def memory(folder):
    """The MB of a sandbox after 100 small cells: with no states, resuming's, and those of undo."""
    cells = [ARRAYS, *(f"x{n} = float(arrays[{n % 16}][:{n + 1}].sum())" for n in range(100))]
    figures = []
    for way in ("plain", "resuming", "undo"):
        with kp.Pool(kp.Policy(**POLICY), warm=0, undo=50 * (way == "undo")) as pool:
            pool.session().close()
            time.sleep(0.5)
            before = set(psutil.Process().children(recursive=True))
            session = pool.session()
            if way == "resuming":
                assert session.run_notebook(save(folder / "small.ipynb", cells)).ok
            else:
                assert all(session.run(code).ok for code in cells)
            time.sleep(2)
            family = set(psutil.Process().children(recursive=True)) - before
            figures.append((sum(map(megabytes, family)), len(family) - 2))
    return figures


def megabytes(process):
    """Its share of the pages that it maps, and its page tables."""
    tables = re.search(r"VmPTE:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return (process.memory_full_info().pss + int(tables[1]) * 1024) / 2**20


def against_clean_runs(folder, edits):
    """Raises at the first difference. Returns how many cells were kept, and how many ran."""
    kept = ran = 0
    with kp.Pool(warm=0) as pool:
        for seed in range(100, 100 + edits // 50):
            model = Model(
                lambda **more: pool.session(policy=kp.Policy(**POLICY, **more)),
                folder / str(seed),
                seed,
            )
            with model.session:
                for _ in range(50):
                    model.step()
            kept, ran = kept + model.kept, ran + model.ran
    return kept, ran


def in_a_new_folder(measure, *arguments):
    with tempfile.TemporaryDirectory() as name:
        return measure(Path(name), *arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edits", type=int, default=1000, help="of the differential test")
    edits = parser.parse_args().edits
    describe_machine("ipykernel", "papermill")
    (peer, ours, end), (plain, kept) = in_a_new_folder(an_edit), in_a_new_folder(first_runs)
    (alone, _), *with_states = in_a_new_folder(memory)
    rows = [
        ("Save to result, after a fit of 30 s", f"{peer:.1f} s", f"{ours * 1000:.0f} ms"),
        ("The tutorial's first run, with states kept", f"{plain:.1f} s", f"{kept:.1f} s"),
    ]
    ratios = [(f"{peer / ours:.0f}x", "200x", peer / ours >= 200)]
    ratios += [(f"{kept / plain - 1:+.0%}", "+15%", kept / plain <= 1.15)]
    for way, (size, states) in zip(("resuming", "undo=50"), with_states, strict=True):
        rows += [(f"Memory with {way}: {states} states", f"{alone:.0f} MB", f"{size:.0f} MB")]
        ratios += [(f"{size / alone - 1:+.0%}", "+25%", size / alone <= 1.25)]
    print("| Measure | Peer | bubblewrap | Target |\n|---|---|---|---|")
    for (measure, theirs, own), (ratio, target, met) in zip(rows, ratios, strict=True):
        print(f"| {measure} | {theirs} | {own} ({ratio}) | {target}{', missed' * (not met)} |")
    print(f"\nThe kernel's exit handlers had run {end * 1000:.0f} ms after the save.", flush=True)
    kept, ran = in_a_new_folder(against_clean_runs, edits)
    print(
        f"\n{edits:,} edits gave a clean run's results. {kept:,} cells were kept, and {ran:,} ran."
    )
    sys.exit(not all(met for *_, met in ratios))
