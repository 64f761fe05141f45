"""The WebSockets of a Jupyter kernel. A client that reconnects gets the messages that it missed."""

import asyncio
import contextlib
import itertools
import os
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.http11 import Request
from websockets.protocol import State

from ..errors import PoolBusy
from ..inside.protocol import MIB, Message
from ..jupyter.bridge import UNDO
from ..service.sessions import Hosted, Sessions
from ..tasks import Tasks
from . import frames
from .frames import Packed

EXTENSION = "kpool.receipts"
_RECEIPT_SIZE = 8  # bytes in our pings; uvicorn's own have 4

MAX_CONNECTIONS = 32
AWAY_FOR = 900  # seconds that messages are kept for a client whose connection has ended
_MAX_AWAY = 8
_ROOM = 32 * MIB
_TO_FLUSH = 2  # seconds, for a kernel's last messages


class ReceiptProtocol(WebSocketsSansIOProtocol):
    """Tells which WebSocket messages have reached a client, with no help from the client's code.

    A numbered ping goes just ahead of each message, and every WebSocket library answers pings. A
    message whose ping had no answer when the connection ended was never read. The application finds
    this object among the scope's extensions, and sends each message with a `receipt` number.
    """

    on_receipt: Callable[[int], None] | None = None

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if scope := getattr(self, "scope", None):
            scope["extensions"][EXTENSION] = self

    def handle_pong(self, event: Frame) -> None:
        if len(event.data) == _RECEIPT_SIZE and self.on_receipt:
            self.on_receipt(int.from_bytes(event.data))
        else:
            super().handle_pong(event)

    async def send(self, message: Any) -> None:
        if "receipt" in message:
            await self.writable.wait()
            if self.conn.state is State.OPEN and not self.disconnected:
                self.conn.send_ping(message["receipt"].to_bytes(_RECEIPT_SIZE))
        await super().send(message)


class Outbox:
    """The messages that one client has yet to get. It outlasts the client's connection."""

    def __init__(self, room: int, note: Callable[[str, Message], Packed]) -> None:
        """`room` is in bytes. `note(text, parent)` makes the message that replaces dropped ones."""
        self.left_at: float | None = None
        """When the client's connection ended. None while it is connected."""
        self._room, self._note = room, note
        self._waiting: deque[Packed] = deque()
        self._sent: deque[tuple[int, Packed]] = deque()  # with no receipt yet
        self._size = 0
        self._numbers = itertools.count(1)
        self._filled = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def put(self, message: Packed) -> None:
        self._waiting.append(message)
        self._size += message.size
        if self._size > self._room:
            self._make_room()
        self._filled.set()

    async def take(self) -> tuple[int, Packed]:
        """The next message, with the number for its receipt."""
        while not self._waiting:
            self._filled.clear()
            await self._filled.wait()
        self._sent.append((next(self._numbers), self._waiting.popleft()))
        return self._sent[-1]

    def received(self, number: int) -> None:
        while self._sent and self._sent[0][0] <= number:
            self._size -= self._sent.popleft()[1].size

    def hang_up(self) -> None:
        """Note that the connection has ended. Messages with no receipt will be sent again."""
        self.left_at = time.monotonic()
        while self._sent:
            self._waiting.appendleft(self._sent.pop()[1])

    def _make_room(self) -> None:
        """Drop the oldest outputs first, since a client would hang without replies and statuses."""
        goal = self._room * 3 // 4
        while self._sent and self._size > goal:
            self._size -= self._sent.popleft()[1].size
        for only_outputs in (True, False):
            kept: deque[Packed] = deque()
            noted: set[object] = set()
            for each in self._waiting:
                is_output = each.channel == "iopub" and each.kind != "status"
                if self._size <= goal or (only_outputs and not is_output):
                    kept.append(each)
                    continue
                self._size -= each.size
                if only_outputs and (cell := each.parent.get("msg_id")) not in noted:
                    noted.add(cell)
                    kept.append(self._note("output was left out, as it was not read", each.parent))
                    self._size += kept[-1].size
            self._waiting = kept


@dataclass
class _Client:
    outbox: Outbox
    is_relay: bool = False
    """Whether the client is a Jupyter server in gateway mode."""
    hang_up: Callable[[], None] | None = None
    warned: tuple[object, str] | None = None


