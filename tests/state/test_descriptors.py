"""What a kernel has open is a copy's own, or is named and raises there."""

import contextlib
import fcntl
import sqlite3
import subprocess
import sys

import pytest

import kernel_pool as kp
from support import succeeds


@pytest.fixture
def in_project(open_session, tmp_path):
    return open_session(workdir=tmp_path)


def alike_in_every_copy(session, code):
    """What `code` gives in the session, after it has given the same in each kind of copy."""
    saved, branch = session.checkpoint(), session.fork()
    found = [succeeds(each, code).text for each in (branch.fork(), branch, session)]
    session.rollback(saved)
    assert session.run(f"{code}; 1 / 0", atomic=True).rolled_back
    assert found == [succeeds(session, code).text] * 3
    assert branch.left_behind == session.left_behind == ()
    return found[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("set_up", "use", "shown"),
    [
        ("r, w = os.pipe(); os.write(w, b'ab')", "os.write(w, b'c'); os.read(r, 9)", "b'abc'"),
        ("r, w = os.pipe(); os.write(w, b'ab'); os.close(w)", "os.read(r, 9), os.read(r, 9)", "(b'ab', b'')"),
        ("a, b = socket.socketpair(); a.send(b'1'); b.send(b'2'); b.shutdown(1)", "a.send(b'3'); b.recv(9), a.recv(9), a.recv(9)", "(b'13', b'2', b'')"),
        ("a, b = socket.socketpair(type=socket.SOCK_SEQPACKET); a.send(b'1'); a.send(b'2')", "b.recv(9), b.recv(9)", "(b'1', b'2')"),
        ("e = os.eventfd(2); twin = os.dup(e)", "os.eventfd_write(twin, 1); os.eventfd_read(e)", "3"),
        ("r, w = os.pipe(); p = select.epoll(); p.register(r)", "p.poll(0), os.write(w, b'.'), p.poll(9) == [(r, 1)]", "([], 1, True)"),
        ("open('f', 'w').write('abc'); f = os.open('f', 0); twin = os.dup(f); os.read(f, 1)", "os.read(twin, 1), os.read(f, 1)", "(b'b', b'c')"),
        ("f = tempfile.TemporaryFile(); f.write(b'a')", "f.write(b'b'); f.seek(0); f.read()", "b'ab'"),
        ("f = tempfile.TemporaryFile(); f.truncate(1 << 28); m = mmap.mmap(f.fileno(), 9)", "m[0] += 1; f.read(1), os.fstat(f.fileno()).st_blocks < 99", "(b'\\x01', True)"),
        ("m = mmap.mmap(-1, 9)", "m[0] += 1; m[0]", "1"),
        ("t = libc.timerfd_create(1, 0); libc.timerfd_settime(t, 0, (ctypes.c_long * 4)(0, 0, 0, 9), None)", "len(os.read(t, 8))", "8"),
        ("many = [os.open('.', 0) for _ in range(700)]; os.set_inheritable(many[0], True)", "sum(map(os.get_inheritable, many))", "1"),
    ],
    ids="pipe ended-pipe pair messages eventfd epoll duplicate temporary sparse memory timer many".split(),
)  # fmt: skip
def test_it_is_carried_with_what_it_holds(python, set_up, use, shown):
    succeeds(python, "import ctypes, mmap, os, select, socket, tempfile; libc = ctypes.CDLL(None)")
    succeeds(python, set_up)
    assert alike_in_every_copy(python, use) == shown


SERVER = """
import http.server, socket, threading, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self): self.send_response(200); self.end_headers(); self.wfile.write(word)
    def log_message(self, *_): pass
server, word = http.server.ThreadingHTTPServer(('127.0.0.1', 8123), Handler), b'first'
threading.Thread(target=server.serve_forever, daemon=True).start()
def get(port): return urllib.request.urlopen(f'http://127.0.0.1:{port}').read().decode()
"""


def test_a_server_keeps_its_port_after_a_rollback_and_gets_another_in_a_branch(python):
    succeeds(python, SERVER)
    saved = python.checkpoint()
    with python.fork() as branch:
        port = succeeds(branch, "word = b'branch'; server.socket.getsockname()[1]").value
        assert branch.left_behind == (f"a socket at 127.0.0.1:8123 (now at port {port})",)
        assert succeeds(python, f"get(8123), get({port})").value == ["first", "branch"]
    succeeds(python, "word = b'later'")
    python.rollback(saved)
    assert succeeds(python, "get(8123)").value == "first" and python.left_behind == ()


