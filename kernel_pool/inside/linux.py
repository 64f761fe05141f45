"""The Linux calls that the standard library lacks."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)

TO_MOUNT = 1 << 18 | 1 << 21
"""The capabilities SYS_CHROOT and SYS_ADMIN, which joining a mount namespace takes."""
OVER_FILES = 0b11111
"""CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH, FOWNER and FSETID."""

_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_NEW_USER = 0x10000000
_MFD_CLOEXEC = 1
_PIDFD_OPEN = 434
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20


def call(name: str, *arguments: Any) -> int:
    """Call a libc function that returns -1 and sets errno. Integers are passed as longs."""
    result = getattr(libc, name)(*(ctypes.c_long(a) if type(a) is int else a for a in arguments))
    if result < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"{name}: {os.strerror(errno)}")
    return result


def version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def memory_file(name: str) -> int:
    """`os.memfd_create`, which conda's builds of Python lack."""
    return call("memfd_create", name.encode(), _MFD_CLOEXEC)


def process_handle(pid: int) -> int:
    """`os.pidfd_open`, which they lack too. It becomes readable when the process ends."""
    return call("syscall", _PIDFD_OPEN, pid, 0)


def become_subreaper() -> None:
    """Make orphans below this process its children, however they detach."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_dumpable(dumpable: bool) -> None:
    """If not `dumpable`, other processes of this user cannot open our memory or descriptors."""
    call("prctl", _PR_SET_DUMPABLE, int(dumpable), 0, 0, 0)


def forbid_new_privileges() -> None:
    """Set no_new_privs, which Landlock and seccomp require."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def drop_privileges(kept: int = 0) -> None:
    """Give up every capability for good, but for the mask `kept`. No program inherits those."""
    forbid_new_privileges()
    for capability in range(64):
        # It fails past the last capability, and for a process that has none to drop.
        if libc.prctl(_PR_CAPBSET_DROP, ctypes.c_long(capability), None, None, None):
            break
    set_capabilities(kept, kept)


def set_capabilities(effective: int, permitted: int) -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    call("capset", header, struct.pack("6I", effective, permitted, 0, 0, 0, 0))


@contextlib.contextmanager
def file_capabilities() -> Iterator[None]:
    """In a supervisor that has kept them, override files' modes for the length of the block."""
    set_capabilities(TO_MOUNT | OVER_FILES, TO_MOUNT | OVER_FILES)
    try:
        yield
    finally:
        set_capabilities(TO_MOUNT, TO_MOUNT | OVER_FILES)


def can_unshare() -> bool:
    """Whether a process here could make a user namespace, and through it any other."""
    if (pid := os.fork()) == 0:
        os._exit(libc.unshare(_NEW_USER) != 0)
    return os.waitpid(pid, 0)[1] == 0


def use_huge_pages() -> None:
    """Gather this process's heap into huge pages, where the kernel can (Linux 6.1).

    A fork then copies one table entry for each 2 MiB, not 512. A write still copies only 4 KiB.
    """
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for span, access, _, _, _, *name in regions:
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            for page in range(
                -(-start // _HUGE_PAGE) * _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE
            ):
                resident = ctypes.create_string_buffer(_HUGE_PAGE // mmap.PAGESIZE)
                address, size = ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE)
                libc.mincore(address, size, resident)
                if resident.raw.count(0) < len(resident) // 8:  # or it would cost memory
                    libc.madvise(address, size, _MADV_COLLAPSE)


def load_seccomp(program: bytes) -> None:
    code = ctypes.create_string_buffer(program)
    descriptor = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    call("prctl", _PR_SET_SECCOMP, 2, descriptor, 0, 0)
