"""Finds a file that one fork of a sweep wrote and another used, from the tracer's reports.

A name that the shared cells chose is the same in every fork, where separate runs might each have
had their own. So are the private folders.
"""

import posixpath
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict

from ..errors import KernelPoolError
from ..inside import marks
from ..inside.protocol import ListAccesses
from ..kernels.link import Supervisor
from ..sandboxes import tracing
from ..state.state import State


class Unwatched(KernelPoolError):
    """There is no telling which files a kernel used."""


class _Report(BaseModel):
    model_config = ConfigDict(defer_build=True)

    doubt: str | None
    paths: dict[str, tuple[list[int] | None, int, bool, dict[str, str]]]
    folders: set[str] = set()


@dataclass
class _Used:
    """Real paths. Only `made` and `listed` hold folders."""

    written: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    made: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)


def plan() -> dict[str, Any]:
    """For a kernel's tracer. Raises CannotStart."""
    return tracing.plan() | {"within": ["/"], "without": ["/proc", "/sys"]}


class Clashes:
    """Its methods raise Unwatched."""

    def __init__(self) -> None:
        self._shared: list[Supervisor] = []
        self._new_folders: set[str] = set()
        self._writers: dict[str, str] = {}  # each path's first, by its label
        self._readers: dict[str, str] = {}
        self._fillers: dict[str, str] = {}  # of the new folders
        self._listers: dict[str, str] = {}

    async def begin(self, leader: State) -> None:
        """Call it when the shared cells have run. What they used is no combination's."""
        self._shared = [each.kernel.supervisor for each in leader.slots]
        self._new_folders = (await self._used(leader, so_far=True)).made

    async def add(self, label: str, state: State) -> str | None:
        """End a combination's kernels, and say how it clashes with an earlier one."""
        used = await self._used(state)
        filled = {*map(posixpath.dirname, used.written | used.made)} & self._new_folders
        listed = used.listed & self._new_folders
        checks = (
            (used.written, self._writers, "it wrote {0}, and so did the combination {1}"),
            (used.written, self._readers, "it wrote {0}, which the combination {1} looked for"),
            (used.read, self._writers, "it looked for {0}, which the combination {1} wrote"),
            (filled, self._listers, "it wrote in {0}, which the combination {1} listed"),
            (listed, self._fillers, "it listed {0}, in which the combination {1} wrote"),
        )
        found = None
        for paths, others, words in checks:
            if not found and (both := paths & others.keys()):
                found = words.format(min(both), others[min(both)])
        for paths, users in (
            (used.written, self._writers),
            (used.read, self._readers),
            (filled, self._fillers),
            (listed, self._listers),
        ):
            users |= dict.fromkeys(paths - users.keys(), label)
        return found

    async def _used(self, state: State, so_far: bool = False) -> _Used:
        used = _Used()
        for kernel in (each.kernel for each in state.slots):
            report = _checked((await kernel.ask(ListAccesses(so_far))).data)
            granted = tuple(f"{path}/" for path, _ in kernel.supervisor.grants.mounts)
            is_shared = kernel.supervisor in self._shared
            for path, (before, seen, written, listings) in report.paths.items():
                is_granted = path.startswith(granted)
                if _is_a_device(path) or not (is_granted or (is_shared and not _is_a_cache(path))):
                    continue
                if path in report.folders:
                    used.made.update([path] * written)
                    used.listed.update([path] * bool(listings))
                elif written and not (is_granted and _is_unchanged(path, before)):
                    used.written.add(path)
                elif seen or written:
                    used.read.add(path)
        return used


def _checked(data: bytes) -> _Report:
    try:
        report = _Report.model_validate_json(data)
    except ValueError:
        raise Unwatched("the files that it used could not be listed") from None
    if report.doubt:
        raise Unwatched(report.doubt[:200])
    return report


def _is_unchanged(path: str, before: list[int] | None) -> bool:
    """SQLite, for one, opens a file for writing in order to read it."""
    return before is not None and "\0" not in path and marks.mark_of(marks.status(path)) == before


def _is_a_device(path: str) -> bool:
    return path.startswith("/dev/") and not path.startswith("/dev/shm/")


def _is_a_cache(path: str) -> bool:
    """The caches and settings in the private home, which local runs would share as well. What
    `%pip install` adds there is meant for one run.
    """
    return "/home/." in path and "/home/.kpool/packages/" not in path
