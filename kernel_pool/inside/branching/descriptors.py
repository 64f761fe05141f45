"""Gives a fork descriptors of its own, under the numbers that its objects know.

Inherited ones would share file offsets, take the parent's input, and hold its connections open.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import socket
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping

from .. import linux, processes

Identity = tuple[int, int]

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_PATH
_WATCHED = re.compile(rb"tfd:\s*(\d+)\s+events:\s*(\w+)")

_LOCK = re.compile(rb"^lock:.* (POSIX|FLOCK) +\w+ +(READ|WRITE) .* (\d+) (\d+|EOF)$", re.MULTILINE)

_cut: set[Identity] = set()  # the sockets that stand in for those which an earlier fork lost


def identity(fd: int) -> Identity:
    info = os.fstat(fd)
    return info.st_dev, info.st_ino


class Descriptor:
    def __init__(self, fd: int) -> None:
        info = os.fstat(fd)
        self.fd = fd
        self.identity = info.st_dev, info.st_ino
        self.flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS
        self.path = os.readlink(f"/proc/self/fd/{fd}")
        self.mode = info.st_mode
        self.is_file = stat.S_ISREG(info.st_mode) and self.path.startswith("/")
        self.offset = 0
        self._locks: list[tuple[bytes, ...]] = []
        if self.is_file:
            with contextlib.suppress(OSError):
                self.offset = os.lseek(fd, 0, os.SEEK_CUR)

    @property
    def writes(self) -> bool:
        return self.is_file and self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def only_writes(self) -> bool:
        return self.is_file and self.flags & os.O_ACCMODE == os.O_WRONLY

    def replace(self, source: int) -> None:
        os.dup2(source, self.fd, os.get_inheritable(self.fd))

    def reopen(self, path: str | None = None, flags: int | None = None) -> None:
        """Open the file again, or another, at the same offset. Raises OSError."""
        fd = os.open(path or f"/proc/self/fd/{self.fd}", self.flags if flags is None else flags)
        if self.offset:
            os.lseek(fd, self.offset, os.SEEK_SET)
        self.replace(fd)
        os.close(fd)

    def note_locks(self) -> None:
        """Remember the file's locks. A fork, or closing any of its descriptors, would lose them."""
        self._locks = _LOCK.findall(processes.read_proc(f"/proc/self/fdinfo/{self.fd}"))

    def lock_again(self) -> None:
        """Take the locks that were noted, unless another process is in the way."""
        for kind, access, start, end in self._locks:
            how = fcntl.LOCK_NB | (fcntl.LOCK_SH if access == b"READ" else fcntl.LOCK_EX)
            size = 0 if end == b"EOF" else int(end) - int(start) + 1
            with contextlib.suppress(OSError):
                if kind == b"FLOCK":
                    fcntl.flock(self.fd, how)
                else:
                    fcntl.lockf(self.fd, how, size, int(start))

    def protect(self) -> None:
        try:
            self.reopen(flags=os.O_RDONLY)
        except OSError:
            self.reopen(os.devnull, os.O_RDONLY)


def listing(skip: Collection[int] = ()) -> list[Descriptor]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # that of the listing itself
            found += [] if fd in skip else [Descriptor(fd)]
    return found


def has_only(own: Collection[int]) -> bool:
    return len({*map(int, os.listdir("/proc/self/fd"))}.difference(own)) <= 1  # the listing's


