"""Where a trial may change files. Its mirror is always writable, so Linux cannot tell it that."""

from __future__ import annotations

import errno
import functools
import os
import stat
from collections.abc import Sequence

from .. import isolation, landlock
from .private import PrivateFolders

SELDOM_CHANGED = {".git", ".venv", "venv", "site-packages", "node_modules", "__pycache__"}
_ACCESS = ((os.R_OK, stat.S_IRUSR), (os.W_OK, stat.S_IWUSR), (os.X_OK, stat.S_IXUSR))


class Bounds:
    def __init__(
        self, private: PrivateFolders, granted: Sequence[tuple[str, int]], scratch: str
    ) -> None:
        """`granted` has Landlock's rules for the rest. The kernel's own files are in `scratch`."""
        tops = [f"{private.root}/{name}" for name in ("work", "home", "tmp")]
        self._private = tuple(f"{path}/" for path in (*tops, *private.aliases.values()))
        self._readable = tuple(f"{path}/" for path, _ in granted)
        self._writable = tuple(f"{path}/" for path, rights in granted if rights & ~landlock.READ)
        self._direct = (f"{scratch}/", f"{scratch}.value/", "/proc/", "/sys/")
        self._root, self._opened, self._locate = f"{private.root}/", "", private.locate
        pairs = ((f"{private.root}/{name}", path) for name, path in private.aliases.items())
        self.aliases = {one: other for one, other in pairs if one != other and os.path.isdir(one)}
        """Each second path of a folder, with the path to use for it."""

    @functools.cached_property
    def mount_points(self) -> set[str]:
        return {*isolation.mount_points()}

    def open_up(self, folder: str) -> None:
        """Let a trial whose files are never kept change a folder that it could only read."""
        self._opened = f"{folder}/"

    def is_direct(self, path: str) -> bool:
        """Whether a path is no file of the user's, so that it is changed in place."""
        path += "/"
        if path.startswith(self._root):
            return not path.startswith(self._private) or path.startswith(self._direct)
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        return is_device or path.startswith(self._direct)

    def beside_mirror(self, path: str) -> str:
        """The name of a private path under which a file of the mirror can be linked to it."""
        for second, first in self.aliases.items():
            if f"{path}/".startswith(f"{first}/") and not self.is_granted(path):
                return second + path[len(first) :]
        return path

    def is_granted(self, real: str) -> bool:
        """Whether a file is the host's, which others may change during a trial."""
        return not self._locate(real if os.path.lexists(real) else os.path.dirname(real))

    def is_cache(self, path: str) -> bool:
        """Whether libraries write here for themselves, so that any trial's version will do."""
        return path.startswith(f"{self._root}home/.") or "/__pycache__/" in path

    def refusal(self, real: str) -> int:
        """The errno with which the sandbox refuses a change, or 0."""
        if self._is_opened(real):
            return 0
        system = os.statvfs(os.path.dirname(real) if os.path.islink(real) else real)
        if system.f_flag & os.ST_RDONLY:
            return errno.EROFS
        return 0 if f"{real}/".startswith(self._private + self._writable) else errno.EACCES

    def mode_of_copy(self, real: str, info: os.stat_result) -> int:
        """A copy is ours, so its owner gets the rights that we have to another user's file."""
        if info.st_uid == os.getuid() or self._is_opened(real):
            return info.st_mode
        rights = (bit for how, bit in _ACCESS if os.access(real, how))
        return info.st_mode & ~stat.S_IRWXU | sum(rights)

    def _is_opened(self, real: str) -> bool:
        path = f"{real}/"
        if not (self._opened and path.startswith(self._opened) and path.startswith(self._readable)):
            return False
        return SELDOM_CHANGED.isdisjoint(path[len(self._opened) :].split("/"))
