"""A remembered snippet, and the SQLite file that stores it."""

import json
import math
import os
import sqlite3
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import decode_value, encode_value
from kernel_pool.sdk.project import data_folder

from ..database import Damaged, Format
from ..verifier import Claim, Example, Verdict

MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE snippets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    digest TEXT NOT NULL UNIQUE,
    language TEXT NOT NULL,
    code TEXT NOT NULL,
    description TEXT NOT NULL,
    tags TEXT NOT NULL,
    function TEXT,
    claim TEXT NOT NULL,
    verdict TEXT NOT NULL,
    created REAL NOT NULL,
    last_used REAL NOT NULL,
    uses INTEGER NOT NULL DEFAULT 0
)""",
        """CREATE VIRTUAL TABLE words USING fts5(
    description, function, tags, code, tokenize = 'porter unicode61 remove_diacritics 2'
)""",
        """CREATE TABLE vectors (
    snippet INTEGER NOT NULL REFERENCES snippets ON DELETE CASCADE,
    model TEXT NOT NULL,
    vector BLOB NOT NULL,
    PRIMARY KEY (snippet, model)
)""",
    ),
]
FORMAT = Format(b"kpsm", MIGRATIONS, "snippet memory", "snippets", "KPOOL_SNIPPETS to another file")


def default_path() -> Path:
    return Path(os.environ.get("KPOOL_SNIPPETS") or data_folder() / "snippets.db")


HALF_LIFE = 90 * 24 * 3600  # seconds


class Refused(InvalidRequest):
    """The code failed a check or holds a secret, so it was not stored. `verdict` says why."""

    def __init__(self, message: str, verdict: Verdict) -> None:
        super().__init__(message, verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return self.args[0]


@dataclass(frozen=True)
class Snippet:
    id: int
    code: str
    language: str
    description: str
    tags: tuple[str, ...]
    function: str | None
    examples: tuple[Example, ...]
    tests: str | None
    setup: str | None
    """The code that ran before the snippet when it was verified."""
    verdict: Verdict
    """The verdict from when the snippet was stored."""
    created: datetime
    last_used: datetime
    """When the snippet was last used or stored."""
    uses: int
    strength: float
    score: float | None = None
    """How well it matches, up to 1. Only `search` sets this."""
    evicted: tuple["Snippet", ...] = ()
    """The snippets that were forgotten to make room for it. Only `add` sets this."""


def strength(uses: int, last_used: float, now: float) -> float:
    """Strength starts at 1, gains 1 each time the uses double, and halves each idle half-life."""
    return (1 + math.log2(1 + uses)) * 0.5 ** (max(now - last_used, 0) / HALF_LIFE)


def strength_of(row: sqlite3.Row, now: float) -> float:
    try:
        return strength(row["uses"], row["last_used"], now)
    except (TypeError, ValueError):
        raise Damaged(f"snippet {row['id']} cannot be read") from None


def encoded(examples: tuple[Example, ...]) -> list[Any]:
    """Turn examples into JSON data. Tables become rows."""
    try:
        return [[encode_value([*each.arguments]), encode_value(each.result)] for each in examples]
    except InvalidRequest as error:
        raise InvalidRequest(f"an example cannot be stored: {error}") from None


def claim_as_text(claim: Claim) -> str:
    parts = {"tests": claim.tests, "setup": claim.setup, "stdout": claim.stdout}
    return json.dumps({"examples": encoded(tuple(claim.examples)), **parts})


def from_row(row: sqlite3.Row, now: float) -> Snippet:
    try:
        claim = json.loads(row["claim"])
        return Snippet(
            id=row["id"],
            code=row["code"],
            language=row["language"],
            description=row["description"],
            tags=tuple(json.loads(row["tags"])),
            function=row["function"],
            examples=tuple(
                Example(tuple(decode_value(a)), decode_value(r)) for a, r in claim["examples"]
            ),
            tests=claim["tests"],
            setup=claim["setup"],
            verdict=Verdict.model_validate_json(row["verdict"]),
            created=datetime.fromtimestamp(row["created"], UTC),
            last_used=datetime.fromtimestamp(row["last_used"], UTC),
            uses=row["uses"],
            strength=strength_of(row, now),
        )
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise Damaged(f"snippet {row['id']} cannot be read") from None
