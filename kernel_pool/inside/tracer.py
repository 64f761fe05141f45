"""Notes each granted path that a kernel or its descendants touch, for the notebook cache.

A seccomp filter holds each system call that names a path until the supervisor has looked at it.
That sees C code and child processes too. It only observes: the sandbox is what confines.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from typing import Any

from . import notices
from .marks import CONTENT, EXISTENCE, HINT, INTERRUPTED, UNSEEN, listing, mark

MAX_PATHS = 100_000

_EXCHANGE = 2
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
        self._doubt: str | None = None
        self._listener: notices.Listener | None = None
        self._paths: dict[str, Access] = {}
        self._folders: set[str] = set()  # known to be no links
        self._hints: dict[int, str] = {}
        self._first_looks: dict[int, Access | None] = {}

    def attach(self) -> None:
        """In the kernel's process."""
        with contextlib.suppress(OSError):
            program = bytes.fromhex(self._plan["program"])
            notices.install(self._plan["seccomp"], program, self._theirs)
        self._theirs.close()
        self._ours.close()

    def sign_off(self) -> None:
        """In the kernel's process. A lost call shows only once a later one has come through."""
        any(os.access("/", os.F_OK) for _ in range(100))

    def attached(self) -> notices.Listener | None:
        """In the supervisor, after the fork."""
        self._theirs.close()
        with self._ours:
            fds = socket.recv_fds(self._ours, 1, 1)[1]
        if not fds:
            self._doubt = "this sandbox cannot watch which files it uses"
            return None
        self._listener = notices.Listener(fds[0], self._see, self._miss)
        return self._listener

    def report(self) -> dict[str, Any]:
        if self._listener and self._listener.lost_a_call:
            self._doubt = INTERRUPTED
        paths = {
            path: [each.before, each.seen, each.written, each.listings]
            for path, each in self._paths.items()
        }
        return {"doubt": self._doubt, "paths": {} if self._doubt else paths}

    def _see(self, thread: int, call: int, arguments: list[int]) -> int:
        if not self._doubt:
            self._take(thread, self._calls[call], arguments)
        return 0

    def _miss(self) -> int:
        self._doubt = "one of its processes could not be watched"
        return 0

    def _take(self, thread: int, uses: list[Any], arguments: list[int]) -> None:
        source = None
        for use, folder, name, flags in uses:
            text = (
                "" if name is None else notices.text_at(thread, arguments[name], use == "connect")
            )
            if text.startswith(HINT):
                self._hear(thread, text[len(HINT) :])
                return
            text = notices.absolute(thread, text, None if folder is None else arguments[folder])
            if not text:
                continue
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
                    program = notices.absolute(thread, os.fsdecode(words[0]), None)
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
