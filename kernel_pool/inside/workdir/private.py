"""A kernel's private folders as part of its state: they are saved, restored and forked."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import NamedTuple

from .. import linux, processes
from ..branching import Refused
from ..isolation import NEW_MOUNTS
from ..protocol import MIB
from ..supervisor.tasks import Fds, until_readable
from . import folders, snapshots
from .changes import Changes, Watcher
from .snapshots import ALL, Node, Owned

CACHES = ("home", ".cache")
NO_ROOM = (
    "there is no room for a copy of its private files; remove some, close some branches, or raise "
    "disk_mb or memory_mb"
)


class Located(NamedTuple):
    """A path in some private folders."""

    names: tuple[str, ...]
    """The names that lead to it in a snapshot."""
    root: str
    path: str


class Store:
    """Where a sandbox keeps the contents of its snapshots."""

    def __init__(self, root: str, room: Callable[[], int]) -> None:
        """`room()` is how many more bytes the sandbox's files may take."""
        self.watcher = Watcher()
        self._root, self._room, self._spent, self._allowed = root, room, 0, 0
        self._names = itertools.count()

    @functools.cached_property
    def path(self) -> str:
        """By a descriptor, so that it also holds in a branch's mount namespace."""
        os.makedirs(folder := f"{folders.make_family(self._root)}/store", 0o700, exist_ok=True)
        return f"/proc/self/fd/{Fds().add(os.open(folder, os.O_RDONLY))}"

    def new_path(self) -> Owned:
        return Owned(f"{self.path}/{next(self._names)}")

    def new_file(self, size: int) -> Owned:
        self.spend(size)
        return self.new_path()

    def spend(self, size: int) -> None:
        """Raise Refused if so many more bytes do not fit. It measures seldom, as that is slow."""
        self._spent += size
        if self._spent > self._allowed + MIB:
            self._spent, self._allowed = size, self._room()
            if size > self._allowed:
                self._spent = self._allowed = 0
                raise Refused(NO_ROOM)

    def measure_again(self) -> None:
        self._spent = self._allowed = 0


