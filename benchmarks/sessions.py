"""Start-up, round trip and memory of a session, beside stock jupyter_client and ipykernel.

The peer is unsandboxed and gets its best settings: history in memory, no `wait_for_ready`, and
its sockets read directly. Contestants take turns, and each figure is a median.
"""

import contextlib
import logging
import statistics
import subprocess
import sys
import time

import psutil
from jupyter_client.manager import KernelManager

import kernel_pool as kp
from report import SANDBOXES, describe_machine, print_table

STACK = ["numpy", "pandas", "matplotlib.pyplot"]
IMPORTS = f"import {', '.join(STACK)}"
ROUNDS = 11
CELLS = 100
IDLE_SESSIONS = 4
QUIET = 0.3  # seconds for the last contestant's processes to end


class Stock:
    def __init__(self, python=None):
        self.manager = KernelManager()
        if python:
            self.manager.kernel_spec.argv[0] = str(python)
        self.manager.start_kernel(
            extra_arguments=["--HistoryManager.hist_file=:memory:"], stderr=subprocess.DEVNULL
        )
        self.client = self.manager.client()
        self.client.start_channels(hb=False, stdin=False)
        self.subscribed = False

    def run(self, code):
        request = self.client.execute(code)
        assert self.client.shell_channel.get_msg(60)["content"]["status"] == "ok"
        # The first cell counts as done at its reply, since its output may come before we listen.
        while self.subscribed:
            message = self.client.iopub_channel.get_msg(60)
            idle = message["content"].get("execution_state") == "idle"
            if idle and message["parent_header"].get("msg_id") == request:
                break

    def subscribe(self):
        self.client.wait_for_ready()
        self.subscribed = True

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def run(session, code):
    result = session.run(code)
    assert result is None or result.ok, result


@contextlib.contextmanager
def contestants(**options):
    """A way to open a session, for the peer and for each sandbox."""
    with contextlib.ExitStack() as stack:
        openers = {"peer": Stock}
        for name in SANDBOXES:
            pool = stack.enter_context(kp.Pool(kp.Policy(sandbox=name), **options))
            pool.wait_ready()
            openers[name] = pool.session
        yield openers


def medians(openers, sample):
    samples = {name: [] for name in openers}
    for _ in range(ROUNDS):
        for name, opener in openers.items():
            time.sleep(QUIET)
            samples[name].append(sample(opener))
    return {name: statistics.median(values) for name, values in samples.items()}


def first_result(code, **options):
    def sample(opener):
        began = time.perf_counter()
        with contextlib.closing(opener()) as session:
            run(session, code)
            return (time.perf_counter() - began) * 1000

    with contestants(**options) as openers:
        return medians(openers, sample)


def round_trip():
    def sample(opener):
        with contextlib.closing(opener()) as session:
            run(session, "x = 0")
            if isinstance(session, Stock):
                session.subscribe()
            times = []
            for _ in range(CELLS):
                began = time.perf_counter()
                run(session, "x += 1; x")
                times.append((time.perf_counter() - began) * 1000)
            return statistics.median(times)

    with contestants(warm=0) as openers:
        return medians(openers, sample)


def idle_memory():
    """The unique set size of every process that opening the sessions added."""
    me = psutil.Process()
    figures = {}
    with contestants(warm=0, preload=STACK) as openers:
        for name, opener in openers.items():
            before = set(me.children(recursive=True))
            with contextlib.ExitStack() as stack:
                for _ in range(IDLE_SESSIONS):
                    run(stack.enter_context(contextlib.closing(opener())), IMPORTS)
                time.sleep(2)
                added = set(me.children(recursive=True)) - before
                assert len(added) >= IDLE_SESSIONS
                size = sum(process.memory_full_info().uss for process in added)
                figures[name] = size / IDLE_SESSIONS / 2**20
    return figures


if __name__ == "__main__":
    logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    describe_machine("ipykernel", "jupyter_client", "numpy", "pandas", "matplotlib")
    rows = [
        ("Session to first result, warm", "ms", 150, first_result("1 + 1", warm=1)),
        (
            "The same with `warm=0`, importing the preloaded stack",
            "ms",
            50,
            first_result(IMPORTS, warm=0, preload=STACK),
        ),
        ("Round trip of a small cell", "ms", 4, round_trip()),
        ("Private memory of an idle session with the stack", "MB", 6, idle_memory()),
    ]
    sys.exit(0 if print_table(rows) else 1)