class Channels:
    """A kernel of Jupyter's API: a view of a session, with its clients' WebSockets."""

    def __init__(
        self,
        name: str,
        hosted: Hosted,
        sessions: Sessions,
        owns: bool,
        table: dict[str, "Channels"],
    ) -> None:
        """Unless the kernel `owns` the session, shutting it down leaves the session open."""
        self.id, self.name, self.hosted = str(uuid.uuid4()), name, hosted
        self._sessions, self._owns, self._table = sessions, owns, table
        self._clients: dict[str, _Client] = {}
        self._dismissed = asyncio.Event()
        self._tasks = Tasks()
        table[self.id] = self
        if not hosted.viewers:
            hosted.control.keep_undo(UNDO)
        hosted.viewers.append(self)

    @property
    def connections(self) -> int:
        return sum(each.hang_up is not None for each in self._clients.values())

    def model(self) -> dict[str, Any]:
        used = datetime.fromtimestamp(self.hosted.last_used, UTC)
        return {
            "id": self.id,
            "name": self.name,
            "last_activity": used.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "execution_state": "busy" if self.hosted.busy else "idle",
            "connections": self.connections,
        }

    def publish(self, message: Message) -> None:
        self._forget_the_long_gone()
        packed = Packed.of(message) if self._clients else None
        for client in self._clients.values():
            self._put(client, message, packed)

    def dismiss(self) -> None:
        self._table.pop(self.id, None)
        if self in self.hosted.viewers:
            self.hosted.viewers.remove(self)
            if not self.hosted.viewers:
                self.hosted.control.keep_undo(0)
        self._dismissed.set()

    async def shut_down(self) -> None:
        if self._owns:
            self._table.pop(self.id, None)
            await self._sessions.close(self.hosted)
        else:
            self.dismiss()

    async def serve(self, socket: WebSocket, session_id: str) -> None:
        """Serve a WebSocket. A client that returns with its `session_id` gets what it missed."""
        client = self._admit(session_id)
        client.is_relay = socket.headers.get("user-agent", "").startswith("Tornado/")
        protocol = frames.V1 if frames.V1 in socket.scope["subprotocols"] else None
        client.is_relay &= protocol is None
        link: ReceiptProtocol = socket.scope["extensions"][EXTENSION]
        tasks: list[asyncio.Task[Any]] = []

        def hang_up() -> None:
            if client.hang_up is hang_up:
                client.hang_up = link.on_receipt = None
                client.outbox.hang_up()
                for task in tasks:
                    task.cancel()

        client.hang_up, client.outbox.left_at = hang_up, None
        link.on_receipt = client.outbox.received
        try:
            await socket.accept(protocol)
            if client.hang_up is hang_up:
                work = (
                    self._read(socket, protocol, client),
                    _write(socket, protocol, client.outbox),
                )
                tasks += map(asyncio.create_task, (*work, self._flush_at_the_end(client)))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up()
            await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(RuntimeError, OSError, WebSocketDisconnect):
            await asyncio.wait_for(socket.close(), _TO_FLUSH)

    def _admit(self, session_id: str) -> _Client:
        self._forget_the_long_gone()
        client = self._clients.get(session_id)
        if client and client.hang_up and session_id:  # its old connection has died unnoticed
            client.hang_up()
        elif client and client.hang_up:
            client, session_id = None, os.urandom(8).hex()
        if self.connections >= MAX_CONNECTIONS:
            raise PoolBusy(f"this kernel has {MAX_CONNECTIONS} connections; close some")
        room = max(_ROOM, int(2 * self.hosted.live.policy.output_mb * MIB))
        return self._clients.setdefault(session_id, client or _Client(Outbox(room, self._note)))

    def _forget_the_long_gone(self) -> None:
        away = sorted(
            (c.outbox.left_at, key) for key, c in self._clients.items() if c.outbox.left_at
        )
        for index, (left_at, key) in enumerate(away):
            if len(away) - index > _MAX_AWAY or time.monotonic() - left_at > AWAY_FOR:
                del self._clients[key]

    def _put(self, client: _Client, message: Message, packed: Packed | None = None) -> None:
        packed = packed or Packed.of(message)
        if not client.is_relay or not (packed.buffers or packed.size > frames.MAX_RELAYED):
            client.outbox.put(packed)
            return
        passing, problem = frames.for_relay(message, packed.size)
        if passing:
            client.outbox.put(Packed.of(passing))
        if client.warned != (warning := (packed.parent.get("msg_id"), problem)):
            client.warned = warning
            client.outbox.put(self._note(f"left out {problem}", packed.parent))

    def _note(self, text: str, parent: Message) -> Packed:
        return Packed.of(self.hosted.outgoing.note_of(text, parent))

    async def _read(self, socket: WebSocket, protocol: str | None, client: _Client) -> None:
        def respond(message: Message) -> None:
            self._put(client, message)

        while (event := await socket.receive())["type"] == "websocket.receive":
            try:
                message = frames.parse(event.get("text") or event.get("bytes") or "", protocol)
            except ValueError as error:
                client.outbox.put(self._note(f"a message was refused: {error}", {}))
            else:
                self.hosted.receive(message, respond, self._asked_to_shut_down)

    def _asked_to_shut_down(self, restart: bool) -> None:
        self._tasks.start(self.hosted.restart() if restart else self.shut_down())

    async def _flush_at_the_end(self, client: _Client) -> None:
        await self._dismissed.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TO_FLUSH):
                while not client.outbox.is_empty:
                    await asyncio.sleep(0.01)


async def _write(socket: WebSocket, protocol: str | None, outbox: Outbox) -> None:
    for count in itertools.count(1):
        number, message = await outbox.take()
        frame = message.in_v1() if protocol else message.in_json()
        kind = "text" if isinstance(frame, str) else "bytes"
        await socket.send({"type": "websocket.send", kind: frame, "receipt": number})
        if count % 64 == 0:  # a long backlog must not hold up other clients
            await asyncio.sleep(0)
