"""A trial's files: it works on private copies, which can be compared, kept or set aside."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import mmap
import os
import shutil
import socket
import stat
import tempfile
from typing import Any

from .. import linux
from ..branching import Refused, calls, descriptors, libraries, mappings
from ..branching.descriptors import Descriptor
from ..branching.mappings import Mapping
from ..protocol import Change, Changes, ListChanges, Setup, TrialOrder
from . import guard, stand_ins
from .mirror import Mirror


class Trial:
    """Moves this kernel, with its open files and mappings, into a mirror of its current folder."""

    def __init__(
        self,
        setup: Setup,
        channel: socket.socket,
        files: list[Descriptor],
        shared: list[Mapping],
    ) -> None:
        os.makedirs(setup.scratch, 0o700, exist_ok=True)
        folder, self._scratch = os.getcwd(), setup.scratch
        self._changes: dict[str, Change] = {}
        self._locked: list[Descriptor] | None = None
        self._mirror = mirror = Mirror(setup.mirror, folder, setup.options.needed)
        self._spooled: list[tuple[Descriptor, str]] = []
        self._protected: list[tuple[Descriptor, tuple[int, int]]] = []
        # These have the parent's offsets, which must not stay behind what a winner has added.
        self._logs = [os.dup(each.fd) for each in files if each.only_writes]
        self._copied_logs: list[tuple[Descriptor, int]] = []  # each with its size
        for each in files:
            if copy := mirror.copy_of(each.path):
                each.reopen(copy)
                if each.only_writes:
                    self._copied_logs.append((each, os.path.getsize(copy)))
            elif each.only_writes:  # such as a log
                self._spool(each)
            elif each.writes:
                each.protect()
                self._protected.append((each, descriptors.identity(each.fd)))
        self._private = mappings.make_private(shared)
        for each in files:
            if mirror.copy_of(each.path):
                each.lock_again()
        _move(mirror.root + folder)
        linux.forbid_new_privileges()
        if setup.options.trial == "offline":
            rule = calls.Rule("connect", calls.failing(errno.ENETUNREACH))
            linux.load_seccomp(calls.program([rule]))
        if not guard.install(channel) and (left_out := mirror.left_out()):
            raise Refused(
                f"{_printable(left_out[0])} does not fit in a candidate's copy of the current "
                "folder, and with ptrace denied here a search of the folder would miss it; "
                "change to a smaller folder first, or run the candidates on forks"
            )

    def answer(self, order: TrialOrder) -> Any:
        """List its changes or set them aside, for a race that keeps several trials' files."""
        if isinstance(order, ListChanges):
            self._list_changes(**json.loads(order.doings))
            changes = self._changes.items()
            listed = [(_printable(path), _with_digest(change)) for path, change in changes]
            return Changes(_printable(self._mirror.folder), listed)
        self._set_aside(f"{self._mirror.folder}/{order.folder}")
        return None

    def keep(self, folder: str) -> str:
        """Apply the changes to the real files, and leave the mirror. The guard must have let go.

        Returns the real path of `folder`, which is the kernel's current folder.
        """
        mirror = self._mirror
        locked = self._settle()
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
        for mapping in self._mapped():
            mapping.write_to(mapping.path)
            mapping.remap(mapping.path, mmap.MAP_SHARED)
        for mapping in mappings.shared():
            if not mapping.is_memory and (original := mirror.original_of(mapping.path)):
                mapping.remap(original, mmap.MAP_SHARED)
        _move(folder := mirror.original_of(folder) or folder)
        mirror.dissolve()
        for each in locked:  # or another program would remove SQLite's log from under us
            each.lock_again()
        return folder

    def _settle(self) -> list[Descriptor]:
        """Flush the open copies, and return them with their locks, which reading a copy drops."""
        if self._locked is None:
            libraries.flush_files()
            copies = (each for each in descriptors.listing() if self._mirror.original_of(each.path))
            self._locked = [each for each in copies if each.is_file]
            for each in self._locked:
                each.note_locks()
        return self._locked

    def _spool(self, log: Descriptor, start: bytes = b"", is_open: bool = True) -> None:
        """Collect what is written to a log from now on, for `keep` to add to the real file."""
        fd, spool = tempfile.mkstemp(dir=self._scratch)
        with open(fd, "wb") as file:
            file.write(start)
            if is_open:
                log.replace(fd)
        self._spooled.append((log, spool))

    def _list_changes(self, made: list[str], appended: list[str]) -> None:
        mirror, changes = self._mirror, self._changes
        still_open = {each.fd: mirror.original_of(each.path) for each in self._settle()}
        for log, size in {each[0].path: each for each in self._copied_logs}.values():
            if added := _added_to(log.path, mirror.root + log.path, size):
                mirror.note(log.path)
                self._spool(log, added, still_open.get(log.fd) == log.path)
        for log, spool in self._spooled:
            if os.path.getsize(spool):
                changes[log.path] = Change("log", spool)
        changes.update({path: _change(path) for path in made if os.path.lexists(path)})
        gone, changed = mirror.changes()
        changes.update({path: Change("gone") for path, _ in gone})
        for path, _ in changed:
            change = _change(mirror.root + path)
            if change.kind == "link":
                change = change._replace(value=mirror.original_of(change.value) or change.value)
            changes[path] = change
        for path in appended:
            if path in changes and changes[path].kind == "file":
                changes[path] = changes[path]._replace(kind="added")
        for mapping in self._mapped():
            digest = hashlib.sha256()
            for at, data in mapping.differences():
                digest.update(b"%d " % at + data)
            if digest.digest() != hashlib.sha256().digest():
                before = changes.get(mapping.path, Change("mapped")).value
                changes[mapping.path] = Change("mapped", before + digest.hexdigest())

    def _set_aside(self, folder: str) -> None:
        """Put its version of each file that it changed in `folder`, and nowhere else."""
        for path, change in sorted(self._changes.items(), reverse=True):
            short = self._short(path)
            place = f"{folder}/outside{short}" if short.startswith("/") else f"{folder}/{short}"
            copy = self._mirror.root + path
            is_real = not os.path.lexists(copy) or change.value == path
            if change.kind == "folder" and is_real:
                with contextlib.suppress(OSError):  # another's files are in it
                    os.rmdir(path)
            if change.kind in ("gone", "folder"):
                continue
            os.makedirs(os.path.dirname(place), exist_ok=True)
            if change.kind == "mapped":
                shutil.copyfile(path if is_real else copy, place)
                for mapping in self._mapped():
                    if mapping.path == path:
                        mapping.write_to(place)
            else:
                shutil.move(
                    change.value if change.kind == "log" else path if is_real else copy, place
                )

    def _mapped(self) -> list[Mapping]:
        """The inherited mappings that were made private, and that it still has."""
        maps = mappings.read_maps() if self._private else b""
        return [each for each in self._private if each.is_still_there(maps)]

    def _short(self, path: str) -> str:
        return path.removeprefix(f"{self._mirror.folder}/")


def _change(path: str) -> Change:
    if target := stand_ins.target_of(path):
        return Change("link", stand_ins.unmarked(target))
    mode = os.lstat(path).st_mode
    return Change("folder", "", mode) if stat.S_ISDIR(mode) else Change("file", path, mode)


def _with_digest(change: Change) -> Change:
    """The change, with a digest in place of the name of the file that has its content."""
    if change.kind != "file":
        return change._replace(value=_printable(change.value))
    digest = hashlib.sha256()
    if stat.S_ISREG(change.mode):
        with open(change.value, "rb") as file:
            while data := file.read(1 << 20):
                digest.update(data)
    return change._replace(value=digest.hexdigest())


def _added_to(real: str, copy: str, size: int) -> bytes:
    """The end of a copy whose first `size` bytes are still those of the real file."""
    with contextlib.suppress(OSError), open(real, "rb") as one, open(copy, "rb") as other:
        if one.read(size) == other.read(size):
            return other.read()
    return b""


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _move(folder: str) -> None:
    os.chdir(folder)
    os.environ["PWD"] = folder
