"""Bounds loops and calls by a count, so that a hang is cheap and is the same on every machine.

The meters are spliced into the text. So for most edits they need not be placed anew, and to try
one costs a single compilation. They are iterators written in C, which cost almost nothing to run.
"""

from __future__ import annotations

import ast
import builtins
import itertools
import operator
import re
from typing import Any

from .forks import hang

Mark = tuple[int, bool, str]
"""An offset, whether the text to put there opens something, and that text."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CHANGES_METERS = re.compile(r"\b(while|for|def)\b")
_NAMES: dict[str, Any] = builtins.__dict__


class Tank:
    """Fills the meters. Once they are empty, each raises Hung every time it is passed."""

    def __init__(self, steps: int) -> None:
        self._steps, self._left = steps, itertools.repeat(True, steps)
        flow = itertools.chain(self._left, iter(hang, None))
        _NAMES["_kpool_fuel"], _NAMES["_kpool_step"] = flow, flow.__next__
        _NAMES["_kpool_each"] = itertools.compress

    @property
    def used(self) -> int:
        return self._steps - operator.length_hint(self._left)


class Metered:
    """A piece of source that can be given with meters in it, after any edit."""

    def __init__(self, text: str) -> None:
        self._text, self._marks = text, _marks(text)
        self._around: dict[tuple[int, int], tuple[str, str] | None] = {}

    def edited(self, start: int, end: int, new: str) -> str:
        """Raises SyntaxError for some edits that spoil the text. For others, compiling does."""
        if (start, end) not in self._around:
            self._around[start, end] = self._split(start, end)
        around = self._around[start, end]
        if around is None or _CHANGES_METERS.search(new):
            text = self._text[:start] + new + self._text[end:]
            return _spliced(text, _marks(text), 0, len(text))
        return around[0] + new + around[1]

    def _split(self, start: int, end: int) -> tuple[str, str] | None:
        text = self._text
        early = [m for m in self._marks if m[0] < start or (m[0] == start and m[1])]
        late = [m for m in self._marks if m[0] > end or (m[0] == end and not m[1])]
        if len(early) + len(late) < len(self._marks) or _CHANGES_METERS.search(text[start:end]):
            return None
        return _spliced(text, early, 0, start), _spliced(text, late, end, len(text))


def _spliced(text: str, marks: list[Mark], start: int, end: int) -> str:
    parts = []
    for offset, _, words in marks:
        parts += text[start:offset], words
        start = offset
    return "".join(parts) + text[start:end]


def _marks(text: str) -> list[Mark]:
    starts = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))]

    def offset(line: int, column: int) -> int:
        start = starts[line - 1]
        return start + len(text[start : start + column].encode()[:column].decode())

    def around(node: Any, opening: str, closing: str) -> list[Mark]:
        end = offset(node.end_lineno, node.end_col_offset)
        return [(offset(node.lineno, node.col_offset), True, opening), (end, False, closing)]

    def entry(first: Any) -> Mark:
        line = min(each.lineno for each in [first, *getattr(first, "decorator_list", ())])
        start = offset(first.lineno, first.col_offset)
        indent = text[starts[first.lineno - 1] : start]
        if indent.strip():
            return start, True, "_kpool_step(); "
        end_above = len(text[: starts[line - 1]].removesuffix("\n").removesuffix("\r"))
        return end_above, True, f"\n{indent}_kpool_step()"

    marks: list[Mark] = []
    waiting: list[ast.AST] = [ast.parse(text)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.While):
            marks += around(node.test, " _kpool_step() and (", ")")
        elif isinstance(node, (ast.For, ast.comprehension)) and not getattr(node, "is_async", 0):
            marks += around(node.iter, " _kpool_each((", "), _kpool_fuel)")
        elif isinstance(node, _FUNCTIONS):
            # A docstring must stay first, or its doctests are lost and every edit passes.
            body = node.body[ast.get_docstring(node, clean=False) is not None :]
            marks += map(entry, body[:1])
        if not isinstance(node, ast.JoinedStr):  # before Python 3.12, positions in it may be wrong
            waiting += ast.iter_child_nodes(node)
    return sorted(marks, key=lambda mark: mark[:2])
