"""A link stands in for each file or folder that a mirror lacks. This hides that it is a link.

Programs that walk a tree pass over links. So the supervisor has a call that would not follow such a
link follow it, and corrects its type in a folder's listing. Only `readlink` still tells.
"""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from collections.abc import Callable

from ..branching import calls
from ..tracing import call_paths, ptrace

MARK = "/."
"""What comes before the real path in a stand-in's target, to tell it from other links."""

_AT_SYMLINK_NOFOLLOW = 0x100
# name: (the argument with its folder, with its path, with its flags; the flag)
_NOT_FOLLOWING = {
    "newfstatat": (0, 1, 3, _AT_SYMLINK_NOFOLLOW),
    "statx": (0, 1, 2, _AT_SYMLINK_NOFOLLOW),
    "openat": (0, 1, 2, os.O_NOFOLLOW),
    "open": (None, 0, 1, os.O_NOFOLLOW),
    "lstat": (None, 0, 0, 0),
}
_ENTRY = struct.Struct("=16xHB5s")  # its size, its type and the start of its name
_NAME_AT = 19
_LINK = stat.S_IFLNK >> 12
_RED_ZONE = 128
_MAX_ENTERED = 100_000

After = Callable[[], None]
"""What is left to do when a call has been made."""


def rules(action: int) -> list[calls.Rule]:
    return [calls.Rule("getdents64", action)] + [
        calls.Rule(name, action, flags if flag else None, flag)
        for name, (_, _, flags, flag) in _NOT_FOLLOWING.items()
    ]


def target_of(path: str) -> str | None:
    """A link's target, or None for any other path."""
    try:
        return os.readlink(path)
    except OSError:
        return None


def unmarked(target: str) -> str:
    return target[len(MARK) :] if target.startswith(f"{MARK}/") else target


class StandIns:
    """Adjusts the calls of one trial. It runs in the supervisor."""

    def __init__(self, mirror: str) -> None:
        self._inside = f"{mirror}/"
        self._came_from: dict[tuple[int, str], str] = {}  # by a thread and a real folder

    def at_call(self, thread: int, name: str, arguments: list[int]) -> After | None:
        if name == "getdents64":
            folder = f"{call_paths.place(thread, arguments[0] & 0xFFFFFFFF)}/"
            if folder.startswith(self._inside):
                return lambda: self._correct_listing(thread, folder, arguments[1])
        elif name in _NOT_FOLLOWING:
            return self._follow(thread, name, arguments)
        return None

    def _real(self, path: str) -> tuple[str, int] | None:
        """The path and the mode of what a link stands in for, if it is to be shown so."""
        target = target_of(path) or ""
        if (real := unmarked(target)) == target or self._inside.startswith(f"{real}/"):
            return None  # a walk through the folder that holds the mirror would never end
        with contextlib.suppress(OSError):
            if not stat.S_ISLNK(mode := os.lstat(real).st_mode):
                return real, mode
        return None

    def _follow(self, thread: int, name: str, arguments: list[int]) -> After | None:
        at, place, flags, flag = _NOT_FOLLOWING[name]
        if flag and not arguments[flags] & flag:
            return None
        text = call_paths.text_at(thread, arguments[place])
        path = call_paths.absolute(thread, text, None if at is None else arguments[at])
        if text == ".." and name == "openat":
            back = self._came_from.get((thread, os.path.dirname(path)))
            return _redirect(thread, back) if back else None
        if not (found := self._real(path)):
            return None
        folder = os.path.realpath(os.path.dirname(path))
        if not f"{folder}/".startswith(self._inside):
            return None
        if name == "lstat":
            return _change(thread, ptrace.NUMBER, calls.number("stat") or 0)
        if name == "openat" and stat.S_ISDIR(found[1]) and len(self._came_from) < _MAX_ENTERED:
            self._came_from[thread, found[0]] = folder  # `find` leaves by "..", and checks it
        return _change(thread, ptrace.ARGUMENTS[flags], arguments[flags] & 0x7FFFFFFF & ~flag)

    def _correct_listing(self, thread: int, folder: str, address: int) -> None:
        if (size := ptrace.registers(thread)[ptrace.RESULT]) <= 0:
            return
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            data, at = os.pread(memory.fileno(), size, address), 0
        while at + _ENTRY.size <= len(data):
            length, kind, rest = _ENTRY.unpack_from(data, at)
            name = data[at + _NAME_AT : at + length].partition(b"\0")[0]
            if kind == _LINK and (found := self._real(folder + os.fsdecode(name))):
                word = _ENTRY.pack(length, found[1] >> 12, rest)[-8:]
                ptrace.write(thread, address + at + _ENTRY.size - 8, word)
            at += max(length, _ENTRY.size)


def _redirect(thread: int, path: str) -> After:
    """Have `openat` open this path, which is put in the unused part of the thread's stack."""
    text = os.fsencode(path)
    text += bytes(8 - len(text) % 8)
    address = ptrace.registers(thread)[ptrace.STACK] - _RED_ZONE - len(text)
    ptrace.write(thread, address, text)
    return _change(thread, ptrace.ARGUMENTS[1], address)


def _change(thread: int, register: int, value: int) -> After:
    """For one call only, since a program counts on a call to keep its registers."""

    def put(new: int) -> int:
        values = ptrace.registers(thread)
        old, values[register] = values[register], new
        ptrace.set_registers(thread, values)
        return old

    def restore() -> None:
        put(before)

    before = put(value)
    return restore
