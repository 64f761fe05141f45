"""Finds the paths that two candidates of a race have changed in ways that cannot both be kept."""

from __future__ import annotations

import filecmp
import json
import os
from typing import NamedTuple


class Change(NamedTuple):
    kind: str
    """gone, folder, link, file, added (a file that was appended to), mapped or log."""
    value: str = ""
    """A link's target, where a file's new content is, or a digest of what a mapping changed."""
    mode: int = 0


def save(changes: dict[str, Change], listing: str) -> None:
    with open(listing, "w") as file:
        json.dump(changes, file)


def find(listings: list[str]) -> list[tuple[str, int, int]]:
    """(path, one, other) for each clash, with the two candidates' places in `listings`."""
    by_path: dict[str, list[tuple[int, Change]]] = {}
    for place, listing in enumerate(listings):
        with open(listing) as file:
            for path, change in json.load(file).items():
                if "/__pycache__/" not in path:  # bytecode names the mirror, and any copy will do
                    by_path.setdefault(path, []).append((place, Change(*change)))
    found: dict[str, tuple[str, int, int]] = {}
    for path, changes in sorted(by_path.items()):
        first, change = changes[0]
        for place, other in changes[1:]:
            if not _agree(change, other):
                found.setdefault(path, (path, first, place))
        # What one has made in a folder needs that folder, which another may have taken away.
        for place in (place for place, each in changes if each.kind != "gone"):
            above = path
            while (above := os.path.dirname(above)) != "/":
                for taker, each in by_path.get(above, ()):
                    if taker != place and each.kind != "folder":
                        found.setdefault(above, (above, min(taker, place), max(taker, place)))
    return list(found.values())


def _agree(one: Change, other: Change) -> bool:
    if (one.kind, one.mode) != (other.kind, other.mode):
        return False
    if one.kind == "file":
        return filecmp.cmp(one.value, other.value, shallow=False)
    # Each one's lines are added to a log. Of two equal appends, one would be lost.
    return one.kind == "log" or (one.kind != "added" and one.value == other.value)
