"""Gives a copy descriptors of its own, under the numbers that its objects know.

Inherited ones would share file offsets, take the original's input, and hold its connections open.
The supervisor borrows each from the held original, and gives the copy another like it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import select
import stat
import struct
from collections.abc import Iterable, Mapping

from .. import linux
from ..supervisor.tasks import Fds
from . import Refused, sockets
from .held import Held, Passed

Identity = tuple[int, int]
NAMELESS = " (deleted)"
"""How /proc ends the path of a file that has no name."""

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_PATH
_WATCHED = re.compile(rb"tfd:\s*(\d+)\s+events:\s*(\w+)\s+data:\s*(\w+)")
_EPOLL_EVENT = struct.Struct("=IQ" if os.uname().machine in ("x86_64", "i686") else "IQ")
_TIMER = re.compile(rb"clockid:\s*(\d+)\s+ticks:\s*(\d+)")
_GPU = re.compile(r"/dev/(nvidia|kfd$|dxg$|dri/|accel/)")
_STATELESS = {"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"}
_ADD, _SEMAPHORE, _NO_WAIT = 1, 1, 2
_SET_PIPE_SIZE, _GET_PIPE_SIZE = 1031, 1032


def identity(file: int | str) -> Identity:
    info = os.stat(file)
    return info.st_dev, info.st_ino


def is_nameless(pid: int, path: str) -> bool:
    """Whether the path that /proc gives for a process's file no longer leads to it."""
    return path.endswith(NAMELESS) and not os.path.lexists(f"/proc/{pid}/root{path}")


class Descriptor:
    """One open file of a held process. `dup` may have given it several numbers."""

    def __init__(self, pid: int, number: int, closes_on_exec: bool, fd: int, fds: Fds) -> None:
        self.fd = fd
        """The supervisor's duplicate."""
        self.new: int | None = None
        """The supervisor's descriptor that is to take its place."""
        self.number, self.numbers = number, {number: closes_on_exec}
        self.info = os.fstat(fd)
        self.identity = self.info.st_dev, self.info.st_ino
        self.flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS
        self.path = os.readlink(f"/proc/{pid}/fd/{number}")
        is_open = self.path.startswith("/") and not self.flags & os.O_PATH
        self.is_file = is_open and stat.S_ISREG(self.info.st_mode)
        self.is_folder = is_open and stat.S_ISDIR(self.info.st_mode)
        self.is_nameless = self.is_file and is_nameless(pid, self.path)
        self.offset = 0
        self._pid, self._fds = pid, fds
        if self.is_file or self.is_folder:
            with contextlib.suppress(OSError):
                self.offset = os.lseek(fd, 0, os.SEEK_CUR)

    @property
    def writes(self) -> bool:
        return self.is_file and self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def only_writes(self) -> bool:
        return self.is_file and self.flags & os.O_ACCMODE == os.O_WRONLY

    def details(self) -> bytes:
        """What Linux tells of it, such as its locks. gVisor tells only the flags."""
        with open(f"/proc/{self._pid}/fdinfo/{self.number}", "rb") as file:
            return file.read()

    def replace(self, fd: int) -> None:
        """Have `fd` take its place. The survey's owner closes `fd`."""
        self.new = self._fds.add(fd)
        os.set_blocking(fd, not self.flags & os.O_NONBLOCK)

    def reopen(self, path: str | None = None, flags: int | None = None) -> None:
        """Open the file again, or another, at the same offset. Raises OSError."""
        flags = self.flags if flags is None else flags
        self.replace(fd := os.open(path or f"/proc/self/fd/{self.fd}", flags | os.O_NONBLOCK))
        if self.offset:
            os.lseek(fd, self.offset, os.SEEK_SET)

    def protect(self) -> None:
        try:
            self.reopen(flags=os.O_RDONLY)
        except OSError:
            self.reopen(os.devnull, os.O_RDONLY)

    def is_duplicate_of(self, other: Descriptor) -> bool:
        """Both must have one identity. Duplicates share their flags, so this changes one."""
        if stat.S_ISSOCK(self.info.st_mode) or stat.S_ISFIFO(self.info.st_mode):
            return self.flags == other.flags
        if self.flags != other.flags or self.flags & os.O_PATH or stat.S_ISCHR(self.info.st_mode):
            return False
        blocks = os.get_blocking(self.fd)
        os.set_blocking(self.fd, not blocks)
        has_followed = os.get_blocking(other.fd) != blocks
        os.set_blocking(self.fd, blocks)
        return has_followed


async def survey(process: Held, fds: Fds) -> list[Descriptor]:
    """All that a held process has open. `fds` owns the duplicates and the replacements."""
    numbers = [*map(int, os.listdir(f"/proc/{process.pid}/fd"))]
    alike: dict[tuple[Identity, str], list[Descriptor]] = {}
    for number, lent in zip(numbers, await process.borrow(numbers, fds)):
        each = Descriptor(process.pid, number, *lent, fds)
        if each.identity == process.control:
            os.dup2(fds.add(os.open(os.devnull, os.O_RDONLY)), each.fd)  # or it would never end
            continue
        others = alike.setdefault((each.identity, each.path), [])
        if first := next(filter(each.is_duplicate_of, others), None):
            first.numbers.update(each.numbers)
        else:
            others.append(each)
    return [each for group in alike.values() for each in group]


async def install(process: Held, found: Iterable[Descriptor]) -> None:
    """Put each replacement in the process."""
    for each in found:
        for number, closes_on_exec in each.numbers.items() if each.new is not None else ():
            await process.post("dup3", Passed(each.new or 0), number, os.O_CLOEXEC * closes_on_exec)


