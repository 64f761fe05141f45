"""Checks what arrives from a sandbox. All of it is untrusted."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from ..inside import frames
from .reports import Report

Message = dict[str, Any]
"""A Jupyter message, with `channel`, `msg_type`, `buffers` and its `size` in bytes at the top."""

_DISPLAYS = ("display_data", "update_display_data", "execute_result")
_OUTPUT_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "update_display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}
_MAX_FILES = 10_000
_MAX_INCIDENTS = 50
_MAX_NAMED = 20


class ProtocolError(Exception):
    """The sandbox sent something that no honest supervisor or kernel would."""


@dataclass(frozen=True)
class Ready:
    language_info: dict[str, Any]
    left_behind: tuple[str, ...] = ()
    """Of a fork: its parent's threads, child processes and sockets."""
    written: tuple[str, ...] = ()
    """The files that it has open for writing, as its parent does."""


@dataclass(frozen=True)
class Ranks:
    scores: dict[int, int]
    """For the out-of-memory killer, by process id in the sandbox."""


@dataclass(frozen=True)
class Isolated:
    """A sandbox with no template has started."""

    namespaces_open: bool


@dataclass(frozen=True)
class Live:
    """What a session uses now."""

    cpu_ms: float = 0
    memory_mb: float = 0
    processes: int = 0


@dataclass(frozen=True)
class Finished:
    """The supervisor's account of a cell."""

    truncated: bool = False
    files: list[str] = field(default_factory=list)
    cpu_ms: float = 0
    peak_memory_mb: float = 0
    fork_refused: bool = False
    live: Live = Live()
    quiet: bool = False
    """It has observed nothing new since it was last asked."""


@dataclass(frozen=True)
class Exited:
    """The kernel is gone."""

    cause: str | None
    """None, or killed (at our request), memory, processes, disk or lost (with its sandbox)."""
    returncode: int | None = None
    log: str = ""
    summary: Finished = Finished()
    removed: tuple[str, ...] = ()
    """Private files that had to go, to leave a new kernel room."""


@dataclass(frozen=True)
class Answer:
    id: int
    data: bytes
    problem: str | None


Event = Message | Ready | Isolated | Report | Live | Ranks | Finished | Exited | Answer


def parse(frame: frames.Frame) -> Event:
    """Raises ProtocolError. An output that is merely malformed becomes a note in its place."""
    try:
        text, buffers = frames.split(frame.payload)
        # It reads 200 levels at most. Its cache of values would keep a closed session's text.
        document = _typed(from_json(text, allow_inf_nan=False, cache_strings="keys"), dict)
        if frame.kind == frames.CONTROL:
            return _control(document, buffers)
        return {**_message(document, buffers), "size": len(frame.payload)}
    except ValueError as error:
        if frame.kind != frames.OUTPUT:
            raise ProtocolError(str(error)) from None
        envelope = {"header": {}, "parent_header": None, "metadata": {}, "channel": "iopub"}
        return {**_note(envelope, str(error)), "size": 0}


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"found {type(value).__name__} in place of {kinds[0].__name__}")
    return value


def _optional(value: Any, kind: type) -> Any:
    return value if value is None else _typed(value, kind)


def _strings(value: Any) -> list[str]:
    return [_typed(item, str) for item in _typed(value, list)]


def _amount(value: Any) -> float:
    if not 0 <= _typed(value, float, int) < 1e15:
        raise ValueError("an amount is out of range")
    return value


def _live(use: Any) -> Live:
    amounts = [_amount(_typed(use, dict).get(key)) for key in ("cpu_ms", "memory_mb", "processes")]
    return Live(amounts[0], amounts[1], int(amounts[2]))


def _control(event: dict[str, Any], buffers: list[bytes]) -> Event:
    match event.get("event"):
        case "ready":
            lists = (_strings(event.get(key) or [])[:_MAX_NAMED] for key in ("left", "written"))
            left, written = (tuple(name[:200] for name in names) for names in lists)
            return Ready(_typed(event.get("language_info"), dict), left, written)
        case "ranks":
            pairs = (_typed(pair, list) for pair in _typed(event.get("scores"), list))
            return Ranks({_typed(pid, int): _typed(score, int) for pid, score in pairs})
        case "isolated":
            return Isolated(_typed(event.get("namespaces_open"), bool))
        case "refused":
            return Report.model_validate(event.get("report"))
        case "usage":
            return _live(event.get("live"))
        case "failed":
            return Exited("lost", log=_typed(event.get("message"), str))
        case "answer":
            problem = _optional(event.get("message"), str)
            return Answer(_typed(event.get("id"), int), b"".join(buffers), problem)
        case "finished" | "exited" as name:
            summary = Finished(
                _typed(event.get("truncated"), bool),
                _strings(event.get("files"))[:_MAX_FILES],
                _amount(event.get("cpu_ms")),
                _amount(event.get("peak_memory_mb")),
                _typed(event.get("fork_refused"), bool),
                _live(event.get("live")),
                event.get("quiet") is True,
            )
            if name == "finished":
                return summary
            cause = _optional(event.get("cause"), str)
            returncode = _optional(event.get("returncode"), int)
            removed = tuple(name[:100] for name in _strings(event.get("removed"))[:100])
            return Exited(cause, returncode, _typed(event.get("log"), str), summary, removed)
    raise ValueError("an unknown event")


