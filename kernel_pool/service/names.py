"""Keeps the names of a server's sessions on disk, so that a later server knows what was lost.

Each open session has an empty file, which its client's closing removes. Any other end leaves it.
The file is named `SESSION.PORT.FOLDER.OWNER`, in a folder for the name that the client uses.
"""

import contextlib
import hashlib
import os
import re
import shutil
from pathlib import Path

from ..errors import KernelPoolError
from ..inside import owner
from ..machine import data_folder

CONNECTION = "conn-"
"""The prefix for the tag of an MCP client that will have another tag when it reconnects."""
_KEPT = 100_000
_ENDED = "ended"


class Names:
    def __init__(self, port: int | None) -> None:
        """A server sees the names of earlier ones on its port, or with no fixed port, in its
        folder.
        """
        self.port = port or 0
        self._root = data_folder() / "names"
        self._by_port, self._folder, self._owner = bool(port), _digest(os.getcwd()), owner.tag()
        self._ours: dict[str, Path] = {}
        self._prune()

    def is_lost(self, name: str) -> bool:
        return bool(self._lost(name))

    def take(self, name: str) -> bool:
        """Note that a session has this name. Returns whether an earlier one was lost."""
        lost = self._lost(name)
        path = self._place(name) / f"{_digest(name)}.{self.port}.{self._folder}.{self._owner}"
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch()
            if lost:
                lost[0].unlink(missing_ok=True)
        except OSError as error:
            raise KernelPoolError(
                f"cannot note the session's name in {self._root} ({error.strerror}), so a restart "
                "would lose it unnoticed; give the server a writable XDG_DATA_HOME"
            ) from None
        self._ours[name] = path
        return bool(lost)

    def forget(self, name: str | None) -> None:
        """Forget a session that its client has closed, so that it does not count as lost."""
        if name and (path := self._ours.pop(name, None)):
            with contextlib.suppress(OSError):
                path.unlink()
                path.parent.rmdir()

    def lose(self, name: str | None) -> None:
        """Mark a session as lost, though this process still runs."""
        if name and (path := self._ours.get(name)):
            with contextlib.suppress(OSError):
                self._ours[name] = path.rename(path.with_suffix(f".{_ENDED}-{os.urandom(4).hex()}"))

    def let_go(self, name: str | None) -> None:
        """Mark a session as lost and stop tracking it, since the server is about to close it."""
        self.lose(name)
        self._ours.pop(name or "", None)

    def _lost(self, name: str) -> list[Path]:
        """The files of ended sessions that this name may mean, the likeliest first."""
        found = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for path in self._place(name).iterdir():
                _, port, folder, whose = [*path.name.split("."), "", "", ""][:4]
                is_ours = port == str(self.port) if self._by_port else folder == self._folder
                if is_ours and not owner.is_running(whose):
                    found.append(path)
        return sorted(found, key=lambda path: not path.name.startswith(_digest(name)))

    def _place(self, name: str) -> Path:
        return self._root / _digest(re.sub(rf"(?<=@{CONNECTION})\w+$", "", name))

    def _prune(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self._root) as entries:
            if len(places := [*entries]) > _KEPT:
                for place in sorted(places, key=lambda each: each.stat().st_mtime)[:-_KEPT]:
                    shutil.rmtree(place)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:20]
