"""Records the paths that a kernel used.

`Record` has what it learned of each path and which it wrote, for the notebook cache. `Links` has
the calls that went through a project's link to a place which the sandbox lacks.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Any

from .marks import CONTENT, EXISTENCE, FIELDS, TAGS, UNSEEN, listing, mark_of, status

MAX_PATHS = 100_000

_EFFECTS = {  # what it learns of the old file, whether it writes, and whether nothing old is left
    "look": (EXISTENCE, False, False),
    "peek": (EXISTENCE, False, False),
    "tags": (EXISTENCE, False, False),
    "list": (EXISTENCE, False, False),
    "connect": (EXISTENCE, False, False),
    "read": (CONTENT, False, False),
    "run": (CONTENT, False, False),
    "add": (UNSEEN, True, False),
    "touch": (EXISTENCE, True, False),
    "change": (CONTENT, True, False),
    "overwrite": (UNSEEN, True, True),
    "replace": (UNSEEN, True, True),
    "empty": (EXISTENCE, True, True),
    "make": (EXISTENCE, True, True),
    "remove": (EXISTENCE, True, True),
    "move": (CONTENT, True, True),
}
_MAX_NOTED, _MAX_KNOWN = 50, 10_000


def writes(use: str) -> bool:
    return _EFFECTS[use][1]


class Access:
    __slots__ = ("before", "details", "listings", "own", "seen", "written")

    def __init__(self, before: list[int] | None) -> None:
        self.before = before
        self.seen = UNSEEN
        self.written = self.own = False  # once it is the kernel's own work, a read tells it nothing
        self.listings: dict[str, str] = {}
        self.details: set[str] = set()
        """What the kernel has read of the file, among `FIELDS` and `TAGS`."""


class Record:
    def __init__(self, plan: dict[str, Any]) -> None:
        """Record the paths below the plan's "within" folders, less those below its "without"."""
        self._plan = plan
        self.doubt: str | None = None
        """Why the record cannot be trusted."""
        self.connected = False
        """Whether it has connected or sent to an internet address, if only on loopback."""
        self._within, self._without = folders(plan["within"]), folders(plan["without"])
        self._paths: dict[str, Access] = {}
        self._by_identity: dict[str, set[str]] = {}  # a status can be read long after it was taken
        self._hints: dict[int, str] = {}
        self._first_looks: dict[int, Access | None] = {}

    def successor(self) -> Record:
        """An empty record. It keeps the doubt, whose cause may last."""
        made = Record(self._plan)
        made.doubt, made._by_identity = self.doubt, self._by_identity
        return made

    def report(self, pid: int) -> dict[str, Any]:
        """`pid` is the kernel's, or 0 if it has ended."""
        paths = {} if self.doubt else self._paths
        return {
            "doubt": self.doubt,
            "connected": self.connected,
            "stays_connected": bool(pid and self._plan.get("network") and _has_connection(pid)),
            "paths": {
                path: [each.before, each.seen, each.written, each.listings]
                for path, each in paths.items()
            },
            "details": {path: sorted(each.details) for path, each in paths.items() if each.details},
            "added": [path for path, each in paths.items() if each.written and not each.own],
            "held": sorted(_open_in(pid) & paths.keys()),
            "folders": [path for path, each in paths.items() if _is_folder(path, each)],
        }

    def hear(self, thread: int, hint: str) -> None:
        """Take a hint that `precision.py` has sent."""
        word, _, identity = hint.partition(" ")
        if word == "unlook":
            if access := self._first_looks.pop(thread, None):
                access.seen = UNSEEN
        elif word == "found":
            for path in identity.split("\n"):
                self.note(path, EXISTENCE)
        elif word in FIELDS:
            for path in [*self._by_identity.get(identity, ())]:
                if (access := self.note(path, UNSEEN)) and not access.own:
                    access.details.add(word)
        else:
            self._hints[thread] = hint

    def use(self, thread: int, use: str, path: str, source: str | None) -> None:
        """`source` is the path that the same call has named before this one."""
        hint = self._hints.get(thread)
        if hint == "either":
            del self._hints[thread]
        if not (access := self.note(path, UNSEEN)):
            return
        moves_a_folder = use == "replace" and source and os.path.isdir(source)
        if moves_a_folder:  # which works only if the place is free
            self.use(thread, "list", path, None)
        if use != "peek":  # the runner's own code peeks at each path that was not found
            self._first_looks[thread] = access if use == "look" and not access.seen else None
        if use == "list":
            kind = "packages" if hint == "packages" else "all"
            if kind not in access.listings:
                with contextlib.suppress(NotADirectoryError, FileNotFoundError):
                    access.listings[kind] = listing(path, kind == "packages")
        elif use == "make" and os.path.lexists(path):
            use = "look"
        elif use == "tags" and not access.own:
            access.details.add(TAGS)
        seen, written, own = _EFFECTS[use]
        self.note(path, UNSEEN if hint == "either" else seen)
        access.written |= written
        access.own |= own
        if source and moves_a_folder:
            self._move_all(thread, source, path)

    def _move_all(self, thread: int, source: str, path: str) -> None:
        for folder, inner, files in os.walk(source):
            for name in (*inner, *files):
                self.use(thread, "move", f"{folder}/{name}", None)
                self.use(thread, "overwrite", f"{path}{folder[len(source) :]}/{name}", None)

    def note(self, path: str, seen: int) -> Access | None:
        access = self._paths.get(path)
        if access is None:
            whole = f"{path}/"
            if not whole.startswith(self._within) or whole.startswith(self._without):
                return None
            if "/__pycache__/" in whole:
                return None
            if len(self._paths) >= MAX_PATHS:
                self.doubt = f"it used over {MAX_PATHS:,} files"
                return None
            info = status(path)
            access = self._paths[path] = Access(mark_of(info))
            if info:
                self._by_identity.setdefault(f"{info.st_dev} {info.st_ino}", set()).add(path)
        if not access.own:
            access.seen = max(access.seen, seen)
        return access