class Renewal:
    """Makes a replacement for each descriptor, with what the original held at that moment."""

    def __init__(
        self, original: Held, found: list[Descriptor], lines: Mapping[Identity, int]
    ) -> None:
        """`lines` has ready-made replacements, by the identity of what they replace."""
        self.files = [each for each in found if each.is_file and each.identity not in lines]
        self.left_behind: list[str] = []
        self._original, self._found = original, found
        self._watched: list[tuple[int, int, bytes]] = []
        self._pipes: dict[Identity, list[Descriptor]] = {}
        self._sockets: list[Descriptor] = []
        for each in found:
            if each.identity in lines:
                each.new = lines[each.identity]
            elif not each.flags & os.O_PATH:
                self._renew(each)
        for ends in self._pipes.values():
            _renew_pipe(ends)
        named, self.addresses = sockets.renew(self._sockets)
        self.left_behind += [name for each, name in named if not self._is_own(each)]

    async def install(self, copy: Held) -> None:
        await install(copy, self._found)
        for epoll, number, event in self._watched:  # it may watch a number that has been closed
            stale = (errno.EBADF, errno.EPERM, errno.EEXIST)
            await copy.post("epoll_ctl", epoll, _ADD, number, event, allowed=stale)

    def _is_own(self, each: Descriptor) -> bool:
        return not each.numbers.keys().isdisjoint(self._original.paused.own_fds)

    def _renew(self, each: Descriptor) -> None:
        kind = each.path.removeprefix("anon_inode:").strip("[]")
        if _GPU.match(each.path):
            raise Refused(
                f"it uses a GPU ({each.path}), whose state cannot be copied; fork before the "
                "first cell that uses the GPU"
            )
        if each.is_file or each.is_folder:
            # A log keeps one offset, or each would write over the other's lines.
            if not each.only_writes or re.search(rb"lock:.* (FLOCK|OFDLCK) ", each.details()):
                with contextlib.suppress(PermissionError, FileNotFoundError):  # it stays shared
                    each.reopen()
        elif stat.S_ISSOCK(each.info.st_mode):
            self._sockets.append(each)
        elif each.path.startswith("pipe:"):
            self._pipes.setdefault(each.identity, []).append(each)
        elif kind == "eventpoll":
            self._renew_epoll(each)
        elif kind == "eventfd":
            _renew_counter(each)
        elif kind == "timerfd":
            _renew_timer(each)
        elif kind != "signalfd" and each.path not in _STATELESS:  # a signalfd hears its reader's
            each.replace(sockets.ended())
            if kind != "pidfd" and not self._is_own(each):  # that process is named itself
                self.left_behind.append(f"the descriptor of {kind}")

    def _renew_epoll(self, each: Descriptor) -> None:
        found = _WATCHED.findall(each.details())
        events = [(int(fd), int(mask, 16), int(data, 16)) for fd, mask, data in found]
        told = self._original.paused.watched
        if not events and told and not _WATCHED.search(self._details_of(told[0][0])):
            events = [(fd, mask, fd) for epoll, fd, mask in told if epoll in each.numbers]
            if not events:
                raise Refused(
                    "it has a second event loop, which gVisor does not let us copy; close that "
                    "loop, or use another runtime"
                )
        each.replace(linux.call("epoll_create1", 0))
        self._watched += [(each.number, fd, _EPOLL_EVENT.pack(*event)) for fd, *event in events]

    def _details_of(self, number: int) -> bytes:
        return next(each for each in self._found if number in each.numbers).details()


def _events(fd: int) -> int:
    waits = select.poll()
    waits.register(fd, select.POLLIN)
    return dict(waits.poll(0)).get(fd, 0)


def _renew_counter(each: Descriptor) -> None:
    details = each.details()
    found = re.search(rb"eventfd-count:\s*(\w+)", details)
    count = int(found[1], 16) if found else _events(each.fd) & select.POLLIN
    each.replace(fd := linux.call("eventfd", 0, _SEMAPHORE * (b"semaphore: 1" in details)))
    os.write(fd, struct.pack("Q", count))


def _renew_timer(each: Descriptor) -> None:
    found = _TIMER.search(each.details())
    times = (ctypes.c_long * 4)()  # the interval, and the time that is left
    linux.call("timerfd_gettime", each.fd, times)
    if _events(each.fd):
        times[2:] = [0, 1]
    each.replace(fd := linux.call("timerfd_create", int(found[1]) if found else 1, 0))
    linux.call("timerfd_settime", fd, 0, times, None)


def _renew_pipe(ends: list[Descriptor]) -> None:
    """Make the pipe again with what is in it. If it leads to another process, using it raises."""
    readers = [each for each in ends if each.flags & os.O_ACCMODE == os.O_RDONLY]
    if not readers or (readers == ends and not _events(ends[0].fd) & select.POLLHUP):
        for each in ends:
            each.replace(sockets.ended())
        return
    with Fds() as fds:
        new = [*map(fds.add, os.pipe())]
        size = fcntl.fcntl(readers[0].fd, _GET_PIPE_SIZE)
        if size != fcntl.fcntl(new[1], _GET_PIPE_SIZE):
            fcntl.fcntl(new[1], _SET_PIPE_SIZE, size)
        if _events(readers[0].fd) & select.POLLIN:
            linux.call("tee", readers[0].fd, new[1], size, _NO_WAIT)
        for each in ends:
            each.replace(os.dup(new[each not in readers]))
