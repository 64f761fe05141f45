"""The host's end of the framed stream to one sandbox."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ..inside import frames


class Link:
    """It owns the socket from the moment that it is made, so no cancellation can leak that."""

    def __init__(
        self,
        sock: socket.socket,
        max_payload: int,
        on_frame: Callable[[frames.Frame], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._socket = sock
        self._outbox = frames.Outbox(sock.fileno())
        self._decoder = frames.Decoder(max_payload)
        self._on_frame = on_frame
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock, self._read)
        self._writing = False
        self.closed = asyncio.Event()

    def send(self, kind: int, kernel: int, document: Any, buffers: Sequence[bytes] = ()) -> None:
        if self.closed.is_set():
            return
        payload = frames.join(frames.dump(document), buffers)
        self._outbox.pending += frames.encode(kind, kernel, payload)
        self._flush()

    def hang_up(self) -> None:
        """Ask the supervisor to end everything. `closed` is set when it has."""
        # Unlike closing, this works even if a fork of the host holds the descriptor too.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def abort(self, reason: str) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self.hang_up()
        self._socket.close()
        self._on_lost(reason)

    def _flush(self) -> None:
        self._outbox.flush()
        if self._outbox.pending and not self._writing:
            self._loop.add_writer(self._socket, self._flush)
        elif self._writing and not self._outbox.pending:
            self._loop.remove_writer(self._socket)
        self._writing = bool(self._outbox.pending)

    def _read(self) -> None:
        try:
            data = self._socket.recv(120 * 1024)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.abort("its sandbox ended")
            return
        try:
            for frame in self._decoder.feed(data):
                if not self.closed.is_set():
                    self._on_frame(frame)
        except frames.FrameError as error:
            self.abort(f"its sandbox broke the protocol: {error}")
