"""Copies files in the supervisor, a piece at a time, so that its loop keeps running."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator

from ..supervisor.tasks import Fds, take_turns

_CHUNK = 1 << 20


async def copy_file(source: str, target: str) -> None:
    """Copy the content, the mode and the times, as `shutil.copy2` does."""
    with Fds() as fds:
        reader = fds.add(os.open(source, os.O_RDONLY | os.O_NONBLOCK))
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK
        await copy_content(reader, fds.add(os.open(target, flags, 0o600)))
    with contextlib.suppress(PermissionError):  # the target is another user's
        shutil.copystat(source, target)


async def copy_content(source: int, target: int) -> None:
    """Fill an empty file. Holes stay holes."""
    size = os.fstat(source).st_size
    for start, end in _filled(source, size):
        os.lseek(target, start, os.SEEK_SET)
        while start < end and (
            sent := os.sendfile(target, source, start, min(_CHUNK, end - start))
        ):
            start += sent
            await take_turns()
    os.ftruncate(target, size)


def _filled(fd: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno != errno.ENXIO:  # the file system does not tell, or the rest is a hole
                yield end, size
            return
        yield start, end


async def is_same_content(one: int, other: int) -> bool:
    at = 0
    while (data := os.pread(one, _CHUNK, at)) == os.pread(other, _CHUNK, at):
        if not data:
            return True
        at += len(data)
        await take_turns()
    return False
