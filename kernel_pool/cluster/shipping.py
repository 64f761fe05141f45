"""Sends a project's files to the workers, and saves here what they have changed."""

import contextlib
import io
import itertools
import os
import stat
import tarfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ..errors import InvalidRequest
from ..formats import safe_files
from ..project.files import is_environment

MAX_SIZE, MAX_FILES = 512 << 20, 100_000
_LEFT_OUT = {"__pycache__", ".ipynb_checkpoints"}
_KEEP_THERE = (
    "leave its data out with --exclude, keep that at the same path on the workers, "
    "and grant it with --read"
)
_WITHHELD = "KPOOL.withheld"  # in the archive, the size of a file that has no content there

Files = dict[str, tuple[bytes, int] | None]
"""Maps a file's name in the project to its bytes and mode, or to None if it was removed. A folder's
name ends in a slash.
"""

_WORKERS_COPY = ".from-worker"


def pack(
    top: Path,
    left_out: Callable[[Path], bool],
    extra: Mapping[str, Path],
    is_withheld: Callable[[Path], bool] = lambda _: False,
) -> bytes:
    """An archive of a folder, without `.git` and environments, and with the `extra` files.

    A withheld file arrives with its name and size, and cannot be opened. So code that needs it
    fails, where it would pass over a file that is missing.
    """
    buffer, room = io.BytesIO(), MAX_SIZE
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        found = {path.relative_to(top).as_posix(): path for path in _walk(top, left_out)}
        for name, path in (found | dict(extra)).items():
            entry = tarfile.TarInfo(name)
            try:
                status = path.lstat()
                entry.mode, entry.mtime = status.st_mode & 0o777, status.st_mtime
                if stat.S_ISREG(status.st_mode) and name not in extra and is_withheld(path):
                    entry.pax_headers = {_WITHHELD: str(status.st_size)}
                    archive.addfile(entry)
                elif stat.S_ISREG(status.st_mode):
                    if (room := room - status.st_size) < 0:
                        raise InvalidRequest(
                            f"with {name}, {top} is over {MAX_SIZE >> 20} MB to send; {_KEEP_THERE}"
                        )
                    entry.size = status.st_size
                    with safe_files.open_regular(path) as file:
                        archive.addfile(entry, file)
                elif stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    entry.type = tarfile.SYMTYPE if path.is_symlink() else tarfile.DIRTYPE
                    entry.linkname = _target(path, top) if path.is_symlink() else ""
                    archive.addfile(entry)
            except OSError as error:
                raise InvalidRequest(f"cannot send {path}: {error.strerror}; exclude it") from None
    return buffer.getvalue()


def unpack(data: bytes, top: Path) -> None:
    top.mkdir(parents=True)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extraction_filter = lambda member, _: member  # `pack` made it
        archive.extractall(top)  # kpool: ignore[S202]
        for entry in (each for each in archive if _WITHHELD in each.pax_headers):
            (path := top / entry.name).chmod(0o200)
            os.truncate(path, int(entry.pax_headers[_WITHHELD]))
            os.utime(path, (entry.mtime, entry.mtime))
            path.chmod(0)


def write(top: Path, files: Files) -> list[str]:
    """Write the files, but only where a cell could have. Returns the names that were refused."""
    refused = []
    removed = sorted((name for name, file in files.items() if file is None), reverse=True)
    for name in (*removed, *(name for name, file in files.items() if file)):
        path = top.joinpath(*(parts := PurePosixPath(name).parts))
        above = [each for each in (path, *path.parents) if top in each.parents]
        is_closed = any(each.lower() in (".git", "..", "/") or "\\" in each for each in parts)
        try:
            if is_closed or not parts or any(map(is_environment, above)):
                refused.append(name)
            else:
                _put(path, files[name], name.endswith("/"))
        except OSError:
            refused.append(name)
    return refused


def _put(path: Path, file: tuple[bytes, int] | None, is_folder: bool) -> None:
    if file is None:
        # A folder stays if it holds what was never sent.
        with contextlib.suppress(OSError if is_folder else FileNotFoundError):
            safe_files.remove(path, is_folder)
    elif is_folder:
        safe_files.make_folder(path)
    else:
        safe_files.replace(path, file[0], file[1] & 0o777)


def stamp(path: Path) -> tuple[int, ...] | None:
    """A value that changes when the file does. None for a folder, and where there is nothing."""
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR((status := path.lstat()).st_mode):
            return status.st_ctime_ns, status.st_ino, status.st_size
    return None


