"""One of kpool's SQLite files: its migrations, its transactions, and what its errors mean."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernel_pool import InvalidRequest, KernelPoolError

PATIENCE = 30  # seconds, for another process's transaction


@dataclass(frozen=True)
class Format:
    mark: bytes
    """Four letters, for SQLite's `application_id`."""
    migrations: Sequence[Sequence[str]]
    """Each brings a file to the next version. Add one at the end, and never change the others."""
    name: str
    contents: str
    elsewhere: str
    """The setting that keeps the file elsewhere, for error messages."""


class Damaged(Exception):
    """The file holds something that kpool would never have written."""


class Database:
    """Each transaction has its own connection, so threads and processes may share the file."""

    def __init__(self, path: Path, form: Format) -> None:
        self.path, self._format = path, form
        self._is_checked = False

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A transaction for reading. A missing file reads as an empty one, and is not created."""
        with self._explained():
            if self._exists():
                with self._connection("rw") as connection:
                    connection.execute("BEGIN")
                    if (version := self._version(connection)) == len(self._format.migrations):
                        yield connection
                        return
                if version:
                    with self.writing() as connection:
                        yield connection
                    return
            with self._connection("memory") as connection:
                self._migrate(connection, 0)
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
                self._migrate(connection, version)
                yield connection
                connection.execute("COMMIT")

    def _exists(self) -> bool:
        if (found := self.path.exists()) and not self.path.is_file():
            what = self._format.contents
            raise InvalidRequest(f"{self.path} is not a file; name a file for the {what}")
        return found

    @contextlib.contextmanager
    def _connection(self, mode: str) -> Iterator[sqlite3.Connection]:
        """A new connection. Closing it rolls back what was not committed."""
        address = f"{self.path.as_uri()}?mode={mode}"
        opened = sqlite3.connect(address, PATIENCE, isolation_level=None, uri=True)
        with contextlib.closing(opened) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA secure_delete = ON")
            yield connection

    def _version(self, connection: sqlite3.Connection) -> int:
        application, version, changes = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "schema_version")
        )
        if not (application or version or changes or self.path.stat().st_size):
            return 0
        if application != int.from_bytes(self._format.mark) or version < 1:
            raise self._foreign()
        if version > len(self._format.migrations):
            raise InvalidRequest(
                f"{self.path} has version {version} of the format, and this kpool knows only "
                f"version {len(self._format.migrations)}; upgrade kernel-pool, or name another file"
            )
        return version

    def _foreign(self) -> InvalidRequest:
        return InvalidRequest(f"{self.path} is not kpool's {self._format.name}; name another file")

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
            f"cannot keep {self._format.contents} in {self.path} ({why}); "
            f"set {self._format.elsewhere}"
        )

    def _migrate(self, connection: sqlite3.Connection, version: int) -> None:
        if due := self._format.migrations[version:]:
            for statement in (each for migration in due for each in migration):
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {int.from_bytes(self._format.mark)}")
            connection.execute(f"PRAGMA user_version = {version + len(due)}")
