"""The files that were written since some moment, and whether they are still as they were."""

import contextlib
import os
from collections import deque

from ..policy import Policy

_MAX_ENTRIES = 50_000
_SKIPPED = {".git", ".venv", "venv", "node_modules", "__pycache__"}


class Written:
    def __init__(self, policy: Policy, since_ns: int) -> None:
        """It looks near the working folder first. A folder counts if all that it holds is new."""
        self._marks: dict[str, tuple[int, ...] | None] = {}
        pending = deque(str(path) for path in (policy.workdir, *policy.write) if path)
        room, seen = _MAX_ENTRIES, set()
        while pending and room > 0:
            if (folder := pending.popleft()) in seen:
                continue
            seen.add(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                entries = [entry for entry in listing if entry.name not in _SKIPPED]
                room -= len(entries)
                marks = {entry.path: _mark(entry.path) for entry in entries}
                new = {path: mark for path, mark in marks.items() if mark and mark[0] >= since_ns}
                if len(new) == len(marks) and (own := _mark(folder)) and own[0] >= since_ns:
                    self._marks[folder] = own
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif entry.path in new:
                        self._marks[entry.path] = new[entry.path]

    def changed(self) -> str | None:
        """The name of one that is not as it was."""
        stale = (path for path, mark in self._marks.items() if _mark(path) != mark)
        return next(map(os.path.basename, stale), None)


def _mark(path: str) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        info = os.lstat(path)
        return info.st_ctime_ns, info.st_ino, info.st_size, info.st_nlink
    return None
