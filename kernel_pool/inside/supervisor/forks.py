"""The supervisor's part in a fork: it holds the kernel, has it copied, and lets both go on.

A checkpoint is a copy that is never let go. It has no threads running and runs no Python, and is
copied in the same way as a kernel that has just been stopped.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable

from .. import protocol
from ..branching import Refused, calls, confinement, descriptors, mappings
from ..branching.claims import Claims, locks_of
from ..branching.descriptors import Descriptor
from ..branching.forking import reason
from ..branching.held import Held
from ..branching.mappings import Mapping
from ..branching.open_files import OpenFiles
from ..protocol import Forked, Hold, Ready
from ..tracing.stops import TO_NOTE, TRACE, Stops
from ..workdir import folders, overlays
from ..workdir.bounds import Bounds
from ..workdir.branches import Branches
from ..workdir.guard import Guard
from ..workdir.rewinding import TrialView
from ..workdir.snapshots import Node
from ..workdir.trial import Trial
from .channel import Channel
from .copying import Copying, SavedFiles, Sleeper, new_lines
from .tasks import Fds, until_readable

_MAX_INODES = 1000  # they must fit in one order
SHARED = "the earlier state of the files, which a branch shares"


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
        with Fds() as fds:
            copying = Copying(parent, channel, fds, self._on_born, self._leave_real_files)
            at_once = copying.copy if channel.setup.options.brief else None  # a cell is waiting
            holding = self._holding(parent, Hold(True), Forked(channel.id), at_once)
            try:
                async with holding as original:
                    trace = functools.partial(self._can_trace, original, copying.copy, channel.id)
                    fill = functools.partial(self._branches.fill, channel.private, parent.private)
                    await copying.take_from(original, functools.partial(fill, trace=trace))
                sleeper = await copying.finish()
                if sleeper.files and not channel.parked:
                    sleeper = await self._branch_files(channel, sleeper, sleeper.files)
                await self._limit_rights(sleeper.process, channel)
            except BaseException:
                copying.copy.close()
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
            await self._leave_real_files(process, channel, [], [], None)
            await self._limit_rights(process, channel)
            process.let_go(channel.setup)
        return is_traced

    def check_files(self, channel: Channel) -> None:
        """Raise Refused if a sleeping copy could not have its files again."""
        if sleeper := channel.sleeper:
            sleeper.claims.check_files()
            if sleeper.files:
                with self._branches.first.enter():
                    channel.private.check_room(sleeper.files.snapshot)

    async def take_locks(self, channel: Channel, replaced: Channel | None) -> None:
        """Before a sleeping copy replaces a kernel, make sure that it can have locks and files."""
        self.check_files(channel)
        if sleeper := channel.sleeper:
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
                lines = new_lines(old_ends, channel, fds)
                await descriptors.Renewal(process, found, lines).install(process)
        if files:
            release = await _restore_files(process, channel, files, shares_files)
        if not is_alone:
            await claims.take_locks(process)
        lost = await claims.take_the_rest(process, channel.private, is_alone)
        await process.start_threads()
        channel.note_left_behind(lost)
        channel.sleeper = None
        process.let_go(release)
        return process.paused.sure_to_start or isinstance(release, protocol.Moved)

    async def list_changes(
        self, channel: Channel, runs_cells: int, is_adopted: bool
    ) -> protocol.Changes:
        trial, made = _trial_of(channel), self._guard.made_in_place(channel.id)
        if trial.mirror.locked_by_session and channel.origin and not channel.origin.child.closed:
            async with self._holding_trial(channel.origin) as (process, files):
                for lock in locks_of(files):
                    if process and await lock.is_shared(process):
                        trial.mirror.locked_by_session.discard(lock.path)
        async with self._holding_trial(channel) as (process, files):
            if is_adopted:
                self._stops.pause_children(channel.id, channel.child.pid)
            return await trial.list_changes(process, files, made, runs_cells)

    async def rewind(self, channel: Channel, note: Node | None) -> None:
        trial = _trial_of(channel)
        view = TrialView(trial.mirror, channel.private, trial.is_traced)
        await (view.show(note) if note else view.forget_changes())

    async def set_aside(self, channel: Channel, folder: str) -> None:
        self._guard.keep_what_it_made(channel.id)
        await _trial_of(channel).set_aside(channel.child.pid, folder)

    async def keep(self, channel: Channel, runs_cells: int) -> None:
        """Apply a trial's changes to the real files. It then sleeps, in case it is adopted."""
        trial = _trial_of(channel)
        async with self._holding_trial(channel) as (process, files):
            folder = trial.folder_of(runs_cells)
            self._guard.release(channel.id)
            locks = locks_of(files)
            await trial.keep(process, files)
            self._stops.go_on(channel.id)
            if process:
                claims = Claims.after_move(process.pid, locks, channel.withheld_locks)
                channel.ready = channel.ready or Ready(process.paused.language_info)
                replaced = (each for each in files if each.new is not None)
                inodes = [
                    (*trial.identity_of(e), *descriptors.identity(e.new or 0)) for e in replaced
                ]
                moved = protocol.Moved(folder, inodes[:_MAX_INODES])
                self._put_to_sleep(channel, Sleeper(process, claims, moved))
        channel.trial = channel.origin = None
        trial.close()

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
        if self._branches.is_overlay(channel.private) and "overlay" not in channel.layers:
            if not await self._stops.enter(process, channel.id):
                raise Refused("its folders need ptrace, which is denied here")
            await process.load_filter(calls.program(overlays.rules(TRACE | TO_NOTE), hiding=False))
            channel.layers.add("overlay")

    async def _leave_real_files(
        self,
        process: Held,
        channel: Channel,
        files: list[Descriptor],
        shared: list[Mapping],
        parent: Channel | None,
    ) -> list[Descriptor]:
        """Take a read-only kernel or a trial off the real files. Returns those it can only read."""
        setup, named = channel.setup, [each for each in files if not each.is_nameless]
        if setup.options.trial:
            is_traced = await self._stops.enter(process, channel.id)
            folders.make_family(channel.private.root)
            bounds = Bounds(channel.private, self._branches.granted, setup.scratch)
            channel.trial = Trial(setup, bounds, is_traced, parent and parent.trial)
            channel.origin = parent
            return await channel.trial.enter(process, named, shared)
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
        if trial := channel.trial:
            if "guard" not in layers:
                await self._guard.install(process, channel.id, trial.is_traced)
                layers.add("guard")
            self._guard.admit(channel.id, process.pid, trial.mirror, trial.is_traced)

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
    problems = [SHARED] * shares_files
    try:
        if not shares_files:
            await private.restore(files.snapshot, files.opened.mapped_to_write)
    except (Refused, OSError) as error:  # the old kernel is gone, so this one must go on
        problems.append(f"some private files, as {reason(error)}")
    inodes, lost = await files.opened.open_in(process, private, False, not problems)
    channel.note_left_behind(problems + lost)
    return setup._replace(inodes=inodes[:_MAX_INODES])


def _trial_of(channel: Channel) -> Trial:
    if not channel.trial:
        raise Refused("it has no copy of the files")
    return channel.trial
