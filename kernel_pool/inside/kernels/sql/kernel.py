"""The SQL kernel: an in-memory DuckDB database."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import duckdb

from ...branching import Refused
from ...exchange import value_file
from ...noticing.notes import Notes
from ...protocol import CallFunction, GetValues, Key, Paused, Setup, SqlUses
from ..connection import Message
from ..driver import Driver
from ..language import CellError, LanguageKernel
from ..words import completions, inspection, word_at
from . import display
from .csv_checks import AmbiguousFile, CsvChecks
from .sqlite_files import SqliteFiles
from .store import SqlStore
from .survey import Surveyor, target_of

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
_ENCODINGS = (
    ". The file is not in the encoding that it is read in. DuckDB reads UTF-8, and "
    "with read_csv(file, encoding = 'latin-1') or 'utf-16' most files "
    "that Windows saves. Save any other as UTF-8, such as one in cp1252 that has € or curly quotes."
)
_WRITABLE_FILES = "SELECT path FROM duckdb_databases() WHERE path IS NOT NULL AND NOT readonly"
_FAILURES = (duckdb.Error, sqlite3.Error, OSError, AmbiguousFile)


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
    _notes: Notes | None = None

    def open(self, database: Any) -> None:
        self.database, self._side_cursor = database, database.cursor()
        self._side_cursor.execute("SET enable_progress_bar = false")
        self.store = SqlStore(database, self._names_in)
        self._surveyor = Surveyor(database, self._side_cursor)
        self._csv = CsvChecks(database, self._side_cursor, self._surveyor)
        self._sqlite = SqliteFiles(database)

    def exchange(self, path: str) -> None:
        def serve() -> None:
            if isinstance(value_file.order_in(path), (GetValues, CallFunction)):
                self._sqlite.refresh()
            self.store.serve(path)

        try:
            self._interruptibly(serve)
        except _FAILURES as error:
            if self.interrupted:
                raise CellError("KeyboardInterrupt", "the query was interrupted") from None
            raise _cell_error(error, 1) from None
        finally:
            self.store.last_query = None

    def run(self, code: str) -> None:
        if plan := self.asked.get(Key.NOTES) or (self._notes and self._notes.plan):
            self._notes = Notes(plan)
        try:
            statements = self.database.extract_statements(code)
        except duckdb.Error as error:
            raise _cell_error(error, 1) from None
        self.store.last_written.clear()
        position = 0
        for statement in statements:
            text = _unended(statement.query.strip())
            position = max(position, code.find(text, position))
            first_line = code.count("\n", 0, position) + 1
            position += len(text)
            try:
                shown = self._interruptibly(lambda: self._execute(text, statement))  # noqa: B023
            except _FAILURES as error:
                if not self.interrupted:
                    raise self._explained(_cell_error(error, first_line, text)) from None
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
        if kind in ("ATTACH", "LOAD") and self._sqlite.handle(text):
            self._note_changes(text, kind)
            return None
        if kind not in ("DETACH", "TRANSACTION"):
            self._sqlite.refresh()
            self._csv.check(text)
            self._note_patterns(text)
        shown = self._perform(text, kind)
        if kind != "SELECT":
            self._note_changes(text, kind)
        return shown

    def _note_patterns(self, text: str) -> None:
        if self._notes and re.search("glob|read_text|read_blob", text, re.IGNORECASE):
            for argument in self._surveyor.survey(text).patterns:
                with contextlib.suppress(LookupError):
                    value = self._surveyor.value(argument)
                    for pattern in value if isinstance(value, list) else [value]:
                        self._notes.add_pattern(str(pattern))

    def _perform(self, text: str, kind: str) -> tuple[dict[str, str], Any] | None:
        if kind == "EXPLAIN":
            plans = [row[-1] for row in self.database.execute(text).fetchall()]
            return {"text/plain": "\n".join(plans)}, None
        relation = self.database.sql(text)
        asks = kind == "SELECT" or re.search(r"\breturning\b", text, re.IGNORECASE)
        if relation is None or (not asks and relation.columns in (["Count"], ["Success"])):
            return None
        if self.asked.get(Key.KEEP_ROWS):
            relation = self.store.last_query = relation.materialize()
        return display.describe(relation)

    def _note_changes(self, text: str, kind: str) -> None:
        self._sqlite.ran(kind)
        self._surveyor.ran(text, kind)
        store = self.store
        if (target := target_of(text)) and target.words != ["copy", "to"]:
            store.last_written.add(name := target.name.lower())
            is_variable = "variable" in target.words
            (store.last_a_table.discard if is_variable else store.last_a_table.add)(name)
            if {"temp", "temporary"} & {*target.words}:
                store.copies.borrowed.discard(name)
        if kind not in ("INSERT", "UPDATE", "DELETE"):
            store.copies.tidy(after_transaction=kind == "TRANSACTION")

    def _names_in(self, code: str) -> SqlUses:
        """The tables that a cell reads before it has made them, and the names that it makes."""
        reads: list[str] = []
        made: list[str] = []
        compared: list[str] = []
        with contextlib.suppress(duckdb.Error):  # the cell itself will show it
            for statement in self.database.extract_statements(code):
                query, target = self._surveyor.survey(statement.query), target_of(statement.query)
                names = query.tables
                if target and target.is_bare and target.is_read:
                    names = [*names, target.name]
                reads += [name for name in names if name.lower() not in map(str.lower, made)]
                if query.compares_rows and not query.named & {"index", "level_0"}:
                    compared += query.tables
                if target and target.words[0] in ("create", "set"):
                    made.append(target.name)
        return SqlUses([*dict.fromkeys(reads)], made, compared, variables=[])

    def _explained(self, error: CellError) -> CellError:
        more = self._sqlite.explain(error.message)
        if re.search(r"not (utf-8|latin-1) encoded|not support the encoding", error.message):
            more = _ENCODINGS
        first, newline, rest = error.message.partition("\n")
        return CellError(
            error.name, f"{first.rstrip('.') if more else first}{more}{newline}{rest}", error.line
        )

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
                self._side_cursor.interrupt()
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
        """Whether the code is unfinished. The parser blames the last word, so one more is added."""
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
    """The statement without its semicolon and the comments after that, so that it can be nested."""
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
        sys.setrecursionlimit(10_000)  # the tree of a statement is as deep as its longest sum
        database = duckdb.connect(config=settings)
        database.execute("SET enable_progress_bar = false")
        database.execute("SET python_enable_replacements = false")
        self.kernel.open(database)

    def before_exit(self) -> None:
        self.kernel.database.close()

    def pause(self) -> Paused:
        database = self.kernel.database
        try:
            if files := database.execute(_WRITABLE_FILES).fetchall():
                raise Refused(
                    f"two copies would both write to {files[0][0]}; DETACH it, or attach it "
                    "with (READ_ONLY)"
                )
            if database.execute("FROM duckdb_temporary_files()").fetchall():
                raise Refused("its tables have spilled to disk; drop some, or raise memory_mb")
        except duckdb.Error as error:
            raise Refused(_cell_error(error, 1).message) from None
        return Paused()

    def revive(self, setup: Setup) -> None:
        os.makedirs(f"{self._connection.scratch()}/duckdb", exist_ok=True)
        fd = os.open(self._connection.scratch(), os.O_RDONLY)
        os.dup2(fd, self._spills, inheritable=False)
        os.close(fd)


def build(plan: dict[str, Any]) -> SqlDriver:
    return SqlDriver(plan["network"])
