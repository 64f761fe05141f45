"""Lets branches share the data of large private folders, each through an overlay mount.

A snapshot is laid out once as a read-only *base*. A branch is an overlay on that, which is then
made to match the branch's own snapshot, so one base serves until the files are very different.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
import weakref

from .. import linux
from ..branching import calls, mappings
from ..isolation import mount
from ..protocol import MIB
from ..supervisor.tasks import take_turns
from ..tracing import call_paths
from . import copying
from .private import PrivateFolders, Store
from .snapshots import Node, Owned

# Up to these, a plain copy is as fast, and needs no tracing.
SMALL_COUNT, SMALL_BYTES = 200, 4 * MIB
_WRITING = os.O_WRONLY | os.O_RDWR
_RENAMES = ("rename", "renameat", "renameat2")
_DETACH = 2


def rules(action: int) -> list[calls.Rule]:
    """The calls that must stop for `Overlays.before_call`."""
    opens = (calls.Rule(name, action, at, _WRITING) for name, at in calls.OPEN_FLAGS.items())
    return [*(calls.Rule(name, action) for name in _RENAMES), *opens]


@functools.cache
def _names() -> dict[int | None, str]:
    return {calls.number(rule.call): rule.call for rule in rules(0)}


class _Base:
    """The contents of a snapshot are moved into it, and those still wanted move back at its end."""

    def __init__(self, folder: Owned) -> None:
        self.folder, self.tree = folder, Node((0, 0, 0))
        self.contents: weakref.WeakSet[Owned] = weakref.WeakSet()
        self._pid = os.getpid()

    def __del__(self) -> None:
        del self.tree
        for each in [*self.contents] if self._pid == os.getpid() else ():
            with contextlib.suppress(OSError):
                os.chmod(os.path.dirname(each.path), 0o700)
                os.rename(each.path, each.own_path)
                each.path = each.own_path


class Overlays:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.mounted: dict[PrivateFolders, tuple[_Base, Owned]] = {}
        self._bases: dict[PrivateFolders, _Base] = {}  # the last one laid out from each set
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
        self.forget_base(private)
        if private in self.mounted:
            linux.call("umount2", os.fsencode(private.real), _DETACH)
            del self.mounted[private]

    def forget_base(self, origin: PrivateFolders) -> None:
        self._bases.pop(origin, None)

    def stale_bytes(self, origin: PrivateFolders) -> int:
        """The room of the files that only the base of these folders still has."""
        return _difference(origin.last, base.tree)[1] if (base := self._bases.get(origin)) else 0

    def before_call(
        self, private: PrivateFolders, thread: int, call: int, arguments: list[int]
    ) -> int:
        """Make up for what an overlay does differently. Returns an errno for the call, or 0.

        Call it inside `private.enter`, while the thread is stopped.
        """
        if not (private in self.mounted and (name := _names().get(call))):
            return 0
        paths = []
        for use in calls.CALLS[name][2]:
            text = call_paths.text_at(thread, arguments[use.path or 0])
            folder = None if use.folder is None else arguments[use.folder]
            path = call_paths.absolute(thread, text, folder).rstrip("/")
            if name in _RENAMES:
                paths.append(path)
            elif (flags := arguments[calls.OPEN_FLAGS[name]]) & _WRITING and not flags & os.O_TRUNC:
                return errno.ETXTBSY * self._is_mapped_from_base(private, thread, path)
        if paths and os.path.isdir(os.path.dirname(paths[1])):
            for path in paths:
                _make_movable(private, path, thread)
        return 0

    def _is_mapped_from_base(self, private: PrivateFolders, thread: int, path: str) -> bool:
        """A write would go to a new copy of such a file, which the mapping would never show."""
        if not (place := private.locate(os.path.realpath(path))):
            return False
        if os.path.lexists("/".join((self.mounted[private][1].path, "upper", *place.names))):
            return False
        mapped = (private.locate(each.path) for each in mappings.shared(thread))
        return any(each and each.names == place.names for each in mapped)

    def _is_supported(self) -> bool:
        """An overlay that an ordinary user mounts needs these attributes: on tmpfs, Linux 6.6."""
        if self._works is None:
            try:
                os.setxattr(self._store.path, "user.probe", b"")
                self._works = True
            except OSError:
                self._works = False
        return self._works

    async def _base_for(self, origin: PrivateFolders, snapshot: Node) -> _Base:
        own = self.mounted[origin][0] if origin in self.mounted else None
        for base in (self._bases.get(origin), own):
            if base and _is_near(base.tree, snapshot):
                return base
        base = None
        self.forget_base(origin)  # first, so that the new base can have its contents
        self._store.measure_again()
        base = _Base(self._store.new_path())
        base.tree = await self._lay_out(snapshot, base.folder.path, base) or snapshot
        self._bases[origin] = base
        return base

    async def _lay_out(self, node: Node, path: str, base: _Base) -> Node | None:
        """Returns what it has made: the node, less what an overlay would get wrong."""
        await take_turns()
        mode = node.mark[0]
        if node.tags:  # a content in a base may outlive the node that has them
            return None
        if node.is_folder and (path == base.folder.path or mode & 0o500 == 0o500):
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
        elif node.content.path != node.content.own_path:  # it is in another base
            self._store.spend(node.bytes)
            await copying.copy_file(node.content.path, path)
        else:
            os.rename(node.content.path, path)
            node.content.path = path
            base.contents.add(node.content)
        if path != base.folder.path:
            node.label(path)
        return node


def _make_movable(private: PrivateFolders, path: str, thread: int) -> None:
    """An ordinary user's overlay cannot rename a folder of its base, so make that folder anew.

    A thread that is inside would be left in an empty folder, so its call is let fail.
    """
    above, name = os.path.split(path)
    path = os.path.join(os.path.realpath(above), name)
    is_inside = f"{os.readlink(f'/proc/{thread}/cwd')}/".startswith(f"{path}/")
    if os.path.isdir(path) and not (os.path.islink(path) or is_inside) and private.locate(path):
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


def _is_near(base: Node, snapshot: Node) -> bool:
    count, size = _difference(base, snapshot)
    return _is_small(count, size) or (4 * count < snapshot.count and 4 * size < snapshot.bytes)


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
