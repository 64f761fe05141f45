"""A start and a restart inside one Jupyter server, to the first result, beside the stock kernel.

The client does as JupyterLab does: the REST call, a new WebSocket, and then a cell. The peer is
unsandboxed, with its history in memory. Contestants take turns, and each figure is a median.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from websockets.sync.client import connect

from report import SANDBOXES, describe_machine, print_table
from servers import TOKEN, channels, execute_request, serving

ROUNDS = 11
QUIET = 0.5  # seconds for the last contestant's processes to end, and the pool to fill


def install(data, env):
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": [*argv, "--HistoryManager.hist_file=:memory:"], "display_name": "peer"}
    (data / "kernels/peer").mkdir(parents=True)
    (data / "kernels/peer/kernel.json").write_text(json.dumps({**spec, "language": "python"}))
    for name in SANDBOXES:
        command = ["install", "-l", "python", "--name", name, "--sandbox", name]
        subprocess.run(
            [sys.executable, "-m", "kernel_pool", *command],
            env=env,
            check=True,
            capture_output=True,
        )
    return {"peer": "peer", **{name: f"kpool-{name}-python" for name in SANDBOXES}}


def to_first_result(url, http, path, body):
    """The kernel's id, and milliseconds."""
    time.sleep(QUIET)
    began = time.perf_counter()
    kernel = http.post(path, json=body).raise_for_status().json()["id"]
    with connect(channels(url, kernel), proxy=None) as socket:
        socket.send(execute_request("assert 'x' not in dir(); x = 42; x")[1])
        while (message := json.loads(socket.recv(60)))["msg_type"] not in (
            "execute_result",
            "error",
        ):
            pass
        elapsed = (time.perf_counter() - began) * 1000
    assert message["content"]["data"]["text/plain"] == "42"
    return kernel, elapsed


def main():
    describe_machine("jupyter-server", "jupyter-client", "ipykernel")
    with tempfile.TemporaryDirectory() as folder:
        (project := Path(folder, "project")).mkdir()
        places = {
            f"JUPYTER_{kind}_DIR": f"{folder}/{kind}" for kind in ("DATA", "CONFIG", "RUNTIME")
        }
        env = {**os.environ, **places}
        specs = install(Path(folder, "DATA"), env)
        flags = ["--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={TOKEN}"]
        starts, restarts = ({name: [] for name in specs} for _ in range(2))
        with (
            serving("jupyter_server", *flags, cwd=project, env=env) as (_, url),
            httpx2.Client(
                base_url=url, params={"token": TOKEN}, timeout=60, trust_env=False
            ) as http,
        ):
            for _ in range(ROUNDS + 1):
                for name, spec in specs.items():
                    kernel, elapsed = to_first_result(url, http, "/api/kernels", {"name": spec})
                    starts[name].append(elapsed)
                    restarts[name].append(
                        to_first_result(url, http, f"/api/kernels/{kernel}/restart", {})[1]
                    )
                    http.delete(f"/api/kernels/{kernel}").raise_for_status()
    rows = [
        (measure, "ms", 3, {name: statistics.median(times[1:]) for name, times in taken.items()})
        for measure, taken in (
            ("Start to first result", starts),
            ("Restart to first result", restarts),
        )
    ]
    reached = print_table(rows)
    first = ", ".join(f"{name} {times[0]:.0f} ms" for name, times in starts.items())
    print(f"\nThe server's first start, in this order: {first}")
    return reached


if __name__ == "__main__":
    sys.exit(not main())
