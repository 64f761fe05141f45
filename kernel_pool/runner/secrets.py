"""Keeps the values of `--secret` out of all that a run writes."""

import base64
import html
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote_plus

from ..errors import InvalidRequest
from ..hooks import Cell
from ..notebook_file import Notebook
from ..result import Output

MASK = "***"
SHORTEST = 4
_TELLING = 8  # characters of a secret that are worth hiding by themselves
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
        # A traceback colours parts of a word, and a table cuts a long one short.
        whole = (
            _COLOUR.join(map(_however_escaped, each)) for each in sorted(spellings, key=len)[::-1]
        )
        starts = (value[:_TELLING] for value in self.values.values() if len(value) > _TELLING)
        cut = (rf"{re.escape(start)}\S{{0,200}}?(?=\.\.\.|…)" for start in starts)
        self._pattern = re.compile("|".join([*whole, *cut])) if spellings else None

    def __bool__(self) -> bool:
        return bool(self.values)

    def mask(self, value: Any) -> Any:
        """Text, or a copy of plain data."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if type(value) in (int, float) and self._pattern.search(str(value)):
            return MASK
        return self._pattern.sub(MASK, value) if isinstance(value, str) else value

    async def on_output(self, cell: Cell, output: Output) -> Output:
        return self._output(output)

    def mask_outputs(self, outputs: list[Output]) -> list[Output]:
        if self._pattern is None:
            return outputs
        masked = [self._output(output) for output in outputs]
        for name in ("stdout", "stderr"):  # the other stream may have come in the middle of one
            parts = [output for output in masked if output.get("name") == name]
            if self._pattern.search(whole := "".join(str(part["text"]) for part in parts)):
                parts[0]["text"] = self.mask(whole)
                masked = [each for each in masked if each is parts[0] or each.get("name") != name]
        return masked

    def mask_notebook(self, notebook: Notebook) -> None:
        if self._pattern:
            for cell in notebook["cells"]:
                cell["source"] = self.mask(cell["source"])
                if cell["cell_type"] == "code":
                    cell["outputs"] = self.mask_outputs(cell["outputs"])
            for key in {"widgets", "papermill"} & set(notebook["metadata"]):
                notebook["metadata"][key] = self.mask(notebook["metadata"][key])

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
    for text in filter(None, (value.strip(), *lines)):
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
