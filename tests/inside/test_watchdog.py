"""The watchdog counts each page once, whatever the processes do while it measures them."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from kernel_pool.inside.protocol import MIB
from kernel_pool.inside.supervisor import holdings
from kernel_pool.inside.supervisor.limits import Limits
from kernel_pool.inside.supervisor.process_tree import ProcessTree
from kernel_pool.inside.supervisor.watchdog import Watchdog

OBEYS = "import os, sys\nfor line in sys.stdin: exec(line); print(flush=True)"


@pytest.fixture
def start():
    """Starts a process. Returns its id, and a function that has it run a line."""
    started = []

    def start_one():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(process := subprocess.Popen([sys.executable, "-Ic", OBEYS], **pipes))

        def run(line):
            process.stdin.write(f"{line}\n".encode())
            process.stdin.flush()
            return process.stdout.readline()

        run("pass")
        return process.pid, run

    yield start_one
    for process in started:
        process.kill()
        process.communicate()


def watch(folder, kernel, child):
    plan = SimpleNamespace(
        memory=150 * MIB, tasks=9, cpus=None, disk=MIB, hard=(), only_private=True
    )
    tree = ProcessTree(bool)
    tree.add(kernel)
    tree.ours.add(child)
    tree.scan = lambda: None
    return Watchdog(Limits(plan, []), str(folder), [], tree)


def test_a_child_that_grows_during_a_sample_is_counted_once(start, tmp_path, monkeypatch):
    (kernel, _), (child, in_child) = start(), start()
    watchdog, pages = watch(tmp_path, kernel, child), holdings.pages

    def late(pid):
        in_child("data = globals().get('data') or b'x' * (100 << 20)")
        return pages(pid)

    monkeypatch.setattr(holdings, "pages", late)
    for rescan in (True, False):
        assert watchdog.sample(rescan=rescan) is None
        assert 100 < watchdog.live_usage().memory_mb < 130


def test_what_a_cell_allocates_between_two_readings_is_not_a_spare_copys(start, tmp_path):
    (kernel, in_kernel), (child, _), (spare, _) = start(), start(), start()
    watchdog = watch(tmp_path, kernel, child)
    watchdog._tree.add_spare(spare, 0)
    ledger = holdings.Ledger(watchdog._tree)
    watchdog.sample(rescan=True)
    ledger.note_fork(tables=10 * MIB)
    held = pytest.approx(10 * MIB, abs=3 * MIB)

    in_kernel("a = b'x' * (50 << 20)")
    ledger.refresh(watchdog.in_processes)
    assert ledger.held(watchdog.in_processes) == held
    assert ledger.growth_since(watchdog.in_processes) == pytest.approx(50 * MIB, abs=3 * MIB)

    in_kernel("b = b'x' * (50 << 20)")
    watchdog.sample(rescan=True)
    assert ledger.held(watchdog.in_processes) == held
    assert ledger.growth_since(watchdog.in_processes) == 0
