"""Notes each granted path that a kernel or its descendants touch, for the notebook cache.

A seccomp filter holds each system call that names a path until the supervisor has looked at it.
That sees C code and child processes too. It only observes: the sandbox is what confines.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import stat
import struct
import time
from typing import Any

from . import linux
from .marks import CONTENT, EXISTENCE, HINT, UNSEEN, listing, mark

MAX_PATHS = 100_000

_RECEIVE, _SEND, _IS_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTICE, _REPLY = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_CONTINUE = _SAME_CORE = _SET_FILTER = 1
_NEW_LISTENER, _WAIT_KILLABLE = 8, 32
_AT_FDCWD, _EXCHANGE = -100, 2
_TURN = 0.005
_MAX_HOPS = 40


class Access:
    __slots__ = ("before", "listings", "own", "seen", "written")

    def __init__(self, path: str) -> None:
        self.before = mark(path)
        self.seen = UNSEEN
        self.written = self.own = False  # once it is the kernel's own work, a read tells it nothing
        self.listings: dict[str, str] = {}


class Tracer:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self._calls = {int(number): uses for number, uses in plan["calls"].items()}
        self._within = tuple(f"{path.rstrip('/')}/" for path in plan["within"])
        self._without = tuple(f"{path}/" for path in plan["without"])
        self._ours, self._theirs = socket.socketpair()
        self.fd: int | None = None
        self._doubt: str | None = None
        self._paths: dict[str, Access] = {}
        self._folders: set[str] = set()  # known to be no links
        self._hints: dict[int, str] = {}
        self._first_looks: dict[int, Access | None] = {}

    def attach(self) -> None:
        """In the kernel's process."""
        program = bytes.fromhex(self._plan["program"])
        code = ctypes.create_string_buffer(program)
        descriptor = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
            with contextlib.suppress(OSError):
                fd = linux.call("syscall", self._plan["seccomp"], _SET_FILTER, flags, descriptor)
                socket.send_fds(self._theirs, [b"."], [fd])
                os.close(fd)
                break
        self._theirs.close()
        self._ours.close()

    def attached(self) -> None:
        """In the supervisor, after the fork."""
        self._theirs.close()
        with self._ours:
            fds = socket.recv_fds(self._ours, 1, 1)[1]
        if not fds:
            self._doubt = "this sandbox cannot watch which files it uses"
            return
        self.fd = fds[0]
        with contextlib.suppress(OSError):  # from Linux 6.6
            fcntl.ioctl(self.fd, _SET_FLAGS, _SAME_CORE)

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
        self.fd = None

    def serve(self) -> None:
        """Calls come in bursts, so stay for a moment."""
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
                try:
                    if not self._doubt:
                        self._take(thread, self._calls[call], arguments)
                except OSError:
                    fcntl.ioctl(self.fd, _IS_VALID, struct.pack("=Q", number))
                    self._doubt = "one of its processes could not be watched"
                fcntl.ioctl(self.fd, _SEND, _REPLY.pack(number, 0, 0, _CONTINUE))

    def report(self) -> dict[str, Any]:
        paths = {
            path: [each.before, each.seen, each.written, each.listings]
            for path, each in self._paths.items()
        }
        return {"doubt": self._doubt, "paths": {} if self._doubt else paths}

    def _take(self, thread: int, uses: list[Any], arguments: list[int]) -> None:
        source = None
        for use, folder, name, flags in uses:
            text = "" if name is None else _text(thread, arguments[name], use == "connect")
            if text.startswith(HINT):
                self._hear(thread, text[len(HINT) :])
                return
            if not text.startswith("/"):
                fd = _AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
                if not (base := _place(thread, fd)) or (not text and fd == _AT_FDCWD):
                    continue
                text = f"{base}/{text}"
            option = 0 if flags is None else arguments[flags]
            use = _use_of_open(option) if use == "open" else use
            follow = use not in ("make", "remove", "move", "replace")
            if path := self._resolve(thread, text, follow):
                self._use(thread, use, path, source)
                if use == "replace" and option & _EXCHANGE:
                    self._doubt = "it swapped two files"
            source = path

    def _hear(self, thread: int, hint: str) -> None:
        """See `kernels/precision.py`."""
        if hint == "unlook":
            if access := self._first_looks.pop(thread, None):
                access.seen = UNSEEN
        else:
            self._hints[thread] = hint

    def _use(self, thread: int, use: str, path: str, source: str | None) -> None:
        hint = self._hints.get(thread)
        if use in ("remove", "move", "replace"):
            self._folders.clear()
        if hint == "either":
            del self._hints[thread]
        if not (access := self._note(path, UNSEEN)):
            return
        self._first_looks[thread] = access if use == "look" and not access.seen else None
        if use == "list":
            kind = "packages" if hint == "packages" else "all"
            if kind not in access.listings:
                with contextlib.suppress(NotADirectoryError, FileNotFoundError):
                    access.listings[kind] = listing(path, kind == "packages")
        elif use == "make" and os.path.lexists(path):
            use = "look"
        if use == "run":
            self._note_interpreter(thread, path)
        seen, written, own = _EFFECTS[use]
        self._note(path, UNSEEN if hint == "either" else seen)
        access.written |= written
        access.own |= own
        if use == "replace" and source and os.path.isdir(source):
            for folder, folders, files in os.walk(source):
                for name in (*folders, *files):
                    self._use(thread, "move", f"{folder}/{name}", None)
                    self._use(thread, "overwrite", f"{path}{folder[len(source) :]}/{name}", None)

    def _note(self, path: str, seen: int) -> Access | None:
        access = self._paths.get(path)
        if access is None:
            whole = f"{path}/"
            if not whole.startswith(self._within) or whole.startswith(self._without):
                return None
            if "/__pycache__/" in whole:
                return None
            if len(self._paths) >= MAX_PATHS:
                self._doubt = f"it used over {MAX_PATHS:,} files"
            access = self._paths[path] = Access(path)
        if not access.own:
            access.seen = max(access.seen, seen)
        return access

    def _note_interpreter(self, thread: int, path: str) -> None:
        """Linux opens the program of a `#!` line with no call that we would see."""
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.stat(path).st_mode):
                with open(path, "rb", buffering=0) as file:
                    first = file.read(256).partition(b"\n")[0]
                if first.startswith(b"#!") and (words := first[2:].partition(b"\0")[0].split()):
                    program = os.path.join(_place(thread, _AT_FDCWD), os.fsdecode(words[0]))
                    self._note(self._resolve(thread, program, True) or path, CONTENT)

    def _resolve(self, thread: int, path: str, follow: bool) -> str | None:
        """The real path, noting what leads to it. None if the way ends early."""
        real, hops = "", 0
        names = _names(path)
        while names and hops < _MAX_HOPS:
            name = names.pop()
            if name == "..":
                real = real.rpartition("/")[0]
                continue
            if real == "/proc" and name in ("self", "thread-self"):
                name = str(thread)
            step = f"{real}/{name}"
            if step in self._folders or not (names or follow):
                real = step
                continue
            try:
                mode = os.lstat(step).st_mode
                target = os.readlink(step) if stat.S_ISLNK(mode) else None
            except OSError:
                mode, target = 0, None
            if target is None and not names:
                return step
            self._note(step, EXISTENCE)
            if target is not None:
                real, hops = "" if target.startswith("/") else real, hops + 1
                names += _names(target)
            elif stat.S_ISDIR(mode):
                self._folders.add(real := step)
            else:
                return None
        return None if names else real or "/"


