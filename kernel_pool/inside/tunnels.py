"""The sandbox's end of the allow-list proxy: a loopback port whose connections go over the link.

It decides nothing. The host reads each request, and connects or refuses.
"""

from __future__ import annotations

import contextlib
import select
import socket
from collections.abc import Callable

from . import protocol
from .protocol import ACK, CLOSE, DATA, END, OPEN


class _Stream:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.outbox = protocol.Outbox(sock.fileno())
        self.credit = protocol.TUNNEL_WINDOW
        self.reading = True
        self.closing = False


class Tunnels:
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
        """Their clients are dead, which one that is waiting for room would never show."""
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
