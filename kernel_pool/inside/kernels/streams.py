"""`sys.stdout`, `sys.stderr` and the message session of a single-threaded kernel."""

from __future__ import annotations

import contextvars
import io
import json
import threading
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session, extract_header

from .. import packets
from .connection import Connection, Message

Parent = tuple[Message, int]  # a request's header, and its tag in packets


def _default(value: Any) -> Any:
    if isinstance(value, datetime) and value.tzinfo:
        return value.isoformat().replace("+00:00", "Z")
    return json_default(value)


_encode = json.JSONEncoder(default=_default, ensure_ascii=False, allow_nan=False).encode


def pack(document: Any) -> bytes:
    try:
        text = _encode(document)
    except (TypeError, ValueError):
        text = _encode(json_clean(document))
    return text.encode("utf-8", "replace")


class LinkSession(Session):
    """Sends over the connection. The "socket" that callers name is the name of a channel."""

    connection: Connection | None = None
    answered: Message | None = None  # the request that was last replied to

    def send(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        stream: str,
        msg_or_type: Message | str,
        content: Message | None = None,
        parent: Message | None = None,
        ident: Any = None,
        buffers: list[Any] | None = None,
        track: bool = False,
        header: Message | None = None,
        metadata: Message | None = None,
    ) -> Message:
        if isinstance(msg_or_type, str):
            message = self.msg(msg_or_type, content, parent, header, metadata)
        else:
            message = msg_or_type
        if self.connection:
            self.connection.send(stream, message, buffers or message.get("buffers") or (), pack)
        if stream == "shell":
            self.answered = parent
        return message


class LinkStream(io.TextIOBase):
    """Writes through at once, under the request that the writing task or thread belongs to."""

    encoding = "UTF-8"  # pyright: ignore[reportAssignmentType]

    def __init__(self, session: LinkSession, name: str) -> None:
        self.session = session
        self.name = name
        self.writer: packets.Writer | None = None
        self._kind = packets.STDOUT if name == "stdout" else packets.STDERR
        self._parent: contextvars.ContextVar[Parent] = contextvars.ContextVar("parent")
        self._latest: Parent = ({}, 0)
        self._local = threading.local()
        self._hooked = False
        self._dirty = False

    def write(self, string: str) -> int:
        if not isinstance(string, str):
            raise TypeError(f"write() argument must be str, not {type(string)}")
        if self.writer is None:  # still in the template, which looks at what imports print
            with open(self.fileno(), "w", closefd=False, errors="replace") as file:
                return file.write(string)
        header, tag = self._parent.get(None) or self.thread_parent()
        self._dirty = True
        text = self._through_hooks(string, header) if self._hooked else string
        self.writer.text(self._kind, tag, text)
        return len(string)

    def writelines(self, lines: Iterable[str]) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        if self._dirty and self.writer:
            self._dirty = False
            self.writer.send(packets.FLUSH_STDOUT + self._kind, 0)

    def close(self) -> None:
        """The stream outlives a cell that closes it, since the kernel needs it."""

    @property
    def closed(self) -> bool:
        return False

    def fileno(self) -> int:
        return 1 + self._kind

    def isatty(self) -> bool:
        return False

    def writable(self) -> bool:
        return True

    def thread_parent(self) -> Parent:
        """The parent for a thread that has none of its own."""
        return self._latest

    @property
    def parent_header(self) -> Message:
        return (self._parent.get(None) or self.thread_parent())[0]

    @parent_header.setter
    def parent_header(self, header: Message) -> None:
        self.set_parent(header)

    def set_parent(self, parent: Message) -> None:
        self._latest = parent_of(parent)
        self._parent.set(self._latest)

    def set_thread_parent(self, parent: Message) -> contextvars.Token[Parent]:
        return self._parent.set(parent_of(parent))

    def reset_thread_parent(self, token: contextvars.Token[Parent]) -> None:
        self._parent.reset(token)

    def register_hook(self, hook: Callable[[Message], Message | None]) -> None:
        self._hooked = True
        vars(self._local).setdefault("hooks", []).append(hook)

    def unregister_hook(self, hook: Callable[[Message], Message | None]) -> bool:
        hooks = getattr(self._local, "hooks", [])
        if hook not in hooks:
            return False
        hooks.remove(hook)
        return True

    def _through_hooks(self, text: str, header: Message) -> str:
        message = self.session.msg("stream", {"name": self.name, "text": text}, header)
        for hook in getattr(self._local, "hooks", ()):
            message = hook(message)
            if message is None:
                return ""
        return message["content"]["text"]


def parent_of(message: Message) -> Parent:
    header = extract_header(message)
    return header, packets.tag_of(header.get("msg_id", ""))
