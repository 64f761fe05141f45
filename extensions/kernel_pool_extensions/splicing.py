"""Edits source text, and converts between lines, columns, bytes and offsets.

An offset counts characters from 0, and a line number counts from 1. Every change to source text in
this package is a `Splice`, which leaves the text around it exactly as it was.
"""

import bisect
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_LINE_END = re.compile(r"\r\n|\r|\n")
_SPAN = operator.attrgetter("start", "end")


@dataclass(frozen=True, slots=True)
class Splice:
    """Replaces the characters from offset `start` up to `end` with `text`."""

    start: int
    end: int
    text: str

    def applied(self, code: str) -> str:
        return code[: self.start] + self.text + code[self.end :]


def spliced(code: str, splices: Iterable[Splice], start: int = 0, end: int | None = None) -> str:
    """Return `code[start:end]` with all the splices applied. They must not overlap.

    Their offsets refer to the unchanged code. Insertions at one offset keep their order.
    """
    pieces = []
    for splice in sorted(splices, key=_SPAN):
        pieces += code[start : splice.start], splice.text
        start = splice.end
    return "".join([*pieces, code[start:end]])


def spliced_lines(lines: Sequence[str], edits: Iterable[tuple[int, int, str]]) -> str:
    """Join the lines, with `text` in place of `lines[start:end]` for each (start, end, text).

    The lines and the texts hold their own line ends.
    """
    offsets = [0, *itertools.accumulate(map(len, lines))]
    splices = (Splice(offsets[start], offsets[end], text) for start, end, text in edits)
    return spliced("".join(lines), splices)


def with_line(code: str, number: int, line: str) -> str:
    """Replace the text of one line. Its line end stays."""
    return Splice(*Text(code).line_span(number, number), line).applied(code)


def with_lines_after(code: str, number: int, lines: Sequence[str]) -> str:
    """Insert lines below line `number`, or at the top if that is 0."""
    text = Text(code)
    added = text.newline.join(lines)
    if not number:
        return added + text.newline + code
    end = text.line_span(number, number)[1]
    return Splice(end, end, text.newline + added).applied(code)


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


class Text:
    """Finds the offsets of the lines and the syntax nodes of some code."""

    def __init__(self, code: str) -> None:
        self.code = code
        ends = list(_LINE_END.finditer(code))
        self.newline = ends[0][0] if ends else "\n"
        self._starts = [int(code.startswith("\ufeff")), *(end.end() for end in ends), len(code)]
        self._ends = [*(end.start() for end in ends), len(code)]

    def offset(self, line: int, column: int) -> int:
        """`column` counts bytes of UTF-8 from 0, as both `ast` and tree-sitter do."""
        start = self._starts[line - 1]
        head = self.code[start : start + column]
        return start + (column if head.isascii() else len(head.encode()[:column].decode()))

    def character_offset(self, line: int, column: int) -> int:
        """`column` counts characters from 1, as a `Finding` does. It may lie past the end."""
        return min(self._starts[min(line, len(self._starts)) - 1] + column - 1, len(self.code))

    def span(self, node: Any) -> tuple[int, int]:
        """The offsets at which an `ast` or a tree-sitter node starts and ends."""
        if hasattr(node, "lineno"):
            last = node.end_lineno, node.end_col_offset
            return self.offset(node.lineno, node.col_offset), self.offset(*last)
        (row, column), (end_row, end_column) = node.start_point, node.end_point
        return self.offset(row + 1, column), self.offset(end_row + 1, end_column)

    def start(self, node: Any) -> int:
        return self.span(node)[0]

    def end(self, node: Any) -> int:
        return self.span(node)[1]

    def text(self, node: Any) -> str:
        start, end = self.span(node)
        return self.code[start:end]

    def line_at(self, offset: int) -> int:
        return max(bisect.bisect_right(self._starts, offset, hi=len(self._ends)), 1)

    def line_span(self, first: int, last: int) -> tuple[int, int]:
        """The offsets of these whole lines, without the end of the last."""
        return self._starts[first - 1], self._ends[last - 1]

    def before(self, node: Any) -> str:
        """The text between the start of the node's first line and the node."""
        start = self.span(node)[0]
        return self.code[self._starts[self.line_at(start) - 1] : start]

    def indent(self, node: Any) -> str:
        """The indentation of the node's first line."""
        return indent_of(self.before(node))


class Editor(Text):
    """Collects splices. Offsets and nodes always refer to the unchanged code."""

    def __init__(self, code: str) -> None:
        super().__init__(code)
        self._splices: list[Splice] = []

    def put(self, start: int, end: int, text: str) -> None:
        bisect.insort(self._splices, Splice(start, end, text), key=_SPAN)

    def insert(self, offset: int, text: str) -> None:
        self.put(offset, offset, text)

    def replace(self, node: Any, text: str) -> None:
        self.put(*self.span(node), text)

    def take(self, node: Any) -> str:
        """Return the node's text as edited so far, to put elsewhere, and forget those edits."""
        start, end = self.span(node)
        low = bisect.bisect_left(self._splices, (start, start), key=_SPAN)
        high = bisect.bisect_right(self._splices, (end, end), key=_SPAN)
        inner, self._splices[low:high] = self._splices[low:high], []
        return spliced(self.code, inner, start, end)

    def result(self) -> str:
        return spliced(self.code, self._splices)
