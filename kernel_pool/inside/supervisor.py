"""The far end of a sandbox's link.

It obeys the host and waits on behalf of every kernel. It runs no cell, so it stays a clean copy of
the template, and a restart is one more fork of it. When the link closes it kills all below it.
"""

from __future__ import annotations

import os
import select
import time
from typing import Any

from . import frames, linux, processes
from .branching import confinement
from .channel import Channel
from .isolation import Isolation
from .kernels import Connection, Kernel
from .limits import Limits
from .roster import PATIENCE, Roster
from .tunnels import Tunnels
from .uplink import Uplink
from .workdir import folders
from .workdir.transfer import Copy

_REPORT_EVERY = 0.25
_MAX_UNSENT = frames.MIB  # past this the kernels' writes block until the host catches up


class Supervisor:
    def __init__(
        self,
        link: tuple[int, int],
        kernel: Kernel,
        isolation: Isolation,
        root: str,
        request: dict[str, Any],
        limits: Limits,
    ) -> None:
        """`link` has the descriptors from the host and to it, which may be one."""
        self._link = Uplink(*link)
        self._kernel, self._isolation, self._limits = kernel, isolation, limits
        self._root, self._folder = root, os.getcwd()
        self._roster = Roster(
            self._link,
            isolation,
            root,
            request,
            limits,
            self._become_kernel,
            kernel.starts_children,
        )
        self._channels, self._watchdog = self._roster.channels, self._roster.watchdog
        self._tunnels: Tunnels | None = None
        if proxy := request["proxy"]:
            self._tunnels = Tunnels(lambda payload: self._link.send(frames.TUNNEL, 0, payload))
            self._roster.on_all_ended = self._tunnels.drop_all
            isolation.proxy_port = port = self._tunnels.port
            os.environ.update({name: f"{address}:{port}" for name, address in proxy.items()})
        self._watch = processes.ChildWatch()
        self._held: dict[int, list[frames.Frame]] = {}  # for kernels that wait for another's end
        self._connected = True
        self._next_sample = self._next_report = 0.0
        self._reported: dict[str, float] = {}

    def run(self) -> None:
        linux.set_dumpable(False)
        try:
            self._roster.start({"id": 0})
            self._next_sample = time.monotonic() + self._watchdog.interval(busy=False)
            while self._connected:
                self._step()
            for channel in reversed([*self._channels.values()]):
                channel.afterwards = None
                if channel.can_exit or channel.exit_by or len(self._channels) > 1:
                    self._roster.close(channel)
            while any(channel.exit_by for channel in self._channels.values()):
                self._step()
        finally:
            for kernel in list(self._roster.files.transfers):
                self._roster.files.abandon(kernel)
            self._roster.kill_all()
            self._roster.guard.dismiss_all()

    def _step(self) -> None:
        """Wait for something to do, and do it."""
        roster, channels = self._roster, [*self._channels.values()]
        listeners = roster.listeners = [each for each in roster.listeners if each.fd is not None]
        ready = self._wait(channels)
        for listener in listeners:
            if listener.fd in ready:
                listener.serve(ready[listener.fd])
        for channel in channels:
            child = channel.child
            if not child.closed and (child.stdout in ready or child.stderr in ready):
                channel.read(stderr_too=child.stderr in ready)
        if self._watch.fd in ready:
            self._watch.clear()
            roster.reap()
        for channel in channels:
            if channel.is_distant and channel.child.socket.fileno() in ready:
                roster.hear_socket(channel)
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
                roster.end(channel, "late")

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
        for listener in self._roster.listeners:
            waits.register(listener.fd or -1, select.POLLIN)
        has_room = len(link.pending) < _MAX_UNSENT or not self._connected
        for channel in channels:
            wake = min(wake, channel.output.deadline() or wake, channel.exit_by or wake)
            _register(channel, waits, has_room)
        if self._tunnels and has_room:
            self._tunnels.register(waits)
        return self._poll(waits, now, wake)

    def _poll(self, waits: select.poll, now: float, wake: float) -> dict[int, int]:
        """It serves traced calls meanwhile. They come in bursts, and need no whole step."""
        ready, stops = dict(waits.poll(max(0.0, wake - now) * 1000)), self._roster.stops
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
        self._next_sample = now + self._watchdog.interval(busy)
        if self._channels and (busy or not self._watchdog.is_still()):
            self._roster.enforce(self._watchdog.sample(rescan=True))
        if self._roster.has_forked:
            self._roster.rank(in_haste=False)
        live = self._watchdog.live_usage()
        if now >= self._next_report and live != self._reported and not self._link.pending:
            self._next_report, self._reported = now + _REPORT_EVERY, live
            self._link.control(0, event="usage", live=live)

    def _become_kernel(self, connection: Connection) -> None:
        self._watch.close()
        self._link.disown()
        if self._tunnels:
            self._tunnels.close()
        self._limits.impose()
        if connection.order["id"]:  # another kernel may have removed them
            folders.make_private(self._root, {})
            os.chdir(self._folder)
        connection.memory_limit = self._limits.memory
        connection.trial = confinement.confine_new(connection.order, connection.requests)
        self._kernel.serve(connection, self._isolation)

    def _take(self, frame: frames.Frame) -> None:
        self._watchdog.stir()
        if frame.kind == frames.TUNNEL and self._tunnels:
            self._tunnels.from_host(frame.payload)
        elif frame.kernel in self._held:
            self._held[frame.kernel].append(frame)
        else:
            document, buffers = frames.load(frame.payload)
            channel = self._channels.get(frame.kernel)
            if frame.kind == frames.CONTROL:
                self._obey(frame.kernel, channel, document, buffers)
            elif channel and channel.forward(document, frame.payload):
                self._roster.begin_cell(channel)
                soon = time.monotonic() + self._watchdog.interval(busy=True)
                self._next_sample = min(self._next_sample, soon)

    def _obey(
        self, kernel: int, channel: Channel | None, order: dict[str, Any], buffers: list[bytes]
    ) -> None:
        op, roster = order["op"], self._roster
        if op == "start":
            roster.start(order)
        elif op == "fork":
            roster.fork(order)
        elif op == "restart":
            self._restart(channel, order)
        elif "ask" in order:
            self._answer(kernel, channel, order, buffers)
        elif op == "abandon":
            roster.files.abandon(kernel)
        elif channel is None:
            return
        elif op == "interrupt":
            if channel.requested:
                self._watchdog.let_run()
            channel.interrupt()
        elif op == "signal":
            channel.interrupt_callback()
        elif op == "kill":
            roster.end(channel, "killed")
        elif op == "close":
            roster.close(channel, order.get("patience", PATIENCE))
        elif op == "wake":
            roster.wake(channel)
        elif op == "release":
            roster.guard.release(channel.id)

    def _restart(self, old: Channel | None, order: dict[str, Any]) -> None:
        def start() -> None:
            self._roster.start(order)
            for frame in self._held.pop(order["id"]):
                self._take(frame)

        self._held[order["id"]] = []
        if old:
            old.afterwards = start
            self._roster.close(old)
        else:
            start()

    def _answer(
        self, kernel: int, channel: Channel | None, order: dict[str, Any], buffers: list[bytes]
    ) -> None:
        def answer(data: bytes, problem: str | None = None) -> None:
            self._link.control(kernel, [data], event="answer", id=order["ask"], message=problem)

        op, roster = order["op"], self._roster
        if op == "look":  # a fatal or stopping signal ends a sleep as it is sent
            fields = channel and processes.stat_fields(channel.child.pid)
            answer(b"asleep" if fields and fields[0] == b"S" else b"")
        elif op == "changed":
            answer(b"\0".join(map(os.fsencode, roster.files.changed())))
        elif op == "touched":
            paths = roster.guard.touched(kernel)
            answer(b"\0".join(map(os.fsencode, paths)), None if channel else "it has ended")
        elif op == "doings":
            answer(frames.dump(roster.guard.doings(kernel)))
        elif op == "private":
            answer(b"\0".join(map(os.fsencode, folders.list_private(self._root))))
        elif op == "observe":
            found = roster.files.observer.observe(kernel, order)
            answer(frames.dump({**found, "links": roster.links_followed(kernel)}))
        elif op == "accesses" and channel and not order.get("so_far"):
            # The kernel ends first, since that may write files too.
            channel.afterwards = lambda: answer(frames.dump(roster.accesses(kernel, afresh=False)))
            roster.close(channel, order.get("patience", PATIENCE))
        elif op == "accesses":
            answer(frames.dump(roster.accesses(kernel, afresh=bool(channel))))
        elif not order["name"] and not channel:
            answer(b"", "its kernel has ended")
        else:
            value_file = f"{channel.order['scratch']}.value" if channel else ""
            mirror = roster.guard.mirror_of(kernel)
            copy = Copy(mirror, channel.child.pid) if mirror and channel else None
            try:
                answer(roster.files.move(kernel, order, buffers[0], value_file, copy))
            except OSError as error:
                roster.files.abandon(kernel)
                answer(b"", error.strerror)


def _register(channel: Channel, waits: select.poll, with_output: bool) -> None:
    child = channel.child
    if child.requests.pending or channel.is_distant:
        writing = select.POLLOUT if child.requests.pending else 0
        waits.register(child.socket, writing | channel.is_distant * select.POLLIN)
    for fd in channel.open_pipes if with_output else ():
        waits.register(fd, select.POLLIN)
