"""The system calls that name a path, and the filter that shows them to a supervisor's tracer."""

import functools
from typing import Any

from .base import CannotStart
from .seccomp import LINUX_ENOSYS, exported, lets_supervisor_trace

_AT_EMPTY_PATH = 0x1000

# A call's uses of paths: (use, the argument with a folder, that with the path, that with flags).
# "peek" is a look that follows no link at the end of the path.
_PLAIN = {
    "look": "stat access chdir statfs",
    "peek": "lstat lgetxattr llistxattr",
    "tags": "getxattr listxattr",
    "read link": "readlink",
    "run": "execve",
    "overwrite": "creat",
    "make": "mkdir mknod",
    "remove": "unlink rmdir",
    "touch": "chmod chown utime utimes setxattr removexattr",
    "change": "truncate",
}
_AT = {
    "look": "faccessat name_to_handle_at",
    "read link": "readlinkat",
    "run": "execveat",
    "make": "mkdirat mknodat",
    "remove": "unlinkat",
    "touch": "fchmodat futimesat",
}
_CALLS: dict[str, list[tuple[str, int | None, int | None, int | None]]] = {
    **{call: [(use, None, 0, None)] for use, calls in _PLAIN.items() for call in calls.split()},
    **{call: [(use, 0, 1, None)] for use, calls in _AT.items() for call in calls.split()},
    "open": [("open", None, 0, 1)],
    "openat": [("open", 0, 1, 2)],
    "newfstatat": [("look", 0, 1, 3)],
    "statx": [("look", 0, 1, 2)],
    "faccessat2": [("look", 0, 1, 3)],
    "fchmodat2": [("touch", 0, 1, 3)],
    "fchownat": [("touch", 0, 1, 4)],
    "utimensat": [("touch", 0, 1, 3)],
    "getdents": [("list", 0, None, None)],
    "getdents64": [("list", 0, None, None)],
    "connect": [("connect", None, 1, None)],
    "sendto": [("connect", None, 4, None)],
    "symlink": [("make link", None, 1, None)],
    "symlinkat": [("make link", 1, 2, None)],
    "link": [("change", None, 0, None), ("make", None, 1, None)],
    "linkat": [("change", 0, 1, None), ("make", 2, 3, None)],
    "rename": [("move", None, 0, None), ("replace", None, 1, None)],
    "renameat": [("move", 0, 1, None), ("replace", 2, 3, None)],
    "renameat2": [("move", 0, 1, None), ("replace", 2, 3, 4)],
}
_OF_A_DESCRIPTOR = {"newfstatat": 3, "statx": 2}  # as libc's fstat calls them
_MAY_PASS = ("newfstatat", "openat")  # see `inside/workdir/imports.py`
_UNSEEN = (437, 425)  # openat2 and io_uring_setup, which an engine's own profile may allow


@functools.cache
def plan() -> dict[str, Any]:
    """The filter and the table of calls for a tracer. Raises CannotStart if none can run."""
    if not lets_supervisor_trace():
        raise CannotStart("watching its files needs Linux 5.7, on x86-64 or 64-bit Arm")
    from ..inside.tracing import stops
    from ..inside.workdir import imports

    try:
        import pyseccomp

        built = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        stop, calls = pyseccomp.TRACE(stops.TO_NOTE), {}
        for name, uses in _CALLS.items():
            if (number := pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)) >= 0:
                flags = _OF_A_DESCRIPTOR.get(name)
                when = (
                    [pyseccomp.Arg(flags, pyseccomp.MASKED_EQ, _AT_EMPTY_PATH, 0)] if flags else []
                )
                when += [pyseccomp.Arg(4, pyseccomp.NE, 0)] * (name == "sendto")
                when += [pyseccomp.Arg(0, pyseccomp.NE, imports.PASS)] * (name in _MAY_PASS)
                when += [pyseccomp.Arg(2, pyseccomp.NE, imports.LISTING_PASS)] * (
                    name == "getdents64"
                )
                built.add_rule(stop, number, *when)
                calls[number] = uses
        for number in _UNSEEN:
            built.add_rule(pyseccomp.ERRNO(LINUX_ENOSYS), number)
        # A filter with a listener would take calls away from this one.
        seccomp = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, "seccomp")
        built.add_rule(stop, seccomp)
        program = exported(built)
    except (ImportError, RuntimeError, OSError) as error:
        raise CannotStart(f"libseccomp is needed to watch which files it uses ({error})") from None
    return {"program": program.hex(), "calls": calls, "seccomp": seccomp}
