"""Keeps a path of a race from changing files that are not its own, until it has won.

Landlock cannot be lifted from a winner that is adopted, so the supervisor decides each call. That
stops mistakes, and not a cell that means harm: the sandbox is what confines.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import socket
import stat

from .. import call_paths, linux, notices, stops
from ..branching import Refused, calls
from . import stand_ins

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_MADE, _MAX_TOUCHED = 100_000, 10_000
_OWN_DESCRIPTORS = re.compile(r"/dev/(std(in|out|err)$|fd/)|/proc/(thread-)?self/")

_installed: bool | None = None  # whether with ptrace. A fork inherits the filter


def install(channel: socket.socket) -> bool:
    """In the kernel's process. Returns whether its stand-ins will look like the real things."""
    global _installed
    if _installed is not None:
        return _installed
    changes = [name for name, (_, _, uses) in calls.CALLS.items() if uses]

    def program(action: int, *others: calls.Rule) -> bytes:
        ours = (calls.Rule(name, action, calls.OPEN_FLAGS.get(name), _WRITING) for name in changes)
        return calls.program([*ours, *others])

    try:
        if is_traced := stops.enter(channel):
            looks = stand_ins.rules(stops.TRACE | stops.TO_NOTE)
            linux.load_seccomp(program(stops.TRACE | stops.TO_GUARD, *looks))
        elif linux.version() < (5, 5):
            raise OSError(errno.ENOSYS, "it needs Linux 5.5, without gVisor")
        else:
            notices.install(calls.number("seccomp") or 0, program(calls.NOTIFY), channel)
    except OSError as error:
        raise Refused(
            f"this sandbox cannot keep a loser's files apart ({error.strerror}); "
            "run the paths on forks instead, or use bubblewrap"
        ) from None
    _installed = is_traced
    return is_traced


class _Path:
    def __init__(self, own: list[str]) -> None:
        self.mirror = own[0]
        self.stand_ins = stand_ins.StandIns(self.mirror)
        self.own = tuple(f"{path}/" for path in own)
        self.made: set[str] = set()
        """New files and folders elsewhere."""
        self.touched: set[str] = set()
        """The real files whose copies it has changed, and those that it was kept from changing."""
        self.appended: set[str] = set()
        """The real files whose copies it has opened to append to."""

    def note_open(self, path: str, flags: int) -> None:
        appends = flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND
        if appends and path.startswith(self.own[0]) and len(self.appended) < _MAX_MADE:
            self.appended.add(path.removeprefix(self.mirror))

    def has_twin(self, path: str) -> bool:
        """Whether it has made this file under its other name: in the mirror, or outside it."""
        if path.startswith(self.own[0]):
            real = path.removeprefix(self.mirror)
            return real in self.made and os.path.isfile(real)
        return not os.path.lexists(path) and os.path.isfile(self.mirror + path)


