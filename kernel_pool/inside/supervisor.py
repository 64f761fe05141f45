"""The far end of a session's link.

It starts the kernel, passes messages both ways, bounds the output, delivers interrupts and says
how the kernel ended. It runs no cell, so it stays a clean copy of the template, and a restart is
one more fork of it. When the link closes it kills everything below it.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import signal
import time
from collections.abc import Sequence
from typing import Any

from . import folders, frames, linux, packets, processes
from .child import Child
from .files import Files
from .isolation import Isolation
from .kernels import Connection, Kernel
from .limits import Limits
from .output import Output
from .tracer import Tracer
from .tunnels import Tunnels
from .watchdog import Watchdog

_REPORT_EVERY = 0.25
_LINGER = 0.004  # a quick cell's messages reach the host together, so that it wakes once
_EXIT_GRACE = 2.0  # for atexit handlers and open files
_MAX_UNSENT = frames.MIB  # past this the kernel's writes block until the host catches up
_PARENTS_KEPT = 256
_STREAM_NAMES = ("stdout", "stderr")


def report_failure(link: int, problem: object) -> None:
    """Tell the host why it has no supervisor."""
    payload = frames.join(frames.dump({"event": "failed", "message": str(problem)}))
    with contextlib.suppress(OSError):
        os.write(link, frames.encode(frames.CONTROL, 0, payload))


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
        self._from_host = link[0]
        os.set_blocking(link[0], False)
        self._link = frames.Outbox(link[1])
        self._decoder = frames.Decoder(frames.MAX_REQUEST)
        self._kernel = kernel
        self._isolation = isolation
        self._limit: int = request["output"]
        self._output = Output(self._limit, self._send_text, self._send_output)
        self._root, self._folder, self._limits = root, os.getcwd(), limits
        self._files = Files(self._folder, watched=not request["folder"])
        self._watchdog = Watchdog(limits, root, isolation.in_memory(root))
        self._tunnels: Tunnels | None = None
        if proxy := request["proxy"]:
            self._tunnels = Tunnels(lambda payload: self._send(frames.TUNNEL, payload))
            isolation.proxy_port = port = self._tunnels.port
            os.environ.update({name: f"{address}:{port}" for name, address in proxy.items()})
        self._watch = processes.ChildWatch()
        # As large as a pipe can be, and private: shared, a kernel could write to it.
        self._scratch = mmap.mmap(-1, frames.MIB, flags=mmap.MAP_PRIVATE)
        self._child: Child | None = None
        self._tracer: Tracer | None = None
        self._id = 0
        self._startup_log: bytearray | None = None
        self._open_pipes: set[int] = set()
        self._parents: dict[int, dict[str, Any]] = {}
        self._cell = 0  # the tag of the latest execute request
        self._requested = self._running = self._interrupt_wanted = False
        self._over_limit = False  # that is what ended the last kernel
        self._small_reads = 0
        self._next_sample = self._next_report = self._linger_until = 0.0
        self._reported: dict[str, float] = {}
        self._serial = 0

    def run(self) -> None:
        linux.set_dumpable(False)
        try:
            self._start(0)
            while self._step():
                pass
            self._let_exit()
        finally:
            self._files.abandon()
            self._kill_all()

    def _step(self) -> bool:
        """Wait for something to do and do it. False when the host has closed the link."""
        child, link = self._child, self._link
        waits = select.poll()
        waits.register(self._watch.fd, select.POLLIN)
        now = time.monotonic()
        wake = min(self._next_sample, self._output.deadline() or self._next_sample)
        lingering = self._running and now < self._linger_until
        if lingering:
            wake = min(wake, self._linger_until)
        else:
            link.flush()
        blocked = link.pending and not lingering
        waits.register(self._from_host, select.POLLIN)
        if blocked:
            waits.register(link.fd, select.POLLOUT | (link.fd == self._from_host) * select.POLLIN)
        if child and child.requests.pending:
            waits.register(child.requests.fd, select.POLLOUT)
        tracer = self._listen_for_calls(waits)
        if len(link.pending) < _MAX_UNSENT:
            for fd in self._open_pipes:
                waits.register(fd, select.POLLIN)
            if self._tunnels:
                self._tunnels.register(waits)
        ready = dict(waits.poll(max(0.0, wake - now) * 1000))

        if tracer and tracer.fd in ready:
            tracer.serve()
        if child and (child.stdout in ready or child.stderr in ready):
            self._read_stdout(child)
        if child and self._child and child.stderr in ready:
            self._read_stderr(child)
        if self._watch.fd in ready:
            self._watch.clear()
            for pid, returncode in list(processes.reap()):
                if child and pid == child.pid:
                    self._end("memory" if self._watchdog.out_of_memory() else None, returncode)
        if self._tunnels:
            self._tunnels.step(ready)
        if ready.get(self._from_host, 0) & ~select.POLLOUT and not self._read_link():
            return False
        now = time.monotonic()
        self._output.tick(now)
        if now >= self._next_sample:
            self._sample(now)
        if self._child:
            self._child.requests.flush()
        return True

    def _listen_for_calls(self, waits: select.poll) -> Tracer | None:
        if self._tracer is None or self._tracer.fd is None:
            return None
        waits.register(self._tracer.fd, select.POLLIN)
        return self._tracer

    def _sample(self, now: float) -> None:
        self._next_sample = now + self._watchdog.interval(self._requested)
        if self._child and (exceeded := self._watchdog.sample(rescan=True)):
            self._end(exceeded)
        live = self._watchdog.live_usage()
        if now >= self._next_report and live != self._reported and not self._link.pending:
            self._next_report, self._reported = now + _REPORT_EVERY, live
            self._control(event="usage", live=live)

    # The kernel's life

    def _start(self, kernel_id: int) -> None:
        self._id = kernel_id
        self._startup_log = bytearray()
        self._watchdog.begin_kernel()
        child = Child(self._limit, self._limit + frames.MAX_REQUEST, self._become_kernel)
        self._child = child
        if self._tracer:
            self._tracer.attached()
        self._open_pipes = {child.stdout, child.stderr}
        self._watchdog.watch(child.pid)
        self._next_sample = time.monotonic() + self._watchdog.interval(busy=False)

    def _become_kernel(self, connection: Connection) -> None:
        self._watch.close()
        for fd in {self._from_host, self._link.fd}:
            os.close(fd)
        if self._tunnels:
            self._tunnels.close()
        if self._tracer:
            self._tracer.attach()
        self._limits.impose()
        if self._id:  # the last kernel may have removed them
            folders.make_private(self._root, {})
            os.chdir(self._folder)
        connection.memory_limit = self._limits.memory
        self._kernel.serve(connection, self._isolation)

    def _end(self, cause: str | None, returncode: int | None = None) -> None:
        """Kill what is left of the kernel, then send its last output and how it ended."""
        child = self._child
        if child is None:
            return
        if returncode is None:
            processes.kill_group(child.pid)
        self._kill_all()
        self._child = None
        self._over_limit = cause not in (None, "killed")
        self._read_stdout(child)
        self._read_stderr(child)
        child.close()
        if self._tracer:
            self._tracer.close()
            self._tracer = None
        if self._tunnels:
            self._tunnels.drop_all()
        self._open_pipes = set()
        log = bytes(self._startup_log or b"").decode(errors="replace")
        removed = self._watchdog.make_room(cause)[:100]
        summary = {**self._finish_cell(), "removed": removed}
        self._control(event="exited", returncode=returncode, cause=cause, log=log, **summary)

    def _kill_all(self) -> None:
        if os.getpid() == 1 and not self._isolation.folders_on_host:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)  # all of our pid namespace at once
        processes.kill_descendants()

    def _let_exit(self) -> None:
        child = self._child
        if child is None or self._requested or not self._cell:
            return
        self._watchdog.let_run()
        child.ask_to_exit()
        waits = select.poll()
        for fd in (self._watch.fd, child.stdout, child.stderr):
            waits.register(fd, select.POLLIN)
        tracer = self._listen_for_calls(waits)
        deadline = time.monotonic() + _EXIT_GRACE
        while child.pid not in dict(processes.reap()):
            if (left := deadline - time.monotonic()) <= 0:
                return
            for fd, _ in waits.poll(left * 1000):
                if tracer and fd == tracer.fd:
                    tracer.serve()
                    if tracer.fd is None:
                        waits.unregister(fd)
                elif not self._read(fd):
                    waits.unregister(fd)

    # From the host

    def _read_link(self) -> bool:
        data = self._read(self._from_host)
        for frame in self._decoder.feed(data or b""):
            if frame.kind == frames.TUNNEL and self._tunnels:
                self._tunnels.from_host(frame.payload)
                continue
            document, buffers = frames.load(frame.payload)
            if frame.kind == frames.CONTROL:
                self._obey(frame.kernel, document, buffers)
            elif self._child and frame.kernel == self._id:
                self._forward(self._child, document, frame.payload)
        return data != b""

    def _forward(self, child: Child, message: dict[str, Any], payload: bytes) -> None:
        header = message["header"]
        tag = packets.tag_of(header["msg_id"])
        self._parents[tag] = header
        if len(self._parents) > _PARENTS_KEPT:
            del self._parents[next(old for old in self._parents if old != self._cell)]
        if header["msg_type"] == "execute_request":
            self._read_stderr(child)
            self._output.finish(self._cell)
            child.feed(message["metadata"].get("kpool_stdin", "").encode())
            self._cell = tag
            self._requested = True
            self._watchdog.begin_cell()
            soon = time.monotonic() + self._watchdog.interval(busy=True)
            self._next_sample = min(self._next_sample, soon)
        child.requests.pending += frames.encode(frames.MESSAGE, 0, payload)

    def _obey(self, kernel_id: int, order: dict[str, Any], buffers: list[bytes]) -> None:
        op = order["op"]
        if op == "interrupt":
            self._interrupt_wanted = self._requested
            if self._requested:
                self._watchdog.let_run()
            self._interrupt()
        elif op == "kill":
            self._end("killed")
        elif op == "look":  # a fatal or stopping signal ends a sleep as it is sent
            fields = self._child and processes.stat_fields(self._child.pid)
            asleep = fields and fields[0] == b"S"
            self._control([b"asleep" if asleep else b""], event="answer", id=order["id"])
        elif op == "restart":
            self._let_exit()
            self._end("killed")
            self._tracer = Tracer(order["trace"]) if order["trace"] else None
            self._start(kernel_id)
        elif op == "accesses":  # the kernel ends first, since that may write files too
            self._let_exit()
            report = (
                self._tracer.report()
                if self._tracer
                else {"doubt": "its kernel ended", "paths": {}}
            )
            self._end("killed")
            self._control([frames.dump(report)], event="answer", id=order["id"])
        else:
            try:
                data = b""
                if op == "write":
                    self._files.write(order["name"], buffers[0], order["first"], order["last"])
                elif op == "read":
                    data = self._files.read(order["name"], order["first"])
                else:
                    self._files.abandon()
                self._control([data], event="answer", id=order["id"])
            except OSError as error:
                self._files.abandon()
                self._control(event="answer", id=order["id"], message=error.strerror)

    def _interrupt(self) -> None:
        # An idle kernel ignores the signal, so it waits until the cell has begun.
        if self._child and self._running and self._interrupt_wanted:
            self._interrupt_wanted = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGINT)

    # From the kernel

    def _read(self, fd: int) -> bytes | None:
        """All that is waiting: None if there is nothing yet, and no bytes at the end."""
        try:
            data = self._scratch[: os.readv(fd, [self._scratch])]
        except BlockingIOError:
            return None
        except ConnectionError:
            data = b""
        if not data:
            self._open_pipes.discard(fd)
        return data

    def _read_stdout(self, child: Child) -> None:
        data = self._read(child.stdout) or b""
        self._small_reads = self._small_reads + 1 if len(data) < 8192 else 0
        for kind, tag, body in child.packets.feed(data):
            if kind == packets.RAW:
                self._take_text(packets.STDOUT, self._cell, body)
            elif kind <= packets.STDERR:
                if kind == packets.STDERR:
                    self._read_stderr(child)
                self._take_text(kind, tag, body)
            elif kind <= packets.FLUSH_STDERR:
                self._output.release(kind - packets.FLUSH_STDOUT)
            else:
                self._take_payload(child, kind, body)
                if child.closed:  # it went over a limit
                    return
        if self._small_reads > 50:
            time.sleep(0.0005)  # waking us for each line would cost the writer more than writing

    def _read_stderr(self, child: Child) -> None:
        if data := self._read(child.stderr):
            self._take_text(packets.STDERR, self._cell, data)

    def _take_text(self, stream: int, tag: int, data: bytes) -> None:
        if self._startup_log is None:
            self._output.text(stream, tag, data)
        else:
            self._startup_log += data
            del self._startup_log[:-4096]

    def _take_payload(self, child: Child, kind: int, payload: bytes) -> None:
        if kind in (packets.READY, packets.OUTPUT, packets.DONE):
            self._read_stderr(child)  # what was written there first must not fall behind
        if kind == packets.READY:
            self._startup_log = None
            self._send(frames.CONTROL, payload)
            self._link.flush()
            self._watchdog.sample(rescan=self._kernel.starts_children)  # the first cell's baseline
            return
        if kind == packets.OUTPUT:
            self._output.message(payload)
            return
        self._output.flush()
        if kind == packets.STARTED:
            self._running = self._requested
            self._small_reads = 0
            self._linger_until = time.monotonic() + _LINGER
            self._interrupt()
        elif kind == packets.DONE and not self._child and self._over_limit:
            return  # the cell that passed the limit must be the one to tell of it
        elif kind == packets.DONE and self._child:
            self._link.flush()  # the host reads that while we measure
            if exceeded := self._watchdog.end_cell():
                self._end(exceeded)
                return
            self._control(event="finished", **self._finish_cell())
        self._send(frames.MESSAGE, payload)

    def _finish_cell(self) -> dict[str, Any]:
        self._requested = self._running = self._interrupt_wanted = False
        truncated = self._output.finish(self._cell)
        usage = {**self._watchdog.cell_usage(), "live": self._watchdog.live_usage()}
        return {"truncated": truncated, "files": self._files.changed(), **usage}

    # To the host

    def _send(self, kind: int, payload: bytes) -> None:
        self._link.pending += frames.encode(kind, self._id, payload)

    def _control(self, buffers: Sequence[bytes] = (), **event: Any) -> None:
        self._send(frames.CONTROL, frames.join(frames.dump(event), buffers))

    def _send_output(self, payload: bytes) -> None:
        self._send(frames.OUTPUT, payload)

    def _send_text(self, stream: int, tag: int, text: str) -> None:
        self._serial += 1
        message = {
            "channel": "iopub",
            "header": {"msg_id": f"stream-{self._serial}", "msg_type": "stream"},
            "parent_header": self._parents.get(tag, {}),
            "metadata": {},
            "content": {"name": _STREAM_NAMES[stream], "text": text},
        }
        self._send(frames.OUTPUT, frames.join(frames.dump(message)))
