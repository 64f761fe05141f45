"""A sandbox and the kernel in it, at the level of Jupyter messages."""

import asyncio
import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from ..errors import KernelStartError
from ..inside import frames
from ..result import SandboxInfo
from . import events
from .events import Answer, Event, Exited, Message
from .link import Link, Listener
from .orders import Order
from .proxy import Proxy
from .reports import Report

START_TIMEOUT = 120
_CLOSE_TIMEOUT = 5
_PING_TIMEOUT = 2


class Inbox:
    """What a kernel says in answer to one request, up to its idle status or its death."""

    def __init__(self, room: int) -> None:
        self.queue: asyncio.Queue[Event] = asyncio.Queue()
        self.room = room
        self.complete = False


class Kernel:
    def __init__(
        self,
        connect: Callable[[Listener], Link],
        order: Order,
        sandbox: SandboxInfo,
        proxy: Proxy | None,
    ) -> None:
        self.sandbox = sandbox
        self.passed_over: dict[str, str] = {}
        """The sandboxes that were tried first, and why each failed."""
        self.grants = order.grants
        self.proxy = proxy
        self.forked_python = self.isolated = self.warm = False
        self.report: Report | None = None
        """Why a sandbox with no template could not build it."""
        self.language_info: dict[str, Any] = {}
        self.live = events.Live()
        self.exited: Exited | None = None
        self.on_exit: Callable[[], None] | None = None
        self.was_out_of_memory: Callable[[], bool] = lambda: False
        self._memory_mb = order.policy.memory_mb
        # The output, and a reply and an echo of the code, each of which may be as large.
        self._room = 4 * max(order.limits.output, frames.MIB) + 16 * frames.MIB
        self.link = connect(Listener(self._room // 2, self._on_frame, self._on_lost))
        if proxy:
            proxy.send = lambda payload: self.link.send_payload(frames.TUNNEL, 0, payload)
        self._id = 0
        self._session = os.urandom(8).hex()
        self._serial = itertools.count(1)
        self._settled = asyncio.Event()  # ready, or dead
        self._inboxes: dict[str, Inbox] = {}
        self._cell: Inbox | None = None
        self._asked: dict[int, asyncio.Future[Answer]] = {}

    @property
    def lost(self) -> bool:
        """The sandbox itself is gone, so there can be no restart."""
        return self.link.closed.is_set()

    async def started(self) -> None:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                await self._settled.wait()
        except TimeoutError:
            self.link.abort(f"it did not answer in {START_TIMEOUT} s")
        if self.exited:
            lines = self.exited.log.strip().splitlines() if self.exited.cause != "lost" else []
            detail = f": {' '.join(lines[-3:])[-500:]}" if lines else ""
            raise KernelStartError(f"the kernel did not start: {describe(self.exited)}{detail}")

    def send(
        self,
        msg_type: str,
        content: dict[str, Any],
        *,
        channel: str = "shell",
        metadata: dict[str, Any] | None = None,
        parent: dict[str, Any] | None = None,
        buffers: Sequence[bytes] = (),
    ) -> str:
        header = {
            "msg_id": f"{self._session}_{next(self._serial)}",
            "msg_type": msg_type,
            "session": self._session,
            "username": "kpool",
            "date": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
            "version": "5.3",
        }
        message = {
            "channel": channel,
            "header": header,
            "parent_header": parent or {},
            "metadata": metadata or {},
            "content": content,
        }
        self.link.send(frames.MESSAGE, self._id, message, buffers)
        return header["msg_id"]

    @contextlib.contextmanager
    def exchange(
        self, msg_type: str, content: dict[str, Any], metadata: dict[str, Any] | None = None
    ) -> Iterator[Inbox]:
        """Send a request, and collect what answers it. Only one cell may run at a time."""
        inbox = Inbox(self._room)
        msg_id = self.send(msg_type, content, metadata=metadata)
        self._inboxes[msg_id] = inbox
        if msg_type == "execute_request":
            self._cell = inbox
        if self.exited:
            self._deliver(inbox, self.exited, 0)
        try:
            yield inbox
        finally:
            del self._inboxes[msg_id]
            if self._cell is inbox:
                self._cell = None

    async def request(self, msg_type: str, content: dict[str, Any]) -> Message | None:
        """The reply to a request other than execute, or None if the kernel died."""
        with self.exchange(msg_type, content) as inbox:
            while not isinstance(event := await inbox.queue.get(), Exited):
                if isinstance(event, dict) and event["channel"] == "shell":
                    return event
        return None

    async def answers(self) -> bool:
        """Whether the kernel is alive and waiting, now."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PING_TIMEOUT):
                # Its supervisor can see that in a third of the time that waking it would take.
                if self.forked_python and (await self.ask({"op": "look"})).data == b"asleep":
                    return True
                return await self.request("kernel_info_request", {}) is not None
        return False

    async def rehearse(self) -> None:
        """Run a silent, empty cell in a forked Python kernel. It leaves no trace, but the pages
        that any cell writes to get copied now, while nobody is waiting.
        """
        if not self.forked_python:
            return
        content = {"code": "pass", "silent": True, "user_expressions": {"": "0"}}
        with self.exchange("execute_request", content) as inbox:
            while not inbox.complete:
                await inbox.queue.get()

    def interrupt(self) -> None:
        self.link.send(frames.CONTROL, self._id, {"op": "interrupt"})

    def kill(self) -> None:
        self.link.send(frames.CONTROL, self._id, {"op": "kill"})

    def restart(self, trace: dict[str, Any] | None = None) -> None:
        """Replace the kernel and keep the sandbox's files. Await `started` before the next cell.

        With a tracer's plan, the supervisor notes which files the new one uses.
        """
        if not self.lost:
            self._id = (self._id + 1) % 65536
            self.exited = None
            self._settled.clear()
            self.link.send(frames.CONTROL, self._id, {"op": "restart", "trace": trace})

    async def ask(self, order: dict[str, Any], data: bytes = b"") -> Answer:
        """Give the supervisor an order that it answers."""
        number = next(self._serial)
        if self.lost:
            return Answer(number, b"", "the sandbox has ended")
        future = self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            self.link.send(frames.CONTROL, self._id, {**order, "id": number}, [data])
            return await future
        finally:
            del self._asked[number]

    def abandon_file(self) -> None:
        """Drop a transfer that is under way."""
        self.link.send(frames.CONTROL, self._id, {"op": "abandon", "id": 0})

    async def close(self) -> None:
        """Returns when the sandbox's processes are gone."""
        self.link.hang_up()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    await self.link.closed.wait()
        finally:
            self.link.abort("it was closed")

    async def ended(self) -> None:
        """Wait until its link has closed, and nothing on the host works for it any more."""
        await self.link.closed.wait()
        if self.proxy:
            await self.proxy.stopped()

    def _on_frame(self, frame: frames.Frame) -> None:
        if frame.kind == frames.TUNNEL:
            if not self.proxy:
                raise frames.FrameError("it has no allow-list, and opened a tunnel")
            self.proxy.on_frame(frame.payload)
            return
        try:
            event = events.parse(frame)
        except events.ProtocolError as error:
            raise frames.FrameError(str(error)) from None
        if isinstance(event, events.Finished | Exited):
            self.live = (event.summary if isinstance(event, Exited) else event).live
        if isinstance(event, events.Live):
            self.live = event
        elif isinstance(event, Report):
            self.report = event
        elif isinstance(event, events.Isolated):
            if event.namespaces_open and not self.isolated:
                gaps = [*self.sandbox.unenforced, "namespaces"]
                self.sandbox = SandboxInfo(name=self.sandbox.name, unenforced=gaps)
            self.isolated = True
        elif isinstance(event, Answer):
            if (future := self._asked.get(event.id)) and not future.done():
                future.set_result(event)
        elif frame.kernel != self._id or self.exited:
            return  # the last words of a kernel that has been replaced
        elif isinstance(event, events.Ready):
            self.language_info = event.language_info
            self._settled.set()
        elif isinstance(event, Exited):
            self._on_exited(event)
        elif isinstance(event, dict) and event["parent_header"] is not None:
            inbox = self._inboxes.get(event["parent_header"].get("msg_id", ""))
            self._deliver(inbox, event, len(frame.payload))
        else:
            self._deliver(self._cell, event, len(frame.payload))

    def _deliver(self, inbox: Inbox | None, event: Event, size: int) -> None:
        if inbox is None:
            return
        inbox.room -= size + 128
        if inbox.room < 0 and not isinstance(event, Exited):
            self.link.abort("its sandbox broke the protocol: far more output than the limit")
            return
        inbox.complete |= isinstance(event, events.Finished | Exited)
        inbox.queue.put_nowait(event)

    def _on_exited(self, event: Exited) -> None:
        self.exited = event
        self._settled.set()
        for inbox in self._inboxes.values():
            self._deliver(inbox, event, 0)
        if self.on_exit:
            self.on_exit()

    def _on_lost(self, reason: str, out_of_memory: bool) -> None:
        if self.proxy:
            self.proxy.stop()
        if not self.exited and (out_of_memory or self.was_out_of_memory()):
            summary = events.Finished(peak_memory_mb=self._memory_mb)
            self._on_exited(Exited("memory", summary=summary))
        elif not self.exited:
            self._on_exited(Exited("lost", log=reason))
        for number, future in self._asked.items():
            if not future.done():
                future.set_result(Answer(number, b"", "the sandbox has ended"))


def describe(exited: Exited) -> str:
    """How a kernel ended, as a clause."""
    if exited.cause == "lost":
        return exited.log[:500]
    if exited.cause == "memory":
        return "it went over its memory limit; raise --memory (memory_mb=)"
    if exited.cause == "processes":
        return "it went over its limit of processes; raise --processes (processes=)"
    if exited.cause == "disk":
        return "its private folders went over their limit; raise --disk (disk_mb=)"
    if exited.returncode is None:
        return "it was killed"
    if exited.returncode >= 0:
        return f"it exited with code {exited.returncode}"
    number = -exited.returncode
    try:
        return f"it was killed by {signal.Signals(number).name} (signal {number})"
    except ValueError:
        return f"it was killed by signal {number}"
