"""Guarantee 3: the host's listeners hear nothing, but for those that the allow-list names."""

import os
import socket

import pytest

from support import succeeds, web_server

GET = "import urllib.request; urllib.request.urlopen('{}').read().decode()"
TUNNEL = """
import base64, http.client, os, urllib.parse
proxy = urllib.parse.urlsplit(os.environ['HTTPS_PROXY'])
login = base64.b64encode(f'{{proxy.username}}:{{proxy.password}}'.encode()).decode()
connection = http.client.HTTPConnection(proxy.hostname, proxy.port)
connection.set_tunnel('{}', headers={{'Proxy-Authorization': 'Basic ' + login}})
connection.request('GET', '/'); connection.getresponse().read().decode()
"""


@pytest.fixture
def listeners(listen, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "s")
    return {
        "tcp": listen(),
        "udp": listen(kind=socket.SOCK_DGRAM),
        "abstract": listen(socket.AF_UNIX, address=f"\0{path}"),
        "unix": listen(socket.AF_UNIX, address=path),
    }


def reached(session, listeners):
    for listener in listeners.values():
        session.run(listener.contact)
    return {name for name, listener in listeners.items() if listener.heard()}


@pytest.mark.parametrize("language", ["python", "ipykernel"])
@pytest.mark.quick
def test_no_listener_hears_a_closed_sandbox(open_session, listeners, language):
    """The unmodified kernel needs TCP for itself, and so has other rules."""
    session = open_session(language)
    assert reached(session, listeners) == set()
    assert "--network" in session.run(listeners["tcp"].contact).message
    if language == "python":
        assert reached(open_session(network=True), listeners) >= {"tcp", "udp"}
        assert reached(open_session(sandbox="none"), listeners) == set(listeners)
    else:
        opened = session.run("s = socket.socket(); s.listen(); s.getsockname()[1]")
        ours = f"/proc/{os.getpid()}/net/tcp"
        with open(ours) as table:
            on_host = opened.ok and f"00000000:{opened.value:04X} 00000000:0000 0A" in table.read()
        assert on_host == ("listening_ports" in opened.sandbox.unenforced)


def test_an_allow_list_opens_only_what_it_names(open_session, listeners, listen):
    with web_server({"/": b"named"}) as named, web_server({"/": b"other"}) as other:
        session = open_session(allow_hosts=[named.place])
        for probe, right, wrong in (
            (GET, named.url, other.url),
            (TUNNEL, named.place, other.place),
        ):
            assert succeeds(session, probe.format(right)).value == "named"
            refused = session.run(probe.format(wrong))
            assert "403" in refused.error.message
            assert f"--allow-host {other.place}" in refused.message
        assert reached(session, listeners) == set()
        assert not session.run(f"socket.create_connection({named.server_address})").ok
        assert (len(named.heard), other.heard) == (2, [])
        assert "Proxy-Authorization" not in named.heard[0].headers

    port = succeeds(session, "proxy.port").value
    beside = listen(address=("127.0.0.2", port))
    result = session.run(beside.contact)
    assert beside.heard() == ("proxy_port" in result.sandbox.unenforced)


def test_a_name_that_leads_to_a_private_address_needs_that_address_named(open_session):
    # With the loopback not on the list, a client would take localhost for the session's own.
    probe = "import os; os.environ['no_proxy'] = ''\n" + GET
    with web_server({"/": b"private"}) as server:
        url = f"http://localhost:{server.server_port}/"
        refused = open_session(allow_hosts=["localhost", "*"]).run(probe.format(url))
        assert "leads to the private address" in refused.message and server.heard == []
        allowed = open_session(allow_hosts=["localhost", server.place])
        assert succeeds(allowed, probe.format(url)).value == "private"
