"""Works out what a trial has changed in its mirror, and makes the same changes to real files."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import PurePath
from typing import NamedTuple

from ..supervisor.tasks import Fds, take_turns
from . import copying
from .mirror import Mark, Mirror, mark_of
from .snapshots import permitted, retag


class Changed(NamedTuple):
    """An entry of the mirror that differs from the real files."""

    path: str
    mode: int
    moved_from: str | None = None
    is_new: bool = False
    """It takes the place of whatever is there. Otherwise that is changed, and keeps its links."""


class Difference(NamedTuple):
    gone: list[str]
    """What was removed or moved away, by its old path. A folder comes after what is in it."""
    changed: list[Changed]
    """By their new paths. A folder comes first."""
    old_files: dict[int, str]
    """The path of each copy of a real file that has stayed, by its inode."""


class _Entry(NamedTuple):
    path: str
    mark: Mark
    shows: str | None
    """The real path of which a folder or a stand-in shows the content."""


async def difference(mirror: Mirror) -> Difference:
    entries: list[_Entry] = []
    await _walk(mirror, "", stat.S_IRWXU, entries)
    shown, staying = {each.shows for each in entries}, set()
    sources: dict[str, str | None] = {"": ""}
    kept, found = set(), Difference([], [], {})
    for path, mark, shows in entries:
        above, _, name = path.rpartition("/")
        real = "" if sources[above] is None else f"{sources[above]}/{name}"
        staying.add(shows if shows == real else "")
        if _has_stayed(mirror, real, mark, shows, shown):
            kept.add(shows := real)
            is_new = mark.inode != mirror.before[real].inode
            found.old_files.update({} if is_new else {mark.inode: path})
            if not await _is_unchanged(mirror, path, real, mark):
                found.changed.append(Changed(path, mark.mode, is_new=is_new))
        else:
            found.changed.append(Changed(path, mark.mode, shows, is_new=True))
        sources[path] = shows
    # Where calls are not redirected, `cp -a` can copy a stand-in.
    changed = [e._replace(moved_from=None) if e.moved_from in staying else e for e in found.changed]
    changed = _without_readers_marks(mirror, changed)
    return found._replace(gone=sorted(mirror.before.keys() - kept, reverse=True), changed=changed)


def _without_readers_marks(mirror: Mirror, changed: list[Changed]) -> list[Changed]:
    """A query changes SQLite's shared memory, which is of no use to those who have the real one."""
    written = {each.path.removesuffix("-wal") for each in changed}
    indexes = (path for path in mirror.locked_by_others if path.endswith("-shm"))
    needless = {path for path in indexes if path.removesuffix("-shm") not in written}
    return [each for each in changed if each.path not in needless]


def _has_stayed(
    mirror: Mirror, real: str, mark: Mark, shows: str | None, shown: set[str | None]
) -> bool:
    """Whether an entry is the real one at its place, or only replaces that with its like."""
    if not (before := mirror.before.get(real)):
        return False
    is_same_kind = stat.S_IFMT(before.mode) == stat.S_IFMT(mark.mode)
    return shows == real if shows else is_same_kind and real not in shown


async def apply(mirror: Mirror) -> None:
    """Change the real files as the cell would have."""
    gone, changed, linked = await difference(mirror)
    aside = await _take_away(mirror, gone, {each.moved_from for each in changed})
    for each in sorted(changed, key=lambda e: not (e.moved_from or stat.S_ISDIR(e.mode))):
        await take_turns()
        if each.moved_from:
            if each.moved_from in aside:  # or another candidate has moved it
                _clear(each.path)
                _move(aside[each.moved_from], each.path)
        elif stat.S_ISDIR(each.mode):
            with _opened(each.path):
                os.makedirs(each.path, exist_ok=True)
        else:
            await _put_file(mirror, each, linked)
    for each in reversed(changed):
        before = mirror.before.get(each.moved_from or "")
        if stat.S_ISDIR(each.mode):
            mark = mark_of(copy := mirror.root + each.path)
            if not (before and before.mode == each.mode) or mark.inode in mirror.labelled:
                shutil.copystat(copy, each.path)
                _drop_tags(mirror, each, mark)


