"""Lets a traced Python import installed packages without stopping for the supervisor.

Six calls for each module would double the time of an import. A filter cannot read a path, but it
can see a folder's descriptor, which Linux ignores beside an absolute path. So that is the pass.
A listing passes by the size of its buffer.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import importlib.machinery
import importlib.metadata
import os
import posix
import stat
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .. import linux
from ..branching import calls
from ..noticing.wrapping import wrap

PASS, LISTING_PASS = 0x7FFFFFF0, 32_749
_SIZE_OF_ENTRY, _NAME_AT = struct.Struct("=16xH"), 19

listeners: list[Callable[[str], None]] = []
"""Each is called with the paths that the supervisor is not shown."""


@functools.cache
def hasten() -> None:
    """Call this in the kernel."""
    wrap(sys.modules["_frozen_importlib_external"], "_path_stat", _status)
    wrap(importlib.machinery.SourceFileLoader, "get_data", _read)
    wrap(importlib.machinery.FileFinder, "_fill_cache", _list)
    wrap(importlib.metadata.PathDistribution, "read_text", _read_metadata)


def _status(real: Any, path: str) -> os.stat_result:
    return _status_if_installed(path) or real(path)


def _read(real: Any, loader: Any, path: str) -> bytes:
    return _content(path, info) if (info := _status_if_installed(path)) else real(loader, path)


def _read_metadata(real: Any, package: Any, filename: Any) -> str | None:
    """A search for entry points tries one file of every installed package."""
    if filename == "entry_points.txt":
        try:
            if info := _status_if_installed(path := f"{package._path}/{filename}"):
                return _content(path, info).decode()
        except FileNotFoundError:
            return None
        except OSError:
            pass
    return real(package, filename)


def _list(real: Any, finder: Any) -> None:
    if _is_installed(finder.path) and not finder.path.endswith("-packages"):
        with contextlib.suppress(OSError):
            finder._path_cache = {*_names_in(finder.path)}
            return
    real(finder)


def _names_in(folder: str) -> Iterator[str]:
    buffer = ctypes.create_string_buffer(LISTING_PASS)
    fd = posix.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=PASS)
    try:
        while size := linux.call("syscall", calls.number("getdents64"), fd, buffer, LISTING_PASS):
            data, at = buffer.raw, 0
            while at < size:
                yield os.fsdecode(data[at + _NAME_AT : data.index(0, at + _NAME_AT)])
                at += _SIZE_OF_ENTRY.unpack_from(data, at)[0]
    finally:
        os.close(fd)


def _content(path: str, info: os.stat_result) -> bytes:
    fd, parts = posix.open(path, os.O_RDONLY, dir_fd=PASS), []
    try:
        while data := os.read(fd, info.st_size + 1):
            parts.append(data)
    finally:
        os.close(fd)
    return b"".join(parts)


def _status_if_installed(path: object) -> os.stat_result | None:
    if not (isinstance(path, str) and _is_installed(path.rpartition("/")[0])):
        return None
    info = posix.lstat(path, dir_fd=PASS)  # a notebook's kernel wraps those of `os`
    if stat.S_ISLNK(info.st_mode):
        return None
    for each in listeners:
        each(path)
    return info


@functools.cache
def _is_installed(folder: str) -> bool:
    """Whether it is in an environment that the kernel cannot change, with no link on the way."""
    above, _, name = folder.rpartition("/")
    if above in (sys.prefix, sys.base_prefix) and name == "lib":
        return _is_read_only(folder)
    if name.endswith("-packages") and not _is_read_only(folder):
        return False
    with contextlib.suppress(OSError):
        if above and name != ".." and _is_installed(above):
            return stat.S_ISDIR(os.lstat(folder, dir_fd=PASS).st_mode)
    return False


def _is_read_only(folder: str) -> bool:
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError as error:
        return error.errno in (errno.EROFS, errno.EACCES)
    return False
