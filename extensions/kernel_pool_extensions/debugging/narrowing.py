"""Takes the real changes out of a model's rewrite, and leaves the user's comments and layout."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .proposals.proposal import blanked, indent_of, without_comment


@dataclass(frozen=True, eq=False)
class Change:
    replaces: Sequence[int]
    """Indices of lines of the original."""
    at: int
    lines: Sequence[str]


class Changes:
    def __init__(self, original: str, shown: str, rewritten: str, language: str) -> None:
        """`shown` is the original as the model saw it, line for line."""
        self._lines, self._language = original.split("\n"), language
        old, new = self._code_of(shown), self._code_of(rewritten)
        matcher = difflib.SequenceMatcher(
            None, *([_key(t) for _, t in each] for each in (old, new)), False
        )
        self.all: list[Change] = []
        for kind, i1, i2, j1, j2 in matcher.get_opcodes():
            places, texts = [index for index, _ in old[i1:i2]], [text for _, text in new[j1:j2]]
            is_partial = kind == "delete" and len(places) > 1 and (i1 == 0 or i2 == len(old))
            if kind == "equal" or is_partial:  # a reply may quote only the part that it changes
                continue
            if len(places) == len(texts):
                self.all += [Change([n], n, [t]) for n, t in zip(places, texts, strict=True)]
            else:
                after = old[i1 - 1][0] + 1 if i1 else old[0][0] if old else 0
                self.all.append(Change(places, places[0] if places else after, texts))

    def applied(self, changes: Sequence[Change]) -> str:
        slots = [[line] for line in self._lines] + [[]]
        for change in changes:
            added = [*change.lines]
            for index in change.replaces:
                line = self._lines[index]
                comment = without_comment(line, self._language)[1]
                slots[index] = [indent_of(line) + comment.lstrip()] if comment.strip() else []
                if index == change.at and added:
                    added[0], slots[index] = added[0] + comment, []
            slots[change.at][:0] = added
        return "\n".join(line for slot in slots for line in slot)

    def _code_of(self, text: str) -> list[tuple[int, str]]:
        lines = (without_comment(line, self._language)[0] for line in text.split("\n"))
        return [(index, code) for index, code in enumerate(lines) if code]


def _key(line: str) -> str:
    """Spaces around operators and the kind of quotes are no change."""
    gaps = {each.start() for each in re.finditer(r"(?<=\W) | (?=\W)", blanked(line))}
    start = len(indent_of(line))
    kept = (mark for at, mark in enumerate(line) if at < start or at not in gaps)
    return "".join(kept).replace("'", '"')
