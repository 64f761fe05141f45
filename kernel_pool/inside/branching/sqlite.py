"""Tells SQLite that a database's file is a copy, and has not been moved.

SQLite notes each file's device and inode. If the path later leads to another, it refuses to write.
It keeps those notes in one list, whose newest entry any new connection leads to.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Sequence

_OLDEST = 3_025_000  # the first version with this layout of `unixInodeInfo`
_ENTRY = struct.Struct("QQ48xPP")  # the device, the inode, the next entry and the one before
_READ_ONLY, _FILE_POINTER = 1, 7


def follow_copies(inodes: Sequence[Sequence[int]]) -> None:
    """Each of `inodes` is a file's old device and inode, and then its new ones."""
    changed = {(*each[:2],): each[2:] for each in inodes if each[:2] != each[2:]}
    if not (changed and (module := sys.modules.get("_sqlite3"))):
        return
    with contextlib.suppress(AttributeError, OSError):  # a build that hides SQLite's functions
        library = ctypes.PyDLL(getattr(module, "__file__", None))
        if library.sqlite3_libversion_number() >= _OLDEST:
            database, file = ctypes.c_void_p(), ctypes.POINTER(ctypes.c_size_t)()
            library.sqlite3_open_v2(os.devnull.encode(), ctypes.byref(database), _READ_ONLY, None)
            try:
                library.sqlite3_file_control(database, None, _FILE_POINTER, ctypes.byref(file))
                _rewrite(file[2] if file and file[0] else 0, changed)
            finally:
                library.sqlite3_close(database)


def _rewrite(entry: int, changed: dict[tuple[int, ...], Sequence[int]]) -> None:
    before = 0
    with open("/proc/self/mem", "rb", 0) as memory:  # a wrong address then raises, and is no crash
        while entry:
            device, inode, after, back = _ENTRY.unpack(
                os.pread(memory.fileno(), _ENTRY.size, entry)
            )
            if back != before:
                return
            if new := changed.get((device, inode)):
                ctypes.memmove(entry, struct.pack("QQ", *new), 16)
            before, entry = entry, after
