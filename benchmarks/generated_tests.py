"""The share of branches that `generate_tests` covers, measured by running its tests afresh."""

import functools
import sys
import tempfile
import time
from pathlib import Path

import coverage

import kernel_pool as kp
import kernel_pool_extensions as extensions
from report import describe_machine
from tasks import check_all, chosen, print_task, reaches

SECONDS, TARGET = 30, 90
FEWEST_BRANCHES = 6
JUDGING_SECONDS = 60
MEASURE = """\
import os, coverage, pytest
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
meter = coverage.Coverage(data_file=None, config_file=False, branch=True, include=["{name}.py"])
with meter.collect():
    status = pytest.main(["-q", "--tb=no", "--color=no", "test_{name}.py"])
[int(status), sum(taken for _, taken in meter.branch_stats("{name}.py").values())]
"""
WITNESS_TESTS = """\
import contextlib
from {name} import *

def test_witnesses():
    for arguments in {witnesses!r}:
        with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
            eval(f"{name}({{arguments}})")
"""


def write_module(folder, name, task):
    """The module's path and its number of branches. It is read here, not run."""
    path = Path(folder, f"{name}.py")
    path.write_text(task["module"])
    meter = coverage.Coverage(data_file=None, config_file=False, branch=True)
    meter.get_data().add_arcs({str(path): []})  # with no data at all, it counts no branches
    return path, sum(exits for exits, _ in meter.branch_stats(str(path)).values())


def covered(pool, name, task, tests):
    """The branches that the tests take, and why they count for none if they do not pass."""
    with pool.session() as session:
        session.upload(task["module"].encode(), f"{name}.py")
        session.upload(tests.encode(), f"test_{name}.py")
        result = session.run(MEASURE.format(name=name), timeout=JUDGING_SECONDS)
    match result.value:
        case [0, int(taken)]:
            return taken, ""
        case [status, _]:
            summary = result.stdout.strip().rpartition("\n")[2]
            return 0, f"pytest exits with {status}: {summary}"
    return 0, result.message or "the tests gave no result"


def attempt(pool, name, task):
    with tempfile.TemporaryDirectory() as folder:
        path, branches = write_module(folder, name, task)
        began = time.perf_counter()
        try:
            tests = extensions.generate_tests(path, seconds=SECONDS, pool=pool).code
        except kp.KernelPoolError as error:
            return 0, branches, time.perf_counter() - began, str(error)
        seconds = time.perf_counter() - began
    taken, why = covered(pool, name, task, tests or "")
    return taken, branches, seconds, why


def flaws(pool, name, task):
    with tempfile.TemporaryDirectory() as folder:
        _, branches = write_module(folder, name, task)
    if branches < FEWEST_BRANCHES:
        yield f"only {branches} branches"
    tests = WITNESS_TESTS.format(name=name, witnesses=task["witnesses"])
    taken, why = covered(pool, name, task, tests)
    if taken != branches:
        yield why or f"the witnesses take {taken} of {branches} branches"
    if covered(pool, name, task, f"{tests}    assert False\n")[0]:
        yield "a failing test counts"


def measure(pool, tasks):
    describe_machine("kernel-pool", "coverage", "pytest")
    pool.wait_ready()
    results = []
    for name, task in tasks.items():
        taken, branches, seconds, why = attempt(pool, name, task)
        results.append((taken, branches, seconds, taken == branches, bool(why)))
        print_task(name, f"{taken} of {branches} branches", seconds, why)
    taken, branches, times, full, failed = zip(*results, strict=True)
    print("\n| Functions | Fully covered | Without passing tests | Longest |\n|---|---|---|---|")
    print(f"| {len(tasks)} | {sum(full)} | {sum(failed)} | {max(times):.1f} s |")
    return reaches("Branches covered", sum(taken), sum(branches), TARGET)


if __name__ == "__main__":
    selected, checking = chosen("generated_tests", __doc__)
    with kp.Pool() as kernels:
        if checking:
            sys.exit(0 if check_all(selected, functools.partial(flaws, kernels)) else 1)
        sys.exit(0 if measure(kernels, selected) else 1)
