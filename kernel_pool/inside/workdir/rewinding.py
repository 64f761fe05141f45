"""Shows a replay the private files as its cells first found them.

A *note* is a snapshot of the files before a cell. It has the contents of small files only. A large
file comes from the newest state of the files, if it has not changed since.
"""

from __future__ import annotations

import contextlib
import os
import stat
import weakref
from collections.abc import Iterable

from ..branching import Refused
from ..protocol import MIB, NoteFiles
from ..supervisor.tasks import Fds, take_turns
from . import copying, folders, keeping
from .mirror import Mirror, Place
from .private import CACHES, PrivateFolders, Store
from .snapshots import ALL, Node, Owned, Reader

_MAX_KEPT, _SHARE_OF_DISK, _BLOCK = 64 * MIB, 16, 4096
_UNTRACED = (
    "with ptrace denied here, a candidate cannot replay cells whose files have changed; run the "
    "candidates on forks"
)


class Notes:
    """The notes of one sandbox, by the number that the host gives each."""

    def __init__(self, store: Store, disk: int) -> None:
        self._store, self._most = store, min(_MAX_KEPT, disk // _SHARE_OF_DISK)
        self._notes: dict[int, Node] = {}
        self._last: weakref.WeakKeyDictionary[PrivateFolders, int] = weakref.WeakKeyDictionary()
        self._sizes: weakref.WeakKeyDictionary[Owned, int] = weakref.WeakKeyDictionary()

    async def add(self, private: PrivateFolders, order: NoteFiles) -> Node:
        def new_file(size: int) -> Owned | None:
            nonlocal room
            with contextlib.suppress(Refused):
                if (size := max(size, _BLOCK)) <= room // 2:  # so that small files still fit
                    made = self._store.new_file(size)
                    self._sizes[made], room = size, room - size
                    return made
            return None

        self._notes = {each: self._notes[each] for each in order.needed if each in self._notes}
        room, last = self._most - sum(self._sizes.values()), self._last.pop(private, 0)
        is_last = last in self._notes
        earlier = self._notes.get(last if is_last else max(self._notes, default=0))
        note = await private.outline(earlier, is_last, new_file)
        self._notes[order.number], self._last[private] = note, order.number
        return note

    def __getitem__(self, number: int) -> Node:
        if number not in self._notes:
            raise Refused("the files that its cells began with could not be kept for a replay")
        return self._notes[number]


def completed(note: Node, newest: Node | None, path: str = "") -> Node:
    """A note with the contents of all its files."""
    if note.is_folder:
        others = newest.children if newest else {}
        children = {
            name: completed(child, others.get(name), f"{path}/{name}")
            for name, child in note.children.items()
        }
        whole = Node(note.mark, children)
        whole.tags = note.tags
        return whole
    if note.content or not stat.S_ISREG(note.mark[0]):
        return note
    if not newest or newest.mark != note.mark:
        raise _not_kept(path)
    return newest


def _not_kept(path: str) -> Refused:
    return Refused(
        f"{os.path.basename(path)!r} has changed since its cells began with it, and was too large "
        "to keep for a replay; have cells change a copy of it"
    )


class OpenEntries:
    """The files and folders that a kernel has open, moved out of a replay's way.

    Made again, they would be other files, and the kernel goes on if the replay is refused.
    """

    def __init__(self, paths: Iterable[str], store: Store) -> None:
        self._moved: dict[str, Owned] = {}
        for path in sorted(paths):  # a folder comes before what is in it
            with contextlib.suppress(OSError):
                os.rename(path, (place := store.new_path()).path)
                self._moved[path] = place

    def put_back(self) -> None:
        """Call it when the folders are as they were. Each takes the place of its copy."""
        for path, place in self._moved.items():
            with contextlib.suppress(OSError):
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    folders.remove(path)
                os.rename(place.path, path)


class TrialView:
    """Rewinds a trial's mirror, since its session still uses the real files."""

    def __init__(self, mirror: Mirror, private: PrivateFolders, is_traced: bool) -> None:
        self._mirror, self._private, self._is_traced = mirror, private, is_traced
        self._caches = "/".join((private.root, *CACHES))
        self._skipped = {private.root, self._caches, *mirror.bounds.mount_points}

    async def show(self, note: Node) -> None:
        """Change the trial's private files to those of a note."""
        private = self._private
        if not self._is_traced:
            reader = Reader(lambda *_: None, None, ())
            now = await reader.read({"work": f"{private.root}/work"}, None, ALL)
            if _work_files(now) != _work_files(note):
                raise Refused(_UNTRACED)
            return
        for name, top in note.children.items():
            path = private.aliases.get(name, f"{private.root}/{name}")
            await self._show_in(self._mirror.place_of(path).path, top)

    async def forget_changes(self) -> None:
        """Show the real files again. The files and folders that the trial has open stay open."""
        if self._is_traced:
            self._mirror.start_afresh(await self._match_real_files(""), self._caches)
            return
        found = await keeping.difference(self._mirror)
        paths = (*found.gone, *(each.path for each in found.changed))
        if not all(map(self._mirror.bounds.is_cache, paths)):
            raise Refused(_UNTRACED)

    def _find(self, path: str) -> Place:
        return self._mirror.place_of(path, follow=False)

    async def _show_in(self, path: str, wanted: Node | None) -> None:
        children = wanted.children if wanted else {}
        present = [name for name, _, _ in self._mirror.listing(self._find(path))]
        for name in dict.fromkeys((*present, *children)):
            await take_turns()
            if f"{path}/{name}" not in self._skipped:
                await self._show(f"{path}/{name}", children.get(name))

    async def _show(self, path: str, wanted: Node | None) -> None:
        mirror, mode = self._mirror, self._find(path).mode
        stays = bool(wanted) and stat.S_IFMT(mode) == stat.S_IFMT(wanted.mark[0])
        if stays and wanted and await _is_like(mirror.shown(self._find(path)), wanted):
            if wanted.is_folder:
                await self._show_in(path, wanted)
            return
        if stat.S_ISDIR(mode):
            os.chmod(mirror.for_label(self._find(path)), 0o700)
            await self._show_in(path, wanted if stays else None)
        if mode and not (stays and (stat.S_ISDIR(mode) or stat.S_ISREG(mode))):
            mirror.unlink(self._find(path), stat.S_ISDIR(mode))
        if wanted:
            await self._make(path, wanted)

    async def _make(self, path: str, wanted: Node) -> None:
        """What is there already is a folder that has its entries, or a file to write again."""
        mirror, place, mode = self._mirror, self._find(path), wanted.mark[0]
        copy = mirror.root + path if place.mode else mirror.for_name(place)
        if stat.S_ISREG(mode):
            if not (wanted.content or await _is_like(path, wanted)):
                raise _not_kept(path)
            if place.mode and place.real:
                mirror.copy(place, place.real, keep=False)
            await _fill(copy, wanted.content.path if wanted.content else path)
        elif wanted.target:
            os.symlink(wanted.target, copy)
        elif stat.S_ISFIFO(mode):
            os.mkfifo(copy)
        elif not wanted.is_folder:  # a socket, which would lead nowhere
            return
        elif not place.mode:
            os.mkdir(copy)
            await self._show_in(path, wanted)
        wanted.label(copy)

    async def _match_real_files(self, folder: str) -> list[str]:
        """Make each entry of the mirror a copy of the real one, or remove it. Returns the first."""
        root, copies = self._mirror.root, []
        os.chmod(root + folder, 0o700)
        for name in os.listdir(root + folder):
            await take_turns()
            if (path := f"{folder}/{name}") == self._caches:
                continue
            info = os.lstat(root + path)
            kind, real = stat.S_IFMT(info.st_mode), _mode_of(path)
            if kind == stat.S_IFMT(real) == stat.S_IFDIR:
                copies += [path, *await self._match_real_files(path)]
            elif kind == stat.S_IFMT(real) == stat.S_IFREG and info.st_nlink == 1:
                await _fill(root + path, path)
                copies.append(path)
            else:
                (folders.remove if kind == stat.S_IFDIR else os.unlink)(root + path)
        return copies


def _work_files(tree: Node) -> dict[str, tuple[int, int, int]]:
    work = tree.children.get("work")
    return {path: each.mark for path, each in work.files()} if work else {}


def _mode_of(path: str) -> int:
    """0 if there is neither a folder nor a file that can be read."""
    return os.lstat(path).st_mode if os.path.isdir(path) or os.access(path, os.R_OK) else 0


async def _is_like(path: str, node: Node) -> bool:
    """Whether a path has what the node has. For a folder, only its mode counts."""
    with contextlib.suppress(OSError):
        info = os.lstat(path)
        if not stat.S_ISREG(info.st_mode):
            is_link = stat.S_ISLNK(info.st_mode)
            return os.readlink(path) == node.target if is_link else info.st_mode == node.mark[0]
        if (info.st_mode, info.st_mtime_ns, info.st_size) == node.mark:
            return not node.content or await _have_same_content(path, node.content.path)
    return False


async def _have_same_content(*paths: str) -> bool:
    with Fds() as fds:
        opened = [fds.add(os.open(each, os.O_RDONLY | os.O_NONBLOCK)) for each in paths]
        return await copying.is_same_content(*opened)


async def _fill(copy: str, source: str) -> None:
    """A file that is there stays the same file, for a process that has it open."""
    with contextlib.suppress(FileNotFoundError):
        os.chmod(copy, 0o600)
        if await _have_same_content(copy, source):
            return
    await copying.copy_file(source, copy)
