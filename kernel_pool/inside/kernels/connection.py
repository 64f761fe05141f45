"""A kernel's two lines to its supervisor: requests in, Jupyter messages out."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from typing import Any

from .. import frames, packets

Message = dict[str, Any]

_UNCOUNTED = {"status", "execute_input"}


class Connection:
    def __init__(self, requests: socket.socket, writer: packets.Writer, limit: int) -> None:
        requests.setblocking(False)
        self.requests = requests
        self.writer = writer
        self.closed = False
        self.memory_limit = 0  # the session's, in bytes
        self._limit = limit
        self._decoder = frames.Decoder(frames.MAX_REQUEST)

    def receive(self) -> list[Message]:
        """The requests that have arrived. It sets `closed` when the supervisor wants us to exit."""
        try:
            data = self.requests.recv(65536)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        self.closed = not data
        messages = []
        for frame in self._decoder.feed(data):
            message, buffers = frames.load(frame.payload)
            header = message["header"]
            message.update(msg_id=header["msg_id"], msg_type=header["msg_type"])
            message["buffers"] = [memoryview(buffer) for buffer in buffers]
            messages.append(message)
        return messages

    def ready(self, language_info: Any) -> None:
        event = {"event": "ready", "language_info": language_info}
        self.writer.payload(packets.READY, frames.join(frames.dump(event)))

    def send(
        self, channel: str, message: Message, buffers: Sequence[Any], pack: Callable[[Any], bytes]
    ) -> None:
        """Send a message. One that is larger than the output limit loses its middle."""
        kind = _kind(channel, message)
        document = {key: message[key] for key in ("header", "parent_header", "metadata", "content")}
        document["channel"] = channel
        parts = [bytes(buffer) for buffer in buffers]
        limit = self._limit if kind == packets.OUTPUT else max(self._limit, frames.MIB)
        # Text is measured before it is packed, which would copy it twice more.
        packed = b"" if _text_size(document["content"]) > limit else pack(document)
        if not packed or len(packed) + sum(map(len, parts)) > limit:
            document["content"] = _shorten(document["content"], limit // 4)
            if message["header"]["msg_type"] != "execute_input":
                document["metadata"] = {**document["metadata"], "kpool_truncated": True}
            packed, parts = pack(document), []
        self.writer.payload(kind, frames.join(packed, parts))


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
