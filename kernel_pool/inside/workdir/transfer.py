"""Uploads, downloads and changes in a session's working folder.

They happen inside the sandbox, so the host never opens a path that a cell could have replaced.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
from typing import NamedTuple

from ..protocol import FILE_CHUNK, ReadFile, WriteFile
from ..supervisor.observing import Observer
from .mirror import Mirror, Place
from .private import PrivateFolders
from .snapshots import Node

_MAX_LISTED = 10_000
_MAX_NAMES = 1 << 20  # characters of changed names, which have to fit in one frame
_OUTSIDE = "it leads outside the working folder"


class Copy(NamedTuple):
    """Where a trial's files are. Names are taken from its current `folder`."""

    mirror: Mirror
    folder: str

    def to_read(self, name: str) -> tuple[str, str]:
        """The path that a name has for the trial, and the one at which the supervisor finds it."""
        place = self.mirror.place_of(os.path.join(self.folder, name))
        return place.path, self.mirror.shown(place)

    def to_write(self, name: str) -> tuple[str, str]:
        """A link may lead to a real file, so it is replaced."""
        above, last = os.path.split(name)
        folder = self.mirror.place_of(self.folder)
        for each in filter(None, above.split("/")):
            if not (found := self.mirror.place_of(f"{folder.path}/{each}")).mode:
                os.mkdir(self._in_mirror(found))
            folder = self.mirror.place_of(found.path)
        place = self.mirror.step(folder, last)
        if stat.S_ISREG(place.mode):  # for its mode
            self.mirror.for_writing(place, keep=False)
        return place.path, self._in_mirror(self.mirror.step(folder, last))

    def _in_mirror(self, place: Place) -> str:
        path = self.mirror.for_name(place)
        if not self.mirror.original_of(os.path.realpath(os.path.dirname(path))):
            raise OSError(errno.EACCES, _OUTSIDE)
        return path


class Transfer:
    """One file on its way in or out, a chunk at a time."""

    def __init__(self, path: str, writing: bool) -> None:
        self.path = path
        self.done = False
        self._partial: str | None = None
        if writing:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._partial = f"{os.path.dirname(path)}/.kpool-{os.urandom(6).hex()}"
            self.fd = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            with contextlib.suppress(OSError):  # a script that is replaced stays executable
                os.fchmod(self.fd, os.fstat(self.fd).st_mode | os.stat(path).st_mode & 0o111)
        else:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)

    def write(self, data: bytes, last: bool) -> None:
        """The file takes its name only when it is whole."""
        assert self._partial is not None
        while data:
            data = data[os.write(self.fd, data) :]
        if last:
            os.replace(self._partial, self.path)
            self.done = True

    def read(self) -> bytes:
        """The next chunk, which is short only at the end."""
        if not stat.S_ISREG(os.fstat(self.fd).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        data = os.read(self.fd, FILE_CHUNK)
        self.done = len(data) < FILE_CHUNK
        return data

    def close(self) -> None:
        os.close(self.fd)
        if self._partial and os.path.lexists(self._partial):
            os.unlink(self._partial)


class Files:
    """One working folder: the transfers that are under way, and what has changed."""

    def __init__(self, private: PrivateFolders, granted: str | None) -> None:
        """`granted` is the host folder that cells start in, if any. Use it in `private.enter`."""
        self.folder = granted or f"{private.root}/work"
        self.observer = Observer(private.root)
        self._private, self._watched = private, not granted
        self._seen: dict[str, tuple[int, ...]] = {}
        self._seen_snapshot: Node | None = None  # if set, `_seen` has yet to be made from it
        self.transfers: dict[int, Transfer] = {}
        """By the id of the kernel whose session asked."""

    def changed(self) -> list[str]:
        """The files made or changed since the last call, if the folder is watched."""
        private = self._private
        if self._seen_snapshot and self._seen_snapshot is private.last and private.is_unchanged:
            return []
        before, self._seen = self.marks(), self._scan()
        # A snapshot knows no inodes, so its marks are shorter.
        news = (
            each for each in self._seen.items() if before.get(each[0]) not in (each[1], each[1][1:])
        )
        names = sorted(name for name, _ in news)
        sizes = itertools.accumulate(map(len, names))
        return [name for name, size in zip(names, sizes) if size <= _MAX_NAMES]

    def start_from(self, snapshot: Node) -> None:
        """Count only what changes from this snapshot, which the folders now match."""
        self._seen_snapshot = snapshot

    def marks(self) -> dict[str, tuple[int, ...]]:
        """The mark of each file, as it was last seen."""
        snapshot, self._seen_snapshot = self._seen_snapshot, None
        if snapshot:
            work = snapshot.children.get("work") if self._watched else None
            files = work.files() if work else ()
            self._seen = {path: (node.mark[2], node.mark[1]) for path, node in files}
        return self._seen

    def move(
        self, kernel: int, order: ReadFile | WriteFile, value_file: str, copy: Copy | None
    ) -> bytes:
        """Write or read a chunk. An order with no name is about the kernel's `value_file`.

        A trial has a `copy`, whose folder takes the place of the working folder.
        """
        writing, name = isinstance(order, WriteFile), order.name
        if order.first:
            self.abandon(kernel)
            path = self._resolve(name, copy, writing) if name else value_file
            self.transfers[kernel] = Transfer(path, writing)
            if not name and not writing:
                os.unlink(value_file)
        transfer = self.transfers[kernel]
        if isinstance(order, WriteFile):
            transfer.write(order.data, order.last)
            if name and transfer.done and not copy:
                mark = _mark(os.fstat(transfer.fd))
                self.marks()[os.path.relpath(transfer.path, self.folder)] = mark
        data = os.fsencode(transfer.path) if writing else transfer.read()
        if transfer.done:
            self.abandon(kernel)
        return data

    def abandon(self, kernel: int) -> None:
        if transfer := self.transfers.pop(kernel, None):
            transfer.close()

    def _resolve(self, name: str, copy: Copy | None, writing: bool) -> str:
        if name in self.observer.saved:
            return self.observer.saved[name]
        if copy:
            named, path = copy.to_write(name) if writing else copy.to_read(name)
        else:
            named = path = os.path.realpath(os.path.join(self.folder, name))
        allowed = (self.folder, copy.folder if copy else self.folder)
        if not any(named.startswith(each.rstrip("/") + "/") for each in allowed):
            raise OSError(errno.EACCES, _OUTSIDE)
        return path

    def _scan(self) -> dict[str, tuple[int, ...]]:
        found = {}
        pending = [self.folder] if self._watched else []
        room = _MAX_LISTED
        while pending:
            try:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        if (room := room - 1) < 0:
                            return found
                        if entry.is_dir(follow_symlinks=False):
                            if entry.name != "__pycache__":
                                pending.append(entry.path)
                        elif entry.is_file(follow_symlinks=False):
                            found[entry.path[len(self.folder) + 1 :]] = _mark(entry.stat())
            except OSError:
                continue
        return found


def _mark(info: os.stat_result) -> tuple[int, int, int]:
    return info.st_ino, info.st_size, info.st_mtime_ns
