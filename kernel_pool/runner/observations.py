"""What one cell of a notebook read and wrote, and whether a clean run would find the same now."""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..inside.tracing import marks
from ..kernels.kernel import Kernel
from ..policy import Policy
from ..sandboxes.grants import sandbox_path
from .cache.dependencies import Dependencies, as_it_was, dependencies_from, within_grants
from .cache.keys import Key, Places
from .cache.states import Accesses, Doubt, States

_WORTH_READING = 16 << 20  # a larger file that is only read is known by its size and times
_OF_PACKAGES = ("/site-packages", "/dist-packages")
_OF_LOCKS = re.compile(r"/dev/shm(/sem\..*)?")  # each has a name of its own, and is soon removed

Mark = list[int] | None


@dataclass(frozen=True)
class Scope:
    """The parts of a sandbox whose use is observed."""

    key: Key
    own: tuple[str, ...]
    """The folders that the user granted. Their files are compared by content."""
    work: str
    """The private working folder."""
    shown_from: str
    """The folder from which messages name a file."""
    has_network: bool
    unsaved: tuple[str, ...]
    """The folders that no state holds and no grant names."""

    @classmethod
    def of(cls, kernel: Kernel, policy: Policy, root: str) -> "Scope":
        """`root` holds the kernel's private folders."""
        grants = kernel.supervisor.grants
        key = Key("", None, Places({}), tuple(path for path, _ in grants.mounts), ())
        named = (*policy.read, *policy.write, *filter(None, [policy.workdir]))
        own = tuple(f"{sandbox_path(path.resolve())}/" for path in named)
        folder = own[-1] if policy.workdir else "\0"
        has_own_shm = kernel.sandbox.name == "bubblewrap" or grants.covers("/dev/shm")
        unsaved = () if has_own_shm else ("/dev/shm/",)
        return cls(key, own, f"{root}/work/", folder, grants.network or grants.proxy, unsaved)

    def shown(self, text: str) -> str:
        text = text.replace(self.shown_from, "")
        return text.replace(f" {self.shown_from[:-1]} ", " its folder ")

    def is_own(self, path: str) -> bool:
        is_installed = any(f"{each}/" in f"{path}/" for each in _OF_PACKAGES)
        return f"{path}/".startswith(self.own) and not is_installed


