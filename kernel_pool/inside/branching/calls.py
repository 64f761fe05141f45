"""The system calls that name files, a few others, and seccomp filters on them.

They are assembled here, since a host of another system or architecture cannot do it.
"""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from . import Refused

NOTIFY = 0x7FC00000
ALLOW, _ERRNO = 0x7FFF0000, 0x50000
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x35, 0x06
_X32 = 0x40000000
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}


class Use(NamedTuple):
    kind: str
    """look, open, make, remove, change, replace, or label for a mode, owner, time or tag."""
    folder: int | None
    path: int | None
    follows: bool = False


def _plain(kind: str, follows: bool = False) -> list[Use]:
    return [Use(kind, None, 0, follows)]


def _at(kind: str, follows: bool = False) -> list[Use]:
    return [Use(kind, 0, 1, follows)]


_OPEN_FILE = [Use("label", 0, None, True)]
_RENAME_AT = [Use("remove", 0, 1), Use("replace", 2, 3)]

# name: (its number on each of ARCHITECTURES, its uses of paths)
CALLS: dict[str, tuple[int | None, int | None, list[Use]]] = {
    "open": (2, None, _plain("open", True)),
    "openat": (257, 56, _at("open", True)),
    "creat": (85, None, _plain("replace", True)),
    "truncate": (76, 45, _plain("change", True)),
    "mkdir": (83, None, _plain("make")),
    "mkdirat": (258, 34, _at("make")),
    "mknod": (133, None, _plain("make")),
    "mknodat": (259, 33, _at("make")),
    "symlink": (88, None, [Use("make", None, 1)]),
    "symlinkat": (266, 36, [Use("make", 1, 2)]),
    "link": (86, None, [Use("change", None, 0, True), Use("make", None, 1)]),
    "linkat": (265, 37, [Use("change", 0, 1, True), Use("make", 2, 3)]),
    "unlink": (87, None, _plain("remove")),
    "unlinkat": (263, 35, _at("remove")),
    "rmdir": (84, None, _plain("remove")),
    "rename": (82, None, [Use("remove", None, 0), Use("replace", None, 1)]),
    "renameat": (264, 38, _RENAME_AT),
    "renameat2": (316, 276, _RENAME_AT),
    "chmod": (90, None, _plain("label", True)),
    "fchmod": (91, 52, _OPEN_FILE),
    "fchmodat": (268, 53, _at("label", True)),
    "fchmodat2": (452, 452, _at("label", True)),
    "chown": (92, None, _plain("label", True)),
    "fchown": (93, 55, _OPEN_FILE),
    "lchown": (94, None, _plain("label")),
    "fchownat": (260, 54, _at("label", True)),
    "utime": (132, None, _plain("label", True)),
    "utimes": (235, None, _plain("label", True)),
    "futimesat": (261, None, _at("label", True)),
    "utimensat": (280, 88, _at("label", True)),
    "setxattr": (188, 5, _plain("label", True)),
    "lsetxattr": (189, 6, _plain("label")),
    "fsetxattr": (190, 7, _OPEN_FILE),
    "setxattrat": (463, 463, _at("label", True)),
    "removexattr": (197, 14, _plain("label", True)),
    "lremovexattr": (198, 15, _plain("label")),
    "fremovexattr": (199, 16, _OPEN_FILE),
    "removexattrat": (466, 466, _at("label", True)),
    "file_setattr": (469, 469, _at("label", True)),
    "stat": (4, None, _plain("look", True)),
    "lstat": (6, None, _plain("look")),
    "fstat": (5, 80, [Use("look", 0, None)]),
    "newfstatat": (262, 79, _at("look", True)),
    "statx": (332, 291, _at("look", True)),
    "statfs": (137, 43, _plain("look", True)),
    "access": (21, None, _plain("look", True)),
    "faccessat": (269, 48, _at("look", True)),
    "faccessat2": (439, 439, _at("look", True)),
    "readlink": (89, None, _plain("look")),
    "readlinkat": (267, 78, _at("look")),
    "getxattr": (191, 8, _plain("look", True)),
    "lgetxattr": (192, 9, _plain("look")),
    "listxattr": (194, 11, _plain("look", True)),
    "llistxattr": (195, 12, _plain("look")),
    "inotify_add_watch": (254, 27, [Use("look", None, 1, True)]),
    "chdir": (80, 49, _plain("look", True)),
    "execve": (59, 221, _plain("look", True)),
    "execveat": (322, 281, _at("look", True)),
    "getcwd": (79, 17, []),
    "lseek": (8, 62, []),
    "getdents64": (217, 61, []),
    "openat2": (437, 437, []),
    "io_uring_setup": (425, 425, []),
    "ioctl": (16, 29, []),
    "seccomp": (317, 277, []),
    "connect": (42, 203, []),
    "ptrace": (101, 117, []),
    "read": (0, 63, []),
    "write": (1, 64, []),
    "futex": (202, 98, []),
    "sendto": (44, 206, []),
    "recvfrom": (45, 207, []),
    "getrandom": (318, 278, []),
    "epoll_wait": (232, None, []),
    "epoll_pwait": (281, 22, []),
    "epoll_pwait2": (441, 441, []),
    "rt_sigtimedwait": (128, 137, []),
    "semop": (65, 193, []),
    "semtimedop": (220, 192, []),
    "io_getevents": (208, 4, []),
    # What the supervisor has a held process do.
    "bind": (49, 200, []),
    "close": (3, 57, []),
    "dup3": (292, 24, []),
    "epoll_ctl": (233, 21, []),
    "fcntl": (72, 25, []),
    "flock": (73, 32, []),
    "landlock_restrict_self": (446, 446, []),
    "mmap": (9, 222, []),
    "prctl": (157, 167, []),
    "pwrite64": (18, 68, []),
    "setns": (308, 268, []),
}
OPEN_FLAGS = {"open": 1, "openat": 2}  # the argument that has them