async def _walk(mirror: Mirror, folder: str, mode: int, entries: list[_Entry]) -> None:
    with permitted(mirror.root + folder, mode, stat.S_IRUSR | stat.S_IXUSR):
        for name in sorted(os.listdir(mirror.root + folder)):
            await take_turns()
            mark = mark_of(copy := mirror.root + (path := f"{folder}/{name}"))
            if stat.S_ISDIR(mark.mode):
                entries.append(_Entry(path, mark, mirror.sources.get(mark.inode)))
                await _walk(mirror, path, mark.mode, entries)
            else:
                entries.append(_Entry(path, mark, mirror.stands_in_for(copy)))


async def _is_unchanged(mirror: Mirror, path: str, real: str, mark: Mark) -> bool:
    """A write through a mapping need not change a file's time."""
    if mark != mirror.before[real] or mark.inode in mirror.labelled:
        return False
    with contextlib.suppress(OSError), Fds() as fds:
        if stat.S_ISREG(mark.mode) and real in mirror.written and mirror.is_as_copied(real):
            pair = (os.open(e, os.O_RDONLY | os.O_NONBLOCK) for e in (real, mirror.root + path))
            return await copying.is_same_content(*map(fds.add, pair))
    return True


async def _take_away(mirror: Mirror, gone: list[str], moved: set[str | None]) -> dict[str, str]:
    """Remove what is gone. Returns where each thing waits that is to be moved."""
    aside, leaving = {}, set(gone)
    for path in gone:
        await take_turns()
        with contextlib.suppress(FileNotFoundError):
            if path in moved:
                way = [str(each) for each in reversed(PurePath(path).parents)]
                top = next((each for each in way if each in leaving), path)
                waiting = f"{os.path.dirname(top)}/.kpool-{os.urandom(6).hex()}"
                os.lstat(path)
                _move(path, waiting)
                aside[path] = waiting
            elif not stat.S_ISDIR(mirror.before[path].mode):
                with _opened(path):
                    os.unlink(path)
            elif not os.listdir(path):  # what the user has put there meanwhile stays
                with _opened(path):
                    os.rmdir(path)
    return aside


async def _put_file(mirror: Mirror, change: Changed, linked: dict[int, str]) -> None:
    path, copy, mode = change.path, mirror.root + change.path, change.mode
    with _opened(path), _opened(copy), permitted(copy, mode, stat.S_IRUSR):
        first = linked.setdefault(os.lstat(copy).st_ino, path)
        if change.is_new or first != path or not stat.S_ISREG(mode):
            _clear(path)
        if stat.S_ISLNK(mode) and first == path:
            target = mirror.stands_in_for(copy) or os.readlink(copy)
            os.symlink(mirror.original_of(target) or target, path)
            return
        # A new file that is linked stays open in the winner's children.
        for source in (mirror.bounds.beside_mirror(first), copy):
            with contextlib.suppress(OSError):
                os.link(source, mirror.bounds.beside_mirror(path), follow_symlinks=False)
                return
        if stat.S_ISFIFO(mode):
            os.mkfifo(path, stat.S_IMODE(mode))
        elif stat.S_ISREG(mode):
            with contextlib.suppress(OSError):
                os.chmod(path, os.stat(path).st_mode & 0o777 | stat.S_IWUSR)
            _drop_tags(mirror, change, mark_of(copy))
            await copying.copy_file(copy, path)
            with contextlib.suppress(PermissionError):
                os.chmod(path, stat.S_IMODE(mode) & ~stat.S_ISUID)


def _drop_tags(mirror: Mirror, change: Changed, mark: Mark) -> None:
    """Remove the extended attributes that the trial has removed."""
    if before := mirror.before.get(change.moved_from or change.path):
        retag(change.path, {}, dict(before.tags).keys() - dict(mark.tags).keys())


def _move(source: str, target: str) -> None:
    with _opened(source), _opened(target):
        shutil.move(source, target)


def _clear(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), _opened(path):
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def _opened(path: str) -> contextlib.AbstractContextManager[None]:
    """Let us change the folder of this path, which the trial has opened for itself."""
    folder = os.path.dirname(path)
    if os.access(folder, os.W_OK | os.X_OK):
        return contextlib.nullcontext()
    return permitted(folder, os.stat(folder).st_mode, stat.S_IWUSR | stat.S_IXUSR)
