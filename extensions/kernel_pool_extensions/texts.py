"""Reads a source file as text, and writes it back with its own encoding and line ends."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import ENDINGS, open_regular, replace_file
from kernel_pool.sdk.text import encode_like, encoding_of, read_text

from .diffs import differences
from .splicing import spliced_lines

MAX_SIZE = 1 << 20
MAX_NOTEBOOK_SIZE = 256 << 20
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def read_bytes(path: Path, limit: int = MAX_SIZE) -> bytes:
    try:
        with open_regular(path.resolve()) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}; correct its name") from None
    if len(data) > limit:
        raise InvalidRequest(f"{path} is over {limit >> 20} MB; give a smaller file")
    return data


def read_source(path: Path, *, python: bool = False) -> str:
    """A source file's text, with LF line ends. With `python` it is Python, whatever its name."""
    return plain(Saved.of(read_bytes(path), path, python=python).text)


def overwrite(path: Path, before: bytes, after: bytes) -> None:
    if read_bytes(path, len(before) + MAX_SIZE) != before:
        raise InvalidRequest(f"{path} has changed meanwhile, and is left as it is; try again")
    try:
        replace_file(path.resolve(), after)
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror}; apply the diff") from None


def ending_for(language: str) -> str:
    """The usual ending of a file in python, deno, bash or sql."""
    return next(ending for ending, name in ENDINGS.items() if name == language)


def plain(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def with_ends_of(saved: str, changed: str) -> str:
    """Give changed text the line ends of the saved text. A new line gets that of the line above."""
    if "\r" not in saved:
        return changed
    old, new = _LINE.findall(saved), _LINE.findall(changed)
    edits = []
    for i1, i2, j1, j2 in differences([*map(plain, old)], new):
        ends = re.findall(r"\r\n?|\n", "".join(old[max(i1 - 2, 0) : max(i1, 1)])) or ["\n"]
        edits.append((i1, i2, "".join(new[j1:j2]).replace("\n", ends[-1])))
    return spliced_lines(old, edits)


@dataclass(frozen=True)
class Saved:
    data: bytes
    text: str
    """The decoded text, with its own line ends and no byte-order mark."""
    _is_python: bool

    @classmethod
    def of(cls, data: bytes, name: object, *, python: bool = False) -> Self:
        is_python = python or str(name).lower().endswith(".py")
        try:
            text = read_text(data, python=is_python, keep_ends=True)
        except UnicodeError:
            raise InvalidRequest(f"{name} is not UTF-8; save it as UTF-8") from None
        if "\0" in text:
            raise InvalidRequest(f"{name} is not text; give a source file")
        return cls(data, text, is_python)

    @property
    def encoding(self) -> str:
        return encoding_of(self.data, self._is_python)

    def encoded(self, text: str) -> bytes:
        try:
            return encode_like(self.data, text, python=self._is_python)
        except UnicodeError:
            raise InvalidRequest(
                f"the change cannot be saved as {self.encoding}; use UTF-8"
            ) from None
