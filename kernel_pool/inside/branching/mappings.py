"""Replaces a held process's shared mappings, at the addresses that its objects know."""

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
import tempfile
from collections.abc import Iterable, Iterator

from .. import linux
from ..supervisor.tasks import Fds
from ..workdir import copying
from . import Refused
from .descriptors import NAMELESS, Descriptor, is_nameless
from .held import Held, Passed

_LINE = re.compile(rb"^(\w+)-(\w+) (...)[ps] (\w+) (\S+ (\d+)) *(.*)$", re.MULTILINE)
_SHARING = re.compile(rb"s [0-9a-f]{8}")
# The PROCMAP_QUERY ioctl, its struct, and the flags that ask for the next shared mapping.
_QUERY, _QUERIED, _NEXT_SHARED = 0xC0686611, struct.Struct("9Q4I2Q"), 0x10 | 0x08
_MAX_PATH = 4096 + len(NAMELESS)
# By the top byte of an entry in pagemap: the page is present or swapped, and is not the file's.
_IS_WRITTEN = bytes(ord("01"[bool(top & 0xC0 and not top & 0x20)]) for top in range(256))
_FIXED = 0x10  # MAP_FIXED
_CHUNK = 1 << 20


def read_maps(pid: int) -> bytes:
    with open(f"/proc/{pid}/maps", "rb") as file:
        return file.read()


