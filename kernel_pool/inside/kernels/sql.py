"""The SQL kernel: an in-memory DuckDB database."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import duckdb

from ..branching import Refused
from ..exchange.in_sql import SqlStore
from . import sql_sqlite, sql_tables
from .connection import Message
from .driver import Driver
from .language import CellError, LanguageKernel
from .words import completions, inspection, word_at

_NAMES = """
    SELECT table_name FROM duckdb_columns() WHERE NOT internal
    UNION SELECT column_name FROM duckdb_columns() WHERE NOT internal
    UNION SELECT database_name FROM duckdb_databases()
    UNION SELECT function_name FROM duckdb_functions()
    UNION SELECT upper(keyword_name) FROM duckdb_keywords()
"""
_ABOUT = """
    SELECT concat(table_name, '.', column_name, ' ', data_type) FROM duckdb_columns()
    WHERE NOT internal AND $1 IN (lower(table_name), lower(column_name))
    UNION ALL
    SELECT concat(function_name, '(', array_to_string(parameters, ', '), ')', ': ' || description)
    FROM duckdb_functions() WHERE lower(function_name) = $1
"""
_WRITABLE_FILES = "SELECT path FROM duckdb_databases() WHERE path IS NOT NULL AND NOT readonly"
_THREADS = "SELECT name, value FROM duckdb_settings() WHERE name IN ('threads', 'async_threads')"


class SqlKernel(LanguageKernel):
    banner = f"DuckDB {duckdb.__version__}"
    language_info: ClassVar[Message] = {  # pyright: ignore[reportIncompatibleVariableOverride]
        "name": "sql",
        "version": duckdb.__version__,
        "mimetype": "text/x-sql",
        "file_extension": ".sql",
        "codemirror_mode": "sql",
    }
    database: Any
    store: SqlStore

    def exchange(self, path: str) -> None:
        try:
            self._interruptibly(lambda: self.store.serve(path))
        except (duckdb.Error, OSError) as error:
            if self.interrupted:
                raise CellError("KeyboardInterrupt", "the query was interrupted") from None
            raise _cell_error(error, 1) from None
        finally:
            self.store.last_query = None

    def run(self, code: str) -> None:
        try:
            statements = self.database.extract_statements(code)
        except duckdb.Error as error:
            raise _cell_error(error, 1) from None
        changes = (each.query for each in statements if each.type.name != "SELECT")
        self.store.last_changes = "\n".join(changes) if self.asked.get("kpool_keep") else ""
        position = 0
        for statement in statements:
            text = _unended(statement.query.strip())
            position = max(position, code.find(text, position))
            first_line = code.count("\n", 0, position) + 1
            position += len(text)
            try:
                shown = self._interruptibly(lambda: self._execute(text, statement))  # noqa: B023
            except (duckdb.Error, sqlite3.Error, OSError) as error:
                if not self.interrupted:
                    raise _cell_error(error, first_line, text) from None
                shown = None
            if self.interrupted:
                raise CellError("KeyboardInterrupt", "the query was interrupted")
            if shown is None:
                continue
            content = {"data": shown[0], "metadata": {}}
            if statement is statements[-1]:
                self.facts["value"] = shown[1]
                self.publish("execute_result", {**content, "execution_count": self.execution_count})
            else:
                self.publish("display_data", content)

    def _execute(self, text: str, statement: Any) -> tuple[dict[str, str], Any] | None:
        kind, self.store.last_query = statement.type.name, None
        if kind in ("ATTACH", "LOAD") and sql_sqlite.handle(self.database, text):
            return None
        if kind == "EXPLAIN":
            plans = [row[-1] for row in self.database.execute(text).fetchall()]
            return {"text/plain": "\n".join(plans)}, None
        relation = self.database.sql(text)
        asks = kind == "SELECT" or re.search(r"\breturning\b", text, re.IGNORECASE)
        if relation is None or (not asks and relation.columns in (["Count"], ["Success"])):
            return None
        if self.asked.get("kpool_keep"):
            relation = self.store.last_query = relation.materialize()
        return sql_tables.describe(relation)

    def _interruptibly(self, work: Callable[[], Any]) -> Any:
        """Do the work on a thread, which leaves this one free to take the signal."""
        outcome: list[Any] = [None, None]

        def target() -> None:
            try:
                outcome[0] = work()
            except BaseException as error:
                outcome[1] = error

        thread = threading.Thread(target=target)
        thread.start()
        while thread.is_alive():
            thread.join(0.02)
            if self.interrupted:  # again and again: DuckDB forgets one that comes between queries
                self.database.interrupt()
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    async def do_is_complete(self, code: str) -> Message:
        try:
            self.database.extract_statements(code)
        except duckdb.Error as error:
            if "unterminated" in str(error).lower() or self._wants_more(code):
                return {"status": "incomplete", "indent": ""}
            return {"status": "invalid"}
        return {"status": "complete"}

    def _wants_more(self, code: str) -> bool:
        """The parser blames the last word for an early end, so see whether it reads past that."""
        try:
            self.database.extract_statements(f"{code}\n]")
        except duckdb.Error as error:
            return 'near "]"' in str(error)
        return False

    async def do_complete(self, code: str, cursor_pos: int) -> Message:
        word = re.split(r"\W", code[:cursor_pos])[-1]
        try:
            names = [name for (name,) in self.database.execute(_NAMES).fetchall()]
        except duckdb.Error:  # inside a failed transaction
            names = []
        matches = (name for name in names if name.lower().startswith(word.lower()))
        return completions(matches, cursor_pos - len(word), cursor_pos)

    async def do_inspect(self, code: str, cursor_pos: int, *_: Any, **__: Any) -> Message:
        word = word_at(code, cursor_pos, r"\w").lower()
        try:
            lines = [line for (line,) in self.database.execute(_ABOUT, [word]).fetchall()]
        except duckdb.Error:  # inside a failed transaction
            lines = []
        return inspection("\n".join(dict.fromkeys(lines)))


def _unended(query: str) -> str:
    """A cell's last statement comes with all that follows its semicolon, which cannot be nested."""
    if ";" not in query:
        return query
    data = query.encode()
    for at, kind in reversed(duckdb.tokenize(query)):
        if kind != duckdb.token_type.comment:
            if data[at : at + 1] != b";":
                break
            data = data[:at]
    return data.decode()


