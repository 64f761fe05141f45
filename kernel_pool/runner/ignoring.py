"""What a walk of a project leaves out: environments, what git ignores and what `--exclude` names.

git itself is not asked: a checkout's settings can make it run a program.
"""

import contextlib
import json
import logging
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..errors import InvalidRequest
from ..formats import safe_files

log = logging.getLogger("kernel_pool")

_MAX_SIZE = 1 << 20


def is_environment(folder: Path) -> bool:
    """A virtual one, or conda's."""
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


@dataclass(frozen=True)
class Ignored:
    rules: tuple[tuple[Path, dict[str, Any]], ...] = ()
    """Each file's folder, and its patterns for names that end in a slash and for others. The last
    that says anything of a path decides.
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
            data = file.read(_MAX_SIZE)
            lines = data.decode(json.detect_encoding(data), "replace").splitlines()
            # `out/*` and `out/**` leave the folder itself alone, and what it holds may come back.
            folders = [
                f"{line.rstrip().rstrip('*')}*/" if line.rstrip().endswith(("/*", "/**")) else line
                for line in lines
            ]
            patterns = {"/": _patterns(folders, strict=False), "": _patterns(lines, strict=False)}
            return type(self)((*self.rules, (base, patterns)))
        return self


class Excluded:
    """Patterns as in a .gitignore file."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns and _patterns(map(_from_here, patterns), strict=True)

    def covers(self, relative: Path, is_folder: bool = False) -> bool:
        patterns: Any = self._patterns
        return bool(patterns) and patterns.match_file(
            _normal(relative.as_posix()) + "/" * is_folder
        )


def _from_here(pattern: str) -> str:
    """A path, as a shell would complete it."""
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
