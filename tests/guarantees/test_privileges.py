"""Guarantee 5: no privilege can be gained, and no namespace made."""

import errno
import os
import stat

import pytest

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


def test_no_privilege_and_no_namespace(open_session, sandbox):
    session, unconfined = open_session(), open_session(sandbox="none")
    assert succeeds(session, CALLS).value == [errno.EPERM] * 6
    assert errno.EPERM not in succeeds(unconfined, CALLS).value
    assert [succeeds(each, UNSHARE).value for each in (session, unconfined)] == [False, True]

    status = succeeds(session, STATUS).value
    to_join = 1 << 18 | 1 << 21 if sandbox == "bubblewrap" else 0  # see the next test
    masks = [int(status[f"Cap{name}:"], 16) for name in ("Inh", "Amb", "Prm", "Eff")]
    assert masks == [0, 0, to_join, to_join]
    of_a_program = succeeds(session, "!grep '^Cap[IPEA]' /proc/self/status").stdout.split()[1::2]
    assert [int(each, 16) for each in of_a_program] == [0] * 4
    assert (status["NoNewPrivs:"], succeeds(unconfined, STATUS).value["NoNewPrivs:"]) == ("1", "0")

    # Opening these to append to them changes nothing, even where it works.
    settings = "open('/proc/sys/kernel/hostname', 'a').close()"
    assert [each.run(settings).ok for each in (session, unconfined)] == [False, os.getuid() == 0]
    assert not session.run("open('/sys/fs/cgroup/memory/cgroup.procs', 'r+').close()").ok


WITH_CAPABILITIES = """
import ctypes, os, socket; libc = ctypes.CDLL(None, use_errno=True)
os.mkdir('place'); own = lambda kind: os.open(f'/proc/self/ns/{kind}', os.O_RDONLY)
calls = [
    (libc.mount, b'tmpfs', b'place', b'tmpfs', 0, None), (libc.mount, b'/usr', b'place', None, 0x1000, None),
    (libc.mount, None, b'/usr', None, 0x1020, None), (libc.umount2, b'/tmp', 2), (libc.chroot, b'place'),
    (libc.unshare, 0x20000), (libc.syscall, 428, -100, b'/usr', 1), (libc.syscall, 430, b'tmpfs', 0),
    (libc.sethostname, b'other', 5), (libc.fanotify_init, 0x200, 0), (libc.setns, own('mnt'), 0),
    (libc.setns, own('net'), 0x40000000), (libc.setns, own('user'), 0x10000000),
]
found = [call(*arguments) < 0 and ctypes.get_errno() for call, *arguments in calls]
try: os.open('/proc/1/ns/mnt', os.O_RDONLY)
except OSError as error: found.append(error.errno)
found
"""


@pytest.mark.parametrize("sandbox", ["bubblewrap", "bubblewrap branch"], indirect=True)
def test_the_capabilities_for_a_branch_s_files_let_a_cell_mount_nothing(open_session):
    assert succeeds(open_session(), WITH_CAPABILITIES).value == [errno.EPERM] * 13 + [errno.EACCES]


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
