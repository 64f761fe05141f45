"""Jupyter messages as WebSocket frames, in the three ways that clients want them."""

import itertools
import json
import struct
from dataclasses import dataclass
from typing import Any

from jupyter_client.jsonutil import json_default
from pydantic_core import from_json

from ..inside.protocol import MIB, Message

V1 = "v1.kernel.websocket.jupyter.org"
MAX_RELAYED = 10 * MIB - 4096
_PARTS = ("header", "parent_header", "metadata", "content")
_MAX_BUFFERS = 10_000


@dataclass(frozen=True)
class Packed:
    """A message, made into JSON once for all clients."""

    channel: str
    kind: str
    id: str
    parent: Message
    parts: tuple[bytes, ...]
    buffers: tuple[bytes, ...]
    size: int

    @classmethod
    def of(cls, message: Message) -> "Packed":
        parts, buffers = tuple(_dump(message[key]) for key in _PARTS), tuple(message["buffers"])
        size = 200 + sum(map(len, parts + buffers))
        about = (message[key] for key in ("channel", "msg_type", "msg_id", "parent_header"))
        return cls(*about, parts=parts, buffers=buffers, size=size)

    def in_v1(self) -> bytes:
        parts = [self.channel.encode(), *self.parts, *self.buffers]
        offsets = [*itertools.accumulate(map(len, parts), initial=8 * (len(parts) + 2))]
        return b"".join([struct.pack(f"<{len(offsets) + 1}Q", len(offsets), *offsets), *parts])

    def in_json(self) -> str | bytes:
        """The frame for Jupyter's JSON protocol, which is binary if the message has buffers."""
        head = _dump({"channel": self.channel, "msg_id": self.id, "msg_type": self.kind})[:-1]
        fields = (
            b',"%s":%s' % (key.encode(), part) for key, part in zip(_PARTS, self.parts, strict=True)
        )
        text = b"".join([head, *fields, b"}" if self.buffers else b',"buffers":[]}'])
        if not self.buffers:
            return text.decode()
        parts = [text, *self.buffers]
        offsets = itertools.accumulate(map(len, parts[:-1]), initial=4 * (len(parts) + 1))
        return b"".join([struct.pack(f"!{len(parts) + 1}I", len(parts), *offsets), *parts])


def for_relay(message: Message, size: int) -> tuple[Message | None, str]:
    """The part of a message that a Jupyter server in gateway mode can pass on, and what was cut.

    Such a server dies on a binary frame, and drops the connection on a large frame.
    """
    content, kind, problem = message["content"], message["msg_type"], ""
    if message["buffers"]:
        size -= sum(map(len, message["buffers"]))
        if isinstance(data := content.get("data"), dict) and "buffer_paths" in data:
            content = {**content, "data": {**data, "buffer_paths": []}}
        message = {**message, "content": content, "buffers": []}
        problem = "a widget's binary data, which Jupyter's --gateway-url cannot carry"
    if size <= MAX_RELAYED:
        return message, problem
    problem = "a message over 10 MB, which Jupyter's --gateway-url cannot carry"
    if message["channel"] == "iopub":
        return None, problem
    refusal = {"status": "error", "ename": "TooLarge", "evalue": problem, "traceback": []}
    if kind == "execute_reply":
        refusal |= {"execution_count": content.get("execution_count")}
    return {**message, "content": refusal, "metadata": {}}, problem


def parse(frame: str | bytes, protocol: str | None) -> Message:
    """The message in a client's frame. Raises ValueError if the frame is malformed."""
    try:
        if isinstance(frame, str):
            return {**_object(frame.encode(errors="replace")), "buffers": []}
        if protocol == V1:
            channel, *parts = _cut(frame, "<", "Q")[:-1]
            named = dict(zip(_PARTS, map(_object, parts[:4]), strict=True))
            return {**named, "channel": channel.decode(), "buffers": parts[4:]}
        text, *buffers = _cut(frame, "!", "I")
        return {**_object(text), "buffers": buffers}
    except struct.error:
        raise ValueError("its offsets are cut short") from None


def _cut(frame: bytes, order: str, kind: str) -> list[bytes]:
    (count,) = struct.unpack_from(order + kind, frame)
    if count > _MAX_BUFFERS:
        raise ValueError(f"it has over {_MAX_BUFFERS:,} parts")
    offsets = struct.unpack_from(f"{order}{count}{kind}", frame, struct.calcsize(order + kind))
    if [*offsets] != sorted(offsets):
        raise ValueError("its offsets are out of order")
    return [frame[start:end] for start, end in itertools.pairwise([*offsets, len(frame)])]


def _object(text: bytes) -> dict[str, Any]:
    if not isinstance(found := from_json(text, allow_inf_nan=False), dict):
        raise ValueError("it is not a JSON object")
    return found


def _dump(part: Any) -> bytes:
    return json.dumps(part, default=json_default, ensure_ascii=False).encode(errors="replace")
