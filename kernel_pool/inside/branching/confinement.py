"""Keeps a kernel from changing its sandbox's files: for good, or until it has won a race."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import shutil
import socket
import sys
import tempfile
from typing import Any

from .. import landlock, linux
from . import Refused, calls, descriptors, guard, libraries, mappings
from .descriptors import Descriptor
from .mappings import Mapping
from .mirror import Mirror

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/ptmx", "/dev/pts")
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)  # as `chattr` does

_read_only = False  # each fork inherits that, and Landlock stacks only 16 layers


def confine_new(order: dict[str, Any], channel: socket.socket) -> Trial | None:
    """For a kernel that has inherited nothing."""
    try:
        return confine(order, channel, [], [])
    except (Refused, OSError) as error:
        os.write(2, str(error).encode(errors="replace"))
        os._exit(1)


def confine(
    order: dict[str, Any], channel: socket.socket, files: list[Descriptor], shared: list[Mapping]
) -> Trial | None:
    """`files` and `shared` are what this process has inherited. It must have one thread."""
    if order.get("read_only") and not _read_only:
        _forbid_writes(order["area"], files, shared)
    return Trial(order, channel, files, shared) if order.get("trial") else None


def _forbid_writes(area: str, files: list[Descriptor], shared: list[Mapping]) -> None:
    global _read_only
    if not (abi := landlock.abi_version()):
        raise Refused(
            "a read-only branch needs Landlock, which this sandbox's kernel lacks; "
            "use Linux 5.13 or later without gVisor, or fork without read_only"
        )
    denied = calls.failing(errno.EROFS)
    labels = (name for name, (*_, uses) in calls.CALLS.items() if uses and uses[0].kind == "label")
    rules = [calls.Rule(name, denied) for name in labels]
    rules += [calls.Rule("ioctl", denied, 1, equals=request) for request in _SET_FILE_FLAGS]
    if abi < landlock.TRUNCATION:
        rules.append(calls.Rule("truncate", denied))
        for name, flags in calls.OPEN_FLAGS.items():
            rules.append(calls.Rule(name, denied, flags, os.O_ACCMODE | os.O_TRUNC, os.O_TRUNC))
    program = calls.program(rules)
    for each in files:
        if each.writes:
            each.protect()
    mappings.make_private(shared)
    os.makedirs(f"{area}/tmp", 0o700, exist_ok=True)
    os.environ["TMPDIR"], tempfile.tempdir = f"{area}/tmp", None
    sys.dont_write_bytecode = True
    linux.forbid_new_privileges()
    writable = ((path, landlock.WRITE) for path in (area, *_DEVICES))
    landlock.restrict_files(abi, [("/", landlock.READ), *writable])
    linux.load_seccomp(program)
    _read_only = True


class Trial:
    """A path of a race, or code on trial. It works in a mirror of the current folder."""

    def __init__(
        self,
        order: dict[str, Any],
        channel: socket.socket,
        files: list[Descriptor],
        shared: list[Mapping],
    ) -> None:
        os.makedirs(order["scratch"], 0o700, exist_ok=True)
        folder = os.getcwd()
        self._mirror = mirror = Mirror(order["mirror"], folder, order.get("needed", ()))
        self._spooled: list[tuple[Descriptor, str]] = []
        self._protected: list[tuple[Descriptor, tuple[int, int]]] = []
        # These have the parent's offsets, which must not stay behind what a winner has added.
        self._logs = [os.dup(each.fd) for each in files if each.only_writes]
        for each in files:
            if copy := mirror.copy_of(each.path):
                each.reopen(copy)
            elif each.only_writes:  # such as a log
                fd, spool = tempfile.mkstemp(dir=order["scratch"])
                each.replace(fd)
                os.close(fd)
                self._spooled.append((each, spool))
            elif each.writes:
                each.protect()
                self._protected.append((each, descriptors.identity(each.fd)))
        self._private = mappings.make_private(shared)
        _move(mirror.root + folder)
        linux.forbid_new_privileges()
        if order["trial"] == "offline":
            rule = calls.Rule("connect", calls.failing(errno.ENETUNREACH))
            linux.load_seccomp(calls.program([rule]))
        guard.install(channel)

    def keep(self, folder: str) -> str:
        """It has won, and is free. Returns the real place of `folder`, its current one."""
        mirror = self._mirror
        libraries.flush_files()
        mirror.apply()
        now = {each.fd: each for each in descriptors.listing()}
        for each, spool in self._spooled:
            with (
                contextlib.suppress(FileNotFoundError),
                open(spool, "rb") as source,
                open(os.open(each.path, each.flags), "wb") as target,
            ):
                target.seek(0, os.SEEK_END)
                shutil.copyfileobj(source, target)
                target.flush()
                if each.fd in now and now[each.fd].path == spool:
                    each.replace(target.fileno())
        for fd in self._logs:
            with contextlib.suppress(OSError):
                os.lseek(fd, 0, os.SEEK_END)
                os.close(fd)
        for each, identity in self._protected:
            if each.fd in now and now[each.fd].identity == identity:
                now[each.fd].reopen(flags=each.flags)
        for each in now.values():
            if original := mirror.original_of(each.path):
                with contextlib.suppress(OSError):  # it was deleted
                    each.reopen(original)
        maps = mappings.read_maps() if self._private else b""
        for mapping in self._private:
            if mapping.is_still_there(maps):
                mapping.write_back()
        for mapping in mappings.shared():
            if not mapping.is_memory and (original := mirror.original_of(mapping.path)):
                mapping.remap(original, mmap.MAP_SHARED)
        _move(folder := mirror.original_of(folder) or folder)
        mirror.dissolve()
        return folder


def _move(folder: str) -> None:
    os.chdir(folder)
    os.environ["PWD"] = folder
