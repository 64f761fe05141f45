"""Puts an untrusted file or folder on the host: whole, within limits, and only at its target."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..inside.protocol import Entry
from ..inside.workdir import trees

RAISE_THE_LIMIT = "raise disk_mb"
SPECIAL = "it is not a regular file, a folder or a link; remove it, or name the others"

_FORBIDDEN = re.compile(r"\0" if os.name == "posix" else r"[\0\\:]")
_MAX_NAMES = 32 << 20  # characters in all, which are held until the end


class Landing:
    """Takes the entries of one tree. Each method raises OSError."""

    def __init__(self, target: Path, limit: int, *, any_links: bool = False) -> None:
        """`limit` is in bytes. `any_links` is for a folder in which nothing will follow one."""
        self._top = os.path.abspath(target.parent.resolve() / target.name)
        self._limit, self._any_links = limit, any_links
        self._draft, self._count, self._size, self._names = trees.Draft(trees.Disk()), -1, 0, 0

    def add(self, entry: Entry) -> None:
        """The top has an empty name. Only its owner may write to a file, and none is setuid."""
        self._count += 1
        self._names += len(entry.name)
        trees.check_place(entry.name, self._count)
        if self._names > _MAX_NAMES:
            raise OSError(0, "its names are too long; take it in parts")
        with trees.naming(entry.name):
            if entry.kind not in ("file", "folder", "link"):
                raise OSError(0, SPECIAL)
            if not (_is_plain(entry.name) if entry.name else not self._count):
                raise OSError(0, "this is no name of a file in the folder; rename it")
            if entry.kind == "link" and not (_stays_inside(entry) or self._any_links):
                raise OSError(0, "this link may lead out of the folder; remove or replace it")
            path = trees.below(self._top, entry.name)
            self._draft.add(path, entry._replace(mode=entry.mode & 0o755))

    def write(self, data: bytes) -> None:
        """Add to the latest file."""
        self._size += len(data)
        check_size(self._size, self._limit)
        self._draft.write(data)

    @contextlib.contextmanager
    def whole(self) -> Iterator["Landing"]:
        """The files take their names as the block ends. If it fails, nothing has changed."""
        os.stat(os.path.dirname(self._top))
        with contextlib.closing(self._draft):
            yield self
            self._draft.finish()


def target_of(name: str, to: str | os.PathLike[str], is_folder: bool) -> Path:
    """Where a download goes: into `to` if that is a folder, and else at it. Raises OSError."""
    if is_folder and os.path.islink(Path(to)):
        raise OSError(0, "that is a link; give the real path")
    return Path(to, PurePosixPath(name).name) if os.path.isdir(to) else Path(to)


def check_size(size: int, limit: int, remedy: str = RAISE_THE_LIMIT) -> None:
    if size > limit:  # a sparse file can be far larger than the disk that holds it
        raise OSError(0, f"it is over {limit >> 20} MB; {remedy}")


def _is_plain(name: str) -> bool:
    return not _FORBIDDEN.search(name) and {"", ".", ".."}.isdisjoint(name.split("/"))


def _stays_inside(link: Entry) -> bool:
    """A `..` after a name is refused, since that name may be a link too."""
    parts = PurePosixPath(link.target).parts
    ups = parts.count("..")
    is_relative = bool(link.name and link.target) and not link.target.startswith("/")
    is_simple = ".." not in parts[ups:] and not _FORBIDDEN.search(link.target)
    return is_relative and is_simple and ups <= link.name.count("/")
