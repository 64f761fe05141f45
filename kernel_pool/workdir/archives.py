"""A folder as a tar file, which is how it travels between a gateway and its client."""

import asyncio
import io
import os
import tarfile
from collections.abc import Iterator, Sequence
from typing import IO

from ..inside.protocol import FILE_CHUNK, Entry
from ..inside.workdir import trees
from .landing import Landing

MEDIA_TYPE = "application/x-tar"
MAX_OVERHEAD = 2560 * trees.MAX_ENTRIES
"""The bytes that headers may add to the size of the files."""

_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}


def packed(top: str, entries: Sequence[Entry]) -> Iterator[bytes]:
    """The chunks of a tar file with these entries of a host folder. Raises OSError."""
    for entry in entries:
        member = tarfile.TarInfo(entry.name or ".")
        member.type, member.mode, member.linkname = _TYPES[entry.kind], entry.mode, entry.target
        member.size, member.mtime = entry.size * (entry.kind == "file"), int(entry.modified)
        yield member.tobuf()
        if entry.kind == "file":
            yield from chunks_of(top, entry)
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def chunks_of(top: str, entry: Entry) -> Iterator[bytes]:
    """The content of a host folder's file, in the size that it was listed with."""
    with trees.naming(entry.name):
        fd, left = trees.Disk().open(trees.below(top, entry.name)), entry.size
        try:
            while left:
                if not (chunk := os.read(fd, min(left, FILE_CHUNK))):
                    raise OSError(0, "it has shrunk meanwhile; try again")
                left -= len(chunk)
                yield chunk
        finally:
            os.close(fd)


async def unpack(file: IO[bytes], landing: Landing) -> None:
    """Hand the members of an untrusted tar file to `landing`, which checks them. Raises OSError.

    `tarfile` only reads. Its `data` filter is missing before Python 3.11.4, and follows links.
    """
    landing.add(Entry("", "folder", 0o755))
    try:
        with tarfile.open(fileobj=_Sipping(file), mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # pyright: ignore[reportAttributeAccessIssue]
                if not (member.isdir() and member.name == "."):
                    landing.add(_entry_of(member))
                if member.isreg() and (content := archive.extractfile(member)):
                    while chunk := content.read(FILE_CHUNK):
                        landing.write(chunk)
                        await asyncio.sleep(0)
                await asyncio.sleep(0)
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut off")
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise OSError(0, f"it is no whole, uncompressed tar file ({error}); send one") from None


def _entry_of(member: tarfile.TarInfo) -> Entry:
    kinds = {"file": member.isreg(), "folder": member.isdir(), "link": member.issym()}
    kind = next((kind for kind, is_it in kinds.items() if is_it), "other")
    return Entry(member.name.removeprefix("./"), kind, member.mode, target=member.linkname)


class _Sipping(io.RawIOBase):
    """Refuses a large read, by which `tarfile` would take a header of any size into memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = -1, /) -> bytes:
        if not 0 <= size <= 2 * FILE_CHUNK:
            raise tarfile.ReadError("a header is too large")
        return self._file.read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()
