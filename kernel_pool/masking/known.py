"""Finds a secret by its value: whole, escaped, encoded, split or cut."""

import base64
import functools
import html
import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus, unquote

from .views import COLOUR, LINE_BREAK, MARGIN, Span, View, compiled

SHORTEST = 4
_PIECE = 12  # characters in a row that give a secret away, even if they are words
_RANDOM_PIECE = 8  # the same where they look random. Fewer would be found by chance.
_END = 6  # the same for its start or its end, as a word by itself
_SEED = 5
_STRIDE = _RANDOM_PIECE - _SEED + 1

# Escaping and wrapping add and drop these, so they count neither in a value nor in the text.
_FILLER = rf"{LINE_BREAK}|\\t|[>#{MARGIN}]|(?<=[\"']), (?:b(?=[\"']))?"
_FILLER_OR_SPACE = rf"{_FILLER}|\s"
_PASSWORD = r"(?i)://[^/@:]*:([^/@]{4,})@|\b(?:password|pwd)=([^\s;&]{4,})"
_CONSONANTS = "(?i:[b-df-hj-np-tv-xz]{%d})"
_WORD = r"\W?(?:[A-Z]?[a-z]+|[A-Z]+|[A-Z]?[a-z]{3,}[A-Z][a-z]*|[a-z]*[A-Z][a-z]{3,})\W?"
_RANDOM = r"\d[A-Za-z]|[A-Za-z]\d{5}|[a-z][A-Z](?![a-z]{2})|" + _CONSONANTS % 5
_ELLIPSIS = r"(?:\.\.\.|…)"


class _Spellings:
    """The ways to write some secrets, to search for in text with the `filler` pattern removed."""

    def __init__(self, texts: set[str], filler: str, encoded: Iterable[str] = ()) -> None:
        self.filler = filler
        spellings = [*(each for text in texts for each in _escaped(text)), *encoded]
        bare = {View(each, filler).text for each in spellings}
        self.spellings = sorted(each for each in bare if len(each) >= SHORTEST)
        self._short = [each for each in self.spellings if len(each) < _PIECE]
        self._pieces = {piece for each in bare for piece in _pieces(each)}
        self._pieces.update(*(_without_filler(text, filler) for text in texts))
        self._seeds = {each[at : at + _SEED] for each in self._pieces for at in range(_STRIDE)}

    def spans(self, view: View) -> Iterator[Span]:
        text = view.text
        yield from (view.span(*each) for each in _places(self._short, text))
        # Each piece has a seed at one of these places.
        for at in range(0, len(text), _STRIDE):
            if text[at : at + _SEED] in self._seeds:
                for start in range(max(0, at - _STRIDE + 1), at + 1):
                    for end in range(start + _RANDOM_PIECE, start + _PIECE + 1):
                        if text[start:end] in self._pieces:
                            yield view.span(start, min(end, len(text)))

    def begun(self, view: View) -> Iterator[int]:
        """The offsets near the end of the view where a secret may have begun but not ended."""
        text = view.text
        for at in range(max(0, len(text) - _PIECE + 1), len(text)):
            rest = text[at:]
            if any(each.startswith(rest) and each != rest for each in self.spellings):
                yield at


class Index:
    def __init__(self, values: tuple[str, ...]) -> None:
        texts = {text for value in values for text in _texts(value)}
        spaced = {each for each in texts if compiled(r"\s").search(each)}
        # A line may be broken at a space, which is then dropped.
        self._groups = [_Spellings(texts - spaced, _FILLER, _encoded(texts))]
        self._groups += [_Spellings(spaced, _FILLER_OR_SPACE)] if spaced else []
        self._whole = sorted(texts)
        ends = (end for text in self._whole for end in _ends(text))
        self._ends = re.compile("|".join(ends) or "(?!)")

    def spans(self, text: str) -> Iterator[Span]:
        plain = View(text, COLOUR)
        for group in self._groups:
            yield from group.spans(View(plain, group.filler))
        yield from (plain.span(*each) for each in _places(self._whole, plain.text))
        for found in self._ends.finditer(plain.text):
            yield plain.span(*found.span())

    def whole(self, text: str) -> Iterator[Span]:
        """The spans that hold a whole secret, plain or escaped or encoded. Pieces do not count."""
        for group in self._groups:
            view = View(text, group.filler)
            yield from (view.span(*each) for each in _places(group.spellings, view.text))
        yield from _places(self._whole, text)

    def undecided(self, text: str) -> int:
        """The offset from which to hold the text back, since more text could complete a secret.

        Many lines end in a secret's first letter, and waiting would delay them all. So at the end
        of a line, a start counts only if it begins a word or has some length.
        """
        plain, found = View(text, COLOUR), len(text)
        is_open = not plain.text.endswith(("\n", "\r"))
        for group in self._groups:
            view = View(plain, group.filler)
            for at in group.begun(view):
                if is_open or view.starts_word(at) or len(view.text) - at >= SHORTEST:
                    found = min(found, view.place(at))
        return found


