"""Gives a branch private folders of its own, in the best way that its sandbox allows."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Awaitable, Callable

from .. import landlock, linux
from ..branching import Refused
from ..branching.held import Held, Passed
from ..isolation import NEW_MOUNTS, Isolation, Namespaces
from ..supervisor.tasks import Fds
from . import folders, overlays
from .folders import FAMILY
from .private import PrivateFolders, Store
from .snapshots import Node

Trace = Callable[[], Awaitable[bool]]
"""Begins to trace the folders' kernel, as an overlay needs. Returns False if it cannot."""

_LANDLOCK_LAYERS = 16
_SHARE = "fork with files='shared', or use the bubblewrap sandbox"


class Branches:
    """All the private folders of one sandbox, by the number that the host gives each set."""

    def __init__(self, isolation: Isolation, root: str, store: Store) -> None:
        self._isolation, self._root, self._store = isolation, root, store
        self._covered: list[str] = isolation.plan.get("covered_mounts", [])
        self.first = PrivateFolders(store, root, root, isolation.aliases(), self._covered)
        self.all = {0: self.first}

    @functools.cached_property
    def granted(self) -> list[tuple[str, int]]:
        """Landlock's rules for all that the sandbox may use but private folders."""
        return self._isolation.outside(self._root)

    def add(self, number: int, origin: PrivateFolders) -> PrivateFolders:
        """New folders, for `fill`."""
        raise NotImplementedError

    def moves(self, origin: PrivateFolders, private: PrivateFolders) -> list[tuple[str, str]]:
        """The old and new paths of each folder that a kernel finds elsewhere in `private`."""
        pairs = ((f"{origin.root}/{e}", f"{private.root}/{e}") for e in ("work", "home", "tmp"))
        return [*pairs] if origin.root != private.root else []

    async def fill(
        self, private: PrivateFolders, origin: PrivateFolders, snapshot: Node, trace: Trace
    ) -> None:
        async with private.in_turn():
            self._store.measure_again()
            self._store.spend(snapshot.bytes)
            folders.make_family(self._root)
            os.makedirs(private.real, 0o700)
            await private.write(None, snapshot)

    async def move_in(self, process: Held, private: PrivateFolders) -> None:
        """Make these the only private folders of a held kernel."""
        raise NotImplementedError

    def is_overlay(self, private: PrivateFolders) -> bool:
        return False

    def before_call(
        self, private: PrivateFolders, thread: int, call: int, arguments: list[int]
    ) -> int:
        """See `Overlays.before_call`."""
        return 0

    def kept_bytes(self, private: PrivateFolders) -> int:
        """The room that `forget` would give back."""
        return private.last.bytes if private.last else 0

    def forget(self, private: PrivateFolders) -> None:
        """Give back the room that makes the next snapshot or branch of these folders quick."""
        private.forget()

    async def drop(self, number: int) -> None:
        """Remove folders that no kernel will use again."""
        if not (private := self.all.get(number)):
            return
        if private is self.first:  # the others are below its root
            await private.empty()
            self.forget(private)
            return
        async with private.in_turn():
            private.is_dropped = True
            del self.all[number]
            private.forget()
            self._remove(private)

    def _remove(self, private: PrivateFolders) -> None:
        folders.remove(private.real)


