"""Leads each system call of a traced trial to its mirror, wherever that differs from real files.

The trial and its children keep their real paths. An overlay mount would do the same, but most
sandboxes cannot mount, and Linux refuses one on a folder that holds a read-only `.git`.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import itertools
import os
import re
import socket
import stat
import struct
from typing import NamedTuple

from .. import processes
from ..branching import calls, mappings
from ..branching.descriptors import NAMELESS, Identity, identity
from ..tracing import call_paths
from ..tracing.stopped_call import StoppedCall
from . import imports
from .mirror import Mirror, Place, failure

_NO_FOLLOW, _FOLLOW, _REMOVE_FOLDER, _KEEP_TARGET, _EXCHANGE = 0x100, 0x400, 0x200, 1, 2
_FLAGS = {"newfstatat": 3, "statx": 2, "faccessat2": 3, "fchownat": 4, "utimensat": 3}
_FLAGS.update(fchmodat2=3, execveat=4, setxattrat=2, removexattrat=2, file_setattr=4)
_STATUS = {"stat": 1, "lstat": 1, "fstat": 1, "newfstatat": 2, "statx": 4}  # where it is written
_OF_NAMES = ("make", "remove", "replace")
_ENTRY = struct.Struct("=QqHB")  # of a listing: its inode, the next position, its size, its type
_FIRST_POSITION, _POSITIONS, _MAX_LISTINGS = 1 << 40, 1 << 24, 256
_UNIX, _MAX_ADDRESS = struct.pack("=H", socket.AF_UNIX), 110


def rules(action: int) -> list[calls.Rule]:
    named = [name for name, (_, _, uses) in calls.CALLS.items() if uses]
    stopped = (*named, "getdents64", "getcwd", "bind", "connect")
    passed = (calls.Rule(e, calls.ALLOW, 0, equals=imports.PASS) for e in ("newfstatat", "openat"))
    return [*passed, *(calls.Rule(name, action) for name in stopped)]


class _Named(NamedTuple):
    """One of a call's paths."""

    place: Place
    text: str
    is_plain: bool
    """Linux would find the place from that text."""


