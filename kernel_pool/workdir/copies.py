"""Puts chosen files of the host in a private folder: a session's, or a temporary one on the host.

A trial sees all the files that its session can see. These functions are for a folder of which
a sandbox or a tool may see only a part, such as a project without its `.git` and its `.env`.
"""

import contextlib
import hashlib
import io
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from .transfer import checked

_MTIME = 946_684_800  # a wheel cannot hold a file from before 1980


@dataclass(frozen=True)
class File:
    """A regular file's content and permissions."""

    data: bytes
    mode: int = 0o644

    @property
    def digest(self) -> str:
        """The SHA-256 of its content."""
        return hashlib.sha256(self.data).hexdigest()


Entries = Iterable[tuple[str, File | str]]
"""Relative paths, each with a file or with the target of a symbolic link."""


@contextlib.contextmanager
def private_folder(entries: Entries, name: str = "project") -> Iterator[Path]:
    """A temporary folder of this `name` on the host, which holds the entries for the block."""
    with contextlib.ExitStack() as stack:
        # Not TemporaryDirectory, which may follow a link that a cell has left, to set its mode.
        stack.callback(shutil.rmtree, temporary := tempfile.mkdtemp(prefix="kpool-"), True)
        (top := Path(temporary).resolve() / checked(name)).mkdir()
        for relative, entry in _links_last(entries):
            (path := top / relative).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(entry, File):
                path.write_bytes(entry.data)
                path.chmod(entry.mode | 0o600)
            else:
                path.symlink_to(entry)
        yield top


def pack(entries: Entries, path: Path) -> None:
    """Write the entries as a tar file, which `sdk.upload_files` sends to a session."""
    with tarfile.open(path, "w") as archive:
        for name, entry in _links_last(entries):
            member = tarfile.TarInfo(name)
            member.mtime = _MTIME
            if isinstance(entry, File):
                member.size, member.mode = len(entry.data), entry.mode | 0o600
                archive.addfile(member, io.BytesIO(entry.data))
            else:
                member.type, member.linkname = tarfile.SYMTYPE, entry
                archive.addfile(member)


def _links_last(entries: Entries) -> Iterator[tuple[str, File | str]]:
    """The entries with files before links, so that nothing is written through a link.

    A link is left out if its path is already taken, or lies below another link.
    """
    links: list[tuple[PurePosixPath, str]] = []
    taken: set[PurePosixPath] = set()
    for name, entry in entries:
        path = PurePosixPath(checked(name))
        if isinstance(entry, File):
            taken.update([path], () if path.parent in taken else path.parents)
            yield str(path), entry
        else:
            links.append((path, entry))
    made: set[PurePosixPath] = set()
    for path, target in links:
        if path not in taken and made.isdisjoint(path.parents):
            taken.update([path], path.parents)
            made.add(path)
            yield str(path), target
