"""A project's file of versions, proposals and searches: where it is, and its tables."""

import hashlib
import os
import sqlite3
from pathlib import Path

from kernel_pool.sdk import File
from kernel_pool.sdk.project import data_folder

from ..database import Damaged, Database, Format

MIGRATIONS: list[tuple[str, ...]] = [
    (
        "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    parent INTEGER REFERENCES versions,
    kind TEXT NOT NULL,
    label TEXT NOT NULL,
    created REAL NOT NULL,
    digest TEXT NOT NULL,
    visited INTEGER NOT NULL
)""",
        """CREATE TABLE files (
    version INTEGER NOT NULL REFERENCES versions ON DELETE CASCADE,
    path TEXT NOT NULL,
    digest TEXT,
    mode INTEGER,
    PRIMARY KEY (version, path)
)""",
        "CREATE TABLE head (version INTEGER NOT NULL REFERENCES versions)",
        """CREATE TABLE pending (
    path TEXT PRIMARY KEY, old TEXT, old_mode INTEGER, new TEXT, new_mode INTEGER
)""",
        "CREATE TABLE folders (path TEXT PRIMARY KEY)",
        """CREATE TABLE proposals (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created REAL NOT NULL,
    about TEXT NOT NULL,
    verdict TEXT,
    verdict_for TEXT
)""",
        """CREATE TABLE proposed (
    proposal INTEGER NOT NULL REFERENCES proposals ON DELETE CASCADE,
    path TEXT NOT NULL, old TEXT, old_mode INTEGER, new TEXT, new_mode INTEGER,
    PRIMARY KEY (proposal, path)
)""",
        """CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    created REAL NOT NULL,
    problem TEXT NOT NULL,
    baseline TEXT NOT NULL
)""",
        """CREATE TABLE attempts (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (run, number)
)""",
    ),
]
FORMAT = Format(b"kpvs", MIGRATIONS, "history", "versions", "KPOOL_VERSIONS to another folder")

Mark = tuple[str | None, int | None]
"""A file's digest and mode, or two Nones where there is no file."""
ABSENT: Mark = (None, None)


def path_for(root: Path) -> Path:
    """The project's database. It is outside the project, so no checkout or cell can plant one."""
    folder = Path(os.environ.get("KPOOL_VERSIONS") or data_folder() / "versions").expanduser()
    return folder.absolute() / f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:24]}.db"


def root_for(folder: Path) -> Path:
    """The nearest folder at or above this one that has versions or is a checkout, else this."""
    home = Path.home().resolve()
    above = (each for each in (folder, *folder.parents) if not home.is_relative_to(each))
    return next((e for e in above if path_for(e).exists() or (e / ".git").exists()), folder)


def database_for(root: Path) -> Database:
    return Database(path_for(root), FORMAT)


def mark_of(file: File | None) -> Mark:
    return (file.digest, file.mode) if file else ABSENT


def store(connection: sqlite3.Connection, file: File | None) -> Mark:
    """Store a file's content. An existing copy is replaced, in case it is damaged."""
    mark = mark_of(file)
    if file:
        connection.execute("INSERT OR REPLACE INTO blobs VALUES (?, ?)", (mark[0], file.data))
    return mark


def load(connection: sqlite3.Connection, path: str, mark: Mark) -> File | None:
    digest, mode = mark
    if digest is None or mode is None:
        return None
    row = connection.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
    if not (row and isinstance(row[0], bytes) and (file := File(row[0], mode)).digest == digest):
        raise Damaged(f"its copy of {path} does not match its SHA-256")
    return file


def drop_unused(connection: sqlite3.Connection) -> None:
    connection.execute(
        """DELETE FROM blobs WHERE digest NOT IN (
            SELECT * FROM (
                SELECT digest FROM files
                UNION SELECT old FROM pending UNION SELECT new FROM pending
                UNION SELECT old FROM proposed UNION SELECT new FROM proposed
            ) WHERE digest IS NOT NULL
        )"""
    )
