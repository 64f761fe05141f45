"""Jupyter's kernel API on the gateway."""

import json
import struct
from datetime import datetime

import httpx2
import pytest
from jupyter_server.services.kernels.connection import base as jupyters
from websockets.exceptions import ConnectionClosed, InvalidStatus

from front_ends import TOKEN, Ran, Socket, flaky_line, jupyter, request
from kernel_pool.gateway.channels import Outbox
from kernel_pool.gateway.frames import V1, Packed
from support import PATIENCE, wait_for

pytestmark = pytest.mark.xdist_group("gateway")

IMAGE = "import ipywidgets as w; i = w.Image(value=b'\\xff\\x00'); i.observe(lambda c: print(bytes(c.new)), 'value')"
PARTS = ("header", "parent_header", "metadata", "content")


@pytest.fixture
def kernel(server):
    made = server.kernel()
    yield made
    server.http.delete(f"/api/kernels/{made}")


@pytest.mark.quick
def test_the_life_of_a_kernel(server):
    specs = server.call("GET", "/api/kernelspecs")
    assert specs["default"] == "kpool-python"
    spec = server.call("GET", "/api/kernelspecs?user=ada/kpool-sql")
    assert spec == specs["kernelspecs"]["kpool-sql"]
    assert server.http.get(spec["resources"]["logo-svg"]).text.startswith("<svg")
    server.call("POST", "/api/kernels", {"name": "cobol"}, 404)

    model = server.call("POST", "/api/kernels", {"name": "python3", "env": {"KERNEL_X": "1"}}, 201)
    datetime.strptime(model["last_activity"], "%Y-%m-%dT%H:%M:%S.%fZ")
    path = f"/api/kernels/{model['id']}"
    with server.socket(model["id"]) as socket:
        assert socket.run("import os; x = 1; 'KERNEL_X' in os.environ").text == "False"
        for action, kept in (("interrupt", "True"), ("restart", "False")):
            asked = socket.execute("print('go', flush=True); import time; time.sleep(100)")
            while socket.receive()["msg_type"] != "stream":
                pass
            state = server.call("GET", path)
            assert (state["execution_state"], state["connections"]) == ("busy", 1)
            server.call("POST", f"{path}/{action}")
            assert socket.collect(asked).reply["ename"] == "KeyboardInterrupt"
            assert socket.run("'x' in dir()").text == kept
        server.call("DELETE", path, status=204)
        assert socket.receive()["content"] == {"execution_state": "dead"}
        with pytest.raises(ConnectionClosed):
            socket.receive()
    server.call("GET", path, status=404)
    with pytest.raises(InvalidStatus, match="404"):
        server.socket(model["id"])


def test_two_clients_share_outputs_but_not_replies_or_prompts(server, kernel):
    with server.socket(kernel, "a") as first, server.socket(kernel, "b") as second:
        asked = first.execute("print(input())")
        while first.receive()["msg_type"] != "input_request":
            pass
        first.send("input_reply", {"value": "hello"}, "stdin")
        assert first.collect(asked).stream() == "hello\n"
        seen = Ran()
        while not seen.is_idle:
            seen.messages.append(second.receive())
        assert (seen.stream(), {each["channel"] for each in seen.messages}) == (
            "hello\n",
            {"iopub"},
        )


@pytest.mark.parametrize("protocol", [V1, None])
def test_buffers_travel_in_both_binary_forms(server, kernel, protocol):
    """Jupyter's own functions read and write the frames."""

    def send(message, buffers=()):
        parts = [*(json.dumps(message[key]).encode() for key in PARTS), *buffers]
        in_v1 = jupyters.serialize_msg_to_ws_v1(parts, "shell")
        socket.raw.send(
            in_v1
            if protocol
            else jupyters.serialize_binary_message({**message, "buffers": buffers})
        )

    def receive():
        if isinstance(frame := socket.raw.recv(PATIENCE), str):
            return json.loads(frame)
        if not protocol:
            return jupyters.deserialize_binary_message(frame)
        parts = jupyters.deserialize_msg_from_ws_v1(frame)[1]
        return {**dict(zip(PARTS, map(json.loads, parts[:4]), strict=True)), "buffers": parts[4:]}

    with server.socket(kernel, subprotocols=protocol and [protocol]) as socket:
        assert socket.raw.subprotocol == protocol
        send(request("execute_request", {"code": IMAGE}))
        while not (opened := receive())["buffers"]:
            pass
        assert opened["buffers"] == [b"\xff\x00"]
        data = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
        send(
            request("comm_msg", {"comm_id": opened["content"]["comm_id"], "data": data}), [b"\xfe"]
        )
        while "text" not in (content := receive()["content"]):
            pass
        assert content["text"] == "b'\\xfe'\n"


def test_bad_frames_are_refused_and_the_kernel_goes_on(server, kernel):
    odd = [
        {"header": 1},
        {"header": {"msg_id": "\n", "msg_type": "x"}},
        request("execute_request", {}, "kpool"),
    ]
    frames = [
        "{",
        "[]",
        "[" * 10_000,
        '{"content": NaN}',
        b"",
        b"\xff" * 9,
        struct.pack("!I", 0),
        *map(json.dumps, odd),
    ]
    with server.socket(kernel) as socket:
        for frame in frames:
            socket.raw.send(frame)
            assert "a message was refused" in socket.receive()["content"]["text"], frame
        assert socket.run("1").text == "1"