def changed_at(path: Path) -> int | None:
    """The path's time of change, which machines that share a disk agree on.

    The path is opened first, since that makes NFS ask its server.
    """
    with contextlib.suppress(OSError):
        os.close(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
    with contextlib.suppress(OSError):
        return path.stat().st_ctime_ns
    return None


def stamps(
    top: Path, left_out: Callable[[Path], bool], closed: set[str] | None = None
) -> dict[str, tuple[int, ...] | None]:
    """The stamp of each file. Skipped repositories and environments are added to `closed`."""
    paths = _walk(top, left_out, closed)
    found = ((path.relative_to(top).as_posix(), stamp(path)) for path in paths)
    return {name + "/" * (mark is None): mark for name, mark in found}


class Changes:
    """Finds the files of a folder that changed since the last `take`, except those in `apart`."""

    def __init__(self, top: Path, apart: Collection[Path]) -> None:
        self._top, self._apart = top, apart
        self._closed: set[str] = set()
        self._known = self._look()

    def _look(self) -> dict[str, tuple[int, ...] | None]:
        return stamps(self._top, self._apart.__contains__, self._closed)

    def take(self) -> tuple[Files, list[str]]:
        """The changed files, and the names of what cannot travel: links, repositories,
        environments, and files past the limit.
        """
        closed = self._closed.copy()
        before, self._known = self._known, self._look()
        files: Files = dict.fromkeys(before.keys() - self._known.keys())
        left, room = sorted(self._closed - closed), MAX_SIZE
        for name in (e for e, mark in self._known.items() if mark != before.get(e, ())):
            if name.endswith("/"):
                files[name] = b"", 0
                continue
            try:
                with safe_files.open_regular(self._top / name) as file:
                    if (status := os.fstat(file.fileno())).st_size > room:
                        raise OSError(0, "it is too large")
                    files[name] = (data := file.read(status.st_size)), status.st_mode & 0o777
                    room -= len(data)
            except OSError:
                left += [name] * os.path.lexists(self._top / name)
        # A file may have been moved to one of those names, and is not to be lost.
        return {name: file for name, file in files.items() if file or not left}, left


def _walk(
    top: Path, left_out: Callable[[Path], bool], closed: set[str] | None = None
) -> Iterator[Path]:
    waiting, count = [top], 0
    while waiting:
        with contextlib.suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            for path in sorted(waiting.pop().iterdir()):
                is_folder = path.is_dir() and not path.is_symlink()
                if path.name in _LEFT_OUT or left_out(path):
                    continue
                if path.name == ".git" or (is_folder and is_environment(path)):
                    if closed is not None:
                        closed.add(path.relative_to(top).as_posix())
                    continue
                if (count := count + 1) > MAX_FILES:
                    raise InvalidRequest(f"{top} has over {MAX_FILES:,} files; {_KEEP_THERE}")
                waiting += [path] * is_folder
                yield path


def _target(link: Path, top: Path) -> str:
    """A link's target: relative inside the project, which moves, and absolute outside it."""
    target = os.path.normpath(link.parent / os.readlink(link))
    return os.path.relpath(target, link.parent) if Path(target).is_relative_to(top) else target


@dataclass(frozen=True)
class Sender:
    """The notebook and the worker that some files came from."""

    notebook: str
    worker: str
    turn: int
    """Counts the worker's answers. An answer with a higher number has newer files."""
    stage: int
    """The notebook's stage. Its worker had all the files that earlier stages wrote."""


@dataclass
class Taken:
    clashes: list[str] = field(default_factory=list)
    """A sentence for each file that another worker had changed too."""
    unsaved: list[str] = field(default_factory=list)
    """A sentence for each other file that could not be saved under its own name."""


class LocalProject:
    """Saves the files that workers bring back, but never over a version that they did not see."""

    def __init__(
        self,
        top: Path,
        sent: dict[str, tuple[int, ...] | None] | None,
        saved: Collection[Path],
        protected: Mapping[Path, bool] | None = None,
    ) -> None:
        """`sent` has the stamps of the files as they were sent. Without it, no file is saved.

        `saved` lists the notebooks that the runner saves itself. `protected` maps paths to whether
        they are read-only; the deepest path that holds a file decides.
        """
        self._top, self._known, self._protected = top, sent, protected or {}
        self._saved = [each.relative_to(top).as_posix() for each in saved if top in each.parents]
        self._writers: dict[str, Sender] = {}
        """The last sender that changed each file."""
        self._turns: dict[tuple[str, str], int] = {}  # by file and worker, as is the next
        self._beside: dict[tuple[str, str], str] = {}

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
            now = None if is_folder else stamp(self._top / name)
            if self._is_closed(name):
                taken.unsaved.append(
                    f"{name} was left as it is, since programs here run it unasked; "
                    "to let cells change it, grant it by name with --write"
                )
            elif (other := self._other_writer(name, sender)) and not is_folder and (file or now):
                taken.clashes.append(
                    _clash(name, other, now, self._save_beside(name, files, sender))
                )
            elif now not in (None, self._known.get(name)):
                copy = self._save_beside(name, files, sender)
                theirs = f", and the worker's is {copy}" * bool(copy)
                taken.unsaved.append(
                    f"{name} was not sent, or has changed here, so it is kept{theirs}"
                )
            else:
                due[name], self._writers[name] = file, sender
        taken.unsaved += [f"{name} cannot be saved here" for name in write(self._top, due)]
        self._known |= {name: stamp(self._top / name) for name in due}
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

    def _other_writer(self, name: str, sender: Sender) -> Sender | None:
        """The other worker that changed this file in the same stage, if any.

        Even equal files clash, since each worker may have added the same line.
        """
        last = self._writers.get(name)
        return (
            last if last and last.worker != sender.worker and last.stage == sender.stage else None
        )

    def _save_beside(self, name: str, files: Files, sender: Sender) -> str | None:
        """Save a worker's version beside the file, under a name of that worker's own."""
        if not (file := files[name]):
            return None
        names = (
            f"{name}{_WORKERS_COPY}" + f"-{count}" * (count > 1) for count in itertools.count(1)
        )
        free = (each for each in names if not os.path.lexists(self._top / each))
        copy = self._beside.setdefault((name, sender.worker), next(free))
        return None if write(self._top, {copy: file}) else copy


def _clash(name: str, other: Sender, now: object, copy: str | None) -> str:
    theirs = f"that version is {name}" if now else "it was removed there"
    ours = f"this worker's is {copy}" if copy else "this worker has none to keep"
    return f"{name} was also changed on the worker that ran {other.notebook}: {theirs}, and {ours}"
