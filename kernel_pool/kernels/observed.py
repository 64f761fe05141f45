"""Asks a supervisor what `inside/observing.py` finds."""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

from .kernel import Kernel


@dataclass(frozen=True)
class Observed:
    """The notes are a cell's own word, as its outputs are."""

    root: str = ""
    """The folder that holds the private ones."""
    notes: list[tuple[str, ...]] = field(default_factory=list)
    """Each has a kind and at least one more word."""
    saved: dict[str, str] = field(default_factory=dict)
    """The files in the private folders that may be results, each with a mark of its version."""
    links: list[str] | None = None
    """The project's links that calls followed out of the grants. None if they are not watched."""
    writable: list[str] | None = None
    """Those of the paths that were asked about."""


async def observe(kernel: Kernel, **order: Any) -> Observed:
    """It is empty if the sandbox has gone, which fails the cell in any case."""
    answer = await kernel.ask({"op": "observe", **order})
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        found = json.loads(answer.data)
        notes, links = found.get("notes", ()), found.get("links")
        return Observed(
            _word(found["root"]),
            [tuple(map(_word, note)) for note in notes if len(note) > 1],
            {_word(path): str(mark) for path, mark in found.get("saved", {}).items()},
            None if links is None else [_word(each[0]) for each in links],
            [*map(_word, found["writable"])],
        )
    return Observed()


def _word(value: Any) -> str:
    return str(value)[:20_000].replace("\0", "")
