"""Moves files to and from a session's working folder, in chunks over the link."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from ..errors import InvalidRequest
from ..inside.protocol import FILE_CHUNK, ReadFile, WriteFile
from ..kernels.kernel import Kernel

StrPath = str | os.PathLike[str]

_RAISE_THE_LIMIT = "raise disk_mb"


async def upload(kernel: Kernel, source: StrPath | bytes, name: StrPath | None) -> str:
    with opened(source, name) as (file, name):
        if kernel.read_only_area:
            raise OSError(0, "the branch is read-only; upload to its parent")
        await send(kernel, name, file)
    return name


async def download(
    kernel: Kernel, name: StrPath, limit: int, remedy: str = _RAISE_THE_LIMIT
) -> bytes:
    buffer = io.BytesIO()
    with _explained(f"download {name}"):
        await fetch(kernel, checked(name), buffer, limit, remedy)
    return buffer.getvalue()


async def download_to(kernel: Kernel, name: StrPath, to: StrPath, limit: int) -> Path:
    with saving(name := checked(name), to) as (file, target):
        await fetch(kernel, name, file, limit)
    return target


@contextlib.contextmanager
def opened(source: StrPath | bytes, name: StrPath | None) -> Iterator[tuple[IO[bytes], str]]:
    """Open what is to be uploaded, and give it with its name in the working folder."""
    is_data = isinstance(source, bytes | bytearray | memoryview)
    if not is_data and not isinstance(source, str | os.PathLike):
        raise InvalidRequest(f"upload takes a path or bytes, not {type(source).__name__}")
    if name is None:
        if is_data:
            raise InvalidRequest("bytes need a name: upload(data, 'name.ext')")
        name = Path(source).name
    name = checked(name)
    with (
        _explained(f"upload {name}"),
        io.BytesIO(source) if is_data else open(source, "rb") as file,
    ):
        yield file, name


@contextlib.contextmanager
def saving(name: str, to: StrPath) -> Iterator[tuple[IO[bytes], Path]]:
    """Open the host file for a download. It replaces `to` only when it is whole."""
    target = Path(to, PurePosixPath(name).name) if os.path.isdir(to) else Path(to)
    partial = target.with_name(f".kpool-{os.urandom(6).hex()}")
    with _explained(f"download {name} to {target}"):
        try:
            with partial.open("xb") as file:
                yield file, target
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


async def send(kernel: Kernel, name: str, file: IO[bytes]) -> str:
    """Send a file, and return its path in the sandbox. Raises OSError.

    With no name, it becomes the kernel's value file.
    """
    first = True
    while True:
        chunk = file.read(FILE_CHUNK)
        last = len(chunk) < FILE_CHUNK
        path = await _ask(kernel, WriteFile(name, first, last, chunk))
        if last:
            return path[:4096].decode(errors="replace")
        first = False


async def fetch(
    kernel: Kernel, name: str, file: IO[bytes], limit: int, remedy: str = _RAISE_THE_LIMIT
) -> None:
    size = 0
    while True:
        chunk = await _ask(kernel, ReadFile(name, first=size == 0))
        size += len(chunk)
        if size > limit:  # a sparse file can be far larger than the disk that holds it
            kernel.abandon_file()
            raise OSError(0, f"it is over {limit >> 20} MB; {remedy}")
        file.write(chunk)
        if len(chunk) < FILE_CHUNK:
            return


async def _ask(kernel: Kernel, order: ReadFile | WriteFile) -> bytes:
    try:
        reply = await kernel.ask(order)
    except BaseException:
        kernel.abandon_file()
        raise
    if reply.problem is not None:
        raise OSError(0, reply.problem)
    return reply.data


def checked(name: StrPath) -> str:
    if not isinstance(name, str | os.PathLike):
        raise InvalidRequest(
            f"a file's name is text, not {type(name).__name__}: upload(data, name)"
        )
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
        raise InvalidRequest(
            f"{str(name)!r} is not a relative path inside the working folder; give one"
        )
    return str(path)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidRequest(f"cannot {action}: {error.strerror}") from None
