"""The SQLite file: where it is, its schema and versions, and its transactions."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from kernel_pool.errors import InvalidRequest, KernelPoolError

APPLICATION = int.from_bytes(b"kpsm")
PATIENCE = 30  # seconds, for another process's transaction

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
"""Each takes a file to the next version. Add one at the end, and never change those before it."""


class Damaged(Exception):
    """A row holds what we never write."""


def default_path() -> Path:
    if named := os.environ.get("KPOOL_SNIPPETS"):
        return Path(named)
    folder = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (folder if folder.is_absolute() else Path("~/.local/share")) / "kpool" / "snippets.db"


class Database:
    """Each transaction has its own connection, so threads and processes may share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_checked = False

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """It makes no file. One that is missing or empty reads as a new one."""
        with self._explained():
            if self._exists():
                with self._connection("rw") as connection:
                    connection.execute("BEGIN")
                    if (version := self._version(connection)) == len(MIGRATIONS):
                        yield connection
                        return
                if version:
                    with self.writing() as connection:
                        yield connection
                    return
            with self._connection("memory") as connection:
                _migrate(connection, 0)
                yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._explained():
            if is_new := not self._exists():
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self._connection("rwc") as connection:
                if is_new:  # by its name: to close a descriptor would drop SQLite's locks
                    self.path.chmod(0o600)
                connection.execute("BEGIN IMMEDIATE")
                version = self._version(connection)
                if not self._is_checked:
                    if (found := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                        raise Damaged(found)
                    self._is_checked = True
                _migrate(connection, version)
                yield connection
                connection.execute("COMMIT")

    def _exists(self) -> bool:
        if (found := self.path.exists()) and not self.path.is_file():
            raise InvalidRequest(f"{self.path} is not a file; name a file for the snippets")
        return found

    @contextlib.contextmanager
    def _connection(self, mode: str) -> Iterator[sqlite3.Connection]:
        """What is not committed is rolled back as it closes."""
        address = f"{self.path.as_uri()}?mode={mode}"
        opened = sqlite3.connect(address, PATIENCE, isolation_level=None, uri=True)
        with contextlib.closing(opened) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA secure_delete = ON")
            yield connection

    def _version(self, connection: sqlite3.Connection) -> int:
        application, version, pages = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "schema_version")
        )
        if not (application or version or pages or self.path.stat().st_size):
            return 0
        if application != APPLICATION or version < 1:
            raise self._foreign()
        if version > len(MIGRATIONS):
            raise InvalidRequest(
                f"{self.path} has version {version} of the format, and this kpool knows only "
                f"version {len(MIGRATIONS)}; upgrade kernel-pool, or name another file"
            )
        return version

    def _foreign(self) -> InvalidRequest:
        return InvalidRequest(f"{self.path} is not kpool's snippet memory; name another file")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unusable(error.strerror) from None
        except (sqlite3.Error, Damaged) as error:
            name = getattr(error, "sqlite_errorname", "")
            if name == "SQLITE_NOTADB":
                raise self._foreign() from None
            if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")):
                raise self._unusable(str(error)) from None
            if name.startswith(("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_NOMEM")):
                raise KernelPoolError(
                    f"cannot use {self.path} now ({error}); nothing was changed, so try again"
                ) from None
            if "no such module" in str(error):
                raise KernelPoolError("this Python's SQLite lacks FTS5; use another") from None
            raise InvalidRequest(
                f"{self.path} is damaged ({error!s:.200}), and was left as it is; "
                "restore it from a copy, or move it away to start anew"
            ) from None

    def _unusable(self, why: str | None) -> InvalidRequest:
        return InvalidRequest(
            f"cannot keep snippets in {self.path} ({why}); set KPOOL_SNIPPETS to another file"
        )


def _migrate(connection: sqlite3.Connection, version: int) -> None:
    if version < len(MIGRATIONS):
        for statement in (each for migration in MIGRATIONS[version:] for each in migration):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
