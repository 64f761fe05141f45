"""Turns a tracer's report into the state of each file that was used, and tells when one changes."""

import os
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ...formats import safe_files
from ...inside.tracing import marks
from .. import preloads
from .keys import Key
from .states import ABSENT, UNKNOWABLE, UNLISTED, Accesses, Doubt, States

_WORTH_READING = 64 << 20  # of a file that was only looked at
_DETAILS = (*marks.FIELDS, marks.TAGS)


class Dependencies(BaseModel):
    """The state of every file and folder that a pass used."""

    model_config = ConfigDict(defer_build=True)

    files: dict[str, str] = {}
    statuses: dict[str, tuple[list[str], str]] = {}
    """For each path that exists, the details that were read, and what `States.as_found` gave."""
    listings: list[tuple[str, str, str]] = []
    """The folder, the kind and the digest of each listing."""
    preloaded: str = ""
    """The modules that the template looked for. A local file of such a name would replace one."""

    rooted: str | None = None
    """The project's path, if one of the files holds it. The pass then counts only there."""

    def hold(self, key: Key, states: States, folder: Path | None) -> bool:
        """Whether every path is still as the pass found it."""
        try:
            return (
                self.rooted in (None, key.project)
                and not self.first_change(key, states)
                and not preloads.overridden(folder, frozenset(self.preloaded.split()))
            )
        except KeyError:
            return False

    def first_change(self, key: Key, states: States) -> str | None:
        """The name of a path that is not as it was.

        Parents are checked before their children, so a link in a folder's place is never followed.
        """
        path_of = key.places.path_of
        for name, state in self.files.items():
            if states.of(path_of(name), by_status=state.startswith("status ")) != state:
                return name
        for name, (details, state) in self.statuses.items():
            if states.as_found(path_of(name), details, key.project) != state:
                return name
        for name, kind, state in self.listings:
            if states.listing(path_of(name), kind) != state:
                return name
        return None


def dependencies_from(report: Accesses, key: Key, states: States) -> Dependencies:
    """What the paths of a tracer's report hold now. Raises Doubt if one has changed meanwhile."""
    found = Dependencies()
    for path, (before, seen, written, listings) in sorted(report.paths.items()):
        name = key.places.name_of(path)
        shown = name.removeprefix("<project>/").replace("<project>", "its project")
        large = bool(before and before[1:] and before[1] > _WORTH_READING)
        state = states.of(path, by_status=large and seen < marks.CONTENT and not written)
        details = [each for each in _DETAILS if each in report.details.get(path, ())]
        rest = states.as_found(path, details, key.project)
        if UNKNOWABLE in (state, rest):
            raise Doubt(f"it used {shown}, which is no file that can be read")
        # After the digest, so that no change can come between the two unseen.
        if not as_it_was(before, marks.mark_of(marks.status(path)), seen, written):
            raise Doubt(f"{shown} changed after the notebook had looked at it")
        found.files[name] = state
        if rest:
            found.statuses[name] = (details, rest)
        if key.project and not found.rooted and seen and _names(key.project, path, state):
            found.rooted = key.project
        if state != ABSENT:
            _check_listings(states, path, listings, shown)
            found.listings += ((name, kind, digest) for kind, digest in listings.items())
    return found


def within_grants(report: Accesses, key: Key) -> Accesses:
    """The report, if it names only paths that the sandbox was granted. Raises Doubt."""
    granted = tuple(f"{mount.rstrip('/')}/" for mount in key.mounts)
    for path in report.paths:
        if not f"{path}/".startswith(granted) or os.path.normpath(path) != path or "\0" in path:
            raise Doubt(UNLISTED)
    return report


def _check_listings(states: States, path: str, listings: dict[str, str], shown: str) -> None:
    if any(states.listing(path, kind) != digest for kind, digest in listings.items()):
        raise Doubt(f"the names in {shown} changed after the notebook had listed them")


def _names(project: str, path: str, state: str) -> bool:
    if state.startswith("file") and path.startswith(f"{project}/"):
        return os.fsencode(project) in safe_files.read(Path(path), _WORTH_READING)
    return state.startswith("link") and project in state


def as_it_was(before: list[int] | None, now: list[int] | None, seen: int, written: bool) -> bool:
    """Whether the part of a path's status that the notebook saw is the same now as before."""
    if not written and seen:
        return before == now
    compared = {marks.UNSEEN: 0, marks.EXISTENCE: 2, marks.CONTENT: 3}.get(seen, 4)
    return not compared or (before or [])[:compared] == (now or [])[:compared]
