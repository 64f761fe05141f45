"""A project's files on their way to a worker, and those that come back."""

import contextlib
import io
import os
import stat
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from .. import safe_files
from ..errors import InvalidRequest
from ..runner.ignoring import is_environment

MAX_SIZE, MAX_FILES = 512 << 20, 100_000
_LEFT_OUT = {".git", "__pycache__", ".ipynb_checkpoints"}

Files = dict[str, tuple[bytes, int] | None]
"""By its name in the project, a file's bytes and mode, or None if it was removed. A folder's
name ends in a slash.
"""


def pack(top: Path, left_out: Callable[[Path], bool], extra: Mapping[str, Path]) -> bytes:
    """Without `.git` and environments. The `extra` files go in under their names, even if links."""
    buffer, room = io.BytesIO(), MAX_SIZE
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        found = {path.relative_to(top).as_posix(): path for path in _walk(top, left_out)}
        for name, path in (found | dict(extra)).items():
            entry = tarfile.TarInfo(name)
            try:
                status = path.lstat()
                entry.mode, entry.mtime = status.st_mode & 0o777, status.st_mtime
                if stat.S_ISREG(status.st_mode):
                    if (room := room - status.st_size) < 0:
                        raise InvalidRequest(
                            f"with {name}, {top} is over {MAX_SIZE >> 20} MB to send; leave its "
                            "data out with --exclude, keep that at the same path on the workers, "
                            "and grant it with --read"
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


def unpack(parcel: bytes, top: Path) -> None:
    top.mkdir(parents=True)
    with tarfile.open(fileobj=io.BytesIO(parcel)) as archive:
        archive.extraction_filter = lambda member, _: member  # `pack` made it
        archive.extractall(top)  # kpool: ignore[S202]


def write(top: Path, files: Files) -> list[str]:
    """As a cell could have in this folder. Gives the names of those that it could not."""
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
    """It differs once a file has been changed. None for a folder, and where there is nothing."""
    with contextlib.suppress(OSError):
        if not stat.S_ISDIR((status := path.lstat()).st_mode):
            return status.st_ctime_ns, status.st_ino, status.st_size
    return None


def stamps(top: Path, left_out: Callable[[Path], bool]) -> dict[str, tuple[int, ...] | None]:
    found = ((path.relative_to(top).as_posix(), stamp(path)) for path in _walk(top, left_out))
    return {name + "/" * (mark is None): mark for name, mark in found}


class Changes:
    """What has become of a folder's files since the last look."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._known = stamps(self._top, lambda _: False)

    def take(self) -> tuple[Files, list[str]]:
        """Also gives the names of links, and of files past the limit, which do not travel."""
        before, self._known = self._known, stamps(self._top, lambda _: False)
        files: Files = dict.fromkeys(before.keys() - self._known.keys())
        left, room = [], MAX_SIZE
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


def _walk(top: Path, left_out: Callable[[Path], bool]) -> Iterator[Path]:
    waiting, count = [top], 0
    while waiting:
        with contextlib.suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            for path in sorted(waiting.pop().iterdir()):
                is_folder = path.is_dir() and not path.is_symlink()
                if path.name in _LEFT_OUT or left_out(path) or (is_folder and is_environment(path)):
                    continue
                if (count := count + 1) > MAX_FILES:
                    raise InvalidRequest(f"{top} has over {MAX_FILES:,} files; exclude some")
                waiting += [path] * is_folder
                yield path


def _target(link: Path, top: Path) -> str:
    """Relative inside the project, which moves, and absolute outside it."""
    target = os.path.normpath(link.parent / os.readlink(link))
    return os.path.relpath(target, link.parent) if Path(target).is_relative_to(top) else target
