"""What a supervisor tells the host after a cell: its notes, and the files that it saved."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator

from ..noticing import notes
from ..protocol import Observe, Observed

MAX_SAVED = 10_000

_MAX_ENTRIES = 100_000
# The folders in which libraries keep what they download or build, under names that are not hidden.
_CACHES = {
    "home": re.compile(
        r"scikit_learn_data|nltk_data|seaborn-data|tensorflow_datasets|gensim-data|"
        r"stanza_resources|mne_data"
    ),
    "tmp": re.compile(
        r"(torchinductor_|hsperfdata_|ipykernel_|joblib_memmapping_|pytest-of-).+|"
        r"node-compile-cache|dask-scratch-space(-\d+)?"
    ),
}
_OF_BASH = ("cell", "cell.failed")
# As Python, mktemp and Deno name theirs, unless they are given a prefix. Python's notes tell those.
_DRAWN = re.compile(r"tmp[a-z0-9_]{8}.*|tmp\.[A-Za-z0-9]{10}.*|[0-9a-f]{12,16}")


class Observer:
    def __init__(self, root: str) -> None:
        self.saved: dict[str, str] = {}
        """The files that the host was last told of, by the names that it has for them."""
        self._root = root
        self._temporary: set[str] = set()  # names
        self._told: dict[int, tuple[Observe, dict[str, str], dict[str, list[int]]]] = {}

    def observe(self, kernel: int, order: Observe) -> Observed:
        found = Observed(self._root, writable=[*filter(_is_writable, order.writable)])
        if not order.notes:
            return found
        noted, tops = [*map(tuple, self._notes(order))], self._tops(order)
        files = self._listing(order, tops)
        self._told[kernel] = order, tops, files
        self.saved = {os.fsencode(e).decode(errors="backslashreplace"): e for e in files}
        marks = {name: str(files[path]) for name, path in self.saved.items()}
        return found._replace(notes=noted, saved=marks)

    def is_quiet(self, kernel: int) -> bool:
        """Whether the host would hear nothing new if it asked again, so that it need not ask."""
        if kernel not in self._told:
            return False
        order, tops, files = self._told[kernel]
        has_notes = os.access(f"{self._root}/{order.notes}", os.F_OK)
        return not has_notes and self._listing(order, tops) == files

    def forget(self, kernel: int) -> None:
        self._told.pop(kernel, None)

    def _listing(self, order: Observe, tops: dict[str, str]) -> dict[str, list[int]]:
        return dict(itertools.islice(self._files(order, tops), MAX_SAVED + 1))

    def _notes(self, order: Observe) -> Iterator[list[str]]:
        private = (f"{self._root}/", *(["/tmp/"] if order.own_tmp else []))
        for note in notes.take(f"{self._root}/{order.notes}"):
            kind, last = note[0], note[-1]
            if kind == "temporary" and len(self._temporary) < _MAX_ENTRIES:
                self._temporary.add(last)
            # It does not lack what it has made by now.
            elif not (kind == "read" and last.startswith(private) and os.path.exists(last)):
                yield note

    def _tops(self, order: Observe) -> dict[str, str]:
        """The private folders, each with its kind."""
        tops = {f"{self._root}/{name}": name for name in ("home", "tmp")}
        if order.own_tmp:
            with contextlib.suppress(OSError):
                if os.path.samefile("/tmp", f"{self._root}/tmp"):
                    del tops[f"{self._root}/tmp"]
            tops["/tmp"] = "tmp"
        if order.own_shm and any(each.startswith("/dev/shm") for each in order.named):
            tops["/dev/shm"] = "shm"
        if order.work:
            tops[f"{self._root}/work"] = "work"
        return tops

    def _files(self, order: Observe, tops: dict[str, str]) -> Iterator[tuple[str, list[int]]]:
        """List the files, less hidden files, caches and temporary files that no parameter names."""
        named, room = order.named, _MAX_ENTRIES
        ways = [f"{each}/" for each in (*named, *order.project)]
        for top, kind in tops.items():
            pending = [top]
            while pending and room > 0:
                for entry, info in _own_entries(folder := pending.pop()):
                    room -= 1
                    leads_there = any(each.startswith(f"{entry.path}/") for each in ways)
                    is_below = entry.path.startswith(tuple(named))
                    if not leads_there and (
                        entry.path == self._root
                        or self._is_temporary(entry.name, info)
                        or _is_silent(entry.name, info, kind, folder == top, is_below)
                    ):
                        continue
                    if stat.S_ISDIR(info.st_mode):
                        pending.append(entry.path)
                    elif stat.S_ISREG(info.st_mode):
                        yield entry.path, [info.st_ino, info.st_size, info.st_mtime_ns]

    def _is_temporary(self, name: str, info: os.stat_result) -> bool:
        """Tell by the name, so that a temporary file which was renamed counts as a result."""
        is_private = not info.st_mode & 0o077
        return name in self._temporary or (is_private and bool(_DRAWN.fullmatch(name)))


def _own_entries(folder: str) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    """The entries of a folder, without the grants that are mounted there."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        device = os.stat(folder).st_dev
        for entry in entries:
            with contextlib.suppress(OSError):
                if (info := entry.stat(follow_symlinks=False)).st_dev == device:
                    yield entry, info


def _is_silent(name: str, info: os.stat_result, kind: str, at_top: bool, is_named: bool) -> bool:
    if at_top and kind in _CACHES and stat.S_ISDIR(info.st_mode) and _CACHES[kind].fullmatch(name):
        return True
    if name == "__pycache__" or (at_top and kind == "tmp" and name in _OF_BASH):
        return True
    return (kind == "shm" and not is_named) or (name[0] == "." and (at_top or not is_named))


def _is_writable(path: str) -> bool:
    """Whether a cell could change or replace it."""
    try:
        return os.path.islink(path) or not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:
        return True