class Observation:
    """Making one reads the files that the cell used, so do that before the next cell runs."""

    def __init__(self, answers: Sequence[bytes], scope: Scope, states: States | None) -> None:
        """`answers` has the tracer's report for each kernel.

        Without `states`, the cell is not to be kept, and no file is read.
        """
        self._scope = scope
        self.is_blind = False
        """There is no sure record of what it used."""
        self.doubt: str | None = None
        """Why the cell cannot be kept, as a clause about it."""
        self.connected = self.stays_connected = self.reads_details = False
        self.looks: dict[str, Mark] = {}
        """The status of each granted path as the cell found it."""
        self.written: set[str] = set()
        self.listed: dict[str, tuple[frozenset[str], bool]] = {}
        """The names in each of the user's folders that it listed, and whether it saw just those."""
        self._private: set[str] = set()
        self._private_listed: set[str] = set()
        self._by_status: dict[str, Mark] = {}
        self._by_content: list[Dependencies] = []
        self._inodes: dict[str, int | None] = {}  # of the files that it left open to write
        for data in answers:
            try:
                self._take(self._report(data), states)
            except Doubt as reason:
                self.doubt = self.doubt or scope.shown(str(reason))

    @functools.cached_property
    def folders(self) -> set[str]:
        """The user's folders in which it looked."""
        return {*filter(self._scope.is_own, {*map(posixpath.dirname, self.looks), *self.listed})}

    def change(self, states: States) -> str | None:
        """A granted file or folder that is no longer as the cell left it."""
        # Before the comparison, so that no change can come between the two unseen.
        self.looks |= {path: mark(path) for path in self.looks.keys() - self._by_status.keys()}
        found = next((path for path, was in self._by_status.items() if mark(path) != was), None)
        for each in self._by_content:
            found = found or each.first_change(self._scope.key, states)
        found = found or next((p for p, was in self._inodes.items() if _inode(p) != was), None)
        return found and self._scope.shown(f" {found} ").strip()

    def note_details(self, later: "Observation") -> None:
        """A later cell has read fields of a file's status, which this cell may have taken."""
        statuses = (pair for each in later._by_content for pair in each.statuses.items())
        if shared := {path: now for path, now in statuses if now[0] and path in self.looks}:
            self._by_content.append(Dependencies(statuses=shared))

    def used_one_of(self, private: Collection[str]) -> str | None:
        """The first of these paths of the private working folder that it used."""
        listed = (each for each in private if posixpath.dirname(each) in self._private_listed)
        return min(self._private.intersection(private).union(listed), default=None)

    def _report(self, data: bytes) -> Accesses:
        """The report for the granted paths. This notes the others."""
        try:
            report, work = Accesses.parse(data), self._scope.work
            for path in [each for each in report.paths if f"{each}/".startswith(work)]:
                self._private.add(name := path[len(work) :])
                self._private_listed.update([name] * ("all" in report.paths.pop(path)[3]))
            for path in [e for e in report.paths if f"{e}/".startswith(self._scope.unsaved)]:
                is_listed = report.paths.pop(path)[3]
                if is_listed or not _OF_LOCKS.fullmatch(path):
                    self.doubt = f"it used {path}, which this sandbox cannot put back"
            return within_grants(report, self._scope.key)
        except Doubt:
            self.is_blind = True
            raise

    def _take(self, report: Accesses, states: States | None) -> None:
        self.connected |= report.connected and self._scope.has_network
        self.reads_details |= bool(report.details)
        self.stays_connected |= report.stays_connected
        for path, (before, seen, written, listings) in [*report.paths.items()]:
            is_own = self._scope.is_own(path)
            if path.endswith(_OF_PACKAGES):
                before = mark(path)
            if seen:
                self.looks.setdefault(path, before)
            if written:
                self.written.add(path)
            elif is_own and "all" in listings:
                self.listed[path] = names_in(path), _is_as_listed(path, listings["all"])
            is_large = bool(before and before[1:] and before[1] > _WORTH_READING)
            # A folder's status does not tell which names it has. Imports list the installed ones.
            needs_more = path in report.details or ("all" in listings and "/lib/python" not in path)
            if not (written or needs_more) and (is_large or not is_own):
                self._by_status[path] = before
                del report.paths[path]
        if states:
            _check_repeatable(report)
            self._by_content.append(dependencies_from(report, self._scope.key, states))
            self._inodes |= {path: _inode(path) for path in self.written.intersection(report.held)}


def _check_repeatable(report: Accesses) -> None:
    """Raise Doubt if the cell, run again on the files that it left, could leave others."""
    added = {*report.added}
    for path, (before, seen, written, _) in report.paths.items():
        if path in added and mark(path) != before:
            raise Doubt(f"it adds to {path}, or changes it in place")
        if written and not as_it_was(before, mark(path), seen, written):
            did = "changed" if before else "made"
            raise Doubt(f"it looked at {path} before it {did} that")


def mark(path: str) -> Mark:
    """A path's status. That of a folder of packages changes when one is installed."""
    info = marks.status(path)
    return (
        [info.st_mode, 0, info.st_mtime_ns]
        if info and path.endswith(_OF_PACKAGES)
        else (marks.mark_of(info))
    )


def names_in(folder: str) -> frozenset[str]:
    with contextlib.suppress(OSError):
        return frozenset(os.listdir(folder)) - {"__pycache__"}
    return frozenset()


def _inode(path: str) -> int | None:
    info = marks.status(path)
    return info and info.st_ino


def _is_as_listed(folder: str, digest: str) -> bool:
    with contextlib.suppress(OSError):
        return marks.listing(folder, only_packages=False) == digest
    return False
