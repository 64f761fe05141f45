"""Where a file's settings may be."""

from collections.abc import Iterator
from pathlib import Path

_INSTALLED = ("site-packages", "dist-packages", "node_modules")


def upwards(folder: Path) -> Iterator[Path]:
    """It and those above it. An installed package is no part of the project around it."""
    for each in (folder, *folder.parents):
        if each.name in _INSTALLED:
            return
        yield each
