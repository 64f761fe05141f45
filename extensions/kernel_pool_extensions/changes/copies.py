"""A copy of a project with some files changed, and commands that run on it in a sandbox."""

import contextlib
import hashlib
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel

from kernel_pool import AsyncPool, AsyncSession, InvalidRequest, Policy, sdk
from kernel_pool.runner import probes
from kernel_pool.sdk import in_thread

from .. import sending, worktree
from ..worktree import File
from .modification import Change, is_test

MAX_SIZE = 1 << 30
_MAX_OUTPUTS = 10_000
_MTIME = 946_684_800  # a wheel cannot hold a file from before 1980
_BUILT = (".py", ".pyi", ".so", ".pyd")  # git may ignore them, but imports need them


@dataclass(frozen=True)
class Copy:
    """It holds no `.git`, no environment, and nothing that git ignores, such as `.env`."""

    root: Path
    changed: Mapping[str, File | None] = field(default_factory=dict)
    listed: Sequence[str] | None = None
    """The root's files, if not those that a walk finds."""
    stands_for: Path | None = None
    """The project's real folder, if `root` is a copy itself, such as a checkout of a commit."""

    @property
    def home(self) -> Path:
        return self.stands_for or self.root

    def with_changes(self, changes: Iterable[Change]) -> "Copy":
        return replace(self, changed={each.path: each.after for each in changes})

    def inside(self, granted: Iterable[Path]) -> list[str]:
        """Those paths that are in the project. A copy gets a link to each that it lacks."""
        found = (each.resolve() for each in granted)
        return [e.relative_to(self.home).as_posix() for e in found if self.home in e.parents]

    def names(self) -> list[str]:
        found = worktree.names(self.root, _BUILT) if self.listed is None else self.listed
        return sorted(name for name in {*found, *self.changed} if self.changed.get(name, True))

    def items(self, wanted: Callable[[str], bool] = bool) -> Iterator[tuple[str, File | str]]:
        """Each name with its file, or for a link with the text of its target."""
        room = MAX_SIZE
        for name in filter(wanted, self.names()):
            if name not in self.changed and (self.root / name).is_symlink():
                yield name, os.readlink(self.root / name)
            elif name in self.changed or (self.root / name).stat().st_size <= room:
                if file := self.changed.get(name) or worktree.read(self.root, name, MAX_SIZE):
                    room -= len(file.data)
                    yield name, file
            else:
                raise InvalidRequest(
                    f"with {name}, {self.root} is over {MAX_SIZE >> 20:,} MB; have git ignore "
                    "its data, and grant that with --read"
                )

    def digest(self) -> str:
        whole = hashlib.sha256()
        for name, item in self.items():
            mark = (item.digest, item.mode) if isinstance(item, File) else item
            whole.update(ascii((name, mark)).encode())
        return whole.hexdigest()

    @contextlib.contextmanager
    def on_the_host(
        self, wanted: Callable[[str], bool] = bool, granted: Iterable[Path] = ()
    ) -> Iterator[Path]:
        """A link is copied only if it stays inside."""
        with contextlib.ExitStack() as stack:
            # Not TemporaryDirectory, which may follow a link that a cell has left, to set its mode.
            stack.callback(shutil.rmtree, temporary := tempfile.mkdtemp(prefix="kpool-"), True)
            (top := Path(temporary).resolve() / (self.home.name or "project")).mkdir()
            for name, item in self.items(wanted):
                (path := top / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(item, File):
                    path.write_bytes(item.data)
                    path.chmod(item.mode | 0o600)
                elif (real := (self.root / name).resolve()).is_relative_to(self.root):
                    path.symlink_to(os.path.relpath(real, (self.root / name).parent))
            for name in (each for each in self.inside(granted) if not os.path.lexists(top / each)):
                if (folder := (top / name).parent).resolve().is_relative_to(top):
                    folder.mkdir(parents=True, exist_ok=True)
                    (top / name).symlink_to(self.home / name)
            yield top

    def pack(self, path: Path) -> list[str]:
        """Writes it as a tar file, and gives the names in that."""
        with tarfile.open(path, "w") as archive:
            for name, item in self.items():
                entry = tarfile.TarInfo(name)
                entry.mtime = _MTIME
                if isinstance(item, File):
                    entry.size, entry.mode = len(item.data), item.mode | 0o600
                    archive.addfile(entry, io.BytesIO(item.data))
                else:
                    entry.type, entry.linkname = tarfile.SYMTYPE, item
                    archive.addfile(entry)
            return archive.getnames()


class Ran(BaseModel):
    code: int | None = None
    """None if it was stopped."""
    touched: list[str] = []
    """Those of the watched files that it changed."""
    tests: dict[str, tuple[Literal["passed", "failed", "skipped"], str]] | None = None
    output: str = ""
    problem: str = ""
    """Why it was stopped."""


class _Outputs(BaseModel):
    files: dict[str, list[tuple[str, int]]]


@dataclass(frozen=True)
class Unpacked:
    session: AsyncSession
    names: list[str]
    _module: str

    async def run(
        self, command: str | None, arguments: Sequence[str] = (), watched: Sequence[str] = ()
    ) -> Ran:
        """A shell command, or else pytest with the arguments, for the policy's timeout at most."""
        call = f"{self._module}.run({command!r}, {[*arguments]!r}, {[*watched]!r})"
        result = await sdk.run_hidden(self.session, call)
        if not result.ok:
            return Ran(output=result.stdout, problem=result.message or result.status)
        try:
            ran = await probes.ask(self.session, f"{self._module}.ran()", Ran)
        except probes.NoAnswer as error:
            ran = Ran(problem=str(error))
        return ran.model_copy(update={"output": result.stdout})

    async def outputs(self, patterns: Sequence[str], root: Path) -> dict[str, File]:
        """Raises InvalidRequest if a pattern matches nothing."""
        found = await probes.ask(self.session, f"{self._module}.outputs({[*patterns]!r})", _Outputs)
        files, room = {}, MAX_SIZE
        for pattern in patterns:
            if not (matches := found.files.get(pattern)):
                raise InvalidRequest(f"it made no {pattern}")
            for name, mode in matches:
                data = await self.session.download(f"project/{name}")
                if (room := room - len(data)) < 0 or len(files) >= _MAX_OUTPUTS:
                    raise InvalidRequest(
                        f"its outputs are over {MAX_SIZE >> 20:,} MB or {_MAX_OUTPUTS:,} files"
                    )
                files[worktree.name_in(root, name)] = File(data, 0o755 if mode & 0o100 else 0o644)
        return files


@contextlib.asynccontextmanager
async def unpacked(copy: Copy, pool: AsyncPool, policy: Policy) -> AsyncIterator[Unpacked]:
    """In the private folder of a new session."""
    links = copy.inside(policy.read + policy.write)
    async with pool.session(policy=policy.model_copy(update={"workdir": None})) as session:
        with tempfile.TemporaryDirectory(prefix="kpool-") as temporary:
            names = await in_thread(copy.pack, Path(temporary, "project.tar"))
            archive = await session.upload(Path(temporary, "project.tar"))
        module = await sending.installed(session, "changes/inside/copy")
        order = (archive, str(copy.home), links, packages(names))
        await probes.tell(session, f"{module}.unpack(*{order!r})")
        yield Unpacked(session, names, module)


def packages(names: Sequence[str]) -> list[str]:
    """The folders of the project's top-level packages."""
    found = {
        PurePosixPath(n).parent for n in names if n.endswith("/__init__.py") and not is_test(n)
    }
    return sorted(str(each) for each in found if not found.intersection(each.parents))
