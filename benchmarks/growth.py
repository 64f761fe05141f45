"""What ten times the notebooks, cells, output or sessions cost, in time and in the host's memory."""

import json
import mmap
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat

import kernel_pool as kp
from report import describe_machine

ROUNDS, MOST = 3, 12
# KB for each notebook that has ended: its record, and none of its 1,000 KB of output.
MOST_KEPT = 20
RUN = """
import sys
from kernel_pool.cli.main import main
main(["run", ".", "--json", "-o", sys.argv[1]])
print(open("/proc/self/status").read(), file=sys.stderr)
"""


def run(notebooks, cells, code):
    """Seconds, without the command's own start, and its peak memory in KB."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as out:
        for number in range(notebooks):
            made = [nbformat.v4.new_code_cell(code) for _ in range(cells)]
            nbformat.write(nbformat.v4.new_notebook(cells=made), Path(name, f"{number}.ipynb"))
        done = subprocess.run(
            [sys.executable, "-c", RUN, out], cwd=name, capture_output=True, text=True
        )
    report = json.loads(done.stdout)
    assert report["ok"], report
    first_cell = min(
        each["start"] + each["seconds"] - sum(c["seconds"] for c in each["cells"])
        for each in report["notebooks"]
    )
    seconds = report["seconds"] - (first_cell if notebooks > 1 else 0)
    return seconds, int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1])


def sessions(count):
    with kp.Pool(warm=0, max_sessions=count) as pool:
        pool.wait_ready()
        began = time.perf_counter()
        opened = [pool.session() for _ in range(count)]
        assert all(each.run("1").ok for each in opened)
        for each in opened:
            each.close()
        return time.perf_counter() - began


def sessions_in_untouched_memory(count):
    """A virtual machine gives free memory back, and pays to touch it again. A few sessions fit in
    what it has kept, and many do not. This takes that first, so that both pay.
    """
    time.sleep(6)
    with mmap.mmap(-1, 2 << 30, flags=mmap.MAP_PRIVATE) as taken:
        taken.madvise(mmap.MADV_NOHUGEPAGE)
        for page in range(0, len(taken), mmap.PAGESIZE):
            taken[page] = 1
        return sessions(count)


MEASURES = {
    "notebooks": (30, lambda n: run(n, 5, "1")[0]),
    "cells": (500, lambda n: run(1, n, "1")[0]),
    "lines of output": (100_000, lambda n: run(1, 1, f"for n in range({n}): print(n)")[0]),
    "sessions, open at once": (20, sessions),
    "sessions, in untouched memory": (20, sessions_in_untouched_memory),
}


if __name__ == "__main__":
    describe_machine("ipykernel")
    reached = True
    print("| So many | Time | For ten times as many | Ratio | At most |\n|---|---|---|---|---|")
    for name, (count, measure) in MEASURES.items():
        few, many = (
            statistics.median(measure(n) for _ in range(ROUNDS)) for n in (count, 10 * count)
        )
        reached &= many / few <= MOST
        print(f"| {count:,} {name} | {few:.2f} s | {many:.2f} s | {many / few:.1f} | {MOST} |")
    few, many = (run(n, 1, "print('x' * 10**6)")[1] for n in (30, 300))
    print(f"\nPeak memory: {few / 1024:.1f} MB after 30 notebooks, {many / 1024:.1f} MB after 300")
    sys.exit(not (reached and (many - few) / 270 <= MOST_KEPT))
