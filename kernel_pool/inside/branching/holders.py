"""Finds the locks that other processes hold on a file, also from outside the sandbox."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from typing import NamedTuple

from ..supervisor.tasks import Fds

_GET, _SET = 36, 37  # F_OFD_GETLK and F_OFD_SETLK
_SPAN = struct.Struct("hhqqi0q")
_MAX_LOCKS = 16
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW


class Holder(NamedTuple):
    is_exclusive: bool
    is_outside: bool = False
    """It is sure to be a process outside the sandbox."""
    span: tuple[int, int] | None = None
    """The start and the size of a lock of `fcntl`."""


def of(path: str) -> list[Holder]:
    """Linux names only one holder of each part. Of `flock`, only an exclusive one is found."""
    found, pending = [], [(0, 0)]  # a start and an end, where 0 is the file's
    with contextlib.suppress(OSError), Fds() as fds:
        fd = fds.add(os.open(path, _FLAGS))
        while pending and len(found) < _MAX_LOCKS:
            start, end = pending.pop()
            asked = _SPAN.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end and end - start, 0)
            kind, _, first, size, pid = _SPAN.unpack(fcntl.fcntl(fd, _GET, asked))
            if kind != fcntl.F_UNLCK:
                found.append(Holder(kind == fcntl.F_WRLCK, pid == 0, (first, size)))
                pending += [(start, first)] * (start < first)
                pending += [(first + size, end)] * bool(size and (not end or first + size < end))
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            found.append(Holder(True))
    return found


def imitate(holders: list[Holder], copy: str, fds: Fds) -> None:
    """Hold their shared locks on a copy of their file, until `fds` is closed."""
    if spans := [each.span for each in holders if each.span and not each.is_exclusive]:
        with contextlib.suppress(OSError):
            fd = fds.add(os.open(copy, _FLAGS))
            for span in spans:
                fcntl.fcntl(fd, _SET, _SPAN.pack(fcntl.F_RDLCK, os.SEEK_SET, *span, 0))
