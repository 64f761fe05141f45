"""`kpool serve`: its own routes, and what guards them."""

import concurrent.futures
import json
import re
import signal
import socket

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus

import kernel_pool as kp
from front_ends import TOKEN, Socket, gateway
from kernel_pool.cli.main import main
from kernel_pool.service.sessions import MAX_CALLS
from support import PATIENCE, descendants, running, wait_for

pytestmark = pytest.mark.xdist_group("gateway")

UNTIL_FILE = "import os, time; print('go', flush=True)\nwhile not os.path.exists({!r}): time.sleep(0.01)\n'done'"


def bare(server):
    return httpx2.Client(base_url=server.url, trust_env=False, timeout=PATIENCE)


def start(server, code, **more):
    """A cell that has begun to print."""
    body = {"code": code, **more}
    return server.call("POST", "/api/cells", body, params={"after": 0, "wait": 60})["id"]


@pytest.mark.quick
def test_every_route_but_healthz_wants_the_token(server):
    kernel, session = server.kernel(), server.call("POST", "/api/sessions")["id"]
    described = server.call("GET", "/openapi.json")["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods]
    routes += [("get", "/openapi.json"), ("post", "/mcp"), ("get", "/mcp"), ("get", "/nowhere")]
    routes += [("get", "/healthz/../api"), ("options", "/api/execute"), ("head", "/")]
    routes.remove(("get", "/healthz"))
    assert len(routes) > 40
    wrong = [f"token {TOKEN}x", f"token {TOKEN[:-1]}", "token", f"Basic {TOKEN}", TOKEN]
    with bare(server) as http:
        assert http.get("/healthz").json() == {"status": "ok"}
        for method, path in routes:
            path = re.sub(r"{\w+}", "1", path.replace("{session}", session).replace("{id}", kernel))
            tries = [
                {},
                {"params": {"token": "é"}},
                *({"headers": {"authorization": w}} for w in wrong),
            ]
            for options in tries:
                assert http.request(method, path, **options).status_code == 401, (path, options)
        assert http.get("/api", params={"token": TOKEN}).is_success
        assert http.get("/api", headers={"authorization": f"Bearer {TOKEN}"}).is_success
    for query in ("", "?token=wrong"):
        with pytest.raises(InvalidStatus, match="401"):
            Socket(f"ws{server.url[4:]}/api/kernels/{kernel}/channels{query}")
    server.call("DELETE", f"/api/kernels/{kernel}", status=204)
    server.call("DELETE", f"/api/sessions/{session}", status=204)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "evil.example"}, 403),
        ({"host": "localhost.evil.example:80"}, 403),
        ({"origin": "http://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
        ({"host": "kpool.example", "origin": "https://kpool.example"}, 200),
    ],
)
def test_host_and_origin_are_checked_even_with_the_token(server, headers, status):
    assert server.http.get("/api", headers=headers).status_code == status
    if status == 403 and "origin" in headers:
        with pytest.raises(InvalidStatus, match="403"):
            server.socket("any", origin=headers["origin"])


