"""The program that evolves, and which of its lines may change."""

import ast
import hashlib
import re
from collections.abc import Sequence

from kernel_pool import InvalidRequest

from ..diffs import differences, lines_of
from ..edits.source import MAX_SOURCE, parse
from ..edits.space import syntax_error
from ..splicing import spliced_lines

Patch = Sequence[tuple[int, int, str]]
"""Lines of the original, from a start to an end, and the text that takes their place."""

_MARKER = re.compile(r"\s*[#/;%!*<-][^\w\n]*EVOLVE-BLOCK-(START|END)\b")


class Program:
    def __init__(self, name: str, code: str) -> None:
        self.name, self.code, self.is_python = name, code, name.endswith(".py")
        self._lines = lines_of(code)
        if self.is_python and (problem := syntax_error(code)):
            raise InvalidRequest(f"{name} does not compile ({problem}); fix it, or try kpool debug")
        marks = [found[1] for line in self._lines if (found := _MARKER.match(line))]
        if marks != ["START", "END"] * (len(marks) // 2):
            raise InvalidRequest(
                f"the markers in {name} are not in pairs; follow each EVOLVE-BLOCK-START with an "
                "EVOLVE-BLOCK-END"
            )
        self.has_blocks = bool(marks)
        self._fixed = self._outside(code)

    def open_lines(self, code: str) -> frozenset[int] | None:
        """The numbers of the lines between the markers, or None if there are no markers."""
        found, is_open = set(), False
        for number, line in enumerate(lines_of(code) if self.has_blocks else (), 1):
            if marker := _MARKER.match(line):
                is_open = marker[1] == "START"
            elif is_open:
                found.add(number)
        return frozenset(found) if self.has_blocks else None

    def fault(self, code: str) -> str | None:
        """Why this code is not a valid version of the program, or None if it is."""
        if len(code) > MAX_SOURCE:
            return f"it is over {MAX_SOURCE:,} characters"
        if self._outside(code) != self._fixed:
            return "it changes lines outside the EVOLVE-BLOCK markers"
        return syntax_error(code) if self.is_python else None

    def digest(self, code: str) -> str:
        """A digest that is equal for versions that differ only in layout and comments."""
        try:
            text = ast.dump(parse(code)) if self.is_python else code
        except (InvalidRequest, RecursionError, ValueError):
            text = code
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]

    def patch(self, code: str) -> list[tuple[int, int, str]]:
        """The changes from the original. A block that keeps its length gives one for each line."""
        new, found = lines_of(code), []
        for i1, i2, j1, j2 in differences(self._lines, new):
            if i2 - i1 == j2 - j1:
                found += [(i1 + n, i1 + n + 1, new[j1 + n]) for n in range(i2 - i1)]
            else:
                found.append((i1, i2, "".join(new[j1:j2])))
        return found

    def patched(self, patch: Patch) -> str:
        return spliced_lines(self._lines, patch)

    def _outside(self, code: str) -> list[str]:
        if (inside := self.open_lines(code)) is None:
            return []
        return [line for number, line in enumerate(lines_of(code), 1) if number not in inside]
