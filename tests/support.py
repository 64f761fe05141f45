"""What several test modules use."""

import contextlib
import http.server
import io
import json
import os
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import docker
import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellTimeoutError

from fork_server import ForkServer
from kernel_pool.cli.main import main
from kernel_pool.sandboxes import cgroups

ROOT = Path(__file__).resolve().parent.parent
SANDBOXES = ["bubblewrap", "process"]
ALL_SANDBOXES = [*SANDBOXES, "docker"]
LANGUAGES = ["python", "deno", "bash", "sql"]
PATIENCE = 60  # for things that take milliseconds, on a machine that may be very busy
FORK_SERVER = ForkServer()


def missing(what):
    """Outside CI, a missing component skips the test."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def engine():
    """A client of the private engine that tests/engine.sh started."""
    if "TEST_DOCKER_HOST" not in os.environ:
        missing("no private Docker engine; run the tests under tests/engine.sh")
    return docker.APIClient(os.environ["TEST_DOCKER_HOST"])


def available(sandbox):
    if sandbox == "docker":
        engine().close()
    return sandbox


def container_of(session):
    with engine() as api:
        return api.inspect_container(session._session._state.main.kernel.link.container._id)


def containers_of(pid):
    """Those that the process with this id made, whatever their state."""
    with engine() as api:
        found = api.containers(all=True, filters={"label": "kpool.owner"})
    return [each for each in found if f"-{pid}-" in each["Labels"]["kpool.owner"]]


def cgroups_of(pid):
    return [path for up in cgroups.parents() for path in up.path.glob(f"kpool-*-{pid}-*-*")]


@contextlib.contextmanager
def web_server(files):
    """Serves {path: bytes} on the loopback, and keeps the requests in `heard`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.heard.append(self)
            body = files.get(self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_POST(self):
            files["/posted"] = self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.place = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.place}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def certified(folder):
    """A TLS context for a server on the loopback. It leaves key.pem and cert.pem in `folder`."""
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    )
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context


def tool_python(name):
    """An interpreter that tests/prepare.sh made."""
    python = ROOT / ".tools" / name / "bin" / "python"
    if not python.exists():
        missing(f"no {python}; run tests/prepare.sh")
    return python


def wait_for(condition):
    deadline, pause = time.monotonic() + PATIENCE, 0.008
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(pause := min(pause * 1.2, 0.1))  # some conditions are dear to ask
    return value


def descendants(of=None):
    return set(psutil.Process(of).children(recursive=True))


def running(processes):
    """Those that are neither gone nor zombies."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not running(processes))


def kpool(*arguments, cwd=None, env=None, input=""):
    """The command in a process of its own, which is a fork with the imports done if it can be."""
    whole = {**os.environ, **{name: os.fspath(value) for name, value in (env or {}).items()}}
    if FORK_SERVER.can_run(whole):
        return FORK_SERVER.run(list(map(str, arguments)), cwd, whole, input)
    return fresh_kpool(*arguments, cwd=cwd, env=env, input=input)


def fresh_kpool(*arguments, cwd=None, env=None, input=""):
    """In a new interpreter, which has its own hash seed and only the command's own imports."""
    return subprocess.run(
        [sys.executable, "-P", "-m", "kernel_pool", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=input,
        capture_output=True,
        text=True,
    )


def by_a_peer(*words, cwd, env=None):
    """Run another tool's module. On a busy machine its stock kernel can hang, so try again."""
    for _ in range(3):
        with contextlib.suppress(subprocess.TimeoutExpired):
            command = [sys.executable, "-m", *map(str, words)]
            return subprocess.run(
                command, cwd=cwd, env=env, capture_output=True, text=True, timeout=50
            )
    pytest.fail(f"{words[0]} hangs")


def by_nbclient(path, **options):
    for _ in range(3):
        with contextlib.suppress(CellTimeoutError):
            client = NotebookClient(nbformat.read(path, 4), timeout=25, record_timing=False)
            return client.execute(cwd=path.parent, stderr=subprocess.DEVNULL, **options)
    pytest.fail("nbclient hangs")


def with_streams_joined(outputs):
    joined = []
    for output in outputs:
        if joined and "name" in output and joined[-1].get("name") == output["name"]:
            joined[-1]["text"] += output["text"]
        else:
            joined.append(dict(output))
    return joined


def run_json(*arguments, cwd, env=None):
    """The exit code of `kpool run`, and its report on each notebook, by name.

    It runs in this process, which saves half a second of imports.
    """
    out = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out):
        patch.chdir(cwd)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        code = main(["run", *map(str, arguments), "--json"])
    found = json.loads(out.getvalue())["notebooks"]
    return code, {each["name"].replace(".ipynb", ""): each for each in found}


def statuses(reports):
    return {name: report["status"] for name, report in reports.items()}


def cell(source, *tags, outputs=None, **metadata):
    """With `outputs`, it is one that has been run. Text stands for standard output."""
    made = nbformat.v4.new_code_cell(source, metadata={"tags": list(tags), **metadata})
    if outputs is not None:
        shown = (
            [nbformat.v4.new_output("stream", text=outputs)]
            if isinstance(outputs, str)
            else outputs
        )
        made.update(outputs=shown, execution_count=1)
    return made


def notebook(path, *cells, kernel="python3", language="python", **metadata):
    """Save a notebook. A cell is source text, or a ready-made cell."""
    made = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    spec = {"name": kernel, "display_name": kernel, "language": language}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(
        nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": spec, **metadata}), path
    )
    return path


def saved(path):
    found = nbformat.read(path, 4)
    nbformat.validate(found)
    return found


def printed(path):
    outputs = (output for cell in saved(path).cells for output in cell.get("outputs", ()))
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def succeeds(session, code, **options):
    result = session.run(code, **options)
    assert result.ok, (result.message, result.stderr)
    return result
