"""A trial's view of the file system: the real files, and over them what the trial has changed.

The mirror is a folder that starts empty. Before a trial changes /a/b, that file is *placed*: it is
copied to `root`/a/b, where Linux then makes the change. A placed folder also shows those entries of
its real folder that were never placed. So a path that was placed and is missing has been removed.

A file that is only to be moved or removed is not copied. A *stand-in*, which is a marked link to
the real file, takes its place.

A real file with several hard links has one copy, to which all its names lead.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import linux
from ..branching import holders
from ..branching.descriptors import NAMELESS, Identity, identity
from ..supervisor.tasks import Fds, finish
from .bounds import SELDOM_CHANGED, Bounds
from .copying import copy_file
from .snapshots import permitted, retag, tags_of

SPARE_FILES, SPARE_BYTES = 2000, 32 << 20
"""How much is copied that a trial only reads, so that a reader sees what is then written."""
_HERE, _SWAP = -100, 2
_STAND_IN = "/././."
_MAX_HOPS, _MAX_NOTED, _MAX_LOCKED = 40, 100_000, 32


class Mark(NamedTuple):
    """What tells whether something in the mirror has changed."""

    mode: int
    inode: int
    version: object = None
    tags: tuple[tuple[str, bytes], ...] = ()


class Place(NamedTuple):
    """Where a path leads for a trial."""

    path: str
    """With no link in it. The top folder's is empty."""
    real: str | None
    """The real file or folder that it shows. None for a copy, and for what the trial has made."""
    mode: int
    """0 if nothing is there."""
    inode: int = 0
    """Of its entry in the mirror, if it has one."""
    above: Place | None = None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Mirror:
    def __init__(self, root: str, bounds: Bounds) -> None:
        self.root, self.bounds = root, bounds
        self.touched: set[str] = set()
        """The real files that the trial has changed, or was kept from changing."""
        self.appended: set[str] = set()
        """The files that it has opened to append to."""
        self.emptied: set[str] = set()
        """The files that it has opened to write afresh."""
        self.locked_by_session: set[str] = set()
        """The real files that the trial's session has locked, and no other process is known to."""
        self.locked_by_others: set[str] = set()
        """The real files that were locked when they were copied."""
        self.locks = Fds()
        """Others' shared locks are held on the copies too, or SQLite would remove their log."""
        self.uncopied: set[Identity] = set()
        """The real files that it has opened with no spare copy."""
        self.before: dict[str, Mark] = {}
        """By real path, each entry as it was placed."""
        self.sources: dict[int, str] = {}
        """The real folder that a placed one shows, by the inode of that."""
        self.identities: dict[int, Identity] = {}
        """The device and inode that a copy shows in place of its own, by its inode."""
        self.edited: set[int] = set()
        """The inodes of the folders whose mode or list of names the trial has changed."""
        self.labelled: set[int] = set()
        """The inodes of the folders whose mode, times or attributes it has set."""
        self.linked: dict[Identity, tuple[str, int]] = {}
        """For each copied file that has several names, the copied one and their number."""
        self.written: dict[str, Mark] = {}
        """The real files whose copies were opened to write, as they were when they were copied."""
        self._copied: dict[str, Mark] = {}  # the same, for every copy
        self._aliases = {**bounds.aliases, root: ""}
        self._placed: dict[int, str] = {}  # the real path of each inode in `before`
        self._moved: dict[str, str] = {}  # the path of each real folder that was renamed or removed
        self._real_modes: dict[str, int] = {}  # of folders
        self._spare_files, self._spare_bytes = SPARE_FILES, SPARE_BYTES
        os.mkdir(root, 0o700)
        info = os.stat(root)
        self.device, self._top = info.st_dev, Place("", "", info.st_mode, info.st_ino)
        self.sources[info.st_ino] = ""

    # Looking.

    def find(self, path: str, follow: bool = True, thread: int = 0) -> tuple[Place | None, bool]:
        """Follow an absolute path as Linux would, and raise the OSError that it would.

        Returns the place, or None for a pipe or the like, and whether Linux would get there by
        itself. /proc/self is the `thread`'s.
        """
        names, place, hops, is_plain = _names(path), self._top, 0, True
        while names:
            if not place.is_folder:
                raise failure(errno.ENOTDIR if place.mode else errno.ENOENT)
            name = names.pop()
            if name in (".", ".."):
                place = place if name == "." else place.above or place
                continue
            if (alias := self._aliases.get(f"{place.path}/{name}")) is not None:
                place, is_plain = self._top, is_plain and bool(alias)
                names += _names(alias)
                continue
            step = self.step(place, name)
            is_plain &= step.real == step.path
            if not (stat.S_ISLNK(step.mode) and (names or follow)):
                place = step
            elif (hops := hops + 1) > _MAX_HOPS:
                raise failure(errno.ELOOP)
            elif (target := self._target(step, thread)) is None:
                return None, True
            else:
                place = self._top if target.startswith("/") else place
                names += _names(target)
        return place, is_plain

    def step(self, folder: Place, name: str) -> Place:
        """The place of one name in a folder."""
        path, real = f"{folder.path}/{name}", None
        if folder.real is not None:
            real = f"{folder.real}/{name}"
        if folder.inode:
            if info := _status(copy := self.root + path):
                mode = info.st_mode
                real = self.sources.get(info.st_ino) if stat.S_ISDIR(mode) else None
                if stat.S_ISLNK(mode) and (real := self.stands_in_for(copy)):
                    mode = self._real_mode(real)
                return Place(path, real, mode, info.st_ino, folder)
            if real is None or real in self.before:
                return Place(path, None, 0, 0, folder)
        return Place(path, real, self._real_mode(real or ""), 0, folder)

    def main_name(self, file: Place) -> Place:
        """The copy of a real file, if that was made under another of its names."""
        if self.linked and file.real and stat.S_ISREG(file.mode):
            with contextlib.suppress(KeyError, OSError):
                wanted = identity(file.real)
                copy = self.place_of(self.name_of(self.linked[wanted][0]), False)
                if copy.real is None and self.identities.get(copy.inode) == wanted:
                    return copy
        return file

    def place_of(self, path: str, follow: bool = True) -> Place:
        if not (place := self.find(path, follow)[0]):
            raise failure(errno.EINVAL)
        return place

    def shown(self, place: Place) -> str:
        """The path at which the supervisor and Linux find it."""
        return self.root + place.path if place.real is None else place.real or "/"

    def name_of(self, path: str) -> str:
        """The trial's path for the one that /proc gives for its folder or descriptor."""
        if (inside := self.original_of(path)) is not None:
            return inside
        above = path if self._moved else ""
        while above and above not in self._moved:
            above = above.rpartition("/")[0]
        return self._moved[above] + path[len(above) :] if above else path

    def original_of(self, path: str) -> str | None:
        """The real path for one in the mirror. None for any other."""
        return path[len(self.root) :] or "/" if f"{path}/".startswith(f"{self.root}/") else None

    def listing(self, folder: Place) -> Iterator[tuple[str, int, int]]:
        """The name, mode and inode of each entry of a folder."""
        own = os.listdir(self.root + folder.path) if folder.inode else []
        real = [] if folder.real is None else os.listdir(folder.real or "/")
        for name in dict.fromkeys((*real, *own)):
            with contextlib.suppress(FileNotFoundError):
                info = os.lstat(self.shown(self.step(folder, name)))
                yield name, info.st_mode, self.identity((info.st_dev, info.st_ino))[1]

    def identity(self, actual: Identity) -> Identity:
        """The device and inode that a file shows to the trial."""
        return self.identities.get(actual[1], actual) if actual[0] == self.device else actual

    def stands_in_for(self, path: str) -> str | None:
        with contextlib.suppress(OSError):
            if (target := os.readlink(path)).startswith(f"{_STAND_IN}/"):
                return real if (real := target[len(_STAND_IN) :]) in self.before else None
        return None

    def is_outdated(self, real: str) -> bool:
        """Whether someone else has changed a host's file since it was copied."""
        if real not in self._copied or not self.bounds.is_granted(real):
            return False
        return not (os.path.lexists(real) and self.is_as_copied(real))

    def is_as_copied(self, real: str) -> bool:
        return mark_of(real)._replace(tags=()) == (self.written.get(real) or self._copied[real])

    def has_its_labels(self, real: str) -> bool:
        """Whether a copy still has the mode and the attributes that it was made with."""
        before, now = self.before.get(real), mark_of(self.root + real)
        return not before or (before.mode, before.tags) == (now.mode, now.tags)

    def size_before_appending(self, path: str) -> int | None:
        """For a host's file to which the trial has appended, and that has changed meanwhile."""
        if path in self.emptied or not self.bounds.is_granted(path):
            return None
        with contextlib.suppress(OSError):
            file, before = self.place_of(path, False), self.before.get(path)
            if file.real or not stat.S_ISREG(file.mode) or _expected(file) != path:
                return None
            if not before:
                return 0 if os.path.isfile(path) else None
            if before.inode == file.inode and self.is_outdated(path):
                return version[0] if isinstance(version := before.version, tuple) else None
        return None

    def others_holding(self, real: str, found: list[holders.Holder]) -> list[holders.Holder]:
        """Those of a file's holders that are not the trial's session."""
        return [each for each in found if each.is_outside or real not in self.locked_by_session]

    def note_opening(self, path: str, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_APPEND):
            _note(self.emptied if flags & os.O_TRUNC else self.appended, path)

    # Getting ready for a change. Each returns the path at which to make it, or raises the OSError
    # that an ordinary cell would get.

    def for_writing(self, file: Place, *, keep: bool = True) -> str:
        """Without `keep`, the file is about to be emptied."""
        self._touch(file)
        if not self._takes(file):
            return self.shown(file)
        if file.real and not self.bounds.mode_of_copy(file.real, os.stat(file.real)) & stat.S_IWUSR:
            raise failure(errno.EACCES)
        return self._copy_to_change(file, keep)

    def for_label(self, place: Place) -> str:
        """Its mode, its times, its attributes or its number of names is about to change."""
        self._touch(place)
        if not self._takes(place):
            return self.shown(place)
        if not place.is_folder:
            return self._copy_to_change(place, True)
        self.edited.add(inode := self.place_folder(place))
        self.labelled.add(inode)
        return self.root + place.path

    def for_nameless(self, folder: Place) -> str:
        if not self._takes(folder):
            return self.shown(folder)
        self.place_folder(folder)
        return self.root + folder.path

    def for_name(self, place: Place) -> str:
        """Something is about to be made, removed or replaced here."""
        self._touch(place)
        if self.bounds.is_direct(place.path) or not place.above:
            return self.shown(place)
        self._takes(place.above)
        if place.real in self.bounds.mount_points:
            raise failure(errno.EBUSY)
        self._keep_linked(place, False)
        self.edited.add(self.place_folder(place.above))
        if place.is_folder:
            self.place_folder(place)
        elif place.mode and place.real and not place.inode:
            self.stand_in(place, place.real)
        return self.root + place.path

    def spare_copy(self, file: Place, room: int = 0) -> str | None:
        """Copy a file that may yet be written. It must fit in what is spare, or in `room` bytes."""
        if not (real := file.real):
            return self.shown(file)
        if self.bounds.is_direct(real) or self.bounds.refusal(real):
            return None
        size = (info := os.stat(real)).st_size
        is_wanted = self._spare_files > 0 and SELDOM_CHANGED.isdisjoint(file.path.split("/"))
        is_wanted &= info.st_nlink == 1
        if size < room or (is_wanted and size <= self._spare_bytes):
            self._spare_files -= 1
            self._spare_bytes = max(0, self._spare_bytes - size)
            with contextlib.suppress(OSError):
                self.copy(file, real)
                return self.root + file.path
        _note(self.uncopied, (info.st_dev, info.st_ino))
        return None

    # Changes that the supervisor makes for the trial, to know what has become of each entry.

    def unlink(self, place: Place, is_folder: bool) -> None:
        path = self.for_name(place)
        with self._ending(place, is_folder):
            (os.rmdir if is_folder else os.unlink)(path)

    def rename(self, source: Place, target: Place, *, swaps: bool) -> None:
        for each in (source, target)[: 1 + swaps]:
            self._keep_linked(each, True)
        paths = self.for_name(source), self.for_name(target)
        if target.mode and os.lstat(paths[0]).st_ino == os.lstat(paths[1]).st_ino:
            return
        if swaps:
            linux.call(
                "renameat2", _HERE, os.fsencode(paths[0]), _HERE, os.fsencode(paths[1]), _SWAP
            )
        else:
            with self._ending(target, source.is_folder):
                os.rename(*paths)
        moves = [(source, target), (target, source)][: 1 + swaps]
        moves = [(old, new) for old, new in moves if old.is_folder]
        self._moved.update({old.real: old.path for old, _ in moves if old.real})
        for real, path in self._moved.items() if moves else ():
            for old, new in moves:
                if f"{path}/".startswith(f"{old.path}/"):
                    self._moved[real] = new.path + path[len(old.path) :]

    # Placing.

    def place_folder(self, folder: Place) -> int:
        """Returns its inode in the mirror."""
        if folder.inode:
            return folder.inode
        if info := _status(self.root + folder.path):  # for another path of the same call
            return info.st_ino
        real = folder.real or ""
        inode = self._put(folder, real, os.mkdir, os.lstat(real))
        self.sources[inode] = real
        return inode

    def copy(self, place: Place, real: str, keep: bool = True) -> None:
        info = os.lstat(real)
        if keep or not stat.S_ISREG(info.st_mode):
            self._put(place, real, lambda copy: _duplicate(real, copy, info), info)
        else:
            self._put(place, real, lambda copy: os.close(os.open(copy, os.O_CREAT)), info)
            self.before[real] = self.before[real]._replace(version=None)
        if not stat.S_ISREG(info.st_mode):
            return
        self._copied[real] = Mark(info.st_mode, info.st_ino, (info.st_size, info.st_mtime_ns))
        if info.st_nlink > 1:
            self.linked[info.st_dev, info.st_ino] = real, info.st_nlink
        found = self.others_holding(real, holders.of(real))
        if found and len(self.locked_by_others) < _MAX_LOCKED:
            self.locked_by_others.add(real)
            holders.imitate(found, self.root + place.path, self.locks)

    def stand_in(self, place: Place, real: str) -> None:
        target = os.readlink(real) if stat.S_ISLNK(place.mode) else _STAND_IN + real
        self._put(place, real, lambda copy: os.symlink(target, copy))

    def note_writer(self, file: Place) -> None:
        if (real := file.real or _expected(file)) in self._copied:
            self.written[real] = self._copied[real]

    def note(self, real: str) -> None:
        """Count the copy of this real path, as it is now, as unchanged."""
        self.before[real] = mark_of(self.root + real)
        self.written.pop(real, None)
        self._copied.pop(real, None)

    # Its beginning and end.

    def copy_from(self, other: Mirror) -> None:
        """Begin with all the changes of another trial, of which this one is a fork."""
        inodes: dict[int, int] = {}
        self._copy_tree(other, "", inodes, {})
        self.before = {
            path: mark._replace(inode=inodes.get(mark.inode, 0))
            for path, mark in other.before.items()
        }
        self.sources = {inodes[old]: each for old, each in other.sources.items() if old in inodes}
        self.identities = {new: other.identity((other.device, old)) for old, new in inodes.items()}
        self.edited = {inodes[old] for old in other.edited if old in inodes}
        self.touched, self.uncopied = {*other.touched}, {*other.uncopied}
        self.written, self._aliases = {**other.written}, {**other._aliases, **self._aliases}
        self._placed = {inodes[old]: each for old, each in other._placed.items() if old in inodes}
        self._moved, self.linked = {**other._moved}, {**other.linked}

    def start_afresh(self, copies: list[str], spared: str) -> None:
        """Count nothing as changed, but in the folder `spared`.

        Outside that, the mirror must hold only the `copies`, each with the real entry's content.
        """
        kept = {each for each in self.before if f"{each}/".startswith(f"{spared}/")}
        inodes = {self._top.inode, *(self.before[each].inode for each in kept)}
        identities = self.identities
        for by_path in (self.before, self._copied, self.written, self._moved):
            for path in by_path.keys() - kept:
                del by_path[path]
        self.sources, self._placed = (
            {inode: path for inode, path in each.items() if inode in inodes}
            for each in (self.sources, self._placed)
        )
        self.identities = {each: identities[each] for each in inodes & identities.keys()}
        self.edited &= inodes
        self.labelled &= inodes
        staying = {*copies}
        self.linked = {key: each for key, each in self.linked.items() if each[0] in staying}
        self.touched, self.emptied, self._real_modes = set(), set(), {}
        for real in reversed(copies):
            _label(self.root + real, info := os.lstat(real), self.bounds.mode_of_copy(real, info))
            mark = self.before[real] = mark_of(self.root + real)
            self._placed[mark.inode] = real
            if mark.inode in identities:  # a library may check that its open file is still there
                self.identities[mark.inode] = identities[mark.inode]
            if stat.S_ISDIR(mark.mode):
                self.sources[mark.inode] = real
            else:
                self.written[real] = self._copied[real] = mark_of(real)._replace(tags=())

    def remove(self) -> None:
        """No link leads this astray, even if a process is still at work."""
        with contextlib.suppress(OSError, RecursionError):
            for _, names, _, folder in os.fwalk(self.root):
                for name in names:
                    if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                        os.chmod(name, 0o700, dir_fd=folder)
            shutil.rmtree(self.root, ignore_errors=True)

    def _copy_tree(
        self, other: Mirror, path: str, inodes: dict[int, int], linked: dict[int, str]
    ) -> None:
        source, copy = other.root + path, self.root + path
        info = os.lstat(source)
        if stat.S_ISDIR(info.st_mode):
            os.makedirs(copy, 0o700, exist_ok=True)
            with permitted(source, info.st_mode, stat.S_IRUSR | stat.S_IXUSR):
                for name in os.listdir(source):
                    self._copy_tree(other, f"{path}/{name}", inodes, linked)
                retag(copy, tags_of(source))
            _label(copy, info, info.st_mode)
        elif linked.setdefault(info.st_ino, copy) != copy:
            os.link(linked[info.st_ino], copy, follow_symlinks=False)
        else:
            with permitted(source, info.st_mode, stat.S_IRUSR):
                _duplicate(source, copy, info)
            _label(copy, info, info.st_mode)
        inodes[info.st_ino] = os.lstat(copy).st_ino

    def _takes(self, place: Place) -> bool:
        """Whether a change to it belongs in the mirror. Raises OSError if none is allowed."""
        if place.real is None:
            return True
        if self.bounds.is_direct(place.path):
            return False
        if error := self.bounds.refusal(place.real or "/"):
            raise failure(error)
        return True

    def _keep_linked(self, file: Place, is_renamed: bool) -> None:
        """A copy's change reaches the file's other names only through the name that was copied."""
        real = self.linked.get(self.identities.get(file.inode, (0, 0)), ("", 0))[0]
        if real and real == _expected(file):
            is_changed = mark_of(copy := self.root + file.path) != self.before[real]
            if is_renamed or is_changed or os.stat(copy).st_nlink > 1:
                raise failure(errno.EMLINK)

    def _touch(self, place: Place) -> None:
        real = place.real or _expected(place)
        is_old = place.real or real in self.before
        if place.mode and is_old and not self.bounds.is_direct(place.path):
            _note(self.touched, real)

    def _copy_to_change(self, file: Place, keep: bool) -> str:
        if real := file.real:
            if real != _expected(file) and os.lstat(real).st_nlink > 1:  # it has been renamed
                raise failure(errno.EMLINK)
            self.copy(file, real, keep)
        self.note_writer(file)
        return self.root + file.path

    def _real_mode(self, path: str) -> int:
        if not (mode := self._real_modes.get(path)):
            mode = info.st_mode if (info := _status(path)) else 0
            if stat.S_ISDIR(mode) and not path.startswith("/proc/"):
                self._real_modes[path] = mode
        return mode

    def _target(self, link: Place, thread: int) -> str | None:
        if link.path in ("/proc/self", "/proc/thread-self"):
            return str(thread or os.getpid())
        target = os.readlink(self.shown(link))
        if not link.path.startswith("/proc/"):
            return target
        if target.startswith("/"):
            return None if target.endswith(NAMELESS) else self.name_of(target)
        return None if ":" in target else target

    @contextlib.contextmanager
    def _ending(self, place: Place, must_be_empty: bool) -> Iterator[None]:
        """The block removes what is here. Linux may then give its inode to something new."""
        if must_be_empty and place.is_folder and any(self.listing(place)):
            raise failure(errno.ENOTEMPTY)
        info = _status(self.root + place.path)
        yield
        if info and (place.is_folder or info.st_nlink == 1):
            self.identities.pop(info.st_ino, None)
            self.edited.discard(info.st_ino)
            self.labelled.discard(info.st_ino)
            if real := self.sources.pop(info.st_ino, None):
                self._moved[real] = place.path + NAMELESS
            if (real := self._placed.pop(info.st_ino, None)) is not None:
                self.before[real] = self.before[real]._replace(inode=0)

    def _put(
        self,
        place: Place,
        real: str,
        make: Callable[[str], object],
        info: os.stat_result | None = None,
    ) -> int:
        """With `info`, what is made takes the labels of the real thing. Returns its inode."""
        assert place.above
        self.place_folder(place.above)
        folder, copy = self.root + place.above.path, self.root + place.path
        draft, above = f"{folder}/.kpool-{os.urandom(6).hex()}", os.lstat(folder)
        with permitted(folder, above.st_mode, stat.S_IWUSR | stat.S_IXUSR):
            try:
                make(draft)
                os.rename(draft, copy)
            finally:
                with contextlib.suppress(OSError):  # the disk is full
                    os.unlink(draft)
        os.utime(folder, ns=(above.st_atime_ns, above.st_mtime_ns))
        if info:
            retag(copy, {} if stat.S_ISLNK(info.st_mode) else tags_of(real))
            _label(copy, info, self.bounds.mode_of_copy(real, info))
        mark = self.before[real] = mark_of(copy)
        self._placed[mark.inode] = real
        self.identities.update({mark.inode: (info.st_dev, info.st_ino)} if info else {})
        return mark.inode


