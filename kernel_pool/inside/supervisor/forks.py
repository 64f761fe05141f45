"""The supervisor's part in a fork: it holds the kernel, has it copied, and lets both go on.

A checkpoint is a copy that is never let go. It has no threads running and runs no Python, and is
copied in the same way as a kernel that has just been stopped.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from .. import processes, protocol
from ..branching import Refused, calls, confinement, descriptors, mappings
from ..branching.claims import Claims, locks_of
from ..branching.descriptors import Descriptor
from ..branching.held import Held
from ..branching.mappings import Mapping
from ..branching.open_files import OpenFiles
from ..protocol import MAX_NAMED, Forked, Hold, Ready
from ..tracing.stops import TO_NOTE, TRACE, Stops
from ..workdir import overlays
from ..workdir.branches import Branches
from ..workdir.guard import Guard
from ..workdir.snapshots import Node
from ..workdir.trial import Trial
from .channel import Channel
from .tasks import Fds, until_readable

_MAX_INODES = 1000  # they must fit in one order
_SHARED = "the earlier state of the files, which a branch shares"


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


class Forks:
    """Each method raises Refused or OSError if it fails."""

    def __init__(
        self,
        branches: Branches,
        stops: Stops,
        guard: Guard,
        on_born: Callable[[Channel, int], None],
        can_hold: bool,
    ) -> None:
        """Without `can_hold`, the kernels only relay for another process, and cannot fork."""
        self._can_hold = can_hold
        self._branches, self._stops, self._guard, self._on_born = branches, stops, guard, on_born
        self._in_use: set[Held] = set()
        self._has_traced = False

    async def fork(self, parent: Channel, channel: Channel) -> None:
        """Make the kernel of `channel` as a copy of `parent`'s. It is left asleep."""
        sleeper = Sleeper(Held(), Claims([], [], {}), channel.setup)
        copy, channel.layers = sleeper.process, {*parent.layers}
        try:
            with Fds() as fds:
                at_once = copy if channel.setup.options.brief else None  # a cell is waiting
                async with self._holding(
                    parent, Hold(True), Forked(channel.id), at_once
                ) as original:
                    shared = mappings.shared(original.pid)
                    if at_once:
                        await original.finish_copy(copy)  # it has one more descriptor until then
                    if at_once and _has_opened_nothing(original, shared):
                        # Most such snapshots are never woken, so the rest waits until then.
                        files = await self._save_files(parent, channel, [], shared)
                        await self._meet_copy(original, channel, copy)
                        renewal = None
                        sleeper = sleeper._replace(files=files, old_ends=parent.child.ends)
                    else:
                        renewal, sleeper = await self._copy(
                            original, parent, channel, sleeper, shared, fds
                        )
                if renewal:
                    await renewal.install(copy)
                    await copy.settle()
            if sleeper.files and not channel.parked:
                sleeper = await self._branch_files(channel, sleeper, sleeper.files)
            await self._limit_rights(copy, channel)
        except BaseException:
            copy.close()
            raise
        self._put_to_sleep(channel, sleeper)

    async def confine(self, channel: Channel, process: Held, tracing: bytes | None) -> bool:
        """Prepare a new kernel, and let it go. Returns whether it has the filter `tracing`."""
        with contextlib.closing(process):
            await process.arrive()
            if is_traced := bool(tracing) and await self._stops.enter(process, channel.id):
                await process.load_filter(tracing or b"")
            if channel.private is not self._branches.first:
                opened = OpenFiles(self._branches.first, process.pid, [], [])
                await self._move_in(process, channel)
                await opened.open_in(process, channel.private, read_only=False)
            await self._separate_files(process, channel, [], [])
            await self._limit_rights(process, channel)
            process.let_go(channel.setup)
        return is_traced

    async def take_locks(self, channel: Channel, replaced: Channel | None) -> None:
        """Before a sleeping copy replaces a kernel, make sure that it can have its locks."""
        if sleeper := channel.sleeper:
            sleeper.claims.check_files()
            await sleeper.claims.take_locks(sleeper.process, replaced.child.pid if replaced else 0)

    async def wake(self, channel: Channel, is_alone: bool, shares_files: bool = False) -> bool:
        """Start a sleeping kernel's threads. Returns whether it is ready; if not, it will say so.

        `is_alone` says that its original has ended. Its private files are then restored too,
        unless it `shares_files` with a kernel that goes on.
        """
        if not channel.sleeper:
            raise Refused("its kernel is not asleep")
        process, claims, release, files, old_ends = channel.sleeper
        if old_ends:
            with Fds() as fds:
                found = await descriptors.survey(process, fds)
                lines = _lines(old_ends, channel, fds)
                await descriptors.Renewal(process, found, lines).install(process)
        if files:
            release = await _restore_files(process, channel, files, shares_files)
        if not is_alone:
            await claims.take_locks(process)
        lost = await claims.take_the_rest(process, is_alone)
        await process.start_threads()
        _note_left_behind(channel, lost)
        channel.sleeper = None
        process.let_go(release)
        return process.paused.sure_to_start or isinstance(release, protocol.Moved)

    async def list_changes(self, channel: Channel) -> protocol.Changes:
        trial, doings = _trial_of(channel), self._guard.doings(channel.id)
        async with self._holding_trial(channel) as (process, files):
            return await trial.list_changes(process, files, *doings)

    async def set_aside(self, channel: Channel, folder: str) -> None:
        self._guard.release(channel.id)
        await _trial_of(channel).set_aside(channel.child.pid, folder)

    async def keep(self, channel: Channel, cells_folder: str) -> None:
        """Apply a trial's changes to the real files. It then sleeps, in case it is adopted."""
        trial = _trial_of(channel)
        self._guard.release(channel.id)
        async with self._holding_trial(channel) as (process, files):
            locks = locks_of(files)
            await trial.keep(process, files)
            if process:
                claims = Claims.after_move(process.pid, locks, channel.withheld_locks)
                channel.ready = channel.ready or Ready(process.paused.language_info)
                moved = protocol.Moved(trial.real_path(cells_folder))
                self._put_to_sleep(channel, Sleeper(process, claims, moved))
        channel.trial = None
        trial.close()

    async def _copy(
        self,
        original: Held,
        parent: Channel,
        channel: Channel,
        sleeper: Sleeper,
        shared: list[Mapping],
        fds: Fds,
    ) -> tuple[descriptors.Renewal, Sleeper]:
        """Do all that needs the original to stand still."""
        copy, found = sleeper.process, await descriptors.survey(original, fds)
        await original.begin_copy(copy)  # Linux copies the process during the next steps
        renewal = descriptors.Renewal(original, found, _lines(parent.child.ends, channel, fds))
        saved = await self._save_files(parent, channel, found, shared)
        if saved and not channel.parked:
            trace = functools.partial(self._can_trace, original, copy, channel.id)
            await self._branches.fill(channel.private, parent.private, saved.snapshot, trace)
        private = saved.opened.numbers if saved else set()
        earlier = parent.sleeper and parent.sleeper.claims
        claims = earlier or Claims.of(renewal.files, renewal.addresses, private)
        for each in (each for each in found if each.number in private):
            each.reopen(os.devnull, os.O_RDONLY)  # until it is opened again by name
        files = [each for each in renewal.files if each.number not in private]
        shared = [each for each in shared if not (saved and each.start in saved.opened.addresses)]
        written = [each.path for each in files if each.writes and not each.is_nameless]
        written += [each.path for each in shared if each.writes and not each.is_memory]
        await self._meet_copy(original, channel, copy, written)
        _note_left_behind(channel, renewal.left_behind)
        await mappings.copy_nameless(copy, files, shared, parent.private.root)
        protected = {
            each.number for each in await self._separate_files(copy, channel, files, shared)
        }
        protected |= private if channel.setup.options.read_only else set()
        claims, channel.withheld_locks = claims.for_reading(protected)
        return renewal, sleeper._replace(claims=claims, files=saved)

    async def _save_files(
        self, parent: Channel, channel: Channel, found: list[Descriptor], shared: list[Mapping]
    ) -> SavedFiles | None:
        if parent.sleeper or not channel.setup.options.own_files:
            return parent.sleeper.files if parent.sleeper else None
        opened = OpenFiles(parent.private, parent.child.pid, found, shared)
        return SavedFiles(await parent.private.save(opened.mapped_to_write), opened)

    async def _can_trace(self, original: Held, copy: Held, kernel: int) -> bool:
        """Only the first time does this have to wait for the copy, and try."""
        if not self._has_traced:
            await original.finish_copy(copy)
            self._has_traced = await self._stops.enter(copy, kernel)
        return self._has_traced

    async def _branch_files(self, channel: Channel, sleeper: Sleeper, files: SavedFiles) -> Sleeper:
        """Move a copy into its own private folders, with all that it had open in the old ones."""
        copy, private = sleeper.process, channel.private
        private.note_mapped(files.opened.mapped_to_write)
        await self._move_in(copy, channel)
        inodes, _ = await files.opened.open_in(copy, private, channel.setup.options.read_only)
        return sleeper._replace(
            release=channel.setup._replace(inodes=inodes[:_MAX_INODES]), files=None
        )

    async def _move_in(self, process: Held, channel: Channel) -> None:
        await self._branches.move_in(process, channel.private)
        if self._branches.is_overlay(channel.private) and "renames" not in channel.layers:
            if not await self._stops.enter(process, channel.id):
                raise Refused("its folders need ptrace, which is denied here")
            rules = (calls.Rule(name, TRACE | TO_NOTE) for name in overlays.RENAMES)
            await process.load_filter(calls.program(rules, hiding=False))
            channel.layers.add("renames")

    async def _meet_copy(
        self, original: Held, channel: Channel, copy: Held, written: Sequence[str] = ()
    ) -> None:
        paused = original.paused
        channel.ready = Ready(paused.language_info, (), tuple(written[:MAX_NAMED]))
        children = processes.child_names(original.pid, paused.own_children)
        _note_left_behind(channel, [*paused.left_behind, *children])
        await original.finish_copy(copy)
        self._on_born(channel, copy.pid)

    async def _separate_files(
        self, process: Held, channel: Channel, files: list[Descriptor], shared: list[Mapping]
    ) -> list[Descriptor]:
        """Take a read-only kernel or a trial off the real files. Returns those it can only read."""
        setup, named = channel.setup, [each for each in files if not each.is_nameless]
        if setup.options.trial:
            channel.trial = trial = Trial(setup, os.readlink(f"/proc/{process.pid}/cwd"))
            return await trial.enter(process, named, shared)
        if not setup.options.read_only or "read-only" in channel.layers:
            return []
        await mappings.make_private(process, shared)
        for each in (protected := [each for each in named if each.writes]):
            each.protect()
        return protected

    async def _limit_rights(self, process: Held, channel: Channel) -> None:
        """Each fork inherits its filters, and Landlock stacks only 16 layers."""
        options, layers = channel.setup.options, channel.layers
        if options.read_only and "read-only" not in layers:
            await confinement.forbid_writes(process, channel.private, channel.setup.area)
            layers.add("read-only")
        if options.trial == "offline":
            await confinement.forbid_connections(process)
        if channel.trial:
            is_traced = await self._stops.enter(process, channel.id)
            if "guard" not in layers:
                await self._guard.install(process, channel.id, is_traced)
                layers.add("guard")
            if not is_traced:
                channel.trial.refuse_if_partial()

    @contextlib.asynccontextmanager
    async def _holding(
        self,
        channel: Channel,
        hold: Hold,
        release: protocol.Release | None = None,
        copy: Held | None = None,
    ) -> AsyncIterator[Held]:
        """Stop a kernel for the length of the block. If that ends well, it gets `release`.

        With `copy`, the order to make that is waiting for the kernel when it stops.
        """
        if sleeper := channel.sleeper:
            while sleeper.process in self._in_use:
                await until_readable(None)
            self._in_use.add(process := sleeper.process)
            try:
                yield process
            finally:
                with contextlib.suppress(Refused, OSError):
                    await process.settle()
                self._in_use.remove(process)
            return
        process = Held(channel.child.pid)
        try:
            if copy:
                await process.begin_copy(copy)
            channel.child.hold(hold, process.their_end)
            process.close_their_end()
            await process.arrive()
            yield process
            if not channel.sleeper:
                process.let_go(release)
        finally:
            if not channel.sleeper:
                process.close()

    @contextlib.asynccontextmanager
    async def _holding_trial(
        self, channel: Channel
    ) -> AsyncIterator[tuple[Held | None, list[Descriptor]]]:
        if not self._can_hold:
            yield None, []
            return
        with Fds() as fds:
            async with self._holding(channel, Hold(False)) as process:
                found = await descriptors.survey(process, fds)
                yield process, [each for each in found if each.is_file]

    def _put_to_sleep(self, channel: Channel, sleeper: Sleeper) -> None:
        if channel.child.closed:
            sleeper.process.close()
            raise Refused("its kernel has ended")
        channel.sleeper = sleeper


