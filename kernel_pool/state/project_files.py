"""Finds the files in writable host folders that cells changed, which no undo restores."""

import collections
import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..policy import Policy
from ..sandboxes.walking import entries_below
from ..tasks import in_thread

_MAX_ENTRIES = 20_000
_QUICK = 0.005  # seconds. A listing that takes longer gets a tenth of the time while cells wait
_CLOCK_TICK = 20_000_000  # nanoseconds by which a file's time may be behind the clock

Period = tuple[int, int]
"""When a cell began and ended, as `time.time_ns` tells."""


class Listing(NamedTuple):
    times: dict[str, int]
    """When each file last changed, by its path."""
    is_whole: bool = True


class Changed(NamedTuple):
    written: list[str]
    removed: list[str]
    is_whole: bool
    """If not, the folders were too large to look at every file."""


class ProjectFiles:
    def __init__(self, policy: Policy) -> None:
        self.notebook = ""
        """The name of a file that its editor saves while cells run."""
        self._workdir, self._tops = policy.workdir, _writable(policy)
        self._last = Listing({})
        self._next_look = 0.0

    async def listing(self, *, in_haste: bool = False) -> Listing:
        """The files as they are. `in_haste`, a large project's may be a moment old."""
        began = time.monotonic()
        if self._tops and not (in_haste and began < self._next_look):
            found = await in_thread(self._list)
            self._last = self._last if found == self._last else found  # states then share one
            taken = time.monotonic() - began
            self._next_look = began + 10 * taken * (taken > _QUICK and len(found.times) > 500)
        return self._last

    async def changed(self, before: Listing | None, periods: Sequence[Period]) -> Changed:
        """The files that are not as `before`, unless that came about outside the periods."""
        now, earlier = await self.listing(), before.times if before else {}
        written = [
            path
            for path, when in now.times.items()
            if when != earlier.get(path)
            and any(began - _CLOCK_TICK <= when <= ended for began, ended in periods)
        ]
        missing = earlier.keys() - now.times.keys()
        removed = await in_thread(_removed, missing, periods[0][0]) if missing else []
        return Changed(self._names(written), self._names(removed), now.is_whole)

    def _list(self) -> Listing:
        times, is_whole = {}, True
        for top in self._tops:
            entries = [top] if os.path.isfile(top) else [*entries_below(top, _MAX_ENTRIES)]
            for entry in entries:
                with contextlib.suppress(OSError):
                    if not entry.is_dir():
                        times[os.fspath(entry)] = _changed_at(entry)
            sizes = collections.Counter(map(os.path.dirname, entries))
            is_whole &= len(entries) + len(sizes) < _MAX_ENTRIES
            is_whole &= _MAX_ENTRIES // 10 not in sizes.values()
        return Listing(times, is_whole)

    def _names(self, paths: list[str]) -> list[str]:
        """Relative to the working folder where they are in it, and without Jupyter's own files."""
        prefix = os.path.join(self._workdir, "") if self._workdir else ""
        names = (path.removeprefix(prefix) for path in paths if ".ipynb_checkpoints" not in path)
        return sorted({*names} - {self.notebook, f".~{self.notebook}"})


def _writable(policy: Policy) -> list[Path]:
    """The granted paths that cells can change, without those that are inside another."""
    tops, workdir = {*policy.write}, policy.workdir
    if workdir and not any(map(workdir.is_relative_to, policy.read)):
        tops.add(workdir)
    return sorted(top for top in tops if tops.isdisjoint(top.parents))


def _changed_at(path: str | os.PathLike[str]) -> int:
    info = os.lstat(path)
    return info.st_ctime_ns if os.name == "posix" else info.st_mtime_ns


def _removed(paths: set[str], since: int) -> list[str]:
    """Those that are gone from a folder which has changed since then."""

    def is_recent(path: str) -> bool:
        with contextlib.suppress(OSError, StopIteration):
            return (
                _changed_at(next(filter(os.path.isdir, Path(path).parents))) >= since - _CLOCK_TICK
            )
        return True

    return [path for path in paths if not os.path.lexists(path) and is_recent(path)]
