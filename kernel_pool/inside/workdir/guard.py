"""Keeps a trial from changing files that are not its own, until it wins a race.

Landlock cannot be lifted from a winner that is adopted, so the supervisor decides each call. That
stops mistakes, and not a cell that means harm: the sandbox is what confines.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable

from .. import linux
from ..branching import Refused, calls
from ..branching.held import Held
from ..tracing import call_paths, notices, stops
from . import stand_ins

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_MADE, _MAX_TOUCHED = 100_000, 10_000
_OWN_DESCRIPTORS = re.compile(r"/dev/(std(in|out|err)$|fd/)|/proc/(thread-)?self/")


class _Guarded:
    """What the guard knows about one trial."""

    def __init__(self, own: list[str]) -> None:
        self.mirror = own[0]
        self.stand_ins = stand_ins.StandIns(self.mirror)
        self.own = tuple(f"{path}/" for path in own)
        self.made: set[str] = set()
        """The files and folders that it has made outside its own folders."""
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
    """The supervisor's part, which allows or refuses each call. `kernel` is a kernel's id."""

    def __init__(self, listen: Callable[[int, int], None]) -> None:
        """Where ptrace is denied, `listen(fd, kernel)` gets the listener of a kernel's calls."""
        self._listen = listen
        self._trials: dict[int, _Guarded] = {}
        self._names: dict[int | None, str] = {}

    async def install(self, process: Held, kernel: int, is_traced: bool) -> None:
        """Have a held kernel's calls that change files stop for `decide`."""
        changes = [name for name, (_, _, uses) in calls.CALLS.items() if uses]

        def program(action: int, *others: calls.Rule) -> bytes:
            ours = (calls.Rule(e, action, calls.OPEN_FLAGS.get(e), _WRITING) for e in changes)
            return calls.program([*ours, *others])

        try:
            if is_traced:
                looks = stand_ins.rules(stops.TRACE | stops.TO_NOTE)
                await process.load_filter(program(stops.TRACE | stops.TO_GUARD, *looks))
            elif linux.version() < (5, 5):
                raise OSError(errno.ENOSYS, "it needs Linux 5.5, without gVisor")
            else:
                self._listen(await notices.install(process, program(calls.NOTIFY)), kernel)
        except OSError as error:
            raise Refused(
                f"this sandbox cannot keep a candidate's files apart ({error.strerror}); "
                "run the candidates on forks instead, or use bubblewrap"
            ) from None

    def admit(self, kernel: int, own: list[str]) -> None:
        """Guard a new trial. `own` has its mirror, and then the other paths that it may change."""
        self._trials[kernel] = _Guarded(own)

    def decide(self, kernel: int, thread: int, call: int, arguments: list[int]) -> int:
        """The errno for a call of a kernel or its descendant, or 0 to let it go on."""
        if not (trial := self._trials.get(kernel)):
            return 0
        name = self._name(call)
        try:
            return self._decide(trial, thread, name, arguments) if name else 0
        except OSError:
            return errno.EROFS

    def adjust(
        self, kernel: int, thread: int, call: int, arguments: list[int]
    ) -> stand_ins.After | None:
        """Adjust an allowed call so that a stand-in link looks like what it stands for."""
        if trial := self._trials.get(kernel):
            with contextlib.suppress(OSError):
                return trial.stand_ins.at_call(thread, self._name(call), arguments)
        return None

    def _name(self, call: int) -> str:
        self._names = self._names or {calls.number(name): name for name in calls.CALLS}
        return self._names.get(call, "")

    def mirror_of(self, kernel: int) -> str | None:
        """None for a kernel that is not a trial, or is one no longer."""
        return self._trials[kernel].mirror if kernel in self._trials else None

    def touched(self, kernel: int) -> list[str]:
        return sorted(self._trials[kernel].touched) if kernel in self._trials else []

    def doings(self, kernel: int) -> tuple[list[str], list[str]]:
        """What a trial's mirror does not show: the paths made outside it, and those appended to."""
        trial = self._trials.get(kernel) or _Guarded([""])
        return sorted(trial.made), sorted(trial.appended)

    def release(self, kernel: int) -> None:
        """Stop guarding a trial that has won."""
        if winner := self._trials.pop(kernel, None):
            for other in self._trials.values():
                other.made -= winner.made

    def dismiss(self, kernel: int) -> None:
        """Remove what a loser made. A folder that another trial made too stays for that one."""
        if loser := self._trials.pop(kernel, None):
            alone = loser.made.difference(*(other.made for other in self._trials.values()))
            for path in sorted(alone, reverse=True):
                with contextlib.suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def _decide(self, trial: _Guarded, thread: int, name: str, arguments: list[int]) -> int:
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
                trial.note_open(path, flags)
                exclusive = "make" if flags & os.O_EXCL else "replace"
                kind = exclusive if flags & os.O_CREAT else "change"
            is_allowed, real = self._allows(trial, kind, path), path.removeprefix(trial.mirror)
            is_a_copy = real != path and kind != "make" and os.path.lexists(real)
            if (is_a_copy or not is_allowed) and len(trial.touched) < _MAX_TOUCHED:
                trial.touched.add(real)
            if not is_allowed:
                return errno.EROFS
            if source and kind == "replace" and not f"{path}/".startswith(trial.own):
                trial.made.update(path + each[len(source) :] for each in _below(source))
            source = path
        return 0

    def _allows(self, trial: _Guarded, kind: str, path: str) -> bool:
        if kind in ("make", "replace") and trial.has_twin(path):  # one of the two would be lost
            return False
        if f"{path}/".startswith(trial.own):  # but for a link that stands in for a real file
            link = kind == "remove" and os.path.islink(path)
            return not (link and trial.mirror + stand_ins.unmarked(os.readlink(path)) == path)
        if path in trial.made:
            return True
        claimed = any(path in other.made for other in self._trials.values())
        if claimed or os.path.lexists(path):
            if claimed and kind == "make" and not os.path.isfile(path):
                trial.made.add(path)
            return kind == "make"  # which fails by itself
        if kind in ("make", "replace"):
            if len(trial.made) >= _MAX_MADE:
                return False
            trial.made.add(path)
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
