"""Finds tokens in the settings of git and pip, and makes copies that lack them."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..formats import safe_files
from .walking import entries_below

_MAX_SIZE = 1 << 20
_MAX_ENTRIES = 2000
# A user's name alone, as Bitbucket's addresses have, is too short for a token.
_IN_AN_ADDRESS = re.compile(
    rb"(?<=://)(?:[^\s/@:]*:[^\s/]+|[^\s/@:]{20,})@|(?<=proxy = )[^\s/@:]*:[^\s/]+@"
)
_IN_A_QUERY = re.compile(rb"(?i)(?<=[?&])\w{0,40}(?:token|password|key|sig)=[^\s&\"]+")
_SETTING = re.compile(
    rb"""(?imx) (?:^|(?<=\])) [ \t]*
    (?: (?: extraheader | [\w-]{0,40}(?:token|secret|pass|password|api-?key) ) [ \t]* =
      | helper [ \t]* = (?=.*password=) )
    (?:.*\\\r?\n)* .*"""
)
_INCLUDED = re.compile(rb'(?im)^\s*(?:\[include.*\]\s*)?path\s*=\s*"?([^"\r\n]+?)"?\s*$')


def settings_files(folders: Iterable[Path]) -> list[Path]:
    """The git settings of the repositories at or near the top of these folders, and of their
    submodules.
    """
    found: list[Path] = []
    for folder in folders:
        nested = (e.path for e in entries_below(folder, _MAX_ENTRIES) if e.name == ".git")
        for repository in (
            folder if folder.name == ".git" else folder / ".git",
            *map(Path, nested),
        ):
            found += _of_a_repository(repository)
    found += [Path(os.path.realpath(each)) for file in found for each in _included(file)]
    return [*dict.fromkeys(found)]


def cleaned(file: Path) -> bytes | None:
    """The file's content without its tokens, or None if it has none."""
    text = _read(file)
    clean = _IN_A_QUERY.sub(b"", _IN_AN_ADDRESS.sub(b"", _SETTING.sub(b"", text)))
    return None if clean == text else clean


def stamp(file: Path) -> tuple[int, ...] | None:
    """A value that changes when the file has to be searched for tokens again."""
    with contextlib.suppress(OSError):
        info = os.stat(file)
        # git adds to a log in place, which leaves the mount over it.
        is_a_log = "logs" in file.as_posix().partition("/.git/")[2].split("/")
        return (info.st_ino,) if is_a_log else (info.st_ino, info.st_size, info.st_mtime_ns)
    return None


def cannot_hide(file: str) -> str:
    """Why a sandbox that cannot show a cleaned copy does not start."""
    return (
        f"it cannot hide the token in {file} from cells; take it out of that file "
        "(in GitHub Actions, check out with persist-credentials: false), or use bubblewrap, or "
        f"show it to them with --read {shlex.quote(file)}"
    )


def _of_a_repository(folder: Path) -> Iterator[Path]:
    if os.path.isfile(folder / "config") and not folder.is_symlink():
        yield folder / "config"
        yield from folder.glob("config.worktree")
        # `git pull ADDRESS` leaves its arguments in the reflog.
        logs = (
            folder / "logs" / "HEAD",
            *itertools.islice(folder.glob("logs/refs/heads/**/*"), 200),
        )
        yield from (log for log in logs if _IN_AN_ADDRESS.search(_read(log)))
        yield from folder.glob("worktrees/*/config.worktree")
        for parent, below, files in os.walk(folder / "modules"):
            if "HEAD" in files:
                below.clear()
                yield from _of_a_repository(Path(parent))


def _included(file: Path) -> Iterator[Path]:
    for name in _INCLUDED.findall(_read(file)):
        if b"\0" not in name:
            yield file.parent / os.path.expanduser(os.fsdecode(name))


def _read(file: Path) -> bytes:
    with contextlib.suppress(OSError), safe_files.open_regular(file) as opened:
        return opened.read(_MAX_SIZE)
    return b""
