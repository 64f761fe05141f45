"""A kernel's two lines to its supervisor: requests in, Jupyter messages out."""

from __future__ import annotations

import array
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from .. import packets, protocol
from ..branching.forking import HoldOrder
from ..protocol import Key, Message

_ROOM_FOR_FDS = socket.CMSG_SPACE(16)
_UNCOUNTED = {"status", "execute_input"}


def is_terse(request: Message) -> bool:
    """Whether the sender wants no busy status, and no echo of its code."""
    return Key.TERSE in request["metadata"]


class Connection:
    def __init__(
        self, requests: socket.socket, writer: packets.Writer, limit: int, setup: protocol.Setup
    ) -> None:
        requests.setblocking(False)
        self.requests = requests
        self.writer = writer
        self.closed = False
        self.memory_limit = 0  # the session's, in bytes
        self.setup = setup
        self.leaves_others = False
        """Other kernels go on, and may need what this one's exit handlers would remove."""
        self.is_direct = False
        """The kernel makes its own messages, so the idle status follows a reply at once."""
        self.echoes = False
        """The echo of the cell's code follows the next busy status at once."""
        self.unread_fds: list[int] = []
        """Those that have come ahead of their orders."""
        self._limit = limit
        self._decoder = protocol.Decoder(protocol.MAX_REQUEST)

    def receive(self) -> list[Message | HoldOrder]:
        """The requests that have arrived. It sets `closed` when the supervisor wants us to exit."""
        try:
            data, extra, _, _ = self.requests.recvmsg(65536, _ROOM_FOR_FDS, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return []
        except ConnectionError:
            data, extra = b"", []
        self.closed = not data
        for _, _, fds in extra:
            self.unread_fds += array.array("i", fds)
        messages = []
        for frame in self._decoder.feed(data):
            if frame.kind == protocol.CONTROL:
                order = protocol.unpack(frame.payload)[0]
                if isinstance(order, protocol.Leave):
                    self.leaves_others = True
                else:  # Linux drops the socket if we have too many files open
                    messages.append(
                        HoldOrder(order, self.unread_fds.pop(0) if self.unread_fds else -1)
                    )
                continue
            message, buffers = protocol.load(frame.payload)
            header = message["header"]
            message.update(msg_id=header["msg_id"], msg_type=header["msg_type"])
            message["buffers"] = [memoryview(buffer) for buffer in buffers]
            messages.append(message)
        return messages

    def renew(self, setup: protocol.Setup) -> None:
        """Start afresh in a copy, whose descriptors are new. Unread orders were the original's."""
        self.setup, self.closed = setup, False
        self._decoder = protocol.Decoder(protocol.MAX_REQUEST)
        while self.unread_fds:
            os.close(self.unread_fds.pop())

    def scratch(self) -> str:
        """A folder that is this kernel's alone, and is removed when it ends."""
        os.makedirs(self.setup.scratch, 0o700, exist_ok=True)
        return self.setup.scratch

    def ready(self, event: protocol.Ready) -> None:
        self.writer.payload(packets.READY, protocol.pack(event))

    def started(self) -> None:
        """Tell only the supervisor that a terse request has begun."""
        self.writer.notice(packets.STARTED)

    def send(
        self, channel: str, message: Message, buffers: Sequence[Any], pack: Callable[[Any], bytes]
    ) -> None:
        """Send a message. One that is larger than the output limit loses its middle."""
        kind = _kind(channel, message)
        document = {key: message[key] for key in ("header", "parent_header", "metadata", "content")}
        document["channel"] = channel
        parts = [bytes(buffer) for buffer in buffers]
        limit = self._limit if kind == packets.OUTPUT else max(self._limit, protocol.MIB)
        # Text is measured before it is packed, which would copy it twice more.
        packed = b"" if _text_size(document["content"]) > limit else pack(document)
        if not packed or len(packed) + sum(map(len, parts)) > limit:
            document["content"] = _shorten(document["content"], limit // 4)
            if message["header"]["msg_type"] != "execute_input":
                document["metadata"] = {**document["metadata"], Key.TRUNCATED: True}
            packed, parts = pack(document), []
        more = self.is_direct and (channel == "shell" or (kind == packets.STARTED and self.echoes))
        self.writer.payload(kind, protocol.join(packed, parts), more=more)


def _kind(channel: str, message: Message) -> int:
    msg_type = message["header"]["msg_type"]
    if msg_type == "status" and message["parent_header"].get("msg_type") == "execute_request":
        return packets.STARTED if message["content"]["execution_state"] == "busy" else packets.DONE
    return packets.OUTPUT if channel == "iopub" and msg_type not in _UNCOUNTED else packets.MESSAGE


def _text_size(content: Message) -> int:
    data = content.get("data")
    values = (data if isinstance(data, dict) else content).values()
    return sum(len(value) for value in values if isinstance(value, str))


def _shorten(content: Message, room: int) -> Message:
    short = {key: _cut(value, room // 2) for key, value in content.items()}
    data = content.get("data")
    if isinstance(data, dict) and "comm_id" in content:
        short["data"] = {}
    elif isinstance(data, dict):
        # Half an image is no image, so only the plain text stays.
        text = _cut(data.get("text/plain", ""), room)
        if set(data) != {"text/plain"}:
            text = f"{text}\n[kpool: rich output cut here; raise --max-output]"
        short.update(data={"text/plain": text}, metadata={})
    return short


def _cut(value: Any, room: int) -> Any:
    if isinstance(value, str) and len(value) > room:
        half = room // 2
        note = f"[kpool: {len(value) - 2 * half:,} characters cut here; raise --max-output]"
        return f"{value[:half]}\n{note}\n{value[len(value) - half :]}"
    if isinstance(value, list):
        kept = value if len(value) <= 32 else value[:16] + value[-16:]
        return [_cut(item, max(room // max(len(kept), 1), 64)) for item in kept]
    if isinstance(value, dict):
        return {key: _cut(item, room // len(value)) for key, item in value.items()}
    return value
