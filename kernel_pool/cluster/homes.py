"""Writes what workers bring back into a project, over nothing that they have not seen."""

import contextlib
import hashlib
import os
from collections.abc import Collection
from pathlib import Path

from .. import safe_files
from . import parcels
from .parcels import Files

ASIDE = ".from-worker"


class Home:
    def __init__(
        self, top: Path, sent: dict[str, tuple[int, ...] | None] | None, apart: Collection[Path]
    ) -> None:
        """With nothing `sent`, it is no project, and takes no file. Those `apart` are notebooks
        that are saved over themselves, and come by another way.
        """
        self._top, self._known, self._apart = top, sent, apart
        self._written: dict[str, tuple[str, int, bytes]] = {}
        """Each file's last writer and its turn, and a digest of what it wrote."""

    def take(self, files: Files, worker: str, turn: int) -> tuple[list[str], list[str]]:
        """Gives the files that another worker had written too, and why any could not be saved."""
        if self._known is None:
            return [], []
        due: Files = {}
        replaced, failed = [], []
        for name, file in files.items():
            digest = hashlib.sha256(file[0]).digest() if file else b""
            writer, last, before = self._written.get(name, (worker, turn, digest))
            if self._top / name in self._apart or (writer == worker and last > turn):
                continue
            now = None if name.endswith("/") else parcels.stamp(self._top / name)
            if now not in (None, self._known.get(name)):
                due |= {name + ASIDE: file} if file else {}
                theirs = f", and the worker's is {name}{ASIDE}" * bool(file)
                failed.append(f"{name} was not sent, or has changed here, so it is kept{theirs}")
                continue
            due[name], self._written[name] = file, (worker, turn, digest)
            replaced += [name] * (writer != worker and before != digest)
        failed += [f"{name} cannot be saved here" for name in parcels.write(self._top, due)]
        self._known |= {name: parcels.stamp(self._top / name) for name in due}
        return replaced, failed

    def so_far(self) -> Files:
        files: Files = {}
        for name in self._written:
            path = self._top / name
            files[name] = (b"", 0) if name.endswith("/") and path.is_dir() else None
            with contextlib.suppress(OSError), safe_files.open_regular(path) as file:
                files[name] = file.read(), os.fstat(file.fileno()).st_mode
        return files
