"""100 unchanged notebooks under `--cache`, beside the same command without it."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import describe_machine
from tutorial_notebooks import write_all

NOTEBOOKS = 100
TARGET = 20


def timed(folder, *flags, cached):
    command = [Path(sys.executable).with_name("kpool"), "run", ".", *flags]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    assert done.returncode == 0 and done.stdout.count("] cached") == cached, done
    return seconds


def moved(top, name):
    """A new checkout with a restored cache: the same bytes, and no digest that still holds."""
    shutil.copytree(top / "first", top / name, copy_function=shutil.copyfile)
    (top / name / "cache/digests.json").unlink()
    return top / name / "project"


if __name__ == "__main__":
    describe_machine("ipykernel")
    with tempfile.TemporaryDirectory() as name:
        (project := Path(name, "first/project")).mkdir(parents=True)
        write_all(project, NOTEBOOKS)
        flags = ("--cache-dir", "../cache")
        plain = timed(project, cached=0)
        rows = {"Filling the cache": timed(project, *flags, cached=0)}
        rows["Unchanged"] = statistics.median(
            timed(project, *flags, cached=NOTEBOOKS) for _ in range(5)
        )
        rows["Unchanged, in a new checkout"] = statistics.median(
            timed(moved(Path(name), str(turn)), *flags, cached=NOTEBOOKS) for turn in range(5)
        )
    print(f"| Run | Time | Against no cache |\n|---|---|---|\n| No cache | {plain:.1f} s | |")
    for row, seconds in rows.items():
        print(f"| {row} | {seconds:.2f} s | {plain / seconds:.2f}x |")
    sys.exit(0 if all(plain / seconds >= TARGET for seconds in list(rows.values())[1:]) else 1)
