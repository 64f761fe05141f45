"""The guarantees of docs/reference/security.md. `make test` runs them as root and as an ordinary user.

Every probe aims at a file, a process or a loopback listener that its test made, and has a control:
the same probe where it is allowed. Where a sandbox has a gap, the probe must succeed exactly when
`unenforced` names it.
"""

import contextlib
import socket

import pytest

from support import ALL_SANDBOXES, available


@pytest.fixture(params=[*ALL_SANDBOXES, "bubblewrap branch", "process branch"])
def sandbox(request):
    return available(request.param.split()[0])


@pytest.fixture
def open_session(open_session, request):
    """For a "branch", each session in that sandbox is a branch's branch, whose ancestors have ended."""
    if not _is_for_a_branch(request.node):
        return open_session

    def open_branch(language="python", **policy):
        session = open_session(language, **policy)
        for _ in range(0 if "sandbox" in policy else 2):
            with session:
                session = session.fork(replay=True)
        return session

    return open_branch


def pytest_collection_modifyitems(items):
    items[:] = [
        each for each in items if "open_session" in each.fixturenames or not _is_for_a_branch(each)
    ]


def _is_for_a_branch(item):
    parameters = getattr(item, "callspec", None) and item.callspec.params
    return str((parameters or {}).get("sandbox")).endswith(" branch")


class Listener:
    def __init__(self, server):
        self.server = server
        self.address = server.getsockname()
        self.contact = (
            f"import socket\nwith socket.socket({int(server.family)}, {int(server.type)}) as s:\n"
            f"    s.connect({self.address!r}); s.send(b'hi')"
        )

    def heard(self):
        try:
            if self.server.type == socket.SOCK_STREAM:
                self.server.accept()[0].close()
            else:
                self.server.recv(9)
        except BlockingIOError:
            return False
        return True


@pytest.fixture
def listen():
    with contextlib.ExitStack() as stack:

        def start(family=socket.AF_INET, kind=socket.SOCK_STREAM, address=("127.0.0.1", 0)):
            server = stack.enter_context(socket.socket(family, kind))
            server.bind(address)
            server.setblocking(False)
            if kind == socket.SOCK_STREAM:
                server.listen()
            return Listener(server)

        yield start
