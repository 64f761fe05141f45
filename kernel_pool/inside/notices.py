"""System calls that a seccomp filter holds until the supervisor has looked at them."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
import time
from collections.abc import Callable

from . import linux

_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTICE, _REPLY = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_CONTINUE = _SAME_CORE = _SET_FILTER = 1
_NEW_LISTENER, _WAIT_KILLABLE = 8, 32
_TURN = 0.005

AT_FDCWD = -100


def install(seccomp: int, program: bytes, channel: socket.socket) -> None:
    """Load a filter, and send its listener to the supervisor. `seccomp` is that call's number."""
    code = ctypes.create_string_buffer(program)
    descriptor = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    try:
        fd = linux.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, descriptor)
    except OSError:
        fd = linux.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER, descriptor)
    socket.send_fds(channel, [b"."], [fd])
    os.close(fd)


class Listener:
    def __init__(
        self, fd: int, decide: Callable[[int, int, list[int]], int], blind: Callable[[], int]
    ) -> None:
        """`decide(thread, call, arguments)` returns an errno, or 0 to let the call go on. If it
        raises OSError though the caller is still there, `blind` decides.
        """
        self.fd: int | None = fd
        self._decide, self._blind = decide, blind
        self._answered, self._lowest, self._highest = 0, 1 << 64, -1
        with contextlib.suppress(OSError):  # from Linux 6.6
            fcntl.ioctl(fd, _SET_FLAGS, _SAME_CORE)

    @property
    def lost_a_call(self) -> bool:
        """A signal ends the wait of a held call, which fails with EINTR unless the handler restarts
        calls. Nothing can prevent that, but Linux numbers the calls, so it leaves a gap.
        """
        return self._highest - self._lowest >= self._answered

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
        self.fd = None

    def serve(self) -> None:
        """Calls come in bursts, so stay for a moment. It closes once the filter has no user."""
        assert self.fd is not None
        waits = select.poll()
        waits.register(self.fd, select.POLLIN)
        until = time.monotonic() + _TURN
        while time.monotonic() < until and (ready := waits.poll(1)):
            if not ready[0][1] & select.POLLIN:
                self.close()
                return
            notice = bytearray(_NOTICE.size)
            with contextlib.suppress(OSError):  # the caller was killed or interrupted
                fcntl.ioctl(self.fd, _RECEIVE, notice)
                number, thread, _, call, _, _, *arguments = _NOTICE.unpack(notice)
                self._lowest, self._highest = min(self._lowest, number), max(self._highest, number)
                try:
                    error = self._decide(thread, call, arguments)
                except OSError:
                    fcntl.ioctl(self.fd, _IS_VALID, struct.pack("=Q", number))
                    error = self._blind()
                fcntl.ioctl(self.fd, _SEND, _REPLY.pack(number, 0, -error, _CONTINUE * (not error)))
                self._answered += 1


def absolute(thread: int, text: str, folder: int | None) -> str:
    """A call's path, from the argument that holds its folder. Empty if it names no file."""
    if text.startswith("/"):
        return text
    fd = AT_FDCWD if folder is None else ctypes.c_int(folder).value
    if not (base := place(thread, fd)) or (not text and fd == AT_FDCWD):
        return ""
    return f"{base}/{text}"


def place(thread: int, fd: int) -> str:
    """Empty for a descriptor that is closed, or is of no file."""
    try:
        path = os.readlink(f"/proc/{thread}/{'cwd' if fd == AT_FDCWD else f'fd/{fd}'}")
    except FileNotFoundError:
        return ""
    return path if path.startswith("/") else ""


def text_at(thread: int, address: int, in_socket_address: bool = False) -> str:
    if not 0 < address < 1 << 63:
        return ""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        data = os.pread(memory, 256, address)
        data = data if b"\0" in data else os.pread(memory, 4096, address)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return ""  # a bad address, at which the call will fail too
    finally:
        os.close(memory)
    if in_socket_address:
        data = data[2:110] if data[:2] == struct.pack("=H", socket.AF_UNIX) else b""
    return os.fsdecode(data.partition(b"\0")[0])
