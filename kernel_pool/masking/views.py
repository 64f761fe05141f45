"""Removes what may split a secret, such as colour codes, and maps offsets back to the original."""

import bisect
import functools
import re
from collections.abc import Iterable

Span = tuple[int, int]

compiled = functools.cache(re.compile)
"""Patterns are compiled at their first use, since most runs mask nothing."""

LONGEST = 1 << 14
"""The length of the longest secret that is still found when it is split across writes."""
COLOUR = r"\x1b\[[0-9;:]{0,40}[mK]"
MARGIN = r"""\"'\\+|│┃"""
"""What printers put at the ends of a line that they break: quotes, signs and a table's rules."""
_LINE_END = r"[\r\n]|\\[nr]|<br ?/?>"
LINE_BREAK = (
    rf"(?=[\s<,{MARGIN}])"
    rf"(?:(?<![ \t,{MARGIN}])[ \t{MARGIN}]*?(?:(?<=[\"']),[ \t]*)?)?(?:{_LINE_END})"
    rf"(?:{_LINE_END}|[\s>#{MARGIN}]|(?<=\s)b(?=[\"'])){{0,400}}"
)
"""Matches a line break and the `MARGIN` characters around it.

A run of those characters is tried only from its start, which keeps the time linear.
"""


class View:
    """A text with every match of `pattern` removed, which can map its offsets back to `source`."""

    def __init__(self, source: "str | View", pattern: str) -> None:
        self._below = source if isinstance(source, View) else None
        self._source = source.text if isinstance(source, View) else source
        self._pattern = compiled(pattern)
        self.text: str = self._pattern.sub("", self._source)

    @functools.cached_property
    def _cuts(self) -> tuple[list[int], list[int]]:
        """The offsets where text was removed, and the running total of characters removed."""
        places, totals = [], [0]
        for found in self._pattern.finditer(self._source):
            places.append(found.start() - totals[-1])
            totals.append(totals[-1] + len(found[0]))
        return places, totals

    def cuts(self, start: int, end: int) -> list[int]:
        """The offsets from `start` to `end`, both included, where text was removed."""
        places = self._cuts[0]
        return places[bisect.bisect_left(places, start) : bisect.bisect_right(places, end)]

    def place(self, at: int) -> int:
        """The offset in the original text of the character at `at`."""
        places, totals = self._cuts
        at += totals[bisect.bisect_right(places, at)]
        return self._below.place(at) if self._below else at

    def span(self, start: int, end: int) -> Span:
        return self.place(start), self.place(end - 1) + 1

    def starts_word(self, at: int) -> bool:
        """Whether no letter or digit stands right before this character in the original."""
        before = self.text[at - 1 : at]
        is_joined = before.isascii() and before.isalnum()
        return not is_joined or self.span(at - 1, at)[1] != self.place(at)


def colours_in(text: str) -> str:
    return "".join(compiled(COLOUR).findall(text))


def merged(spans: Iterable[Span]) -> list[Span]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start < found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found
