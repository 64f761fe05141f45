"""Outputs as plain text, with the images beside it."""

import base64
import binascii
import json
import re
from dataclasses import dataclass

from ..result import Output
from ..terminal import inert

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_SIGNATURES = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8", "image/gif": b"GIF8"}
_AS_TEXT = ("text/markdown", "text/plain", "text/latex", "text/html", "image/svg+xml")
_ONLY_A_NAME = re.compile(r"<[\w.]+ (object|at 0x)[^\n]*>")


@dataclass(frozen=True)
class Image:
    at: int
    """Where its mark is in the text."""
    mime: str
    data: str


class Page:
    """Text is only ever added to it, so a place in it stays good."""

    def __init__(self, each_at_most: int | None = None) -> None:
        self.images: list[Image] = []
        self.size = 0
        self._parts: list[str] = []
        self._most = each_at_most

    @property
    def text(self) -> str:
        self._parts = ["".join(self._parts)] if self._parts else []
        return self._parts[0] if self._parts else ""

    def add(self, output: Output) -> None:
        kind = output["output_type"]
        if kind == "stream":
            self._write(output["text"])
        elif kind == "error":
            told = "\n".join(output["traceback"]).strip("\n")
            self._line(told or f"{output['ename']}: {output['evalue']}")
        elif image := _image(output["data"]):
            self._line("")
            self.images.append(Image(self.size, *image))
            self._line(f"[image {len(self.images)}]")
        else:
            self._line(_as_text(output["data"]))

    def _line(self, text: str) -> None:
        if self._parts and not self._parts[-1].endswith("\n"):
            self._write("\n")
        self._write(text and f"{text}\n")

    def _write(self, text: str) -> None:
        text = _ESCAPES.sub("", text[-self._most :] if self._most else text).replace("\r\n", "\n")
        if "\r" in text:  # of a progress bar, only the last state
            text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
        if text := inert(text):
            self._parts.append(text)
            self.size += len(text)


def image_kind(data: bytes) -> str | None:
    return next((mime for mime, start in _SIGNATURES.items() if data.startswith(start)), None)


def _image(bundle: dict[str, str]) -> tuple[str, str] | None:
    """Only what is one: a model's API refuses the whole conversation for a bad image."""
    for encoded in (bundle[mime] for mime in _SIGNATURES if mime in bundle):
        try:
            data = base64.b64decode(encoded)
        except (binascii.Error, ValueError):
            continue
        if mime := image_kind(data):
            return mime, base64.b64encode(data).decode()
    return None


def _as_text(bundle: dict[str, str]) -> str:
    texts = [bundle[mime] for mime in _AS_TEXT if mime in bundle]
    texts += [json.dumps(bundle["application/json"])] if "application/json" in bundle else []
    telling = (text for text in texts if not _ONLY_A_NAME.fullmatch(text))
    return next(telling, texts[0] if texts else f"[{', '.join(bundle)}]")
