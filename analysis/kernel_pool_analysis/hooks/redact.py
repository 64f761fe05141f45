"""The hook `redact`."""

import itertools
import json
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from kernel_pool.errors import InvalidRequest
from kernel_pool.hooks import Cell
from kernel_pool.result import Output
from kernel_pool.tasks import in_thread
from kernel_pool.terminal import without_colour

from .. import secrets
from .base import words

SHORTEST = 6
_TELLING = 12  # characters of a value's start that are masked without the rest
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_CONTEXT = 512
_VALUES_KEPT = 1024
_LARGE = 1 << 14


@dataclass
class _Stream:
    shown: str = ""
    """The end of what has gone by, as it came: the name of a secret may be there."""
    held: str = ""


class Redact:
    """Masks what looks like a secret, these `values`, and granted variables named like secrets."""

    name = "redact"
    required = True
    timeout = 60

    def __init__(self, values: Iterable[str] = ()) -> None:
        given = words(values, "values")
        if any(len(value) < SHORTEST for value in given):
            raise InvalidRequest(
                f"a value of under {SHORTEST} characters is too short to hide; leave it out"
            )
        self._given = [spelling for value in given for spelling in _spellings(value)]
        self._granted: dict[str, None] = {}
        self._streams: weakref.WeakKeyDictionary[Cell, dict[str, _Stream]] = (
            weakref.WeakKeyDictionary()
        )

    async def before_cell(self, cell: Cell) -> None:
        for name, given in cell.session.policy.env.items():
            value = os.environ.get(name) if given is None else given
            if value and len(value) >= SHORTEST and _SECRET_NAME.search(name):
                kept = [each for each in self._granted if each not in _spellings(value)]
                self._granted = dict.fromkeys([*kept[-_VALUES_KEPT:], *_spellings(value)])

    async def on_output(self, cell: Cell, output: Output) -> Output:
        if output["output_type"] != "stream":
            return await in_thread(self._masked_output, output)
        stream = self._streams.setdefault(cell, {}).setdefault(output["name"], _Stream())
        stream.held += output["text"]
        is_large = len(stream.held) > _LARGE  # then it would hold up other sessions
        text = (
            await in_thread(self._release, stream, False)
            if is_large
            else self._release(stream, False)
        )
        return {**output, "text": text}

    async def flush_output(self, cell: Cell) -> list[Output]:
        streams = self._streams.get(cell, {}).items()
        held = [(name, self._release(stream, True)) for name, stream in streams if stream.held]
        return [{"output_type": "stream", "name": name, "text": text} for name, text in held]

    def _release(self, stream: _Stream, is_all: bool) -> str:
        text, start = stream.shown + stream.held, len(stream.shown)
        cut = len(text) if is_all else min(secrets.undecided(text), self._begun(text))
        spans = [(max(start, first), last) for first, last in self._spans(text) if last > start]
        for first, last in reversed(spans):
            cut = first if first < cut < last else cut
        cut = max(start, cut)
        stream.shown, stream.held = text[:cut][-_CONTEXT:], text[cut:]
        return secrets.covered(text[:cut], [span for span in spans if span[1] <= cut], start)

    def _begun(self, text: str) -> int:
        """Where the start of a known value ends the text."""
        found = len(text)
        for value in (*self._given, *self._granted):
            at = max(0, len(text) - len(value) + 1)
            while 0 <= (at := text.find(value[0], at)) < found and not value.startswith(text[at:]):
                at += 1
            found = at if 0 <= at < found else found
        return found

    def _spans(self, text: str) -> list[secrets.Span]:
        found = [each.span for each in secrets.find(text)]
        for value in (*self._given, *self._granted):  # a table may show only its start
            at = 0
            while (at := text.find(value[:_TELLING], at)) >= 0:
                same = map(str.__eq__, value, text[at : at + len(value)])
                shown = len([*itertools.takewhile(bool, same)])
                found.append((at, at := at + shown))
        return sorted(found)

    def _masked_output(self, output: Output) -> Output:
        masked = {key: self._masked(value) for key, value in output.items() if key != "data"}
        if "data" in output:  # a picture's base64 would match by chance
            items = output["data"].items()
            masked["data"] = {
                mime: value if _is_binary(mime) else self._masked(value) for mime, value in items
            }
        return masked

    def _masked(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {self._masked(name): self._masked(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._masked(item) for item in value]
        if not isinstance(value, str):
            return value
        lead = f'{key}: "' if key else ""  # its name may be what gives it away
        bare = without_colour(value)  # a traceback colours parts of a word
        plain = f'{lead}{bare}"' if key else bare
        spans = [
            (max(first, len(lead)), last) for first, last in self._spans(plain) if last > len(lead)
        ]
        return secrets.covered(lead + bare, spans, len(lead)) if spans else value


def _spellings(value: str) -> Iterator[str]:
    return iter(
        {value, json.dumps(value)[1:-1], repr(value)[1:-1], quote(value, "", errors="replace")}
    )


def _is_binary(mime: str) -> bool:
    return not (mime.startswith("text/") or mime.endswith(("json", "xml", "javascript")))
