"""How the tracer and the host's cache, on any system, both describe a path."""

from __future__ import annotations

import hashlib
import os
import stat

UNSEEN, EXISTENCE, CONTENT = range(3)
"""How much the kernel learned of what was at a path before it wrote there."""
HINT = "/.kpool-hint/"
"""A path that begins with this is a hint from the kernel to the tracer."""
FIELDS = (
    *("st_mode", "st_uid", "st_gid", "st_nlink", "st_mtime", "st_mtime_ns", "st_ctime"),
    "st_ctime_ns",
)
"""The fields of a file's status that count only if a notebook's own code reads them."""
TAGS = "tags"
"""A file's extended attributes, which count in the same way."""


def status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def mark_of(info: os.stat_result | None) -> list[int] | None:
    """Enough of a file's status to tell that it has not changed. None if there is no file."""
    if info is None:
        return None
    if stat.S_ISDIR(info.st_mode):
        return [info.st_mode]
    return [info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns]


def listing(folder: str | int, only_packages: bool) -> str:
    """A digest of a folder's names and kinds. Bytecode does not count, since its source does."""
    with os.scandir(folder) as entries:
        names = sorted(
            os.fsencode(entry.name) + (b"//" if entry.is_symlink() else b"/" * entry.is_dir())
            for entry in entries
            if (
                entry.name.lower().endswith("-info")
                if only_packages
                else entry.name != "__pycache__"
            )
        )
    return hashlib.sha256(b"\0".join(names)).hexdigest()[:32]