class AtTheSamePath(Branches):
    """Each branch has a mount namespace, in which its folders cover the first kernel's."""

    def __init__(self, isolation: Namespaces, root: str, store: Store) -> None:
        super().__init__(isolation, root, store)
        self._namespaces, self._overlays = isolation, overlays.Overlays(store)
        self._fds: dict[PrivateFolders, Fds] = {}

    def add(self, number: int, origin: PrivateFolders) -> PrivateFolders:
        real = f"{self._root}/{FAMILY}/{number}"
        aliases = self.first.aliases
        self.all[number] = PrivateFolders(self._store, real, self._root, aliases, self._covered)
        return self.all[number]

    async def fill(
        self, private: PrivateFolders, origin: PrivateFolders, snapshot: Node, trace: Trace
    ) -> None:
        may_mount = self._overlays.suits(snapshot) and await trace()
        if not (may_mount and await self._overlays.fill(private, origin, snapshot)):
            await super().fill(private, origin, snapshot, trace)
        if self.first.mounts is None:
            self.first.mounts = Fds().add(os.open("/proc/self/ns/mnt", os.O_RDONLY))
        with self.first.enter():
            linux.call("unshare", NEW_MOUNTS)
            self._namespaces.cover(private.real)
            private.mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)
            self._fds.setdefault(private, Fds()).add(private.mounts)

    def is_overlay(self, private: PrivateFolders) -> bool:
        return private in self._overlays.mounted

    def forget(self, private: PrivateFolders) -> None:
        super().forget(private)
        self._overlays.forget_base(private)

    def kept_bytes(self, private: PrivateFolders) -> int:
        return super().kept_bytes(private) + self._overlays.stale_bytes(private)

    def before_call(
        self, private: PrivateFolders, thread: int, call: int, arguments: list[int]
    ) -> int:
        return self._overlays.before_call(private, thread, call, arguments)

    async def move_in(self, process: Held, private: PrivateFolders) -> None:
        await process.call("setns", Passed(private.mounts or -1), NEW_MOUNTS)

    def _remove(self, private: PrivateFolders) -> None:
        private.mounts = None
        self._fds.pop(private, Fds()).close()
        self._overlays.remove(private)
        super()._remove(private)


class AtAnotherPath(Branches):
    """A branch's folders have a path of their own, and a Landlock layer closes all others to it.

    A layer cannot be widened later, so each generation has a folder, and a branch may use those of
    the generations after its own.
    """

    def __init__(self, isolation: Isolation, root: str, store: Store) -> None:
        super().__init__(isolation, root, store)
        self._generations = {self.first: 0}
        self.first.tops.update(self.first.aliases)

    def add(self, number: int, origin: PrivateFolders) -> PrivateFolders:
        generation = self._generations[origin] + 1
        root = f"{self._root}/{FAMILY}/{generation}/{number}"
        aliases = {name: f"{root}/{name}" for name in self.first.aliases}
        private = self.all[number] = PrivateFolders(self._store, root, root, aliases)
        self._generations[private] = generation
        self.first.lent = {"shm"}  # to close it would stop a branch's `multiprocessing`
        return private

    async def move_in(self, process: Held, private: PrivateFolders) -> None:
        if not (abi := landlock.abi_version()):
            raise Refused(
                "a branch's own files need Landlock, which gVisor and Linux before 5.13 lack; "
                + _SHARE
            )
        later = range(self._generations[private] + 1, _LANDLOCK_LAYERS + 1)
        own = [private.root, *(f"{self._root}/{FAMILY}/{generation}" for generation in later)]
        for path in own:
            os.makedirs(path, 0o700, exist_ok=True)
        rules = [*self._isolation.outside(self._root)]
        if above := [path for path, _ in rules if self._root.startswith(f"{path.rstrip('/')}/")]:
            raise Refused(
                f"the grant of {above[0]} holds its private folders, so a branch cannot be kept "
                f"out of them; {_SHARE}"
            )
        rules += [(path, landlock.WRITE) for path in own]
        try:
            await process.restrict_files(landlock.file_rules(abi, rules))
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            raise Refused(
                f"this sandbox allows no more generations of branches; {_SHARE}"
            ) from None

    def _remove(self, private: PrivateFolders) -> None:
        del self._generations[private]
        if len(self._generations) == 1:
            self.first.lent = set()
        super()._remove(private)


def for_sandbox(isolation: Isolation, root: str, store: Store) -> Branches:
    if isinstance(isolation, Namespaces):
        return AtTheSamePath(isolation, root, store)
    return AtAnotherPath(isolation, root, store)
