"""How the tracer and the host's cache, on any system, both describe a path."""

from __future__ import annotations

import hashlib
import os
import stat

UNSEEN, EXISTENCE, CONTENT = range(3)
"""How much the kernel learned of what was at a path before it wrote there."""
HINT = "/.kpool-hint/"
"""A path below this is a word from the kernel to the tracer."""
INTERRUPTED = "a signal broke into a watched file call; run it without --cache to be sure of it"
"""The one doubt that is also about the run itself."""


def mark(path: str) -> list[int] | None:
    """Enough of a file's status to tell that it has not changed. None if there is no file."""
    try:
        info = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISDIR(info.st_mode):
        return [stat.S_IFDIR]
    return [info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns]


def listing(folder: str | int, only_packages: bool) -> str:
    """A digest of its names. Bytecode does not count, since its source does."""
    with os.scandir(folder) as entries:
        names = sorted(
            os.fsencode(entry.name) + b"/" * entry.is_dir(follow_symlinks=False)
            for entry in entries
            if (
                entry.name.lower().endswith("-info")
                if only_packages
                else entry.name != "__pycache__"
            )
        )
    return hashlib.sha256(b"\0".join(names)).hexdigest()[:32]
