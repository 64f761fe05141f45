"""The file in which a kernel and its children note what the project's code could not find.

Each line is a kind and its words, with NULs between. The supervisor hands them to the host.
"""

from __future__ import annotations

import contextlib
import os

PLAN = "KPOOL_NOTES"
CHILDREN = os.path.join(os.path.dirname(__file__), "children")
MAX_NOTES = 10_000
_MAX_SIZE, _MAX_NAMES = 4 << 20, 200
_listdir = os.listdir  # as it is before it is watched
_WILDCARDS = {*"*?["}
_OF_THE_MACHINE = ("/proc/", "/dev/", "/sys/")


def plan(file: str, project: list[str], granted: list[str]) -> str:
    """The settings of `Notes`, as text that fits in a variable and needs no import to parse."""
    return "\x1e".join(map("\x1f".join, ([file], project, granted)))


class Notes:
    def __init__(self, plan: str) -> None:
        self.plan = plan
        self._file, *lists = plan.split("\x1e")
        self.project, granted = (
            tuple(f"{path.rstrip('/')}/" for path in each.split("\x1f") if path) for each in lists
        )
        self._as_on_the_host = granted + _OF_THE_MACHINE
        self._seen: set[tuple[str, ...]] = set()
        self._folders: dict[str, str] = {}

    def forget(self) -> None:
        """Forget what was noted, so that a cell which is run again is heard again."""
        self._seen.clear()
        self._folders.clear()

    def add(self, *words: str) -> None:
        if words not in self._seen and len(self._seen) < MAX_NOTES:
            self._seen.add(words)
            line = "\0".join(word.replace("\n", " ") for word in words) + "\n"
            with contextlib.suppress(OSError, ValueError):
                fd = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                try:
                    os.write(fd, os.fsencode(line))
                finally:
                    os.close(fd)

    def outside(self, path: str) -> str | None:
        """The real path, or None if it is in a grant, where the sandbox shows what the host has."""
        try:
            folder, name = os.path.split(path if path[:1] == "/" else f"{os.getcwd()}/{path}")
            if folder not in self._folders:
                if len(self._folders) > MAX_NOTES:
                    self._folders.clear()
                self._folders[folder] = os.path.realpath(folder)
            real = os.path.join(self._folders[folder], name)
            if name in ("", ".", "..") or os.path.islink(real):
                real = os.path.realpath(real)
        except (OSError, ValueError):  # the current folder has gone, or it is no path
            return None
        return None if f"{real}/".startswith(self._as_on_the_host) else real

    def add_pattern(self, pattern: str) -> None:
        """Note a path, with or without wildcards, that another language is about to look for."""
        path = os.path.expanduser(pattern.partition("\0")[0])
        if not path.startswith(("/", "../")):
            return
        while _WILDCARDS & {*(folder := os.path.dirname(path))}:
            path = folder
        if not _WILDCARDS & {*path}:
            if (real := self.outside(path)) and not os.path.exists(real):
                self.add("read", real)
        elif real := self.outside(folder):
            self.add_listing(real, os.path.basename(path))

    def add_listing(self, folder: str, pattern: str) -> None:
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = sorted(_listdir(folder))
        if len(names) <= _MAX_NAMES:  # or it is full of the notebook's own files
            self.add("list", folder, pattern, "/".join(names))

    def for_children(self, search_path: str | None) -> dict[str, str]:
        """The variables that make a Python program add its own notes."""
        rest = without_ours(search_path)
        return {PLAN: self.plan, "PYTHONPATH": CHILDREN if rest is None else f"{CHILDREN}:{rest}"}


def without_ours(search_path: str | None) -> str | None:
    if search_path and search_path.partition(":")[0] == CHILDREN:
        return search_path[len(CHILDREN) + 1 :] if ":" in search_path else None
    return search_path


def take(file: str) -> list[list[str]]:
    """The notes since the last call."""
    try:
        fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return []
    with open(fd, "rb") as opened, contextlib.suppress(OSError):
        os.unlink(file)
        lines = (opened.read(_MAX_SIZE) or b"").split(b"\n")[:-1]
        return [os.fsdecode(line).split("\0") for line in dict.fromkeys(lines)][:MAX_NOTES]
    return []
