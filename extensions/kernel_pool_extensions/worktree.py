"""Reads, writes and lists a project's files, by their names relative to its root.

No link is followed out of the project.
"""

import errno
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from kernel_pool import InvalidRequest, Policy
from kernel_pool.sdk import File, private_folder
from kernel_pool.sdk.project import (
    open_regular,
    project_files,
    remove_file,
    replace_file,
)

MAX_SIZE = 16 << 20
MAX_FILES = 50_000
MAX_PROJECT_SIZE = 1 << 30
_IMPORTABLE = (".py", ".pyi", ".so", ".pyd")  # git may ignore these, but imports need them
# Every name that means `.git` on Windows, or on a file system that ignores case.
_GIT = re.compile(r"(\.git|git~1)[. ]*(:.*)?", re.IGNORECASE)
_LEFT_OUT = (".git", ".hg", ".tox", "__pycache__", "node_modules", ".ipynb_checkpoints")


StrPath = str | os.PathLike[str]


def folder(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(os.path.expanduser(path)):
        raise InvalidRequest(f"{path!s:.200} is not a folder; name the project's")
    return Path(path).expanduser().resolve()


def name_in(root: Path, path: StrPath) -> str:
    """The project's name for the file that a path leads to. A relative path starts at `root`."""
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
        raise InvalidRequest(f"cannot read {name}: {error.strerror}; fix that first") from None
    if len(data) > limit:
        raise InvalidRequest(f"{name} is over {limit >> 20} MB; change it with another tool")
    return File(data, mode)


def write(root: Path, name: str, file: File | None) -> None:
    """Write a file atomically, or remove it if `file` is None. Raises OSError."""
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
    """The mode of a new file. The umask is read from /proc, as `os.umask` is not thread-safe."""
    status = Path("/proc/self/status")
    found = re.search(r"Umask:\s*(\d+)", status.read_text()) if status.exists() else None
    return (0o777 if executable else 0o666) & ~int(found[1] if found else "022", 8)


def names(root: Path, despite: tuple[str, ...] = ()) -> list[str]:
    """The sorted names of the project's files and links.

    Environments and what git ignores are left out, except for files with an ending in `despite`.
    """
    if Path.home().resolve().is_relative_to(root):
        raise InvalidRequest(f"{root} holds a home folder; move the code to a folder of its own")
    found = []
    for path in project_files(root, _LEFT_OUT, despite):
        found.append(path.relative_to(root).as_posix())
        if len(found) > MAX_FILES:
            raise InvalidRequest(f"{root} has over {MAX_FILES:,} files; add some to .gitignore")
    return sorted(found)


def regular_files(root: Path) -> list[str]:
    """As `names`, without the links."""
    return [name for name in names(root) if not (root / name).is_symlink()]


@dataclass(frozen=True)
class Snapshot:
    """The files of a project that checks may see, with changes laid over them.

    It has no `.git`, no environment, and nothing that git ignores, such as `.env`. Files are read
    when they are asked for. The SDK makes the private copies, from `entries`.
    """

    root: Path
    changed: Mapping[str, File | None] = field(default_factory=dict)
    """New contents, by name. None removes a file."""
    listed: Sequence[str] | None = None
    """The names in `root`, if they are known without a walk."""
    stands_for: Path | None = None
    """The project's real folder, if `root` is a checkout of one of its commits."""

    @property
    def home(self) -> Path:
        """The project's real folder."""
        return self.stands_for or self.root

    def with_files(self, files: Mapping[str, File | None]) -> "Snapshot":
        return replace(self, changed={**self.changed, **files})

    def unchanged(self) -> "Snapshot":
        return replace(self, changed={})

    def names(self) -> list[str]:
        found = names(self.root, _IMPORTABLE) if self.listed is None else self.listed
        return sorted(name for name in {*found, *self.changed} if self.changed.get(name, True))

    def entries(self, chosen: Iterable[str] | None = None) -> Iterator[tuple[str, File | str]]:
        """Each name, or each `chosen` one, with its file or with its link's target."""
        room = MAX_PROJECT_SIZE
        for name in self.names() if chosen is None else chosen:
            if name not in self.changed and (self.root / name).is_symlink():
                yield name, os.readlink(self.root / name)
            elif name not in self.changed and (self.root / name).stat().st_size > room:
                raise InvalidRequest(
                    f"with {name}, {self.root} is over {MAX_PROJECT_SIZE >> 20:,} MB; have git "
                    "ignore its data, and grant that with --read"
                )
            elif file := self.changed.get(name) or read(self.root, name, MAX_PROJECT_SIZE):
                room -= len(file.data)
                yield name, file

    def granted_links(self, policy: Policy) -> list[tuple[str, str]]:
        """Links to the project's paths that the policy grants, such as data that git ignores."""
        paths = (each.resolve() for each in (*policy.read, *policy.write))
        inside = (each for each in paths if self.home in each.parents)
        return [(each.relative_to(self.home).as_posix(), str(each)) for each in inside]

    def digest(self) -> str:
        whole = hashlib.sha256()
        for name, entry in self.entries():
            mark = (entry.digest, entry.mode) if isinstance(entry, File) else entry
            whole.update(ascii((name, mark)).encode())
        return whole.hexdigest()

    def on_the_host(
        self, chosen: Iterable[str] | None = None, policy: Policy | None = None
    ) -> AbstractContextManager[Path]:
        """A temporary copy. Its only links out of the project are to what `policy` grants."""

        def entries() -> Iterator[tuple[str, File | str]]:
            for name, entry in self.entries(chosen):
                if isinstance(entry, File):
                    yield name, entry
                elif (real := (self.root / name).resolve()).is_relative_to(self.root):
                    yield name, os.path.relpath(real, (self.root / name).parent)
            yield from self.granted_links(policy) if policy else ()

        return private_folder(entries(), self.home.name or "project")
