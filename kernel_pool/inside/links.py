"""Notes the calls that go through a project's link to a place which the sandbox lacks."""

from __future__ import annotations

from typing import Any

_MAX_NOTED, _MAX_KNOWN = 50, 10_000


class Links:
    def __init__(self, plan: dict[str, Any], private: str) -> None:
        """`private` is the folder that holds the session's own."""
        self._within = folders(plan["links_in"])
        self._present = folders([*plan["granted"], "/dev", "/proc", private])
        self._made: set[str] = set()
        self._targets: dict[str, str] = {}  # each with the link that leads there
        self._noted: dict[int, list[tuple[str, str, bool]]] = {}

    def take(self, kernel: int) -> list[tuple[str, str, bool]]:
        """(link, real path, whether it was a write) for a kernel's calls since the last time."""
        return self._noted.pop(kernel, [])

    def note_made(self, link: str) -> None:
        """A cell's own link leads where that cell meant it to."""
        if len(self._made) < _MAX_KNOWN:
            self._made.add(link)

    def note_read(self, link: str, target: str) -> None:
        """A program that resolves a link itself goes on to name the target."""
        if self._leads_out(link, target) and len(self._targets) < _MAX_KNOWN:
            self._targets[target] = link

    def note_call(self, kernel: int, followed: list[str], path: str, writes: bool) -> None:
        """`path` is where the call ended up, after the links that it `followed`."""
        link = next((each for each in reversed(followed) if self._leads_out(each, path)), None)
        if self._targets and not link and not f"{path}/".startswith(self._present):
            above = path
            while above and not (link := self._targets.get(above)):
                above = above.rpartition("/")[0]
        if link:
            noted = self._noted.setdefault(kernel, [])
            if len(noted) < _MAX_NOTED and (link, path, writes) not in noted:
                noted.append((link, path, writes))

    def _leads_out(self, link: str, path: str) -> bool:
        is_ours = link.startswith(self._within) and link not in self._made
        return is_ours and not f"{path}/".startswith(self._present)


def folders(paths: list[str]) -> tuple[str, ...]:
    """For `startswith`."""
    return tuple(f"{path.rstrip('/')}/" for path in paths)