_EFFECTS = {  # what it learns of the old file, whether it writes, and whether nothing old is left
    "look": (EXISTENCE, False, False),
    "list": (EXISTENCE, False, False),
    "connect": (EXISTENCE, False, False),
    "read": (CONTENT, False, False),
    "run": (CONTENT, False, False),
    "add": (UNSEEN, True, False),
    "touch": (EXISTENCE, True, False),
    "change": (CONTENT, True, False),
    "overwrite": (UNSEEN, True, True),
    "replace": (UNSEEN, True, True),
    "make": (EXISTENCE, True, True),
    "remove": (EXISTENCE, True, True),
    "move": (CONTENT, True, True),
}


def _use_of_open(flags: int) -> str:
    if flags & (os.O_PATH | os.O_DIRECTORY):
        return "look"
    if flags & os.O_CREAT and flags & (os.O_EXCL | os.O_TRUNC):
        return "make" if flags & os.O_EXCL else "overwrite"
    if flags & os.O_ACCMODE == os.O_WRONLY:
        return "add" if flags & os.O_CREAT else "touch"
    return "change" if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) else "read"


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _place(thread: int, fd: int) -> str:
    """Empty for a descriptor that is closed, or is of no file."""
    try:
        path = os.readlink(f"/proc/{thread}/{'cwd' if fd == _AT_FDCWD else f'fd/{fd}'}")
    except FileNotFoundError:
        return ""
    return path if path.startswith("/") else ""


def _text(thread: int, address: int, in_socket_address: bool) -> str:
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
