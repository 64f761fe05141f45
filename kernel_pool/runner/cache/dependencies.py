"""Turns a tracer's report into the states that a pass rests on, and checks them later."""

import os
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ...formats import safe_files
from ...inside import marks
from .. import preloads
from .keys import Key
from .states import ABSENT, UNKNOWABLE, Doubt, States

_WORTH_READING = 64 << 20  # of a file that was only looked at
_DETAILS = (*marks.FIELDS, marks.TAGS)


class Dependencies(BaseModel):
    model_config = ConfigDict(defer_build=True)

    files: dict[str, str] = {}
    statuses: dict[str, tuple[list[str], str]] = {}
    """For each that exists, the details that were read, and what `States.as_found` gave."""
    listings: list[tuple[str, str, str]] = []
    """(folder, kind, digest)"""
    preloaded: str = ""
    """The modules that its template looked for, which a local file would have replaced."""

    rooted: str | None = None
    """The project's path, if one of those files spells it out. It would not pass elsewhere."""

    def hold(self, key: Key, states: States, folder: Path | None) -> bool:
        """Parents come before their children, so a link in a folder's place ends it in time."""
        path_of = key.places.path_of
        try:
            return (
                self.rooted in (None, key.project)
                and all(
                    states.of(path_of(name), by_status=state.startswith("status ")) == state
                    for name, state in self.files.items()
                )
                and all(
                    states.as_found(path_of(name), details, key.project) == state
                    for name, (details, state) in self.statuses.items()
                )
                and all(
                    states.listing(path_of(n), kind) == state for n, kind, state in self.listings
                )
                and not preloads.overridden(folder, frozenset(self.preloaded.split()))
            )
        except KeyError:
            return False


class _Report(BaseModel):
    model_config = ConfigDict(defer_build=True)

    doubt: str | None
    paths: dict[str, tuple[list[int] | None, int, bool, dict[str, str]]]
    details: dict[str, list[str]] = {}


def from_report(data: bytes, key: Key, states: States, preloaded: frozenset[str]) -> Dependencies:
    """The sandbox must have ended. Raises Doubt."""
    report = _checked(data, key)
    found = Dependencies(preloaded=" ".join(sorted(preloaded)))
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
        if not _as_it_was(before, marks.mark_of(marks.status(path)), seen, written):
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


def _checked(data: bytes, key: Key) -> _Report:
    try:
        report = _Report.model_validate_json(data)
    except ValueError:
        raise Doubt("the files that it used could not be listed") from None
    if report.doubt:
        raise Doubt(report.doubt[:200])
    granted = tuple(f"{mount.rstrip('/')}/" for mount in key.mounts)
    for path in report.paths:
        if not f"{path}/".startswith(granted) or os.path.normpath(path) != path or "\0" in path:
            raise Doubt("the files that it used could not be listed")
    return report


def _check_listings(states: States, path: str, listings: dict[str, str], shown: str) -> None:
    if any(states.listing(path, kind) != digest for kind, digest in listings.items()):
        raise Doubt(f"the names in {shown} changed after the notebook had listed them")


def _names(project: str, path: str, state: str) -> bool:
    if state.startswith("file") and path.startswith(f"{project}/"):
        with safe_files.open_regular(Path(path)) as file:
            return os.fsencode(project) in file.read(_WORTH_READING)
    return state.startswith("link") and project in state


def _as_it_was(before: list[int] | None, now: list[int] | None, seen: int, written: bool) -> bool:
    """Whether a second run would learn the same of this path as the first did."""
    if not written and seen:
        return before == now
    compared = {marks.UNSEEN: 0, marks.EXISTENCE: 2, marks.CONTENT: 3}.get(seen, 4)
    return not compared or (before or [])[:compared] == (now or [])[:compared]
