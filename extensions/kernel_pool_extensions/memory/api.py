"""`Memory`: stores snippets that pass their checks, and forgets the least used."""

import builtins
import dataclasses
import json
import logging
import os
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from kernel_pool import InvalidRequest, Policy, Pool
from kernel_pool.sdk import in_thread
from kernel_pool.sdk.text import one_line

from ..database import Database
from ..verifier import Claim, Verdict, Verifier, examples_of, with_verifier
from . import entries, searching
from .searching import Query
from .snippets import FORMAT, Refused, Snippet, claim_as_text, default_path

log = logging.getLogger("kernel_pool")

_INSERT = """INSERT INTO snippets
(digest, language, code, description, tags, function, claim, verdict, created, last_used)
VALUES (:digest, :language, :code, :description, :tags, :function, :claim, :verdict, :now, :now)"""
_UPDATE_DESCRIPTION = """UPDATE snippets
SET description = :description, tags = :tags, last_used = :now
WHERE digest = :digest"""
_UPDATE_CHECKS = """UPDATE snippets SET function = :function, claim = :claim, verdict = :verdict
WHERE digest = :digest"""


class Memory:
    """Snippets in an SQLite file, which is made when the first one is stored.

    `path` defaults to `KPOOL_SNIPPETS`, else a file in the user's data folder. With a `capacity`,
    the weakest past it are forgotten. `embeddings` is a folder with the model for search by
    meaning.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        capacity: int | None = None,
        embeddings: str | os.PathLike[str] | None = None,
    ) -> None:
        self.path = _absolute(default_path() if path is None else path)
        self.capacity = None if capacity is None else _count("capacity", capacity)
        folder = embeddings or os.environ.get("KPOOL_EMBEDDINGS")
        self._embeddings = _absolute(folder) if folder else None
        self._database = Database(self.path, FORMAT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Do nothing, since each call opens and closes the file."""

    def add(
        self,
        code: str,
        description: str,
        *,
        language: str = "python",
        tags: Iterable[str] = (),
        function: str | None = None,
        examples: Iterable[Any] = (),
        tests: str | None = None,
        policy: Policy | None = None,
        pool: Pool | None = None,
    ) -> Snippet:
        """Run the code in a sandbox, with any examples and tests, and store it if nothing fails.

        Raises `Refused` otherwise. Code that is there already gets the description and the tags.
        """
        claim = Claim(function, examples_of(examples), tests)

        async def remember(verifier: Verifier) -> Snippet:
            given = code, language, description, tags, claim
            entry = await in_thread(entries.entry, *given, verifier.secrets)
            await in_thread(self._check_file)
            verdict = await verifier.verify(entry.code, entry.language, entry.claim)
            if not verdict.ran:
                raise Refused(f"not stored: {verdict.summary.partition(': ')[2]}", verdict)
            return await in_thread(self._store, entry, verdict)

        return with_verifier(remember, policy, pool)

    def search(
        self,
        query: Query,
        *,
        language: str | None = None,
        tags: Iterable[str] = (),
        limit: int = 5,
        meaning: bool = False,
    ) -> builtins.list[Snippet]:
        """Return the best matches first. A query is words, or words with their weights.

        An example of the second is `{"dates": 1, "pandas": -0.5}`. Being found does not make a
        snippet stronger: call `used` for one that has served.
        """
        how = (language, tags), _count("limit", limit), meaning, self._embeddings
        return searching.search(self._database, query, *how)

    def list(
        self, *, language: str | None = None, tags: Iterable[str] = ()
    ) -> builtins.list[Snippet]:
        """List the snippets, the strongest first. The last is the next to be forgotten."""
        with self._database.reading() as connection:
            ids = searching.ranked(searching.strengths(connection, language, tags))
            return searching.loaded(connection, ids)

    def used(self, id: int) -> Snippet:
        """Count a use, which makes the snippet stronger."""
        self._check_id(id)
        with self._database.writing() as connection:
            connection.execute(
                "UPDATE snippets SET uses = uses + 1, last_used = ? WHERE id = ?", [time.time(), id]
            )
            return self._snippet(connection, id)

    def forget(self, id: int) -> Snippet:
        """Delete the snippet, and return it. Its id is never given to another."""
        self._check_id(id)
        with self._database.writing() as connection:
            found = self._snippet(connection, id)
            _delete(connection, id)
        return found

    def _check_file(self) -> None:
        """Raise now if the file cannot be read, before a sandbox is started."""
        with self._database.reading():
            pass

    def _check_id(self, id: int) -> None:
        """Raise if there is no such snippet. Unlike a write, this does not create the file."""
        with self._database.reading() as connection:
            self._snippet(connection, _count("a snippet's id", id))

    def _snippet(self, connection: sqlite3.Connection, id: int) -> Snippet:
        for found in searching.loaded(connection, [id]):
            return found
        raise InvalidRequest(f"there is no snippet {id} in {self.path}; see `kpool memory list`")

    def _store(self, entry: entries.Entry, verdict: Verdict) -> Snippet:
        with self._database.writing() as connection:
            stored = self._snippet(connection, _put(connection, entry, verdict))
            texts = stored.description, stored.function or "", " ".join(stored.tags), stored.code
            searching.index_words(connection, stored.id, texts)
            evicted = searching.loaded(connection, self._over_capacity(connection, stored.id))
            for each in evicted:
                _delete(connection, each.id)
        for each in evicted:
            told = "kpool: the memory is full (%d), so snippet %d was forgotten: %s"
            log.warning(told, self.capacity, each.id, one_line(each.description))
        return dataclasses.replace(stored, evicted=tuple(evicted))

    def _over_capacity(self, connection: sqlite3.Connection, kept: int) -> builtins.list[int]:
        [count] = connection.execute("SELECT count(*) FROM snippets").fetchone()
        if self.capacity is None or count <= self.capacity:
            return []
        others = [id for id in searching.ranked(searching.strengths(connection)) if id != kept]
        return others[self.capacity - 1 :]


