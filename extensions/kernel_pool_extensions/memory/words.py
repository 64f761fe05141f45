"""Search by words, on FTS5."""

import math
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import regex

MAX_WORDS = 64  # of a query

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"  # scripts without spaces go a character at a time
_NAME = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}_]--[{_UNSPACED}]]+", regex.V1)
_JOINT = regex.compile(r"_+|(?<=[\p{Ll}\p{N}])(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})")
_COMMON = """a an and are as at be by can do for from how i in into is it me my of on or please that
the this to with""".split()
_MATCHES = "SELECT rowid, -bm25(words, 4, 4, 3, 1) FROM words WHERE words MATCH ?"


def split(text: str) -> list[str]:
    """`parseDate` and `parse_date` both give parse, date and parsedate."""
    found = []
    for name in _NAME.findall(unicodedata.normalize("NFKC", text)):
        parts = [each.lower() for each in _JOINT.split(name) if each]
        found += [*parts, "".join(parts)] if len(parts) > 1 else parts
    return found


def index(connection: sqlite3.Connection, id: int, texts: Iterable[str]) -> None:
    """Takes its description, function, tags and code."""
    connection.execute("DELETE FROM words WHERE rowid = ?", [id])
    connection.execute(
        "INSERT INTO words (rowid, description, function, tags, code) VALUES (?, ?, ?, ?, ?)",
        [id, *(" ".join(split(text)) for text in texts)],
    )


def relevance(connection: sqlite3.Connection, query: str) -> dict[int, float]:
    """By snippet: 1 if it is the best match for every word, and less for each word that it lacks.

    Words are asked for one by one, since FTS5 gives no weight to a word that half of the rows
    have, which in a small memory is nearly every word.
    """
    words = list(dict.fromkeys(split(query)))
    words = ([each for each in words if each not in _COMMON] or words)[:MAX_WORDS]
    [count] = connection.execute("SELECT count(*) FROM snippets").fetchone()
    scores, total = defaultdict(float), 0.0
    for word in words:
        matches = dict(connection.execute(_MATCHES, [f'"{word}"']))  # it holds no quote
        rarity = math.log(1 + (count + 1) / max(len(matches), 1))
        total += rarity
        best = max(matches.values(), default=0)
        for id, score in matches.items():
            scores[id] += rarity * score / best
    return {id: score / total for id, score in scores.items()}
