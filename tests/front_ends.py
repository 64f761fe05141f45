"""Clients and servers for the tests of the front ends."""

import contextlib
import json
import os
import re
import select
import socket
import socketserver
import subprocess
import sys
import threading
import uuid
from dataclasses import dataclass, field

import httpx2
import psutil
from jupyter_client.manager import KernelManager
from websockets.sync.client import connect

from kernel_pool.cli.main import main
from support import PATIENCE, descendants, kill, wait_for

TOKEN = "open-sesame"
PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 4, 2]); plt.show()"
PLUGIN = """
from kernel_pool.hooks import Finding, Reject

class Watchful:
    def before_cell(self, cell):
        if "forbidden" in cell.code:
            return Reject("that word is forbidden")
        if "smell" in cell.code:
            return Finding(rule="nose", message="<b>it smells</b>", line=1)

    async def on_output(self, cell, output):
        import json
        return json.loads(json.dumps(output).replace("hunter2", "*******"))

def tools(toolbox):
    from mcp.server.mcpserver import Context

    @toolbox.tool(read_only=True)
    async def code_peek(context: Context, session: str, name: str) -> str:
        "A variable."
        return repr(await toolbox.session(context, session).get(name))
"""


def plugin_in(site):
    """An installed package with the hook `watchful` and an MCP tool, and a tool that is broken."""
    info = site / "watchful-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: watchful\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kernel_pool.hooks]\nwatchful = watchful:Watchful\n"
        "[kernel_pool.mcp_tools]\npeek = watchful:tools\nbroken = watchful:absent\n"
    )
    (site / "watchful.py").write_text(PLUGIN)
    return site


def install(*flags):
    assert main(["install", *map(str, flags)]) == 0


@dataclass
class Ran:
    """What a client got for one request."""

    reply: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)

    def of(self, kind):
        return [each["content"] for each in self.messages if each["msg_type"] == kind]

    def stream(self, name="stdout"):
        return "".join(each["text"] for each in self.of("stream") if each["name"] == name)

    @property
    def text(self):
        [result] = self.of("execute_result")
        return result["data"]["text/plain"]

    @property
    def is_idle(self):
        return {"execution_state": "idle"} in self.of("status")


class Front:
    """A stock KernelManager and its client."""

    def __init__(self, name, cwd, **options):
        self.manager = KernelManager(kernel_name=name)
        self.manager.start_kernel(cwd=str(cwd), **options)
        self.client = self.manager.client()
        self.client.session.session = uuid.uuid4().hex  # or its messages' ids are the manager's
        self.client.start_channels(hb=False)
        self.others = []
        """What came on iopub for no request that was being waited for."""
        while self.client.get_iopub_msg(PATIENCE)["msg_type"] != "iopub_welcome":
            pass

    def run(self, code, **options):
        return self.collect(self.client.execute(code, **options))

    def send(self, kind, content, buffers=(), channel="shell"):
        message = self.client.session.msg(kind, content)
        socket = getattr(self.client, f"{channel}_channel").socket
        self.client.session.send(socket, message, buffers=[*buffers])
        return message["msg_id"]

    def ask(self, kind, channel="shell", **content):
        return self.collect(self.send(f"{kind}_request", content, channel=channel), channel).reply

    def collect(self, msg_id, channel="shell"):
        """With no `channel`, no reply is expected."""
        ran = Ran()
        ran.messages = [m for m in self.others if m["parent_header"].get("msg_id") == msg_id]
        while not ran.is_idle:
            message = self.client.get_iopub_msg(PATIENCE)
            ours = message["parent_header"].get("msg_id") == msg_id
            (ran.messages if ours else self.others).append(message)
        if channel:
            reply = getattr(self.client, f"get_{channel}_msg")(PATIENCE)
            assert reply["parent_header"]["msg_id"] == msg_id
            ran.reply = reply["content"]
        return ran

    def hear(self, condition):
        """The first message on iopub that meets it."""
        while not (found := [each for each in self.others if condition(each)]):
            self.others.append(self.client.get_iopub_msg(PATIENCE))
        return found[0]

    def begin(self, code):
        """Returns once the cell has printed something."""
        msg_id = self.client.execute(code)
        self.hear(lambda m: m["msg_type"] == "stream" and m["parent_header"]["msg_id"] == msg_id)
        return msg_id

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel()


@contextlib.contextmanager
def process(*command, log, **options):
    """It is asked to end, and then nothing of it is left."""
    with log.open("w") as file:
        started = subprocess.Popen(
            [*map(str, command)], stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
        )
    try:
        yield started
    finally:
        family = set()
        with contextlib.suppress(psutil.NoSuchProcess):
            family = descendants(started.pid) if started.poll() is None else set()
        started.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            started.wait(PATIENCE)
        started.kill()
        started.wait()
        kill(family)


