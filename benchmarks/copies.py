"""Copies of a session with threads and files, beside a pickle and `cp -a`; and the model test.

`cp -a` runs in the same sandbox, on the same folder, and its time includes no start of a cell.
"""

import argparse
import contextlib
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import kernel_pool as kp
from report import describe_machine
from sessions import Stock, medians, run

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from copy_model import Model

LIBRARIES = Path(__file__).resolve().parent.parent / ".tools/libraries/bin/python"
STATE = """
import numpy, polars
arrays = [numpy.random.default_rng(n).random(1 << 23) for n in range(16)]
frame = polars.DataFrame({'k': numpy.arange(10_000) % 7})
"""
FIRST = "float(arrays[-1][-1]), frame.lazy().group_by('k').len().collect().height"
FILL = """
import os
for n in range({count}):
    os.makedirs(f'data/{{n % 100}}', exist_ok=True)
    with open(f'data/{{n % 100}}/{{n}}', 'wb') as file: file.write(os.urandom({size}))
"""
COPY = """
import subprocess, time
began = time.perf_counter(); subprocess.run(['cp', '-a', 'data', '../copy'], check=True)
took = time.perf_counter() - began; subprocess.run(['rm', '-r', '../copy'], check=True); took * 1000
"""
ROUNDS = 11


def timed(work):
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def with_threads(folder):
    policy = kp.Policy(sandbox="bubblewrap", python=LIBRARIES, write=[folder], timeout=120)
    path = str(folder / "state.pickle")
    load = f"import pickle; arrays, frame = pickle.load(open({path!r}, 'rb'))\n"
    with kp.Pool(policy, warm=0) as pool, pool.session() as session:
        run(session, f"{STATE}\n{FIRST}")
        run(
            session,
            f"import pickle\nwith open({path!r}, 'wb') as f: pickle.dump((arrays, frame), f, 5)",
        )
        assert session.run("import os; len(os.listdir('/proc/self/task'))").value > 3

        def peer():
            return Stock(LIBRARIES)

        def sample(opener):
            began = time.perf_counter()
            with contextlib.closing(opener()) as copy:
                run(copy, load * (opener is peer) + FIRST)
                return (time.perf_counter() - began) * 1000

        figures = medians({"peer": peer, "ours": session.fork}, sample)
    return figures["peer"], figures["ours"]


def with_files(count, size):
    """The times of `cp -a`, of each further fork, its first cell, and a checkpoint and a rollback."""
    copies, forks, cells, undos = [], [], [], []
    with kp.Pool(kp.Policy(sandbox="bubblewrap"), warm=0) as pool, pool.session() as session:
        run(session, FILL.format(count=count, size=size))
        session.fork()
        for _ in range(ROUNDS):  # every branch stays open
            copies.append(session.run(COPY).value)
            forks.append(timed(session.fork))
            cells.append(timed(lambda: run(session.children[-1], "open('data/7/7', 'rb').read(1)")))
        for turn in range(ROUNDS):
            run(session, f"open('data/1/1', 'w').write('{turn}')")
            saved = []
            took = timed(lambda: saved.append(session.checkpoint()))  # noqa: B023
            run(session, "open('data/2/2', 'w').write('changed')")
            undos.append(took + timed(lambda: session.rollback(saved[0])))  # noqa: B023
            assert len(session.download("data/2/2")) == size
    return tuple(map(statistics.median, (copies, forks, cells, undos)))


def against_the_model(steps):
    """Raises at the first difference or hang. Returns the growth in descriptors and processes."""
    me = psutil.Process()

    def count():
        time.sleep(1)
        family = [me, *me.children(recursive=True)]
        return len(family), sum(each.num_fds() for each in family)

    with kp.Pool(kp.Policy(sandbox="bubblewrap"), warm=0) as pool:
        pool.session().close()
        before = count()
        for ballast in (0, 300):
            model = Model(pool.session(), seed=ballast, ballast=ballast)
            for _ in range(steps // 2):
                model.step()
            model.close()
        return [now - then for now, then in zip(count(), before, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="of the model test")
    steps = parser.parse_args().steps
    logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    describe_machine("ipykernel")
    with tempfile.TemporaryDirectory() as name:
        threads = with_threads(Path(name))
    many, large = with_files(10_000, 2000), with_files(100, 2 << 20)
    rows = [
        ("Fork to first result, with 1 GiB and live polars threads", *threads, 50),
        ("Each further fork, with 10,000 files", many[0], many[1], 10),
        ("The same with 200 MB in 100 files", large[0], large[1], 10),
        ("Checkpoint and rollback, after one file of 10,000 has changed", many[0], many[3], 5),
    ]
    print("| Measure | Peer | bubblewrap | Target |\n|---|---|---|---|")
    for measure, peer, ours, target in rows:
        verdict = f"{target}x" if peer / ours >= target else f"{target}x, missed"
        print(
            f"| {measure} | {peer:.4g} ms | {ours:.3g} ms ({peer / ours:.3g}x) | {verdict} |",
            flush=True,
        )
    print(f"\nA branch's first cell then took {many[2]:.3g} ms and {large[2]:.3g} ms.")
    leaks = against_the_model(steps)
    print(f"\n{steps:,} steps agreed with the model. Processes and descriptors left: {leaks}")
    sys.exit(any(leaks) or any(peer / ours < target for _, peer, ours, target in rows))
