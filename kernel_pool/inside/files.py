"""Uploads, downloads and changes in a session's working folder.

They happen inside the sandbox, so the host never opens a path that a cell could have replaced.
"""

from __future__ import annotations

import errno
import os
import stat

from .frames import FILE_CHUNK

_MAX_LISTED = 10_000


class Files:
    def __init__(self, folder: str, watched: bool) -> None:
        self._folder = folder
        self._watched = watched
        self._seen = self._scan()
        self._open: int | None = None
        self._partial: str | None = None

    def changed(self) -> list[str]:
        """The files made or changed since the last call, if the folder is watched."""
        before, self._seen = self._seen, self._scan()
        return sorted(name for name, mark in self._seen.items() if before.get(name) != mark)

    def write(self, name: str, data: bytes, first: bool, last: bool) -> None:
        """Append a chunk. The file takes its name only when it is whole."""
        path = self._resolve(name)
        if first:
            self.abandon()
            os.makedirs(os.path.dirname(path), exist_ok=True)
            partial = f"{os.path.dirname(path)}/.kpool-{os.urandom(6).hex()}"
            self._open = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            self._partial = partial
        assert self._open is not None and self._partial is not None
        while data:
            data = data[os.write(self._open, data) :]
        if last:
            os.replace(self._partial, path)
            self._partial = None
            self._seen[os.path.relpath(path, self._folder)] = _mark(os.fstat(self._open))
            self.abandon()

    def read(self, name: str, first: bool) -> bytes:
        """The next chunk, which is short only at the end."""
        if first:
            self.abandon()
            self._open = os.open(self._resolve(name), os.O_RDONLY | os.O_NONBLOCK)
            if not stat.S_ISREG(os.fstat(self._open).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
        assert self._open is not None
        data = os.read(self._open, FILE_CHUNK)
        if len(data) < FILE_CHUNK:
            self.abandon()
        return data

    def abandon(self) -> None:
        fd, partial = self._open, self._partial
        self._open = self._partial = None
        if fd is not None:
            os.close(fd)
        if partial and os.path.lexists(partial):
            os.unlink(partial)

    def _resolve(self, name: str) -> str:
        path = os.path.realpath(os.path.join(self._folder, name))
        if not path.startswith(self._folder.rstrip("/") + "/"):
            raise OSError(errno.EACCES, "it leads outside the working folder")
        return path

    def _scan(self) -> dict[str, tuple[int, int, int]]:
        found = {}
        pending = [self._folder] if self._watched else []
        room = _MAX_LISTED
        while pending:
            try:
                with os.scandir(pending.pop()) as entries:
                    for entry in entries:
                        if (room := room - 1) < 0:
                            return found
                        if entry.is_dir(follow_symlinks=False):
                            if entry.name != "__pycache__":
                                pending.append(entry.path)
                        elif entry.is_file(follow_symlinks=False):
                            found[entry.path[len(self._folder) + 1 :]] = _mark(entry.stat())
            except OSError:
                continue
        return found


def _mark(info: os.stat_result) -> tuple[int, int, int]:
    return info.st_ino, info.st_size, info.st_mtime_ns
