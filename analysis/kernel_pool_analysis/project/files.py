"""Finds the files to review."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import PathPatterns, find_files

from ..documents import ENDINGS

MAX_FILES = 20_000
_KINDS = ".py, .ipynb, .js, .ts, .sh or .sql"
_MADE = (".min.js", ".bundle.js", "_pb2.py", "_pb2_grpc.py")


def named(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Each in its real folder."""
    found = []
    for name in paths:
        path = Path(os.path.abspath(name))
        if not os.path.exists(path):
            raise InvalidRequest(f"{os.fspath(name)} does not exist; name a file or a folder")
        if not path.is_dir() and path.suffix.lower() not in ENDINGS:
            raise InvalidRequest(f"{os.fspath(name)} cannot be reviewed; name a {_KINDS} file")
        found.append(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    if not found:
        raise InvalidRequest("there is nothing to review; name a file or a folder")
    return found


def below(tops: Sequence[Path], root: Path, exclude: Sequence[str]) -> list[Path]:
    """Sorted, and each once. `exclude` is as in a .gitignore at the root."""
    excluded, found = PathPatterns(exclude), set()
    for path in (each for top in tops for each in _walk(top, root)):
        if not excluded.covers(Path(os.path.relpath(path, root))):
            found.add(path)
        if len(found) > MAX_FILES:
            raise InvalidRequest(f"there are over {MAX_FILES:,} files; name fewer, or exclude some")
    return sorted(
        path
        for path in found
        if path in tops or not path.is_symlink() or path.resolve() not in found
    )


def nothing_in(tops: Sequence[Path]) -> InvalidRequest:
    where = ", ".join(map(shown, tops))
    return InvalidRequest(f"no {_KINDS} file is left in {where}; name others, or exclude fewer")


def shown(path: Path) -> str:
    """From the current folder, if it is in that."""
    here = Path.cwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def _walk(top: Path, root: Path) -> Iterator[Path]:
    """A link is followed only within the project."""
    if not top.is_dir():
        yield top
        return
    for path in find_files(top, tuple(ENDINGS)):
        is_inside = not path.is_symlink() or Path(os.path.realpath(path)).is_relative_to(root)
        if is_inside and not path.name.lower().endswith(_MADE):
            yield path
