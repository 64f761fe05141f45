"""Lists, removes and moves a session's files, in chunks over the link."""

import contextlib
import io
import json
import os
import stat
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Literal, NamedTuple

from ..errors import InvalidRequest
from ..inside import protocol
from ..inside.protocol import FILE_CHUNK, Entry, ListFiles, Listing, ReadFile, RemoveFile, WriteFile
from ..inside.workdir import trees
from ..kernels.kernel import Kernel
from ..tasks import in_thread
from . import archives
from .landing import RAISE_THE_LIMIT, SPECIAL, Landing, check_size, target_of

StrPath = str | os.PathLike[str]

_IS_A_FOLDER = "it is a folder; name a file in it, or give to= (over HTTP, ?folder=true)"
_MISSING = "No such file or directory"
_MAX_LISTED = 32 << 20  # bytes of one folder's listing


class NoFile(InvalidRequest):
    """There is no such file."""


@dataclass(frozen=True)
class FileInfo:
    """An entry of a session's folder."""

    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    """In bytes. It is 0 for all but a file."""
    modified: float
    """In seconds since 1970."""
    mode: int
    target: str | None
    """Where a link leads."""


class Upload(NamedTuple):
    """An open file, or a host folder, on its way to a session."""

    name: str
    entries: list[Entry]
    """The first is the file or the folder itself, with the size of all."""
    file: IO[bytes] | None = None
    folder: str = ""

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        if file := self.file:
            return iter(lambda: file.read(FILE_CHUNK), b"")
        return archives.chunks_of(self.folder, entry) if entry.kind == "file" else iter(())


async def upload(kernel: Kernel, source: StrPath | bytes, name: StrPath | None) -> str:
    async with opened(source, name) as sent:
        _check_writable(kernel, "upload to")
        await _send(kernel, sent)
    return sent.name


async def download(
    kernel: Kernel, name: StrPath, limit: int, remedy: str = RAISE_THE_LIMIT
) -> bytes:
    buffer, name = io.BytesIO(), checked_name(name)
    await refuse_folder(kernel, name)
    with explained(f"download {name}"):
        await fetch(kernel, name, buffer, limit, remedy)
    return buffer.getvalue()


async def refuse_folder(kernel: Kernel, name: StrPath) -> None:
    with explained(f"download {(name := checked_name(name))}"):
        if (await _page(kernel, ListFiles(name, None))).top.kind == "folder":
            raise OSError(0, _IS_A_FOLDER)


async def download_to(kernel: Kernel, name: StrPath, to: StrPath, limit: int) -> Path:
    with explained(f"download {(name := checked_name(name))}"):
        top = (await _page(kernel, ListFiles(name, None))).top._replace(name="")
    with saving(name, to, limit, top.kind == "folder") as (landing, target):
        pending, count = [top], 0
        while pending:
            landing.add(entry := pending.pop())
            path = str(PurePosixPath(name, entry.name))
            with trees.naming(entry.name):
                if entry.kind == "file":
                    await fetch(kernel, path, landing, limit)
                found = await _entries(kernel, path) if entry.kind == "folder" else []
            trees.check_place("", count := count + len(found))
            above = f"{entry.name}/" if entry.name else ""
            pending += [each._replace(name=above + each.name) for each in found]
    return target


async def list_files(kernel: Kernel, name: StrPath) -> list[FileInfo]:
    with explained(f"list {(name := checked_name(name))}"):
        return [
            FileInfo(e.name, e.kind, e.size, e.modified, e.mode, e.target or None)  # pyright: ignore[reportArgumentType]
            for e in await _entries(kernel, name)
        ]


async def remove(kernel: Kernel, name: StrPath) -> None:
    with explained(f"remove {(name := checked_name(name))}"):
        _check_writable(kernel, "remove it from")
        await _ask(kernel, RemoveFile(name))


@contextlib.asynccontextmanager
async def opened(source: StrPath | bytes, name: StrPath | None) -> AsyncIterator[Upload]:
    """Open what is to be uploaded. An OSError of the block becomes an InvalidRequest."""
    is_data = isinstance(source, bytes | bytearray | memoryview)
    if not is_data and not isinstance(source, str | os.PathLike):
        raise InvalidRequest(f"upload takes a path or bytes, not {type(source).__name__}")
    if name is None:
        if is_data:
            raise InvalidRequest("bytes need a name: upload(data, 'name.ext')")
        name = os.path.basename(os.path.abspath(source))
    with explained(f"upload {(name := checked_name(name))}"):
        if is_data:
            yield Upload(name, [Entry("", "file", 0o666, len(source))], io.BytesIO(source))
        elif os.path.isdir(source):
            folder = os.path.realpath(source)
            yield Upload(name, await in_thread(entries_of, folder), folder=folder)
        else:
            with open(source, "rb") as file:
                info = os.fstat(file.fileno())
                entry = Entry("", "file", stat.S_IMODE(info.st_mode), info.st_size)
                yield Upload(name, [entry], file)


