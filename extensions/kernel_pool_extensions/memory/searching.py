"""Filters the snippets, matches their words with FTS5, and ranks them."""

import dataclasses
import json
import math
import sqlite3
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import regex

from kernel_pool import InvalidRequest
from kernel_pool.sdk import require_extra

from ..database import Database
from ..verifier import dialect_of
from .entries import tags_of
from .snippets import Snippet, from_row, strength_of

Query = str | Mapping[str, float]

MAX_QUERY = 10_000  # characters
MAX_BLEND = 16
_MIN_SHARE = 0.8  # the share of its relevance that a snippet with no strength keeps
_CHOSEN = """SELECT id, uses, last_used FROM snippets WHERE language = coalesce(?, language)
AND NOT EXISTS (SELECT value FROM json_each(?) EXCEPT SELECT value FROM json_each(tags))"""


def strengths(
    connection: sqlite3.Connection, language: str | None = None, tags: Iterable[str] = ()
) -> dict[int, float]:
    """The strength of each snippet that is in this language and has all these tags, by id."""
    filters = [None if language is None else dialect_of(language), json.dumps(tags_of(tags))]
    now = time.time()
    return {row["id"]: strength_of(row, now) for row in connection.execute(_CHOSEN, filters)}


def ranked(values: Mapping[int, float]) -> list[int]:
    """Sort ids by their values, the highest first. Of equals, the newest comes first."""
    return sorted(values, key=lambda id: (values[id], id), reverse=True)


def loaded(connection: sqlite3.Connection, ids: Iterable[int]) -> list[Snippet]:
    """Load the snippets with these ids, skipping any that have been deleted."""
    asked, now = "SELECT * FROM snippets WHERE id = ?", time.time()
    return [from_row(row, now) for id in ids for row in connection.execute(asked, [id])]


def search(
    database: Database,
    query: Query,
    filters: tuple[str | None, Iterable[str]],
    limit: int,
    meaning: bool,
    folder: Path | None,
) -> list[Snippet]:
    queries = _weighted(query)
    if meaning:
        needed = ("numpy", "onnxruntime", "tokenizers", "huggingface_hub")
        require_extra("embeddings", "search by meaning", *needed)
    relevance: dict[int, float] = defaultdict(float)
    with database.reading() as connection:
        known = strengths(connection, *filters)
        for text, weight in () if meaning else queries.items():
            for id, value in _by_words(connection, text).items():
                relevance[id] += weight * value
    if meaning and known:
        from .meaning import relevance as by_meaning

        relevance = by_meaning(database, list(known), queries, folder)
    scores = {
        id: value * (1 - (1 - _MIN_SHARE) / (1 + known[id]))
        for id, value in relevance.items()
        if id in known and value > 0
    }
    with database.reading() as connection:
        found = loaded(connection, ranked(scores)[:limit])
    return [dataclasses.replace(each, score=scores[each.id]) for each in found]


def _weighted(query: Query) -> dict[str, float]:
    """Check a query, and scale its weights so that the positive ones add up to 1."""
    queries = dict(query) if isinstance(query, Mapping) else {_text(query): 1.0}
    if len(queries) > MAX_BLEND:
        raise InvalidRequest(f"a blend has at most {MAX_BLEND} queries; give fewer")
    for text, weight in queries.items():
        _text(text)
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not abs(weight) < 1e6:
            raise InvalidRequest(
                f"the weight of {text!r:.80} is {weight!r:.80}; give a number such as 1 or -0.5"
            )
    if not (total := math.fsum(max(weight, 0) for weight in queries.values())):
        raise InvalidRequest("no query has a weight above 0; add what you are looking for")
    return {text: weight / total for text, weight in queries.items()}


def _text(query: object) -> str:
    if not (isinstance(query, str) and query.strip()):
        raise InvalidRequest(f"the query is {query!r:.80}; give words, or words and their weights")
    if len(query) > MAX_QUERY:
        raise InvalidRequest(f"the query is over {MAX_QUERY:,} characters; shorten it")
    return query


MAX_WORDS = 64  # of a query

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"  # scripts without spaces go a character at a time
_NAME = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}_]--[{_UNSPACED}]]+", regex.V1)
_WORD_BOUNDARY = regex.compile(r"_+|(?<=[\p{Ll}\p{N}])(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})")
_COMMON = """a an and are as at be by can do for from how i in into is it me my of on or please that
the this to with""".split()
_MATCHES = "SELECT rowid, -bm25(words, 4, 4, 3, 1) FROM words WHERE words MATCH ?"


def _words_of(text: str) -> list[str]:
    """Split text into search words: `parseDate` and `parse_date` give parse, date and parsedate."""
    found = []
    for name in _NAME.findall(unicodedata.normalize("NFKC", text)):
        parts = [each.lower() for each in _WORD_BOUNDARY.split(name) if each]
        found += [*parts, "".join(parts)] if len(parts) > 1 else parts
    return found


def index_words(connection: sqlite3.Connection, id: int, texts: Iterable[str]) -> None:
    """Index a snippet. `texts` are its description, function, tags and code."""
    connection.execute("DELETE FROM words WHERE rowid = ?", [id])
    connection.execute(
        "INSERT INTO words (rowid, description, function, tags, code) VALUES (?, ?, ?, ?, ?)",
        [id, *(" ".join(_words_of(text)) for text in texts)],
    )


def _by_words(connection: sqlite3.Connection, query: str) -> dict[int, float]:
    """Score each snippet: 1 if it is the best match for every word, and less if it lacks some.

    Words are looked up one by one, since FTS5 gives no weight to a word that half of the rows have,
    which in a small memory is nearly every word.
    """
    words = list(dict.fromkeys(_words_of(query)))
    words = ([each for each in words if each not in _COMMON] or words)[:MAX_WORDS]
    [count] = connection.execute("SELECT count(*) FROM snippets").fetchone()
    scores, total = defaultdict(float), 0.0
    for word in words:
        matches = dict(connection.execute(_MATCHES, [f'"{word}"']))  # a word has no quotes
        rarity = math.log(1 + (count + 1) / max(len(matches), 1))
        total += rarity
        best = max(matches.values(), default=0)
        for id, score in matches.items():
            scores[id] += rarity * score / best
    return {id: score / total for id, score in scores.items()}
