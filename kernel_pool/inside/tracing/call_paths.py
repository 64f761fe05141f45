"""Reads the path that a held system call names, from the caller's memory and descriptors."""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import sys

AT_FDCWD = -100


def absolute(thread: int, text: str, folder: int | None) -> str:
    """A call's path, from the argument that holds its folder. Empty if it names no file."""
    if text.startswith("/"):
        return text
    fd = AT_FDCWD if folder is None else ctypes.c_int(folder).value
    if not (base := place(thread, fd)) or (not text and fd == AT_FDCWD):
        return ""
    return f"{base}/{text}"


def place(thread: int, fd: int) -> str:
    """The path of a thread's descriptor. Empty if that is closed, or is no file."""
    try:
        path = os.readlink(f"/proc/{thread}/{'cwd' if fd == AT_FDCWD else f'fd/{fd}'}")
    except FileNotFoundError:
        return ""
    return path if path.startswith("/") else ""


def text_at(thread: int, address: int) -> str:
    return os.fsdecode(_bytes_at(thread, address).partition(b"\0")[0])


def socket_at(thread: int, address: int) -> str | None:
    """The path in a socket's address, if it has one. None for an internet address."""
    data = _bytes_at(thread, address)
    family = int.from_bytes(data[:2], sys.byteorder)
    if family in (socket.AF_INET, socket.AF_INET6):
        return None
    return os.fsdecode(data[2:110].partition(b"\0")[0]) if family == socket.AF_UNIX else ""


def _bytes_at(thread: int, address: int) -> bytes:
    if not 0 < address < 1 << 63:
        return b""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        data = os.pread(memory, 256, address)
        return data if b"\0" in data else os.pread(memory, 4096, address)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return b""  # a bad address, at which the call will fail too
    finally:
        os.close(memory)
