"""The requests of a front end, and the messages that answer them and show a cell."""

import asyncio
import html
import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session

from ..errors import InvalidRequest, KernelPoolError
from ..inside.protocol import MIB, Key, Message
from ..kernels import outputs
from ..result import Finding, Result
from ..session.control import Control

Send = Callable[[Message], None]
"""Sends a message on the `channel` that it names, and never waits."""

MAX_MESSAGE = 48 * MIB
_HEADER = ("msg_id", "msg_type", "session", "username", "date", "version")
_LONGEST_FIELD = 256

_NAMES = {
    "crashed": "KernelDied",
    "out_of_memory": "OutOfMemory",
    "timeout": "Timeout",
    "rejected": "Rejected",
    "interrupted": "KeyboardInterrupt",
}
_COLOURS = {"info": "#4b7fc4", "warning": "#b97d00", "error": "#d8433b"}
_MAX_FINDINGS = 100


@dataclass(frozen=True)
class Incoming:
    """A message from a front end, after its checks."""

    channel: str
    header: dict[str, str]
    content: dict[str, Any]
    metadata: dict[str, Any]
    buffers: list[bytes]
    respond: Send
    """Sends a message only to the client that sent this one."""
    size: int = 0

    @property
    def kind(self) -> str:
        return self.header["msg_type"]

    @classmethod
    def of(cls, message: Message, respond: Send) -> "Incoming":
        """Check a front end's message. Raises InvalidRequest if it is unfit for a kernel."""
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


class Outgoing:
    """Makes every message that a front end gets, so that none has a sandbox's header."""

    def __init__(self, publish: Send) -> None:
        self._publish = publish
        self.session = Session(username="kernel")
        self._busy_for: Message | None = None

    def publish(
        self, kind: str, content: Message, parent: Message, like: Message | None = None
    ) -> None:
        """Send a message to every front end, with the metadata and the buffers of `like`."""
        self._publish(self._make("iopub", kind, content, parent, like or {}))

    def status(self, state: str, parent: Message) -> None:
        self.publish("status", {"execution_state": state}, parent)

    def busy_soon(self, parent: Message) -> None:
        """Tell of the busy status next, but let the request reach its kernel first."""
        self._tell_busy()
        self._busy_for = parent
        asyncio.get_running_loop().call_soon(self._tell_busy)

    def _tell_busy(self) -> None:
        parent, self._busy_for = self._busy_for, None
        if parent is not None:
            self.status("busy", parent)

    def note(self, text: str, parent: Message) -> None:
        self._publish(self.note_of(text, parent))

    def note_of(self, text: str, parent: Message) -> Message:
        content = {"name": "stderr", "text": f"kpool: {text}\n"}
        return self._make("iopub", "stream", content, parent, {})

    def reply(self, asked: Incoming, content: Message, like: Message | None = None) -> None:
        kind = f"{asked.kind.removesuffix('_request')}_reply"
        asked.respond(self._make(asked.channel, kind, content, asked.header, like or {}))

    def prompt(self, asked: Incoming, content: Message) -> None:
        asked.respond(self._make("stdin", "input_request", content, asked.header, {}))

    def answer(self, asked: Incoming, content: Message) -> None:
        """Answer a request that reaches no kernel: busy, the reply, and idle."""
        self.status("busy", asked.header)
        if asked.kind.endswith("_request"):
            self.reply(asked, content)
        self.status("idle", asked.header)

    def _make(
        self, channel: str, kind: str, content: Message, parent: Message, like: Message
    ) -> Message:
        self._tell_busy()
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
    """The content of a reply that reports an error."""
    return {"status": "error", **failure(name, message)}


class CellView:
    """One cell as front ends see it: its messages, what the hooks found, and how it ended."""

    def __init__(self, outgoing: Outgoing, code: str, asked: Incoming | None) -> None:
        """`asked` is None for a cell that came by HTTP or MCP."""
        self.parent = asked.header if asked else outgoing.session.msg_header("execute_request")
        self.started = datetime.now(UTC)
        self.interrupted = False
        self.count: int | None = None
        self.error: Message | None = None
        """The last error that was shown."""
        self._outgoing, self._code, self._asked = outgoing, code, asked
        self._silent = bool(asked and asked.content.get("silent"))
        self._begun = self._echoed = False

    def begin(self) -> None:
        if not self._begun:
            self._begun, self.started = True, datetime.now(UTC)
            self._outgoing.busy_soon(self.parent)

    def end(self) -> None:
        if self._begun:
            self._outgoing.status("idle", self.parent)

    async def show(self, control: Control, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        if kind == "input_request":
            if self._asked:
                prompt = await masked_text(control, content.get("prompt"))
                hidden = content.get("password") is True
                self._outgoing.prompt(self._asked, {"prompt": prompt, "password": hidden})
            return
        if kind == "execute_input":  # hooks and magics change the code, and may run two kernels
            if self._echoed:
                return
            self._echoed, content = True, {**content, "code": self._code}
            self.count = count if type(count := content.get("execution_count")) is int else None
        elif kind == "error":
            self.error = {key: content[key] for key in ("ename", "evalue", "traceback")}
        self._outgoing.publish(kind, content, self.parent, message)

    def explain(self, result: Result, advice: str = "") -> None:
        """Show the result's failure, message and findings, unless the kernel has shown them."""
        said = _unsaid(result)
        if not result.ok and (self.error is None or result.status in ("crashed", "rejected")):
            if result.status == "error" and result.error:
                self._fail(result.error.name, result.error.message)
            else:
                self._fail(_NAMES.get(result.status, "Error"), result.message)
                said = ""
        if self._silent:
            return
        if said or advice:
            self._outgoing.note("\n".join(filter(None, (said, advice))), self.parent)
        if result.findings:
            self._outgoing.publish("display_data", _display(result.findings), self.parent)

    def refuse(self, error: KernelPoolError) -> None:
        self.begin()
        self._fail(type(error).__name__, str(error))

    def _fail(self, name: str, message: str) -> None:
        self.error = failure(name, message)
        self._outgoing.publish("error", self.error, self.parent)


def _unsaid(result: Result) -> str:
    """The result's message, without what the traceback has."""
    if result.status == "interrupted" and not (result.state_lost or result.rolled_back):
        return ""
    if result.status != "error" or not result.error:
        return result.message
    return result.message.removeprefix(result.error.headline.rstrip(".")).lstrip(". ")


def _display(findings: list[Finding]) -> dict[str, Any]:
    lines = [each.headline for each in findings[:_MAX_FINDINGS]]
    rows = [
        f'<div style="border-left: 3px solid {_COLOURS[each.severity]}; padding-left: 0.5em">'
        f"<code>{html.escape(line)}</code></div>"
        for each, line in zip(findings, lines, strict=False)
    ]
    if more := len(findings) - len(lines):
        lines.append(f"and {more:,} more")
        rows.append(f"<div>{lines[-1]}</div>")
    data = {"text/plain": "\n".join(lines), "text/html": "".join(rows)}
    return {"data": data, "metadata": {}, "transient": {}}


async def masked_bundle(control: Control, data: Any) -> dict[str, Any]:
    """Pass data by MIME type, such as a help page, through the session's `on_output` hooks."""
    try:
        raw = outputs.checked_output({"output_type": "display_data", "data": data})
    except ValueError:
        return {}
    return (await control.hook_chain().on_output(raw) or {}).get("data", {})


async def masked_text(control: Control, text: Any) -> str:
    return (await masked_bundle(control, {"text/plain": text})).get("text/plain", "")
