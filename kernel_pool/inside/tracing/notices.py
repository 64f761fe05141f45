"""Holds a race's system calls by seccomp's notification, where ptrace is denied.

That is so for a pool that a cell has opened. It is second best: a signal that the caller handles
can end the wait, and the call then fails with EINTR. So the cache never uses it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
from collections.abc import Callable

from ..branching.held import Held
from ..supervisor.tasks import Fds

NEW_LISTENER = 8

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE, _REPLY = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_CONTINUE = 1
_WAIT_KILLABLE = 32


async def install(process: Held, program: bytes) -> int:
    """Load a filter in a held kernel, and return the listener for its calls."""
    try:
        number = await process.load_filter(program, NEW_LISTENER | _WAIT_KILLABLE)
    except OSError:
        number = await process.load_filter(program, NEW_LISTENER)
    with Fds() as fds:
        [(_, fd)] = await process.borrow([number], fds)
        await process.call("close", number)
        return os.dup(fd)


class Listener:
    def __init__(self, fd: int, decide: Callable[[int, int, list[int]], int]) -> None:
        """`decide(thread, call, arguments)` returns an errno, or 0 to let the call go on."""
        self.fd: int | None = fd
        self._decide = decide

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
        self.fd = None

    def serve(self, events: int) -> None:
        """Answer one call. `events` are poll's. It closes once the filter has no user."""
        assert self.fd is not None
        if not events & select.POLLIN:
            self.close()
            return
        notice = bytearray(_NOTICE.size)
        with contextlib.suppress(OSError):  # the caller was killed or interrupted
            fcntl.ioctl(self.fd, _RECEIVE, notice)
            number, thread, _, call, _, _, *arguments = _NOTICE.unpack(notice)
            error = self._decide(thread, call, arguments)
            fcntl.ioctl(self.fd, _SEND, _REPLY.pack(number, 0, -error, _CONTINUE * (not error)))
