"""What a held kernel has open in its private folders.

It is opened again by name, in a copy of those folders or after they have been restored.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import NamedTuple

from ..supervisor.tasks import Fds
from ..workdir.private import Located, PrivateFolders
from . import mappings, sockets
from .descriptors import Descriptor, Identity
from .held import Held, Passed
from .mappings import Mapping


class _Opened(NamedTuple):
    place: Located
    numbers: dict[int, bool]
    flags: int
    offset: int
    identity: Identity


class OpenFiles:
    def __init__(
        self, private: PrivateFolders, pid: int, found: list[Descriptor], shared: list[Mapping]
    ) -> None:
        self._opened: list[_Opened] = []
        self._mapped: list[tuple[Located, Mapping]] = []
        self._copied_on_write: list[tuple[Located, Mapping]] = []
        self._folder = os.readlink(f"/proc/{pid}/cwd")
        with private.enter():
            self._private_folder = private.locate(self._folder)
            for each in found:
                can_reopen = each.is_file or each.is_folder or each.flags & os.O_PATH
                if can_reopen and not each.is_nameless and (place := private.locate(each.path)):
                    self._opened.append(
                        _Opened(place, each.numbers, each.flags, each.offset, each.identity)
                    )
            for mapping in shared:
                if not mapping.is_memory and (place := private.locate(mapping.path)):
                    self._mapped.append((place, mapping))
        self.numbers = {number for each in self._opened for number in each.numbers}
        self.addresses = {mapping.start for _, mapping in self._mapped}
        self.mapped_to_write = [place for place, mapping in self._mapped if mapping.writes]

    def add_private_mappings(self, private: PrivateFolders, pid: int) -> None:
        """Until a page of such a mapping is written, it shows each change of the file."""
        with private.enter():
            for mapping in mappings.private_below(pid, [private.root, *private.aliases.values()]):
                if place := private.locate(mapping.path):
                    self._copied_on_write.append((place, mapping))

    async def open_in(
        self, process: Held, private: PrivateFolders, read_only: bool, is_restored: bool = True
    ) -> tuple[list[tuple[int, int, int, int]], list[str]]:
        """Returns the old and new device and inode of each file, and the names of what is gone.

        Unless the folders are restored, a file may be gone, and a log may have grown.
        """
        inodes, lost = [], []
        for place, _ in () if read_only else self._mapped:
            # An overlay copies a file when it is first opened to write, and no mapping follows.
            with contextlib.suppress(OSError), private.enter():
                os.close(
                    os.open(private.path_of(place), os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                )
        for each in self._opened:
            with Fds() as fds:
                try:
                    fd = fds.add(_open(private, each, read_only, is_restored))
                    info = os.fstat(fd)
                    inodes.append((*each.identity, info.st_dev, info.st_ino))
                except FileNotFoundError:
                    fd = fds.add(sockets.ended())
                    lost.append(f"the open file {private.path_of(each.place)}")
                for number, closes_on_exec in each.numbers.items():
                    await process.post("dup3", Passed(fd), number, os.O_CLOEXEC * closes_on_exec)
        for place, mapping in self._mapped:
            with Fds() as fds:
                try:
                    fd = fds.add(
                        _open_anyhow(private, place, os.O_RDWR * (mapping.writes and not read_only))
                    )
                except FileNotFoundError:
                    lost.append(f"the mapped file {private.path_of(place)}")
                    continue
                await mapping.move_to(
                    process, fd, mmap.MAP_PRIVATE if read_only else mmap.MAP_SHARED
                )
        for place, mapping in self._copied_on_write if is_restored else ():
            with Fds() as fds, contextlib.suppress(FileNotFoundError):  # gVisor has no pagemap
                await mapping.move_unwritten_to(process, fds.add(_open_anyhow(private, place, 0)))
        await self._change_folder(process, private)
        return inodes, lost

    async def _change_folder(self, process: Held, private: PrivateFolders) -> None:
        folder = private.path_of(self._private_folder) if self._private_folder else self._folder
        try:
            await process.call("chdir", os.fsencode(folder))
        except FileNotFoundError:  # it had been removed
            await process.call("chdir", os.fsencode(f"{private.root}/work"))


def _open(private: PrivateFolders, file: _Opened, read_only: bool, is_restored: bool) -> int:
    flags = file.flags & ~os.O_ACCMODE if read_only else file.flags
    fd = _open_anyhow(private, file.place, flags)
    if not flags & os.O_PATH:
        os.set_blocking(fd, not flags & os.O_NONBLOCK)
        is_log = not is_restored and flags & os.O_ACCMODE == os.O_WRONLY
        os.lseek(fd, *((0, os.SEEK_END) if is_log else (file.offset, os.SEEK_SET)))
    return fd


def _open_anyhow(private: PrivateFolders, place: Located, flags: int) -> int:
    """Open a file, even one whose mode has changed since the kernel opened it."""
    path, flags = private.path_of(place), flags | os.O_NONBLOCK | os.O_NOFOLLOW
    with private.enter():
        try:
            return os.open(path, flags)
        except PermissionError:
            mode = os.lstat(path).st_mode & 0o777
            os.chmod(path, mode | 0o600)
            try:
                return os.open(path, flags)
            finally:
                os.chmod(path, mode)