def _put(connection: sqlite3.Connection, entry: entries.Entry, verdict: Verdict) -> int:
    """Insert or update a snippet. A verified one keeps its evidence unless verified again."""
    same = connection.execute("SELECT id FROM snippets WHERE digest = ?", [entry.digest])
    old = next(iter(searching.loaded(connection, [row["id"] for row in same])), None)
    tags = entries.tags_of([*dict.fromkeys([*(old.tags if old else ()), *entry.tags])])
    values = {
        "digest": entry.digest,
        "language": entry.language,
        "code": entry.code,
        "description": entry.description,
        "tags": json.dumps(tags),
        "function": entry.claim.function,
        "claim": claim_as_text(entry.claim),
        "verdict": verdict.model_dump_json(include={"evidence", "findings"}),
        "now": time.time(),
    }
    if old is None:
        return connection.execute(_INSERT, values).lastrowid or 0
    connection.execute(_UPDATE_DESCRIPTION, values)
    connection.execute("DELETE FROM vectors WHERE snippet = ?", [old.id])
    if verdict.verified or not old.verdict.verified:
        connection.execute(_UPDATE_CHECKS, values)
    return old.id


def _delete(connection: sqlite3.Connection, id: int) -> None:
    connection.execute("DELETE FROM snippets WHERE id = ?", [id])
    connection.execute("DELETE FROM words WHERE rowid = ?", [id])


def _absolute(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not (isinstance(text, str) and text) or "\0" in text:
        raise InvalidRequest(f"{path!r:.80} is not a path; name a file")
    return Path(os.path.expanduser(text)).absolute()


def _count(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**63:
        raise InvalidRequest(f"{what} cannot be {value!r:.80}; give a whole number from 1")
    return value