class Rule(NamedTuple):
    call: str
    action: int
    argument: int | None = None
    mask: int = 0xFFFFFFFF
    equals: int | None = None
    """What the masked argument must be. None stands for anything over `above`."""
    above: int = 0


def failing(error: int) -> int:
    return _ERRNO | error


def is_known_machine() -> bool:
    return os.uname().machine in ARCHITECTURES and struct.calcsize("P") == 8


def number(call: str) -> int | None:
    machine = os.uname().machine
    if not is_known_machine():
        raise Refused(f"writes cannot be confined on {machine}; use x86-64 or 64-bit Arm")
    numbers = CALLS[call][:2]
    return numbers[[*ARCHITECTURES].index(machine)]


def program(rules: Iterable[Rule], *, hiding: bool = True) -> bytes:
    """A seccomp filter. With `hiding`, it also refuses calls whose arguments it cannot see."""
    missing = failing(errno.ENOSYS)
    if hiding:
        rules = [Rule("openat2", missing), Rule("io_uring_setup", missing), *rules]
    known = [(found, rule) for rule in rules if (found := number(rule.call)) is not None]
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 0, 2, ARCHITECTURES[os.uname().machine])]
    code += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32), (_RETURN, 0, 0, missing)]
    for found, rule in known:
        test = []
        if rule.argument is not None:
            test += [(_LOAD, 0, 0, 16 + 8 * rule.argument), (_AND, 0, 0, rule.mask)]
            if rule.equals is None:
                test.append((_IF_ABOVE, 0, 1, rule.above))
            else:
                test.append((_IF_EQUAL, 0, 1, rule.equals))
        code += [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, len(test) + 1, found), *test]
        code.append((_RETURN, 0, 0, rule.action))
    code.append((_RETURN, 0, 0, ALLOW))
    return b"".join(struct.pack("HBBI", *line) for line in code)
