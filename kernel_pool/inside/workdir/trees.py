"""Reads, writes and removes trees of files that a cell may be changing. The host uses it too.

Each path must be a real one. No link on the way is followed, and no FIFO is waited for.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from ..protocol import Entry

MAX_ENTRIES, MAX_DEPTH = 100_000, 64
TOO_MANY = f"it has over {MAX_ENTRIES:,} entries; take it in parts"
TOO_DEEP = f"it is over {MAX_DEPTH} folders deep; take it in parts"

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_HAS_DIR_FD = os.open in os.supports_dir_fd  # Windows, where a remote client may run, has none
_PLAINLY = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


class Disk:
    """The real files. A trial has another view of them."""

    def entry(self, path: str) -> Entry:
        with _beside(self.shown(path)) as (name, folder):
            info = os.stat(name, dir_fd=folder, follow_symlinks=False)
            kind = _KINDS.get(stat.S_IFMT(info.st_mode), "other")
            target = os.readlink(name, dir_fd=folder) if kind == "link" else ""
        size, mode = info.st_size * (kind == "file"), stat.S_IMODE(info.st_mode)
        return Entry(os.path.basename(path), kind, mode, size, info.st_mtime, target)

    def find(self, path: str) -> Entry | None:
        try:
            return self.entry(path)
        except FileNotFoundError:
            return None

    def names(self, path: str) -> list[str]:
        if not _HAS_DIR_FD:
            return os.listdir(path)
        with _beside(path) as (name, folder):
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | _PLAINLY, dir_fd=folder)
        try:
            return os.listdir(fd)
        finally:
            os.close(fd)

    def walk(self, top: str) -> Iterator[Entry]:
        """What is below a folder, named from there. Each folder comes before its entries."""
        pending, count = [""], 0
        while pending:
            above = pending.pop()
            for name in sorted(self.names(below(top, above))):
                name = f"{above}/{name}".lstrip("/")
                check_place(name, count := count + 1)
                if entry := self.find(below(top, name)):
                    yield entry._replace(name=name)
                    pending += [name] * (entry.kind == "folder")

    def open(self, path: str) -> int:
        """Open a regular file to read."""
        with _beside(self.shown(path)) as (name, folder):
            if stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
                fd = os.open(name, os.O_RDONLY | _PLAINLY, dir_fd=folder)
                if stat.S_ISREG(os.fstat(fd).st_mode):
                    return fd
                os.close(fd)
        raise OSError(errno.EINVAL, "it is not a regular file")

    def make(self, path: str, entry: Entry) -> int | None:
        """Make something new. For a file, it returns a descriptor to write to."""
        with _beside(self.for_making(path)) as (name, folder):
            if entry.kind == "file":
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _PLAINLY
                return os.open(name, flags, entry.mode & 0o777 | 0o600, dir_fd=folder)
            if entry.kind == "folder":
                os.mkdir(name, entry.mode & 0o777 | 0o700, dir_fd=folder)
            else:
                os.symlink(entry.target, name, dir_fd=folder)
        return None

    def rename(self, path: str, to: str) -> None:
        """Within one folder."""
        with _beside(path) as (name, folder):
            new = to if folder is None else os.path.basename(to)
            os.replace(name, new, src_dir_fd=folder, dst_dir_fd=folder)

    def remove(self, path: str, is_folder: bool) -> None:
        with _beside(path) as (name, folder):
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)

    def shown(self, path: str) -> str:
        """Where the file of this path is."""
        return path

    def for_making(self, path: str) -> str:
        """Where a new file of this path belongs."""
        return path


class Draft:
    """Files that take their names together, once all are whole. Until then none is replaced."""

    def __init__(self, disk: Disk) -> None:
        self.fd: int | None = None
        """Of the file that is being written."""
        self._disk = disk
        self._folders: list[str] = []  # that it has made
        self._waiting: dict[str, str] = {}  # the hidden path of each, by its own

    def add(self, path: str, entry: Entry) -> None:
        """Begin a file, or add a folder or a link. A folder that exists keeps its other files."""
        self._end_file()
        if path in self._waiting:
            raise OSError(errno.EEXIST, "two entries have the same name; send each once")
        present = self._disk.find(path)
        if present and (present.kind == "folder") != (entry.kind == "folder"):
            kind = "special file" if present.kind == "other" else present.kind
            raise OSError(errno.EEXIST, f"a {kind} is in its place; remove that first")
        above = os.path.dirname(path)
        if not present and not self._disk.find(above):
            self.add(above, Entry("", "folder", 0o777))
        if entry.kind != "folder":
            hidden = os.path.join(above, f".kpool-{os.urandom(6).hex()}")
            self.fd = self._disk.make(hidden, entry)
            self._waiting[path] = hidden
        elif not present:
            self._disk.make(path, entry)
            self._folders.append(path)

    def write(self, data: bytes) -> None:
        while data:
            assert self.fd is not None
            data = data[os.write(self.fd, data) :]

    def finish(self) -> list[str]:
        """Give the files and links their names, and return the paths of all that is new."""
        self._end_file()
        for path, hidden in self._waiting.items():
            self._disk.rename(hidden, path)
        new = [*self._folders, *self._waiting]
        self._waiting, self._folders = {}, []
        return new

    def close(self) -> None:
        """Take back all that is not finished."""
        self._end_file()
        made = [(e, True) for e in self._folders] + [(e, False) for e in self._waiting.values()]
        self._waiting, self._folders = {}, []
        for path, is_folder in reversed(made):
            with contextlib.suppress(OSError):
                self._disk.remove(path, is_folder)

    def _end_file(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


def below(top: str, name: str) -> str:
    """The path of an entry of a tree, whose top has an empty name."""
    return os.path.join(top, *name.split("/")) if name else top


def check_place(name: str, count: int) -> None:
    """Raise OSError if a tree is too large with this entry, which is its `count`th."""
    if count > MAX_ENTRIES:
        raise OSError(errno.E2BIG, TOO_MANY)
    if name.count("/") >= MAX_DEPTH:
        raise OSError(errno.E2BIG, TOO_DEEP)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """An OSError of the block says which entry of a tree it is about."""
    try:
        yield
    except OSError as error:
        if not name:
            raise
        raise OSError(error.errno, f"{name[:200]!r}: {error.strerror}") from None


@contextlib.contextmanager
def _beside(path: str) -> Iterator[tuple[str, int | None]]:
    """The last name of a path, and a descriptor of its folder."""
    if not _HAS_DIR_FD:
        yield path, None
        return
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    *names, last = path.split("/")
    folder = os.open("/", flags)
    try:
        for name in filter(None, names):
            above, folder = folder, os.open(name, flags, dir_fd=folder)
            os.close(above)
        yield last or ".", folder
    finally:
        os.close(folder)