def _open_in(pid: int) -> set[str]:
    own = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                own.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return own


def _has_connection(pid: int) -> bool:
    """Whether a process has an internet socket open, which it can use with no call that we see."""
    own = _open_in(pid)
    for kind in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/net/{kind}") as table:
            if any(f"socket:[{row.split()[9]}]" in own for row in table):
                return True
    return False


def _is_folder(path: str, access: Access) -> bool:
    """Whether the path was a folder at first, or the kernel has made it one."""
    if access.before:
        return stat.S_ISDIR(access.before[0])
    return access.written and os.path.isdir(path)


class Links:
    def __init__(self, plan: dict[str, Any], private: str) -> None:
        """`private` is the folder that holds the session's private folders."""
        self._within = folders(plan["links_in"])
        self._present = folders([*plan["granted"], "/dev", "/proc", private])
        self._made: set[str] = set()
        self._targets: dict[str, str] = {}  # each with the link that leads there
        self._noted: dict[int, list[tuple[str, str, bool]]] = {}

    def take(self, kernel: int) -> list[tuple[str, str, bool]]:
        """(link, real path, whether it was a write) for a kernel's calls since the last time."""
        return self._noted.pop(kernel, [])

    def note_made(self, link: str) -> None:
        """Ignore a link that a cell has made, since it leads where that cell meant it to."""
        if len(self._made) < _MAX_KNOWN:
            self._made.add(link)

    def note_read(self, link: str, target: str) -> None:
        """Remember a link's target, which a program that resolves links itself goes on to name."""
        if self._leads_out(link, target) and len(self._targets) < _MAX_KNOWN:
            self._targets[target] = link

    def note_call(self, kernel: int, followed: list[str], path: str, writes: bool) -> None:
        """`path` is where the call ended up, after the links that it `followed`."""
        link = next((each for each in reversed(followed) if self._leads_out(each, path)), None)
        if self._targets and not link and not f"{path}/".startswith(self._present):
            above = path
            while above and not (link := self._targets.get(above)):
                above = above.rpartition("/")[0]
        if link:
            noted = self._noted.setdefault(kernel, [])
            if len(noted) < _MAX_NOTED and (link, path, writes) not in noted:
                noted.append((link, path, writes))

    def _leads_out(self, link: str, path: str) -> bool:
        is_ours = link.startswith(self._within) and link not in self._made
        return is_ours and not f"{path}/".startswith(self._present)


def folders(paths: list[str]) -> tuple[str, ...]:
    """Each path with one slash at its end, for `startswith`."""
    return tuple(f"{path.rstrip('/')}/" for path in paths)
