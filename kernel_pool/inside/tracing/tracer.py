"""Works out which paths a kernel and its descendants touch, for a `Record` or for `Links`.

A seccomp filter stops each system call that names a path until the supervisor has looked at it.
That sees C code and child processes too. It only observes: the sandbox is what confines.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Any, NamedTuple

from . import call_paths, notices, ptrace
from .marks import CONTENT, EXISTENCE, HINT
from .record import Links, Record, writes

_EXCHANGE, _AT_SYMLINK_NOFOLLOW = 2, 0x100
_MAX_HOPS = 40
_OF_THE_NAME = {"peek", "read link", "make", "make link", "remove", "move", "replace"}
_PLAINLY = {"read link": "peek", "make link": "make"}


class _Way(NamedTuple):
    path: str
    """The real path, as far as that is known."""
    is_whole: bool
    """False if a folder on the way is missing."""
    links: list[str]


class Tracer:
    def __init__(self, plan: dict[str, Any]) -> None:
        """`plan` is from `sandboxes/tracing.py`."""
        self.links: Links | None = None
        self.records: dict[int, Record] = {}
        """The records, by the id of a kernel. Several kernels can share one."""
        self._calls = {int(number): uses for number, uses in plan["calls"].items()}
        self._seccomp: int = plan["seccomp"]
        self._folders: set[str] = set()  # known to be no links, and noted in `_record`
        self._record: Record | None = None

    def give_up(self, kernel: int) -> None:
        """Note that a kernel could not be traced."""
        self.links = None
        if record := self.records.get(kernel):
            record.doubt = "this sandbox cannot watch which files it uses"

    def see(self, kernel: int, thread: int, call: int, arguments: list[int]) -> None:
        """Note a call that is held. Raises ProcessLookupError if the thread has been killed."""
        if (record := self.records.get(kernel)) is not self._record:
            self._record = record
            self._folders.clear()
        if not (self.links or (record and not record.doubt)):
            return
        try:
            if call in self._calls:
                self._take(kernel, thread, self._calls[call], arguments)
            elif record and call == self._seccomp and arguments[1] & notices.NEW_LISTENER:
                record.doubt = "it holds system calls itself, as a race does, which hides them"
        except OSError:
            ptrace.blocked(thread)  # a call that will never be made needs no watching
            if record:
                record.doubt = "one of its processes could not be watched"

    def _take(self, kernel: int, thread: int, uses: list[Any], arguments: list[int]) -> None:
        source, record = None, self._record
        for general, folder, name, flags in uses:
            address = 0 if name is None else arguments[name]
            if (text := self._path_at(thread, address, general)) is None:
                return
            is_folder = text.endswith(("/", "/."))
            text = call_paths.absolute(thread, text, None if folder is None else arguments[folder])
            if not text:
                continue
            option = 0 if flags is None else arguments[flags]
            use, follows = _exactly(general, option)
            way = self._resolve(thread, text, follows or (is_folder and not writes(use)))
            if use in ("remove", "move", "replace"):
                self._folders.clear()
            if self.links:
                self._tell_links(self.links, kernel, thread, general, way, writes(use))
            if record and way.is_whole:
                record.use(thread, use, way.path, source)
                if use == "run":
                    self._note_interpreter(record, thread, way.path)
                elif use == "replace" and option & _EXCHANGE:
                    record.doubt = "it swapped two files"
            source = way.path if way.is_whole else None

    def _path_at(self, thread: int, address: int, use: str) -> str | None:
        """None if the call has a hint or an internet address there, which this notes."""
        text = (call_paths.socket_at if use == "connect" else call_paths.text_at)(thread, address)
        if text is not None and not text.startswith(HINT):
            return text
        if self._record and text:
            self._record.hear(thread, text[len(HINT) :])
        elif self._record:
            self._record.connected = True
        return None

    def _tell_links(
        self, links: Links, kernel: int, thread: int, use: str, way: _Way, is_write: bool
    ) -> None:
        links.note_call(kernel, way.links, way.path, is_write)
        if use == "make link" and not os.path.lexists(way.path):
            links.note_made(way.path)
        elif use == "read link" and os.path.islink(way.path):
            links.note_read(way.path, self._resolve(thread, way.path, True).path)

    def _note_interpreter(self, record: Record, thread: int, path: str) -> None:
        """Note the program of a `#!` line, which Linux opens with no call that we would see."""
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.stat(path).st_mode):
                with open(path, "rb", buffering=0) as file:
                    first = file.read(256).partition(b"\n")[0]
                if first.startswith(b"#!") and (words := first[2:].partition(b"\0")[0].split()):
                    program = call_paths.absolute(thread, os.fsdecode(words[0]), None)
                    if (way := self._resolve(thread, program, True)).is_whole:
                        record.note(way.path, CONTENT)

    def _resolve(self, thread: int, path: str, follow: bool) -> _Way:
        """Follow a path as Linux would, and record the folders and links on the way."""
        real, links = "", []
        names = _names(path)
        while names and len(links) < _MAX_HOPS:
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
                return _Way(step, True, links)
            if self._record:
                self._record.note(step, EXISTENCE)
            if target is not None:
                real = "" if target.startswith("/") else real
                names += _names(target)
                links.append(step)
            elif stat.S_ISDIR(mode):
                self._folders.add(real := step)
            else:
                return _Way(os.path.normpath("/".join([step, *reversed(names)])), False, links)
        return _Way(real or "/", not names, links)


def _exactly(use: str, flags: int) -> tuple[str, bool]:
    """What a call with these flags does, and whether it follows a link at the end of its path."""
    if use == "open":
        use = _use_of_open(flags)
        return use, not (flags & os.O_NOFOLLOW or use == "make")
    if use in ("look", "touch") and flags & _AT_SYMLINK_NOFOLLOW:
        return "peek" if use == "look" else use, False
    return _PLAINLY.get(use, use), use not in _OF_THE_NAME


def _use_of_open(flags: int) -> str:
    if flags & (os.O_PATH | os.O_DIRECTORY):
        return "look"
    if flags & os.O_CREAT and flags & (os.O_EXCL | os.O_TRUNC):
        return "make" if flags & os.O_EXCL else "overwrite"
    if flags & os.O_TRUNC:
        return "empty"
    if flags & os.O_ACCMODE == os.O_WRONLY:
        return "add" if flags & os.O_CREAT else "touch"
    return "change" if flags & (os.O_ACCMODE | os.O_CREAT) else "read"


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]
