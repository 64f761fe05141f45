"""Hears from inotify which private files have changed, so that a snapshot need not look at all.

Times alone would not do: a write through a mapping need not change a file's. Where inotify fails or
drops events, everything counts as changed, and contents are compared.
"""

from __future__ import annotations

import contextlib
import os
import struct

from .. import linux
from ..supervisor.tasks import Fds
from .snapshots import ALL, Changed

_MODIFIED, _ATTRIBUTES, _CLOSED_AFTER_WRITING, _MOVED, _MADE, _DELETED = 2, 4, 8, 0xC0, 0x100, 0x200
_GONE_ITSELF, _OVERFLOW, _IGNORED, _IS_FOLDER = 0xC00, 0x4000, 0x8000, 0x40000000
_ONLY_A_FOLDER = 0x1000000 | 0x2000000  # and no link to one
_EVENTS = _MODIFIED | _ATTRIBUTES | _CLOSED_AFTER_WRITING | _MOVED | _MADE | _DELETED | _GONE_ITSELF
_EVENT = struct.Struct("iIII")


class Changes:
    """What has changed in one set of private folders."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._changed: Changed = ALL
        self._since_outline: Changed = ALL
        self._unwatched: set[tuple[str, ...]] = set()

    @property
    def are_none(self) -> bool:
        if self._changed is None:
            self._watcher.listen()
        return self._changed is None

    def take(self, for_outline: bool = False) -> Changed:
        """All since the last call of the same kind."""
        self._watcher.listen()
        if for_outline:
            changed, self._since_outline = self._since_outline, None
        else:
            changed, self._changed = self._changed, None
        for names in self._unwatched:
            self.note(names, ALL)
        return changed

    def watch(self, path: str, names: tuple[str, ...]) -> None:
        if self._watcher.add(path, self, names):
            self._unwatched.discard(names)
        else:
            self._unwatched.add(names)
            self.note(names, ALL)

    def note(self, names: tuple[str, ...], change: Changed) -> None:
        """Count a path as changed: all below it, or with `{}` only its mode and time."""
        self._changed = _with(self._changed, names, change)
        self._since_outline = _with(self._since_outline, names, change)


class Watcher:
    """One inotify descriptor for a whole sandbox, since a user may have only about a hundred."""

    def __init__(self) -> None:
        self._fd: int | None = None
        self._watched: dict[int, tuple[Changes, tuple[str, ...]]] = {}

    def add(self, path: str, changes: Changes, names: tuple[str, ...]) -> bool:
        try:
            if self._fd is None:
                self._fd = Fds().add(linux.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC))
            mask = _EVENTS | _ONLY_A_FOLDER
            number = linux.call("inotify_add_watch", self._fd, os.fsencode(path), mask)
        except OSError:
            return False
        self._watched[number] = changes, names
        return True

    def listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(64 if self._fd is not None else 0):  # a child may write without end
                self._take(os.read(self._fd or 0, 1 << 16))
            self._give_up()

    def _take(self, data: bytes) -> None:
        at = 0
        while at < len(data):
            number, mask, _, size = _EVENT.unpack_from(data, at)
            at += _EVENT.size + size
            name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
            if mask & _OVERFLOW:
                self._give_up()
            elif mask & _IGNORED:
                self._watched.pop(number, None)
            elif found := self._watched.get(number):
                changes, names = found
                is_shallow = mask == _ATTRIBUTES | _IS_FOLDER
                changes.note((*names, name) if name else names, {} if is_shallow else ALL)

    def _give_up(self) -> None:
        for changes, _ in self._watched.values():
            changes.note((), ALL)


def _with(changed: Changed, names: tuple[str, ...], change: Changed) -> Changed:
    if changed is ALL:
        return ALL
    if not names:
        return change or changed or {}
    changed = changed or {}
    changed[names[0]] = _with(changed.get(names[0]), names[1:], change)
    return changed