def entries_of(folder: str) -> list[Entry]:
    """A host folder at a real path, with the size of all its files, and then what is below it."""
    found = [*trees.Disk().walk(folder)]
    for entry in (each for each in found if each.kind == "other"):
        with trees.naming(entry.name):
            raise OSError(0, SPECIAL)
    top = trees.Disk().entry(folder)
    return [top._replace(name="", size=sum(each.size for each in found)), *found]


@contextlib.contextmanager
def saving(name: str, to: StrPath, limit: int, is_folder: bool) -> Iterator[tuple[Landing, Path]]:
    """Get the host ready for a download. Nothing there is replaced until all of it is whole."""
    if not isinstance(to, str | os.PathLike):
        raise InvalidRequest(f"to must be a path on the host, not {type(to).__name__}")
    with explained(f"download {name} to {to}"):
        target = target_of(name, to, is_folder)
        with Landing(target, limit).whole() as landing:
            yield landing, target


async def send(kernel: Kernel, file: IO[bytes]) -> str:
    """Send the kernel's value file, and return its path in the sandbox. Raises OSError."""
    return await _send(kernel, Upload("", [Entry("", "file", 0o666)], file))


async def fetch(
    kernel: Kernel, name: str, to: IO[bytes] | Landing, limit: int, remedy: str = RAISE_THE_LIMIT
) -> None:
    """An empty name stands for the kernel's value file. Raises OSError."""
    size = 0
    with _abandoning(kernel):
        while True:
            chunk = await _ask(kernel, ReadFile(name, first=size == 0))
            check_size(size := size + len(chunk), limit, remedy)
            to.write(chunk)
            if len(chunk) < FILE_CHUNK:
                return


async def _send(kernel: Kernel, sent: Upload) -> str:
    """Each order is held back until the next is known, so that the last one can say so."""
    order = WriteFile(sent.name, sent.entries[0], True, False, b"")
    with _abandoning(kernel):
        for entry in sent.entries:
            if entry is not order.entry:
                await _ask(kernel, order)
                order = WriteFile(sent.name, entry, False, False, b"")
            for chunk in sent.chunks(entry):
                if order.data:
                    await _ask(kernel, order)
                    order = order._replace(first=False)
                order = order._replace(data=chunk)
        path = await _ask(kernel, order._replace(last=True))
    return path[:4096].decode(errors="replace")


async def _entries(kernel: Kernel, name: str) -> list[Entry]:
    """The entries of a folder, in the order of their names. For anything else, itself."""
    found: list[Entry] = []
    size = 0
    while True:
        page = await _page(kernel, ListFiles(name, found[-1].name if found else ""))
        if page.top.kind != "folder":
            return [page.top]
        found += page.entries
        size += sum(len(each.name) + len(each.target) for each in page.entries)
        if len(found) > trees.MAX_ENTRIES or size > _MAX_LISTED:
            raise OSError(0, trees.TOO_MANY)
        if not (page.has_more and page.entries):
            return found


async def _page(kernel: Kernel, question: ListFiles) -> Listing:
    data = await _ask(kernel, question)
    try:
        return protocol.checker(Listing)(json.loads(data))
    except (ValueError, RecursionError):
        raise OSError(0, "the sandbox's answer is malformed; open another session") from None


async def _ask(kernel: Kernel, question: protocol.Question) -> bytes:
    reply = await kernel.ask(question)
    if reply.problem is not None:
        raise OSError(0, reply.problem[:1000])
    return reply.data


@contextlib.contextmanager
def _abandoning(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except BaseException:
        kernel.abandon_file()
        raise


def _check_writable(kernel: Kernel, verb: str) -> None:
    if kernel.read_only_area:
        raise OSError(0, f"the branch is read-only; {verb} its parent")


def checked_name(name: StrPath) -> str:
    """A path in the sandbox: an absolute one, or one in the working folder."""
    if not isinstance(name, str | os.PathLike):
        raise InvalidRequest(f"a file's name is text, not {type(name).__name__}; give its path")
    path = PurePosixPath(name)
    if name == "" or ".." in path.parts or "\0" in str(path):
        raise InvalidRequest(
            f"{str(name)!r} is not a relative path inside the working folder, nor an absolute "
            "path without '..'; give one"
        )
    return str(path).replace("//", "/")


def checked(name: StrPath) -> str:
    """A path below the working folder."""
    path = PurePosixPath(name) if isinstance(name, str | os.PathLike) else PurePosixPath()
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
        raise InvalidRequest(
            f"{str(name)!r:.200} is not a relative path inside the working folder; give one"
        )
    return str(path)


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NoFile if error.strerror == _MISSING else InvalidRequest
        raise kind(f"cannot {action}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidRequest(f"cannot {action}: a name is not valid text; rename it") from None
