"""The host's end of the framed stream to one sandbox."""

import abc
import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..inside import frames

_MAX_UNSENT = 2 * frames.MAX_REQUEST
_MAX_BEFORE_GREETING = frames.MIB


@dataclass(frozen=True)
class Listener:
    max_payload: int
    on_frame: Callable[[frames.Frame], None]
    """It may raise FrameError."""
    on_lost: Callable[[str, bool], None]
    """Called once, with the reason and whether the sandbox was killed for want of memory."""


class Link(abc.ABC):
    """It owns its transport from the moment that it is made, so no cancellation can leak that."""

    def __init__(self, listener: Listener, greeted: bool) -> None:
        """Unless `greeted`, all that comes before `frames.GREETING` is dropped."""
        self._listener = listener
        self._decoder = frames.Decoder(listener.max_payload)
        self._noise = None if greeted else bytearray()
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()

    def send(self, kind: int, kernel: int, document: Any, buffers: Sequence[bytes] = ()) -> None:
        self.send_payload(kind, kernel, frames.join(frames.dump(document), buffers))

    def send_payload(self, kind: int, kernel: int, payload: bytes) -> None:
        if (
            not self.closed.is_set()
            and self._write(frames.encode(kind, kernel, payload)) > _MAX_UNSENT
        ):
            self.abort("its sandbox stopped reading")

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Ask the supervisor to end everything. `closed` is set when it has."""

    def abort(self, reason: str, out_of_memory: bool = False) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._release()
            self._listener.on_lost(reason, out_of_memory)

    @abc.abstractmethod
    def _write(self, data: bytes) -> int:
        """Returns the number of bytes that are still to be sent."""

    @abc.abstractmethod
    def _release(self) -> None: ...

    def _received(self, data: bytes) -> None:
        try:
            if self._noise is not None:
                self._noise += data
                _, greeting, data = bytes(self._noise).partition(frames.GREETING)
                if greeting:
                    self._noise = None
                elif len(self._noise) > _MAX_BEFORE_GREETING:
                    raise frames.FrameError("its interpreter prints without end as it starts")
            for frame in self._decoder.feed(data):
                if not self.closed.is_set():
                    self._listener.on_frame(frame)
        except frames.FrameError as error:
            self.abort(f"its sandbox broke the protocol: {error}")


class SocketLink(Link):
    def __init__(self, sock: socket.socket, listener: Listener, greeted: bool = True) -> None:
        super().__init__(listener, greeted)
        self._socket = sock
        self._outbox = frames.Outbox(sock.fileno())
        self._loop.add_reader(sock, self._read)
        self._writing = False

    def hang_up(self) -> None:
        # Unlike closing, this works even if a fork of the host holds the descriptor too.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _write(self, data: bytes) -> int:
        self._outbox.pending += data
        self._flush()
        return len(self._outbox.pending)

    def _release(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self.hang_up()
        self._socket.close()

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
        if data:
            self._received(data)
        else:
            self.abort("its sandbox ended")
