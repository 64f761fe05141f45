"""Finds the files for which keeping a trial's changes would lose someone's work.

Each function gives the kind of obstacle by real path. `session.race` words them.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .. import processes
from ..branching import holders, mappings
from ..branching.descriptors import Descriptor, Identity
from ..supervisor.tasks import take_turns
from .keeping import Difference
from .mirror import Mirror

_SIDE_FILES = ("-wal", ".wal", "-journal")  # of SQLite and DuckDB
_SQLITE, _SAMPLE = b"SQLite format 3\0", 1 << 16


class Inherited(NamedTuple):
    """A descriptor through which a trial's session writes, as it was when the trial began."""

    path: str
    number: int
    identity: Identity
    offset: int
    is_mapped: bool


async def of_locks_and_edits(
    mirror: Mirror, found: Difference, logs: Collection[str]
) -> dict[str, str]:
    """A file is `locked` by another process, `held` by the trial's session, or `outdated`."""
    kinds, gone = {}, set(found.gone)
    changed = {each.path: each for each in found.changed if stat.S_ISREG(each.mode)}
    for path in (*found.gone, *changed, *logs):
        await take_turns()
        if mirror.bounds.is_cache(path):
            continue
        is_edited = path in changed and not changed[path].is_new
        if is_edited and path not in mirror.emptied and mirror.is_outdated(path):
            kinds[path] = "outdated"
        stems = [path.removesuffix(each) for each in _SIDE_FILES if path.endswith(each)]
        for stem in stems:
            if stem in mirror.written and mirror.is_outdated(stem):
                kinds[stem] = "outdated"
        for real in filter(os.path.isfile, stems if path in logs else (path, *stems)):
            stays = is_edited if real == path else path not in gone
            if kind := _lock_in_the_way(mirror, real, real == path, stays):
                kinds[real] = kind
    return kinds


def _lock_in_the_way(mirror: Mirror, real: str, is_changed: bool, stays: bool) -> str | None:
    """For a file that is changed itself, or whose side file is. What is changed `stays` if it
    is still the same file, which a session with a shared lock then reads again.
    """
    holding = holders.of(real)
    in_the_way = [each for each in holding if each.is_exclusive or not stays]
    if mirror.others_holding(real, holding if is_changed else in_the_way):
        return "locked"
    return "held" if in_the_way else None


def of_session(
    mirror: Mirror,
    found: Difference,
    logs: dict[str, str],
    inherited: list[Inherited],
    files: list[Descriptor],
) -> dict[str, str]:
    """A file is `open` if the trial changed it through an object that the session has too.

    The session's object, such as a `ZipFile`, would go on from what it last knew of the file.
    `logs` has the file with what was added to each log, and `files` are the trial's.
    """
    changed = {each.path: each for each in found.changed}
    now = {number: each for each in files for number in each.numbers}
    kinds = {}
    for path, number, identity, offset, is_mapped in inherited:
        is_edited = path in changed and not changed[path].is_new
        if path in logs:
            is_stale = b"\0" in _start_of(logs[path])  # lines of text need no memory of the rest
        elif is_edited and (
            is_mapped or _is_sqlite(mirror.root + path)
        ):  # these read the file afresh
            is_stale = False
        elif path in changed or path in found.gone:
            file = now.get(number)
            is_unused = file and (mirror.identity(file.identity), file.offset) == (identity, offset)
            is_stale = not (is_unused and path in mirror.touched)  # changed by its name alone
        else:
            is_stale = False
        if is_stale and not mirror.bounds.is_cache(path):
            kinds[path] = "open"
    return kinds


def _is_sqlite(path: str) -> bool:
    stem = path.removesuffix("-wal").removesuffix("-shm").removesuffix("-journal")
    return _start_of(stem).startswith(_SQLITE)


def _start_of(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", 0) as file:
        return file.read(_SAMPLE)
    return b""


async def of_children(
    mirror: Mirror, found: Difference, spools: dict[str, str], kernel: int, own: Collection[int]
) -> dict[str, str]:
    """A file is `in use` if a process other than the `kernel` has the trial's copy open.

    So is a new folder that such a process is in. Only the kernel can be moved to the real one.
    `spools` has the log of each spool. The kernel's `own` processes may be in any folder: a shell
    is told to change its folder, and the others only serve a library.
    """
    new = {each.path for each in found.changed if each.is_new}
    kinds = {}
    for pid in {*processes.all_pids()} - {kernel, os.getpid()}:
        await take_turns()
        for copy in _used_by(pid, (f"{mirror.root}/", *spools)):
            path = spools.get(copy) or mirror.original_of(copy) or ""
            if mirror.bounds.is_cache(path) or path.startswith("/dev/shm/sem."):
                continue
            is_lost = os.path.isfile(copy) and not (path in new and _can_link(mirror, copy, path))
            if is_lost or (path in new and pid not in own and os.path.isdir(copy)):
                kinds[path] = "in use"
    return kinds


def _used_by(pid: int, starts: tuple[str, ...]) -> Iterator[str]:
    """The files and folders that a process has open or is in. A reader would miss later writes."""
    yield from (path for path, _ in processes.open_paths(pid) if path.startswith(starts))
    with contextlib.suppress(OSError):  # it has ended, or is outside the sandbox
        yield from (e.path for e in mappings.shared(pid) if e.path.startswith(starts))


def _can_link(mirror: Mirror, copy: str, path: str) -> bool:
    """Whether the copy itself can become the real file."""
    folder = os.path.dirname(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    with contextlib.suppress(OSError):
        os.link(
            copy, probe := mirror.bounds.beside_mirror(f"{folder}/.kpool-{os.urandom(6).hex()}")
        )
        os.unlink(probe)
        return True
    return False
