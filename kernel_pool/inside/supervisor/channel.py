"""Passes one kernel's messages both ways, bounds its output and delivers its interrupts."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import linux, packets, protocol
from ..branching import Refused
from ..branching.descriptors import identity
from ..kernels import Connection
from ..protocol import Key
from .output import Output
from .uplink import Uplink

if TYPE_CHECKING:
    from ..branching.claims import Lock
    from ..workdir.private import PrivateFolders
    from ..workdir.snapshots import Node
    from ..workdir.trial import Trial
    from .copying import Sleeper

_LINGER = 0.004
_PARENTS_KEPT = 256
_RENEWAL = 5  # seconds, after which a kernel that a front end is using gets a new allowance
_STREAM_NAMES = ("stdout", "stderr")


class Channel:
    def __init__(
        self,
        child: Child,
        setup: protocol.Setup,
        link: Uplink,
        limit: int,
        on_packet: Callable[[Channel, int, bytes], bool],
        private: PrivateFolders,
        is_fork: bool,
    ) -> None:
        """`on_packet` gets each READY and DONE. It returns whether to pass a DONE on."""
        self.id = setup.id
        self.child = child
        self.setup = setup
        self.private = private
        self.is_fork = is_fork
        self.is_recorded = setup.options.own_record
        """The files that the kernel uses are recorded apart from those of other kernels."""
        self.parked = setup.options.park
        self.is_spare = setup.options.is_spare
        self.copied = 0
        """The bytes of shared memory and of files with no name that were copied for it."""
        self.sleeper: Sleeper | None = None
        self.ready: protocol.Ready | None = None
        """What the host is to hear of a copy, once that is parked or running."""
        self.trial: Trial | None = None
        self.origin: Channel | None = None
        """The kernel that a trial was copied from."""
        self.withheld_locks: list[Lock] = []
        """The original's exclusive locks on files that a trial can only read, until it wins."""
        self.layers: set[str] = set()
        """The filters that the kernel has, and that its forks inherit."""
        self.output = Output(limit, self._send_text, self._send_output)
        self.open_pipes = {child.stdout, child.stderr}
        self.startup_log: bytearray | None = bytearray()
        """What the kernel has printed. It is None once the kernel is ready."""
        self.cell = 0  # the tag of the latest execute request
        self.requested = False
        self.exit_by: float | None = None
        self.afterwards: Callable[[], None] | None = None
        """A function to call when the kernel has ended."""
        self.over_limit = False  # that is what ended it
        self._link, self._on_packet = link, on_packet
        self._parents: dict[int, dict[str, Any]] = {}
        self._running = self._interrupt_wanted = False
        self._small_reads = self._serial = 0
        self._renew_at: float | None = None

    @property
    def can_exit(self) -> bool:
        """Whether the kernel is idle, and may have files to flush."""
        has_run = bool(self.cell) or self.is_fork
        return has_run and not (self.requested or self.sleeper or self.startup_log is not None)

    @property
    def snapshot(self) -> Node | None:
        """The private files that a sleeping copy would wake to."""
        return self.sleeper.files.snapshot if self.sleeper and self.sleeper.files else None

    def note_left_behind(self, names: list[str]) -> None:
        if self.ready:
            unique = dict.fromkeys((*self.ready.left_behind, *names))
            self.ready = self.ready._replace(left_behind=tuple(unique)[: protocol.MAX_NAMED])

    def forward(self, message: dict[str, Any], payload: bytes) -> bool:
        """Pass a message to the kernel. Returns whether it begins a cell."""
        header = message["header"]
        tag = packets.tag_of(header["msg_id"])
        self._parents[tag] = header
        if len(self._parents) > _PARENTS_KEPT:
            del self._parents[next(old for old in self._parents if old != self.cell)]
        if begins := header["msg_type"] == "execute_request":
            self._read_stderr()
            self.output.finish(self.cell)
            self.child.feed(message["metadata"].get(Key.STDIN, "").encode())
            self.cell = tag
            self.requested = True
            self._renew_at = None
        if Key.LIVE in message["metadata"] and (begins or not self.requested):
            self._renew_at = self._renew_at or time.monotonic() + _RENEWAL
        self.child.requests.pending += protocol.encode(protocol.MESSAGE, 0, payload)
        return begins

    def interrupt(self) -> None:
        self._interrupt_wanted = self.requested
        self._deliver_interrupt()

    def interrupt_callback(self) -> None:
        if self.startup_log is None and not self._running:
            self._signal()

    def tick(self, now: float) -> None:
        self.output.tick(now)
        if self._renew_at and now >= self._renew_at:
            self._renew_at = now + _RENEWAL
            self.output.renew(self.cell)

    def read(self, stderr_too: bool) -> None:
        self._read_stdout()
        if stderr_too and not self.child.closed:
            self._read_stderr()

    def finish_cell(self) -> bool:
        """Send the rest of the cell's output. Returns whether any was cut."""
        self.requested = self._running = self._interrupt_wanted = False
        return self.output.finish(self.cell)

    def _deliver_interrupt(self) -> None:
        # An idle kernel ignores the signal, so it waits until the cell has begun.
        if self._running and self._interrupt_wanted:
            self._interrupt_wanted = False
            self._signal()

    def _signal(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGINT)

    def _drain(self, fd: int) -> bytes:
        if (data := self._link.drain(fd)) == b"":
            self.open_pipes.discard(fd)
        return data or b""

    def _read_stdout(self) -> None:
        data = self._drain(self.child.stdout)
        self._small_reads = self._small_reads + 1 if len(data) < 8192 else 0
        for kind, tag, body in self.child.packets.feed(data):
            if kind == packets.RAW:
                self._take_text(packets.STDOUT, self.cell, body)
            elif kind <= packets.STDERR:
                if kind == packets.STDERR:
                    self._read_stderr()
                self._take_text(kind, tag, body)
            elif kind <= packets.FLUSH_STDERR:
                self.output.release(kind - packets.FLUSH_STDOUT)
            else:
                self._take_payload(kind, body)
                if self.child.closed:  # it went over a limit
                    return
        if self._small_reads > 50:
            time.sleep(0.0005)  # waking us for each line would cost the writer more than writing

    def _read_stderr(self) -> None:
        if data := self._drain(self.child.stderr):
            self._take_text(packets.STDERR, self.cell, data)

    def _take_text(self, stream: int, tag: int, data: bytes) -> None:
        if self.startup_log is None:
            self.output.text(stream, tag, data)
        else:
            self.startup_log += data
            del self.startup_log[:-4096]

    def _take_payload(self, kind: int, payload: bytes) -> None:
        if kind in (packets.READY, packets.OUTPUT, packets.DONE):
            self._read_stderr()  # what was written there first must not fall behind
        if kind == packets.READY:
            if self.startup_log is not None:
                self._on_packet(self, kind, payload)
        elif kind == packets.OUTPUT:
            self.output.message(payload)
        else:
            self.output.flush()
            if kind == packets.STARTED:
                self._running = self.requested
                self._small_reads = 0
                if not self._renew_at:  # a Jupyter server can pass on the echo meanwhile
                    self._link.held_until = time.monotonic() + _LINGER
                self._deliver_interrupt()
            if payload and (kind != packets.DONE or self._on_packet(self, kind, payload)):
                self._link.send(protocol.MESSAGE, self.id, payload)

    def _send_output(self, payload: bytes) -> None:
        self._link.send(protocol.OUTPUT, self.id, payload)

    def _send_text(self, stream: int, tag: int, text: str) -> None:
        self._serial += 1
        message = {
            "channel": "iopub",
            "header": {"msg_id": f"stream-{self._serial}", "msg_type": "stream"},
            "parent_header": self._parents.get(tag, {}),
            "metadata": {},
            "content": {"name": _STREAM_NAMES[stream], "text": text},
        }
        self._send_output(protocol.join(protocol.dump(message)))


