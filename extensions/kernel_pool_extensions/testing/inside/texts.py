"""Makes and changes strings, from the code's own words, separators and patterns."""

from __future__ import annotations

import contextlib
import datetime
import functools
import random
import re
import string
from typing import Any

from .harvest import Constants

_parser: Any = getattr(re, "_parser", None) or __import__("sre_parse")

ALPHABETS = (
    *(string.digits, string.digits, string.ascii_lowercase, string.ascii_uppercase, "ab", "abc"),
    *("01", "0123456789abcdef", string.ascii_letters + string.digits, "abAB12 ", "()[]{}"),
    *(string.ascii_uppercase + string.digits, string.punctuation, " \t\na", "aé中ßÉ\x00😀"),
)
_COMMON = (
    *("hello world", "Hello, World!", "user@example.com", "192.168.0.1", "2024-02-29", "12:30:45"),
    *(
        "https://example.com/a?b=1#c",
        "1.2.3",
        "-12.5",
        "a,b,c",
        "key=value",
        "snake_case",
        "#ff8800",
    ),
    *(
        "camelCase",
        "(1 + 2) * 3",
        "a/b/c.txt",
        '{"a": [1, 2]}',
        "one\ntwo\n",
        "Passw0rd!xyz",
        "1e3",
    ),
    "The quick brown fox jumps over the lazy dog",
)
_PRINTABLE = string.ascii_letters + string.digits + string.punctuation + " "
_CATEGORIES = {"DIGIT": string.digits, "SPACE": " ", "WORD": "abcxyzABC019_"}
_PIECE = re.compile(r"\d+|[^\W\d_]+|.", re.S)


