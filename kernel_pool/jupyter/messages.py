"""A front end's requests, and the messages that answer them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session

from ..errors import InvalidRequest
from ..inside.protocol import MIB, Key, Message

Send = Callable[[Message], None]
"""It never waits. The message names its `channel`."""

MAX_MESSAGE = 48 * MIB
_HEADER = ("msg_id", "msg_type", "session", "username", "date", "version")
_LONGEST_FIELD = 256


@dataclass(frozen=True)
class Asked:
    channel: str
    header: dict[str, str]
    content: dict[str, Any]
    metadata: dict[str, Any]
    buffers: list[bytes]
    respond: Send
    """To the one client that asked."""
    size: int = 0

    @property
    def kind(self) -> str:
        return self.header["msg_type"]

    @classmethod
    def of(cls, message: Message, respond: Send) -> "Asked":
        """Raises InvalidRequest if a kernel could not be sent it."""
        parts = [message.get(key) or {} for key in ("header", "content", "metadata")]
        if not all(isinstance(part, dict) for part in parts):
            raise InvalidRequest("its header, content and metadata must be objects")
        try:
            text = json.dumps(parts, default=json_default, allow_nan=False)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequest(f"it is not plain JSON ({type(error).__name__})") from None
        given, content, metadata = json.loads(text)
        header = {key: given[key] for key in _HEADER if _is_field(given.get(key))}
        if not (header.get("msg_id") and header.get("msg_type")):
            raise InvalidRequest("its header needs a msg_id and a msg_type, as short text")
        buffers = [bytes(buffer) for buffer in message.get("buffers") or ()]
        if (size := len(text) + sum(map(len, buffers))) > MAX_MESSAGE:
            raise InvalidRequest(f"it is over {MAX_MESSAGE // MIB} MB; put the data in a file")
        # Keys like these give orders to the sandbox.
        metadata = {key: value for key, value in metadata.items() if not key.startswith(Key.OURS)}
        header = {"session": "", "username": "", "version": "5.3", **header}
        if (channel := message.get("channel") or "shell") not in ("shell", "control", "stdin"):
            raise InvalidRequest("its channel must be shell, control or stdin")
        return cls(channel, header, content, {**metadata, Key.LIVE: 1}, buffers, respond, size)


def _is_field(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_FIELD and value.isprintable()


class Voice:
    """Makes every message that a front end gets, so that none has a sandbox's header."""

    def __init__(self, publish: Send) -> None:
        self._publish = publish
        self.session = Session(username="kernel")

    def publish(
        self, kind: str, content: Message, parent: Message, like: Message | None = None
    ) -> None:
        """`like` gives the metadata and the buffers."""
        self._publish(self._make("iopub", kind, content, parent, like or {}))

    def status(self, state: str, parent: Message) -> None:
        self.publish("status", {"execution_state": state}, parent)

    def note(self, text: str, parent: Message) -> None:
        self._publish(self.note_of(text, parent))

    def note_of(self, text: str, parent: Message) -> Message:
        content = {"name": "stderr", "text": f"kpool: {text}\n"}
        return self._make("iopub", "stream", content, parent, {})

    def reply(self, asked: Asked, content: Message, like: Message | None = None) -> None:
        kind = f"{asked.kind.removesuffix('_request')}_reply"
        asked.respond(self._make(asked.channel, kind, content, asked.header, like or {}))

    def prompt(self, asked: Asked, content: Message) -> None:
        asked.respond(self._make("stdin", "input_request", content, asked.header, {}))

    def answer(self, asked: Asked, content: Message) -> None:
        """All that is said about a request which reaches no kernel."""
        self.status("busy", asked.header)
        if asked.kind.endswith("_request"):
            self.reply(asked, content)
        self.status("idle", asked.header)

    def _make(
        self, channel: str, kind: str, content: Message, parent: Message, like: Message
    ) -> Message:
        told = like.get("metadata", {}).items()
        metadata = {key: value for key, value in told if not key.startswith(Key.OURS)}
        message = self.session.msg(kind, content, metadata=metadata)
        message["header"]["version"] = "5.3"
        message.update(parent_header=parent, channel=channel, buffers=like.get("buffers") or [])
        return message


def failure(name: str, message: str) -> Message:
    """The content of an `error` message."""
    return {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}


def refusal(name: str, message: str) -> Message:
    """The content of a reply."""
    return {"status": "error", **failure(name, message)}
