"""The files of a project's folder, by their names in it. No link is followed out of it."""

import errno
import hashlib
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path, PurePath

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import open_regular, project_files, remove_file, replace_file

MAX_SIZE = 16 << 20
MAX_FILES = 50_000
# As file systems that ignore case, or Windows, would take it.
_GIT = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.IGNORECASE)
_LEFT_OUT = (".git", ".hg", ".tox", "__pycache__", "node_modules", ".ipynb_checkpoints")


@dataclass(frozen=True)
class File:
    data: bytes
    mode: int = 0o644

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(os.path.expanduser(path)):
        raise InvalidRequest(f"{path!s:.200} is not a folder; name the project's")
    return Path(path).expanduser().resolve()


def name_in(root: Path, path: str | os.PathLike[str]) -> str:
    """A relative path is taken from the root. The name is that of the file that it leads to."""
    if not isinstance(path, str | os.PathLike) or not re.fullmatch(r"[^\0-\x1f]+", str(path)):
        raise InvalidRequest(f"{path!r:.200} is not a file's name; give one")
    try:
        str(path).encode()
        parts = PurePath(os.path.realpath(root / path)).relative_to(root).parts
    except UnicodeError:
        raise InvalidRequest(f"the name {path!r:.200} is not UTF-8; rename the file") from None
    except ValueError:
        raise InvalidRequest(f"{path} is outside {root}; name a file in it") from None
    if not parts or any(map(_GIT.fullmatch, parts)):
        raise InvalidRequest(f"{path} is not a file of the project; name one, outside .git")
    return "/".join(parts)


def read(root: Path, name: str, limit: int = MAX_SIZE) -> File | None:
    try:
        with open_regular(root / name) as file:
            data, mode = file.read(limit + 1), os.fstat(file.fileno()).st_mode & 0o777
    except OSError as error:
        if error.errno == errno.ENOENT:
            return None
        raise InvalidRequest(f"cannot read {name}: {error.strerror}; mend that first") from None
    if len(data) > limit:
        raise InvalidRequest(f"{name} is over {limit >> 20} MB; change it with another tool")
    return File(data, mode)


def write(root: Path, name: str, file: File | None) -> None:
    """At once or not at all. None removes it. Raises OSError."""
    path = root / name
    if file is None:
        remove_file(path)
        return
    before = int(path.stat().st_mtime) if path.is_file() else 0
    replace_file(path, file.data, file.mode, durable=True)
    # Python trusts its bytecode while a source's size and second are the same.
    if name.endswith(".py") and 0 <= before - int(path.stat().st_mtime) < 60:
        os.utime(path, (before + 1, before + 1))


def new_mode(executable: bool = False) -> int:
    """That of a new file, under the umask, which cannot be asked for without a race."""
    status = Path("/proc/self/status")
    found = re.search(r"Umask:\s*(\d+)", status.read_text()) if status.exists() else None
    return (0o777 if executable else 0o666) & ~int(found[1] if found else "022", 8)


def names(root: Path, despite: tuple[str, ...] = ()) -> list[str]:
    """Of files and links, sorted. Environments and what git ignores are left out, but for files
    with an ending in `despite`.
    """
    if Path.home().resolve().is_relative_to(root):
        raise InvalidRequest(f"{root} holds a home folder; move the code to a folder of its own")
    found = []
    for path in project_files(root, _LEFT_OUT, despite):
        found.append(path.relative_to(root).as_posix())
        if len(found) > MAX_FILES:
            raise InvalidRequest(f"{root} has over {MAX_FILES:,} files; add some to .gitignore")
    return sorted(found)


def is_link(root: Path, name: str) -> bool:
    return stat.S_ISLNK(os.lstat(root / name).st_mode)
