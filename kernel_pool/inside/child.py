"""One kernel process, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
import traceback
from collections.abc import Callable

from . import linux, packets, protocol
from .kernels import Connection


class Child:
    """The lines to a process that `start` or `branch_from` then makes."""

    def __init__(self, limit: int, mark: bytes | None = None) -> None:
        self.mark = mark or packets.new_mark()
        self.pid = 0
        self._limit = limit
        self.socket, self._theirs = socket.socketpair()
        self.stdout, self._their_stdout = os.pipe()
        self.stderr, self._their_stderr = os.pipe()
        # A file, not a pipe: every reader in the sandbox finds the cell's input and then its end.
        self._stdin = linux.memory_file("stdin")
        self._fed = self.closed = False
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        self.requests = protocol.Outbox(self.socket.fileno())
        self.packets = packets.Reader(self.mark, limit + protocol.MAX_REQUEST)

    def start(self, setup: protocol.Setup, serve: Callable[[Connection], None]) -> None:
        """Fork a process that calls `serve` with its standard streams leading to us."""
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self._serve(setup, serve)
        finally:
            self._let_go()

    def branch_from(self, parent: Child, setup: protocol.Setup) -> None:
        """Ask another kernel to fork. The fork tells its `pid` in a packet."""
        try:
            parent.requests.flush()
            if parent.requests.pending:
                raise BlockingIOError("its kernel has stopped reading")
            ends = [self._theirs.fileno(), self._stdin, self._their_stdout, self._their_stderr]
            socket.send_fds(parent.socket, [protocol.control(setup)], ends)
        finally:
            self._let_go()

    def tell(self, order: protocol.Wake | protocol.Leave) -> None:
        self.requests.pending += protocol.control(order)
        self.requests.flush()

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
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        for fd in (self.stdout, self.stderr, self._stdin):
            os.close(fd)

    def _serve(self, setup: protocol.Setup, serve: Callable[[Connection], None]) -> None:
        try:
            os.setsid()
            linux.set_dumpable(True)
            for number, fd in enumerate((self._stdin, self._their_stdout, self._their_stderr)):
                os.dup2(fd, number)
            self.close()
            os.close(self._their_stderr)
            gc.enable()
            writer = packets.Writer(self._their_stdout, self.mark)
            serve(Connection(self._theirs, writer, self._limit, setup))
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def _let_go(self) -> None:
        self._theirs.close()
        os.close(self._their_stdout)
        os.close(self._their_stderr)
