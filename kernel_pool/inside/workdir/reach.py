"""Which files a transfer may use: none that the session's own cells could not.

The supervisor can reach more than they can, such as other branches' folders and its own /proc.
"""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Sequence

from .. import isolation, landlock
from .mirror import Mirror
from .private import PrivateFolders
from .trees import Disk

_OUTSIDE = "it leads outside the working folder; give its absolute path"
_CLOSED = "it is not among the session's files; use its private folders or a grant"
_READ_ONLY = "it is read-only in this session; grant it by name with --write (write=)"


class Reach:
    """One kernel's view of the files. Use it inside `private.enter`."""

    def __init__(
        self,
        private: PrivateFolders,
        first: PrivateFolders,
        granted: Sequence[tuple[str, int]],
        folder: str,
        area: str = "",
    ) -> None:
        """`first` has the folders of the sandbox's first kernel, and `granted` Landlock's rules for
        the rest. `folder` is the working folder. A read-only kernel has its own files in `area`.
        """
        self.disk, self.folder = Disk(), folder
        self._folders = [folder]
        self._tops = [f"{private.root}/{name}" for name in private.tops]
        self._tops += [f"{area}/tmp"] if area else []
        self._aliases = [*private.aliases.values()]
        self._family, self._granted = first.root, granted
        self._is_moved = private.root != first.root
        self._closed = [each for each in first.aliases.values() if each not in self._aliases]

    def path_of(self, name: str, *, follow: bool = True) -> str:
        """The real path for a name. A relative one must stay in the working folder."""
        path = os.path.normpath(os.path.join(self.folder, name))
        if _is_system(path):
            raise OSError(errno.EACCES, _CLOSED)
        above, last = os.path.split(path)
        path = self._real(path) if follow else os.path.join(self._real(above), last)
        if not (name.startswith("/") or _is_in(path, *self._folders)):
            raise OSError(errno.EACCES, _OUTSIDE)
        if not self.may_read(path):
            raise OSError(errno.EACCES, _CLOSED)
        return path

    def may_read(self, path: str) -> bool:
        if _is_in(path, self._family):
            return _is_in(path, *self._tops)
        if _is_system(path):
            return False
        grant = self._grant_of(path)
        if _is_in(path, *self._closed):  # a branch's grants hold in the first kernel's /tmp
            return grant is not None
        # The sandbox itself refuses the rest, to the supervisor as to the first kernel.
        return grant is not None or not self._is_moved

    def check_writable(self, path: str) -> None:
        if not self.may_read(path):
            raise OSError(errno.EACCES, _CLOSED)
        if not _is_in(path, self._family) and self._grant_of(path) == landlock.READ:
            raise OSError(errno.EROFS, _READ_ONLY)

    def check_replaceable(self, path: str) -> None:
        """A file that is granted by itself is a mount point, which no rename can replace."""
        if path in self._mount_points:
            raise OSError(errno.EBUSY, "it is granted by itself; change it in a cell")

    def check_removable(self, paths: Sequence[str]) -> None:
        """Raise OSError now, and not when some are gone. The first path holds the others."""
        kept = {*self._tops, *self._aliases, *self._folders, *self._mount_points}
        for path in paths:
            self.check_writable(path)
            if path in kept:
                raise OSError(errno.EBUSY, f"the session needs {path}; remove what is in it")
        for folder in dict.fromkeys(map(os.path.dirname, paths)):
            self._check_folder(folder)

    def is_private(self, path: str) -> bool:
        """Whether a new file here counts towards the limit on disk."""
        return _is_in(path, *self._tops)

    @functools.cached_property
    def _mount_points(self) -> set[str]:
        return {*isolation.mount_points()}

    def _check_folder(self, folder: str) -> None:
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, f"{folder} is read-only; change its mode, or its grant")

    def _real(self, path: str) -> str:
        return os.path.realpath(path)

    def _grant_of(self, path: str) -> int | None:
        """The rights of the deepest grant that holds a path."""
        found = ((len(top), rights) for top, rights in self._granted if _is_in(path, top))
        return max(found, default=(0, None))[1]


class TrialReach(Reach):
    """A trial's changes go to its mirror, and its names are taken from its current folder."""

    def enter(self, mirror: Mirror, folder: str, is_traced: bool) -> None:
        self.disk, self.folder, self._mirror = _Mirrored(mirror), folder, mirror
        self._folders.append(folder)
        self._is_traced = is_traced

    def check_writable(self, path: str) -> None:
        """The mirror refuses what the trial may not change."""
        if not self.may_read(path):
            raise OSError(errno.EACCES, _CLOSED)
        if not (self._is_traced or _is_in(path, self.folder)):
            raise OSError(errno.EROFS, "in this sandbox a trial can change only its working folder")

    def is_private(self, path: str) -> bool:
        return True

    def _check_folder(self, folder: str) -> None:
        real = self._mirror.place_of(folder).real
        if real and (error := self._mirror.bounds.refusal(real)):
            raise OSError(error, f"{folder} is read-only; change its grant")

    def _real(self, path: str) -> str:
        try:
            return self._mirror.place_of(path).path or "/"
        except FileNotFoundError:
            above, last = os.path.split(path)
            return os.path.join(self._real(above), last)


class _Mirrored(Disk):
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def shown(self, path: str) -> str:
        place = self._mirror.main_name(self._mirror.place_of(path, False))
        if not place.mode:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self._mirror.shown(place)

    def for_making(self, path: str) -> str:
        made = self._mirror.for_name(self._mirror.place_of(path, False))
        if self._mirror.original_of(made) is None:
            raise OSError(errno.EACCES, _CLOSED)
        return made

    def names(self, path: str) -> list[str]:
        return [name for name, _, _ in self._mirror.listing(self._mirror.place_of(path, False))]

    def rename(self, path: str, to: str) -> None:
        source, target = (self._mirror.place_of(each, False) for each in (path, to))
        self._mirror.rename(source, target, swaps=False)

    def remove(self, path: str, is_folder: bool) -> None:
        self._mirror.unlink(self._mirror.place_of(path, False), is_folder)


def _is_in(path: str, *folders: str) -> bool:
    return any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in folders)


def _is_system(path: str) -> bool:
    return _is_in(path, "/proc", "/sys", "/dev") and not _is_in(path, "/dev/shm")
