"""A client that comes back to a named session after its server has gone is told of the loss."""

import contextlib
import json
import signal
import subprocess
import sys

import pytest

import kernel_pool as kp
from front_ends import TOKEN, gateway
from kernel_pool.service.names import Names
from support import PATIENCE

LOST = "its state is lost"
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}}
HELLO["clientInfo"] = {"name": "test", "version": "1"}


@pytest.fixture(autouse=True)
def no_earlier_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def conversation(name):
    """The messages of an MCP client that runs one cell and never says goodbye."""
    call = {"name": "code_execute", "arguments": {"code": "1", "session": name}}
    return [
        {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO},
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call},
    ]


def by_mcp(server, name, query=""):
    headers = {"accept": "application/json, text/event-stream"}
    for message in conversation(name):
        answer = server.http.post(f"/mcp{query}", json=message, headers=headers)
        headers.setdefault("mcp-session-id", answer.headers.get("mcp-session-id"))
    assert '"isError":false' in answer.text
    return answer.text


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_every_door_of_a_gateway_tells_once(ending, tmp_path):
    with gateway(tmp_path) as server:
        for name in ("http", "connect", "jupyter", "closed"):
            assert not server.execute("x = 1", session=name)["state_lost"]
        server.call("DELETE", "/api/sessions/closed")
        assert LOST not in by_mcp(server, "work") + by_mcp(server, "own", "?client=a")
        kernel, port = server.kernel("session-jupyter"), server.url.rpartition(":")[2]
        held = (earlier := kp.connect(server.url, TOKEN)).session(name="connect")
        server.process.send_signal(ending)
        server.process.wait(PATIENCE)

    (elsewhere := tmp_path / "elsewhere").mkdir()
    with gateway(elsewhere, "--port", port) as server, earlier:
        lost = [server.execute("1", session=name) for name in ("http", "http", "closed", "new")]
        assert [each["state_lost"] for each in lost] == [True, False, False, False]
        with pytest.raises(kp.Closed, match=LOST):
            held.run("x")
        assert earlier.session(name="connect").run("1").state_lost

        assert LOST not in by_mcp(server, "own", "?client=b") + by_mcp(server, "other")
        assert LOST in by_mcp(server, "own", "?client=a") and LOST in by_mcp(server, "work")
        assert LOST not in by_mcp(server, "work")

        assert LOST in server.call("GET", f"/api/kernels/{kernel}", status=404)["message"]
        attach = {"name": "session-jupyter"}
        assert LOST in server.call("POST", "/api/kernels", attach, 404)["message"]
        server.call("POST", "/api/sessions", {"name": "jupyter"})
        with server.socket(server.kernel("session-jupyter")) as notebook:
            assert LOST in notebook.run("1").stream("stderr")


def test_an_agents_own_server_tells_only_once_the_earlier_one_has_gone(tmp_path):
    def start(stack):
        command = [sys.executable, "-P", "-m", "kernel_pool", "mcp", "--warm", "0"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        for message in conversation("work"):
            print(json.dumps(message), file=server.stdin, flush=True)
            answer = "id" in message and server.stdout.readline()
        return server, LOST in answer

    with contextlib.ExitStack() as stack:
        (first, told), (_, also_told) = start(stack), start(stack)
        first.kill()
        first.wait()
        assert (told, also_told, start(stack)[1]) == (False, False, True)


def test_servers_on_other_ports_share_no_names_and_an_unwritable_folder_is_refused(
    tmp_path, monkeypatch
):
    (names := Names(1)).take("mine")
    names.let_go("mine")
    assert not Names(2).take("mine") and Names(1).take("mine")
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "file"))
    with pytest.raises(kp.KernelPoolError, match="writable XDG_DATA_HOME"):
        Names(1).take("mine")
