"""What only a running kernel may have: its locks on files, and its sockets' addresses.

A fork inherits neither, and a copy that sleeps must not stand in the original's way. So they are
noted when the copy is made, and taken when it starts to run.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import mmap
import os
import re
import socket
import stat
import struct
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..supervisor.tasks import Fds
from ..workdir.private import PrivateFolders
from . import Refused, descriptors, sockets
from .descriptors import NAMELESS, Descriptor
from .held import Held, Passed
from .mappings import Mapping

_LOCK = re.compile(
    rb"^lock:.* (POSIX|FLOCK|OFDLCK) +\w+ +(READ|WRITE) .* (\d+) (\d+|EOF)$", re.MULTILINE
)
_SET_LOCK = {b"POSIX": fcntl.F_SETLK, b"OFDLCK": 37}
_GET_LOCK = {b"POSIX": fcntl.F_GETLK, b"OFDLCK": 36}
_SPAN = struct.Struct("hhqqi0q")


class Lock(NamedTuple):
    number: int
    path: str
    identity: descriptors.Identity
    kind: bytes
    is_exclusive: bool
    start: int
    size: int

    def as_it_is_in(self, pid: int) -> Lock:
        """The same lock on the file that the process has under this number now."""
        place = f"/proc/{pid}/fd/{self.number}"
        return self._replace(path=os.readlink(place), identity=descriptors.identity(place))

    async def take(self, process: Held) -> bool:
        """Returns False if another process is in the way."""
        number, busy = self.number, (errno.EAGAIN, errno.EACCES)
        if self.kind == b"FLOCK":
            how = fcntl.LOCK_NB | (fcntl.LOCK_EX if self.is_exclusive else fcntl.LOCK_SH)
            return await process.call("flock", number, how, allowed=busy) == 0
        how = fcntl.F_WRLCK if self.is_exclusive else fcntl.F_RDLCK
        span = _SPAN.pack(how, os.SEEK_SET, self.start, self.size, 0)
        return await process.call("fcntl", number, _SET_LOCK[self.kind], span, allowed=busy) == 0

    async def is_shared(self, process: Held) -> bool:
        """Whether another process has this lock of `fcntl` too. Only its holder can see past it."""
        if self.kind == b"FLOCK" or self.is_exclusive:
            return False
        span = _SPAN.pack(fcntl.F_WRLCK, os.SEEK_SET, self.start, self.size, 0)
        await process.call("fcntl", self.number, _GET_LOCK[self.kind], span)
        return _SPAN.unpack(process.read_back(_SPAN.size))[0] != fcntl.F_UNLCK


def locks_of(files: Iterable[Descriptor]) -> list[Lock]:
    locks = []
    for file in files:
        for kind, access, start, end in _LOCK.findall(file.details()):
            span = int(start), 0 if end == b"EOF" else int(end) - int(start) + 1
            locks.append(
                Lock(file.number, file.path, file.identity, kind, access == b"WRITE", *span)
            )
    return locks


class Claims(NamedTuple):
    locks: list[Lock]
    addresses: list[sockets.Address]
    versions: dict[str, dict[str, tuple[int, ...]]]
    """For each locked file that the kernel was in the middle of changing, its state on disk."""
    private: Collection[int] = ()
    """The descriptors of files that are copied or restored with the kernel."""

    @classmethod
    def of(
        cls, files: list[Descriptor], addresses: list[sockets.Address], private: Collection[int]
    ) -> Claims:
        locks = locks_of(files)
        # With an exclusive lock on a database, or on one of its side files, a program trusts its
        # memory of them. A file that it only writes is a log or a plain lock.
        edited = {each.number for each in files if each.writes and not each.only_writes}
        named = cls(locks, [], {}, private)._shared_locks
        changing = [each.path for each in named if each.is_exclusive]
        stems = {each.path for each in named if each.number in edited}
        wanted = (stem for stem in stems if any(path.startswith(stem) for path in changing))
        return cls(locks, addresses, {stem: _version(stem) for stem in wanted}, private)

    @classmethod
    def after_move(cls, pid: int, on_copies: list[Lock], withheld: list[Lock]) -> Claims:
        """The claims of a trial that has won, and whose descriptors now lead to the real files."""
        locks = [each.as_it_is_in(pid) for each in on_copies]
        for each in withheld:
            with contextlib.suppress(OSError):  # it has closed that file
                locks += [each] if each.as_it_is_in(pid) == each else []
        return cls(locks, [], {})

    @property
    def _shared_locks(self) -> list[Lock]:
        """The locks on files that other processes can use too."""
        named = (each for each in self.locks if not each.path.endswith(NAMELESS))
        return [each for each in named if each.number not in self.private]

    def for_reading(self, numbers: Collection[int]) -> tuple[Claims, list[Lock]]:
        """The claims of a copy that can only read these descriptors, and the locks it lacks."""
        withheld = [each for each in self.locks if each.is_exclusive and each.number in numbers]
        return self._replace(locks=[each for each in self.locks if each not in withheld]), withheld

    async def release_mappings(self, copy: Held, shared: list[Mapping]) -> None:
        """Map locked files afresh. An inherited mapping would keep the original's `flock` alive."""
        locked = {each.path for each in self.locks if each.kind != b"POSIX"}
        for each in shared:
            if each.path in locked and not each.is_memory:
                await each.remap(copy, f"/proc/{copy.pid}/root{each.path}", mmap.MAP_SHARED)

    async def take_locks(self, process: Held, replaced: int = 0) -> None:
        """Take the locks, or raise Refused. Those of the process `replaced` wait for its end."""
        for lock in self._shared_locks:
            if not await lock.take(process) and not _has_locked(replaced, lock):
                raise Refused(
                    f"it has a lock on {lock.path} that a second process cannot have; "
                    "close that file or commit its transaction, here or in the other process"
                )

    def check_files(self) -> None:
        """Refuse a restore if a locked file has gone on without the copy."""
        remedy = "so its lock cannot be held again; go back to a state from before it was opened"
        for lock in self._shared_locks:
            if _mark(lock.path)[:2] != lock.identity:
                raise Refused(f"{lock.path} has been removed or replaced since, {remedy}")
        for path, version in self.versions.items():
            if _version(path) != version:
                raise Refused(f"{path} has changed since, {remedy}")

    async def take_the_rest(
        self, process: Held, private: PrivateFolders, is_alone: bool
    ) -> list[str]:
        """Take all, as the copy starts to run. Returns the names of what it could not have.

        `is_alone` says that it has replaced the original, whose addresses are therefore free.
        """
        lost = []
        with Fds() as fds:
            for lock in self.locks:
                if not await lock.take(process):  # another process came between
                    await process.call("dup3", Passed(fds.add(sockets.ended())), lock.number)
                    lost.append(f"the locked file {lock.path}")
            lent = await process.borrow([each.number for each in self.addresses], fds)
            for each, (_, fd) in zip(self.addresses, lent):
                if isinstance(each.address, str):
                    await _bind_to_path(process, private, each.number, each.address, is_alone)
                lost.append(each.take(fd, is_alone))
        return [name for name in lost if name]


