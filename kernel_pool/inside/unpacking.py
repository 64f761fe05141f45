"""Unpacks a tar file that the host has made. `sdk.load` sends this module too."""

import os
import tarfile


def unpack(archive: str, to: str) -> None:
    """Unpack `archive` in the folder `to`, and delete it."""
    os.makedirs(to, exist_ok=True)
    with tarfile.open(archive) as packed:
        packed.extraction_filter = lambda member, _: member  # the host chose the names
        packed.extractall(to)
    os.remove(archive)
