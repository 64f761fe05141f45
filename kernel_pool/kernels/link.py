"""The host's end of one sandbox: the framed stream, and what each of its kernels has said.

A `Link` carries frames. The `Supervisor` checks each one that arrives, and leaves it in the
`Mailbox` of the kernel that it is about, from which `Kernel` reads.
"""

import abc
import asyncio
import contextlib
import functools
import itertools
import socket
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic_core import from_json

from ..errors import CannotFork
from ..inside import protocol
from ..inside.protocol import Answer, Event, Exited, Finished, Message
from ..result import SandboxInfo
from ..sandboxes.base import CannotStart
from ..tasks import in_thread
from .proxy import Proxy
from .stamps import Basis

if TYPE_CHECKING:
    from ..sandboxes.docker.container import Container

CLOSE_TIMEOUT = 5
# It reads 200 levels at most. Its cache of values would keep a closed session's text.
untrusted_json = functools.partial(from_json, allow_inf_nan=False, cache_strings="keys")

_MAX_UNSENT = 2 * protocol.MAX_REQUEST
_MAX_BEFORE_GREETING = protocol.MIB
_IDS = 1 << 16
_OVERHEAD = 128  # bytes that a waiting message costs beyond its size
_ANEW = (
    "Cells still run, so save what you need, and then open a new session "
    "(in Jupyter, shut the kernel down and start it again)"
)


@dataclass(frozen=True)
class Listener:
    max_payload: int
    on_frame: Callable[[protocol.Frame], None]
    """Takes each frame that arrives. It may raise ProtocolError."""
    on_lost: Callable[[str, bool], None]
    """Called once, with the reason and whether the sandbox was killed for want of memory."""


