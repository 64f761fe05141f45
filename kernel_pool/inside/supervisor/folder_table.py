"""Which private folders each kernel of a sandbox has, and when they are removed."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable

from .. import landlock, protocol
from ..branching import Refused
from ..isolation import Isolation
from ..workdir import branches, rewinding, snapshots
from ..workdir.folders import FAMILY
from ..workdir.private import PrivateFolders, Store
from ..workdir.snapshots import Node
from ..workdir.transfer import Files
from .watchdog import Watchdog


class FolderTable:
    def __init__(
        self, isolation: Isolation, root: str, plan: protocol.SessionPlan, watchdog: Watchdog
    ) -> None:
        self._store = Store(root, watchdog.room_for_files)
        self.branches = branches.for_sandbox(isolation, root, self._store)
        self.notes = rewinding.Notes(self._store, plan.disk)
        self.by_kernel: dict[int, PrivateFolders] = {}
        """A kernel that has run cells stays here after its end, for the host's last questions."""
        self.saved: dict[int, Node | None] = {}
        """The files of each checkpoint that has no process, as its kernel cannot fork."""
        self._granted, self._disk, self._watchdog = plan.folder and os.getcwd(), plan.disk, watchdog
        self._protected = plan.protected
        self._files: dict[PrivateFolders, Files] = {}
        self._moved_away: dict[int, rewinding.OpenEntries] = {}  # by the keys of `saved`

    @functools.cached_property
    def rules(self) -> list[tuple[str, int]]:
        """What transfers may do outside the private folders, as Landlock's rules."""
        rights = {False: landlock.READ, True: landlock.WRITE}
        return [*self.branches.granted, *((path, rights[may]) for path, may in self._protected)]

    def of(self, kernel: int) -> PrivateFolders:
        return self.by_kernel.get(kernel, self.branches.first)

    def files(self, kernel: int) -> Files:
        """A kernel's working folder. Use it inside `of(kernel).enter`."""
        return self._files_of(self.of(kernel))

    def _files_of(self, private: PrivateFolders) -> Files:
        if private not in self._files:
            self._files[private] = Files(private, self._granted)
        return self._files[private]

    def count_changes_from_now(self, kernel: int) -> None:
        """The kernel's folders have just been made or restored, which is no cell's doing."""
        if snapshot := self.of(kernel).last:
            self.files(kernel).start_from(snapshot)

    async def save(self, kernel: int, order: protocol.SaveFiles) -> list[str]:
        """Returns the paths of the order's changes."""
        changed: list[str] = []
        if order.same_as is None:
            self.saved[kernel] = None
            snapshot = await self.branches.all[order.folders].save(())
        elif (snapshot := self.saved.get(order.same_as)) and order.with_changes:
            trees = (snapshot, *(self.saved[each] for each in order.with_changes))
            works = (each and each.children.get("work") for each in trees)
            if work := snapshots.merge(*works, changed=changed):
                snapshot = Node(snapshot.mark, {**snapshot.children, "work": work})
        elif snapshot and order.with_transfers:
            private = self.branches.all[order.folders]
            if paths := self._files_of(private).take_transferred():
                snapshot = snapshots.graft(snapshot, await private.save(()), paths)
                changed.append(min(paths.values()))
        if order.same_as is not None or kernel in self.saved:  # or it has been killed meanwhile
            self.saved[kernel] = snapshot
        return changed

    def move_open_files_away(
        self, kernel: int, private: PrivateFolders, pids: Iterable[int]
    ) -> None:
        """They come back when the snapshot of `kernel` is restored."""
        if kernel in self.saved:
            self._moved_away[kernel] = rewinding.OpenEntries(private.opened_by(pids), self._store)

    def drop_saved(self, kernel: int) -> bool:
        """Returns whether it had a snapshot."""
        self._moved_away.pop(kernel, None)
        return bool(self.saved.pop(kernel, None))

    async def restore(self, kernel: int, order: protocol.RestoreFiles) -> None:
        if not (snapshot := self.saved.get(kernel)):
            raise Refused("its snapshot of the files is gone")
        private, in_use = self.branches.all[order.folders], order.user is not None
        moved_away = self._moved_away.pop(kernel, None) if order.note is None else None
        if order.note is not None:
            snapshot = rewinding.completed(self.notes[order.note], snapshot)
        private.check_room(snapshot)
        await (private.restore_in_use(snapshot) if in_use else private.restore(snapshot, ()))
        if moved_away:
            moved_away.put_back()
        if files := self._files.get(private):
            files.start_from(snapshot)

    def kernels_in(self, number: int) -> list[int]:
        private = self.branches.all.get(number)
        return [kernel for kernel, theirs in self.by_kernel.items() if theirs is private]

    async def drop(self, number: int) -> None:
        """Remove a set of folders, whose kernels must have ended."""
        for kernel in self.kernels_in(number):
            self.abandon_transfer(kernel)
            del self.by_kernel[kernel]
        if private := self.branches.all.get(number):
            self._files.pop(private, None)
            await self.branches.drop(number)

    def abandon_transfer(self, kernel: int) -> None:
        with self.of(kernel).enter():
            self.files(kernel).abandon(kernel)

    def transferring(self) -> dict[int, int | None]:
        """The open file, if any, of each upload or download that is under way, by its kernel."""
        transfers = (each for files in self._files.values() for each in files.transfers.items())
        return {kernel: transfer.fd for kernel, transfer in transfers}

    def forget_a_large_snapshot(self) -> None:
        """With no checkpoint or branch, it is kept only for speed, and takes the cells' room."""
        used = [each for each in self.branches.all.values() if not each.is_dropped]
        if (
            len(used) == 1
            and not self.saved
            and self.branches.kept_bytes(used[0]) > self._disk // 4
        ):
            self.branches.forget(used[0])
            if files := self._files.get(used[0]):
                files.marks()  # it then needs no snapshot either

    def latest(self) -> list[Node | None]:
        """The last snapshot of each set of folders."""
        return [each.last for each in self.branches.all.values()]

    def let_go(self, private: PrivateFolders, snapshot: Node, earlier: Node | None) -> None:
        """Keep a snapshot no longer for speed. `earlier` is one that is kept in any case."""
        if private.last is snapshot:
            private.forget(earlier)
        if files := self._files.get(private):
            files.marks()

    def make_room(self, cause: str | None, private: PrivateFolders) -> list[str]:
        """After a kernel has passed a limit, remove its own largest files, and name them."""
        first = self.branches.first

        def is_own(path: str) -> bool:
            if private is first:
                return not path.startswith(f"{private.real}/{FAMILY}/")
            return path.startswith(f"{private.real}/")

        with first.enter():
            return self._watchdog.make_room(cause, is_own)[:100]