class Guard:
    """In the supervisor. Kernels go by their channels' ids."""

    def __init__(self) -> None:
        self._paths: dict[int, _Path] = {}
        self._names: dict[int | None, str] = {}

    def admit(self, kernel: int, own: list[str]) -> None:
        """`own` has its mirror, and then the other places that it may change."""
        self._paths[kernel] = _Path(own)

    def decide(self, kernel: int, thread: int, call: int, arguments: list[int]) -> int:
        """The errno for a call of a kernel or its descendant, or 0 to let it go on."""
        if not (path := self._paths.get(kernel)):
            return 0
        name = self._name(call)
        try:
            return self._decide(path, thread, name, arguments) if name else 0
        except OSError:
            return errno.EROFS

    def adjust(
        self, kernel: int, thread: int, call: int, arguments: list[int]
    ) -> stand_ins.After | None:
        """For a traced call that is to go on."""
        if path := self._paths.get(kernel):
            with contextlib.suppress(OSError):
                return path.stand_ins.at_call(thread, self._name(call), arguments)
        return None

    def _name(self, call: int) -> str:
        self._names = self._names or {calls.number(name): name for name in calls.CALLS}
        return self._names.get(call, "")

    def touched(self, kernel: int) -> list[str]:
        return sorted(self._paths[kernel].touched) if kernel in self._paths else []

    def doings(self, kernel: int) -> dict[str, list[str]]:
        """What a kernel's mirror does not show."""
        path = self._paths.get(kernel) or _Path([""])
        return {"made": sorted(path.made), "appended": sorted(path.appended)}

    def release(self, kernel: int) -> None:
        """It has won."""
        if winner := self._paths.pop(kernel, None):
            for other in self._paths.values():
                other.made -= winner.made

    def dismiss(self, kernel: int) -> None:
        """Remove what a dead loser made. A folder that another path made too is left to that."""
        if loser := self._paths.pop(kernel, None):
            alone = loser.made.difference(*(other.made for other in self._paths.values()))
            for path in sorted(alone, reverse=True):
                with contextlib.suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def dismiss_all(self) -> None:
        for kernel in list(self._paths):
            self.dismiss(kernel)

    def _decide(self, racer: _Path, thread: int, name: str, arguments: list[int]) -> int:
        source = None
        for use in calls.CALLS[name][2]:
            text = "" if use.path is None else call_paths.text_at(thread, arguments[use.path])
            folder = None if use.folder is None else arguments[use.folder]
            if not (path := _real(thread, call_paths.absolute(thread, text, folder), use.follows)):
                continue
            kind = use.kind
            if kind == "open":
                flags = arguments[calls.OPEN_FLAGS[name]]
                if os.path.exists(path) and not os.path.isfile(path):
                    continue  # a device, a pipe, or a file with no name
                racer.note_open(path, flags)
                exclusive = "make" if flags & os.O_EXCL else "replace"
                kind = exclusive if flags & os.O_CREAT else "change"
            is_allowed, real = self._allows(racer, kind, path), path.removeprefix(racer.mirror)
            is_a_copy = real != path and kind != "make" and os.path.lexists(real)
            if (is_a_copy or not is_allowed) and len(racer.touched) < _MAX_TOUCHED:
                racer.touched.add(real)
            if not is_allowed:
                return errno.EROFS
            if source and kind == "replace" and not f"{path}/".startswith(racer.own):
                racer.made.update(path + each[len(source) :] for each in _below(source))
            source = path
        return 0

    def _allows(self, racer: _Path, kind: str, path: str) -> bool:
        if kind in ("make", "replace") and racer.has_twin(path):  # one of the two would be lost
            return False
        if f"{path}/".startswith(racer.own):  # but for a link that stands in for a real file
            link = kind == "remove" and os.path.islink(path)
            return not (link and racer.mirror + stand_ins.unmarked(os.readlink(path)) == path)
        if path in racer.made:
            return True
        claimed = any(path in other.made for other in self._paths.values())
        if claimed or os.path.lexists(path):
            if claimed and kind == "make" and not os.path.isfile(path):
                racer.made.add(path)
            return kind == "make"  # which fails by itself
        if kind in ("make", "replace"):
            if len(racer.made) >= _MAX_MADE:
                return False
            racer.made.add(path)
        return True


def _real(thread: int, path: str, follow: bool) -> str:
    if found := _OWN_DESCRIPTORS.match(path):
        rest = path[found.end() :]
        if found[2]:
            rest = f"fd/{('in', 'out', 'err').index(found[2])}"
        elif found[1]:
            rest = f"fd/{rest}"
        path = f"/proc/{thread}/{rest}"
    folder, name = os.path.split(path.rstrip("/"))
    if follow or name in ("", ".", ".."):
        return path and os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def _below(folder: str) -> list[str]:
    walk = () if os.path.islink(folder) else os.walk(folder)
    return [f"{up}/{name}" for up, folders, files in walk for name in (*folders, *files)]
