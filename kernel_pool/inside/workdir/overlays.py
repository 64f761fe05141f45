"""Lets branches share the data of large private folders, each through an overlay mount.

A snapshot is laid out once as a read-only *base*. A branch is an overlay on that, which is then
made to match the branch's own snapshot, so one base serves until the files are very different.
"""

from __future__ import annotations

import errno
import os
import stat
from typing import NamedTuple

from .. import linux
from ..branching import calls
from ..isolation import mount
from ..protocol import MIB
from ..supervisor.tasks import take_turns
from ..tracing import call_paths
from . import copying
from .private import PrivateFolders, Store
from .snapshots import Node, Owned

# Up to these, a plain copy is as fast, and needs no tracing.
SMALL_COUNT, SMALL_BYTES = 200, 4 * MIB
RENAMES = ("rename", "renameat", "renameat2")
_DETACH = 2


class _Base(NamedTuple):
    folder: Owned
    tree: Node


class Overlays:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.mounted: dict[PrivateFolders, tuple[_Base, Owned]] = {}
        self.bases: dict[PrivateFolders, _Base] = {}
        """The base that was last laid out from each set of folders."""
        self._works: bool | None = None

    def suits(self, snapshot: Node) -> bool:
        return not _is_small(snapshot.count, snapshot.bytes) and self._is_supported()

    async def fill(self, private: PrivateFolders, origin: PrivateFolders, snapshot: Node) -> bool:
        """Returns False if Linux refuses the mount."""
        async with private.in_turn():
            base, own = await self._base_for(origin, snapshot), self._store.new_path()
            for path in (f"{own.path}/upper", f"{own.path}/work", private.real):
                os.makedirs(path, 0o700)
            layers = (
                f"lowerdir={base.folder.path},upperdir={own.path}/upper,workdir={own.path}/work"
            )
            try:
                with linux.file_capabilities():  # an overlay keeps those of whoever mounted it
                    mount("overlay", private.real, "overlay", options=f"{layers},userxattr")
            except OSError:
                self._works = False
                os.rmdir(private.real)
                return False
            self.mounted[private] = base, own
            await private.write(base.tree, snapshot)
            _watch_all(private, private.real, (), snapshot)
        return True

    def remove(self, private: PrivateFolders) -> None:
        self.bases.pop(private, None)
        if private in self.mounted:
            linux.call("umount2", os.fsencode(private.real), _DETACH)
            del self.mounted[private]

    def _is_supported(self) -> bool:
        """An overlay that an ordinary user mounts needs these attributes: on tmpfs, Linux 6.6."""
        if self._works is None:
            try:
                os.makedirs(self._store.path, 0o700, exist_ok=True)
                os.setxattr(self._store.path, "user.probe", b"")
                self._works = True
            except OSError:
                self._works = False
        return self._works

    async def _base_for(self, origin: PrivateFolders, snapshot: Node) -> _Base:
        for base in filter(None, (self.bases.get(origin), self.mounted.get(origin, [None])[0])):
            count, size = _difference(base.tree, snapshot)
            if _is_small(count, size) or (4 * count < snapshot.count and 4 * size < snapshot.bytes):
                return base
        self._store.measure_again()
        folder = self._store.new_path()
        tree = await self._lay_out(snapshot, folder.path, folder)
        self.bases[origin] = _Base(folder, tree or snapshot)
        return self.bases[origin]

    async def _lay_out(self, node: Node, path: str, base: Owned) -> Node | None:
        """Returns what it has made: the node, less what an overlay would get wrong."""
        await take_turns()
        mode, time, size = node.mark
        if node.is_folder and (path == base.path or mode & 0o500 == 0o500):
            os.mkdir(path, 0o700)
            made = {
                name: await self._lay_out(e, f"{path}/{name}", base)
                for name, e in node.children.items()
            }
            if made != node.children:
                node = Node(node.mark, {name: child for name, child in made.items() if child})
        elif not node.content or node.is_linked or not mode & stat.S_IRUSR:
            if not node.target:
                return None
            os.symlink(node.target, path)
        elif node.content.folder:  # it is in another base
            self._store.spend(size)
            await copying.copy_file(node.content.path, path)
        else:
            os.rename(node.content.path, path)
            node.content.path, node.content.folder = path, base
        if path != base.path:
            if not node.target:
                os.chmod(path, stat.S_IMODE(mode) & ~stat.S_ISUID)
            os.utime(path, ns=(time, time), follow_symlinks=False)
        return node


def before_rename(private: PrivateFolders, thread: int, call: int, arguments: list[int]) -> None:
    """An ordinary user's overlay cannot rename a folder of its base, so make that folder anew.

    Call it inside `private.enter`, while the thread's call is held.
    """
    name = next((each for each in RENAMES if calls.number(each) == call), None)
    for use in calls.CALLS[name][2] if name else ():
        text = call_paths.text_at(thread, arguments[use.path or 0])
        path = call_paths.absolute(
            thread, text, None if use.folder is None else arguments[use.folder]
        )
        above, last = os.path.split(path.rstrip("/"))
        path = os.path.join(os.path.realpath(above), last)
        if os.path.isdir(path) and not os.path.islink(path) and private.locate(path):
            aside = f"{os.path.dirname(path)}/.kpool-{os.urandom(6).hex()}"
            with linux.file_capabilities():  # what is in a folder has no say in its renaming
                _move(path, aside)
                os.rename(aside, path)


def _move(source: str, target: str) -> None:
    """Rename, also a folder of the base. If that fails, what was moved is put back."""
    try:
        os.rename(source, target)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    info = os.stat(source)
    os.mkdir(target, 0o700)
    try:
        for name in os.listdir(source):
            _move(f"{source}/{name}", f"{target}/{name}")
        os.rmdir(source)
    except OSError:
        for name in os.listdir(target):
            os.rename(f"{target}/{name}", f"{source}/{name}")
        os.rmdir(target)
        target = source
        raise
    finally:
        os.chmod(target, stat.S_IMODE(info.st_mode))
        os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))


def _is_small(count: int, size: int) -> bool:
    return count <= SMALL_COUNT and size <= SMALL_BYTES


def _difference(base: Node | None, node: Node) -> tuple[int, int]:
    """The number and the size of the entries that a branch on `base` would have to write."""
    if base is node:
        return 0, 0
    if not (base and base.is_folder and node.is_folder):
        return (0, 0) if node.is_linked else (node.count, node.bytes)
    parts = [_difference(base.children.get(name), each) for name, each in node.children.items()]
    gone = sum(each.count for name, each in base.children.items() if name not in node.children)
    return gone + sum(count for count, _ in parts), sum(size for _, size in parts)


def _watch_all(private: PrivateFolders, path: str, names: tuple[str, ...], node: Node) -> None:
    for name in node.folders:
        private.changes.watch(f"{path}/{name}", (*names, name))
        _watch_all(private, f"{path}/{name}", (*names, name), node.children[name])
