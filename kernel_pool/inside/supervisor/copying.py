"""One fork, from the moment that the original is held until the copy has all that is its own."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .. import processes, protocol
from ..branching import Refused, descriptors, mappings
from ..branching.claims import Claims
from ..branching.descriptors import Descriptor
from ..branching.held import Held
from ..branching.mappings import Mapping
from ..branching.open_files import OpenFiles
from ..protocol import MAX_NAMED, Ready
from ..workdir.snapshots import Node
from .channel import Channel
from .tasks import Fds

LeaveRealFiles = Callable[
    [Held, Channel, list[Descriptor], list[Mapping], Channel], Awaitable[list[Descriptor]]
]


class SavedFiles(NamedTuple):
    """A kernel's private files as they were when it was copied."""

    snapshot: Node
    opened: OpenFiles


class Sleeper(NamedTuple):
    """A kernel that stays held until it is woken."""

    process: Held
    claims: Claims
    release: protocol.Release
    files: SavedFiles | None = None
    old_ends: list[descriptors.Identity] | None = None
    """Its original's lines to the supervisor, if its descriptors have yet to be renewed."""


class Copying:
    def __init__(
        self,
        parent: Channel,
        channel: Channel,
        fds: Fds,
        on_born: Callable[[Channel, int], None],
        leave_real_files: LeaveRealFiles,
    ) -> None:
        self.copy, self._leave_real_files = Held(), leave_real_files
        self._parent, self._channel, self._fds, self._on_born = parent, channel, fds, on_born
        self._sleeper = Sleeper(self.copy, Claims([], [], {}), channel.setup)
        self._renewal: descriptors.Renewal | None = None
        channel.layers = {*parent.layers}

    async def take_from(self, original: Held, fill: Callable[[Node], Awaitable[None]]) -> None:
        """Do all that needs the original to stand still. `fill` makes a branch's folders."""
        parent, channel, copy = self._parent, self._channel, self.copy
        shared = mappings.shared(original.pid)
        if channel.setup.options.brief:  # its copy has been ordered already
            await original.finish_copy(copy)
            if not parent.trial and _has_opened_nothing(original, shared):
                # Most such snapshots are never woken, so the rest waits until then.
                saved = await self._save_files([], shared)
                self._sleeper = self._sleeper._replace(files=saved, old_ends=parent.child.ends)
                await self._meet_copy(original, saved)
                return
        found = await descriptors.survey(original, self._fds)
        await original.begin_copy(copy)  # Linux copies the process during the next steps
        lines = new_lines(parent.child.ends, channel, self._fds)
        renewal = self._renewal = descriptors.Renewal(original, found, lines)
        saved = await self._save_files(found, shared)
        private = saved.opened.numbers if saved else set()
        earlier = parent.sleeper and parent.sleeper.claims
        claims = earlier or Claims.of(renewal.files, renewal.addresses, private)
        if saved and not channel.parked:
            await fill(saved.snapshot)
        await self._meet_copy(original, saved)
        channel.note_left_behind(renewal.left_behind)
        if not parent.sleeper:
            await claims.release_mappings(copy, shared)
        protected = await self._separate(*_without(saved, found, renewal.files, shared))
        protected |= private if channel.setup.options.read_only else set()
        claims, channel.withheld_locks = claims.for_reading(protected)
        self._sleeper = self._sleeper._replace(claims=claims, files=saved)

    async def finish(self) -> Sleeper:
        """Give the copy its descriptors, while the original goes on."""
        if self._renewal:
            await self._renewal.install(self.copy)
            await self.copy.settle()
        return self._sleeper

    async def _save_files(
        self, found: list[Descriptor], shared: list[Mapping]
    ) -> SavedFiles | None:
        parent = self._parent
        if parent.sleeper:
            return parent.sleeper.files
        if not self._channel.setup.options.own_files:
            return None
        opened = OpenFiles(parent.private, parent.child.pid, found, shared)
        return SavedFiles(await parent.private.save(opened.mapped_to_write), opened)

    async def _meet_copy(self, original: Held, saved: SavedFiles | None) -> None:
        paused, channel = original.paused, self._channel
        channel.ready = Ready(paused.language_info)
        children = processes.child_names(original.pid, paused.own_children)
        channel.note_left_behind([*paused.left_behind, *children])
        await original.finish_copy(self.copy)
        self._on_born(channel, self.copy.pid)
        if saved and not self._parent.sleeper and _has_files_of_cells(saved.snapshot):
            saved.opened.add_private_mappings(self._parent.private, original.pid)

    async def _separate(self, files: list[Descriptor], shared: list[Mapping]) -> set[int]:
        """Deal with the files that the two still share. Returns those the copy can only read."""
        channel = self._channel
        written = [each.path for each in files if each.writes and not each.is_nameless]
        written += [each.path for each in shared if each.writes and not each.is_memory]
        channel.ready = channel.ready and channel.ready._replace(written=(*written[:MAX_NAMED],))
        nameless = {e.info.st_ino: e.info.st_blocks for e in files if e.is_nameless and e.writes}
        memory = (e.size for e in shared if e.is_memory and e.writes and e.inode not in nameless)
        channel.copied = 512 * sum(nameless.values()) + sum(memory)
        await mappings.copy_nameless(self.copy, files, shared, self._parent.private.root)
        protected = await self._leave_real_files(self.copy, channel, files, shared, self._parent)
        return {each.number for each in protected}


def new_lines(
    old_ends: list[descriptors.Identity], channel: Channel, fds: Fds
) -> dict[descriptors.Identity, int]:
    """A copy's socket and pipes to the supervisor, by the identities of its original's."""
    if channel.child.closed:
        raise Refused("its kernel has ended")
    return dict(zip(old_ends, map(fds.add, channel.child.take_their_ends())))


def _has_opened_nothing(process: Held, shared: list[Mapping]) -> bool:
    opened = {*map(int, os.listdir(f"/proc/{process.pid}/fd"))}.difference(process.paused.loop_fds)
    return len(opened) == 1 and not any(each.writes for each in shared)  # the one is for orders


def _has_files_of_cells(snapshot: Node) -> bool:
    """Settings and caches in the home folder do not count. Listing all mappings takes long."""
    tops = snapshot.children.items()
    return any(
        each.bytes
        for top, node in tops
        for name, each in node.children.items()
        if top != "home" or name[0] != "."
    )


def _without(
    saved: SavedFiles | None,
    found: list[Descriptor],
    files: list[Descriptor],
    shared: list[Mapping],
) -> tuple[list[Descriptor], list[Mapping]]:
    """Leave out the private files, which the copy does without until they are opened by name."""
    if not saved:
        return files, shared
    numbers, addresses = saved.opened.numbers, saved.opened.addresses
    for each in found:
        if each.number in numbers:
            each.reopen(os.devnull, os.O_RDONLY)
    files = [each for each in files if each.number not in numbers]
    return files, [each for each in shared if each.start not in addresses]