async def _restore_files(
    process: Held, channel: Channel, files: SavedFiles, shares_files: bool
) -> protocol.Setup:
    private, setup = channel.private, channel.setup
    if not shares_files:
        await private.restore(files.snapshot, files.opened.mapped_to_write)
    inodes, lost = await files.opened.open_in(process, private, False, not shares_files)
    _note_left_behind(channel, [_SHARED] * shares_files + lost)
    return setup._replace(inodes=inodes[:_MAX_INODES])


def _has_opened_nothing(process: Held, shared: list[Mapping]) -> bool:
    opened = {*map(int, os.listdir(f"/proc/{process.pid}/fd"))}.difference(process.paused.loop_fds)
    return len(opened) == 1 and not any(each.writes for each in shared)  # the one is for orders


def _lines(
    old_ends: list[descriptors.Identity], channel: Channel, fds: Fds
) -> dict[descriptors.Identity, int]:
    """A copy's socket and pipes to the supervisor, by the identities of its original's."""
    if channel.child.closed:
        raise Refused("its kernel has ended")
    return dict(zip(old_ends, map(fds.add, channel.child.take_their_ends())))


def _trial_of(channel: Channel) -> Trial:
    if not channel.trial:
        raise Refused("it has no copy of the files")
    return channel.trial


def _note_left_behind(channel: Channel, names: list[str]) -> None:
    if channel.ready:
        unique = dict.fromkeys((*channel.ready.left_behind, *names))
        channel.ready = channel.ready._replace(left_behind=tuple(unique)[:MAX_NAMED])
