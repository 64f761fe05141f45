"""Runs any Jupyter kernel as a child, and carries its ZeroMQ messages over the connection.

To the supervisor the relay is the kernel: it takes the interrupts, and ends as its child ends.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from .. import packets, processes
from ..isolation import Isolation
from ..protocol import Key, Ready
from . import Kernel
from .connection import Connection, Message
from .streams import pack, parent_of

END_OF_INPUT = "\x04"
_REPLY_WAIT_MS = 300
_START_ATTEMPTS = 3  # another process can take a port between our choosing and its binding


class Relay(Kernel):
    starts_children = True

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.cell: Message | None = None  # the execute request that is running
        self.pass_fds: list[int] = []
        self._reply: Message | None = None
        self._idle: Message | None = None
        self._interrupt_wanted = self._started = self.interrupted = False

    def prepare(self) -> None:
        """Called once the kernel answers, before the first cell."""

    def explain(self, request: Message, reply: Message) -> None:
        """Add to a reply what the kernel leaves out, in `reply["metadata"][Key.FACTS]`."""

    def code_for_value_file(self, path: str) -> str:
        raise NotImplementedError

    def relay_output(self, message: Message) -> None:
        if message["msg_type"] == "stream":
            kind = packets.STDERR if message["content"]["name"] == "stderr" else packets.STDOUT
            tag = parent_of(message["parent_header"])[1]
            self.connection.writer.text(kind, tag, message["content"]["text"])
            self.connection.writer.send(packets.FLUSH_STDOUT + kind, 0)
        else:
            self.send("iopub", message)

    def on_readable(self, fd: int) -> None:
        """Called for a descriptor that a subclass registered with `self.waits`."""

    def send(self, channel: str, message: Message) -> None:
        self.connection.send(channel, message, message.get("buffers") or (), pack)

    def serve(self, connection: Connection, isolation: Isolation) -> None:
        self.connection = connection
        self.isolation = isolation
        tempfile.tempdir = None
        self._watch = processes.ChildWatch()
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "_interrupt_wanted", True))
        info = self._start()
        self.waits = zmq.Poller()
        for source in (*self._sockets.values(), self._watch.fd, connection.requests.fileno()):
            self.waits.register(source, zmq.POLLIN)
        self.prepare()
        connection.ready(Ready(info.get("language_info", {})))
        while not connection.closed:
            self._step()
        if connection.leaves_others:
            return
        self.session.send(self._sockets["control"], "shutdown_request", {"restart": False})
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(self.plan["exit_grace"])

    def send_quietly(self, code: str, msg_id: str) -> None:
        content = {"code": code, "silent": True, "store_history": False, "allow_stdin": False}
        content.update(user_expressions={}, stop_on_error=False)
        header = {**self.session.msg_header("execute_request"), "msg_id": msg_id}
        self.session.send(self._sockets["shell"], "execute_request", content, header=header)

    def run_quietly(self, code: str) -> None:
        """Run set-up code, and raise if it fails."""
        self.send_quietly(code, self.session.msg_id)
        while (reply := self._receive("shell", 50)) is None or reply["msg_type"] != "execute_reply":
            if self.process.poll() is not None:
                processes.die_like(self.process.returncode)
        if reply["content"]["status"] != "ok":
            raise RuntimeError(f"{reply['content'].get('ename')}: {reply['content'].get('evalue')}")

    def _start(self) -> Message:
        for _ in range(_START_ATTEMPTS):
            self._launch()
            if (info := self._wait_for_answer()) is not None:
                return info
            self._context.destroy(linger=0)
        processes.die_like(self.process.returncode)
        raise AssertionError

    def _launch(self) -> None:
        path, info = write_connection_file(ip="127.0.0.1", key=os.urandom(16).hex().encode())
        ports: Any = [port for name, port in info.items() if name.endswith("_port")]
        self.process = subprocess.Popen(
            [part.replace("{connection_file}", path) for part in self.plan["argv"]],
            env={**os.environ, **self.plan["env"]},
            start_new_session=True,
            pass_fds=self.pass_fds,
            preexec_fn=lambda: self.isolation.confine_kernel(ports),
        )
        self._context = zmq.Context()
        self._context.setsockopt(zmq.RECONNECT_IVL, 5)
        self._context.setsockopt(zmq.RCVHWM, 0)  # a full queue would make the kernel drop output
        self._client = client = BlockingKernelClient(context=self._context)
        client.load_connection_info(info)
        self.session = client.session
        self.session.digest_history_size = 0
        self._sockets: dict[str, Any] = {
            "iopub": client.connect_iopub(),
            "shell": client.connect_shell(self.session.bsession),
            "stdin": client.connect_stdin(self.session.bsession),
            "control": client.connect_control(),
        }

    def _wait_for_answer(self) -> Message | None:
        """Ask until both the reply and a status arrive: a new subscriber misses early messages."""
        while self.process.poll() is None:
            self.session.send(self._sockets["shell"], "kernel_info_request", {})
            while (reply := self._receive("shell", 20)) is None:
                if self.process.poll() is not None:
                    return None
            if self._receive("iopub", 20):
                return reply["content"]
        return None

    def _receive(self, channel: str, milliseconds: int = 0) -> Message | None:
        if not self._sockets[channel].poll(milliseconds):
            return None
        return self.session.recv(self._sockets[channel])[1]

    def _step(self) -> None:
        # An interrupt that lands outside the cell's code leaves ipykernel idle with no reply.
        unanswered = self.cell if self.interrupted and self._idle else None
        ready = self.waits.poll(_REPLY_WAIT_MS if unanswered else None)
        if unanswered and not ready:
            error = {"status": "error", "ename": "KeyboardInterrupt", "evalue": "", "traceback": []}
            reply = self.session.msg(
                "execute_reply", {**error, "execution_count": None}, unanswered
            )
            self.from_kernel("shell", reply)
        for source, _ in ready:
            if source == self._watch.fd:
                self._watch.clear()
            elif source == self.connection.requests.fileno():
                for message in self.connection.receive():
                    if isinstance(message, dict):  # it is never asked to fork
                        self.to_kernel(message)
            elif isinstance(source, int):
                self.on_readable(source)
        for channel in self._sockets:
            if message := self._receive(channel):
                self.from_kernel(channel, message)
        if self._interrupt_wanted and self._started:
            self._interrupt_wanted, self.interrupted = False, True
            self._interrupt()
        if self.process.poll() is not None:
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline and (message := self._receive("iopub", 10)):
                self.from_kernel("iopub", message)
            processes.die_like(self.process.returncode)

    def _interrupt(self) -> None:
        if self.plan["interrupt_mode"] == "message":
            self.session.send(self._sockets["control"], "interrupt_request", {})
        else:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGINT)

    def to_kernel(self, message: Message) -> None:
        if message["msg_type"] == "execute_request":
            if path := message["metadata"].get(Key.VALUE_FILE):
                message["content"]["code"] = self.code_for_value_file(path)
            self.cell = message
            self._reply = self._idle = None
            self._interrupt_wanted = self._started = self.interrupted = False
        self.session.send(self._sockets[message["channel"]], message)

    def from_kernel(self, channel: str, message: Message) -> None:
        cell = self.cell
        if cell is None or message["parent_header"].get("msg_id") != cell["msg_id"]:
            cell = None
            if message["parent_header"].get("msg_type") == "execute_request" and (
                message["msg_type"] in ("status", "execute_input")
            ):
                return  # of set-up code
        if cell and channel == "stdin" and Key.STDIN in cell["metadata"]:
            answer = {"value": _read_line(), "status": "ok"}
            self.session.send(self._sockets["stdin"], "input_reply", answer, message)
        elif cell and message["msg_type"] == "execute_reply":
            self._reply = message
        elif cell and message["content"].get("execution_state") == "idle":
            self._idle = message
        elif channel == "iopub":
            # ipykernel ignores a signal until it has echoed the code.
            self._started |= cell is not None and message["msg_type"] != "status"
            self.relay_output(message)
        elif channel != "control" or message["msg_type"] == "debug_reply":
            self.send(channel, message)
        if cell and self._reply and self._idle:  # they come by different sockets, in any order
            self.explain(cell, self._reply)
            self.send("shell", self._reply)
            self.send("iopub", self._idle)
            self.cell = None
            self._started = False


def _read_line() -> str:
    """One line of the cell's input, leaving the rest for the kernel's other readers."""
    start = os.lseek(0, 0, os.SEEK_CUR)
    line = b""
    while b"\n" not in line and (data := os.pread(0, 4096, start + len(line))):
        line += data
    line = line[: line.find(b"\n") + 1] or line
    os.lseek(0, start + len(line), os.SEEK_SET)
    return line.decode(errors="replace").rstrip("\r\n") if line else END_OF_INPUT


def build(plan: dict[str, Any]) -> Relay:
    if name := plan.get("kernelspec"):  # of an image, where the host cannot look
        from jupyter_client.kernelspec import KernelSpecManager

        specs = KernelSpecManager()
        if name not in (known := specs.find_kernel_specs()):
            raise LookupError(f"it has no kernelspec {name!r}; use one of {sorted(known)}")
        spec = specs.get_kernel_spec(name)
        argv = [part.replace("{resource_dir}", spec.resource_dir) for part in spec.argv]
        plan = {**plan, "argv": argv, "env": spec.env, "interrupt_mode": spec.interrupt_mode}
    if "ipykernel_launcher" in plan["argv"]:  # the supervisor does that
        plan["argv"].append("--IPKernelApp.capture_fd_output=False")
    return Relay(plan)
