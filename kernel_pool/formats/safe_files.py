"""Reads and replaces host files in folders that a cell may have changed.

Each path must be a real one. No link on the way is followed, and no FIFO is waited for.
"""

import contextlib
import os
import stat
import sys
from pathlib import Path
from typing import BinaryIO

from ..errors import InvalidRequest


class Destination:
    """A file that the user names for a result, or `-` for standard output.

    Its place is checked and fixed at once, before a cell can point a link on the way elsewhere.
    """

    def __init__(self, name: str) -> None:
        self.to_stdout = name in ("-", "/dev/stdout")
        self.path: Path | None = None
        if self.to_stdout or name == os.devnull:
            return
        named = Path(name).expanduser()
        self.path = path = named.parent.resolve() / named.name
        nearest = next(up for up in path.parents if os.path.exists(up))
        if os.path.lexists(path) and not (path.is_symlink() or path.is_file()):
            raise InvalidRequest(f"{name or '.'} is not a regular file; name one")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK) or nearest == Path("/dev"):
            raise InvalidRequest(f"{name} cannot be made in {nearest}; name another place")

    def write(self, data: bytes) -> None:
        """Replace the file atomically. Raises InvalidRequest."""
        if self.to_stdout:
            sys.stdout.write(data.decode())
            sys.stdout.flush()
        elif self.path:
            try:
                replace(self.path, data)
            except OSError as error:
                raise InvalidRequest(f"cannot save {self.path}: {error.strerror}") from None


def open_regular(path: Path) -> BinaryIO:
    """Open a regular file to read, at a real path. Raises OSError, also for a link or a FIFO."""
    file = open(path, "rb", opener=lambda _, flags: _open_real(path, flags))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(0, "it is not a regular file")
    return file


def read(path: Path, limit: int = -1) -> bytes:
    """The bytes of a regular file at a real path, or its first `limit`. Raises OSError."""
    with open_regular(path) as file:
        return file.read(limit)


def replace(path: Path, data: bytes, mode: int | None = None, durable: bool = False) -> None:
    """Write a file atomically at a real path, and make its folders. Raises OSError.

    It keeps its owner, and its mode unless one is given. `durable` waits for the disk.
    """
    if os.open not in os.supports_dir_fd:
        _replace_by_name(path, data)
        return
    folder = _open_folder(path.parent, create=True)
    try:
        _replace_in(folder, path.name, data, mode, durable)
    finally:
        os.close(folder)


def remove(path: Path, is_folder: bool = False) -> None:
    """Remove a file, or an empty folder, at a real path. Raises OSError."""
    drop = os.rmdir if is_folder else os.unlink
    if os.open not in os.supports_dir_fd:
        drop(_in_a_real_folder(path))
        return
    folder = _open_folder(path.parent, create=False)
    try:
        drop(path.name, dir_fd=folder)
    finally:
        os.close(folder)


def make_folder(path: Path) -> None:
    """Make a folder and those above it. Raises OSError."""
    if os.open not in os.supports_dir_fd:
        _in_a_real_folder(path).mkdir(parents=True, exist_ok=True)
    else:
        os.close(_open_folder(path, create=True))


def _in_a_real_folder(path: Path) -> Path:
    if path.parent.resolve() != path.parent:
        raise OSError(0, "a link leads to its folder")
    return path


def _open_folder(folder: Path, create: bool) -> int:
    passing = getattr(os, "O_PATH", os.O_RDONLY)
    fd = os.open("/", passing)
    for name in folder.parts[1:]:
        parent = fd
        try:
            with contextlib.suppress(FileExistsError):
                if create:
                    os.mkdir(name, dir_fd=parent)
            fd = os.open(name, passing | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return fd


def _replace_in(folder: int, name: str, data: bytes, mode: int | None, durable: bool) -> None:
    partial = f".kpool-{os.urandom(6).hex()}"
    fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            with contextlib.suppress(FileNotFoundError):
                old = os.lstat(name, dir_fd=folder)
                if stat.S_ISREG(old.st_mode):
                    with contextlib.suppress(OSError):
                        os.fchown(fd, old.st_uid, old.st_gid)
                    os.fchmod(fd, old.st_mode & 0o777)
            if mode is not None:
                os.fchmod(fd, mode)
            if durable:
                file.flush()
                os.fsync(fd)
        os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=folder)
        raise


def _replace_by_name(path: Path, data: bytes) -> None:
    """Replace a file on Windows, which cannot open a path relative to an open folder."""
    _in_a_real_folder(path).parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".kpool-{os.urandom(6).hex()}")
    try:
        with partial.open("xb") as file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open_real(path: Path, flags: int) -> int:
    def check() -> None:
        if os.path.realpath(path) != str(path):
            raise OSError(0, "a link has taken its place, or its folder's")

    if os.open not in os.supports_dir_fd:
        check()
        return os.open(path, flags)
    try:
        folder = _open_folder(path.parent, create=False)
        try:
            return os.open(path.name, flags | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
    except OSError:
        check()
        raise
