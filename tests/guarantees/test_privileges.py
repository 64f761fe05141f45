"""Guarantee 5: no privilege can be gained, and no namespace made."""

import errno
import os
import stat

from support import succeeds

# Linux would reject each of these anyway, with another errno, so the control changes nothing.
CALLS = """
import ctypes; libc = ctypes.CDLL(None, use_errno=True)
calls = [(libc.unshare, 1), (libc.setns, -1, 0), (libc.chroot, None), (libc.ptrace, 2, -1, 0, 0),
    (libc.mount, None, None, None, 0, None), (libc.ioctl, -1, 0x5412, 0)]
[(call(*arguments), ctypes.get_errno())[1] for call, *arguments in calls]
"""
UNSHARE = "import os\nif not os.fork(): os._exit(libc.unshare(0x10000000) != 0)\nos.wait()[1] == 0"
STATUS = "dict(line.split()[:2] for line in open('/proc/self/status') if line[:3] in 'CapNoN')"


def test_no_privilege_and_no_namespace(open_session):
    session, unconfined = open_session(), open_session(sandbox="none")
    assert succeeds(session, CALLS).value == [errno.EPERM] * 6
    assert errno.EPERM not in succeeds(unconfined, CALLS).value
    assert [succeeds(each, UNSHARE).value for each in (session, unconfined)] == [False, True]

    status = succeeds(session, STATUS).value
    assert {int(status[f"Cap{name}:"], 16) for name in ("Inh", "Prm", "Eff", "Amb")} == {0}
    assert (status["NoNewPrivs:"], succeeds(unconfined, STATUS).value["NoNewPrivs:"]) == ("1", "0")

    # Opening these to append to them changes nothing, even where it works.
    settings = "open('/proc/sys/kernel/hostname', 'a').close()"
    assert [each.run(settings).ok for each in (session, unconfined)] == [False, os.getuid() == 0]
    assert not session.run("open('/sys/fs/cgroup/memory/cgroup.procs', 'r+').close()").ok


def test_a_cell_cannot_leave_a_set_user_id_file(open_session, sandbox, tmp_path):
    attempts = [
        "os.close(os.open('a', os.O_CREAT, 0o4600))",
        "open('b', 'w'); os.chmod('b', 0o4600)",
    ]

    def left_by(session):
        outcomes = [session.run(f"import os; {attempt}").ok for attempt in attempts]
        return outcomes, sum(
            bool(path.stat().st_mode & stat.S_ISUID) for path in tmp_path.iterdir()
        )

    session = open_session(workdir=tmp_path)
    assert left_by(session) == ([False, False], 0)
    result = succeeds(session, "os.chmod('b', 0o700); os.getuid()")
    if sandbox == "docker":  # only root can use root's folder
        assert (
            ("root_user" in result.sandbox.unenforced) == (result.value == 0) == (not os.getuid())
        )
    assert left_by(open_session(sandbox="none", workdir=tmp_path)) == ([True, True], 2)