def test_it_listens_only_on_the_loopback(server):
    listening = [
        c for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


def test_execute_gives_a_result_and_keeps_state_only_by_name(server):
    result = kp.Result.model_validate(server.execute("x = 41; print('hunter2'); x + 1"))
    assert (result.ok, result.value, result.stdout) == (True, 42, "*******\n")
    assert server.execute("x")["error"]["name"] == "NameError"
    assert server.execute("forbidden")["status"] == "rejected"
    server.execute("read x", language="sh", session="named", stdin="kept\n")
    assert server.execute("echo $x", session="named")["stdout"] == "kept\n"
    refused = server.call(
        "POST", "/api/execute", {"code": "", "session": "named", "language": "py"}, 400
    )
    assert "another language" in refused["message"]
    server.call("DELETE", "/api/sessions/named")
    as_curl_does = {"content-type": "application/x-www-form-urlencoded"}
    assert server.http.post("/api/execute", content='{"code": "1"}', headers=as_curl_does).json()[
        "ok"
    ]
    wait_for(lambda: not server.call("GET", "/api/stats")["sessions"])


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b"{", 400, "JSON"),
        (b"", 400, "the body"),
        (b"\xff\xfe", 400, ""),
        (b"[" * 100_000, 400, ""),
        (b'{"code": 5}', 400, "code: "),
        (b'{"code": "", "sesion": "a"}', 400, "sesion"),
        (b'{"code": "", "timeout": -1}', 400, "timeout"),
        (b'{"code": "", "language": "pyton"}', 400, "did you mean 'python'"),
        (b'{"code": "", "session": "a/b"}', 400, "no '/'"),
        (b'{"code": "", "session": "0123456789abcdef"}', 404, "is not open"),
        (b'{"code": "", "policy": {"memory": 1}}', 400, "policy.memory"),
        (b'{"code": "%s"}' % (b"#" * 5_000_000), 413, "in a file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_name_their_fault(server, body, status, said):
    response = server.http.post("/api/execute", content=body)
    assert (response.status_code, said in response.json()["message"]) == (status, True)


def test_a_large_request_is_refused_before_its_body_is_sent(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as raw:
        head = f"POST /api/execute?token={TOKEN} HTTP/1.1\r\nHost: localhost\r\n"
        raw.sendall(f"{head}Content-Length: {10**10}\r\n\r\n".encode())
        assert raw.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * 2**20 for _ in range(33))
    assert server.http.post("/api/execute", content=chunks).status_code == 413


def test_a_client_cannot_loosen_the_policy(server):
    ours = server.call("GET", "/api")["policy"]
    assert ours["env"] == {"GIVEN": None}
    [shared], (locked, seen) = ours["write"], ours["read"]
    for policy in [
        {"network": True},
        {"allow_hosts": ["example.org"]},
        {"sandbox": "none"},
        {"timeout": None},
        {"timeout": 101},
        {"memory_mb": 2049},
        {"read": [locked, "/etc"]},
        {"read": [locked, f"{shared}/below"]},
        {"read": [seen]},  # which would leave the locked folder writable
        {"write": [seen]},
        {"workdir": shared},
        {"env": ["PATH"]},
        {"env": {"GIVEN": "mine"}},
        {"python": "/usr/bin/python3"},
        {"packages": ["six"]},
        {"image": "other"},
        {"oci_runtime": "runc"},
    ]:
        server.call("POST", "/api/execute", {"code": "1", "policy": policy}, 403)
        server.call("POST", "/api/sessions", {"policy": policy}, 403)


def test_a_client_can_tighten_it(server):
    [shared] = server.call("GET", "/api")["policy"]["write"]
    code = f"echo ${{GIVEN:-closed}}; touch {shared}/made"
    assert server.execute(code, language="bash")["stdout"] == "s3cret\n"
    tight = {"env": [], "write": [], "read": [shared], "timeout": 0.3}
    result = server.execute(code, language="bash", policy=tight)
    assert (result["stdout"], "Read-only" in result["stderr"]) == ("closed\n", True)
    result = server.execute("sleep 50", language="bash", policy=tight)
    assert "its limit of 0.3 s" in result["message"]
    server.call("POST", "/api/execute", {"code": "1", "timeout": 101}, 403)
    wait_for(lambda: not server.call("GET", "/api/stats")["sessions"])


def test_files_and_forks(server):
    server.call("POST", "/api/sessions", {"name": "trunk"}, 201)
    data = bytes(range(256)) * 5000
    assert server.http.put("/api/sessions/trunk/files/in/ä b.html", content=data).status_code == 201
    server.execute(
        "import os; n = os.path.getsize('in/ä b.html'); os.symlink('/etc/os-release', 'link')",
        session="trunk",
    )
    got = server.http.get("/api/sessions/trunk/files/in/ä b.html")
    assert (got.content, got.headers["content-type"]) == (data, "application/octet-stream")
    assert server.http.get("/api/sessions/trunk/files/absent").status_code == 404
    for path in ("%2E%2E/x", "%2Fproc/self/environ", "link", "in"):
        assert server.http.get(f"/api/sessions/trunk/files/{path}").status_code == 400
    branch = server.call("POST", "/api/sessions/trunk/fork", status=201)
    assert server.execute("n += 1; n", session=branch["id"])["value"] == len(data) + 1
    assert server.call("GET", "/api/sessions/trunk/values/n")["value"] == len(data)
    assert server.call("GET", "/api/sessions/trunk")["children"] == [branch["id"]]
    for each in (branch["id"], "trunk"):
        server.call("DELETE", f"/api/sessions/{each}")


def test_a_cell_with_a_handle_runs_once_and_its_outputs_are_read_once(server):
    code = "n = globals().get('n', 0) + 1; print('a', flush=True); import time; time.sleep(100)"
    assert [start(server, code, session="h", id="mine") for _ in range(2)] == ["mine", "mine"]
    queued = server.call("POST", "/api/cells", {"code": "n = 100", "session": "h"})["id"]
    server.call("DELETE", f"/api/cells/{queued}")
    server.call("DELETE", "/api/cells/mine")
    state = server.call("GET", "/api/cells/mine", params={"wait": 60})
    assert (state["result"]["status"], state["outputs"], state["next"]) == ("interrupted", [], 2)
    later = server.call("GET", "/api/cells/mine", params={"after": 1})["outputs"]
    assert [each["output_type"] for each in later] == ["error"]
    assert server.execute("n", session="h")["value"] == 1
    server.call("DELETE", "/api/sessions/h")


def test_a_nameless_cell_ends_when_its_client_goes(server):
    with pytest.raises(httpx2.ReadTimeout):
        server.http.post("/api/execute", json={"code": "while True: pass"}, timeout=0.5)
    wait_for(lambda: not server.call("GET", "/api/stats")["sessions"])


def test_half_an_emoji_breaks_no_route(server):
    def post(path, body):
        return server.http.post(path, content=json.dumps(body))

    assert post("/api/execute", {"code": "'\ud83d'", "session": "e"}).is_success
    assert server.call("GET", "/api/recent")[-1]["code"] == "'?'"
    assert post("/api/sessions/e/race", {"paths": {"\ud83d": "1"}}).json()["winner"] == "\ud83d"
    for body in (
        {"code": "", "\ud83d": 1},
        {"code": "", "language": "\ud83d"},
        {"code": "", "session": "\ud83d"},
    ):
        assert post("/api/execute", body).status_code == 400
    server.call("DELETE", "/api/sessions/e")


def test_a_malformed_value_is_refused_and_a_race_then_takes_another_score(server):
    server.call("POST", "/api/sessions", {"name": "m"}, 201)
    asked = server.call(
        "POST", "/api/sessions/m/race", {"paths": {"a": "1"}, "select": "best", "score": True}
    )
    path = f"/api/sessions/m/race/{asked['question']}"
    server.call("POST", path, {"score": {"$": "nothing"}}, 400)
    assert server.call("POST", path, {"score": 1})["scores"] == {"a": 1}
    server.call("PUT", "/api/sessions/m/values/x", {"value": 1, "buffers": ["é"]}, 400)
    server.call("DELETE", "/api/sessions/m")


def test_a_restart_does_not_wait_for_the_queue(server):
    start(server, "%atomic on\nimport time; time.sleep(100)", session="r")
    queued = server.call("POST", "/api/cells", {"code": "while True: pass", "session": "r"})["id"]
    server.call("POST", "/api/sessions/r/restart")
    assert server.call("GET", f"/api/cells/{queued}")["result"]["status"] == "interrupted"
    assert not server.execute("1 / 0", session="r")["rolled_back"]
    server.call("DELETE", "/api/sessions/r")


def test_metrics_count_cells(server):
    def figures():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = figures()
    server.execute("1 / 0")
    after = figures()
    for key in (("kpool_cells_total", "error"), ("kpool_cell_seconds_count",)):
        assert after[key] == before[key] + 1
    assert after["kpool_sessions_max",] == 128


def test_bounds_culling_and_draining(tmp_path):
    """One small server, which this uses up."""
    flags = ["--max-sessions", 3, "--idle-timeout", 0.5, "--workdir", tmp_path]
    with gateway(tmp_path, *flags, env={"KPOOL_TOKEN": None}) as server:
        assert re.search(r"\?token=\w{48}\n", server.log.read_text())
        held = start(server, UNTIL_FILE.format("released"), session="busy")
        for _ in range(MAX_CALLS - 1):
            last = server.call("POST", "/api/cells", {"code": "'last'", "session": "busy"})["id"]
        assert (
            "waiting"
            in server.call("POST", "/api/execute", {"code": "", "session": "busy"}, 429)["message"]
        )

        with kp.connect(server.url, server.http.headers["authorization"].split()[1]) as pool:
            pinned, idle = pool.session(name="pinned"), None
            pinned.pin()
            idle = pool.session(name="idle")
            waiting = start(server, UNTIL_FILE.format("full"), session="idle")
            full = server.http.post("/api/execute", json={"code": "1"})
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")
            server.call("POST", "/api/kernels", {}, 429)
            with pytest.raises(kp.PoolBusy, match="all 3 sessions"):
                pool.session(timeout=0.05)
            (tmp_path / "full").touch()
            server.call("GET", f"/api/cells/{waiting}", params={"wait": 60})
            pool.session().close()  # it waits for the idle one to go
            with pytest.raises(kp.Closed, match=r"after 0\.5 s idle"):
                idle.run("1")
            assert not pinned.closed
        assert server.execute("1", session="idle")["state_lost"]

        family = descendants(server.process.pid)
        token = {"authorization": server.http.headers["authorization"]}
        attached = server.kernel(f"session-{pinned.id}")
        with (
            concurrent.futures.ThreadPoolExecutor() as threads,
            server.socket(attached, additional_headers=token) as notebook,
        ):
            cells = [notebook.execute(code) for code in (UNTIL_FILE.format("released"), "'queued'")]
            notebook.collect(notebook.send("kernel_info_request", {}, "control"))
            results = [
                threads.submit(server.call, "GET", f"/api/cells/{each}?wait=60")
                for each in (held, last)
            ]
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.http.get("/healthz").status_code == 503)
            server.call("POST", "/api/execute", {"code": "1"}, 503)
            assert "stopping" in notebook.run("1").reply["evalue"]
            (tmp_path / "released").touch()
            assert notebook.collect(cells[1]).text == "'queued'"
            assert [each.result()["result"]["value"] for each in results] == ["done", "last"]
        assert server.process.wait(PATIENCE) == 0
        assert not running(family)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--token", ""], "one word"),
        (["--port", "70000"], "port"),
        (["--origin", "example.org"], "https://HOST"),
        (["--idle-timeout", "soon"], "--idle-timeout"),
        (["--max-sessions", "0"], "--max-sessions"),
        (["--hook", "absent"], "unknown hook"),
    ],
)
def test_bad_flags(flags, said, capsys):
    assert main(["serve", "--port", "0", "--warm", "0", *flags]) == 2
    assert said in capsys.readouterr().err


def test_a_port_that_is_taken(server, capsys):
    assert main(["serve", "--warm", "0", "--port", server.url.rpartition(":")[2]]) == 2
    assert "already in use; give another --port" in capsys.readouterr().err
