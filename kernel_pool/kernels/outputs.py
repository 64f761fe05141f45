"""Turns the outputs of hooks and replies into the checked Jupyter messages that show them."""

import contextlib
from typing import Any

from ..inside.protocol import Key, Message, check_content, output_of, typed

_MAX_INCIDENTS = 50


def incidents(reply: Message) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The error outputs and the warnings that a reply carries. Malformed ones are left out."""
    errors, warnings = [], []
    found = reply["metadata"].get(Key.INCIDENTS)
    for each in found[:_MAX_INCIDENTS] if isinstance(found, list) else ():
        with contextlib.suppress(ValueError):
            if "ename" in typed(each, dict):
                errors.append(checked_output({**each, "output_type": "error"}))
            else:
                words = {key: typed(each.get(key), str)[:200] for key in ("rule", "message")}
                warnings.append({**words, "line": typed(each.get("line"), int, type(None))})
    return errors, warnings


def pages(reply: dict[str, Any]) -> list[dict[str, Any]]:
    """The help pages in a reply's content, as outputs. Malformed ones are left out."""
    found, payload = [], reply.get("payload")
    for each in payload[:_MAX_INCIDENTS] if isinstance(payload, list) else ():
        with contextlib.suppress(ValueError):
            if typed(each, dict).get("source") == "page":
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
    check_content(message["msg_type"], message["content"])
    if (checked := output_of(message)) is None:
        raise ValueError(f"{message['msg_type']!r} is not an output_type")
    return checked
