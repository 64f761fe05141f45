"""A copy of the current folder for one trial, and the way back for a winner's changes."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
from collections import deque
from collections.abc import Iterable

from ..supervisor.tasks import take_turns
from .copying import copy_file
from .stand_ins import MARK, target_of, unmarked

MAX_ENTRIES, MAX_BYTES = 2000, 32 << 20
_MAX_NEIGHBOURS = 256
_NEVER_COPIED = {".git", ".venv", "venv", "node_modules", "__pycache__", ".ipynb_checkpoints"}


class Mirror:
    """The folder /a/b is copied to `root`/a/b. What does not fit is a link to the real thing, and
    so is what lies beside it on the way, for the sake of `../data`.
    """

    def __init__(self, root: str, folder: str, needed: Iterable[str] = ()) -> None:
        """The files that are `needed`, by their paths from the folder, always fit."""
        self.root, self.folder = root, folder
        self._needed = [f"{folder}/{path}/" for path in needed]
        self._before: dict[str, tuple[int, ...]] = {}  # by real path
        self._stand_ins: set[str] = set()

    async def fill(self) -> None:
        os.makedirs(self.root + self.folder)
        await self._copy()
        up = self.folder
        while up != "/":
            up = os.path.dirname(up)
            for entry in _entries(up, _MAX_NEIGHBOURS) or ():
                if not os.path.lexists(self.root + entry.path):
                    self._stand_in(entry.path)
            self.note(up)

    def copy_of(self, path: str) -> str | None:
        return self.root + path if path in self._before and path not in self._stand_ins else None

    def original_of(self, path: str) -> str | None:
        return path[len(self.root) :] or "/" if f"{path}/".startswith(f"{self.root}/") else None

    def left_out(self) -> list[str]:
        """What is in the folder and did not fit, by its path from there."""
        inside = (path for path in self._stand_ins if path.startswith(f"{self.folder}/"))
        return sorted(
            path[len(self.folder) + 1 :]
            for path in inside
            if os.path.basename(path) not in _NEVER_COPIED
            and not self.root.startswith(f"{path}/")
            and (os.path.isfile(path) or os.path.isdir(path))
        )

    async def changes(self) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
        """The real path and the mode of what has gone, and of what is new or has changed.

        A path whose kind has changed is in both.
        """
        now, pending = {}, [self.root]
        while pending:
            for entry in [*os.scandir(pending.pop())]:
                await take_turns()
                mark = now[entry.path[len(self.root) :]] = _mark(entry.path)
                pending += [entry.path] if stat.S_ISDIR(mark[0]) else []
        gone = [
            (path, before[0])
            for path, before in sorted(self._before.items(), reverse=True)
            if stat.S_IFMT(now.get(path, [0])[0]) != stat.S_IFMT(before[0])
            and path not in self._stand_ins
            and path != "/"
        ]
        changed = ((path, mark[0]) for path, mark in now.items() if mark != self._before.get(path))
        return gone, sorted(changed)

    async def apply(self) -> None:
        """Make the same changes to the real files, in place, as the cell would have."""
        gone, changed = await self.changes()
        _remove(gone)
        for path, mode in changed:
            await self._put(path, mode)
        _remove([each for each in gone if not os.path.lexists(self.root + each[0])])  # by a move
        for path, mode in reversed(changed):
            if stat.S_ISDIR(mode):
                os.chmod(path, stat.S_IMODE(mode))

    def dissolve(self) -> None:
        """Replace the mirror by a link, so that a path which the winner kept still works."""
        shutil.rmtree(self.root, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.symlink("/", self.root)

    async def _put(self, path: str, mode: int) -> None:
        await take_turns()
        copy = self.root + path
        if stat.S_ISDIR(mode):
            os.makedirs(path, exist_ok=True)
        elif stat.S_ISLNK(mode):
            target = unmarked(os.readlink(copy))
            has_moved = target in self._stand_ins and not os.path.lexists(self.root + target)
            if has_moved and not os.path.lexists(target):  # another candidate has done the same
                return
            if os.path.islink(path) or os.path.isfile(path):
                os.unlink(path)
            if has_moved:  # its folder was renamed
                shutil.move(target, path)
            else:
                os.symlink(self.original_of(target) or target, path)
        elif stat.S_ISREG(mode):
            if os.path.islink(path) or (os.path.isfile(path) and not os.access(path, os.W_OK)):
                os.unlink(path)
            try:
                os.link(copy, path)  # for a new one, which SQLite then knows for the same
            except OSError:
                await copy_file(copy, path)

    async def _copy(self) -> None:
        room, size_left = MAX_ENTRIES, MAX_BYTES
        top = _entries(self.folder, 10 * MAX_ENTRIES)
        if top is None:
            raise OSError(0, f"{self.folder} is unreadable, or has over {10 * room:,} entries")
        self.note(self.folder)
        pending, room = deque([top]), max(0, room - len(top))
        while pending:
            await take_turns()
            files = []
            for entry in pending.popleft():
                path, copy = entry.path, self.root + entry.path
                wanted = entry.name not in _NEVER_COPIED and not self.root.startswith(f"{path}/")
                is_needed = any(each.startswith(f"{path}/") for each in self._needed)
                most = 10 * MAX_ENTRIES if is_needed else room if wanted else -1
                if entry.is_symlink():
                    os.symlink(os.readlink(path), copy)
                    self.note(path)
                elif entry.is_file():
                    files.append((0 if is_needed else entry.stat().st_size, path))
                elif entry.is_dir() and (inside := _entries(path, most)) is not None:
                    room = max(0, room - len(inside))
                    pending.append(inside)
                    os.mkdir(copy)
                    self.note(path)
                else:
                    self._stand_in(path)
            for size, path in sorted(files):
                if size <= size_left and os.access(path, os.R_OK):
                    size_left -= size
                    await copy_file(path, self.root + path)
                    self.note(path)
                else:
                    self._stand_in(path)

    def _stand_in(self, path: str) -> None:
        os.symlink(MARK + path, self.root + path)
        self._stand_ins.add(path)
        self.note(path)

    def note(self, path: str) -> None:
        """Count the copy of this real path, as it is now, as unchanged."""
        self._before[path] = _mark(self.root + path)


def _remove(paths: list[tuple[str, int]]) -> None:
    for path, mode in paths:
        with contextlib.suppress(OSError):
            (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(path)


def _entries(folder: str, most: int) -> list[os.DirEntry[str]] | None:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        found = list(itertools.islice(entries, max(most, 0) + 1))
        return found if len(found) <= most else None
    return None


def _mark(path: str) -> tuple[int, ...]:
    if target := target_of(path):
        return stat.S_IFLNK, hash(target)
    info = os.stat(path)
    if stat.S_ISDIR(info.st_mode):
        return (info.st_mode,)
    return info.st_mode, info.st_ino, info.st_size, info.st_mtime_ns
