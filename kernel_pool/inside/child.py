"""One kernel process, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
import traceback
from collections.abc import Callable

from . import linux, packets
from .frames import Outbox
from .kernels import Connection


class Child:
    def __init__(self, limit: int, max_payload: int, serve: Callable[[Connection], None]) -> None:
        """Fork a process that calls `serve` with its standard streams leading to us."""
        mark = packets.new_mark()
        ours, theirs = socket.socketpair()
        self.stdout, stdout = os.pipe()
        self.stderr, stderr = os.pipe()
        # A file, not a pipe: every reader in the sandbox finds the cell's input and then its end.
        self._stdin = linux.memory_file("stdin")
        self._fed = self.closed = False
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                linux.set_dumpable(True)
                ours.close()
                for number, fd in enumerate((self._stdin, stdout, stderr)):
                    os.dup2(fd, number)
                for fd in (self.stdout, self.stderr, self._stdin, stderr):
                    os.close(fd)
                gc.enable()
                serve(Connection(theirs, packets.Writer(stdout, mark), limit))
                os._exit(0)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(1)
        theirs.close()
        os.close(stdout)
        os.close(stderr)
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        self._socket = ours
        self.requests = Outbox(ours.fileno())
        self.packets = packets.Reader(mark, max_payload)

    def feed(self, data: bytes) -> None:
        """Make `data` the whole of the kernel's standard input."""
        if data or self._fed:
            with contextlib.suppress(OSError):  # a cell can seal the file against its own input
                os.ftruncate(self._stdin, 0)
                os.pwrite(self._stdin, data, 0)
                os.lseek(self._stdin, 0, os.SEEK_SET)
        self._fed = bool(data)

    def ask_to_exit(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.closed = True
        self._socket.close()
        for fd in (self.stdout, self.stderr, self._stdin):
            os.close(fd)
