"""Outputs as plain text with images beside it, for agents and for the status page."""

import base64
import json
import re
from dataclasses import dataclass
from typing import Any

from .terminal import inert

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_RETURNS = re.compile(r"(\r+)")
_SIGNATURES = {
    "image/png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"IEND\xaeB`\x82"),
    "image/jpeg": (b"\xff\xd8\xff", b"\xff\xd9"),
    "image/gif": ((b"GIF87a", b"GIF89a"), b"\0;"),
}
_AS_TEXT = ("text/markdown", "text/plain", "text/latex", "text/html")
_ONLY_A_NAME = re.compile(r"<[\w.]+ (object|at 0x)[^\n]*>")


@dataclass(frozen=True)
class PageImage:
    at: int
    """The offset in the text of the line that stands for this image."""
    mime: str
    data: str


class Page:
    """A cell's outputs as text. Only the last line can change, so earlier offsets stay valid."""

    def __init__(self, each_at_most: int | None = None) -> None:
        self.images: list[PageImage] = []
        self._lines: list[str] = []  # that have ended
        self._size = 0
        self._open: list[str] = []
        self._overwrites = self._is_redrawn = False
        self._most = each_at_most

    @property
    def text(self) -> str:
        self._lines = ["".join(self._lines)]
        return self._lines[0] + "".join(self._open)

    @property
    def settled(self) -> int:
        """How many characters will not change. A progress bar's line is not among them."""
        return self._size + (0 if self._is_redrawn else sum(map(len, self._open)))

    def add(self, output: dict[str, Any]) -> None:
        kind = output["output_type"]
        if kind == "stream":
            self._write(output["text"])
        elif kind == "error":
            told = "\n".join(output["traceback"]).strip("\n")
            self._line(told or f"{output['ename']}: {output['evalue']}")
        elif image := image_in(output["data"]):
            self._line("")
            self.images.append(PageImage(self._size, image[0], base64.b64encode(image[1]).decode()))
            self._line(f"[image {len(self.images)}]")
        else:
            self._line(_as_text(output["data"]))

    def _line(self, text: str) -> None:
        self._write("\n" * bool(self._open) + (text and f"{text}\n"))

    def _write(self, text: str) -> None:
        text = inert(_ESCAPES.sub("", text[-self._most :] if self._most else text))
        for part in filter(None, _RETURNS.split(text)):
            if part[0] == "\r":
                self._overwrites = self._is_redrawn = True
                continue
            if self._overwrites and part[0] != "\n":
                self._open = []
            self._overwrites = False
            ended, newline, rest = part.rpartition("\n")
            if newline:
                self._lines.append("".join([*self._open, ended, newline]))
                self._size += len(self._lines[-1])
                self._open, self._is_redrawn = [], False
            self._open += [rest] * bool(rest)


def image_kind(data: bytes) -> str | None:
    """The MIME type of an image, judged by its first and last bytes. None if it is no image."""
    fitting = (
        mime
        for mime, ends in _SIGNATURES.items()
        if data.startswith(ends[0]) and data.endswith(ends[1])
    )
    return next(fitting, None)


def image_in(bundle: dict[str, str]) -> tuple[str, bytes] | None:
    """The bundle's valid image, if any. A model's API refuses a conversation with a bad one."""
    for encoded in (bundle[mime] for mime in _SIGNATURES if mime in bundle):
        try:
            data = base64.b64decode(encoded)
        except ValueError:
            continue
        if mime := image_kind(data):
            return mime, data
    return None


def _as_text(bundle: dict[str, str]) -> str:
    if "image/svg+xml" in bundle:
        return "[an SVG image, which cannot be shown here; draw it as PNG]"
    texts = [bundle[mime] for mime in _AS_TEXT if mime in bundle]
    texts += [json.dumps(bundle["application/json"])] if "application/json" in bundle else []
    telling = (text for text in texts if not _ONLY_A_NAME.fullmatch(text))
    return next(telling, texts[0] if texts else f"[{', '.join(bundle)}]")