class Link(abc.ABC):
    """A stream of frames. It owns its transport from the start, so cancelling cannot leak it."""

    container: "Container"
    """Only a link to a container has this."""

    def __init__(self, listener: Listener, greeted: bool) -> None:
        """Unless `greeted`, all that comes before `protocol.GREETING` is dropped."""
        self._listener = listener
        self._decoder = protocol.Decoder(listener.max_payload)
        self._noise = None if greeted else bytearray()
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()

    def send(self, kind: int, kernel: int, payload: bytes) -> None:
        if (
            not self.closed.is_set()
            and self._write(protocol.encode(kind, kernel, payload)) > _MAX_UNSENT
        ):
            self.abort("its sandbox stopped reading")

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Ask the supervisor to end everything. `closed` is set when it has."""

    def abort(self, reason: str, out_of_memory: bool = False) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._release()
            self._listener.on_lost(reason, out_of_memory)

    @abc.abstractmethod
    def _write(self, data: bytes) -> int:
        """Returns the number of bytes that are still to be sent."""

    @abc.abstractmethod
    def _release(self) -> None: ...

    def _received(self, data: bytes) -> None:
        try:
            if self._noise is not None:
                self._noise += data
                _, greeting, data = bytes(self._noise).partition(protocol.GREETING)
                if greeting:
                    self._noise = None
                elif len(self._noise) > _MAX_BEFORE_GREETING:
                    raise protocol.ProtocolError("its interpreter prints without end as it starts")
            for frame in self._decoder.feed(data):
                if not self.closed.is_set():
                    self._listener.on_frame(frame)
        except protocol.ProtocolError as error:
            self.abort(f"its sandbox broke the protocol: {error}")


class SocketLink(Link):
    def __init__(self, sock: socket.socket, listener: Listener, greeted: bool = True) -> None:
        super().__init__(listener, greeted)
        self._socket = sock
        self._outbox = protocol.Outbox(sock.fileno())
        self._loop.add_reader(sock, self._read)
        self._writing = False

    def hang_up(self) -> None:
        # Unlike closing, this works even if a fork of the host holds the descriptor too.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _write(self, data: bytes) -> int:
        self._outbox.pending += data
        self._flush()
        return len(self._outbox.pending)

    def _release(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self.hang_up()
        self._socket.close()

    def _flush(self) -> None:
        self._outbox.flush()
        if self._outbox.pending and not self._writing:
            self._loop.add_writer(self._socket, self._flush)
        elif self._writing and not self._outbox.pending:
            self._loop.remove_writer(self._socket)
        self._writing = bool(self._outbox.pending)

    def _read(self) -> None:
        try:
            data = self._socket.recv(120 * 1024)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._received(data)
        else:
            self.abort("its sandbox ended")


class Inbox:
    """What a kernel says in answer to one request, up to its idle status or its death."""

    def __init__(self, room: int) -> None:
        self.queue: asyncio.Queue[Event | Message] = asyncio.Queue()
        self.room = room
        self.complete = False

    def give_back(self, message: Message) -> None:
        self.room += message["size"] + _OVERHEAD


class Mailbox:
    """The messages of one kernel, sorted by who waits for them. It outlasts restarts."""

    def __init__(self, supervisor: "Supervisor", is_spare: bool = False) -> None:
        self.ready = protocol.Ready({})
        self.was_ready = False
        self.exited: Exited | None = None
        self.settled = asyncio.Event()
        """Set when the kernel is ready or dead."""
        self.inboxes: dict[str, Inbox] = {}
        """The inbox of each open request, by the request's id."""
        self.cell: Inbox | None = None
        self.answers: dict[int, asyncio.Future[Answer]] = {}
        self.on_exit: Callable[[], None] | None = None
        self.overhear: Callable[[Message | Exited], None] | None = None
        """Gets the messages that no inbox is waiting for, and the kernel's end."""
        self.closed = False
        self._supervisor, self._is_spare = supervisor, is_spare
        self.id = supervisor.enrol(self)
        supervisor.users += not is_spare
        supervisor.spares += is_spare

    def renew(self) -> None:
        """Take a new id for the kernel's successor. What the old kernel still says is dropped."""
        number = self._supervisor.enrol(self)
        del self._supervisor.mailboxes[self.id]
        self.id, self.exited = number, None
        self.settled.clear()

    def close(self) -> None:
        """Mark the kernel as unwanted. The mailbox stays until the kernel has ended."""
        if not self.closed:
            self.closed = True
            self._supervisor.users -= not self._is_spare
            self._supervisor.spares -= self._is_spare
            if self.exited:
                self._forget()

    def put(self, event: Event | Message, size: int = 0) -> None:
        if isinstance(event, Answer):
            if (future := self.answers.get(event.id)) and not future.done():
                future.set_result(event)
        elif self.exited:
            return
        elif isinstance(event, protocol.Ready):
            self.ready, self.was_ready = event, True
            self.settled.set()
        elif isinstance(event, Exited):
            self._note_exit(event)
        elif isinstance(event, dict) and event["parent_header"] is not None:
            self.deliver(self.inboxes.get(event["parent_header"].get("msg_id", "")), event, size)
        else:
            self.deliver(self.cell, event, size)

    def deliver(self, inbox: Inbox | None, event: Event | Message, size: int = 0) -> None:
        if inbox is None:
            if self.overhear and isinstance(event, dict):
                self.overhear(event)
            return
        inbox.room -= size + _OVERHEAD
        if inbox.room < 0 and not isinstance(event, Exited):
            self._supervisor.link.abort(
                "its sandbox broke the protocol: far more output than the limit"
            )
            return
        inbox.complete |= isinstance(event, Finished | Exited)
        inbox.queue.put_nowait(event)

    def fail_questions(self) -> None:
        for number, future in self.answers.items():
            if not future.done():
                future.set_result(Answer(number, "the sandbox has ended", b""))

    def _note_exit(self, event: Exited) -> None:
        self.exited = event
        self.settled.set()
        for inbox in self.inboxes.values():
            self.deliver(inbox, event)
        if self.overhear:
            self.overhear(event)
        if self.on_exit:
            self.on_exit()
        if self.closed:
            self._forget()

    def _forget(self) -> None:
        self._supervisor.mailboxes.pop(self.id, None)
        self.fail_questions()


@dataclass(frozen=True)
class Note:
    """Private files that a supervisor keeps for a replay, for as long as this is referred to."""

    number: int


