"""Keeps the values of `--secret` out of all that a run writes."""

import base64
import html
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote_plus, unquote

from ..errors import InvalidRequest
from ..hooks import Cell
from ..notebook_file import Notebook
from ..result import Output

MASK = "***"
SHORTEST = 4
_TELLING = 8  # characters of a secret that are worth hiding by themselves
_PIECE = 12
_PASSWORD = re.compile(r"://[^/@:]*:([^/@]{4,})@|\b(?:password|pwd)=([^\s;&]{4,})", re.IGNORECASE)
_BACKSLASHES = r"\\{0,7}"
_COLOUR = r"(?:\x1b\[[0-9;]*m)*"


class Secrets:
    """As a hook, it masks each output before the audit file or another hook sees it."""

    name = "secrets"
    required = _masks = True
    timeout = None

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.values = {name: _value(name) for name in names}
        spellings = {each for value in self.values.values() for each in _spellings(value)}
        # A traceback colours parts of a word.
        longest_first = sorted(spellings, key=len, reverse=True)
        whole = (_COLOUR.join(map(_however_escaped, each)) for each in longest_first)
        self._pattern = re.compile("|".join(whole)) if spellings else None
        self._pieces = {
            value[at : at + _TELLING]
            for value in self.values.values()
            for at in range(len(value) - _TELLING + 1)
        }

    def __bool__(self) -> bool:
        return bool(self.values)

    def mask(self, value: Any, *, pieces: bool = True) -> Any:
        """Text, or a copy of plain data. `pieces` are what cutting or wrapping leaves of one."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if type(value) in (int, float) and self._pattern.search(str(value)):
            return MASK
        if not isinstance(value, str):
            return value
        text = self._pattern.sub(MASK, value)
        return self._without_pieces(text) if pieces else text

    async def on_output(self, cell: Cell, output: Output) -> Output:
        if output["output_type"] == "stream":  # the rest of a piece may be in the next chunk
            return {**output, "text": self.mask(output["text"], pieces=False)}
        return self._output(output)

    def mask_outputs(self, outputs: list[Output]) -> list[Output]:
        if self._pattern is None:
            return outputs
        for name in ("stdout", "stderr"):  # the other stream may have come in the middle of one
            parts = [output for output in outputs if output.get("name") == name]
            texts = [str(_joined(part.get("text", ""))) for part in parts]
            if parts[1:] and self.mask("".join(texts)) != "".join(map(self.mask, texts)):
                kept = (each for each in outputs if each is parts[0] or each.get("name") != name)
                outputs = [{**o, "text": "".join(texts)} if o is parts[0] else o for o in kept]
        return [self._output(output) for output in outputs]

    def mask_results(self, notebook: Notebook) -> None:
        if self._pattern:
            for cell in notebook["cells"]:
                if cell["cell_type"] == "code":
                    cell["outputs"] = self.mask_outputs(cell["outputs"])
            for key in {"widgets", "papermill"} & set(notebook["metadata"]):
                notebook["metadata"][key] = self.mask(notebook["metadata"][key])

    def _without_pieces(self, text: str) -> str:
        """A piece is long enough to hold one of the places that this looks at."""

        def known(at: int) -> bool:
            return text[at : at + _TELLING] in self._pieces

        kept, done = [], 0
        for at in range(0, len(text), _PIECE - _TELLING + 1):
            if at >= done and text[at : at + _TELLING] in self._pieces:
                first = last = at
                while first > done and known(first - 1):
                    first -= 1
                while known(last + 1):
                    last += 1
                if last + _TELLING - first >= _PIECE:
                    kept += text[done:first], MASK
                    done = last + _TELLING
        return "".join([*kept, text[done:]])

    def _output(self, output: Output) -> Output:
        masked = dict(output)
        for key in {"text", "ename", "evalue", "traceback", "metadata"} & set(output):
            masked[key] = self.mask(_joined(output[key]) if key == "text" else output[key])
        if isinstance(data := output.get("data"), dict):
            masked["data"] = {
                mime: value if _is_picture(mime) else self.mask(value)
                for mime, value in data.items()
            }
        return masked


def _value(name: str) -> str:
    if (value := os.environ.get(name)) is None:
        shown = name.partition("=")[0]
        raise InvalidRequest(f"the secret {shown} is not set; set that variable, and give its name")
    if 0 < len(value.strip()) < SHORTEST:
        raise InvalidRequest(
            f"the secret {name} has under {SHORTEST} characters, too few to hide; use -p or --env"
        )
    return value


def _spellings(value: str) -> Iterator[str]:
    lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= _TELLING]
    passwords = ["".join(found) for found in _PASSWORD.findall(value)]  # in a database's address
    for text in filter(None, (value.strip(), *lines, *passwords, *map(unquote, passwords))):
        data = os.fsencode(text)
        yield from (text, repr(data)[2:-1])
        for shift in range(3):  # inside longer text, base64 may begin at any of three places
            encoded = base64.b64encode(bytes(shift) + data).decode()
            sure = encoded[(shift * 4 + 2) // 3 : (shift + len(data)) * 4 // 3]
            if len(sure) >= _TELLING:
                yield from (sure, sure.replace("+", "-").replace("/", "_"))


def _however_escaped(character: str) -> str:
    """A pattern for it as Python, JSON, a shell, SQL, HTML or a URL would write it."""
    if character.isascii() and character.isalnum():
        return character
    if character == "\\":  # as a run, or each would have many ways to match
        return r"(?:\\{1,8}+|%5C|(?<=\\))"
    data = os.fsencode(character)
    forms = {character, ascii(character)[1:-1], json.dumps(character)[1:-1], html.escape(character)}
    forms |= {quote_plus(data), "".join(f"%{byte:02X}" for byte in data), f"&#{ord(character)};"}
    forms |= {"'\\''", "'\"'\"'", "''"} if character == "'" else set()
    escaped = sorted(forms - {character}, key=len, reverse=True)
    return f"(?:{'|'.join([*map(re.escape, escaped), _BACKSLASHES + re.escape(character)])})"


def _is_picture(mime: str) -> bool:
    """Its base64 would match a short secret by chance."""
    return mime.startswith("image/") and "svg" not in mime


def _joined(text: Any) -> Any:
    return "".join(map(str, text)) if isinstance(text, list) else text
