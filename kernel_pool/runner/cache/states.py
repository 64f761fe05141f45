"""What is at a path now, as a short text that is the same in every checkout."""

import contextlib
import hashlib
import json
import os
import stat
import time
from pathlib import Path

from ... import safe_files
from ...inside import marks

ABSENT, UNKNOWABLE = "absent", "unknowable"

_SETTLED_NS = 2_000_000_000  # a younger file could change again within one tick of its clock
_KEPT = 200_000


class Doubt(Exception):
    """This pass cannot be trusted later. The text says why."""


class States:
    """It remembers digests by each file's status, as git's index does."""

    def __init__(self, memory: Path) -> None:
        self._memory = memory
        self._digests: dict[str, list[str]] = {}
        self._changed = False
        with (
            contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError),
            safe_files.open_regular(memory) as file,
        ):
            self._digests = {path: [str(a), str(b)] for path, (a, b) in json.load(file).items()}

    def of(self, path: str, *, by_status: bool = False) -> str:
        """`by_status` spares reading a file, but holds only until the next checkout."""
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

    def listing(self, path: str, kind: str) -> str:
        try:
            is_folder = self.of(path).startswith("folder")
            return marks.listing(path, kind == "packages") if is_folder else ABSENT
        except OSError:
            return UNKNOWABLE

    def save(self) -> None:
        if self._changed:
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


def _rights(info: os.stat_result) -> str:
    """The owner's alone, since the rest go by each machine's umask."""
    return stat.filemode(info.st_mode)[1:4]


def _status(info: os.stat_result) -> str:
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
