"""The supervisor's main loop, at the far end of a sandbox's link.

It obeys the host and waits on behalf of every kernel. It runs no cell, so it stays a clean copy of
the template, and a restart is one more fork of it. When the link closes it kills all below it.
"""

from __future__ import annotations

import errno
import os
import resource
import select
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from .. import linux, processes, protocol
from ..branching import Refused, forking
from ..isolation import Isolation
from ..kernels import Connection, Kernel
from ..workdir import folders, transfer
from ..workdir.reach import Reach, TrialReach
from .channel import Channel
from .kernel_table import KernelTable
from .limits import Limits
from .uplink import Tunnels, Uplink

_MAX_TOUCHED = 10_000
_REPORT_EVERY = 0.25
_ABOUT_A_COPY = (
    protocol.CheckFiles,
    protocol.TakeLocks,
    protocol.ListChanges,
    protocol.KeepChanges,
    protocol.SetAside,
    protocol.RewindTrial,
)
_MAX_UNSENT = protocol.MIB  # past this the kernels' writes block until the host catches up


class Supervisor:
    def __init__(
        self,
        link: tuple[int, int],
        kernel: Kernel,
        isolation: Isolation,
        root: str,
        plan: protocol.SessionPlan,
        limits: Limits,
    ) -> None:
        """`link` has the descriptors from the host and to it, which may be one."""
        self._link = Uplink(*link)
        self._kernel, self._isolation, self._limits = kernel, isolation, limits
        self._folder = os.getcwd()
        self._table = KernelTable(
            self._link,
            isolation,
            root,
            plan,
            limits,
            self._become_kernel,
            kernel,
        )
        self._channels, self._watchdog = self._table.channels, self._table.watchdog
        self._tunnels: Tunnels | None = None
        if proxy := plan.proxy:
            self._tunnels = Tunnels(lambda payload: self._link.send(protocol.TUNNEL, 0, payload))
            self._table.on_all_ended = self._tunnels.drop_all
            isolation.proxy_port = port = self._tunnels.port
            os.environ.update({name: f"{address}:{port}" for name, address in proxy.items()})
        self._watch = processes.ChildWatch()
        self._held: dict[int, list[protocol.Frame]] = {}  # for kernels that wait for another's end
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._connected = True
        self._next_sample = self._next_report = 0.0
        self._reported: protocol.Live | None = None

    def run(self) -> None:
        linux.set_dumpable(False)
        # For a fork, it borrows all that the kernel has open, and opens each again.
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._open_files[1], self._open_files[1]))
        try:
            self._table.start(protocol.Start(0))
            self._next_sample = time.monotonic() + self._watchdog.interval(busy=False)
            while self._connected:
                self._step()
            for channel in reversed([*self._channels.values()]):
                channel.afterwards = None
                if channel.can_exit or channel.exit_by or len(self._channels) > 1:
                    self._table.close(channel)
            while any(channel.exit_by for channel in self._channels.values()):
                self._step()
        finally:
            for kernel in self._table.folders.transferring():
                self._table.folders.abandon_transfer(kernel)
            self._table.kill_all()
            self._table.dismiss_trials()

    def _step(self) -> None:
        """Wait for something to do, and do it."""
        table, channels = self._table, [*self._channels.values()]
        listeners = table.listeners = [each for each in table.listeners if each.fd is not None]
        ready = self._wait(channels)
        for listener in listeners:
            if listener.fd in ready:
                listener.serve(ready[listener.fd])
        self._hear_kernels(channels, ready)
        if self._tunnels:
            self._tunnels.step(ready)
        if self._connected and ready.get(self._link.from_host, 0) & ~select.POLLOUT:
            received = self._link.receive()
            self._connected = received is not None
            for frame in received or ():
                self._take(frame)
        now = time.monotonic()
        if now >= self._next_sample:
            self._sample(now)
        for channel in [*self._channels.values()]:
            channel.tick(now)
            channel.child.requests.flush()
            if channel.exit_by and now >= channel.exit_by:
                table.end(channel, "late")

    def _hear_kernels(self, channels: list[Channel], ready: dict[int, int]) -> None:
        for channel in channels:
            child = channel.child
            if not child.closed and (child.stdout in ready or child.stderr in ready):
                channel.read(stderr_too=child.stderr in ready)
        if self._watch.fd in ready:
            self._watch.clear()
            self._table.reap()
        self._table.tasks.step(ready)

    def _wait(self, channels: list[Channel]) -> dict[int, int]:
        link, waits, now = self._link, select.poll(), time.monotonic()
        wake = self._next_sample
        if lingering := now < link.held_until:
            wake = min(wake, link.held_until)
        else:
            link.flush()
        waits.register(self._watch.fd, select.POLLIN)
        if self._connected:
            waits.register(link.from_host, select.POLLIN)
        if link.pending and not lingering:
            both = self._connected and link.fd == link.from_host
            waits.register(link.fd, select.POLLOUT | both * select.POLLIN)
        for listener in self._table.listeners:
            waits.register(listener.fd or -1, select.POLLIN)
        if self._table.tasks.register(waits):
            wake = now
        has_room = len(link.pending) < _MAX_UNSENT or not self._connected
        for channel in channels:
            wake = min(wake, channel.output.deadline() or wake, channel.exit_by or wake)
            _register(channel, waits, has_room)
        if self._tunnels and has_room:
            self._tunnels.register(waits)
        return self._poll(waits, now, wake)

    def _poll(self, waits: select.poll, now: float, wake: float) -> dict[int, int]:
        """Wait, and serve traced calls meanwhile. They come in bursts, and need no whole step."""
        ready, stops = dict(waits.poll(max(0.0, wake - now) * 1000)), self._table.stops
        while stops.kernel_of and [*ready] == [self._watch.fd] and now < wake:
            self._watch.clear()
            stops.serve()
            if stops.ended:
                return ready | dict(waits.poll(0))
            now = time.monotonic()
            ready = dict(waits.poll(max(0.0, wake - now) * 1000))
        return ready

    def _sample(self, now: float) -> None:
        busy = any(channel.requested for channel in self._channels.values())
        if stirred := bool(self._channels) and (busy or not self._watchdog.is_still()):
            self._table.enforce(self._watchdog.sample(rescan=True))
        if self._table.has_forked:
            self._table.spares.review(stirred=stirred)
            self._table.rank(in_haste=False)
        self._next_sample = now + self._interval(busy)
        live = self._watchdog.live_usage()
        if now >= self._next_report and live != self._reported and not self._link.pending:
            self._next_report, self._reported = now + _REPORT_EVERY, live
            self._link.report(0, live)

    def _interval(self, busy: bool) -> float:
        usual = self._watchdog.interval(busy)
        return min(usual, self._table.spares.interval()) if busy else usual

    def _become_kernel(self, connection: Connection, control: int | None) -> None:
        """With `control`, the kernel is to be held, so that it can be traced or confined."""
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        self._watch.close()
        self._link.disown()
        if self._tunnels:
            self._tunnels.close()
        self._limits.impose()
        self._isolation.leave_supervisor()
        if connection.setup.id:
            folder = os.path.join(self._folder, connection.setup.subfolder)
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chdir(folder)
        connection.memory_limit = self._limits.memory
        if control is not None:
            forking.be_confined(control)
        self._kernel.serve(connection, self._isolation)

    def _take(self, frame: protocol.Frame) -> None:
        self._watchdog.stir()
        if frame.kind == protocol.TUNNEL and self._tunnels:
            self._tunnels.from_host(frame.payload)
        elif frame.kernel in self._held:
            self._held[frame.kernel].append(frame)
        else:
            self._pass_on(frame, self._table.find(frame.kernel))

    def _pass_on(self, frame: protocol.Frame, channel: Channel | None) -> None:
        if frame.kind == protocol.CONTROL:
            order, number = protocol.unpack(frame.payload)
            if number is None:
                self._obey(frame.kernel, channel, order)
            else:
                with self._table.folders.of(frame.kernel).enter():
                    self._answer(frame.kernel, channel, order, number)
        elif channel and channel.forward(protocol.load(frame.payload)[0], frame.payload):
            self._table.begin_cell(channel)
            soon = time.monotonic() + self._interval(busy=True)
            self._next_sample = min(self._next_sample, soon)

    def _obey(self, kernel: int, channel: Channel | None, order: protocol.Order) -> None:
        table = self._table
        if isinstance(order, protocol.Start):
            table.start(order)
        elif isinstance(order, protocol.Fork):
            table.fork(order)
        elif isinstance(order, protocol.Restart):
            self._restart(channel, order.successor)
        elif isinstance(order, protocol.AbandonFile):
            table.folders.abandon_transfer(kernel)
        elif isinstance(order, protocol.DropFolders):
            table.drop_folders(order.number)
        elif channel is None:
            if isinstance(order, protocol.Kill):
                table.drop_saved_files(kernel)
        elif isinstance(order, protocol.Interrupt) and order.callback:
            channel.interrupt_callback()
        elif isinstance(order, protocol.Interrupt):
            if channel.requested:
                self._watchdog.let_run()
            channel.interrupt()
        elif isinstance(order, protocol.Kill) or channel.is_spare:  # which is never woken
            table.end(channel, "killed")
        elif isinstance(order, protocol.Close):
            table.close(channel, order.patience)
        elif isinstance(order, protocol.Wake):
            table.wake(channel)

    def _restart(self, old: Channel | None, successor: protocol.Start) -> None:
        def start() -> None:
            self._table.start(successor)
            for frame in self._held.pop(successor.id):
                self._take(frame)

        self._held[successor.id] = []
        if old:
            old.afterwards = start
            self._table.close(old)
        else:
            start()

    def _answer(
        self, kernel: int, channel: Channel | None, question: protocol.Question, number: int
    ) -> None:
        def answer(data: bytes, problem: str | None = None) -> None:
            self._link.report(kernel, protocol.Answer(number, problem, data))

        table = self._table
        if isinstance(question, protocol.Ping):  # a fatal or stopping signal ends a sleep at once
            fields = channel and processes.stat_fields(channel.child.pid)
            answer(protocol.ASLEEP if fields and fields[0] == b"S" else b"")
        elif isinstance(question, protocol.OwnMemory):
            answer(b"%d" % table.spares.own_memory(kernel))
        elif isinstance(question, protocol.ListChanged):
            answer(_joined(table.folders.files(kernel).changed()))
        elif isinstance(question, protocol.ListTouched):
            touched = channel.trial.mirror.touched if channel and channel.trial else ()
            answer(_joined(sorted(touched)[:_MAX_TOUCHED]), None if channel else "it has ended")
        elif isinstance(question, _ABOUT_A_COPY):
            task = _answer_later(self._work_on_copy(channel, question), answer)
            table.tasks.start(task, table.folders.of(kernel).enter)
        elif isinstance(question, (protocol.SaveFiles, protocol.RestoreFiles, protocol.NoteFiles)):
            task = _answer_later(table.work_on_files(kernel, question), answer)
            table.tasks.start(task, table.folders.branches.first.enter)
        elif isinstance(question, (protocol.ListFiles, protocol.RemoveFile)):
            task = self._list_or_remove(kernel, channel, question, answer)
            table.tasks.start(task, table.folders.of(kernel).enter)
        elif isinstance(question, protocol.ListPrivate):
            answer(_joined(folders.list_private(table.folders.of(kernel).root)))
        elif isinstance(question, protocol.Observe):
            found = table.folders.files(kernel).observer.observe(kernel, question)
            answer(protocol.dump(found._replace(links=table.links_followed(kernel))))
        elif not isinstance(question, protocol.ListAccesses):
            answer(*self._move_file(kernel, channel, question))
        elif channel and not question.so_far:
            # The kernel ends first, since that may write files too.
            channel.afterwards = lambda: answer(protocol.dump(table.accesses(kernel, afresh=False)))
            table.close(channel)
        else:
            answer(protocol.dump(table.accesses(kernel, bool(channel), question.again)))

    async def _work_on_copy(self, channel: Channel | None, question: protocol.Question) -> bytes:
        forks = self._table.forks
        if not channel:
            raise Refused("its kernel has ended")
        if isinstance(question, protocol.CheckFiles):
            forks.check_files(channel)
        elif isinstance(question, protocol.TakeLocks):
            await forks.take_locks(channel, self._channels.get(question.replaced))
        elif isinstance(question, protocol.KeepChanges):
            await forks.keep(channel, self._runs_cells(channel.child.pid))
        elif isinstance(question, protocol.SetAside):
            await forks.set_aside(channel, question.folder)
        elif isinstance(question, protocol.RewindTrial):
            notes = self._table.folders.notes
            await forks.rewind(channel, None if question.note is None else notes[question.note])
        elif isinstance(question, protocol.ListChanges):
            runs_cells = self._runs_cells(channel.child.pid)
            return protocol.dump(await forks.list_changes(channel, runs_cells, question.is_adopted))
        return b""

    def _move_file(
        self, kernel: int, channel: Channel | None, order: protocol.ReadFile | protocol.WriteFile
    ) -> tuple[bytes, str | None]:
        """Returns the answer's data and its problem."""
        if not order.name and not channel:
            return b"", "its kernel has ended"
        value_file = f"{channel.setup.scratch}.value" if channel else ""
        if isinstance(order, protocol.WriteFile) and self._watchdog.spare_files:
            self._table.spares.free_files()
        files = self._table.folders.files(kernel)
        try:
            reach = self._reach(kernel, channel) if order.name and order.first else None
            if isinstance(order, protocol.ReadFile):
                return files.read(kernel, order, reach, value_file), None
            room = self._watchdog.room_for_files
            return files.write(kernel, order, reach, value_file, room), None
        except (OSError, ValueError, RecursionError) as error:
            files.abandon(kernel)
            return b"", _problem(error)

    async def _list_or_remove(
        self,
        kernel: int,
        channel: Channel | None,
        question: protocol.ListFiles | protocol.RemoveFile,
        answer: Callable[..., None],
    ) -> None:
        try:
            if isinstance(question, protocol.ListFiles):
                answer(await transfer.listing(self._reach(kernel, channel), question))
            else:
                files = self._table.folders.files(kernel)
                answer(await files.remove(self._reach(kernel, channel), question.name))
        except (OSError, ValueError, RecursionError) as error:
            answer(b"", _problem(error))

    def _reach(self, kernel: int, channel: Channel | None) -> Reach:
        table = self._table.folders
        area = channel.setup.area if channel and channel.setup.options.read_only else ""
        first, granted = table.branches.first, table.rules
        parts = table.of(kernel), first, granted, table.files(kernel).folder, area
        if not (channel and (trial := channel.trial)):
            return Reach(*parts)
        reach, folder = TrialReach(*parts), trial.folder_of(self._runs_cells(channel.child.pid))
        reach.enter(trial.mirror, folder, trial.is_traced)
        return reach

    def _runs_cells(self, kernel: int) -> int:
        """The process whose current folder a cell can change: the kernel, or its first child."""
        children = processes.children(kernel) if self._kernel.starts_children else []
        return min(children, default=kernel)


async def _answer_later(work: Coroutine[Any, Any, bytes], answer: Callable[..., None]) -> None:
    try:
        answer(await work)
    except Exception as error:  # a kernel can answer anything
        answer(b"", forking.reason(error))


def _problem(error: Exception) -> str:
    if not isinstance(error, OSError):
        return "its path is not valid, or is too long; give another"
    return transfer.NO_ROOM if error.errno == errno.ENOSPC else error.strerror or str(error)


def _joined(paths: Iterable[str]) -> bytes:
    return b"\0".join(map(os.fsencode, paths))


def _register(channel: Channel, waits: select.poll, with_output: bool) -> None:
    child = channel.child
    if child.requests.pending:
        waits.register(child.socket, select.POLLOUT)
    for fd in channel.open_pipes if with_output else ():
        waits.register(fd, select.POLLIN)
