"""The kernels of one sandbox: how each starts, forks and ends."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

from .. import linux, packets, processes, protocol
from ..branching import Refused, forking, mappings
from ..branching.held import Held
from ..isolation import Isolation
from ..kernels import Connection, Kernel
from ..tracing import notices, stops, tracer
from ..tracing.record import Links, Record
from ..tracing.stopped_call import After
from ..workdir import folders
from ..workdir.guard import Guard
from ..workdir.private import PrivateFolders
from . import holdings, oom, tasks
from .channel import Channel, Child
from .folder_table import FolderTable
from .forks import SHARED, Forks
from .limits import Limits
from .process_tree import ProcessTree
from .spares import Spares
from .uplink import Uplink
from .watchdog import Watchdog

PATIENCE = 2.0  # seconds for exit handlers and open files, unless the host names another time


class KernelTable:
    def __init__(
        self,
        link: Uplink,
        isolation: Isolation,
        root: str,
        plan: protocol.SessionPlan,
        limits: Limits,
        become_kernel: Callable[[Connection, int | None], None],
        kernel: Kernel,
    ) -> None:
        self._starts_children = kernel.starts_children
        self.channels: dict[int, Channel] = {}
        """Every kernel but the spare copies."""
        self.has_forked = False
        self._ends = 0
        self._tree = ProcessTree(lambda: not all(each.child.pid for each in self.channels.values()))
        self.watchdog = Watchdog(limits, root, isolation.in_memory(root), self._tree)
        self.folders = FolderTable(isolation, root, plan, self.watchdog)
        self._branches = self.folders.branches
        self.guard = Guard(self._listen)
        self.stops = stops.Stops(self._decide)
        self.tasks = tasks.Tasks()
        can_hold = isinstance(kernel, forking.Forkable)
        self.forks = Forks(self._branches, self.stops, self.guard, self._born, can_hold)
        self._watch = plan.watch  # for every kernel
        self._tracer: tracer.Tracer | None = None
        if self._watch:
            self._tracer = tracer.Tracer(self._watch)
            self._tracer.links = Links(self._watch, root)
        self._denial = stops.denial(isolation.plan)
        self.listeners: list[notices.Listener] = []
        self.on_all_ended: Callable[[], None] = lambda: None
        self._link, self._become_kernel = link, become_kernel
        self._limit = plan.output
        self._owns_all_pids = os.getpid() == 1 and not isolation.folders_on_host
        self._ranks = oom.Ranks(self._tree, link, limits.memory, self.watchdog)
        self._is_ranked = "memory" in limits.hard
        parts = limits, self._tree, self.watchdog, self.folders, self.stops, self.tasks
        self.spares = Spares(self.channels, *parts, self.end)

    def find(self, kernel: int) -> Channel | None:
        return self.channels.get(kernel) or self.spares.channels.get(kernel)

    def start(self, order: protocol.Start) -> None:
        """Start an empty kernel, as a fork of this process."""
        if order.folders not in self._branches.all:
            self.spares.make_way(None, copies=2)
            self.tasks.start(self._start_in_a_copy(order))
            return
        if plan := order.trace or self._watch:
            self._tracer = self._tracer or tracer.Tracer(plan)
            if order.trace:
                self._tracer.records[order.id] = Record(plan)
        private = self._branches.all[order.folders]
        setup = self._setup(order, self._branches.first, private, beside=bool(self.channels))
        self.has_forked |= setup.beside
        if not self.channels:
            self.watchdog.forget_kills()
        is_confined = plan or setup.options.read_only or setup.options.trial
        held = Held() if is_confined or private is not self._branches.first else None
        if order.id:  # another kernel may have removed them
            with contextlib.suppress(OSError):
                folders.make_private(private.real, {})

        def serve(connection: Connection) -> None:
            control = os.dup(held.their_end) if held else None
            tasks.close_all()
            for other in (*self.channels.values(), *self.spares.channels.values()):
                other.child.close()
            for listener in self.listeners:
                listener.close()
            for fd in filter(None, self.folders.transferring().values()):
                os.close(fd)
            if self._denial:
                linux.load_seccomp(self._denial)
            self._become_kernel(connection, control)

        if channel := self._open(setup, private, None, serve):
            channel.is_recorded |= bool(order.trace)
            self._enrol(channel)
            self.watchdog.begin_cell(channel.child.pid)
        if held and channel:
            held.pid = channel.child.pid
            held.close_their_end()
            self._prepare(channel, self._confine(channel, held, plan), private.enter)
        elif held:
            held.close()

    def fork(self, order: protocol.Fork) -> None:
        """Have a kernel make a copy of itself."""
        try:
            parent = self._make_room_to_fork(order)
        except Refused as error:
            self._refuse(order.copy.id, str(error))
            return
        number, origin = order.copy.folders, parent.private
        private = self._branches.all.get(number) or self._branches.add(number, origin)
        setup = self._setup(order.copy, origin, private, beside=False)
        self.has_forked, options = True, setup.options
        if self._tracer and (record := self._tracer.records.get(parent.id)):
            if options.trial:  # what led to it, such as a model's answer, is not on record
                record.doubt = "it tries code on a fork, as %fix and %%ask do"
            self._tracer.records[setup.id] = record.successor() if options.own_record else record
        if not options.brief:  # from now on, an orphan could be either kernel's
            self._tree.scan()
            self._tree.note_owners()
        if options.own_files and not parent.parked:
            self._note_mapped_by_others(parent)
        if channel := self._open(setup, private, parent.child, None):
            context = private.enter if options.trial else contextlib.nullcontext
            self._prepare(channel, self._fork(parent, channel), context)

    def drop_folders(self, number: int) -> None:
        async def drop() -> None:
            with contextlib.suppress(Refused, OSError):  # they then go with the sandbox
                await self.folders.drop(number)
            self._free_room()

        for channel in filter(None, map(self.find, self.folders.kernels_in(number))):
            self.end(channel, "killed")
        self.tasks.start(drop())

    async def work_on_files(
        self, kernel: int, order: protocol.SaveFiles | protocol.RestoreFiles | protocol.NoteFiles
    ) -> bytes:
        private = self._branches.all[order.folders]
        self._tree.scan()
        self._note_mapped(private, self._tree.running())
        if isinstance(order, protocol.NoteFiles):
            return b"%d" % (await self.folders.notes.add(private, order)).count
        self.spares.make_way(None, copies=1)
        if isinstance(order, protocol.SaveFiles):
            changed = await self.folders.save(kernel, order)
            if order.open_in is not None and not self._is_shared(private, order.open_in):
                self.folders.move_open_files_away(kernel, private, self._tree.running())
            return b"\0".join(map(os.fsencode, changed))
        if self._is_shared(private, order.user, order.replaced):
            return SHARED.encode()
        await self.folders.restore(kernel, order)
        return b""

    def drop_saved_files(self, kernel: int) -> None:
        if self.folders.drop_saved(kernel):
            self._free_room()

    def dismiss_trials(self) -> None:
        for channel in self.channels.values():
            with channel.private.enter():
                self.guard.dismiss(channel.id)

    def wake(self, channel: Channel) -> None:
        if channel.parked:
            self._tree.parked.discard(channel.child.pid)
            self.watchdog.note_fork(channel.child.pid)
        channel.parked, channel.startup_log = False, bytearray()
        self._prepare(channel, self._wake(channel, is_alone=True))

    def begin_cell(self, channel: Channel) -> None:
        self.spares.before_cell()
        self.watchdog.begin_cell(channel.child.pid)
        if self.has_forked and not (self._tree.spares and self._tree.awake == 1):  # as it was
            self.rank(in_haste=True)

    def rank(self, *, in_haste: bool) -> None:
        """Update the out-of-memory scores. `in_haste`, do so only near the limit."""
        in_haste &= not (self._tree.spares or self._ranks.are_lowered)
        is_far = in_haste and self.watchdog.memory_left() > oom.MOST_BETWEEN_SAMPLES
        if self._is_ranked and not is_far:
            born = [each for each in self.channels.values() if each.child.pid]
            self._ranks.update(born, self.spares.lifeline)

    def reap(self) -> None:
        self.stops.serve()
        has_lost_a_spare = False
        while self.stops.ended:
            pid, returncode = self.stops.ended.pop(0)
            if pid in self._tree.spares:
                self.spares.note_death(pid)
                has_lost_a_spare = True
            for channel in [each for each in self.channels.values() if each.child.pid == pid]:
                cause = "killed" if channel.exit_by else None
                self.end(channel, "memory" if self.watchdog.out_of_memory() else cause, returncode)
        if has_lost_a_spare:
            self.rank(in_haste=False)
            self.spares.review(stirred=False)

    def accesses(self, kernel: int, afresh: bool, again: bool = False) -> dict[str, Any]:
        """Take the report of a kernel's record. With `afresh`, the kernel starts a new one, or
        with `again` goes on with the same.
        """
        records = self._tracer.records if self._tracer else {}
        if not (record := records.pop(kernel, None)):
            return {"doubt": "its kernel ended", "paths": {}}
        if afresh or again:
            records[kernel] = record if again else record.successor()
        channel = self.find(kernel)
        return record.report(channel.child.pid if afresh and channel else 0)

    def links_followed(self, kernel: int) -> list[tuple[str, str, bool]] | None:
        """See `Links.take`. None if they are not being watched."""
        links = self._tracer.links if self._tracer else None
        return links.take(kernel) if links else None

    def enforce(self, exceeded: str | None) -> None:
        if exceeded == "memory" and self._tree.spares and not holdings.HAS_SHARES:
            self.spares.drop_all()  # whose pages cannot be told from the others'
            exceeded = self.watchdog.sample(rescan=False)
        if exceeded and (chosen := oom.choose(self.channels.values(), self.watchdog)):
            self.end(chosen, exceeded)

    def close(self, channel: Channel, patience: float = PATIENCE) -> None:
        """End a kernel, after `patience` seconds for its exit handlers if it can run them.

        A second call can only shorten the time.
        """
        exit_by = time.monotonic() + patience
        if channel.exit_by:
            channel.exit_by = min(channel.exit_by, exit_by)
            return
        if not channel.can_exit:
            self.end(channel, "killed")
            return
        channel.exit_by = exit_by
        others_go_on = any(not (each.parked or each.exit_by) for each in self.channels.values())
        if others_go_on and not channel.is_recorded:
            channel.child.tell(protocol.Leave())
        if patience <= PATIENCE:  # a longer time is spent as a cell's is
            self.watchdog.let_run()
        channel.child.ask_to_exit()

    def end(self, channel: Channel, cause: str | None, returncode: int | None = None) -> None:
        """Kill what is left of a kernel, then send its last output and how it ended."""
        child = channel.child
        if (self.spares if channel.is_spare else self).channels.pop(channel.id, None) is None:
            return
        if channel.is_spare:
            self.spares.remove(channel)
        elif child.pid:
            self._kill(channel, is_dead=returncode is not None)
        self._tree.remove(child.pid)
        self.folders.files(channel.id).observer.forget(channel.id)
        channel.over_limit = cause not in (None, "killed", "late")
        channel.read(stderr_too=True)
        child.close()
        if channel.sleeper:
            channel.sleeper.process.close()
        if channel.trial:
            channel.trial.close()
        with channel.private.enter():
            self._clear_away(channel)
        channel.sleeper = None
        self._free_room()
        if not self._tree.awake:
            self.on_all_ended()
        log = bytes(channel.startup_log or b"").decode(errors="replace")
        if cause in ("memory", "disk") and self.spares.channels:
            self.spares.free_files()  # before any of the user's
        removed = [] if channel.parked else self.folders.make_room(cause, channel.private)
        if cause == "memory":
            self.watchdog.forget_kills()
        summary = self._finish_cell(channel)
        self._link.report(channel.id, protocol.Exited(cause, returncode, log, summary, removed))
        if channel.parked:
            self.folders.by_kernel.pop(channel.id, None)
            self.accesses(channel.id, afresh=False)
        # The collector is off here, and a channel or an error's traceback is a cycle.
        self._ends += 1
        if self._ends % 64 == 0 or (cause, returncode) == (None, None):
            gc.collect()
        if channel.afterwards:
            with self._branches.first.enter():
                channel.afterwards()

    def kill_all(self) -> None:
        if self._owns_all_pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)
        processes.kill_descendants(wait=self.stops.wait_for)

    def _decide(self, kernel: int, thread: int, call: int, arguments: list[int]) -> int | After:
        private, is_trial = self.folders.of(kernel), self.guard.redirects(kernel)
        if not (is_trial or self._tracer or self._branches.is_overlay(private)):
            return 0  # it has won a race, and cannot lose its filter
        with private.enter():
            if self._tracer:
                self._tracer.see(kernel, thread, call, arguments)
            if is_trial:
                return self.guard.redirect(kernel, thread, call, arguments)
            with contextlib.suppress(OSError, RecursionError):  # the call then fails by itself
                return self._branches.before_call(private, thread, call, arguments)
        return 0

    def _make_room_to_fork(self, order: protocol.Fork) -> Channel:
        """Returns the kernel that is to be copied."""
        if not (parent := self.find(order.parent)):
            raise Refused("its kernel has ended")
        options = order.copy.options
        with self.spares.using(parent):
            if options.is_spare:
                self.spares.admit(parent)
            else:
                self.spares.make_way(parent, copies=options.own_files * (1 if options.park else 2))
        return parent

    def _free_room(self) -> None:
        if not any(each.parked for each in self.channels.values()):
            self.folders.forget_a_large_snapshot()

    async def _start_in_a_copy(self, order: protocol.Start) -> None:
        async def no_tracing() -> bool:
            return False

        try:
            origin = self._branches.all[order.copied_folders]
            self.folders.by_kernel[order.id] = private = self._branches.add(order.folders, origin)
            await self._branches.fill(private, origin, await origin.save(()), no_tracing)
            if order.id not in self.folders.by_kernel:
                raise Refused("it was closed")
        except (Refused, OSError, LookupError) as error:
            self._refuse(order.id, forking.reason(error))
        else:
            self.folders.count_changes_from_now(order.id)
            self.start(order)

    def _prepare(
        self,
        channel: Channel,
        work: Coroutine[Any, Any, None],
        context: tasks.Context = contextlib.nullcontext,
    ) -> None:
        """Do work that a kernel needs in order to run. If it fails, the kernel ends."""

        async def task() -> None:
            try:
                await work
            except Exception as error:  # a kernel can answer anything
                channel.startup_log = bytearray(forking.reason(error).encode(errors="replace"))
                self.end(channel, "memory" if self._died_of_memory(channel) else None)

        self.tasks.start(task(), context)

    def _died_of_memory(self, channel: Channel) -> bool:
        return bool(channel.child.pid) and not channel.is_spare and self.watchdog.out_of_memory()

    async def _confine(self, channel: Channel, held: Held, plan: dict[str, Any] | None) -> None:
        program = bytes.fromhex(plan["program"]) if plan else None
        if not await self.forks.confine(channel, held, program) and plan and self._tracer:
            self._tracer.give_up(channel.id)

    async def _fork(self, parent: Channel, channel: Channel) -> None:
        with self.spares.using(parent):
            await self.forks.fork(parent, channel)
        if channel.is_spare:
            self.spares.settle(channel)
        if channel.parked:
            self._ready(channel, b"")
        else:
            await self._wake(channel, is_alone=False)

    async def _wake(self, channel: Channel, is_alone: bool) -> None:
        shares = self._is_shared(channel.private, channel.id)
        is_ready = await self.forks.wake(channel, is_alone, shares)
        if channel.setup.options.own_files and not shares:
            self.folders.count_changes_from_now(channel.id)
        if is_ready:
            self._ready(channel, b"")  # the first cell can be on its way while the rest is done

    def _note_mapped_by_others(self, kernel: Channel) -> None:
        """Nothing tells when a child, or a branch that shares the files, writes to a mapping."""
        if processes.child_names(kernel.child.pid):
            self._tree.scan()
        others = (
            e for e in self.channels.values() if e is kernel or e.private is not kernel.private
        )
        pids = self._tree.running().difference(each.child.pid for each in others)
        self._note_mapped(kernel.private, pids)

    def _note_mapped(self, private: PrivateFolders, pids: set[int]) -> None:
        """A file that is still open may have been mapped meanwhile."""
        for pid in pids:
            with contextlib.suppress(OSError), private.enter():
                written = [path for path, writes in processes.open_paths(pid) if writes]
                written += [each.path for each in mappings.shared(pid) if each.writes]
                private.note_mapped(filter(None, map(private.locate, written)))

    def _is_shared(self, private: PrivateFolders, *users: int | None) -> bool:
        others = (each for each in self.channels.values() if not (each.id in users or each.parked))
        return any(each.private is private and not each.trial for each in others)

    def _listen(self, fd: int, first: int) -> None:
        """`first` is the kernel that loaded the filter, which its forks inherit."""

        def decide(thread: int, call: int, arguments: list[int]) -> int:
            pid = self._tree.owner(thread)
            owners = (each.id for each in self.channels.values() if each.child.pid == pid)
            with self.folders.of(kernel := next(owners, first)).enter():
                return self.guard.check(kernel, thread, call, arguments)

        self.listeners.append(notices.Listener(fd, decide))

    def _setup(
        self, order: protocol.Start, origin: PrivateFolders, private: PrivateFolders, beside: bool
    ) -> protocol.Setup:
        """`origin` has the folders that the process begins with."""
        root, moves = private.root, self._branches.moves(origin, private)
        area = f"{root}/read-only-{order.area}" if order.area else f"{root}/scratch"
        mirror = f"{root}/{folders.FAMILY}/t{order.id}" if order.options.trial else ""
        scratch = f"{area}/{order.id}"
        setup = protocol.Setup(order.id, order.options, area, scratch, mirror, beside, moves)
        return setup._replace(subfolder=order.subfolder)

    def _open(
        self,
        setup: protocol.Setup,
        private: PrivateFolders,
        parent: Child | None,
        serve: Callable[[Connection], None] | None,
    ) -> Channel | None:
        """With `serve`, this also starts the kernel's process."""
        child = None
        try:
            child = Child(self._limit, parent and parent.mark)
            if serve:
                child.start(setup, serve)
        except OSError as error:
            if child:
                child.close()
            self._refuse(setup.id, error.strerror or str(error))
            return None
        channel = Channel(
            child, setup, self._link, self._limit, self._on_packet, private, bool(parent)
        )
        (self.spares if channel.is_spare else self).channels[setup.id] = channel
        self.folders.by_kernel[setup.id] = private
        return channel

    def _refuse(self, kernel: int, reason: str) -> None:
        self._link.report(kernel, protocol.Exited(None, 1, reason, self.watchdog.cell_usage(0)))

    def _enrol(self, channel: Channel) -> None:
        pid = channel.child.pid
        if not channel.is_spare:
            self._tree.add(pid)
            if channel.parked:
                self._tree.parked.add(pid)
        if pid in self.stops.kernel_of:  # a fork of one that is traced
            self.stops.kernel_of[pid] = channel.id

    def _on_packet(self, channel: Channel, kind: int, payload: bytes) -> bool:
        if channel.id not in self.channels:
            return not channel.over_limit  # the cell that passed the limit must tell of it
        if kind == packets.READY and channel.child.pid:
            self._ready(channel, payload)
        elif kind == packets.DONE:
            self._link.held_until = 0
            self._link.flush()  # the host reads that while we measure
            if self._tree.awake > 1:  # while it can still be told whose its children are
                self._tree.scan()
            self.enforce(self.watchdog.end_cell(channel.child.pid))
            if not channel.child.closed:
                self._link.report(channel.id, self._finish_cell(channel))
        return not channel.child.closed

    def _born(self, channel: Channel, pid: int) -> None:
        is_known = pid in self._tree.kernels or pid in self._tree.spares
        if channel.child.closed or is_known or not self._tree.holds(pid):
            raise Refused("its kernel has ended")
        channel.child.pid = pid
        self._enrol(channel)
        self.spares.note_birth(channel)
        if self._tree.spares:  # it has inherited its original's score
            self.rank(in_haste=False)
        if not channel.parked:
            self.watchdog.note_fork(pid)

    def _ready(self, channel: Channel, payload: bytes) -> None:
        """A new kernel sends its own `Ready`, as `payload`."""
        if channel.child.closed:
            return
        payload = protocol.pack(channel.ready) if channel.ready else payload
        channel.startup_log = None
        if self.has_forked:
            self.rank(in_haste=True)
        self._link.send(protocol.CONTROL, channel.id, payload)
        self._link.flush()
        # The first cell's baseline. Beside other kernels, a cell is measured by its own process.
        may_be_next = channel.is_spare or not channel.parked
        if may_be_next and (self._starts_children or self._tree.awake == 1):
            self.watchdog.sample(rescan=self._starts_children)

    def _finish_cell(self, channel: Channel) -> protocol.Finished:
        usage = self.watchdog.cell_usage(channel.child.pid)
        with channel.private.enter():
            files = self.folders.files(channel.id).changed() if channel.requested else []
            quiet = self.folders.files(channel.id).observer.is_quiet(channel.id)
        return usage._replace(truncated=channel.finish_cell(), files=files, quiet=quiet)

    def _kill(self, channel: Channel, is_dead: bool) -> None:
        pid, tree = channel.child.pid, self._tree
        if self.channels and not channel.parked:
            tree.scan()
        if not is_dead:
            processes.kill_group(pid)
        if not (self.channels or tree.spares):
            self.kill_all()
        elif not (channel.parked and self.channels):
            others = any(not (each.parked and each.child.pid) for each in self.channels.values())
            awake = (each for each in self.channels.values() if not each.parked)
            has_own_files = all(each.private is not channel.private for each in awake)

            def is_spared(child: int) -> bool:
                if child in tree.spares or not others:
                    return child in tree.parked or child in tree.spares
                if (owner := tree.owner(child)) is None and has_own_files and tree.is_complete():
                    return not channel.private.holds_process(child)  # it has detached itself
                return owner != pid

            processes.kill_descendants(is_spared, self.stops.wait_for)

    def _clear_away(self, channel: Channel) -> None:
        setup = channel.setup
        self.guard.dismiss(channel.id)
        self.stops.go_on(channel.id)
        if channel.parked and not (setup.options.read_only or setup.mirror):
            return
        others = (each for each in self.channels.values() if each.private is channel.private)
        shared = any(each.setup.area == setup.area for each in others)
        # Unlike our own removal, this cannot be led astray by a kernel that is still running.
        with contextlib.suppress(RecursionError):
            shutil.rmtree(setup.scratch if shared else setup.area, ignore_errors=True)
        if channel.trial:
            channel.trial.mirror.remove()
        with contextlib.suppress(OSError):
            os.unlink(f"{setup.scratch}.value")
