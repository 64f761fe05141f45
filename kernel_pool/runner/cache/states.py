"""What is at a path now, as a short text that is the same in every checkout."""

import contextlib
import errno
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from ...formats import safe_files
from ...inside.tracing import marks

ABSENT, UNKNOWABLE = "absent", "unknowable"
UNLISTED = "the files that it used could not be listed"

_SETTLED_NS = 2_000_000_000  # a younger file could change again within one tick of its clock
_KEPT = 200_000


class Doubt(Exception):
    """There is no sure record of what a run depended on. The message says why."""


class Accesses(BaseModel):
    """The files that a kernel used, as its tracer reports them."""

    model_config = ConfigDict(defer_build=True)

    doubt: str | None
    paths: dict[str, tuple[list[int] | None, int, bool, dict[str, str]]]
    """For each path: its status before, how much was seen, whether it was written, and listings."""
    details: dict[str, list[str]] = {}
    folders: set[str] = set()
    added: list[str] = []
    """The paths that it opened to write, with what they held left in place."""
    held: list[str] = []
    """The paths that the kernel still has open."""
    connected: bool = False
    """Whether it turned to an internet address, if only on loopback."""
    stays_connected: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises Doubt if the report is malformed, or if the tracer may have missed something."""
        try:
            report = cls.model_validate_json(data)
        except ValueError:
            raise Doubt(UNLISTED) from None
        if report.doubt:
            raise Doubt(report.doubt[:200])
        return report


class States:
    """Describes paths. It remembers each digest by the file's status, as git's index does."""

    def __init__(self, memory: Path | None = None) -> None:
        """`memory` is the file that keeps the digests between runs."""
        self._memory = memory
        self._digests: dict[str, list[str]] = {}
        self._changed = False
        self._umask = _umask()
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            kept = json.loads(safe_files.read(memory)) if memory else {}
            self._digests = {path: [str(a), str(b)] for path, (a, b) in kept.items()}

    def of(self, path: str, *, by_status: bool = False) -> str:
        """A short text for what is at the path now.

        With `by_status` a file is not read, but the text then holds only until the next checkout.
        """
        try:
            info = os.lstat(path)
            if stat.S_ISDIR(info.st_mode):
                return f"folder {_rights(info)}"
            if stat.S_ISLNK(info.st_mode):
                return f"link {os.readlink(path)}"
            if not stat.S_ISREG(info.st_mode):
                return UNKNOWABLE
            if by_status:
                return f"status {_status(info)}"
            return f"file {_rights(info)} {self._digest(path, info)}"
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        except (OSError, ValueError):
            return UNKNOWABLE

    def as_found(self, path: str, details: Iterable[str], project: str | None) -> str:
        """A text for a path's mode, its owner and the status fields in `details`.

        The project's own folder is not part of the checkout, so for it only `details` count.
        """
        try:
            if not (info := marks.status(path)):
                return ""
            exact = [
                _tags(path) if name == marks.TAGS else str(getattr(info, name)) for name in details
            ]
        except (OSError, AttributeError):
            return UNKNOWABLE
        if stat.S_ISLNK(info.st_mode):  # its target may be outside the sandbox, so on no record
            return " ".join(["live" if os.path.exists(path) else "dangling", *exact])
        if path == project:
            return " ".join(exact)
        mode = info.st_mode & 0o777
        if path.startswith(f"{project}/"):
            # Checkouts differ in whether the group may write, so that counts only if unusual here.
            mode ^= ~self._umask & stat.S_IWGRP
        return " ".join([f"{mode:o}", "own" if info.st_uid == os.getuid() else "foreign", *exact])

    def listing(self, path: str, kind: str) -> str:
        try:
            is_folder = self.of(path).startswith("folder")
            return marks.listing(path, kind == "packages") if is_folder else ABSENT
        except OSError:
            return UNKNOWABLE

    def save(self) -> None:
        if self._changed and self._memory:
            latest = dict(list(self._digests.items())[-_KEPT:])
            with contextlib.suppress(OSError):
                safe_files.replace(self._memory, json.dumps(latest).encode())

    def _digest(self, path: str, info: os.stat_result) -> str:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]  # a path could hold a secret
        status, digest = self._digests.get(name, ("", ""))
        if status != _status(info):
            with safe_files.open_regular(Path(path)) as file:
                settled = time.time_ns() - info.st_ctime_ns > _SETTLED_NS
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]  # pyright: ignore[reportArgumentType]
                if _status(os.fstat(file.fileno())) != _status(info):
                    raise OSError("it changed as it was read")
            if settled:
                self._digests[name] = [_status(info), digest]
                self._changed = True
        return digest


def _umask() -> int:
    """This process's umask. `os.umask` would change it for a moment, also for other threads."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    return 0o022


def _tags(path: str) -> str:
    """A digest of a file's extended attributes, less the security labels, which go by its place."""
    try:
        names = sorted(name for name in os.listxattr(path) if not name.startswith("security."))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = []
    tags = [(name, os.getxattr(path, name)) for name in names]
    return hashlib.sha256(repr(tags).encode()).hexdigest()[:32]


def _rights(info: os.stat_result) -> str:
    """The owner's permissions, which are all that count for installed packages."""
    return stat.filemode(info.st_mode)[1:4]


def _status(info: os.stat_result) -> str:
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
