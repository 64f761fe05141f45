"""Outputs as plain text with images beside it, for agents and for the status page."""

import base64
import itertools
import json
import re
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ..formats.terminal import inert
from ..result import Output, Result
from ..session.session import AsyncSession

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_RETURNS = re.compile(r"(\r+)")
_SIGNATURES = {
    "image/png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"IEND\xaeB`\x82"),
    "image/jpeg": (b"\xff\xd8\xff", b"\xff\xd9"),
    "image/gif": ((b"GIF87a", b"GIF89a"), b"\0;"),
}
_AS_TEXT = ("text/markdown", "text/plain", "text/latex", "text/html")
_ONLY_A_NAME = re.compile(r"<[\w.]+ (object|at 0x)[^\n]*>")

_KEPT = 50
_TEXT = 2000
_IMAGE = 400_000


@dataclass(frozen=True)
class Image:
    at: int
    """The offset in the text of the line that stands for this image."""
    mime: str
    data: str


class Page:
    """A cell's outputs as text. Only the last line can change, so earlier offsets stay valid."""

    def __init__(self, each_at_most: int | None = None) -> None:
        self.images: list[Image] = []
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

    def add(self, output: Output) -> None:
        kind = output["output_type"]
        if kind == "stream":
            self._write(output["text"])
        elif kind == "error":
            told = "\n".join(output["traceback"]).strip("\n")
            self._line(told or f"{output['ename']}: {output['evalue']}")
        elif image := _image(output["data"]):
            self._line("")
            self.images.append(Image(self._size, *image))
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


def _image(bundle: dict[str, str]) -> tuple[str, str] | None:
    """The bundle's valid image, if any. A model's API refuses a conversation with a bad one."""
    for encoded in (bundle[mime] for mime in _SIGNATURES if mime in bundle):
        try:
            data = base64.b64decode(encoded)
        except ValueError:
            continue
        if mime := image_kind(data):
            return mime, base64.b64encode(data).decode()
    return None


def _as_text(bundle: dict[str, str]) -> str:
    if "image/svg+xml" in bundle:
        return "[an SVG image, which cannot be shown here; draw it as PNG]"
    texts = [bundle[mime] for mime in _AS_TEXT if mime in bundle]
    texts += [json.dumps(bundle["application/json"])] if "application/json" in bundle else []
    telling = (text for text in texts if not _ONLY_A_NAME.fullmatch(text))
    return next(telling, texts[0] if texts else f"[{', '.join(bundle)}]")


class Recent:
    """The last few cells of a server, cut short, for its status page."""

    def __init__(self) -> None:
        self._cells: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self._numbers = itertools.count(1)

    def add(self, session: AsyncSession, code: str, result: Result) -> None:
        outputs = result.outputs
        page = Page(each_at_most=_TEXT)
        for output in outputs if len(outputs) <= 20 else [*outputs[:10], *outputs[-10:]]:
            page.add(output)
        small = (image for image in page.images if len(image.data) <= _IMAGE)
        cell = {
            "number": next(self._numbers),
            "time": time.time(),
            "session": session.id,
            "name": session.name,
            "language": session.language,
            "code": code[:_TEXT].encode(errors="replace").decode(),
            "status": result.status,
            "message": result.message[:_TEXT],
            "wall_ms": result.usage.wall_ms,
            "text": page.text[-_TEXT:],
            "images": [{"mime": each.mime, "data": each.data} for each in small][-1:],
        }
        self._cells.append(cell)

    def after(self, number: int) -> list[dict[str, Any]]:
        return [cell for cell in self._cells if cell["number"] > number]
