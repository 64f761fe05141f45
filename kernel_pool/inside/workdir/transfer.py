"""Uploads, downloads, listings and removals of a session's files, and what cells have changed.

They happen inside the sandbox, so the host never opens a path that a cell could have replaced.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import stat
from collections.abc import Callable

from ..protocol import FILE_CHUNK, MIB, Entry, ListFiles, Listing, ReadFile, WriteFile
from ..supervisor.observing import Observer
from ..supervisor.tasks import take_turns
from . import trees
from .private import PrivateFolders
from .reach import Reach, TrialReach
from .snapshots import Node

_MAX_LISTED = 10_000
_MAX_NAMES = 1 << 20  # characters of changed names, which have to fit in one frame
_PAGE = FILE_CHUNK // 2
NO_ROOM = "the session has no room for it; remove some files, or raise disk_mb or memory_mb"


class Reading:
    """One file on its way out, a chunk at a time."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def close(self) -> None:
        os.close(self.fd)


class Writing(trees.Draft):
    """A file or a folder on its way in, a chunk at a time."""

    def __init__(self, top: str, reach: Reach | None) -> None:
        """A value file has no `reach`."""
        super().__init__(reach.disk if reach else trees.Disk())
        self.top, self.reach = top, reach
        self._latest: str | None = None

    def take(self, entry: Entry, data: bytes) -> None:
        with trees.naming(entry.name):
            if entry.name != self._latest:
                self._latest = entry.name
                self._begin(trees.below(self.top, entry.name), entry)
            self.write(data)

    def _begin(self, path: str, entry: Entry) -> None:
        if self.reach:
            self.reach.check_writable(path)
            present = self._disk.find(path)
            if present and present.kind == entry.kind == "file":
                self.reach.check_replaceable(path)
                if not entry.name:  # a script that is replaced stays executable
                    entry = entry._replace(mode=entry.mode | present.mode & 0o111)
        self.add(path, entry)


async def listing(reach: Reach, question: ListFiles) -> bytes:
    """The answer leaves out what the session cannot reach."""
    path = reach.path_of(question.name)
    top = reach.disk.entry(path)._replace(name=os.path.basename(question.name) or ".")
    if top.kind != "folder" or question.after is None:
        return json.dumps(Listing(top)).encode()
    if len(names := reach.disk.names(path)) > trees.MAX_ENTRIES:
        raise OSError(errno.E2BIG, trees.TOO_MANY)
    found, size = [], 0
    for name in sorted(each for each in names if each > question.after):
        await take_turns()
        inner = os.path.join(path, name)
        if reach.may_read(inner) and (entry := reach.disk.find(inner)):
            found.append(entry)
            if (size := size + len(json.dumps(entry))) > _PAGE:
                break
    return json.dumps(Listing(top, found, size > _PAGE)).encode()


class Files:
    """One working folder: the transfers that are under way, and what has changed."""

    def __init__(self, private: PrivateFolders, granted: str | None) -> None:
        """`granted` is the host folder that cells start in, if any. Use it in `private.enter`."""
        self.folder = granted or f"{private.root}/work"
        self.observer = Observer(private.root)
        self._private, self._watched = private, not granted
        self._seen: dict[str, tuple[int, ...]] = {}
        self._seen_snapshot: Node | None = None  # if set, `_seen` has yet to be made from it
        self._transferred: dict[tuple[str, ...], str] | None = None  # until anyone asks
        self.transfers: dict[int, Reading | Writing] = {}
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

    def read(self, kernel: int, order: ReadFile, reach: Reach | None, value_file: str) -> bytes:
        """The next chunk, which is short only at the end. Only a first chunk needs the `reach`."""
        if order.first:
            self.abandon(kernel)
            if reach:
                path = reach.path_of(self.observer.saved.get(order.name, order.name))
                self.transfers[kernel] = Reading(reach.disk.open(path))
            else:
                self.transfers[kernel] = Reading(trees.Disk().open(value_file))
                os.unlink(value_file)
        if not isinstance(transfer := self.transfers.get(kernel), Reading):
            raise OSError(errno.ECANCELED, "the transfer was dropped; try again")
        if len(data := os.read(transfer.fd, FILE_CHUNK)) < FILE_CHUNK:
            self.abandon(kernel)
        return data

    def write(
        self,
        kernel: int,
        order: WriteFile,
        reach: Reach | None,
        value_file: str,
        room: Callable[[], int],
    ) -> bytes:
        """Returns the path. `room()` is how many more bytes the private folders can take."""
        if order.first:
            self.abandon(kernel)
            top, size = reach.path_of(order.name) if reach else value_file, order.entry.size
            if reach and size > MIB and reach.is_private(top) and size > room():
                raise OSError(errno.ENOSPC, NO_ROOM)
            self.transfers[kernel] = Writing(top, reach)
        if not isinstance(transfer := self.transfers.get(kernel), Writing):
            raise OSError(errno.ECANCELED, "the transfer was dropped; try again")
        transfer.take(order.entry, order.data)
        if order.last:
            written = transfer.finish()
            if transfer.reach and not isinstance(transfer.reach, TrialReach):
                self._count_as_seen(written)
            self._note_transferred(written, transfer.reach)
            self.abandon(kernel)
        return os.fsencode(transfer.top)

    async def remove(self, reach: Reach, name: str) -> bytes:
        """It checks all of a folder before it removes any. A link is removed, and not followed."""
        top = reach.path_of(name, follow=False)
        found = {top: reach.disk.entry(top).kind == "folder"}
        reach.check_removable([top])
        for entry in reach.disk.walk(top) if found[top] else ():
            found[trees.below(top, entry.name)] = entry.kind == "folder"
            await take_turns()
        reach.check_removable([*found])
        self._note_transferred([top], reach)
        for path in reversed(found):
            with contextlib.suppress(FileNotFoundError):
                reach.disk.remove(path, found[path])
            await take_turns()
        return b""

    def take_transferred(self) -> dict[tuple[str, ...], str]:
        """The private paths outside the working folder that were uploaded or removed since the
        last call, by their names in a snapshot.
        """
        taken, self._transferred = self._transferred or {}, {}
        return taken

    def abandon(self, kernel: int) -> None:
        if transfer := self.transfers.pop(kernel, None):
            transfer.close()

    def _note_transferred(self, paths: list[str], reach: Reach | None) -> None:
        if self._transferred is not None and reach and not isinstance(reach, TrialReach):
            found = filter(None, map(self._private.locate, paths))
            self._transferred.update({e.names: e.path for e in found if e.names[0] != "work"})

    def _count_as_seen(self, paths: list[str]) -> None:
        """An upload is no cell's doing."""
        for path in paths if self._watched else ():
            with contextlib.suppress(OSError):
                if path.startswith(f"{self.folder}/") and stat.S_ISREG((info := os.lstat(path))[0]):
                    self.marks()[path[len(self.folder) + 1 :]] = _mark(info)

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