class Mapping:
    def __init__(self, pid: int, fields: tuple[bytes, ...]) -> None:
        self.start, self.offset = int(fields[0], 16), int(fields[3], 16)
        self.size = int(fields[1], 16) - self.start
        self.writes, self.runs = b"w" in fields[2], b"x" in fields[2]
        self._protection = sum(1 << bit for bit in range(3) if fields[2][bit] != ord("-"))
        self.identity, self.inode = fields[4], int(fields[5])
        self.path = os.fsdecode(fields[6])
        self.is_memory = not self.path or is_nameless(pid, self.path)
        """The mapping has no file that another process could find by name."""

    async def move_to(self, process: Held, fd: int, sharing: int) -> None:
        place = self.start, self.size, self._protection, sharing | _FIXED
        await process.post("mmap", *place, Passed(fd), self.offset)

    async def move_unwritten_to(self, process: Held, fd: int) -> None:
        """Of a copy-on-write mapping, move the pages that still show the file."""
        page = mmap.PAGESIZE
        with open(f"/proc/{process.pid}/pagemap", "rb", 0) as pages:
            entries = os.pread(pages.fileno(), self.size // page * 8, self.start // page * 8)
        for run in re.finditer(rb"0+", entries[7::8].translate(_IS_WRITTEN)):
            at, size = run.start() * page, len(run[0]) * page
            place = self.start + at, size, self._protection, mmap.MAP_PRIVATE | _FIXED
            await process.post("mmap", *place, Passed(fd), self.offset + at)

    async def remap(self, process: Held, path: str, sharing: int) -> None:
        writing = self.writes and sharing == mmap.MAP_SHARED
        with Fds() as fds:
            fd = fds.add(os.open(path, (os.O_RDWR if writing else os.O_RDONLY) | os.O_NONBLOCK))
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(0, "it is no regular file")
            await self.move_to(process, fd, sharing)
            await process.settle()

    def differences(self, pid: int, fds: Fds) -> Iterator[tuple[int, bytes]]:
        """Each piece of a private mapping with its offset. It is empty if the file has the same."""
        file = fds.add(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))
        memory = fds.add(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        size = min(self.size, os.fstat(file).st_size - self.offset)
        for at in range(0, size, _CHUNK):
            data = os.pread(memory, min(_CHUNK, size - at), self.start + at)
            is_same = data == os.pread(file, len(data), self.offset + at)
            yield self.offset + at, b"" if is_same else data

    def is_still_there(self, maps: bytes) -> bool:
        line = rb"^0*%x-0*%x \S+ \w+ %s " % (self.start, self.start + self.size, self.identity)
        return bool(re.search(line, maps, re.MULTILINE))


def shared(pid: int) -> list[Mapping]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb", 0) as file:
        return [*_queried(pid, file.fileno())]
    return _lines_with(_SHARING, pid)


def private_below(pid: int, folders: Iterable[str]) -> list[Mapping]:
    """The copy-on-write mappings of files in these folders, but for those of programs."""
    paths = b"|".join(re.escape(os.fsencode(each)) for each in folders)
    found = _lines_with(re.compile(rb"p [0-9a-f]{8,} \S+ \d+ +(?:%s)/" % paths), pid)
    programs = {each.identity for each in found if each.runs}
    return [each for each in found if each.identity not in programs and not each.is_memory]


def _lines_with(pattern: re.Pattern[bytes], pid: int) -> list[Mapping]:
    maps = read_maps(pid)
    starts = {maps.rfind(b"\n", 0, each.start()) + 1 for each in pattern.finditer(maps)}
    return [
        Mapping(pid, found.groups()) for at in sorted(starts) if (found := _LINE.match(maps, at))
    ]


def _queried(pid: int, maps: int) -> Iterator[Mapping]:
    """From Linux 6.11, this is 50 times faster than reading the whole list."""
    name, end = ctypes.create_string_buffer(_MAX_PATH), 0
    while True:
        asked = (
            _QUERIED.size,
            _NEXT_SHARED,
            end,
            *[0] * 8,
            _MAX_PATH,
            0,
            ctypes.addressof(name),
            0,
        )
        name.value = b""
        try:
            found = _QUERIED.unpack(fcntl.ioctl(maps, _QUERY, _QUERIED.pack(*asked)))
        except FileNotFoundError:
            return
        start, end, flags, _, offset, inode, major, minor = found[3:11]
        access = bytes(each if flags & 1 << bit else ord("-") for bit, each in enumerate(b"rwx"))
        identity = b"%02x:%02x %d" % (major, minor, inode)
        yield Mapping(
            pid,
            (
                b"%x" % start,
                b"%x" % end,
                access,
                b"%x" % offset,
                identity,
                b"%d" % inode,
                name.value,
            ),
        )


async def copy_nameless(
    copy: Held, files: list[Descriptor], found: list[Mapping], folder: str
) -> None:
    """Give the copy its own shared memory and temporary files, where they have no name.

    Those are state like any other. A file's copy is made in `folder`, and gets no name either.
    """
    uses: dict[tuple[int, str], tuple[list[Descriptor], list[Mapping]]] = {}
    for each in (each for each in files if each.is_nameless):
        uses.setdefault((each.info.st_ino, each.path), ([], []))[0].append(each)
    for each in (each for each in found if each.is_memory):
        uses.setdefault((each.inode, each.path), ([], []))[1].append(each)
    for opened, mapped in uses.values():
        if not any(each.writes for each in (*opened, *mapped)):
            continue
        with Fds() as fds:
            if opened:
                fd = await _copy_file(opened, folder, fds)
            else:
                fd = await _copy_memory(copy, mapped, fds)
            for mapping in mapped:
                await mapping.move_to(copy, fd, mmap.MAP_SHARED)
            await copy.settle()


async def _copy_file(opened: list[Descriptor], folder: str, fds: Fds) -> int:
    fd, path = tempfile.mkstemp(dir=folder)
    fds.add(fd)
    try:
        for each in opened:
            each.reopen(path)
    finally:
        os.unlink(path)
    source = fds.add(os.open(f"/proc/self/fd/{opened[0].fd}", os.O_RDONLY))
    await copying.copy_content(source, fd)
    return fd


async def _copy_memory(copy: Held, mapped: list[Mapping], fds: Fds) -> int:
    """The copy writes the pages itself, so that they count towards its limit of memory."""
    fd = fds.add(linux.memory_file("shared"))
    os.ftruncate(fd, max(each.offset + each.size for each in mapped))
    for each in mapped:
        for at in range(0, each.size, _CHUNK):
            piece = each.start + at, min(_CHUNK, each.size - at), each.offset + at
            await copy.post("pwrite64", Passed(fd), *piece, allowed=[errno.EFAULT])
    return fd


async def make_private(process: Held, found: list[Mapping]) -> list[Mapping]:
    """Keep writes to mapped files in the process. Returns the mappings that were writable."""
    files = [each for each in found if not each.is_memory]
    for each in files:  # a read-only one too, which `mprotect` could open
        try:
            await each.remap(process, f"/proc/{process.pid}/root{each.path}", mmap.MAP_PRIVATE)
        except OSError as error:
            raise Refused(
                f"its mapping of {each.path} cannot be made private ({error.strerror}); close it"
            ) from None
    return [each for each in files if each.writes]