class Child:
    """The socket and pipes to one kernel's process, which `start` or a fork makes."""

    def __init__(self, limit: int, mark: bytes | None = None) -> None:
        self.mark = mark or packets.new_mark()
        self.pid = 0
        self._limit = limit
        self.socket, their_socket = socket.socketpair()
        their_socket.setblocking(False)
        theirs = their_socket.detach()
        self.stdout, their_stdout = os.pipe()
        self.stderr, their_stderr = os.pipe()
        # A file, not a pipe: every reader in the sandbox finds the cell's input and then its end.
        self._stdin = linux.memory_file("stdin")
        self._fed = self.closed = False
        self._ends_to_give = [theirs, os.dup(self._stdin), their_stdout, their_stderr]
        self.ends = [*map(identity, self._ends_to_give)]
        """The identities of the kernel's ends: its socket, and its descriptors 0, 1 and 2."""
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        self.requests = protocol.Outbox(self.socket.fileno())
        self.packets = packets.Reader(self.mark, limit + protocol.MAX_REQUEST)

    def start(self, setup: protocol.Setup, serve: Callable[[Connection], None]) -> None:
        """Fork a process that calls `serve` with its standard streams leading to us."""
        ends = self.take_their_ends()
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self._serve(setup, serve, *ends)
        finally:
            for fd in ends:
                os.close(fd)

    def take_their_ends(self) -> list[int]:
        """The descriptors of `ends`, which the caller must close."""
        ends, self._ends_to_give = self._ends_to_give, []
        return ends

    def hold(self, order: protocol.Hold, control: int) -> None:
        if not self.closed:
            self.requests.flush()
        if self.closed or self.requests.pending:
            raise Refused("its kernel has stopped reading")
        socket.send_fds(self.socket, [protocol.control(order)], [control])

    def tell(self, order: protocol.Leave) -> None:
        self.requests.pending += protocol.control(order)
        self.requests.flush()

    def feed(self, data: bytes) -> None:
        """Make `data` the whole of the kernel's standard input."""
        if data or self._fed:
            with contextlib.suppress(OSError):  # a cell can seal the file against its own input
                os.ftruncate(self._stdin, 0)
                os.pwrite(self._stdin, data, 0)
                os.lseek(self._stdin, 0, os.SEEK_SET)
        self._fed = bool(data)

    def ask_to_exit(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.closed = True
        self.socket.close()
        for fd in (self.stdout, self.stderr, self._stdin, *self.take_their_ends()):
            os.close(fd)

    def _serve(
        self,
        setup: protocol.Setup,
        serve: Callable[[Connection], None],
        requests: int,
        *streams: int,
    ) -> None:
        try:
            os.setsid()
            linux.set_dumpable(True)
            for number, fd in enumerate(streams):
                os.dup2(fd, number)
            self.close()
            stdin, stdout, stderr = streams
            os.close(stdin)
            os.close(stderr)
            gc.enable()
            writer = packets.Writer(stdout, self.mark)
            serve(Connection(socket.socket(fileno=requests), writer, self._limit, setup))
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
