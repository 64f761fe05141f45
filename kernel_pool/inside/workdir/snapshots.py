"""Snapshots of folders: reading one from the files, and making the files match one.

A snapshot is a tree of `Node`s that never change. The next snapshot reuses each node whose file
has not changed, so two trees are compared by identity, and the work is that of the difference.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, Optional, Union

from ..branching import Refused
from ..supervisor.tasks import Fds, take_turns
from . import copying, folders

MAX_DEPTH, _MAX_PATH = 200, 3000
ALL: Literal[True] = True
Changed = Union[dict[str, "Changed"], Literal[True], None]
"""What may have changed at a path: nothing, `ALL` at and below it, or the path itself and these
names in it."""


class Owned:
    """A path that is removed when nothing refers to it any more."""

    def __init__(self, path: str) -> None:
        self.path = self.own_path = path
        """`path` is where it is now. While that is in another's folder, it goes with that."""
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid() and self.path == self.own_path:  # a kernel is a fork of ours
            try:
                os.unlink(self.path)
            except OSError:
                folders.remove(self.path)


class Node:
    __slots__ = (
        "bytes",
        "children",
        "content",
        "count",
        "folders",
        "has_links",
        "mark",
        "tags",
        "target",
    )

    def __init__(
        self, mark: tuple[int, int, int], children: dict[str, Node] | None = None, size: int = 0
    ) -> None:
        """`size` is the room that a file takes, which with holes is less than its length."""
        self.mark = mark
        """Its mode, its time of change and its size."""
        self.children = children or {}
        self.content: Owned | None = None
        self.target = ""
        self.tags: dict[str, bytes] = {}
        """Its extended attributes."""
        self.has_links = any(each.has_links for each in self.children.values())
        """It is, or it holds, a file with several names. Those all have the same node."""
        self.folders = [name for name, each in self.children.items() if each.is_folder]
        self.count = 1 + sum(each.count for each in self.children.values())
        self.bytes = size + sum(each.bytes for each in self.children.values())

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mark[0])

    @property
    def is_linked(self) -> bool:
        return self.has_links and not self.is_folder

    def is_same_file(self, other: Node) -> bool:
        return (self.mark, self.target, self.tags) == (other.mark, other.target, other.tags) and (
            self.content is other.content
        )

    def label(self, path: str, old_tags: Iterable[str] = ()) -> None:
        """Give a path its attributes, mode and time."""
        retag(path, self.tags, old_tags)
        mode, time, _ = self.mark
        if not stat.S_ISLNK(mode):
            os.chmod(path, stat.S_IMODE(mode) & ~stat.S_ISUID)
        os.utime(path, ns=(time, time), follow_symlinks=False)

    def without(self, name: str, *below: str) -> Node:
        """The same tree, less what these names lead to."""
        if not (child := self.children.get(name)):
            return self
        others = {other: each for other, each in self.children.items() if other != name}
        return Node(self.mark, {**others, name: child.without(*below)} if below else others)

    def files(self, prefix: str = "") -> Iterator[tuple[str, Node]]:
        """Each regular file below it, by its path from here."""
        for name, child in self.children.items():
            if stat.S_ISREG(child.mark[0]):
                yield prefix + name, child
            yield from child.files(f"{prefix}{name}/")


def merge(
    base: Node | None, old: Node | None, new: Node | None, *, changed: list[str], path: str = ""
) -> Node | None:
    """`base`, with the changes that turned `old` into `new`. Their paths are added to `changed`."""
    if old is new:
        return base
    if not (old and new and old.is_folder and new.is_folder):
        if old and new and old.is_same_file(new):
            return base
        changed.append(path)
        return new
    children, count = dict(base.children) if base else {}, len(changed)
    for name in sorted({*old.children, *new.children}):
        below = children.pop(name, None), old.children.get(name), new.children.get(name)
        if child := merge(*below, changed=changed, path=f"{path}/{name}".lstrip("/")):
            children[name] = child
    return Node(new.mark, children) if len(changed) > count else base


def graft(base: Node | None, new: Node | None, paths: Collection[tuple[str, ...]]) -> Node | None:
    """`base`, with what `new` has at these paths."""
    if () in paths or not (new and new.is_folder):
        return new
    below: dict[str, set[tuple[str, ...]]] = {}
    for path in paths:
        below.setdefault(path[0], set()).add(path[1:])
    children = dict(base.children) if base else {}
    for name, rest in below.items():
        if child := graft(children.pop(name, None), new.children.get(name), rest):
            children[name] = child
    return Node(new.mark, children)


_TOO_DEEP = Node((0, 0, 0))
"""Stands for a folder that cannot be read, in a tree that is only to be replaced."""

Watch = Callable[[str, tuple[str, ...]], None]
"""It is called with each folder before that is listed: its path, and its names from the top."""
NewFile = Callable[[int], Optional[Owned]]
"""It gives a place for the content of a file of that size, or None if that is not to be kept."""