def test_a_connection_and_a_child_are_named_and_raise_at_once(python):
    succeeds(
        python,
        """
import os, socket, subprocess
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
with socket.create_server(('127.0.0.1', 8123)) as server:
    client = socket.create_connection(('127.0.0.1', 8123)); served = server.accept()[0]
terminal = os.openpty()[0]
""",
    )
    branch = python.fork()
    named = {
        "the child process 'cat'",
        "a socket to 127.0.0.1:8123",
        "the descriptor of /dev/pts/ptmx",
    }
    assert named <= {*branch.left_behind} and python.left_behind == ()
    assert branch.fork().left_behind == branch.left_behind
    for code in ("child.stdin.write(b'x')", "child.stdout.read()", "client.recv(1)", "served.send(b'x')", "os.read(terminal, 1)"):  # fmt: skip
        assert branch.run(code).error.name in ("BrokenPipeError", "ConnectionResetError"), code
    both = "child.stdin.write(b'a'); client.send(b'b'); child.stdout.read(1) + served.recv(1)"
    assert succeeds(python, both).text == "b'ab'"
    branch.restart()
    assert branch.left_behind == ()


def test_a_gpu_is_refused_and_the_session_goes_on(tmp_path):
    """A plain file stands in for the device, in a /dev of the test's own."""
    (tmp_path / "device").touch()
    program = """
import kernel_pool as kp
with kp.Pool(kp.Policy(sandbox='none'), warm=0) as pool, pool.session() as session:
    session.run("device = open('/dev/nvidia0'); x = 1")
    try: session.fork()
    except kp.CannotFork as error: print(error, session.get('x'))
"""
    own_dev = [
        "--dev-bind",
        "/",
        "/",
        "--dev",
        "/dev",
        "--bind",
        tmp_path / "device",
        "/dev/nvidia0",
    ]
    done = subprocess.run(
        ["bwrap", *own_dev, sys.executable, "-c", program], capture_output=True, text=True
    )
    assert "it uses a GPU (/dev/nvidia0)" in done.stdout and done.stdout.endswith(" 1\n"), (
        done.stderr
    )


# Locks.


def outside(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "a.db", isolation_level=None)) as other:
        return [row[0] for row in other.execute(statement)]


WAL = """
import sqlite3; c = sqlite3.connect('a.db', isolation_level=None)
c.executescript('pragma journal_mode=wal; create table t(x); insert into t values (1)')
"""


@pytest.mark.quick
@pytest.mark.parametrize("how", ["atomic", "rollback", "fork"])
def test_a_database_loses_no_committed_row(in_project, tmp_path, how):
    session = in_project
    succeeds(session, WAL)
    if how == "atomic":
        assert session.run("1 / 0", atomic=True).rolled_back
    elif how == "rollback":
        session.rollback(session.checkpoint())
    else:
        session = session.fork()
        in_project.close()
    outside(tmp_path, "select x from t")  # the last to close it would remove its log
    succeeds(session, "c.execute('insert into t values (2)')")
    outside(tmp_path, "insert into t values (3)")
    succeeds(session, "c.close()")
    assert outside(tmp_path, "select x from t") == [1, 2, 3]


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        ("", "c.close()", "a.db-shm has been removed or replaced"),
        ("c.executescript('begin; insert into t values (2)')", "c.commit()", "a.db has changed"),
    ],
)
def test_no_rollback_to_a_database_that_has_gone_on(in_project, tmp_path, before, after, why):
    succeeds(in_project, WAL + before)
    saved = in_project.checkpoint()
    result = in_project.run(f"x = 1; {after}; 1 / 0", atomic=True)
    assert not result.rolled_back and why in result.message and "changes stay" in result.message
    with pytest.raises(kp.CannotFork, match=why):
        in_project.rollback(saved)
    assert in_project.get("x") == 1
    assert outside(tmp_path, "select x from t") == ([1, 2] if before else [1])


def is_locked(path, take):
    with open(path, "r+") as file:
        try:
            take(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


@pytest.mark.parametrize("mode", ["w", "w+"])
@pytest.mark.parametrize("take", [fcntl.flock, fcntl.lockf])
def test_an_exclusive_lock_has_one_holder(in_project, tmp_path, take, mode):
    session, path = in_project, tmp_path / "lock"
    succeeds(
        session,
        f"import fcntl; f = open('lock', {mode!r}); fcntl.{take.__name__}(f, fcntl.LOCK_EX)",
    )
    saved = session.checkpoint()
    with pytest.raises(kp.CannotFork, match=r"a lock on .*/lock that a second process cannot have"):
        session.fork()
    assert session.run("1 / 0", atomic=True).rolled_back and is_locked(path, take)
    assert session.race({"a": "1"}, adopt=True).winner and is_locked(path, take)
    succeeds(session, "f.close(); x = 1")
    with open(path, "r+") as ours:  # the checkpoint is not in the way
        take(ours, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(kp.CannotFork, match="a second process cannot have"):
            session.rollback(saved)
    assert session.get("x") == 1
    session.rollback(saved)
    assert is_locked(path, take)
