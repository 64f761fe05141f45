"""The file of snippets: where it is, and its versions."""

import os
from pathlib import Path

from kernel_pool.sdk.project import data_folder

from ..database import Format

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