class Reader:
    """Reads folders into nodes. It follows no link, and enters no other file system."""

    def __init__(self, watch: Watch, new_file: NewFile | None, skipped: tuple[str, ...]) -> None:
        """Without `new_file`, no content is kept."""
        self._watch, self._new_file, self._skipped = watch, new_file, skipped
        self._device = 0
        self._linked: dict[int, Node] = {}
        self._is_thorough = self._suspects_links = False

    async def read(self, tops: dict[str, str], old: Node | None, changed: Changed) -> Node:
        """A node with a child for each of the `tops`. `old` is as they were before `changed`."""
        found = await self._read_tops(tops, old, changed)
        if self._suspects_links and changed is not ALL:
            # A file may have been changed under another name, so look at the time of every one.
            self._is_thorough, self._linked = True, {}
            found = await self._read_tops(tops, found, {})
        return found

    async def _read_tops(self, tops: dict[str, str], old: Node | None, changed: Changed) -> Node:
        if old and changed is None:
            return old
        children = {}
        for name, path in tops.items():
            self._device = os.stat(path if _is_folder(path) else os.path.dirname(path)).st_dev
            before = old.children.get(name) if old else None
            if node := await self._read(path, (name,), before, _below(changed, name)):
                children[name] = node
        return old if old and old.children == children else Node((stat.S_IFDIR, 0, 0), children)

    async def _read(
        self, path: str, names: tuple[str, ...], old: Node | None, changed: Changed
    ) -> Node | None:
        if changed is None and not self._is_thorough:
            return old
        await take_turns()
        try:
            info = os.lstat(path)
            if info.st_dev != self._device or path in self._skipped:
                return None
            if stat.S_ISDIR(info.st_mode):
                return await self._read_folder(path, names, info, old, changed)
            return await self._read_file(path, info, old, changed)
        except (FileNotFoundError, NotADirectoryError):
            self._suspects_links |= not old or old.has_links
            return None

    async def _read_folder(
        self,
        path: str,
        names: tuple[str, ...],
        info: os.stat_result,
        old: Node | None,
        changed: Changed,
    ) -> Node:
        if len(names) > MAX_DEPTH or len(os.fsencode(path)) > _MAX_PATH:
            if not self._new_file:
                return _TOO_DEEP
            raise Refused(
                f"its private folders are over {MAX_DEPTH} levels or {_MAX_PATH:,} bytes deep; "
                "remove some"
            )
        before = old.children if old and old.is_folder else {}
        changed = changed if old and old.is_folder else ALL
        with permitted(path, info.st_mode, stat.S_IRUSR | stat.S_IXUSR):
            tags = tags_of(path)
            if changed is ALL or self._is_thorough:
                self._watch(path, names)
                children, wanted = {}, os.listdir(path)
            else:
                children, wanted = before.copy(), [*(changed or ())]
            for name in wanted:
                below = _below(changed, name)
                if node := await self._read(
                    f"{path}/{name}", (*names, name), before.get(name), below
                ):
                    children[name] = node
                else:
                    children.pop(name, None)
        if old and old.has_links:
            gone = [before[name] for name in before.keys() - children.keys()]
            self._suspects_links |= old.is_linked or any(each.has_links for each in gone)
        mark = info.st_mode, info.st_mtime_ns, 0
        if old and (old.mark, old.tags, before) == (mark, tags, children):
            return old
        node = Node(mark, children)
        node.tags = tags
        return node

    async def _read_file(
        self, path: str, info: os.stat_result, old: Node | None, changed: Changed
    ) -> Node:
        is_file = stat.S_ISREG(info.st_mode)
        mark = info.st_mode, info.st_mtime_ns, info.st_size * is_file
        node = Node(mark, size=min(mark[2], info.st_blocks * 512))
        node.has_links = is_file and info.st_nlink > 1
        had_links = node.is_linked or bool(old and old.has_links)
        self._suspects_links |= had_links
        if node.is_linked and self._linked.setdefault(info.st_ino, node) is not node:
            return self._linked[info.st_ino]
        if stat.S_ISLNK(info.st_mode):
            node.target = os.readlink(path)
        elif is_file and old and old.mark == node.mark and changed is None:
            node.content, node.tags = old.content, old.tags
        elif is_file:
            node.content = await self._read_content(path, info, old)
            with permitted(path, info.st_mode, stat.S_IRUSR):
                node.tags = tags_of(path)
        # Linked files always get new nodes, so two snapshots share all of them or none.
        return old if old and old.is_same_file(node) and not had_links else node

    async def _read_content(
        self, path: str, info: os.stat_result, old: Node | None
    ) -> Owned | None:
        with Fds() as fds:
            with permitted(path, info.st_mode, stat.S_IRUSR):
                source = fds.add(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
            if old and old.content and old.mark[2] == info.st_size:
                kept = fds.add(os.open(old.content.path, os.O_RDONLY))
                if await copying.is_same_content(source, kept):
                    return old.content
            content = self._new_file and self._new_file(min(info.st_size, info.st_blocks * 512))
            if content:
                await copying.copy_content(source, fds.add(_create(content.path)))
            return content


class Writer:
    """Makes folders match a snapshot."""

    def __init__(self, watch: Watch, in_place: bool = False) -> None:
        """`in_place` rewrites a file that differs, for a process that has it open."""
        self._watch, self._in_place = watch, in_place
        self._linked: dict[Node, str] = {}

    async def write(self, tops: dict[str, str], now: Node | None, wanted: Node) -> None:
        """`now` is what the `tops` hold. Nothing is removed that it does not have."""
        present = now.children if now else {}
        for name, old in present.items():  # all of that first, to make room
            await _clear(tops[name], old, wanted.children.get(name), self._in_place)
        for name, node in wanted.children.items():
            await self._write(tops[name], (name,), present.get(name), node)

    async def _write(
        self, path: str, names: tuple[str, ...], now: Node | None, wanted: Node
    ) -> None:
        if now is wanted:
            return
        await take_turns()
        if wanted.is_folder:
            await self._write_folder(path, names, now if now and now.is_folder else None, wanted)
        elif wanted.is_linked and self._linked.setdefault(wanted, path) != path:
            os.link(self._linked[wanted], path)
        elif not await self._write_file(path, wanted):
            return
        wanted.label(path, now.tags if now else ())

    async def _write_folder(
        self, path: str, names: tuple[str, ...], now: Node | None, wanted: Node
    ) -> None:
        present = now.children if now else {}
        if not now:
            os.mkdir(path, 0o700)
        for name, child in wanted.children.items():
            if (old := present.get(name)) is not child:
                await self._write(f"{path}/{name}", (*names, name), old, child)
        self._watch(path, names)

    async def _write_file(self, path: str, wanted: Node) -> bool:
        """Returns False for a socket, which would lead nowhere."""
        if wanted.content:
            with Fds() as fds:
                source = fds.add(os.open(wanted.content.path, os.O_RDONLY))
                await copying.copy_content(source, fds.add(_create(path)))
        elif wanted.target:
            os.symlink(wanted.target, path)
        elif stat.S_ISFIFO(wanted.mark[0]):
            os.mkfifo(path)
        else:
            return False
        return True


async def _clear(path: str, now: Node, wanted: Node | None, in_place: bool) -> None:
    """Remove all that differs from `wanted`, but for the folders that it has too."""
    if now is wanted:
        return
    if (
        in_place
        and wanted
        and all(stat.S_ISREG(e.mark[0]) and not e.is_linked for e in (now, wanted))
    ):
        os.chmod(path, 0o600)
        return
    if not (wanted and wanted.is_folder and now.is_folder):
        await _remove(path, now)
        return
    if ~now.mark[0] & stat.S_IRWXU:
        os.chmod(path, 0o700)
    for name, child in now.children.items():
        if (other := wanted.children.get(name)) is not child:
            await take_turns()
            await _clear(f"{path}/{name}", child, other, in_place)


async def _remove(path: str, node: Node) -> None:
    with contextlib.suppress(FileNotFoundError):
        if node is _TOO_DEEP:
            folders.remove(path)
            return
        if not node.is_folder:
            os.unlink(path)
            return
        os.chmod(path, 0o700)
        for name, child in node.children.items():
            await take_turns()
            await _remove(f"{path}/{name}", child)
        with contextlib.suppress(OSError):  # a grant is mounted on it, or below it
            os.rmdir(path)


def retag(path: str, tags: dict[str, bytes], old_tags: Iterable[str] = ()) -> None:
    for name in {*old_tags, *tags}:
        with contextlib.suppress(OSError):  # it is a new file, or a link to one that is done
            if name in tags:
                os.setxattr(path, name, tags[name])
            else:
                os.removexattr(path, name)


def tags_of(path: str) -> dict[str, bytes]:
    """The extended attributes that a user can set."""
    with contextlib.suppress(OSError):
        return {name: os.getxattr(path, name) for name in os.listxattr(path) if name[:5] == "user."}
    return {}


def _below(changed: Changed, name: str) -> Changed:
    return changed.get(name) if isinstance(changed, dict) else changed


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _create(path: str) -> int:
    return os.open(
        path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600
    )


@contextlib.contextmanager
def permitted(path: str, mode: int, needed: int) -> Iterator[None]:
    """Lift a mode that closes the path to its own owner, for the length of the block."""
    if mode & needed == needed:
        yield
        return
    os.chmod(path, stat.S_IMODE(mode) & ~stat.S_ISUID | needed)
    try:
        yield
    finally:
        os.chmod(path, stat.S_IMODE(mode) & ~stat.S_ISUID)
