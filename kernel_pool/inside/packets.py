"""How a kernel talks to its supervisor: marked packets in the pipe of its standard output.

Sharing the pipe with descriptor 1 keeps `print`, `display` and a child's output in their true
order. A packet fits in one atomic write, so threads, forked children and signal handlers need no
lock, and a writer that is killed or interrupted cannot damage the stream. Nothing is buffered in
the kernel, so nothing is lost when it dies.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import struct
import zlib
from collections.abc import Iterator

STDOUT, STDERR = 0, 1  # text; the tag is its parent request's
FLUSH_STDOUT, FLUSH_STDERR = 2, 3
RAW = 4  # bytes between packets, written straight to descriptor 1
OUTPUT = 5  # this and the rest carry a frame payload, in fragments that share a tag
MESSAGE = 6
STARTED = 7  # the busy status of an execute request
DONE = 8  # its idle status
READY = 9

_FIRST, _LAST = 1, 2
_HEADER = struct.Struct("<8sBBHI")  # mark, kind, flags, length, tag
_BODY = 4096 - _HEADER.size  # PIPE_BUF
_MAX_PARTIAL = 64


def new_mark() -> bytes:
    return b"\xff" + os.urandom(7)


def tag_of(msg_id: str) -> int:
    return zlib.crc32(msg_id.encode())


class Writer:
    def __init__(self, fd: int, mark: bytes) -> None:
        self.fd = fd
        self.mark = mark
        self._serial = itertools.count()
        self._held: list[bytes] = []

    def text(self, kind: int, tag: int, text: str) -> None:
        if 0 < len(text) <= _BODY // 4:  # nearly every write
            self.send(kind, tag, _encode(text))
            return
        step = _BODY if text.isascii() else _BODY // 4
        for start in range(0, len(text), step):
            self.send(kind, tag, _encode(text[start : start + step]))

    def payload(self, kind: int, payload: bytes, *, more: bool = False) -> None:
        """Send a payload. With `more`, another follows at once, and they wake the reader once."""
        tag = (os.getpid() << 10 | next(self._serial) & 0x3FF) & 0xFFFFFFFF
        if more and len(payload) <= _BODY and not self._held:
            header = _HEADER.pack(self.mark, kind, _FIRST | _LAST, len(payload), tag)
            self._held.append(header + payload)
            return
        for start in range(0, len(payload), _BODY):
            end = start + _BODY
            flags = (_FIRST if start == 0 else 0) | (_LAST if end >= len(payload) else 0)
            self.send(kind, tag, payload[start:end], flags)

    def notice(self, kind: int) -> None:
        """Send a payload of no bytes."""
        self.send(kind, 0, b"", _FIRST | _LAST)

    def send(self, kind: int, tag: int, body: bytes = b"", flags: int = 0) -> None:
        packet = _HEADER.pack(self.mark, kind, flags, len(body), tag) + body
        if self._held:
            with contextlib.suppress(IndexError):  # another thread took it
                if len(held := self._held.pop()) + len(body) <= _BODY:
                    packet = held + packet
                else:
                    self._write(held)
        self._write(packet)

    def _write(self, packet: bytes) -> None:
        while True:
            try:
                os.write(self.fd, packet)
                return
            except BlockingIOError:  # a child, such as node, made the shared pipe non-blocking
                poller = select.poll()
                poller.register(self.fd, select.POLLOUT)
                poller.poll()


def _encode(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return text.encode("utf-8", "replace")


class Reader:
    """Parses whole reads of the pipe. A read that drains it never ends inside a packet."""

    def __init__(self, mark: bytes, max_payload: int) -> None:
        self._mark = mark
        self._max_payload = max_payload
        self._partial: dict[int, bytearray] = {}

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yield (kind, tag, body), with runs of text joined and fragments put together."""
        position = 0
        run: list[bytes] = []
        run_kind = run_tag = 0
        while position < len(data):
            found = data.find(self._mark, position)
            if found < 0 or found + _HEADER.size > len(data):
                found = len(data)
            if found > position:
                kind, flags, tag, body = RAW, 0, 0, data[position:found]
                position = found
            else:
                _, kind, flags, length, tag = _HEADER.unpack_from(data, found)
                position = found + _HEADER.size + length
                body = data[found + _HEADER.size : position]
            if run and (kind != run_kind or tag != run_tag):
                yield run_kind, run_tag, b"".join(run)
                run = []
            if kind <= STDERR:
                run.append(body)
                run_kind, run_tag = kind, tag
            elif kind <= RAW:
                yield kind, tag, body
            elif (whole := self._assemble(tag, flags, body)) is not None:
                yield kind, tag, whole
        if run:
            yield run_kind, run_tag, b"".join(run)

    def _assemble(self, tag: int, flags: int, body: bytes) -> bytes | None:
        if flags == _FIRST | _LAST:
            return body
        if flags & _FIRST:
            if len(self._partial) >= _MAX_PARTIAL:  # left by writers that died
                del self._partial[next(iter(self._partial))]
            self._partial[tag] = bytearray()
        partial = self._partial.get(tag)
        if partial is None:
            return None
        partial += body
        if len(partial) > self._max_payload:
            del self._partial[tag]
        elif flags & _LAST:
            return bytes(self._partial.pop(tag))
        return None
