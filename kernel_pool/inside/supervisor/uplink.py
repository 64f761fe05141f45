"""The supervisor's end of the link, and of the allow-list proxy's tunnels through it."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import socket
from collections.abc import Callable

from .. import protocol
from ..protocol import ACK, CLOSE, DATA, END, OPEN


def report_failure(link: int, problem: object) -> None:
    """Tell the host why it has no supervisor."""
    with contextlib.suppress(OSError):
        os.write(link, protocol.control(protocol.Exited("lost", log=str(problem))))


class Uplink(protocol.Outbox):
    def __init__(self, from_host: int, to_host: int) -> None:
        """`from_host` and `to_host` may be the same descriptor."""
        super().__init__(to_host)
        os.set_blocking(from_host, False)
        self.from_host = from_host
        self.held_until = 0.0
        """Nothing is sent before this time, so that a quick cell's messages wake the host once."""
        self._decoder = protocol.Decoder(protocol.MAX_REQUEST)
        # As large as a pipe can be, and private: shared, a kernel could write to it.
        self._scratch = mmap.mmap(-1, protocol.MIB, flags=mmap.MAP_PRIVATE)

    def receive(self) -> list[protocol.Frame] | None:
        """The frames that have arrived, or None when the host has closed the link."""
        data = self.drain(self.from_host)
        return None if data == b"" else self._decoder.feed(data or b"")

    def drain(self, fd: int) -> bytes | None:
        """All that is waiting at a descriptor: None if nothing yet, and no bytes at its end."""
        try:
            return self._scratch[: os.readv(fd, [self._scratch])]
        except BlockingIOError:
            return None
        except ConnectionError:
            return b""

    def send(self, kind: int, kernel: int, payload: bytes) -> None:
        self.pending += protocol.encode(kind, kernel, payload)

    def report(self, kernel: int, event: protocol.Event) -> None:
        self.held_until = 0
        self.send(protocol.CONTROL, kernel, protocol.pack(event))

    def disown(self) -> None:
        """Close the link's descriptors, in a fork."""
        for fd in {self.from_host, self.fd}:
            os.close(fd)


class _Stream:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.outbox = protocol.Outbox(sock.fileno())
        self.credit = protocol.TUNNEL_WINDOW
        self.reading = True
        self.closing = False


class Tunnels:
    """A loopback port whose connections go over the link. The host connects or refuses each."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._streams: dict[int, _Stream] = {}
        self._serial = 0

    def register(self, waits: select.poll) -> None:
        if len(self._streams) < protocol.MAX_TUNNELS:
            waits.register(self._listener, select.POLLIN)
        for stream in self._streams.values():
            wanted = select.POLLIN if stream.reading and stream.credit else 0
            if wanted := wanted | (select.POLLOUT if stream.outbox.pending else 0):
                waits.register(stream.sock, wanted)

    def step(self, ready: dict[int, int]) -> None:
        for number, stream in self._streams.copy().items():
            if stream.sock.fileno() in ready:
                self._read(number, stream)
                self._flush(number, stream)
        if self._listener.fileno() in ready:
            with contextlib.suppress(OSError):
                sock = self._listener.accept()[0]
                self._serial += 1
                self._streams[self._serial] = _Stream(sock)
                self._send(protocol.tunnel(self._serial, OPEN))

    def from_host(self, payload: bytes) -> None:
        number, op, data = protocol.untunnel(payload)
        stream = self._streams[number]
        if op == ACK:
            stream.credit += int.from_bytes(data, "big")
        elif op == DATA:
            stream.outbox.pending += data
        elif op == CLOSE:
            stream.closing, stream.reading = True, False
        self._flush(number, stream)

    def drop_all(self) -> None:
        """Drop every connection. All kernels are dead, which a full connection would not show."""
        for number, stream in self._streams.copy().items():
            stream.reading = False
            stream.outbox.pending.clear()
            stream.outbox.broken = True
            self._flush(number, stream)

    def close(self) -> None:
        self._listener.close()
        for stream in self._streams.values():
            stream.sock.close()

    def _read(self, number: int, stream: _Stream) -> None:
        if not (stream.reading and stream.credit):
            return
        try:
            data = stream.sock.recv(min(stream.credit, 65536))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        stream.credit -= len(data)
        stream.reading = bool(data)
        self._send(protocol.tunnel(number, DATA if data else END, data))

    def _flush(self, number: int, stream: _Stream) -> None:
        outbox = stream.outbox
        before = len(outbox.pending)
        outbox.flush()
        if stream.closing:
            if not outbox.pending:
                self._streams.pop(number).sock.close()
        elif outbox.broken:
            stream.reading = False
            self._send(protocol.tunnel(number, CLOSE))  # the host answers in kind
        elif written := before - len(outbox.pending):
            self._send(protocol.tunnel(number, ACK, written.to_bytes(4, "big")))
