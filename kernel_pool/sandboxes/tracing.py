"""The system calls that name a path, and the filter that shows them to a supervisor's tracer."""

import functools
from typing import Any

from .base import CannotStart, linux_version
from .seccomp import LINUX_ENOSYS, exported

_AT_EMPTY_PATH = 0x1000

# A call's uses of paths: (use, the argument with a folder, that with the path, that with flags).
_PLAIN = {
    "look": "stat lstat access readlink chdir statfs getxattr lgetxattr listxattr llistxattr",
    "run": "execve",
    "overwrite": "creat",
    "make": "mkdir mknod",
    "remove": "unlink rmdir",
    "touch": "chmod utime utimes",
    "change": "truncate",
}
_AT = {
    "look": "newfstatat statx faccessat faccessat2 readlinkat name_to_handle_at",
    "run": "execveat",
    "make": "mkdirat mknodat",
    "remove": "unlinkat",
    "touch": "fchmodat utimensat futimesat",
}
_CALLS: dict[str, list[tuple[str, int | None, int | None, int | None]]] = {
    **{call: [(use, None, 0, None)] for use, calls in _PLAIN.items() for call in calls.split()},
    **{call: [(use, 0, 1, None)] for use, calls in _AT.items() for call in calls.split()},
    "open": [("open", None, 0, 1)],
    "openat": [("open", 0, 1, 2)],
    "getdents": [("list", 0, None, None)],
    "getdents64": [("list", 0, None, None)],
    "connect": [("connect", None, 1, None)],
    "symlink": [("make", None, 1, None)],
    "symlinkat": [("make", 1, 2, None)],
    "link": [("change", None, 0, None), ("make", None, 1, None)],
    "linkat": [("change", 0, 1, None), ("make", 2, 3, None)],
    "rename": [("move", None, 0, None), ("replace", None, 1, None)],
    "renameat": [("move", 0, 1, None), ("replace", 2, 3, None)],
    "renameat2": [("move", 0, 1, None), ("replace", 2, 3, 4)],
}
_OF_A_DESCRIPTOR = {"newfstatat": 3, "statx": 2}  # as libc's fstat calls them
_UNSEEN = (437, 425)  # openat2 and io_uring_setup, which an engine's own profile may allow


@functools.cache
def plan() -> dict[str, Any]:
    """Raises CannotStart."""
    # An older kernel takes the filter, but cannot let a call that it holds go on.
    if linux_version() < (5, 5):
        raise CannotStart("Linux 5.5 is needed to watch which files it uses")
    try:
        import pyseccomp

        built = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        calls = {}
        for name, uses in _CALLS.items():
            if (number := pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)) >= 0:
                flags = _OF_A_DESCRIPTOR.get(name)
                when = (
                    [pyseccomp.Arg(flags, pyseccomp.MASKED_EQ, _AT_EMPTY_PATH, 0)] if flags else []
                )
                built.add_rule(pyseccomp.NOTIFY, number, *when)
                calls[number] = uses
        for number in _UNSEEN:
            built.add_rule(pyseccomp.ERRNO(LINUX_ENOSYS), number)
        program = exported(built)
        seccomp = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, "seccomp")
    except (ImportError, RuntimeError, OSError) as error:
        raise CannotStart(
            f"libseccomp 2.5 is needed to watch which files it uses ({error})"
        ) from None
    return {"program": program.hex(), "calls": calls, "seccomp": seccomp}
