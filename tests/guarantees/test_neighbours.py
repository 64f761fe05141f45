"""Guarantee 4: sessions share nothing with each other, and see nothing of the host's processes."""

import os
import subprocess

import pytest

from support import PATIENCE, succeeds

PRELUDE = """
import ctypes, errno, glob, os, platform, socket, subprocess, tempfile
libc = ctypes.CDLL(None, use_errno=True)
ADD_KEY = {'x86_64': 248, 'aarch64': 217}[platform.machine()]
def sees(mark):
    for path in glob.glob('/proc/[0-9]*/cmdline'):
        try:
            if mark.encode() in open(path, 'rb').read(): return int(path.split('/')[2])
        except OSError: pass
"""


@pytest.mark.quick
def test_two_sessions_share_nothing(open_session):
    one, two = open_session(), open_session()
    mark = f"{PATIENCE}.{int.from_bytes(os.urandom(3))}"
    key = int(mark.partition(".")[2]) + 1
    gaps = succeeds(two, PRELUDE).sandbox.unenforced
    succeeds(one, PRELUDE)

    def both(probe):
        return [session.run(f"bool({probe})").value is True for session in (one, two)]

    for folder in ("os.getcwd()", "os.environ['HOME']", "tempfile.gettempdir()"):
        path = succeeds(one, f"p = {folder} + '/{mark}'; open(p, 'w').close(); p").value
        assert both(f"open('{path}')") == both(f"open({folder} + '/{mark}')") == [True, False]

    succeeds(one, f"open('/dev/shm/kpool-test-{mark}', 'w').close()")
    try:
        assert both(f"open('/dev/shm/kpool-test-{mark}')") == [True, "shared_memory" in gaps]
    finally:
        succeeds(one, f"os.remove('/dev/shm/kpool-test-{mark}')")

    # System V objects are refused outright where there is no namespace to keep them apart.
    made = succeeds(one, f"libc.shmget({key}, 4096, 0o1600) >= 0").value
    assert both(f"libc.shmget({key}, 0, 0) >= 0") == [made, False]
    assert made == ("shared_memory" not in gaps)

    if one.run(f"s = socket.socket(socket.AF_UNIX); s.bind('\\0{mark}'); s.listen()").ok:
        connects = f"socket.socket(socket.AF_UNIX).connect('\\0{mark}') is None"
        assert both(connects) == [True, False]

    # Keyrings cannot be used at all. With no arguments, the call makes nothing anywhere.
    keys = "libc.syscall(ADD_KEY, 0, 0, 0, 0, 0) and errno.errorcode[ctypes.get_errno()]"
    assert succeeds(one, keys).value == "EPERM"
    assert succeeds(open_session(sandbox="none"), PRELUDE + keys).value == "EFAULT"

    succeeds(one, f"child = subprocess.Popen(['sleep', '{mark}'])")
    assert both(f"sees('{mark}')") == [True, "process_list" in gaps]
    assert both(f"os.kill(sees('{mark}'), 0) is None") == [True, "signals" in gaps]
    assert both(f"open(f\"/proc/{{sees('{mark}')}}/environ\").read()") == [True, False]


def test_a_host_process_cannot_be_seen_or_signalled(open_session):
    mark = f"{PATIENCE}.{int.from_bytes(os.urandom(3))}"
    sentinel = subprocess.Popen(["sleep", mark])
    try:
        session, unconfined = open_session(), open_session(sandbox="none")
        gaps = succeeds(session, PRELUDE).sandbox.unenforced
        assert bool(succeeds(session, f"sees('{mark}')").value) == ("process_list" in gaps)
        assert session.run(f"os.kill({sentinel.pid}, 0)").ok == ("signals" in gaps)
        assert succeeds(unconfined, f"{PRELUDE}sees('{mark}')").value == sentinel.pid
        assert sentinel.poll() is None
        succeeds(unconfined, f"os.kill({sentinel.pid}, 9)")
        assert sentinel.wait(PATIENCE) == -9
    finally:
        sentinel.kill()
        sentinel.wait()

    if "signals" not in gaps:  # nor can its own supervisor be
        session.run("os.kill(os.getppid(), 19); os.kill(os.getppid(), 9)")
        assert not succeeds(session, "os").state_lost
    assert not session.run("open(f'/proc/{os.getppid()}/mem', 'rb')").ok
    succeeds(session, "open('/proc/self/mem', 'rb')")
