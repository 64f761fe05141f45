"""The system calls that sandboxes refuse, and their compilation to BPF."""

import errno
import functools
import json
import platform
import sys
from typing import Any, NamedTuple

from .base import CannotStart, linux_version

_INT = 0xFFFFFFFF  # the kernel reads only this much of an `int` argument, so only this is compared
_AF_UNIX, _AF_INET, _AF_VSOCK = 1, 2, 40
_SOCK_STREAM, _SOCK_DGRAM, _SOCK_RAW = 1, 2, 3
_SETUID, _O_CREAT, _O_TMPFILE = 0o4000, 0o100, 0o20000000
_NEW_MOUNTS = 0x20000
LINUX_ENOSYS = 38  # not that of the host, which may be another system

_MOUNT_API = {428: "open_tree", 429: "move_mount", 430: "fsopen", 431: "fsconfig", 432: "fsmount"}
_MOUNT_API |= {433: "fspick", 442: "mount_setattr", 467: "open_tree_attr"}
_NUMBERED: dict[str | int, str] = {**_MOUNT_API, 437: "openat2", 452: "fchmodat2"}


class Rule(NamedTuple):
    call: str | int
    """A name, or a number: from 424 on they are the same on every architecture."""
    when: tuple[tuple[int | str, ...], ...] = ()
    """Conditions, all of which must hold: (argument, comparison, operands...)."""
    error: int = errno.EPERM


def _calls(names: str) -> tuple[Rule, ...]:
    return tuple(Rule(name) for name in names.split())


def _equals(argument: int, value: int, mask: int = _INT) -> tuple[int | str, ...]:
    return (argument, "MASKED_EQ", mask, value)


def lets_supervisor_trace() -> bool:
    """Whether a supervisor on this machine can trace its kernels with ptrace.

    If so, the sandbox allows ptrace, and the supervisor denies it to each kernel before any cell
    runs (`inside/tracing`). Elsewhere it is of no use, and before Linux 4.8 it can bypass a filter.
    """
    is_known = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return is_known and sys.maxsize > 1 << 32 and linux_version() >= (5, 7)


ALWAYS = (
    *_calls("" if lets_supervisor_trace() else "ptrace"),
    *_calls(
        "add_key keyctl request_key process_vm_readv process_vm_writev kcmp pidfd_getfd "
        "perf_event_open bpf userfaultfd io_uring_setup io_uring_enter io_uring_register syslog "
        "acct quotactl open_by_handle_at kexec_load kexec_file_load init_module finit_module "
        "delete_module swapon swapoff reboot"
    ),
    Rule("socket", (_equals(0, _AF_VSOCK),)),
    Rule("ioctl", (_equals(1, 0x5412),)),  # TIOCSTI
    Rule("ioctl", (_equals(1, 0x541C),)),  # TIOCLINUX
    # A set-user-id file in a writable folder would give our rights to whoever runs it on the host.
    *(
        Rule(call, (_equals(mode, _SETUID, _SETUID),))
        for mode, calls in ((1, "chmod fchmod creat mknod"), (2, "fchmodat mknodat"))
        for call in calls.split()
    ),
    Rule(452, (_equals(2, _SETUID, _SETUID),)),  # fchmodat2
    *(
        Rule(call, (_equals(flags, making, making), _equals(flags + 1, _SETUID, _SETUID)))
        for call, flags in (("open", 1), ("openat", 2))
        for making in (_O_CREAT, _O_TMPFILE)
    ),
    Rule(437, error=LINUX_ENOSYS),  # openat2, whose mode cannot be inspected
)

_MAKING_NAMESPACES = (
    *_calls("unshare mount umount2 pivot_root chroot fanotify_init"),
    *(Rule(number) for number in _MOUNT_API),
    *(Rule("clone", (_equals(0, 1 << bit, 1 << bit),)) for bit in (17, 25, 26, 27, 28, 29, 30)),
    Rule("clone3", error=LINUX_ENOSYS),  # its flags cannot be inspected; libc falls back to clone
)
NAMESPACES = (Rule("setns"), *_MAKING_NAMESPACES)
ALL_BUT_JOINING_MOUNTS = (Rule("setns", ((1, "NE", _NEW_MOUNTS),)), *_MAKING_NAMESPACES)
"""For a kernel in bubblewrap, whose branch joins a mount namespace to get its own files."""

CONTAINER = ALWAYS + NAMESPACES

# What a namespace would have kept apart.
HOST_OBJECTS = (
    *_calls("shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl"),
    *_calls("mq_open mq_unlink"),
    Rule("prlimit64", ((0, "NE", 0), (2, "NE", 0))),
)

NETWORK = (Rule("socket", ((0, "NE", _AF_UNIX),), errno.EACCES),)

# For a kernel that speaks ZeroMQ. Landlock then holds TCP to its ports, but sees neither other
# protocols nor a connection made by sending (MSG_FASTOPEN).
ALL_BUT_TCP = (
    Rule("socket", ((0, "GT", _AF_INET),), errno.EOPNOTSUPP),  # libzmq aborts on other errors
    *(
        Rule("socket", (_equals(0, _AF_INET), _equals(1, kind, 0xF)), errno.EACCES)
        for kind in range(_SOCK_STREAM + 1, 11)
    ),
    Rule("socket", (_equals(0, _AF_INET), (2, "GT", 6)), errno.EACCES),
    *(
        Rule(call, (_equals(flags, 1 << 29, 1 << 29),))
        for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
    ),
)

# Where Landlock cannot tell the host's Unix sockets from the session's. Stream pairs still work.
UNIX_SOCKETS = (
    Rule("socket", (_equals(0, _AF_UNIX),), errno.EACCES),
    Rule("socketpair", (_equals(1, _SOCK_DGRAM, 0xF),), errno.EACCES),
    Rule("socketpair", (_equals(1, _SOCK_RAW, 0xF),), errno.EACCES),
)
CONNECT = (Rule("connect", error=errno.EACCES),)
TRUNCATE = (Rule("truncate", error=errno.EACCES),)


@functools.cache
def program(rules: tuple[Rule, ...]) -> bytes:
    """A filter that allows all but `rules`, and kills a call made for another architecture."""
    try:
        import pyseccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise CannotStart(f"{error}; install libseccomp (libseccomp2 on Debian)") from None
    built = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for call, when, error in rules:
        conditions = [
            pyseccomp.Arg(int(index), getattr(pyseccomp, str(test)), *map(int, operands))
            for index, test, *operands in when
        ]
        built.add_rule(pyseccomp.ERRNO(error), call, *conditions)
    return exported(built)


def exported(built: Any) -> bytes:
    """The BPF of a filter of pyseccomp, which can only write it to a file."""
    from ..inside import linux

    with open(linux.memory_file("seccomp"), "w+b") as file:
        built.export_bpf(file)
        file.seek(0)
        return file.read()


def profile(rules: tuple[Rule, ...]) -> str:
    """The rules as a Docker seccomp profile, for an engine that has no profile of its own.

    It always denies ptrace, since its container may get no filter of ours.
    """
    calls = [
        {
            "names": [_NUMBERED.get(call, call)],
            "action": "SCMP_ACT_ERRNO",
            "errnoRet": error,
            "args": [
                {"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
                for index, _, mask, value in when
            ],
        }
        for call, when, error in dict.fromkeys((Rule("ptrace"), *rules))
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": calls})