@functools.lru_cache(16)
def index(values: tuple[str, ...]) -> Index:
    return Index(values)


def _places(wanted: Iterable[str], text: str) -> Iterator[Span]:
    for each in wanted:
        end = 0
        while (start := text.find(each, end)) >= 0:
            yield start, (end := start + len(each))


def _texts(value: str) -> Iterator[str]:
    """The value, and its parts that are secrets by themselves."""
    lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= _RANDOM_PIECE]
    passwords = ["".join(found) for found in compiled(_PASSWORD).findall(value)]
    return filter(None, (value.strip(), *lines, *passwords, *map(unquote, passwords)))


def _escaped(text: str) -> Iterator[str]:
    """The text as Python, JSON, HTML or a URL would write it. Shells and SQL only add filler."""
    data, marked = _bytes(text), html.escape(text)
    yield from (text, ascii(text), json.dumps(text), repr(data)[1:])
    yield from (quote(data), quote(data, ""), quote_plus(data))
    yield from (marked, html.escape(text, quote=False), marked.replace("&#x27;", "&#39;"))
    yield marked.replace("&#x27;", "&#39;").replace("&quot;", "&#34;")


def _encoded(texts: Iterable[str]) -> Iterator[str]:
    for data in map(_bytes, texts):
        for shift in range(3):  # inside longer text, base64 may begin at any of three places
            encoded = base64.b64encode(bytes(shift) + data).decode()
            sure = encoded[(shift * 4 + 2) // 3 : (shift + len(data)) * 4 // 3]
            if len(sure) >= _RANDOM_PIECE:
                yield from (sure, sure.replace("+", "-").replace("/", "_"))


def _bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")  # as the environment had it
    except UnicodeError:
        return text.encode(errors="replace")


def _pieces(text: str) -> Iterator[str]:
    yield from (text[at : at + _PIECE] for at in range(len(text) - _PIECE + 1))
    random = _random_places(text)
    for at in range(len(text) - _RANDOM_PIECE + 1):
        if _is_telling(text, random, at, at + _RANDOM_PIECE):
            yield text[at : at + _RANDOM_PIECE]


def _without_filler(text: str, filler: str) -> Iterator[str]:
    """The pieces of a secret that contain filler, with that filler removed."""
    windows = (text[at : at + _PIECE] for at in range(len(text) - _PIECE + 1))
    bare = (View(each, filler).text for each in windows)
    return (each for each in bare if len(each) >= _PIECE - 2)


def _ends(text: str) -> Iterator[str]:
    """Patterns for a secret's first or last characters, as a cut `repr` or `token[:6]` shows."""
    random, size = _random_places(text), len(text)
    for kept in range(min(_PIECE, size) - 1, SHORTEST - 1, -1):
        start, end = re.escape(text[:kept]), re.escape(text[-kept:])
        # The look behind follows the literal, which is then quick to search for.
        alone, cut = rf"(?<!\w[\s\S]{{{kept}}})", rf"(?:(?<=\.\.\.{end})|(?<=…{end}))"
        for piece, first, beside in ((start, 0, f"(?={_ELLIPSIS})"), (end, size - kept, cut)):
            is_telling = _is_telling(text, random, first, first + kept)
            if is_telling and kept >= _END:
                yield rf"{piece}{alone}(?!\w)"
            elif is_telling or kept >= _END:
                yield rf"{piece}{alone}(?!\w){beside}"


def _random_places(text: str) -> list[bool]:
    """For each character, whether it is in a run that is no word, number or name."""
    places = [False] * len(text)
    for run in compiled(r"%[0-9A-F]{2}|([^\W_]+)").finditer(text):
        if run[1] and compiled(_RANDOM).search(run[1]):
            places[run.start() : run.end()] = [True] * len(run[0])
    return places


def _is_telling(text: str, random: list[bool], start: int, end: int) -> bool:
    """Whether `text[start:end]` is random enough to give a secret away: not a word or a number."""
    piece = text[start:end]
    is_word = compiled(_WORD).fullmatch(piece) and not compiled(_CONSONANTS % 4).search(piece)
    return sum(random[start:end]) >= SHORTEST and any(map(str.isalpha, piece)) and not is_word