def _cell_error(error: Exception, first_line: int, statement: str = "") -> CellError:
    """The error, with DuckDB's line in a statement turned into a line of the cell."""
    message = str(error)
    if found := re.search(r"^LINE (\d+):", message, re.MULTILINE):
        line = first_line + int(found[1]) - 1
    elif (name := re.search(r'"([^"]+)"', message)) and name[1] in statement:
        line = first_line + statement.count("\n", 0, statement.index(name[1]))
    else:
        comments = re.match(r"(\s*--[^\n]*\n)*\s*", statement)
        line = first_line + (comments[0].count("\n") if comments else 0)
    return CellError(type(error).__name__, re.sub(r"^[\w ]+ Error: ", "", message), line)


class SqlDriver(Driver):
    def __init__(self, network: bool) -> None:
        super().__init__(SqlKernel)
        self._network = network
        self._threads: dict[str, str] = {}

    def after_fork(self) -> None:
        # Only now: a database has threads. Offline, each try at a download would waste seconds.
        # DuckDB cannot change the folder that it spills to, but a branch can change a descriptor.
        self._spills = os.open(self._connection.scratch(), os.O_RDONLY)
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": self._network,
            # Half, because it is not a hard cap, and what it spills may be in memory too.
            "memory_limit": f"{self._connection.memory_limit // 2}B",
            "temp_directory": f"/proc/self/fd/{self._spills}/duckdb",
        }
        if threads := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]:
            settings["threads"] = threads
        self.kernel.database = duckdb.connect(config=settings)
        self.kernel.database.execute("SET enable_progress_bar = false")
        self.kernel.database.execute("SET python_enable_replacements = false")
        self.kernel.store = SqlStore(self.kernel.database)

    def before_exit(self) -> None:
        self.kernel.database.close()

    def pause(self) -> None:
        """With no worker threads, the database is only memory, and a fork can have it."""
        database, self._threads = self.kernel.database, {}
        try:
            if files := database.execute(_WRITABLE_FILES).fetchall():
                raise Refused(
                    f"two copies would both write to {files[0][0]}; DETACH it, or attach it "
                    "with (READ_ONLY)"
                )
            if database.execute("FROM duckdb_temporary_files()").fetchall():
                raise Refused("its tables have spilled to disk; drop some, or raise memory_mb")
            for name, value in database.execute(_THREADS).fetchall():
                database.execute(f"SET {name} = {int(name == 'threads')}")
                self._threads[name] = value
        except duckdb.Error as error:
            raise Refused(_cell_error(error, 1).message) from None

    def left_behind(self, snapshots: Iterable[int]) -> list[str]:
        return []

    def resume(self) -> None:
        for name, value in self._threads.items():
            with contextlib.suppress(duckdb.Error):  # at the limit of processes
                self.kernel.database.execute(f"SET {name} = {int(value)}")

    def revive(self, order: dict[str, Any]) -> None:
        os.makedirs(f"{self._connection.scratch()}/duckdb", exist_ok=True)
        fd = os.open(self._connection.scratch(), os.O_RDONLY)
        os.dup2(fd, self._spills, inheritable=False)
        os.close(fd)
        self.resume()


def build(plan: dict[str, Any]) -> SqlDriver:
    return SqlDriver(plan["network"])
