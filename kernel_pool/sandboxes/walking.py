"""A bounded look through a granted folder."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

_NOT_THE_USERS = (
    *("node_modules", "__pycache__", "site-packages", ".git", ".cache", ".direnv", ".pixi"),
    *(".tox", ".nox", ".mypy_cache", ".ruff_cache", ".hypothesis"),
)
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def entries_below(top: Path, most: int) -> Iterator[os.DirEntry[str]]:
    """Up to `most` entries, nearest first, of which one folder gives at most a tenth.

    It follows no link, and enters no environment or folder of a tool's own.
    """
    pending, room = deque([str(top)]), most
    while pending and room > 0:
        with contextlib.suppress(OSError), os.scandir(pending.popleft()) as listing:
            entries = [*itertools.islice(listing, most // 10)]
            room -= len(entries) + 1
            if _MARKS_OF_AN_ENVIRONMENT.isdisjoint(entry.name for entry in entries):
                yield from entries
                pending += (entry.path for entry in entries if _is_entered(entry))


def target_of(link: Path) -> Path:
    """The link's target, unresolved. Granting that path also grants the links beyond it."""
    with contextlib.suppress(OSError):
        return Path(os.path.normpath(link.parent.resolve() / os.readlink(link)))
    return link


def _is_entered(entry: os.DirEntry[str]) -> bool:
    return entry.name not in _NOT_THE_USERS and entry.is_dir(follow_symlinks=False)
