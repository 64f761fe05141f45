"""One kernel in a sandbox, at the level of Jupyter messages."""

import asyncio
import contextlib
import itertools
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from ..errors import KernelStartError
from ..inside import frames
from ..result import SandboxInfo
from . import events
from .events import Answer, Event, Exited, Message
from .link import Link
from .supervisor import CLOSE_TIMEOUT, Supervisor

START_TIMEOUT = 120
EXIT_GRACE = 2
_PING_TIMEOUT = 2
_OVERHEAD = 128


@dataclass(frozen=True)
class ForkOptions:
    """What kind of copy to make of a kernel."""

    park: bool = False
    """The copy runs no cell. It sleeps until it is woken or forked."""
    brief: bool = False
    """It sleeps for one atomic cell, as the original's own child."""
    replacing: bool = False
    """It is about to take the place of a kernel."""
    read_only: bool = False
    reseed: bool = False
    trial: bool | Literal["offline"] = False
    """It works on its own copy of the files. An offline one also has no network."""
    needed: Sequence[str] = ()
    """Files that a trial must be able to change, however large their folder is."""
    own_record: bool = False
    """The supervisor records the files that it uses apart from its original's."""


class Inbox:
    """What a kernel says in answer to one request, up to its idle status or its death."""

    def __init__(self, room: int) -> None:
        self.queue: asyncio.Queue[Event] = asyncio.Queue()
        self.room = room
        self.complete = False

    def give_back(self, message: Message) -> None:
        self.room += message["size"] + _OVERHEAD


