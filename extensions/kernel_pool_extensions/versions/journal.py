"""Writes several files so that all of them change or none does, even if the process is killed.

Each file's old and new contents are committed to the database first. Whoever takes the lock next
finds an unfinished write there, and undoes it. A watcher process does that at once if the writer
dies.
"""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import kernel_pool
from kernel_pool import InvalidRequest, KernelPoolError
from kernel_pool.sdk import File

from .. import worktree
from ..database import Database
from . import schema

PATIENCE = 60  # seconds, for another process's writes
Writes = Mapping[str, tuple[File | None, File | None]]
"""Each file's name, with its old and its new contents."""


class Changed(InvalidRequest):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has changed meanwhile, and nothing was applied; propose it anew")


class Journal:
    def __init__(self, root: Path, database: Database) -> None:
        self._root, self._database = root, database

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock out other threads and processes. SQLite's lock is portable, and ends with us."""
        with self._database.writing():
            path = self._database.path.with_suffix(".lock")
        with contextlib.ExitStack() as stack:
            try:
                lock = sqlite3.connect(path, PATIENCE, isolation_level=None)
                stack.enter_context(contextlib.closing(lock)).execute("BEGIN EXCLUSIVE")
            except sqlite3.Error as error:
                raise KernelPoolError(
                    f"cannot lock {path} ({error}); wait for the other kpool that is changing "
                    f"{self._root}"
                ) from None
            self._undo()
            yield

    def recover(self) -> None:
        """Undo what a writer that was killed has left."""
        with self._database.reading() as connection:
            is_due = connection.execute("SELECT 1 FROM pending").fetchone()
        if is_due:
            with self.locked():
                pass

    @contextlib.contextmanager
    def writing(self, writes: Writes) -> Iterator[sqlite3.Connection]:
        """Write the files, and yield the transaction that makes that final. Needs the lock."""
        with self._watched(writes) if len(writes) > 1 else contextlib.nullcontext():
            try:
                self._record(writes)
                for name, (old, new) in writes.items():
                    if worktree.read(self._root, name) != old:
                        raise Changed(name)
                    self._write(name, new)
                with self._database.writing() as connection:
                    yield connection
                    self._finish(connection)
            except BaseException:
                self._undo()
                raise

    def _record(self, writes: Writes) -> None:
        with self._database.writing() as connection:
            for name, files in writes.items():
                old, new = (schema.store(connection, each) for each in files)
                connection.execute("INSERT INTO pending VALUES (?, ?, ?, ?, ?)", (name, *old, *new))
                made = (up for up in PurePosixPath(name).parents if not (self._root / up).exists())
                rows = [(str(each),) for each in made]
                connection.executemany("INSERT OR IGNORE INTO folders VALUES (?)", rows)

    def _write(self, name: str, file: File | None) -> None:
        try:
            worktree.write(self._root, name, file)
        except OSError as error:
            raise InvalidRequest(f"cannot write {name}: {error.strerror}; fix that") from None

    def _undo(self) -> None:
        """Put back the files of an unfinished write. One that was edited since stays as it is."""
        with self._database.writing() as connection:
            rows = connection.execute("SELECT * FROM pending").fetchall()
            for name, *marks in rows:
                old, new = (marks[0], marks[1]), (marks[2], marks[3])
                try:
                    is_written = schema.mark_of(worktree.read(self._root, name)) == new
                except InvalidRequest:
                    is_written = False
                if is_written and old != new:
                    self._write(name, schema.load(connection, name, old))
                for partial in (self._root / name).parent.glob(".kpool-*"):
                    if re.fullmatch(r"\.kpool-[0-9a-f]{12}", partial.name):
                        partial.unlink(missing_ok=True)
            if rows:
                self._finish(connection)

    def _finish(self, connection: sqlite3.Connection) -> None:
        """Forget the writes, and remove the folders that we made once they are empty."""
        connection.execute("DELETE FROM pending")  # kpool: ignore[destructive-sql]
        for (name,) in connection.execute("SELECT * FROM folders ORDER BY path DESC").fetchall():
            path = self._root / name
            with contextlib.suppress(OSError):
                if path.resolve() == path:
                    path.rmdir()
            if not path.exists():
                connection.execute("DELETE FROM folders WHERE path = ?", (name,))

    @contextlib.contextmanager
    def _watched(self, writes: Writes) -> Iterator[None]:
        """Run the watcher. If the files are kpool's own, wait until it has imported them."""
        ours = Path(kernel_pool.__file__).resolve().parent, Path(__file__).resolve().parents[1]
        folders = {folder for name in writes for folder in (self._root / name).parents}
        command = [sys.executable, "-P", "-m", __name__, self._root, self._database.path]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True
        ) as watcher:
            try:
                if watcher.stdout and folders.intersection(ours):
                    watcher.stdout.read(1)
                yield
            finally:
                watcher.kill()


def _watch(root: str, path: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # the writer has died already
        os.write(1, b".")
    os.read(0, 1)  # it returns when the writer is gone
    Journal(Path(root), Database(Path(path), schema.FORMAT)).recover()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
