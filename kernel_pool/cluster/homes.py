"""Writes what workers bring back into a project, over nothing that they have not seen."""

import contextlib
import itertools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..formats import safe_files
from . import parcels
from .parcels import Files

ASIDE = ".from-worker"


@dataclass(frozen=True)
class Sender:
    """Where some files came from."""

    notebook: str
    worker: str
    turn: int
    """Of two answers from one worker, the later has the newer files."""
    stage: int
    """A worker has seen all that was written in the stages before."""


@dataclass
class Taken:
    clashes: list[str] = field(default_factory=list)
    """A sentence for each file that another worker had changed too."""
    unsaved: list[str] = field(default_factory=list)
    """A sentence for each other file that is not in its place."""


class Home:
    def __init__(
        self,
        top: Path,
        sent: dict[str, tuple[int, ...] | None] | None,
        saved: Collection[Path],
        protected: Mapping[Path, bool] | None = None,
    ) -> None:
        """With nothing `sent`, it is no project, and takes no file. The `saved` notebooks come by
        another way. Of the `protected` paths that hold a file, the deepest says if it is closed.
        """
        self._top, self._known, self._protected = top, sent, protected or {}
        self._saved = [each.relative_to(top).as_posix() for each in saved if top in each.parents]
        self._writers: dict[str, Sender] = {}
        """For each file that was changed in its place, the last to do so."""
        self._turns: dict[tuple[str, str], int] = {}  # by file and worker, as is the next
        self._asides: dict[tuple[str, str], str] = {}

    def take(self, files: Files, sender: Sender) -> Taken:
        taken = Taken()
        if self._known is None:
            return taken
        due: Files = {}
        for name, file in files.items():
            if self._turns.get((name, sender.worker), -1) > sender.turn:
                continue
            self._turns[name, sender.worker] = sender.turn
            is_folder = name.endswith("/")
            now = None if is_folder else parcels.stamp(self._top / name)
            if self._is_closed(name):
                taken.unsaved.append(
                    f"{name} was left as it is, since programs here run it unasked; "
                    "to let cells change it, grant it by name with --write"
                )
            elif (rival := self._rival(name, sender)) and not is_folder and (file or now):
                taken.clashes.append(_clash(name, rival, now, self._set_aside(name, files, sender)))
            elif now not in (None, self._known.get(name)):
                aside = self._set_aside(name, files, sender)
                theirs = f", and the worker's is {aside}" * bool(aside)
                taken.unsaved.append(
                    f"{name} was not sent, or has changed here, so it is kept{theirs}"
                )
            else:
                due[name], self._writers[name] = file, sender
        taken.unsaved += [f"{name} cannot be saved here" for name in parcels.write(self._top, due)]
        self._known |= {name: parcels.stamp(self._top / name) for name in due}
        return taken

    def so_far(self) -> Files:
        """All that the run has changed, for a worker that has not seen it."""
        files: Files = {}
        for name in (*self._writers, *self._saved):
            path = self._top / name
            files[name] = (b"", 0) if name.endswith("/") and path.is_dir() else None
            with contextlib.suppress(OSError), safe_files.open_regular(path) as file:
                files[name] = file.read(), os.fstat(file.fileno()).st_mode
        return files

    def _is_closed(self, name: str) -> bool:
        places = ((path := self._top / name), *path.parents)
        return next((self._protected[each] for each in places if each in self._protected), False)

    def _rival(self, name: str, sender: Sender) -> Sender | None:
        """Who changed a file where the sender could not see that. Even equal files clash, since
        each may have added the same line.
        """
        last = self._writers.get(name)
        return (
            last if last and last.worker != sender.worker and last.stage == sender.stage else None
        )

    def _set_aside(self, name: str, files: Files, sender: Sender) -> str | None:
        """Save a worker's version beside the file, under a name of that worker's own."""
        if not (file := files[name]):
            return None
        names = (f"{name}{ASIDE}" + f"-{count}" * (count > 1) for count in itertools.count(1))
        free = (each for each in names if not os.path.lexists(self._top / each))
        aside = self._asides.setdefault((name, sender.worker), next(free))
        return None if parcels.write(self._top, {aside: file}) else aside


def _clash(name: str, rival: Sender, now: object, aside: str | None) -> str:
    theirs = f"that version is {name}" if now else "it was removed there"
    ours = f"this worker's is {aside}" if aside else "this worker has none to keep"
    return f"{name} was also changed on the worker that ran {rival.notebook}: {theirs}, and {ours}"
