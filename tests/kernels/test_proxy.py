"""The allow-list's proxy carries real traffic. What it refuses is in tests/guarantees."""

import hashlib
import os
import socket

import pytest

import kernel_pool as kp
from support import certified, succeeds, web_server

BIG = os.urandom(5_000_000)
# For what the host's side decides alone.
in_one_sandbox = pytest.mark.parametrize("sandbox", ["bubblewrap"])


@pytest.fixture
def server():
    with web_server({"/": b"hello", "/big": BIG}) as running:
        yield running


def test_large_bodies_and_many_connections_arrive_whole(open_session, server):
    session = open_session(allow_hosts=[server.place])
    code = f"""
        import hashlib, requests
        from concurrent.futures import ThreadPoolExecutor
        big = requests.get('{server.url}/big').content
        echo = requests.post('{server.url}/posted', data=big).content
        for _ in range(70): requests.get('{server.url}/big', stream=True).close()
        with ThreadPoolExecutor(80) as threads:
            many = set(threads.map(lambda _: requests.get('{server.url}').text, range(160)))
        [hashlib.md5(big).hexdigest(), echo == big, sorted(many)]
    """
    server.socket.listen(256)
    server.handle_error = lambda *_: None  # for the downloads that are dropped
    assert succeeds(session, code).value == [hashlib.md5(BIG).hexdigest(), True, ["hello"]]


@in_one_sandbox
def test_https_passes_through_with_its_own_certificate(open_session, server, tmp_path):
    context = certified(tmp_path)
    plain = server.get_request
    server.get_request = lambda: (
        context.wrap_socket((found := plain())[0], server_side=True),
        found[1],
    )
    session = open_session(allow_hosts=[server.place])
    session.upload(tmp_path / "cert.pem")
    code = f"import requests; requests.get('https://{server.place}', verify='cert.pem').text"
    assert succeeds(session, code).value == "hello"


def test_deno_and_child_processes_use_it(open_session, server):
    grants = {"allow_hosts": [server.place]}
    fetch = f"await (await fetch('{server.url}')).text()"
    assert succeeds(open_session("deno", **grants), fetch).value == "hello"
    child = f"python -c \"import requests; print(requests.get('{server.url}').text)\""
    assert succeeds(open_session("bash", **grants), child).stdout == "hello\n"


def test_bad_requests_get_an_answer_and_the_session_goes_on(open_session, sandbox, server):
    session = open_session(allow_hosts=[server.place])
    ask = """
        import base64, os, socket, urllib.parse
        proxy = urllib.parse.urlsplit(os.environ['HTTP_PROXY'])
        login = base64.b64encode(f'{proxy.username}:{proxy.password}'.encode()).decode()
        def ask(line, login=login):
            with socket.create_connection((proxy.hostname, proxy.port)) as sock:
                head = f'{line} HTTP/1.1\\r\\nHost: x\\r\\nProxy-Authorization: Basic {login}\\r\\n\\r\\n'
                sock.sendall(head.encode())
                return int(sock.recv(12)[9:])
    """
    succeeds(session, ask)
    lines = [
        "nonsense",
        "GET /",
        "GET ftp://x/",
        "CONNECT *:1",
        "GET http://[/",
        f"GET {server.url}/",
    ]
    assert succeeds(session, f"[ask(line) for line in {lines}]").value == [400] * 5 + [200]
    assert server.heard[0].headers["Host"] == server.place
    # In the process sandbox its port is on the host's loopback, where anybody could call it.
    stranger = succeeds(session, f"ask('GET {server.url}/', 'wrong')").value
    assert stranger == (407 if sandbox == "process" else 200)


@in_one_sandbox
def test_a_client_is_told_not_to_reuse_a_connection(open_session, server):
    server.RequestHandlerClass.protocol_version = "HTTP/1.1"  # which keeps them, unless it says not
    code = (
        "import requests; client = requests.Session()\n"
        f"list({{client.post('{server.url}/posted', b'x').headers['Connection'] for _ in range(30)}})"
    )
    assert succeeds(open_session(allow_hosts=[server.place]), code).value == ["close"]


def test_requests_that_were_given_up_do_not_keep_their_places(pool, server):
    with socket.create_server(("127.0.0.1", 0), backlog=128) as silent:
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        code = f"""
            import contextlib, requests
            for _ in range(66):
                with contextlib.suppress(OSError): requests.get('http://{place}', timeout=0.01)
            requests.get('{server.url}').text
        """
        with pool.session(policy=kp.Policy(allow_hosts=[place, server.place])) as session:
            assert succeeds(session, code).value == "hello"