class Supervisor:
    """The host's handle on a sandbox's supervisor, which all kernels of the sandbox share."""

    def __init__(
        self,
        connect: Callable[[Listener], Link],
        basis: Basis,
        sandbox: SandboxInfo,
        proxy: Proxy | None,
    ) -> None:
        blueprint = basis.blueprint
        self.sandbox, self.basis = sandbox, basis
        self.passed_over: dict[str, str] = {}
        """The sandboxes that were tried first, and why each failed."""
        self.grants = blueprint.grants
        self.proxy = proxy
        self.isolated = False
        self.refused: protocol.Refused | None = None
        """Why a sandbox with no template could not build its kernel."""
        self.live = protocol.Live()
        self.was_out_of_memory: Callable[[], bool] = lambda: False
        self.rank: Callable[[Mapping[int, int]], None] = lambda _: None
        """Sets the scores of the sandbox's processes for the out-of-memory killer."""
        self.expect_completions: Callable[[], object] = lambda: None
        """Asks the template to make the first completion quick for later sessions."""
        self.mailboxes: dict[int, Mailbox] = {}
        self.users = self.spares = 0
        """How many of its kernels have not been closed. Spare copies are counted apart."""
        self.folder_users: Counter[int] = Counter()
        """How many of both kinds each set of private folders has, by its number."""
        self.new_folders = itertools.count(1).__next__
        self.edited_folders: set[int] = set()
        """The private folders that the host has changed since their files were last noted."""
        self.shared_folders: set[int] = set()
        """Those that have had two sessions."""
        self.notes: weakref.WeakSet[Note] = weakref.WeakSet()
        self.new_note = itertools.count(1).__next__
        self._next_id = self._extra_tasks = 0
        self._old_preload: str | None = None
        self._memory_mb = blueprint.policy.memory_mb
        # The output, and a reply and an echo of the code, each of which may be as large.
        self.room = 4 * max(blueprint.limits.output, protocol.MIB) + 16 * protocol.MIB
        self.link = connect(Listener(self.room // 2, self._on_frame, self._on_lost))
        if proxy:
            proxy.send = lambda payload: self.link.send(protocol.TUNNEL, 0, payload)

    def enrol(self, mailbox: Mailbox) -> int:
        """Give a mailbox an id. The first is 0, the kernel that the supervisor starts unasked."""
        while self._next_id in self.mailboxes:
            self._next_id = self._next_id % (_IDS - 1) + 1
        number, self._next_id = self._next_id, self._next_id % (_IDS - 1) + 1
        self.mailboxes[number] = mailbox
        return number

    async def allow_a_spare(self) -> None:
        """Keep a container's spare copies from using up its cells' processes, or raise CannotFork.

        Only the engine can raise that limit, and it is slow. So it is asked for several at once.
        """
        wanted = min(self.spares + 2, protocol.SPARE_TASKS)
        if wanted > self._extra_tasks and hasattr(self.link, "container"):
            wanted += -wanted % 16
            try:
                await in_thread(self.link.container.allow_tasks, wanted)
            except CannotStart as error:
                if "hard_process_limit" not in self.sandbox.unenforced:
                    raise CannotFork(f"cannot keep a spare copy: {error}") from None
            self._extra_tasks = wanted

    def note_restart(self) -> None:
        """Note whether a preloaded module has changed, since a restart brings back the old code."""
        self._old_preload = self.basis.sources and self.basis.sources.changed()

    def why_outdated(self) -> str | None:
        """Why a cell that ran here may have used what the host has since replaced."""
        if self.sandbox.name != "none" and (path := self.basis.held.changed()):
            return (
                f"{path} has been replaced or removed, and this session cannot see that. {_ANEW}. "
                "To follow such changes, grant the folder that holds it"
            )
        if path := self._old_preload:
            return f"{path} has changed, and the restart brought back the preloaded one. {_ANEW}"
        return None

    async def close(self) -> None:
        """Returns when the sandbox's other processes are gone, and the supervisor is exiting."""
        self.link.hang_up()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    await self.link.closed.wait()
        finally:
            self.link.abort("it was closed")

    async def ended(self) -> None:
        """Wait until its link has closed, and nothing on the host works for it any more."""
        await self.link.closed.wait()
        if self.proxy:
            await self.proxy.stopped()

    def _on_frame(self, frame: protocol.Frame) -> None:
        if frame.kind == protocol.TUNNEL:
            if not self.proxy:
                raise protocol.ProtocolError("a tunnel was opened with no allow-list")
            self.proxy.on_frame(frame.payload)
            return
        event = protocol.parse(frame, untrusted_json)
        if isinstance(event, Exited) and self.was_out_of_memory() and event.cause is None:
            event = event._replace(cause="memory")  # its supervisor cannot see that cgroup
        if isinstance(event, Finished | Exited):
            self.live = (event.summary if isinstance(event, Exited) else event).live
        if isinstance(event, protocol.Live):
            self.live = event
        elif isinstance(event, protocol.Ranks):
            self.rank(dict(event.scores))
        elif isinstance(event, protocol.Refused):
            self.refused = event
        elif isinstance(event, protocol.Isolated):
            if event.namespaces_open and not self.isolated:
                gaps = [*self.sandbox.unenforced, "namespaces"]
                self.sandbox = SandboxInfo(name=self.sandbox.name, unenforced=gaps)
            self.isolated = True
        elif mailbox := self.mailboxes.get(frame.kernel):  # or the kernel has been replaced
            mailbox.put(event, len(frame.payload))

    def _on_lost(self, reason: str, out_of_memory: bool) -> None:
        if self.proxy:
            self.proxy.stop()
        exited = Exited("lost", log=reason)
        if out_of_memory or self.was_out_of_memory():
            exited = Exited("memory", summary=Finished(peak_memory_mb=self._memory_mb))
        for mailbox in list(self.mailboxes.values()):
            mailbox.put(exited)
            mailbox.fail_questions()
