"""The examples of one search, its deadline, and what they suggest about constants."""

import difflib
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .terms import Row

_TOKEN = re.compile(r"[^\W\d_]+|\d+|.", re.DOTALL)
_WORD = re.compile(r"[^\W\d_]{2,}")


class OutOfTime(Exception):
    """Unwinds the search, which then answers with the best that it has."""


@dataclass
class Deadline:
    at: float
    """A time of `time.monotonic`. Another thread may lower it to stop the search."""

    def check(self) -> None:
        if time.monotonic() >= self.at:
            raise OutOfTime


class Problem:
    def __init__(self, rows: Sequence[Row], results: Sequence[Any], deadline: Deadline) -> None:
        self.rows, self.results, self.deadline = tuple(rows), tuple(results), deadline
        self.count = len(self.rows)
        self.textual = all(isinstance(result, str) for result in results)
        self.outputs = tuple(map(_as_text, results))
        self.folded = tuple(output.lower() for output in self.outputs)
        self.inputs = tuple("\n".join(map(_as_text, row)) for row in rows)

    def subset(self, indexes: Sequence[int]) -> "Problem":
        rows, results = [self.rows[i] for i in indexes], [self.results[i] for i in indexes]
        return Problem(rows, results, self.deadline)

    def shows(self, texts: Row) -> bool:
        """Whether each text is somewhere in its example's result."""
        return all(map(str.__contains__, self.outputs, texts))

    @cached_property
    def separators(self) -> list[str]:
        """The runs of punctuation and space in the results, the commonest first."""
        seen = Counter(
            run
            for output in self.outputs
            for run in dict.fromkeys(re.findall(r"[\W_]+", output))
            if len(run) <= 4
        )
        return [run for run, _ in seen.most_common(4)]

    @cached_property
    def fillers(self) -> list[str]:
        """Characters that the results repeat and the arguments do not, as in a mask."""
        found = re.findall(r"([^\s\d])\1\1", "\n".join(self.outputs))
        return [c for c in dict.fromkeys(found) if not any(c * 2 in s for s in self.inputs)][:2]

    @cached_property
    def keywords(self) -> list[str]:
        """Words that recur in the arguments, alone and with the punctuation beside them."""
        seen: Counter[str] = Counter()
        for text in self.inputs:
            found: list[str] = []
            for word in _WORD.finditer(text):
                after = re.match(r"[^\w\n]{0,4}", text[word.end() : word.end() + 4])
                before = re.search(r"[^\w\n]{0,2}\Z", text[max(0, word.start() - 2) : word.start()])
                left, right = before[0] if before else "", after[0] if after else ""
                found += [left + word[0] + right, word[0] + right, left + word[0], word[0]]
            seen.update(list(dict.fromkeys(found)))
        return [word for word, count in seen.most_common(48) if count >= max(2, self.count * 0.6)]

    @cached_property
    def edits(self) -> list[tuple[str, str]]:
        """Replacements that turn arguments into results. Only punctuation may occur just once."""
        seen: Counter[tuple[str, str]] = Counter()
        for text, output in zip(self.inputs, self.outputs, strict=True):
            if len(text) + len(output) <= 400:
                found = _edits(_TOKEN.findall(text), _TOKEN.findall(output)) + _edits(text, output)
                seen.update(list(dict.fromkeys(found)))
        return [
            (old, new)
            for (old, new), count in seen.most_common(40)
            if count > 1 or not any(map(str.isalnum, old + new))
        ][:8]

    @cached_property
    def shapes(self) -> list[re.Pattern[str]]:
        """Patterns that describe every result, such as `[A-Z]+-\\d+`."""
        found = [{_shape(text, exact) for text in self.outputs if text} for exact in (True, False)]
        shapes = [shape for same in found if len(same) == 1 for shape in same]
        return [re.compile(s) for s in dict.fromkeys(shapes) if r"\d" in s and len(s) <= 48]


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_as_text, value))
    return "" if value is None else str(value)


def _edits(old: Sequence[str], new: Sequence[str]) -> list[tuple[str, str]]:
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [
        ("".join(old[a:b]), "".join(new[c:d]))
        for kind, a, b, c, d in changes
        if kind in ("replace", "delete")
    ]


def _shape(text: str, exact: bool) -> str:
    parts = []
    for run in re.finditer(r"(?s)([0-9]+)|([A-Z]+)|([a-z]+)|.", text):
        if run.lastindex:
            times = f"{{{len(run[0])}}}".replace("{1}", "") if exact else "+"
            parts.append((r"\d", "[A-Z]", "[a-z]")[run.lastindex - 1] + times)
        else:
            parts.append(run[0] if run[0] in " -#&" else re.escape(run[0]))
    return "".join(parts)
