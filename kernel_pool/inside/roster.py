"""The kernels of one sandbox: how each starts, forks and ends."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from . import frames, linux, notices, packets, processes, stops, tracer, victims
from .census import Census
from .channel import Channel
from .child import Child
from .isolation import Isolation
from .kernels import Connection
from .limits import Limits
from .links import Links
from .record import Record
from .uplink import Uplink
from .watchdog import Watchdog
from .workdir.guard import Guard
from .workdir.transfer import Files

PATIENCE = 2.0  # seconds for exit handlers and open files, unless the host names another time
_MOST_BETWEEN_SAMPLES = 512 * frames.MIB


class Roster:
    def __init__(
        self,
        link: Uplink,
        isolation: Isolation,
        root: str,
        request: dict[str, Any],
        limits: Limits,
        become_kernel: Callable[[Connection], None],
        starts_children: bool,
    ) -> None:
        self._starts_children = starts_children
        self.channels: dict[int, Channel] = {}
        self.has_forked = False
        self.files = Files(os.getcwd(), watched=not request["folder"])
        self._census = Census(lambda: not all(each.child.pid for each in self.channels.values()))
        self.watchdog = Watchdog(limits, root, isolation.in_memory(root), self._census)
        self.guard = Guard()
        self.stops = stops.Stops(self._decide, self.guard.adjust)
        self._watch: dict[str, Any] | None = request.get("watch")  # for every kernel
        self._tracer: tracer.Tracer | None = None
        if self._watch:
            self._tracer = tracer.Tracer(self._watch)
            self._tracer.links = Links(self._watch, root)
        self._denial = stops.denial(isolation.plan)
        self.listeners: list[notices.Listener] = []
        self.on_all_ended: Callable[[], None] = lambda: None
        self._link, self._root, self._become_kernel = link, root, become_kernel
        self._limit: int = request["output"]
        self._owns_all_pids = os.getpid() == 1 and not isolation.folders_on_host
        self._ranks = victims.Ranks(self._census, link) if "memory" in limits.hard else None

    def start(self, order: dict[str, Any]) -> None:
        """A new kernel, forked from this process."""
        if plan := order.get("trace") or self._watch:
            order["watched"] = True
            self._tracer = self._tracer or tracer.Tracer(plan)
            if order.get("trace"):
                self._tracer.records[order["id"]] = Record(plan)
        order["beside"] = bool(self.channels)
        self.has_forked |= order["beside"]
        if not self.channels:
            self.watchdog.forget_kills()

        def serve(connection: Connection) -> None:
            for other in self.channels.values():
                other.child.close()
            for listener in self.listeners:
                listener.close()
            for transfer in self.files.transfers.values():
                os.close(transfer.fd)
            if self._denial:
                linux.load_seccomp(self._denial)
            if plan:
                tracer.attach(plan, connection.requests)
            connection.order = order
            self._become_kernel(connection)

        if channel := self._open(order, None, lambda child: child.start(serve)):
            self._enrol(channel)
            self.watchdog.begin_cell(channel.child.pid)

    def fork(self, order: dict[str, Any]) -> None:
        """A copy of the kernel `order["parent"]`, forked by that kernel."""
        if not (parent := self.channels.get(order["parent"])):
            self._refuse(order["id"], "its kernel has ended")
            return
        self.has_forked = True
        if self._tracer and (record := self._tracer.records.get(parent.id)):
            if order.get("trial"):  # what led to it, such as a model's answer, is not on record
                record.doubt = "it tries code on a fork, as %fix and %%ask do"
            is_own = order.get("own_record")
            self._tracer.records[order["id"]] = record.successor() if is_own else record
        if not order.get("brief"):  # from now on, an orphan could be either kernel's
            self._census.scan()
            self._census.note_owners()
        self._open(order, parent.child.mark, lambda child: child.branch_from(parent.child, order))

    def wake(self, channel: Channel) -> None:
        channel.parked, channel.startup_log = False, bytearray()
        self._census.parked.discard(channel.child.pid)
        self.watchdog.note_fork(channel.child.pid)
        channel.child.tell({"op": "wake"})

    def begin_cell(self, channel: Channel) -> None:
        self.watchdog.begin_cell(channel.child.pid)
        if self.has_forked:
            self.rank(in_haste=True)

    def rank(self, *, in_haste: bool) -> None:
        """Far from the limit, it can wait for the next sample."""
        if self._ranks and not (in_haste and self.watchdog.memory_left() > _MOST_BETWEEN_SAMPLES):
            self._ranks.update([each for each in self.channels.values() if each.child.pid])

    def hear_socket(self, channel: Channel) -> None:
        """For a kernel that is starting or parked, which may not be our own child."""
        if not channel.child.pid:  # it has told that first
            channel.read(stderr_too=False)
        if channel.child.closed:
            return
        try:
            data, fds, _, _ = socket.recv_fds(channel.child.socket, 1, 1)
        except BlockingIOError:
            return
        except OSError:
            data, fds = b"", []
        for fd in fds:
            if data == notices.LISTEN:
                self.listeners.append(self._listen(fd, channel.id))
            elif not self.stops.seize(channel.child.pid, channel.id, fd) and self._tracer:
                self._tracer.give_up(channel.id)
        if not data:
            self.end(
                channel, "memory" if channel.parked and self.watchdog.out_of_memory() else None
            )

    def reap(self) -> None:
        self.stops.serve()
        while self.stops.ended:
            pid, returncode = self.stops.ended.pop(0)
            for channel in [each for each in self.channels.values() if each.child.pid == pid]:
                cause = "killed" if channel.exit_by else None
                self.end(channel, "memory" if self.watchdog.out_of_memory() else cause, returncode)

    def accesses(self, kernel: int, afresh: bool) -> dict[str, Any]:
        """The report of a kernel's record. With `afresh` it gets a new one, and else none."""
        records = self._tracer.records if self._tracer else {}
        if not (record := records.pop(kernel, None)):
            return {"doubt": "its kernel ended", "paths": {}}
        if afresh:
            records[kernel] = record.successor()
        return record.report()

    def links_followed(self, kernel: int) -> list[tuple[str, str, bool]] | None:
        """See `Links.take`. None if they are not being watched."""
        links = self._tracer.links if self._tracer else None
        return links.take(kernel) if links else None

    def enforce(self, exceeded: str | None) -> None:
        if exceeded and (victim := victims.choose(self.channels.values(), self.watchdog)):
            self.end(victim, exceeded)

    def close(self, channel: Channel, patience: float | None = PATIENCE) -> None:
        """End a kernel, after `patience` seconds for its exit handlers if it can run them.

        None is no limit. A second call can only shorten the time.
        """
        exit_by = math.inf if patience is None else time.monotonic() + patience
        if channel.exit_by:
            channel.exit_by = min(channel.exit_by, exit_by)
            return
        if not channel.can_exit:
            self.end(channel, "killed")
            return
        channel.exit_by = exit_by
        is_a_run = channel.order.get("trace") or channel.order.get("own_record")
        if not is_a_run and any(not (c.parked or c.exit_by) for c in self.channels.values()):
            channel.child.tell({"op": "leave"})
        if patience is not None and patience <= PATIENCE:  # a longer time is spent as a cell's is
            self.watchdog.let_run()
        channel.child.ask_to_exit()

    def end(self, channel: Channel, cause: str | None, returncode: int | None = None) -> None:
        """Kill what is left of a kernel, then send its last output and how it ended."""
        child = channel.child
        if self.channels.pop(channel.id, None) is None:
            return
        if child.pid:
            self._kill(channel, is_dead=returncode is not None)
        self._census.remove(child.pid)
        self.files.observer.forget(channel.id)
        channel.over_limit = cause not in (None, "killed", "late")
        channel.read(stderr_too=True)
        child.close()
        self._clear_away(channel)
        if not self._census.awake:
            self.on_all_ended()
        log = bytes(channel.startup_log or b"").decode(errors="replace")
        removed = self.watchdog.make_room(cause)[:100]
        if cause == "memory":
            self.watchdog.forget_kills()
        summary = {**self._finish_cell(channel), "removed": removed, "log": log}
        self._link.control(
            channel.id, event="exited", returncode=returncode, cause=cause, **summary
        )
        if channel.afterwards:
            channel.afterwards()

    def kill_all(self) -> None:
        if self._owns_all_pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)
        processes.kill_descendants(wait=self.stops.wait_for)

    def _decide(self, kernel: int, thread: int, call: int, arguments: list[int], tag: int) -> int:
        if self._tracer:
            self._tracer.see(kernel, thread, call, arguments)
        return self.guard.decide(kernel, thread, call, arguments) if tag == stops.TO_GUARD else 0

    def _listen(self, fd: int, first: int) -> notices.Listener:
        """`first` is the kernel that loaded the filter, which its forks inherit."""

        def decide(thread: int, call: int, arguments: list[int]) -> int:
            pid = self._census.owner(thread)
            owners = (each.id for each in self.channels.values() if each.child.pid == pid)
            return self.guard.decide(next(owners, first), thread, call, arguments)

        return notices.Listener(fd, decide)

    def _open(
        self, order: dict[str, Any], mark: bytes | None, make: Callable[[Child], None]
    ) -> Channel | None:
        """It fills in the order's folders. A read-only kernel may write only in its `area`."""
        area = f"read-only-{order['read_only']}" if order.get("read_only") else "scratch"
        order.update(area=f"{self._root}/{area}", scratch=f"{self._root}/{area}/{order['id']}")
        if order.get("trial"):
            order["mirror"] = f"{self._root}/trial-{os.urandom(4).hex()}"
        child = None
        try:
            child = Child(self._limit, mark)
            make(child)
        except OSError as error:
            if child:
                child.close()
            self._refuse(order["id"], error.strerror or str(error))
            return None
        self.channels[order["id"]] = Channel(child, order, self._link, self._limit, self._on_packet)
        return self.channels[order["id"]]

    def _refuse(self, kernel: int, reason: str) -> None:
        usage = {**self.watchdog.cell_usage(0), "live": self.watchdog.live_usage()}
        summary = {"truncated": False, "files": [], "removed": [], **usage}
        self._link.control(kernel, event="exited", returncode=1, cause=None, log=reason, **summary)

    def _enrol(self, channel: Channel) -> None:
        pid, order = channel.child.pid, channel.order
        self._census.add(pid)
        if channel.parked:
            self._census.parked.add(pid)
        if pid in self.stops.kernel_of:  # a fork of one that is traced
            self.stops.kernel_of[pid] = channel.id
        if order.get("trial"):
            own = [order["mirror"], order["scratch"], f"{order['scratch']}.value"]
            self.guard.admit(channel.id, own)

    def _on_packet(self, channel: Channel, kind: int, payload: bytes) -> bool:
        if channel.id not in self.channels:
            return not channel.over_limit  # the cell that passed the limit must tell of it
        if kind == packets.BORN:
            self._born(channel, int(payload) if payload[:9].isdigit() and len(payload) < 9 else 0)
        elif kind == packets.READY and channel.child.pid:
            self._ready(channel, payload)
        elif kind == packets.DONE:
            self._link.held_until = 0
            self._link.flush()  # the host reads that while we measure
            if self._census.awake > 1:  # while it can still be told whose its children are
                self._census.scan()
            self.enforce(self.watchdog.end_cell(channel.child.pid))
            if not channel.child.closed:
                self._link.control(channel.id, event="finished", **self._finish_cell(channel))
        return not channel.child.closed

    def _born(self, channel: Channel, pid: int) -> None:
        if channel.child.pid or pid in self._census.kernels or not self._census.holds(pid):
            self.end(channel, None)
            return
        channel.child.pid = pid
        self._enrol(channel)
        if not channel.parked:
            self.watchdog.note_fork(pid)

    def _ready(self, channel: Channel, payload: bytes) -> None:
        if channel.order.get("trial"):
            self.hear_socket(channel)
        if channel.child.closed:
            return
        channel.startup_log = None
        if self.has_forked:
            self.rank(in_haste=True)
        self._link.send(frames.CONTROL, channel.id, payload)
        self._link.flush()
        if not channel.parked:
            self.watchdog.sample(rescan=self._starts_children)  # the first cell's baseline

    def _finish_cell(self, channel: Channel) -> dict[str, Any]:
        usage = {**self.watchdog.cell_usage(channel.child.pid), "live": self.watchdog.live_usage()}
        files = [] if channel.parked else self.files.changed()
        quiet = self.files.observer.is_quiet(channel.id)
        return {"truncated": channel.finish_cell(), "files": files, "quiet": quiet, **usage}

    def _kill(self, channel: Channel, is_dead: bool) -> None:
        pid, census = channel.child.pid, self._census
        if self.channels and not channel.parked:
            census.scan()
        if not is_dead:
            processes.kill_group(pid)
        if not self.channels:
            self.kill_all()
        elif not channel.parked:
            others = any(not (each.parked and each.child.pid) for each in self.channels.values())
            processes.kill_descendants(
                lambda child: census.owner(child) != pid if others else child in census.parked,
                self.stops.wait_for,
            )

    def _clear_away(self, channel: Channel) -> None:
        order = channel.order
        self.guard.dismiss(channel.id)
        if channel.parked and not order.get("read_only"):
            return
        shared = any(each.order["area"] == order["area"] for each in self.channels.values())
        # Unlike our own removal, this cannot be led astray by a kernel that is still running.
        for path in (order["scratch"] if shared else order["area"], order.get("mirror")):
            if path and os.path.lexists(path):
                with contextlib.suppress(RecursionError):
                    shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(f"{order['scratch']}.value")
