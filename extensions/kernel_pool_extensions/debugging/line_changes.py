"""Extracts the changed lines from a model's rewrite, keeping the user's comments and layout."""

import difflib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..splicing import indent_of, spliced_lines
from .proposals.proposal import blank_strings, without_comment

_MIN_SIMILARITY, _MAX_PAIRS = 0.6, 400
_CONTINUES_BLOCK = re.compile(r"\s*(?:[)\]}]|(?:else|elif|except|finally|fi|done|esac)\b)")


@dataclass(frozen=True, eq=False)
class Change:
    replaces: Sequence[int]
    """The indexes of the original lines that it replaces. `lines` go in at the index `at`."""
    at: int
    lines: Sequence[str]


class Changes:
    """The changes from one version of code to another. Any subset of them can be applied."""

    def __init__(self, original: str, rewritten: str, language: str) -> None:
        self._lines, self._language = original.split("\n"), language
        old, new = self._code_of(original), self._code_of(rewritten)
        old_keys, new_keys = ([_key(text) for _, text in each] for each in (old, new))
        matcher = difflib.SequenceMatcher(None, old_keys, new_keys, autojunk=False)
        self.all: list[Change] = []
        for kind, i1, i2, j1, j2 in matcher.get_opcodes():
            texts = [text for _, text in new[j1:j2]]
            is_partial = kind == "delete" and i2 - i1 > 1 and (i1 == 0 or i2 == len(old))
            if kind == "equal" or is_partial:  # a reply may quote only the part that it changes
                continue
            after = old[i1 - 1][0] + 1 if i1 else old[0][0] if old else 0
            self.all += _independent_changes(old[i1:i2], texts, after)

    def applied(self, changes: Sequence[Change]) -> str:
        edits = []
        for change in changes:
            added = [*change.lines]
            for index in change.replaces:
                line = self._lines[index]
                comment = without_comment(line, self._language)[1]
                if index == change.at and added:
                    added[0], comment = added[0] + comment, ""
                left = f"{indent_of(line)}{comment.lstrip()}\n" if comment.strip() else ""
                edits.append((index, index + 1, left))
            edits.append((change.at, change.at, "".join(f"{line}\n" for line in added)))
        return spliced_lines([f"{line}\n" for line in self._lines], edits).removesuffix("\n")

    def _code_of(self, text: str) -> list[tuple[int, str]]:
        lines = (without_comment(line, self._language)[0] for line in text.split("\n"))
        return [(index, code) for index, code in enumerate(lines) if code]


def _independent_changes(old: list[tuple[int, str]], new: list[str], after: int) -> list[Change]:
    """Split a changed block, which starts at `after`, into changes that can each be dropped."""
    places = [index for index, _ in old]
    if len(old) == len(new):
        return [Change([n], n, [text]) for n, text in zip(places, new, strict=True)]
    if not old:
        starts = [n for n, text in enumerate(new) if n and _starts_statement(text, new[0])]
        spans = itertools.pairwise([0, *starts, len(new)])
        return [Change([], after, new[start:end]) for start, end in spans]
    pairs = itertools.product(range(len(old)), range(len(new)))
    alike = (
        (difflib.SequenceMatcher(None, old[i][1], new[j]).ratio(), i, j)
        for i, j in itertools.islice(pairs, _MAX_PAIRS)
    )
    likeness, i, j = max(alike, default=(0, 0, 0))
    if likeness < _MIN_SIMILARITY:
        return [Change(places, places[0], new)]
    return [
        *_independent_changes(old[:i], new[:j], places[i]),
        Change([places[i]], places[i], [new[j]]),
        *_independent_changes(old[i + 1 :], new[j + 1 :], places[i] + 1),
    ]


def _starts_statement(line: str, first: str) -> bool:
    return len(indent_of(line)) <= len(indent_of(first)) and not _CONTINUES_BLOCK.match(line)


def _key(line: str) -> str:
    """Normalise a line, so that spaces around operators and the kind of quotes do not count."""
    gaps = {each.start() for each in re.finditer(r"(?<=\W) | (?=\W)", blank_strings(line))}
    start = len(indent_of(line))
    kept = (mark for at, mark in enumerate(line) if at < start or at not in gaps)
    return "".join(kept).replace("'", '"')
