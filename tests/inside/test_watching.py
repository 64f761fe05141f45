"""A program that the supervisor traces gives what it gives without that.

An adopted winner of a race is traced by the same means as a notebook under `--cache`.
"""

import errno

import pytest

import kernel_pool as kp
from kernel_pool.inside.protocol import Observe
from kernel_pool.kernels.blueprints import Blueprint
from kernel_pool.sandboxes import tracing
from support import ALL_SANDBOXES, PATIENCE, available, succeeds

PRELUDE = """
import contextlib, ctypes, os, select, signal, socket, struct, subprocess, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)

def traced():
    return 'TracerPid:\\t0' not in open('/proc/self/status').read()

def result(value):
    return value if value >= 0 else -ctypes.get_errno()

@contextlib.contextmanager
def children_ending():
    "Each sends a SIGCHLD, which this process ignores."
    children = [subprocess.Popen(['sleep', str(n / 50)]) for n in range(1, 8)]
    yield
    for child in children:
        child.wait()

def slow_reader(fd):
    return subprocess.Popen('sleep 0.3; md5sum', shell=True, stdin=fd, stdout=subprocess.PIPE)

def written(size):
    import hashlib
    data, (read_end, write_end) = os.urandom(size), os.pipe()
    reader = slow_reader(read_end)
    with children_ending():
        count = os.write(write_end, data)
    os.close(read_end), os.close(write_end)
    return [count, reader.communicate()[0][:32].decode() == hashlib.md5(data).hexdigest()]
"""
TICKING = """
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
for _ in range(1000):
    os.mkdir('made'), os.rmdir('made')
signal.setitimer(signal.ITIMER_REAL, 0)
traced()
"""
PROGRAMS = {
    "a timer": (TICKING, True),
    "epoll_wait": (
        "with children_ending(), select.epoll() as waits:\n"
        "    found = result(libc.epoll_wait(waits.fileno(), (ctypes.c_long * 2)(), 1, 250))\n"
        "[found, list(signal.pthread_sigmask(signal.SIG_BLOCK, []))]",
        [0, []],
    ),
    "sigtimedwait": (
        "with children_ending():\n"
        "    found = result(libc.sigtimedwait(bytes(128), None, struct.pack('ll', 0, 250_000_000)))\n"
        "found",
        -errno.EAGAIN,
    ),
    "a socket's timeout": (
        "one, other = socket.socketpair()\n"
        "one.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('ll', 0, 250_000))\n"
        "with children_ending(), one, other:\n"
        "    found = result(libc.read(one.fileno(), (ctypes.c_char * 1)(), 1))\n"
        "found",
        -errno.EAGAIN,
    ),
    "a write": ("written(200_000)", [200_000, True]),
    "writes beside a thread that is often stopped": (
        "done = threading.Event()\n"
        "def other():\n"
        "    while not done.is_set(): os.close(os.open('other', os.O_CREAT | os.O_WRONLY))\n"
        "threading.Thread(target=other).start()\n"
        "found = written(200_000)\n"
        "done.set()\n"
        "found",
        [200_000, True],
    ),
    "a large write": ("written(2_000_000)", [2_000_000, True]),
    "a handled signal still ends a wait": (
        "signal.signal(signal.SIGALRM, lambda *_: None)\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)\n"
        "read_end, write_end = os.pipe()\n"
        "with children_ending(), select.epoll() as waits:\n"
        "    found = [result(libc.write(write_end, bytes(200_000), 200_000)) < 200_000]\n"
        "    found += [result(libc.epoll_wait(waits.fileno(), (ctypes.c_long * 2)(), 1, -1))]\n"
        "signal.setitimer(signal.ITIMER_REAL, 0)\n"
        "found",
        [True, -errno.EINTR],
    ),
    "a pause": (
        "child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)\n"
        "child.send_signal(signal.SIGSTOP)\n"
        "found = [os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])]\n"
        "child.stdin.write(b'a')\n"
        "found += select.select([child.stdout], [], [], 0.1)[0]\n"
        "child.send_signal(signal.SIGCONT)\n"
        "found += [child.stdout.read(1).decode()]\n"
        "child.terminate()\n"
        "found + [child.wait()]",
        [True, "a", -15],
    ),
    "exec from a thread": (
        "code = 'import os, select, threading; threading.Timer(0.05, os.execlp, '\n"
        'code += \'["sh", "sh", "-c", "mkdir a && rmdir a && exit 7"]).start(); select.epoll().poll()\'\n'
        "subprocess.run([sys.executable, '-Sc', code]).returncode",
        7,
    ),
    "no ptrace for cells": ("result(libc.ptrace(2, -1, 0, 0))", -errno.EPERM),
}


@pytest.fixture(scope="module", params=ALL_SANDBOXES)
def winner(request, pool):
    with pool.session(policy=kp.Policy(sandbox=available(request.param), timeout=PATIENCE)) as made:
        succeeds(made, PRELUDE)
        race = made.race({"ticks": TICKING}, adopt=True)
        assert race.value is True, race
        yield made


@pytest.mark.parametrize("name", PROGRAMS)
def test_tracing_alters_no_call(winner, name):
    code, value = PROGRAMS[name]
    assert succeeds(winner, code).value == value


def test_a_traced_kernel_with_threads_and_children_ends_and_is_replaced(open_session):
    session = open_session()
    succeeds(session, PRELUDE)
    saved = session.checkpoint()
    busy = "threading.Thread(target=time.sleep, args=[600]).start()\n"
    busy += (
        "subprocess.Popen('sleep 600 & sleep 600', shell=True, start_new_session=True); traced()"
    )
    assert session.race({"a": busy, "b": f"{busy}; time.sleep(600)"}, adopt=True).value is True
    assert session.run("os._exit(3)").status == "crashed"
    session.rollback(saved)
    assert succeeds(session, "traced()").value is False


def test_calls_through_a_link_to_nowhere_are_noted(open_session, tmp_path, canary, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "data").symlink_to(canary.parent)
    (project / "near").symlink_to(".")
    request = Blueprint.session

    def watched(order, *arguments):
        granted = [path for path, _ in order.grants.mounts]
        watch = tracing.plan() | {"links_in": [str(project)], "granted": granted}
        return request(order, *arguments)._replace(watch=watch)

    monkeypatch.setattr(Blueprint, "session", watched)
    session = open_session(workdir=project)

    def followed(code, by=session):
        by.run(f"import glob, os\n{code}")
        kernel = by._session._state.main.kernel
        return by._portal.call(lambda _: kernel.observe(Observe())).links

    link, away = str(project / "data"), str(canary.parent)
    assert followed("os.lstat('data'), os.listdir('near'), os.symlink('/x', 'x'), open('x')") == []
    assert followed("glob.glob('data/*.csv')") == [(link, away, False)]
    session.restart()
    assert followed("os.listdir(os.readlink('data'))") == [(link, away, False)]
    with session.fork() as branch:
        assert followed("!touch data/a", branch)[0] == (link, f"{away}/a", True)
    assert followed("") == []