class PrivateFolders:
    """A working folder, a home and temporary folders. Several kernels can share one set."""

    def __init__(
        self,
        store: Store,
        real: str,
        root: str,
        aliases: dict[str, str],
        grants: Iterable[str] = (),
    ) -> None:
        """The supervisor finds them below `real`, and their kernels below `root`.

        `aliases` has the other paths at which the kernels find some, such as /tmp, by name.
        The `grants` are mounted below those.
        """
        self.real, self.root, self.aliases = real, root, aliases
        self.tops = {name: f"{real}/{name}" for name in ("work", "home", "tmp", *aliases)}
        self.last: Node | None = None
        """The snapshot that was last saved or restored."""
        self.changes = Changes(store.watcher)
        self.mounts: int | None = None
        """The descriptor of their kernels' mount namespace, once the sandbox has several."""
        self.is_dropped = False
        self.lent: set[str] = set()
        """The tops that branches use too, for now. Nothing is put back or removed there."""
        self._store, self._is_busy = store, False
        self._inodes: dict[str, int | None] = {}
        mount_points = (
            f"{real}/{name}{grant[len(path) :]}"
            for grant in grants
            for name, path in aliases.items()
            if grant.startswith(f"{path}/")
        )
        self._skipped = (real, *mount_points)

    @property
    def is_unchanged(self) -> bool:
        """Whether the working folder is sure to match `last`. Call it inside `enter`."""
        return self.changes.are_none and _inode(f"{self.root}/work") == self._inodes.get("work")

    def check_room(self, snapshot: Node) -> None:
        """Raise Refused if a restore could not fit, even with all the present files removed."""
        space = os.statvfs(self.real)
        lacking = snapshot.bytes - space.f_bavail * space.f_frsize
        tops = (top for top in self.tops.values() if os.path.isdir(top))
        if lacking > 0 and lacking > sum(size for top in tops for size, _ in folders.sizes(top)):
            raise Refused(NO_ROOM)

    @contextlib.contextmanager
    def enter(self) -> Iterator[None]:
        """Inside, a path means to the supervisor what it means to these folders' kernels."""
        if self.mounts is None:
            yield
            return
        with Fds() as fds:
            before = fds.add(os.open("/proc/self/ns/mnt", os.O_RDONLY))
            linux.call("setns", self.mounts, NEW_MOUNTS)
            try:
                yield
            finally:
                linux.call("setns", before, NEW_MOUNTS)

    def holds_process(self, pid: int) -> bool:
        """Whether a process can be seen to use these folders, and no relative's."""
        with contextlib.suppress(OSError):
            if self.mounts is not None:
                return os.stat(f"/proc/{pid}/ns/mnt").st_ino == os.fstat(self.mounts).st_ino
            return bool(self.locate(os.readlink(f"/proc/{pid}/cwd")))
        return False

    def locate(self, path: str) -> Located | None:
        """None if a kernel's path is not one of these files. Call it inside `enter`."""
        is_below_root = path.startswith(f"{self.root}/")
        tops = (
            {name: f"{self.root}/{name}" for name in self.tops} if is_below_root else self.aliases
        )
        for name, top in tops.items():
            if f"{path}/".startswith(f"{top}/") and path != self.root:
                with contextlib.suppress(OSError):
                    if os.lstat(path).st_dev == os.stat(top).st_dev:  # or it is a grant
                        return Located((name, *path[len(top) :].split("/")[1:]), self.root, path)
        return None

    def path_of(self, found: Located) -> str:
        """Where these folders' kernels find what was located here, or in a relative's."""
        return found.path if found.root == self.root else "/".join((self.root, *found.names))

    async def save(self, mapped: Iterable[Located]) -> Node:
        """The `mapped` files are mapped for writing, so that nothing tells when they change."""
        async with self.in_turn():
            self._store.measure_again()
            self.note_mapped(mapped := [*mapped])
            self.last = await self._read(self._store.new_file)
            self.note_mapped(mapped)
            return self.last

    async def outline(
        self, earlier: Node | None, is_last: bool, new_file: snapshots.NewFile
    ) -> Node:
        """A snapshot with no caches, and with the contents that `new_file` has room for.

        `is_last` says that `earlier` is these folders' last outline. Most sessions make only one,
        so the first takes none of the user's few inotify descriptors.
        """
        skipped = (*self._skipped, "/".join((self.real, *CACHES)))
        async with self.in_turn():
            self._note_replaced_tops()
            changed = self.changes.take(for_outline=True) if earlier else ALL
            watch = self.changes.watch if earlier else lambda *_: None
            reader = snapshots.Reader(watch, new_file, skipped)
            return await reader.read(self.tops, earlier, changed if is_last else ALL)

    def opened_by(self, pids: Iterable[int]) -> set[str]:
        """The files and folders below the tops that processes have open, but for the caches."""
        with self.enter():
            found = [self.locate(path) for pid in pids for path, _ in processes.open_paths(pid)]
        names = {each.names for each in found if each and each.names[:2] != CACHES}
        paths = {"/".join((self.tops[top], *below)) for top, *below in names if below}
        mounted = [f"{each}/" for each in self._skipped]
        return {path for path in paths if not any(e.startswith(f"{path}/") for e in mounted)}

    async def restore(self, snapshot: Node, mapped: Iterable[Located]) -> None:
        """Make the folders match a snapshot. No process may be using them."""
        async with self.in_turn():
            now = await self._read(None)
            await self.write(now, snapshot)
            self.note_mapped(mapped)

    async def restore_in_use(self, snapshot: Node) -> None:
        """For a kernel that runs on. Its open files stay open, and its caches stay as they are."""
        async with self.in_turn():
            now = await self._read(None)
            await self.write(now.without(*CACHES), snapshot.without(*CACHES), in_place=True)
            self.changes.note(CACHES, ALL)

    async def write(self, now: Node | None, snapshot: Node, in_place: bool = False) -> None:
        """Turn `now`, which the folders hold, into a snapshot. The caller must have the turn."""
        self.forget()
        lent = [*self.lent]
        for name in lent:
            now, snapshot = now and now.without(name), snapshot.without(name)
        await snapshots.Writer(self.changes.watch, in_place).write(self.tops, now, snapshot)
        self._note_replaced_tops()
        self.changes.take()  # our own
        for name in lent:
            self.changes.note((name,), ALL)
        self.last = snapshot

    async def empty(self) -> None:
        """Remove what is in the folders, which no kernel will use again."""
        async with self.in_turn():
            self.is_dropped = True
            now = await self._read(None)
            tops = {name: Node(each.mark) for name, each in now.children.items()}
            await self.write(now, Node(now.mark, tops))

    def note_mapped(self, mapped: Iterable[Located]) -> None:
        for each in mapped:
            self.changes.note(each.names, ALL)

    def forget(self, earlier: Node | None = None) -> None:
        """Let go of the last snapshot. The next one then copies each file that `earlier` lacks."""
        self.last = earlier
        self.changes.note((), ALL)

    @contextlib.asynccontextmanager
    async def in_turn(self) -> AsyncIterator[None]:
        while self._is_busy:
            await until_readable(None)
        if self.is_dropped:
            raise Refused("its session has been closed")
        self._is_busy = True
        try:
            with _explained():
                yield
        except BaseException:
            self.changes.note((), ALL)
            raise
        finally:
            self._is_busy = False

    async def _read(self, new_file: Callable[[int], Owned] | None) -> Node:
        self._note_replaced_tops()
        reader = snapshots.Reader(self.changes.watch, new_file, self._skipped)
        return await reader.read(self.tops, self.last, self.changes.take())

    def _note_replaced_tops(self) -> None:
        """Nothing watches the folder above them, where a cell may remove one and make another."""
        for name, path in self.tops.items():
            if (inode := _inode(path)) != self._inodes.get(name):
                self._inodes[name] = inode
                self.changes.note((name,), ALL)


def _inode(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Refused(NO_ROOM) from None
        raise