class Survey:
    """All that a kernel has open. It is taken before the fork, for the offsets of that moment."""

    def __init__(
        self, ends: list[Identity], new_ends: list[int], pairs: Iterable[tuple[int, int]]
    ) -> None:
        """The lines to the supervisor are `ends`. `pairs` are sockets known to be joined."""
        self._ends = dict(zip(ends, new_ends))
        everything = listing(new_ends)
        self._lines = [each for each in everything if each.identity in self._ends]
        self._rest = [each for each in everything if each.identity not in self._ends]
        self.files = [each for each in self._rest if each.is_file]
        self._sort_sockets(pairs)

    def _sort_sockets(self, pairs: Iterable[tuple[int, int]]) -> None:
        """A pair is made again in the fork. Any other socket is cut off there."""
        sockets = {each.fd: each for each in self._rest if stat.S_ISSOCK(each.mode)}
        self._pairs = [
            (sockets.pop(one), sockets.pop(other))
            for one, other in pairs
            if one in sockets and other in sockets
        ]
        dead = [sockets.pop(fd) for fd in [*sockets] if sockets[fd].identity in _cut]
        names = {fd: _describe(fd) for fd in sockets}
        # The two ends of a pair are made one after the other.
        unnamed = {each.identity[1]: each for fd, each in sockets.items() if not names[fd]}
        for inode in sorted(unnamed):
            if inode in unnamed and inode + 1 in unnamed:
                self._pairs.append((unnamed.pop(inode), unnamed.pop(inode + 1)))
        paired = {each.fd for pair in self._pairs for each in pair}
        self._sockets = [each for fd, each in sockets.items() if fd not in paired]
        self.cut = [f"a socket{names[each.fd]}" for each in self._sockets]
        self._sockets += dead

    def renew(self, watched: Mapping[int, Mapping[int, int]]) -> None:
        """Give the fork its own descriptors. `watched` has the events of the known epoll ones."""
        for each in self._lines:
            each.replace(self._ends[each.identity])
        for fd in self._ends.values():
            os.close(fd)
        for each in self.files:
            if not each.only_writes:  # or each would write over the other's lines of a log
                with contextlib.suppress(OSError):  # then it stays shared
                    each.reopen()
        for pair in self._pairs:
            with _borrowed(pair[0].fd) as old:
                ends = socket.socketpair(type=old.type)
            for each, end in zip(pair, ends):
                _take(each, end.detach())
        dead = {each.fd for each in self._sockets}
        for each in self._sockets:
            end, other = socket.socketpair()
            other.close()
            _take(each, end.detach())
            _cut.add(identity(each.fd))
        self._renew_pipes()
        for each in self._rest:
            if each.path == "anon_inode:[eventfd]":
                _take(each, linux.call("eventfd", 0, 0))
        for each in self._rest:
            if each.path == "anon_inode:[eventpoll]":
                _renew_epoll(each, watched.get(each.fd), dead)

    def _renew_pipes(self) -> None:
        """Replace each pipe. If another process has the other end, the new pipe has none."""
        pipes: dict[Identity, list[Descriptor]] = {}
        for each in self._rest:
            if stat.S_ISFIFO(each.mode):
                pipes.setdefault(each.identity, []).append(each)
        for group in pipes.values():
            ends = os.pipe()
            for each in group:
                _take(each, os.dup(ends[each.flags & os.O_ACCMODE != os.O_RDONLY]))
            for fd in ends:
                os.close(fd)


def _take(each: Descriptor, fd: int) -> None:
    os.set_blocking(fd, not each.flags & os.O_NONBLOCK)
    each.replace(fd)
    os.close(fd)


def _renew_epoll(each: Descriptor, events: Mapping[int, int] | None, dead: set[int]) -> None:
    if events is None:
        found = _WATCHED.findall(processes.read_proc(f"/proc/self/fdinfo/{each.fd}"))
        events = {int(fd): int(mask, 16) for fd, mask in found}
    with select.epoll() as fresh:
        for fd, mask in events.items():
            with contextlib.suppress(OSError):
                if fd not in dead:  # or it would be ready for ever
                    fresh.register(fd, mask)
        each.replace(fresh.fileno())


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    blocking = os.get_blocking(fd)  # a default timeout would change that
    sock = socket.socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()
        os.set_blocking(fd, blocking)


def _describe(fd: int) -> str:
    with contextlib.suppress(OSError), _borrowed(fd) as sock:
        for word, ask in (("to", sock.getpeername), ("at", sock.getsockname)):
            with contextlib.suppress(OSError):
                if address := ask():
                    inet = isinstance(address, tuple)
                    return f" {word} {f'{address[0]}:{address[1]}' if inet else repr(address)}"
    return ""
