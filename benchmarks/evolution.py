"""Candidates a second beside a fresh Python for each, and how a change's cost grows with its file."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernel_pool as kp
from kernel_pool import machine
from kernel_pool.project import projects
from kernel_pool_extensions import Workspace, evolve
from report import SANDBOXES, describe_machine, print_table

SECONDS, ROUNDS, MOST_GROWTH = 8, 3, 15
PROGRAM = """\
import numpy as np


def model(x):
    return 0.5 * np.sin(1.5 * x + 0.1) + 0.2 * x + 0.3
"""
EVALUATOR = """\
import runpy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd


def evaluate(path):
    x = np.linspace(0, 6, 200)
    errors = pd.Series(runpy.run_path(path)["model"](x) - 2 * np.sin(1.3 * x) - x)
    return {"combined_score": 1 / (1 + errors.abs().mean())}
"""
FUNCTION = "def step_{n}(x: int) -> int:\n    # the next one\n    return x * {n} + 1\n\n\n"
TESTS = "from big import step_7\n\n\ndef test_it():\n    assert step_7(2) == 15\n"


def by_fresh_processes(folder):
    """As many at a time as there are cores, with no sandbox and no time for making edits."""
    cores = machine.cores()
    env = os.environ | projects.defaults_for(cores)["env"] | {"MPLBACKEND": "agg"}
    words = [sys.executable, "-c", "import evaluator; print(evaluator.evaluate('program.py'))"]

    def one(_):
        subprocess.run(words, cwd=folder, env=env, check=True, capture_output=True)

    one(0)
    began = time.perf_counter()
    with ThreadPoolExecutor(cores) as threads:
        count = len([*threads.map(one, range(8 * cores))])
    return 1000 * (time.perf_counter() - began) / count


def by_a_search(folder, sandbox):
    """Only attempts that ran to an end count, and the time is the whole search's."""
    policy = kp.Policy(sandbox=sandbox, **projects.defaults_for(machine.cores()))
    files = {"program": folder / "program.py", "evaluator": folder / "evaluator.py"}
    run = evolve(**files, budget=SECONDS, model=False, workspace=Workspace(folder, policy))
    assert run.improved
    ran = sum("running" in each.trail and each.state != "cancelled" for each in run.attempts)
    return 1000 * run.seconds / ran


def throughput(folder):
    (folder / "program.py").write_text(PROGRAM)
    (folder / "evaluator.py").write_text(EVALUATOR)
    rounds = [
        {"peer": by_fresh_processes(folder), **{n: by_a_search(folder, n) for n in SANDBOXES}}
        for _ in range(ROUNDS)
    ]
    figures = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    return print_table([("Time for each isolated candidate", "ms", 20, figures)])


def change(folder, pool, lines, way, level, turn):
    """Each turn has another text, so that nothing is remembered from the last."""
    text = "".join(FUNCTION.format(n=n) for n in range(lines // 5))
    (folder / "big.py").write_text(f"# {way} {level} {turn}\n{text}")
    (folder / "test_big.py").write_text(TESTS)
    ways = {
        "lines": [("big.py", 39, 39, "    return 1 + 7 * x")],
        "rename": ("big.py", "step_9", "nine"),
    }
    space, began = Workspace(folder, pool=pool), time.perf_counter()
    verdict = space.validate(space.propose(**{way: ways[way]}, level=level))
    assert verdict.ok and verdict.verified == (level == "medium"), verdict.summary
    return time.perf_counter() - began


def growth(folder):
    print(
        "\n| Propose and validate | 1,000 lines | 10,000 lines | Ratio | At most |\n|---|---|---|---|---|"
    )
    reached = True
    with kp.Pool(kp.Policy(timeout=600), warm=0) as pool:
        for way, level in [("lines", "low"), ("lines", "medium"), ("rename", "low")]:
            small, large = (
                statistics.median(change(folder, pool, lines, way, level, n) for n in range(ROUNDS))
                for lines in (1000, 10_000)
            )
            reached &= large / small <= MOST_GROWTH
            row = f"{small:.2f} s | {large:.2f} s | {large / small:.1f} | {MOST_GROWTH}"
            print(f"| `{way}`, at the level `{level}` | {row} |")
    return reached


if __name__ == "__main__":
    describe_machine("numpy", "pandas", "matplotlib")
    with tempfile.TemporaryDirectory() as name:
        os.environ["KPOOL_VERSIONS"] = name
        folders = [Path(tempfile.mkdtemp(dir=name)) for _ in range(2)]
        sys.exit(not all([throughput(folders[0]), growth(folders[1])]))