class Kernel:
    def __init__(self, supervisor: Supervisor) -> None:
        """The first of a sandbox starts by itself. For others, see `fork` and `beside`."""
        self.supervisor = supervisor
        self.forks = self.forked_python = self.warm = self.was_ready = False
        self.confinement: dict[str, Any] = {}
        """`read_only` and `trial`, which a restart keeps."""
        self.ready = events.Ready({})
        self.exited: Exited | None = None
        self.on_exit: Callable[[], None] | None = None
        self.overhear: Callable[[Kernel, Message | Exited], None] | None = None
        """Gets the messages that no exchange is waiting for, and hears of its end."""
        self.id = supervisor.enrol(self)
        supervisor.users += 1
        self._closed = False
        self._session = os.urandom(8).hex()
        self._serial = itertools.count(1)
        self._settled = asyncio.Event()  # ready, or dead
        self._inboxes: dict[str, Inbox] = {}
        self._cell: Inbox | None = None
        self._asked: dict[int, asyncio.Future[Answer]] = {}

    @property
    def link(self) -> Link:
        return self.supervisor.link

    @property
    def sandbox(self) -> SandboxInfo:
        return self.supervisor.sandbox

    @property
    def language_info(self) -> dict[str, Any]:
        return self.ready.language_info

    @property
    def lost(self) -> bool:
        """The sandbox itself is gone, so there can be no restart."""
        return self.link.closed.is_set()

    async def settled(self) -> None:
        """Wait until it is ready or dead."""
        await self._settled.wait()

    async def started(self) -> None:
        try:
            if not self._settled.is_set():  # every cell asks, and a timer is not free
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
        header: dict[str, Any] | None = None,
    ) -> str:
        header = header or {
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
        self.link.send(frames.MESSAGE, self.id, message, buffers)
        return header["msg_id"]

    @contextlib.contextmanager
    def exchange(
        self,
        msg_type: str,
        content: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        header: dict[str, Any] | None = None,
    ) -> Iterator[Inbox]:
        """Send a request, and collect what answers it. Only one cell may run at a time."""
        inbox = Inbox(self.supervisor.room)
        msg_id = self.send(msg_type, content, metadata=metadata, header=header)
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
            while self.overhear and msg_type == "execute_request" and not inbox.queue.empty():
                if isinstance(late := inbox.queue.get_nowait(), dict):
                    self.overhear(self, late)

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
        self._order("interrupt")

    def interrupt_callback(self) -> None:
        """Interrupt what it does outside a cell, such as a widget's callback."""
        if self.forked_python:
            self._order("signal")

    def kill(self) -> None:
        self._order("kill")

    def restart(self, trace: dict[str, Any] | None = None) -> None:
        """Replace the kernel and keep the sandbox's files. Await `started` before the next cell.

        With a tracer's plan, the supervisor notes which files the new one uses.
        """
        if not self.lost:
            number = self.supervisor.enrol(self)
            self._order("restart", id=number, trace=trace, **self.confinement)
            del self.supervisor.kernels[self.id]
            self.id, self.exited = number, None
            self._settled.clear()
            if self.overhear:
                self.overhear(self, Exited("killed"))

    def fork(self, how: ForkOptions) -> "Kernel":
        """A copy of this idle kernel, which is starting."""
        return self._relative("fork", {**vars(how), "parent": self.id})

    def beside(self, how: ForkOptions) -> "Kernel":
        """A new kernel in the same sandbox, which is starting."""
        return self._relative("start", vars(how))

    def placeholder(self) -> "Kernel":
        """It has no process, and keeps the sandbox open."""
        made = self._relative(None, {})
        made.exited = Exited("killed")
        return made

    def wake(self) -> None:
        """Have a snapshot run cells. Await `started`."""
        if not self.exited:
            self._settled.clear()
            self._order("wake")

    def release(self) -> None:
        """It has won its race, and may change files."""
        self.confinement.pop("trial", None)
        self._order("release")

    async def ask(self, order: dict[str, Any], data: bytes = b"") -> Answer:
        """Give the supervisor an order that it answers."""
        number = next(self._serial)
        if self.lost:
            return Answer(number, b"", "the sandbox has ended")
        future = self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            self.link.send(frames.CONTROL, self.id, {**order, "ask": number}, [data])
            return await future
        finally:
            del self._asked[number]

    def abandon_file(self) -> None:
        """Drop a transfer that is under way."""
        self._order("abandon")

    async def end(self, patience: float) -> Exited:
        """Give an idle kernel so many seconds for its exit handlers. Its sandbox stays."""
        if not self.exited:
            self._order("close", patience=patience)
        deadline, pings = time.monotonic() + patience, 0
        while not self.exited:
            try:
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    if (pings := pings + 1) > 1:  # it is the supervisor that keeps the time
                        await self.ask({"op": "look"})
                    await self._until_exited(1)
            except TimeoutError:
                deadline = -math.inf
            if time.monotonic() > deadline + CLOSE_TIMEOUT:
                self.link.abort("its sandbox stopped answering")
                break
        return self.exited or Exited("lost")

    async def _until_exited(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.exited:
                    self._settled.clear()
                    await self._settled.wait()

    async def close(self, patience: float = EXIT_GRACE) -> None:
        """Returns when its processes are gone. The last kernel takes the sandbox with it."""
        is_last = self._leave()
        try:
            await self.end(patience)
        finally:
            if is_last:
                await self.supervisor.close()

    def discard(self) -> None:
        """Kill it, and wait for nothing."""
        self.kill()
        if self._leave():
            self.link.hang_up()

    def hear(self, event: Event, size: int) -> None:
        if isinstance(event, Answer):
            if (future := self._asked.get(event.id)) and not future.done():
                future.set_result(event)
        elif self.exited:
            return
        elif isinstance(event, events.Ready):
            self.ready, self.was_ready = event, True
            self._settled.set()
        elif isinstance(event, Exited):
            self._on_exited(event)
        elif isinstance(event, dict) and event["parent_header"] is not None:
            self._deliver(self._inboxes.get(event["parent_header"].get("msg_id", "")), event, size)
        else:
            self._deliver(self._cell, event, size)

    def lose(self, exited: Exited) -> None:
        if not self.exited:
            self._on_exited(exited)
        self._fail_questions()

    def _order(self, op: str, **details: Any) -> None:
        self.link.send(frames.CONTROL, self.id, {"op": op, **details})

    def _relative(self, op: str | None, how: dict[str, Any]) -> "Kernel":
        made = Kernel(self.supervisor)
        made.forks, made.forked_python = self.forks, self.forked_python
        made.ready = events.Ready(self.language_info)
        if area := self.confinement.get("read_only") or (how.get("read_only") and made._session):
            made.confinement["read_only"] = area
        elif how.get("trial"):  # one that is read-only has no files to lose
            made.confinement["trial"] = how["trial"]
        if self.lost:
            made._on_exited(Exited("lost", log="its sandbox has ended"))
        elif op:
            unconfined = {"read_only": None, "trial": False}
            made._order(op, id=made.id, **how | unconfined | made.confinement)
        return made

    def _leave(self) -> bool:
        """Returns whether no kernel of the sandbox is wanted any more."""
        if not self._closed:
            self._closed = True
            self.supervisor.users -= 1
            if self.exited:
                self._forget()
        return not self.supervisor.users

    def _forget(self) -> None:
        self.supervisor.kernels.pop(self.id, None)
        self._fail_questions()

    def _fail_questions(self) -> None:
        for number, future in self._asked.items():
            if not future.done():
                future.set_result(Answer(number, b"", "the sandbox has ended"))

    def _deliver(self, inbox: Inbox | None, event: Event, size: int) -> None:
        if inbox is None:
            if self.overhear and isinstance(event, dict):
                self.overhear(self, event)
            return
        inbox.room -= size + _OVERHEAD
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
        if self.overhear:
            self.overhear(self, event)
        if self.on_exit:
            self.on_exit()
        if self._closed:
            self._forget()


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
    if exited.cause == "late":
        return "its exit handlers ran past the time limit"
    if exited.returncode is None:
        return "it was killed"
    if exited.returncode >= 0:
        return f"it exited with code {exited.returncode}"
    number = -exited.returncode
    try:
        return f"it was killed by {signal.Signals(number).name} (signal {number})"
    except ValueError:
        return f"it was killed by signal {number}"


def removal(exited: Exited) -> str:
    """A sentence on the private files that were removed to make room for a new kernel, if any."""
    names = ", ".join(exited.removed[:5]) + (" and more" if exited.removed[5:] else "")
    return f"To make room, its largest private files were removed: {names}" if names else ""