def _message(message: Message, buffers: list[bytes]) -> Message:
    for key in ("header", "parent_header", "metadata", "content"):
        _typed(message.get(key), dict)
    _typed(message.get("channel"), str)
    _optional(message["parent_header"].get("msg_id"), str)
    message["msg_type"] = _typed(message["header"].get("msg_type"), str)
    message["buffers"] = buffers
    try:
        _check_content(message["msg_type"], message["content"])
    except ValueError as error:
        if message["channel"] != "iopub":
            raise
        return _note(message, f"{message['msg_type'][:40]}: {error}")
    return message


def _check_content(msg_type: str, content: dict[str, Any]) -> None:
    if msg_type == "stream":
        _typed(content.get("text"), str)
        if content.get("name") not in ("stdout", "stderr"):
            raise ValueError("an unknown stream")
    elif msg_type in _DISPLAYS:
        content["metadata"] = _typed(content.get("metadata") or {}, dict)
        _typed(_typed(content.get("transient") or {}, dict).get("display_id"), str, int, type(None))
        data = _typed(content.get("data"), dict)
        for mime, value in data.items():
            is_json = mime.startswith("application/") and mime.endswith(("/json", "+json"))
            if not is_json and type(value) is not str:
                data[mime] = "".join(_strings(value))
    elif msg_type == "error" or (msg_type == "execute_reply" and content.get("status") == "error"):
        for key in ("ename", "evalue"):
            _typed(content.setdefault(key, ""), str)
        content["traceback"] = _strings(content.get("traceback") or [])
    if msg_type in ("execute_reply", "execute_result"):
        _count(content)


def _count(content: dict[str, Any]) -> None:
    if (_optional(content.setdefault("execution_count", None), int) or 0) < 0:
        raise ValueError("a negative count")


def _note(envelope: Message, problem: str) -> Message:
    content = {"name": "stderr", "text": f"[kpool: an output was left out: {problem}]\n"}
    header = {**envelope["header"], "msg_type": "stream"}
    return {**envelope, "header": header, "msg_type": "stream", "content": content, "buffers": []}


def output_of(message: Message) -> dict[str, Any] | None:
    """The nbformat output that a checked message shows, if it shows one."""
    fields = _OUTPUT_FIELDS.get(message["msg_type"])
    if fields is None or message["channel"] != "iopub":
        return None
    kind = message["msg_type"].removeprefix("update_")
    return {"output_type": kind, **{name: message["content"][name] for name in fields}}


def incidents(reply: Message) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The error outputs and the warnings that a reply carries. Malformed ones are left out."""
    errors, warnings = [], []
    found = reply["metadata"].get("kpool_incidents")
    for each in found[:_MAX_INCIDENTS] if isinstance(found, list) else ():
        with contextlib.suppress(ValueError):
            if "ename" in _typed(each, dict):
                errors.append(checked_output({**each, "output_type": "error"}))
            else:
                words = {key: _typed(each.get(key), str)[:200] for key in ("rule", "message")}
                warnings.append({**words, "line": _optional(each.get("line"), int)})
    return errors, warnings


def pages(reply: dict[str, Any]) -> list[dict[str, Any]]:
    """The help pages in a reply's content, as outputs. Malformed ones are left out."""
    found, payload = [], reply.get("payload")
    for each in payload[:_MAX_INCIDENTS] if isinstance(payload, list) else ():
        with contextlib.suppress(ValueError):
            if _typed(each, dict).get("source") == "page":
                found.append(
                    checked_output({"output_type": "display_data", "data": each.get("data")})
                )
    return found


def message_of(output: dict[str, Any]) -> Message:
    """The message that would show an nbformat output."""
    content = {name: value for name, value in output.items() if name != "output_type"}
    kind = output.get("output_type")
    envelope = {"channel": "iopub", "parent_header": {}, "metadata": {}, "buffers": []}
    return {**envelope, "header": {"msg_type": kind}, "msg_type": kind, "content": content}


def showing(message: Message, output: dict[str, Any]) -> Message:
    """The message, with the output that a hook gave in place of its own."""
    changed = message_of(output)
    if changed["msg_type"] == message["msg_type"].removeprefix("update_"):
        return {**message, "content": message["content"] | changed["content"]}
    return {**message, **changed, "parent_header": message["parent_header"]}


def checked_output(output: dict[str, Any]) -> dict[str, Any]:
    """An output from a hook, with its defaults filled in. Raises ValueError if it is not one."""
    message = message_of(output)
    _check_content(message["msg_type"], message["content"])
    if (checked := output_of(message)) is None:
        raise ValueError(f"{message['msg_type']!r} is not an output_type")
    return checked
