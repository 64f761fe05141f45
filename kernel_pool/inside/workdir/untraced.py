"""A trial where ptrace is denied, as it is for a pool that a cell has opened.

Its calls can then be refused, but not redirected. So it moves into a whole copy of its current
folder. Elsewhere it can only make files, in place, which are removed if it loses.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import stat
from collections.abc import Collection

from ..branching import Refused, calls
from ..supervisor.tasks import take_turns
from ..tracing import call_paths
from .bounds import SELDOM_CHANGED
from .mirror import SPARE_BYTES, SPARE_FILES, Mirror, Place

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_MADE, _MAX_NEIGHBOURS = 100_000, 256
_OWN_DESCRIPTORS = re.compile(r"/dev/(std(in|out|err)$|fd/)|/proc/(thread-)?self/")


def rules(action: int) -> list[calls.Rule]:
    changes = (name for name, (*_, uses) in calls.CALLS.items() if uses and uses[0].kind != "look")
    return [calls.Rule(name, action, calls.OPEN_FLAGS.get(name), _WRITING) for name in changes]


async def fill(mirror: Mirror, folder: str) -> None:
    """Copy a folder. Stand-ins lead to what lies beside it on the way, as `../data` does."""
    pending, files, size = [mirror.place_of(folder).path], SPARE_FILES, SPARE_BYTES
    while pending:
        mirror.place_folder(mirror.place_of(f"{pending[-1]}/"))
        for place in _entries(mirror, pending.pop(), SPARE_FILES + 1):
            await take_turns()
            is_wanted = os.path.basename(place.path) not in SELDOM_CHANGED
            is_wanted &= not mirror.root.startswith(f"{place.path}/")
            is_file = stat.S_ISREG(place.mode) and os.access(place.path, os.R_OK)
            files, size = files - 1, size - (os.path.getsize(place.path) if is_file else 0)
            if min(files, size) < 0:
                raise Refused(
                    f"with ptrace denied here, a candidate needs a copy of its current folder, and "
                    f"that has over {SPARE_FILES:,} entries or {SPARE_BYTES >> 20} MB; change to a "
                    "smaller folder first, or run the candidates on forks"
                )
            if is_file and os.stat(place.path).st_nlink == 1:  # two copies of one file would differ
                mirror.copy(place, place.path)
            elif place.is_folder and is_wanted and os.access(place.path, os.R_OK | os.X_OK):
                pending.append(place.path)
            else:
                mirror.stand_in(place, place.path)
    while folder != "/":
        for place in _entries(mirror, folder := os.path.dirname(folder), _MAX_NEIGHBOURS):
            if not place.inode:
                mirror.stand_in(place, place.path)
    mirror.sources.clear()  # nothing tells when Linux removes a folder, and reuses its inode


def _entries(mirror: Mirror, folder: str, most: int) -> list[Place]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        above = mirror.place_of(folder)
        return [mirror.step(above, each.name) for each in itertools.islice(entries, most)]
    return []


class Checks:
    """Allows or refuses each call of one trial that changes a file."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self.made: set[str] = set()
        """The files and folders that it has made outside its mirror."""

    def decide(
        self, thread: int, name: str, arguments: list[int], others: Collection[Checks]
    ) -> int:
        """The errno for a call, or 0 to let it go on."""
        source, mirror = None, self._mirror
        for use in calls.CALLS[name][2]:
            text = "" if use.path is None else call_paths.text_at(thread, arguments[use.path])
            folder = None if use.folder is None else arguments[use.folder]
            path = _real(thread, call_paths.absolute(thread, text, folder), use.follows)
            if not path or not (kind := self._kind(use, name, arguments, path)):
                continue
            copied = mirror.original_of(path)
            is_allowed = self._allows(kind, path, others)
            if not is_allowed or (copied and kind != "make" and os.path.lexists(copied)):
                mirror.touched.add(copied or path)
            if not is_allowed:
                return errno.EROFS
            if source and kind == "replace" and path in self.made:
                self.made.update(path + each[len(source) :] for each in _below(source))
            source = path
        return 0

    def remove_what_it_made(self, others: Collection[Checks]) -> None:
        """A folder that another trial made too stays for that one."""
        for path in sorted(self.made.difference(*(each.made for each in others)), reverse=True):
            with contextlib.suppress(OSError):
                (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def _kind(self, use: calls.Use, name: str, arguments: list[int], path: str) -> str | None:
        if use.kind != "open":
            return use.kind
        if os.path.exists(path) and not os.path.isfile(path):
            return None  # a device, a pipe, or a file with no name
        flags, copied = arguments[calls.OPEN_FLAGS[name]], self._mirror.original_of(path)
        if copied:
            self._mirror.note_opening(copied, flags)
        return ("make" if flags & os.O_EXCL else "replace") if flags & os.O_CREAT else "change"

    def _allows(self, kind: str, path: str, others: Collection[Checks]) -> bool:
        mirror, is_new = self._mirror, kind in ("make", "replace")
        if copied := mirror.original_of(path):
            has_twin = is_new and copied in self.made and os.path.isfile(copied)
            return not (has_twin or (kind == "remove" and mirror.stands_in_for(path) == copied))
        if mirror.bounds.is_direct(path) or path in self.made:
            return True
        is_claimed = any(path in other.made for other in others)
        if is_claimed or os.path.lexists(path):
            if is_claimed and kind == "make" and not os.path.isfile(path):
                self.made.add(path)
            return kind == "make"  # which fails by itself
        if is_new:  # of a file that is made under both its names, one would be lost
            if len(self.made) >= _MAX_MADE or os.path.isfile(mirror.root + path):
                return False
            self.made.add(path)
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
