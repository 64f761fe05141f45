"""The link's framing, shared by the host, the supervisor and the kernels.

A frame is a header (payload length, kernel id, kind) and a payload. A payload is one or more
length-prefixed parts: a JSON document, then binary buffers. A tunnel's payload is a stream's
number, an operation and its bytes.
"""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

CONTROL = 0  # between the host and the supervisor
MESSAGE = 1  # a Jupyter message
OUTPUT = 2  # a Jupyter message that counts towards the output limit
TUNNEL = 3  # part of a connection to the allow-list proxy

OPEN, DATA, ACK, END, CLOSE = range(5)  # ACK grants more of the window; END is a half close
TUNNEL_WINDOW = 256 * 1024
MAX_TUNNELS = 64

MIB = 1 << 20
MAX_REQUEST = 64 * MIB
FILE_CHUNK = MIB
CONTROL_FD = 3  # where a template finds its socket to the host
FIRST_FILE_FD = 100  # where a sandbox's command finds its plan's files, one after another
MAX_DATAGRAM = 128 * 1024  # between the host and a template
GREETING = b"\0kpool link\0"  # on standard output, where start-up code may have printed first
# The files of a cgroup that a supervisor reads, by version: (role, controller, name).
METERS = {
    1: (
        ("kills", "memory", "memory.oom_control"),
        ("refusals", "pids", "pids.events"),
        ("cpu_ns", "cpuacct", "cpuacct.usage"),
    ),
    2: (
        ("kills", "memory", "memory.events"),
        ("refusals", "pids", "pids.events"),
        ("cpu_us", "cpu", "cpu.stat"),
    ),
}

_HEADER = struct.Struct(">IHB")
_LENGTH = struct.Struct(">I")
_TUNNEL = struct.Struct(">IB")


class FrameError(ValueError):
    """The bytes are not a frame, or the frame is too large."""


class Frame(NamedTuple):
    kind: int
    kernel: int
    payload: bytes


def dump(document: Any) -> bytes:
    """JSON as valid UTF-8, whatever lone surrogates the document holds."""
    return json.dumps(document, ensure_ascii=False).encode("utf-8", "replace")


def join(document: bytes, buffers: Sequence[bytes] = ()) -> bytes:
    return b"".join(_LENGTH.pack(len(part)) + part for part in (document, *buffers))


def split(payload: bytes) -> tuple[bytes, list[bytes]]:
    parts = []
    position = 0
    while position < len(payload):
        start = position + _LENGTH.size
        if start > len(payload):
            raise FrameError("a frame ends inside a length")
        position = start + _LENGTH.unpack_from(payload, position)[0]
        if position > len(payload):
            raise FrameError("a part is longer than its frame")
        parts.append(payload[start:position])
        if len(parts) > 10_000:
            raise FrameError("a frame has more than 10,000 parts")
    if not parts:
        raise FrameError("a frame is empty")
    return parts[0], parts[1:]


def load(payload: bytes) -> tuple[Any, list[bytes]]:
    """Parse a payload from the host. The host parses what it receives more strictly."""
    document, buffers = split(payload)
    return json.loads(document), buffers


def tunnel(number: int, op: int, data: bytes = b"") -> bytes:
    return _TUNNEL.pack(number, op) + data


def untunnel(payload: bytes) -> tuple[int, int, bytes]:
    if len(payload) < _TUNNEL.size or payload[_TUNNEL.size - 1] > CLOSE:
        raise FrameError("a tunnel's frame has no known operation")
    number, op = _TUNNEL.unpack_from(payload)
    return number, op, payload[_TUNNEL.size :]


def encode(kind: int, kernel: int, payload: bytes) -> bytes:
    return _HEADER.pack(len(payload), kernel, kind) + payload


def control(document: Any) -> bytes:
    """A whole frame, for an order or an event that names no kernel."""
    return encode(CONTROL, 0, join(dump(document)))


class Decoder:
    """Cuts a byte stream into frames, and refuses an oversized one by its header alone."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        buffer = self._buffer
        buffer += data
        frames = []
        position = 0
        while len(buffer) - position >= _HEADER.size:
            length, kernel, kind = _HEADER.unpack_from(buffer, position)
            if kind > TUNNEL:
                raise FrameError(f"a frame has the unknown kind {kind}")
            if length > self._max_payload:
                raise FrameError(f"a frame of {length} bytes is over {self._max_payload}")
            start = position + _HEADER.size
            if start + length > len(buffer):
                break
            position = start + length
            frames.append(Frame(kind, kernel, bytes(buffer[start:position])))
        del buffer[:position]
        return frames


class Outbox:
    """Bytes on their way to a descriptor that must never block the writer."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.pending = bytearray()
        self.broken = False

    def flush(self) -> None:
        try:
            while self.pending:
                del self.pending[: os.write(self.fd, self.pending)]
        except BlockingIOError:
            pass
        except OSError:  # the reader is gone
            self.broken = True
            self.pending.clear()
