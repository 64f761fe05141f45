"""Replaces the shared mappings that a fork inherits, at the addresses that its objects know."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import stat
import struct
from collections.abc import Iterator

from .. import linux
from . import Refused

_SHARED = re.compile(rb"^(\w+)-(\w+) (...)s (\w+) (\S+ \d+) *(.*)$", re.MULTILINE)
_SHARING = re.compile(rb"s [0-9a-f]{8}")
# The PROCMAP_QUERY ioctl, and its struct: a size, and the flags "next", "shared" and "writable".
_QUERY, _FIRST_SHARED_AND_WRITABLE = 0xC0686611, struct.pack("QQ88x", 104, 0x10 | 0x08 | 0x02)
_FIXED = 0x10  # MAP_FIXED
_CHUNK = 1 << 20

_mmap = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_long] * 6, use_errno=True)(
    ("mmap", linux.libc)
)


def read_maps() -> bytes:
    with open("/proc/self/maps", "rb") as file:
        return file.read()


class Mapping:
    def __init__(self, fields: tuple[bytes, ...]) -> None:
        self.start, self.offset = int(fields[0], 16), int(fields[3], 16)
        self.size = int(fields[1], 16) - self.start
        self.writes = b"w" in fields[2]
        self._protection = sum(1 << bit for bit in range(3) if fields[2][bit] != ord("-"))
        self.identity = fields[4]
        self.path = os.fsdecode(fields[5])
        self.is_memory = not self.path or self.path.endswith(" (deleted)")
        """The mapping has no file that another process could find by name."""

    def move_to(self, fd: int, sharing: int) -> None:
        address = _mmap(self.start, self.size, self._protection, sharing | _FIXED, fd, self.offset)
        if address != self.start:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def remap(self, path: str, sharing: int) -> None:
        writing = self.writes and sharing == mmap.MAP_SHARED
        fd = os.open(path, (os.O_RDWR if writing else os.O_RDONLY) | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(0, "it is no regular file")
            self.move_to(fd, sharing)
        finally:
            os.close(fd)

    def differences(self) -> Iterator[tuple[int, bytes]]:
        """Each piece of a private mapping that differs from its file, with its offset."""
        with open(self.path, "rb", 0) as file:
            size = min(self.size, os.fstat(file.fileno()).st_size - self.offset)
            for at in range(0, size, _CHUNK):
                data = ctypes.string_at(self.start + at, min(_CHUNK, size - at))
                if data != os.pread(file.fileno(), len(data), self.offset + at):
                    yield self.offset + at, data

    def write_to(self, path: str) -> None:
        with open(path, "r+b", 0) as file:
            for at, data in self.differences():
                os.pwrite(file.fileno(), data, at)

    def is_still_there(self, maps: bytes) -> bool:
        line = rb"^0*%x-0*%x \S+ \w+ %s " % (self.start, self.start + self.size, self.identity)
        return bool(re.search(line, maps, re.MULTILINE))


def may_write_shared() -> bool:
    """Whether a shared mapping may be writable. Linux 6.11 says so 50 times faster than a list."""
    fd = os.open("/proc/self/maps", os.O_RDONLY)
    try:
        fcntl.ioctl(fd, _QUERY, _FIRST_SHARED_AND_WRITABLE)
    except OSError as error:
        return error.errno != errno.ENOENT
    finally:
        os.close(fd)
    return True


def shared() -> list[Mapping]:
    maps = read_maps()
    starts = {maps.rfind(b"\n", 0, each.start()) + 1 for each in _SHARING.finditer(maps)}
    return [Mapping(found.groups()) for at in sorted(starts) if (found := _SHARED.match(maps, at))]


def copy_memory(found: list[Mapping]) -> None:
    """Give the fork a copy of shared memory that has no name, which is state like any other."""
    copies: dict[bytes, int] = {}  # two mappings of one file must stay so
    for each in found:
        if each.is_memory:
            if each.identity not in copies:
                copies[each.identity] = linux.memory_file("shared")
            fd = copies[each.identity]
            os.ftruncate(fd, max(os.fstat(fd).st_size, each.offset + each.size))
            for at in range(0, each.size, _CHUNK):
                with contextlib.suppress(OSError):  # a page that cannot be read
                    size = min(_CHUNK, each.size - at)
                    linux.call("pwrite", fd, each.start + at, size, each.offset + at)
            each.move_to(fd, mmap.MAP_SHARED)
    for fd in copies.values():
        os.close(fd)


def make_private(found: list[Mapping]) -> list[Mapping]:
    """Keep writes to mapped files in this process. Returns the mappings that were writable."""
    files = [each for each in found if not each.is_memory]
    for each in files:  # a read-only one too, which `mprotect` could open
        try:
            each.remap(each.path, mmap.MAP_PRIVATE)
        except OSError as error:
            raise Refused(
                f"its mapping of {each.path} cannot be made private ({error.strerror}); close it"
            ) from None
    return [each for each in files if each.writes]