def mark_of(path: str) -> Mark:
    info = os.lstat(path)
    if stat.S_ISLNK(info.st_mode):
        return Mark(info.st_mode, info.st_ino, os.readlink(path))
    version = None if stat.S_ISDIR(info.st_mode) else (info.st_size, info.st_mtime_ns)
    return Mark(info.st_mode, info.st_ino, version, (*sorted(tags_of(path).items()),))


def _expected(place: Place) -> str:
    """The real path whose copy this would be."""
    folder = place.above.real if place.above else None
    return "" if folder is None else f"{folder}/{place.path.rpartition('/')[2]}"


def _duplicate(source: str, copy: str, info: os.stat_result) -> None:
    if stat.S_ISREG(info.st_mode):
        finish(copy_file(source, copy))
    elif stat.S_ISLNK(info.st_mode):
        os.symlink(os.readlink(source), copy)
    else:
        os.mknod(copy, info.st_mode)


def _label(path: str, info: os.stat_result, mode: int) -> None:
    if not stat.S_ISLNK(mode):
        os.chmod(path, stat.S_IMODE(mode) & ~stat.S_ISUID)
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns), follow_symlinks=False)


def _note(paths: set[Any], path: object) -> None:
    if len(paths) < _MAX_NOTED:
        paths.add(path)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name]


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))
