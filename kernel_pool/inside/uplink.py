"""The supervisor's end of the link."""

from __future__ import annotations

import contextlib
import mmap
import os

from . import protocol


def report_failure(link: int, problem: object) -> None:
    """Tell the host why it has no supervisor."""
    with contextlib.suppress(OSError):
        os.write(link, protocol.control(protocol.Exited("lost", log=str(problem))))


class Uplink(protocol.Outbox):
    def __init__(self, from_host: int, to_host: int) -> None:
        """The two descriptors may be one."""
        super().__init__(to_host)
        os.set_blocking(from_host, False)
        self.from_host = from_host
        self.held_until = 0.0
        """A quick cell's messages reach the host together, so that it wakes once."""
        self._decoder = protocol.Decoder(protocol.MAX_REQUEST)
        # As large as a pipe can be, and private: shared, a kernel could write to it.
        self._scratch = mmap.mmap(-1, protocol.MIB, flags=mmap.MAP_PRIVATE)

    def receive(self) -> list[protocol.Frame] | None:
        """None when the host has closed the link."""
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
        """In a fork."""
        for fd in {self.from_host, self.fd}:
            os.close(fd)