@pytest.mark.parametrize("how", ["closed", "cut", "silent", "silent, then cut"])
def test_a_client_that_drops_gets_what_it_missed_once(server, kernel, how):
    [shared] = server.call("GET", "/api")["policy"]["write"]
    gate = f"{shared}/{kernel}"
    code = f"import os, time\nfor n in range(20):\n  while n == 5 and not os.path.exists({gate!r}): time.sleep(0.01)\n  display(n)"
    seen = Ran()
    with (
        flaky_line(server.url) as line,
        server.socket(kernel, url=line.url, close_timeout=0) as first,
    ):
        asked = first.execute(code)
        while len(seen.of("display_data")) < 5:
            seen.messages.append(first.receive())
        assert first.raw.ping().wait(PATIENCE)  # so its receipts have arrived
        line.is_silent = how.startswith("silent")
        if how == "closed":
            first.raw.close()
        elif how == "cut":
            line.cut()
        open(gate, "w").close()
        wait_for(lambda: server.call("GET", f"/api/kernels/{kernel}")["execution_state"] == "idle")
        if how.endswith("then cut"):
            line.cut()
        with server.socket(kernel) as second:
            seen.messages += second.collect(asked).messages
            assert second.raw.ping().wait(PATIENCE)
        with server.socket(kernel) as third:
            asked = third.execute("")
            assert third.receive()["parent_header"]["msg_id"] == asked
    assert [each["data"]["text/plain"] for each in seen.of("display_data")] == [
        *map(str, range(20))
    ]


def test_a_client_that_does_not_read_stalls_nobody(server, kernel):
    with (
        server.socket(kernel, "slow", max_queue=1) as slow,
        server.socket(kernel, "quick") as quick,
    ):
        for _ in range(7):
            assert len(quick.run("print('x' * 7_000_000)").stream()) == 7_000_001
        assert server.execute("1")["ok"]
        asked, texts = slow.execute("'at last'"), []
        while (message := slow.receive())["parent_header"].get("msg_id") != asked:
            texts.append(message["content"].get("text", "")[:80])
        assert "kpool: output was left out, as it was not read\n" in texts
        assert slow.collect(asked).text == "'at last'"


def test_an_outbox_stays_within_its_room_and_keeps_replies_longest():
    def packed(channel, kind, cell):
        return Packed(channel, kind, "", {"msg_id": cell}, (), (), 100)

    outbox = Outbox(2000, lambda _, parent: packed("iopub", "note", parent["msg_id"]))
    outbox.put(packed("shell", "execute_reply", 0))
    for _ in range(1000):
        outbox.put(packed("iopub", "stream", 1))
    assert [each.kind for each in outbox._waiting][:3] == ["execute_reply", "note", "stream"]
    for cell in range(1000):
        outbox.put(packed("iopub", "status", cell))
        assert sum(each.size for each in outbox._waiting) == outbox._size <= 2000


def test_a_jupyter_server_in_gateway_mode(server, tmp_path):
    (folder := tmp_path / "notebooks").mkdir()
    server.execute("found = 'by the agent'", session="agent")
    flags = [f"--gateway-url={server.url}", f"--GatewayClient.auth_token={TOKEN}"]
    flags += ["--ServerApp.jpserver_extensions=jupyterlab=False"]
    headers = {"authorization": f"token {TOKEN}"}
    with (
        jupyter(folder, "jupyter_server", *flags, env={"KERNEL_USERNAME": "ada"}) as url,
        httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=PATIENCE) as http,
    ):

        def open_kernel(name):
            body = {"path": f"{name}.ipynb", "type": "notebook", "kernel": {"name": name}}
            made = http.post("/api/sessions", json=body).raise_for_status().json()["kernel"]["id"]
            return made, Socket(
                f"ws{url[4:]}/api/kernels/{made}/channels?session_id=x&token={TOKEN}"
            )

        specs = http.get("/api/kernelspecs").json()["kernelspecs"]
        assert http.get("/api/kernelspecs/kpool-bash").json()["spec"]["language"] == "bash"
        assert "<svg" in http.get(specs["kpool-deno"]["resources"]["logo-svg"]).text
        kernel, socket = open_kernel("kpool-python")
        with socket:
            assert "binary data, which Jupyter's --gateway-url cannot" in socket.run(IMAGE).stream(
                "stderr"
            )
            large = socket.run("display({'text/html': 'x' * 12_000_000}, raw=True); 'survived'")
            assert ("over 10 MB" in large.stream("stderr"), large.text) == (True, "'survived'")
            http.post(f"/api/kernels/{kernel}/restart").raise_for_status()
            assert socket.run("'i' in dir()").text == "False"
        http.delete(f"/api/kernels/{kernel}").raise_for_status()

        [live] = [
            name
            for name, spec in specs.items()
            if spec["spec"]["display_name"].startswith("agent ")
        ]
        kernel, socket = open_kernel(live)
        with socket:
            assert socket.run("reply = 'by a person'; found").text == "'by the agent'"
            assert (
                server.execute("print('watched'); reply", session="agent")["value"] == "by a person"
            )
            assert [socket.receive()["content"] for _ in range(3)][1:] == [
                {"code": "print('watched'); reply", "execution_count": 3},
                {"name": "stdout", "text": "watched\n"},
            ]
        http.delete(f"/api/kernels/{kernel}").raise_for_status()
    assert server.call("GET", "/api/kernels") == []
    assert server.execute("found", session="agent")["ok"]
    server.call("DELETE", "/api/sessions/agent")
