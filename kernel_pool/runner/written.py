"""The files that were written since some moment, and whether they are still as they were."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..policy import Policy

_MAX_ENTRIES = 50_000
_SKIPPED = {".git", ".venv", "venv", "node_modules", "__pycache__"}


class _Mark(NamedTuple):
    changed_ns: int
    identity: tuple[int, int]
    size: int
    links: int


class Written:
    def __init__(self, policy: Policy, since_ns: int, by_the_host: Iterable[Path | int]) -> None:
        """It looks near the working folder first. A folder counts if all that it holds is new.

        What is written `by_the_host`, given as paths or descriptors, is never new.
        """
        self._since_ns = since_ns
        self._hosts = {mark.identity for mark in map(_mark, by_the_host) if mark}
        self._marks: dict[str, _Mark] = {}
        self._scan(deque(str(path) for path in (policy.workdir, *policy.write) if path))

    def changed(self) -> str | None:
        """The name of one that is not as it was."""
        stale = (path for path, mark in self._marks.items() if _mark(path) != mark)
        return next(map(os.path.basename, stale), None)

    def _scan(self, pending: deque[str]) -> None:
        room, seen = _MAX_ENTRIES, set()
        while pending and room > 0:
            if (folder := pending.popleft()) in seen:
                continue
            seen.add(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                entries = [entry for entry in listing if entry.name not in _SKIPPED]
                room -= len(entries)
                pending += self._note(folder, entries)

    def _note(self, folder: str, entries: list[os.DirEntry[str]]) -> list[str]:
        """Returns the folders among them."""
        below = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        new = {each.path: mark for each in entries if (mark := self._if_new(each.path))}
        if len(new) == len(entries) and (own := _mark(folder)) and own.changed_ns >= self._since_ns:
            self._marks[folder] = own
        for path in sorted(new.keys() - below):
            self._marks[path] = new[path]
        return below

    def _if_new(self, path: str) -> _Mark | None:
        mark = _mark(path)
        is_new = mark and mark.changed_ns >= self._since_ns and mark.identity not in self._hosts
        return mark if is_new else None


def _mark(file: str | Path | int) -> _Mark | None:
    with contextlib.suppress(OSError):
        info = os.fstat(file) if isinstance(file, int) else os.lstat(file)
        return _Mark(info.st_ctime_ns, (info.st_dev, info.st_ino), info.st_size, info.st_nlink)
    return None
