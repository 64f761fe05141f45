"""A cell's round trip in one Jupyter server with automatic undo, beside the stock kernel.

The client does as JupyterLab does, and waits for both the reply and the idle status. At a person's
pace it pauses before each cell, and in Run All it queues them. The peer is unsandboxed, keeps no
states, and has its history in memory. Contestants take turns, and each figure is a median.
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from websockets.sync.client import connect

from jupyter_starts import install
from report import describe_machine, print_table
from servers import TOKEN, channels, execute_request, serving

ROUNDS = 81
PAUSE = 0.4  # seconds, which is quick for a person
QUEUED = 20
CELL = "x += 1; x"
LOAD = "import numpy, pandas; data = pandas.DataFrame(numpy.ones((1 << 24, 8)))"  # 1 GiB


def run(socket, *cells):
    """Milliseconds until the last of the cells has ended, and the last result as text."""
    began, text, waiting = time.perf_counter(), None, set()
    for code in cells:
        msg_id, frame = execute_request(code)
        waiting |= {(msg_id, "execute_reply"), (msg_id, "idle")}
        socket.send(frame)
    while waiting:
        message = json.loads(socket.recv(60))
        kind, content = message["msg_type"], message["content"]
        assert kind != "error", content
        text = content["data"]["text/plain"] if kind == "execute_result" else text
        waiting.discard(
            (message["parent_header"].get("msg_id"), content.get("execution_state", kind))
        )
    return (time.perf_counter() - began) * 1000, text


def medians(sockets, rounds, queued=1):
    """Milliseconds for each cell. Every kernel of ours must then be able to undo the last."""
    times, last = {name: [] for name in sockets}, {}
    for _ in range(rounds):
        for name, socket in sockets.items():
            time.sleep(PAUSE)
            elapsed, last[name] = run(socket, *[CELL] * queued)
            times[name].append(elapsed / queued)
    for name in sockets.keys() - {"peer"}:
        assert int(run(sockets[name], "%undo\nx")[1]) == int(last[name]) - 1
    return {name: statistics.median(each) for name, each in times.items()}


def measure(sockets):
    for socket in sockets.values():
        run(socket, "x = 0")
    small = medians(sockets, ROUNDS)
    queued = medians(sockets, 5, QUEUED)
    for socket in sockets.values():
        run(socket, LOAD)
    large = medians(sockets, ROUNDS)
    reached = print_table(
        [
            ("A cell at a person's pace", "ms", 1, small),
            ("The same, with pandas and 1 GiB of data", "ms", 1, large),
        ]
    )
    each = ", ".join(f"{name} {elapsed:.1f} ms" for name, elapsed in queued.items())
    print(f"\nA cell in Run All, which waits for the copy: {each}")
    return reached


def main():
    describe_machine("jupyter-server", "jupyter-client", "ipykernel")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (project := Path(folder, "project")).mkdir()
        places = {
            f"JUPYTER_{kind}_DIR": f"{folder}/{kind}" for kind in ("DATA", "CONFIG", "RUNTIME")
        }
        env = {**os.environ, **places}
        specs = install(Path(folder, "DATA"), env)
        flags = ["--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={TOKEN}"]
        _, url = stack.enter_context(serving("jupyter_server", *flags, cwd=project, env=env))
        http = httpx2.Client(base_url=url, params={"token": TOKEN}, timeout=60, trust_env=False)
        sockets = {}
        with http:
            for name, spec in specs.items():
                kernel = http.post("/api/kernels", json={"name": spec}).raise_for_status().json()
                sockets[name] = stack.enter_context(
                    connect(channels(url, kernel["id"]), proxy=None)
                )
        return measure(sockets)


if __name__ == "__main__":
    sys.exit(not main())