def logged(started, log, pattern):
    def found():
        assert started.poll() is None, log.read_text()
        return re.search(pattern, log.read_text())

    return wait_for(found)


@dataclass
class Gateway:
    process: subprocess.Popen
    url: str
    http: httpx2.Client
    log: object

    def call(self, method, path, body=None, status=None, **options):
        response = self.http.request(method, path, json=body, **options)
        assert response.status_code == status if status else response.is_success, response.text
        return response.json() if response.content else None

    def execute(self, code, **more):
        return self.call("POST", "/api/execute", {"code": code, **more})

    def kernel(self, name="kpool-python"):
        return self.call("POST", "/api/kernels", {"name": name})["id"]

    def socket(self, kernel, session_id="one", url=None, **options):
        address = f"ws{(url or self.url)[4:]}/api/kernels/{kernel}/channels"
        return Socket(f"{address}?session_id={session_id}&token={TOKEN}", **options)


@contextlib.contextmanager
def gateway(folder, *flags, env=None):
    log = folder / "gateway.log"
    command = [sys.executable, "-P", "-m", "kernel_pool", "serve", "--port", 0, *flags]
    variables = {**os.environ, "KPOOL_TOKEN": TOKEN, **(env or {})}
    variables = {name: value for name, value in variables.items() if value is not None}
    with process(*command, log=log, cwd=folder, env=variables) as started:
        url, token = logged(started, log, r"(http://127\S+)/(?:\?token=(\w+))?\n").groups()
        headers = {"authorization": f"token {token or TOKEN}"}
        with httpx2.Client(
            base_url=url, headers=headers, timeout=PATIENCE, trust_env=False
        ) as http:
            yield Gateway(started, url, http, log)
    assert "Traceback" not in log.read_text(), log.read_text()


@contextlib.contextmanager
def jupyter(folder, app, *flags, env=None):
    """A real Jupyter server. It gives its address."""
    log, home = folder.parent / f"{folder.name}.log", folder.parent / f"{folder.name}-jupyter"
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_SETTINGS_DIR")
    variables = {**os.environ, **{name: str(home / name) for name in places}, **(env or {})}
    command = [sys.executable, "-m", app, "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--port=0", f"--IdentityProvider.token={TOKEN}", *flags]
    with process(*command, log=log, cwd=folder, env=variables) as started:
        yield logged(started, log, r"(http://127\.0\.0\.1:[1-9]\d*)/")[1]


def request(kind, content, channel="shell"):
    header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": "s", "version": "5.3"}
    header |= {"username": "", "date": "2026-01-01T00:00:00Z"}
    return {
        "channel": channel,
        "header": header,
        "parent_header": {},
        "metadata": {},
        "content": content,
    }


class Socket:
    """A client of a kernel's WebSocket, in the JSON protocol."""

    def __init__(self, url, **options):
        self._stack = contextlib.ExitStack()
        self.raw = self._stack.enter_context(connect(url, max_size=None, proxy=None, **options))

    def send(self, kind, content, channel="shell"):
        message = request(kind, content, channel)
        self.raw.send(json.dumps(message))
        return message["header"]["msg_id"]

    def execute(self, code):
        return self.send("execute_request", {"code": code, "silent": False, "allow_stdin": True})

    def receive(self):
        return json.loads(self.raw.recv(PATIENCE))

    def collect(self, msg_id):
        ran = Ran()
        while not (ran.reply and ran.is_idle):
            message = self.receive()
            if message["parent_header"].get("msg_id") == msg_id:
                ran.messages.append(message)
                ran.reply = (
                    message["content"] if message["msg_type"].endswith("_reply") else ran.reply
                )
        return ran

    def run(self, code):
        return self.collect(self.execute(code))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


@contextlib.contextmanager
def flaky_line(url):
    """A relay to our own server, which can stop passing bytes on, or cut its connections."""
    target = ("127.0.0.1", int(url.rpartition(":")[2]))
    ends = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(target) as far, contextlib.suppress(OSError):
                ends.append(self.request)
                while True:
                    for source in select.select([self.request, far], [], [])[0]:
                        if not (data := source.recv(65536)):
                            return
                        if not relay.is_silent:
                            (far if source is self.request else self.request).sendall(data)

    def cut():
        while ends:
            with contextlib.suppress(OSError):
                ends.pop().shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as relay:
        relay.url, relay.cut = f"http://127.0.0.1:{relay.server_address[1]}", cut
        relay.is_silent = False
        thread = threading.Thread(target=relay.serve_forever, args=[0.01])
        thread.start()
        try:
            yield relay
        finally:
            relay.shutdown()
            thread.join()
            cut()
