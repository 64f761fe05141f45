"""Finds a project's files, leaving out environments and what git ignores.

git itself is not asked: a checkout's settings can make it run a program.
"""

import contextlib
import logging
import os
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..errors import InvalidRequest
from ..formats import safe_files
from ..formats.text_file import read_text

log = logging.getLogger("kernel_pool")

_MAX_SIZE = 1 << 20
MAX_DEPTH = 200


def find_files(top: Path, endings: tuple[str, ...], out: Path | None = None) -> Iterator[Path]:
    """The files below `top` with these lower-case endings, sorted, as `kpool run` finds notebooks.

    It skips hidden names, environments, `node_modules`, folders that git ignores, and `out`.
    """

    def is_wanted(entry: os.DirEntry[str], real: Path, ignored: Ignored) -> bool:
        if entry.name.startswith("."):
            return False
        if not entry.is_dir(follow_symlinks=False):
            return entry.name.lower().endswith(endings)
        is_skipped = entry.name == "node_modules" or real == out or is_environment(real)
        return not (is_skipped or ignored.covers(real))

    return _walk(top, Ignored.above(top), is_wanted)


def project_files(
    root: Path, skip: Container[str] = (".git",), keep: tuple[str, ...] = ()
) -> Iterator[Path]:
    """The files and links below `root` that git does not ignore, hidden ones included.

    It skips environments and the names in `skip`. A file with an ending in `keep` counts even if
    git ignores it, unless git ignores its folder.
    """

    def is_wanted(entry: os.DirEntry[str], real: Path, ignored: Ignored) -> bool:
        if entry.name in skip:
            return False
        if entry.is_dir(follow_symlinks=False):
            return not (is_environment(real) or ignored.covers(real, quietly=True))
        is_file = entry.is_file() or entry.is_symlink()
        return is_file and (entry.name.endswith(keep) or not ignored.covers_file(real))

    return _walk(root, Ignored.above(root), is_wanted)


def _walk(
    folder: Path, ignored: "Ignored", is_wanted: "Callable[[os.DirEntry[str], Path, Ignored], bool]"
) -> Iterator[Path]:
    if len(folder.parts) > MAX_DEPTH:
        raise InvalidRequest(f"{str(folder)[:200]} is over {MAX_DEPTH} folders deep; ignore it")
    ignored = ignored.within(real := folder.resolve())
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InvalidRequest(f"cannot list {folder}: {error.strerror}; leave it out") from None
    for entry in (each for each in entries if is_wanted(each, real / each.name, ignored)):
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(folder / entry.name, ignored, is_wanted)
        else:
            yield folder / entry.name


def is_environment(folder: Path) -> bool:
    """Whether the folder is a virtual environment or a conda environment."""
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


@dataclass(frozen=True)
class Ignored:
    """What git ignores in a folder, by the .gitignore files at and above it."""

    rules: tuple[tuple[Path, dict[str, Any]], ...] = ()
    """For each .gitignore, its folder and its patterns for folders (`/`) and for files.

    The last that says anything of a path decides.
    """

    @classmethod
    def above(cls, folder: Path) -> Self:
        folder = folder.resolve()
        line = [folder, *folder.parents]
        root = next((up for up in line if os.path.lexists(up / ".git")), None)
        found = cls()._with(root, root / ".git/info/exclude") if root else cls()
        for up in reversed(line[1 : line.index(root) + 1]) if root else ():
            found = found.within(up)
        # A folder that is named is wanted whole, even if git ignores it.
        if root and any(found.covers(up, quietly=True) for up in line[: line.index(root)]):
            return cls()
        return found

    def within(self, folder: Path) -> Self:
        return self._with(folder, folder / ".gitignore")

    def covers(self, folder: Path, *, quietly: bool = False) -> bool:
        if (ignored := self._says(folder, "/")) and not quietly:
            log.info("kpool: leaving out %s, which git ignores", folder)
        return ignored

    def covers_file(self, file: Path) -> bool:
        return self._says(file, "")

    def _says(self, path: Path, end: str) -> bool:
        for base, patterns in reversed(self.rules):
            if base in path.parents:
                name = _normal(path.relative_to(base).as_posix())
                if (ignored := patterns[end].check_file(name + end).include) is not None:
                    return ignored
        return False

    def _with(self, base: Path, path: Path) -> Self:
        with contextlib.suppress(OSError), safe_files.open_regular(path) as file:
            lines = read_text(file.read(_MAX_SIZE), errors="replace").splitlines()
            # `out/*` and `out/**` leave the folder itself alone, and what it holds may come back.
            folders = [
                f"{line.rstrip().rstrip('*')}*/" if line.rstrip().endswith(("/*", "/**")) else line
                for line in lines
            ]
            patterns = {"/": _patterns(folders, strict=False), "": _patterns(lines, strict=False)}
            return type(self)((*self.rules, (base, patterns)))
        return self


class PathPatterns:
    """Patterns as in a .gitignore file. A malformed one raises InvalidRequest."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns and _patterns(map(_from_here, patterns), strict=True)

    def covers(self, relative: Path, is_folder: bool = False) -> bool:
        """Whether the patterns match this path, which is relative to the folder they are for."""
        patterns: Any = self._patterns
        return bool(patterns) and patterns.match_file(
            _normal(relative.as_posix()) + "/" * is_folder
        )


def _from_here(pattern: str) -> str:
    """Turn a path, as a shell would complete it, into a pattern from the current folder."""
    if pattern.startswith(here := f"{Path.cwd()}/"):
        return f"/{pattern.removeprefix(here)}"
    return pattern[1:] if pattern.startswith("./") else pattern


def _patterns(lines: Iterable[str], *, strict: bool) -> Any:
    from pathspec import GitIgnoreSpec

    valid = []
    for line in map(_normal, lines):
        try:
            valid += GitIgnoreSpec.from_lines([line]).patterns
        except Exception:  # it raises the errors of `re` too
            if strict:
                raise InvalidRequest(
                    f"--exclude {line} is no pattern; write one as in .gitignore"
                ) from None
    return GitIgnoreSpec(valid)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)