class Texts:
    def __init__(self, chance: random.Random, constants: Constants, results: list[str]) -> None:
        """`results` are what the module's functions returned, which a decoder may want."""
        self._chance, self._constants, self._results = chance, constants, results
        self._letters = "".join(dict.fromkeys("".join(t for t in constants.texts if len(t) < 4)))

    def fresh(self) -> str:
        chance, constants = self._chance, self._constants
        pick = chance.random()
        if pick < 0.25 and constants.patterns:
            return self.matching(chance.choice(constants.patterns))
        if pick < 0.45:
            return self.word()
        if pick < 0.6:
            separator = self.separator()
            make = chance.choice((self.word, self.number, self.number))
            return separator.join(make() for _ in range(self._length(6)))
        if pick < 0.72:
            return "".join(self.word() for _ in range(chance.randint(2, 5)))
        if pick < 0.8:
            return chance.choice(chance.choice((_COMMON, self._results or _COMMON)))
        return self.run(self._length(12))

    def word(self) -> str:
        chance, constants = self._chance, self._constants
        pick = chance.random()
        if pick < 0.15 and constants.tables:
            return chance.choice(chance.choice(constants.tables))
        if pick < 0.6 and constants.texts:
            text = chance.choice(constants.texts)
            if re.search("%[YdH]", text):
                with contextlib.suppress(ValueError):
                    day = datetime.datetime(1990, 1, 1) + datetime.timedelta(chance.random() * 2e4)
                    return day.strftime(text)
            return chance.choice(text) if len(text) > 5 and chance.random() < 0.3 else text
        return self.number() if pick < 0.78 else self.run(chance.randint(1, 4))

    def number(self) -> str:
        chance, known = self._chance, self._constants.numbers
        if known and chance.random() < 0.35:
            return str(chance.choice(known) + chance.choice((-1, 0, 0, 1)))
        found = str(chance.randrange(chance.choice((3, 10, 10, 32, 100, 300, 3000))))
        return (
            chance.choice(("-{}", "0{}", "{}.5")).format(found) if chance.random() < 0.1 else found
        )

    def separator(self) -> str:
        known = self._constants.separators
        return self._chance.choice(known if known and self._chance.random() < 0.8 else "  ,.-:\n")

    def run(self, length: int) -> str:
        """A run of characters from one alphabet."""
        chance = self._chance
        own = self._letters and chance.random() < 0.25
        return "".join(chance.choices(self._letters if own else chance.choice(ALPHABETS), k=length))

    def _length(self, most: int) -> int:
        sizes = self._constants.sizes
        if sizes and self._chance.random() < 0.35:
            return self._chance.choice(sizes) + self._chance.choice((0, 0, 0, 1))
        return self._chance.randint(1, most)

    def changed(self, text: str) -> str:
        chance = self._chance
        if not text:
            return self.fresh()
        pick = chance.random()
        if pick < 0.35:
            return self._with_pieces_changed(text)
        at = chance.choice((0, len(text) - 1, *[chance.randrange(len(text))] * 4))
        end = chance.randint(at + 1, len(text))
        head, here, tail = text[:at], text[at], text[at + 1 :]
        return chance.choice(
            (
                lambda: head + self._like(here) + tail,
                lambda: head + self._like(here) + tail,
                lambda: head + self.run(1) + tail,
                lambda: head + tail,
                lambda: head + text[end:],
                lambda: head + self.word() + here + tail,
                lambda: head + self.separator() + here + tail,
                lambda: head + self._like(here) + here + tail,
                lambda: text + self.word(),
                lambda: text + self.separator() + self.word(),
                lambda: text[:end] + text[at:],
                lambda: head + self.run(end - at) + text[end:],
                lambda: self.run(len(text)),
                lambda: self.resized(text, self._length(20)),
                lambda: chance.choice(
                    (text.upper(), text.lower(), text.title(), text + text[::-1])
                ),
            )
        )()

    def _with_pieces_changed(self, text: str) -> str:
        chance, pieces = self._chance, _PIECE.findall(text)
        at, patterns = chance.randrange(len(pieces)), self._constants.patterns
        pick = chance.random()
        if pick < 0.2:
            pieces[at:at] = pieces[at : at + chance.choice((1, 2, 2, 4))]
        elif pick < 0.3:
            del pieces[at : at + chance.choice((1, 2))]
        elif pick < 0.4 and patterns:
            pieces[at] = self.matching(chance.choice(patterns))
        else:
            pieces[at] = self.number() if pieces[at].isdigit() and pick < 0.8 else self.word()
        return "".join(pieces)

    def _like(self, letter: str) -> str:
        kinds = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
        others = self._letters or _PRINTABLE
        return self._chance.choice(next((each for each in kinds if letter in each), others))

    def resized(self, text: str, length: int) -> str:
        extra = "".join(self._like(text[-1:] or "1") for _ in range(length - len(text)))
        return (text + extra)[:length]

    def matching(self, pattern: str) -> str:
        """A text that usually matches the pattern. Hypothesis's `from_regex` is exact, but too
        slow.
        """
        return self._spelled(_parsed(pattern), {})[:200]

    def _spelled(self, items: Any, groups: dict[int, str]) -> str:
        return "".join(self._item(str(code), about, groups) for code, about in items)

    def _item(self, code: str, about: Any, groups: dict[int, str]) -> str:
        chance = self._chance
        if code == "LITERAL":
            return chr(about)
        if code in ("ANY", "NOT_LITERAL") or (code == "IN" and str(about[0][0]) == "NEGATE"):
            return chance.choice("abcxyzABC0123" if chance.random() < 0.8 else _PRINTABLE)
        if code == "IN":
            return self._spelled([chance.choice(about)], groups)
        if code == "RANGE":
            return chr(chance.randint(*about))
        if code == "CATEGORY":
            return chance.choice(_CATEGORIES.get(str(about).partition("_")[2], "a-"))
        if code == "BRANCH":
            return self._spelled(chance.choice(about[1]), groups)
        if code == "SUBPATTERN":
            groups[about[0]] = self._spelled(about[3], groups)
            return groups[about[0]]
        if code.endswith("_REPEAT"):
            count = min(about[1], about[0] + chance.choice((0, 0, 1, 1, 1, 2, 3, 6)), 100)
            return "".join(self._spelled(about[2], groups) for _ in range(count))
        return groups.get(about, "") if code == "GROUPREF" else ""


@functools.cache
def _parsed(pattern: str) -> Any:
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError, RecursionError):
        return []