class Redirects:
    def __init__(self, mirror: Mirror, pid: int) -> None:
        """`pid` is the trial's kernel."""
        self._mirror, self._pid = mirror, pid
        self._listings: dict[int, list[tuple[str, int, int]]] = {}
        self._numbers = itertools.cycle(range(1, 1 << 16))

    def at_call(self, call: StoppedCall) -> None:
        """Change the call or answer it. Raises the OSError with which it is to fail."""
        if call.name == "getdents64":
            self._list(call)
        elif call.name == "getcwd":
            self._tell_folder(call)
        elif call.name in ("bind", "connect"):
            self._lead_socket(call)
        elif uses := calls.CALLS[call.name][2]:
            self._lead_paths(call, uses)

    def _lead_paths(self, call: StoppedCall, uses: list[calls.Use]) -> None:
        found = [self._find(call, use) for use in uses]  # both, before either is placed
        if uses[0].kind == "remove" and not all(found):
            return  # it fails
        if uses[0].kind == "remove" and self._rename_or_remove(call, [*filter(None, found)]):
            call.answer(0)
            return
        paths = [each and self._lead(call, use, each) for use, each in zip(uses, found)]
        for use, each, path in zip(uses, found, paths):
            if not (each and path and use.path is not None):
                continue
            if not (each.is_plain and path == (each.place.path or "/")):
                call.set(use.path, os.fsencode(path + "/" * each.text.endswith("/")))

    def _find(self, call: StoppedCall, use: calls.Use) -> _Named | None:
        """None if the call can be left to find this by itself."""
        thread, arguments = call.thread, call.arguments
        text = "" if use.path is None else call_paths.text_at(thread, arguments[use.path])
        fd = (
            call_paths.AT_FDCWD if use.folder is None else ctypes.c_int(arguments[use.folder]).value
        )
        if not text:
            return None if fd == call_paths.AT_FDCWD else self._find_open(call, use, fd)
        if use.kind in _OF_NAMES and text.rstrip("/").rpartition("/")[2] in ("", ".", ".."):
            return None  # it fails
        follows = _follows(call, use) or (text.endswith("/") and use.kind not in _OF_NAMES)
        return self._follow(thread, fd, text, follows)

    def _follow(self, thread: int, fd: int, text: str, follows: bool) -> _Named | None:
        base = folder = ""
        if not text.startswith("/"):
            if not (base := call_paths.place(thread, fd)):
                return None
            folder = self._mirror.name_of(base)
        place, is_plain = self._mirror.find(f"{folder}/{text}", follows, thread)
        return place and _Named(place, text, is_plain and folder == base)

    def _find_open(self, call: StoppedCall, use: calls.Use, fd: int) -> _Named | None:
        """For a call about a descriptor. One of a copy already leads to the right place."""
        path = call_paths.place(call.thread, fd)
        if self._mirror.original_of(path) is not None:
            self._show_identity(call)
        elif path and use.kind != "look" and not path.endswith(NAMELESS):
            name = self._mirror.name_of(path)
            with contextlib.suppress(FileNotFoundError):
                if (place := self._mirror.place_of(name, False)).mode:
                    return _Named(place, "", name == path)
            raise failure(errno.ENOENT)
        return None

    def _lead(self, call: StoppedCall, use: calls.Use, named: _Named) -> str:
        """The path at which Linux is to do what the call asks."""
        mirror, flags = self._mirror, _open_flags(call)
        if use.kind in ("remove", "replace") and not flags:
            return mirror.shown(named.place)
        named = named._replace(place=(place := mirror.main_name(named.place)))
        is_exclusive = use.kind == "make" or (flags & os.O_CREAT and flags & os.O_EXCL)
        if not place.mode:
            if is_exclusive or flags & os.O_CREAT:
                mirror.note_opening(place.path, flags)
                return mirror.for_name(place)
            raise failure(errno.ENOENT)
        if is_exclusive:
            raise failure(errno.EEXIST)
        if named.text.endswith("/") and not place.is_folder:
            raise failure(errno.ENOTDIR)
        if use.kind == "look":
            return self._look(call, named)
        if call.name in ("open", "openat", "creat", "truncate"):
            return self._open(call, place, flags)
        return self._label(call, use, place)

    def _look(self, call: StoppedCall, named: _Named) -> str:
        mirror, place = self._mirror, named.place
        if place.is_folder and place.inode in mirror.edited and call.name != "chdir":
            self._show_identity(call)
            return mirror.root + place.path
        if place.real != place.path:
            self._show_identity(call)
            if call.name == "execve" and stat.S_ISREG(place.mode):
                return self._interpret(call, named)
        return mirror.shown(place)

    def _open(self, call: StoppedCall, place: Place, flags: int) -> str:
        mirror = self._mirror
        if flags & os.O_TMPFILE == os.O_TMPFILE and place.is_folder:
            return mirror.for_nameless(place)
        if not stat.S_ISREG(place.mode) or flags & os.O_PATH:
            return mirror.shown(place)
        if flags & (os.O_ACCMODE | os.O_TRUNC):
            keep = not flags & os.O_TRUNC
            if keep and place.real and self._is_being_read(call.thread, identity(place.real)):
                raise failure(errno.ETXTBSY)  # that reader would never see the change
            path = mirror.for_writing(place, keep=keep)
            mirror.note_opening(place.path, flags)
            return path
        return mirror.spare_copy(place) or mirror.shown(place)

    def _label(self, call: StoppedCall, use: calls.Use, place: Place) -> str:
        path = self._mirror.for_label(place)
        if use.path is None and path != place.real:  # its descriptor leads to the real one
            if call.name == "fchmod":
                os.chmod(path, call.arguments[1] & 0o3777)
            call.answer(0 if call.name in ("fchmod", "fchown") else -errno.EOPNOTSUPP)
        return path

    def _rename_or_remove(self, call: StoppedCall, found: list[_Named]) -> bool:
        """Returns False if that is left to Linux."""
        mirror, places = self._mirror, [each.place for each in found]
        is_direct = {mirror.bounds.is_direct(each.path) for each in places}
        if len(is_direct) > 1:
            raise failure(errno.EXDEV)
        if True in is_direct:
            return False
        flags = call.arguments[4] * (call.name == "renameat2")
        if not places[0].mode or (flags & _EXCHANGE and not places[-1].mode):
            raise failure(errno.ENOENT)
        if flags & _KEEP_TARGET and places[-1].mode:
            raise failure(errno.EEXIST)
        if not places[0].is_folder and any(each.text.endswith("/") for each in found):
            raise failure(errno.ENOTDIR)
        if len(places) == 1:
            mirror.unlink(places[0], _removes_a_folder(call))
        else:
            mirror.rename(*places, swaps=bool(flags & _EXCHANGE))
        return True

    def _is_being_read(self, thread: int, wanted: Identity) -> bool:
        for pid in {thread, self._pid} if wanted in self._mirror.uncopied else ():
            for path in (*glob.glob(f"/proc/{pid}/fd/*"), *(e.path for e in mappings.shared(pid))):
                with contextlib.suppress(OSError):
                    if identity(path) == wanted:
                        return True
        return False

    def _interpret(self, call: StoppedCall, script: _Named) -> str:
        """Start a script's interpreter here, since Linux would look for that among real files."""
        path, first = self._mirror.shown(script.place), b""
        with contextlib.suppress(OSError), open(path, "rb", 0) as file:
            first = file.read(256).partition(b"\n")[0].partition(b"\0")[0]
        words = first[2:].strip().split(None, 1)
        if not (first.startswith(b"#!") and words and os.access(path, os.X_OK)):
            return path
        if not (
            program := self._follow(call.thread, call_paths.AT_FDCWD, os.fsdecode(words[0]), True)
        ):
            return path
        pointers = [*map(call.push, (*words, os.fsencode(script.text)))]
        pointers += call.pointers_at(call.arguments[1])[1:]
        call.set(1, struct.pack(f"{len(pointers)}Q", *pointers))
        return self._mirror.shown(program.place)

    def _show_identity(self, call: StoppedCall) -> None:
        """A copy shows its original's device and inode, by which programs know a file again."""
        if call.name not in _STATUS:
            return

        def correct() -> None:
            status = call.status_at(address := call.arguments[_STATUS[call.name]])
            if (shown := self._mirror.identity(status.identity)) != status.identity:
                # As on an overlay, a folder's count of links then says nothing of its subfolders.
                names = self._mirror.linked.get(shown, ("", 1))[1]
                links = 1 if stat.S_ISDIR(status.mode) else status.links + names - 1
                call.set_status(address, status._replace(identity=shown, links=links))

        call.on_success = correct

    def _tell_folder(self, call: StoppedCall) -> None:
        actual = call_paths.place(call.thread, call_paths.AT_FDCWD)
        if (name := self._mirror.name_of(actual)) == actual:
            return
        if not self._mirror.place_of(name).mode:
            raise failure(errno.ENOENT)
        if len(text := os.fsencode(name) + b"\0") > call.arguments[1]:
            raise failure(errno.ERANGE)
        call.write(call.arguments[0], text)
        call.answer(len(text))

    def _lead_socket(self, call: StoppedCall) -> None:
        address = call.read(call.arguments[1], min(call.arguments[2] & 0xFFFFFFFF, _MAX_ADDRESS))
        text = os.fsdecode(address[2:].partition(b"\0")[0]) if address[:2] == _UNIX else ""
        is_new = call.name == "bind"
        if not (found := text and self._follow(call.thread, call_paths.AT_FDCWD, text, not is_new)):
            return
        place, mirror = found.place, self._mirror
        if is_new and place.mode:
            raise failure(errno.EADDRINUSE)
        path = mirror.for_name(place) if is_new else mirror.shown(place)
        if not (found.is_plain and path == place.path):
            if len(address := _UNIX + os.fsencode(path)) >= _MAX_ADDRESS:
                raise failure(errno.ENAMETOOLONG)
            call.set(1, address)
            call.set(2, len(address) + 1)

    def _list(self, call: StoppedCall) -> None:
        """Give the entries of an edited folder. The descriptor's position says how far it got."""
        fd, address, room = (call.arguments[0] & 0xFFFFFFFF, *call.arguments[1:3])
        if not (position := self._position(call.thread, fd)):
            return
        start, index = position - position % _POSITIONS, position % _POSITIONS
        if start != _FIRST_POSITION and start not in self._listings:
            raise failure(errno.ESTALE)
        data, entries = b"", self._listings.get(start, [])
        while index < len(entries):
            name, mode, inode = entries[index]
            text = os.fsencode(name)
            size = (_ENTRY.size + len(text) + 8) & ~7
            if len(data) + size > room & 0xFFFFFFFF:
                break
            index += 1
            data += (_ENTRY.pack(inode, start + index, size, mode >> 12) + text).ljust(size, b"\0")
        if not data and index < len(entries):
            raise failure(errno.EINVAL)
        if not data:
            self._listings.pop(start, None)
        call.write(address, data)
        call.become("lseek", fd, start + index if data else _FIRST_POSITION, os.SEEK_SET)
        call.on_success = lambda: len(data)

    def _position(self, thread: int, fd: int) -> int | None:
        """The position in one of our listings, which may begin now. None if Linux is to list."""
        mirror, path = self._mirror, call_paths.place(thread, fd)
        if not (mirror.edited and path):
            return None
        found = re.match(rb"pos:\s*(\d+)", processes.read_proc(f"/proc/{thread}/fdinfo/{fd}"))
        if position := int(found[1]) if found else 0:
            return position if _FIRST_POSITION <= position < 2 * _FIRST_POSITION else None
        if not (folder := mirror.place_of(mirror.name_of(path))).mode:
            raise failure(errno.ENOENT)
        if not (folder.is_folder and folder.inode in mirror.edited):
            return None
        position = _FIRST_POSITION + next(self._numbers) * _POSITIONS
        dots = [(name, stat.S_IFDIR, folder.inode) for name in (".", "..")]
        self._listings[position] = [*dots, *mirror.listing(folder)]
        if len(self._listings) > _MAX_LISTINGS:
            del self._listings[next(iter(self._listings))]
        return position


def _open_flags(call: StoppedCall) -> int:
    """Those of `open`, or the ones with which it would do the same."""
    if call.name == "truncate":
        return os.O_WRONLY | os.O_TRUNC * (not call.arguments[1])
    if call.name == "creat":
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    return call.arguments[calls.OPEN_FLAGS[call.name]] if call.name in calls.OPEN_FLAGS else 0


def _follows(call: StoppedCall, use: calls.Use) -> bool:
    """Whether a link at the end of the path is followed."""
    if call.name in calls.OPEN_FLAGS:
        flags = _open_flags(call)
        return not (flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL))
    if call.name in ("link", "linkat"):
        return use.follows and call.name == "linkat" and bool(call.arguments[4] & _FOLLOW)
    flags = call.arguments[_FLAGS[call.name]] if call.name in _FLAGS else 0
    return use.follows and not flags & _NO_FOLLOW


def _removes_a_folder(call: StoppedCall) -> bool:
    is_flagged = call.name == "unlinkat" and bool(call.arguments[2] & _REMOVE_FOLDER)
    return call.name == "rmdir" or is_flagged