async def _bind_to_path(
    process: Held, private: PrivateFolders, number: int, path: str, is_alone: bool
) -> None:
    """Only the process itself can tell what its path means. If this fails, it stays unbound."""
    with contextlib.suppress(OSError):
        with private.enter():
            whole = os.path.join(os.readlink(f"/proc/{process.pid}/cwd"), path)
            folder, name = os.path.split(whole)
            whole = os.path.join(os.path.realpath(folder), name)
            if is_alone and private.locate(whole) and stat.S_ISSOCK(os.lstat(whole).st_mode):
                os.unlink(whole)  # it was the original's
            if not private.locate(os.path.dirname(whole)):
                return
        address = struct.pack("H", socket.AF_UNIX) + os.fsencode(path)
        await process.call("bind", number, address, len(address))


def _has_locked(pid: int, lock: Lock) -> bool:
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with (
                contextlib.suppress(OSError),
                open(f"/proc/{pid}/fdinfo/{number}", "rb") as details,
            ):
                is_same = descriptors.identity(f"/proc/{pid}/fd/{number}") == lock.identity
                if is_same and _LOCK.search(details.read()):
                    return True
    return False


def _version(path: str) -> dict[str, tuple[int, ...]]:
    """The marks of a file and of those named after it, as a database's log and journal are."""
    names = (path, *glob.glob(f"{glob.escape(path)}[-.]*"))
    return {name: _mark(name) for name in names if not name.endswith("-shm")}


def _mark(path: str) -> tuple[int, ...]:
    try:
        info = os.stat(path)
    except OSError:
        return ()
    return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns
