"""`ATTACH` for SQLite files, without DuckDB's SQLite extension, which needs a download.

The tables are copied into a DuckDB file that is attached read-only, so a write is refused rather
than lost. They are copied again when the file has changed.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from .quoting import literal, quoted

_COMMENTS = r"(?:\s|--[^\n]*\n|/\*.*?\*/)*"
_ATTACH = re.compile(
    _COMMENTS + r"attach\s+(?P<how>or\s+replace\s+)?(?:database\s+)?(?P<if>if\s+not\s+exists\s+)?"
    r"(?:database\s+)?'(?P<path>(?:[^']|'')*)'"
    r"(?:\s+as\s+(?P<name>\"(?:[^\"]|\"\")+\"|'[^']+'|\w+))?",
    re.IGNORECASE | re.DOTALL,
)
_EXTENSION = re.compile(
    _COMMENTS + r"(?:install|load)\s+['\"]?sqlite(?:3|_scanner)?['\"]?\s*;?\s*$",
    re.IGNORECASE | re.DOTALL,
)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(Z|[-+]\d\d:\d\d)?)?")
_HIDDEN = "kpool_rows"


class Attached(NamedTuple):
    path: Path
    mixed_as_text: bool
    version: Any = None
    copy: str = ""
    blanks: tuple[str, ...] = ()
    """The columns of numbers or dates whose empty texts became NULL."""


class SqliteFiles:
    def __init__(self, database: Any) -> None:
        self._database = database
        self._attached: dict[str, Attached] = {}

    def handle(self, statement: str) -> bool:
        """Carry out the statement if it is about SQLite. False if it is not."""
        if _EXTENSION.match(statement):
            return True
        found = _ATTACH.match(statement)
        if not found:
            return False
        path = Path(found["path"].replace("''", "'").removeprefix("sqlite:")).expanduser()
        options = statement[found.end() :]
        if not re.search(r"^sqlite:|\btype\s+'?sqlite", found["path"] + options, re.IGNORECASE):
            try:
                if not _header(path).startswith(b"SQLite format 3\0"):
                    return False
            except OSError:
                return False
        name = found["name"] or quoted(path.stem)
        name = name[1:-1].replace('""', '"') if name[0] in "\"'" else name
        as_text = re.search(r"\bmixed_as_text\b(?!\s+(false|0))", options, re.IGNORECASE)
        self._attach(name, Attached(path.absolute(), bool(as_text)), found["how"] or found["if"])
        return True

    def refresh(self) -> None:
        """Copy the files that have changed again.

        As in SQLite, a transaction keeps the rows that it began with, and a file that is gone keeps
        its last ones.
        """
        for name, known in [*self._attached.items()]:
            if _version(known.path) not in (known.version, None) and not self._in_transaction():
                self._attach(name, known, "OR REPLACE")

    def ran(self, kind: str) -> None:
        """Forget the files that a statement has detached."""
        if self._attached and kind in ("ATTACH", "DETACH", "ALTER", "TRANSACTION"):
            listed = "SELECT path, database_name FROM duckdb_databases()"
            names = dict(self._database.execute(listed).fetchall())
            self._attached = {names[f.copy]: f for f in self._attached.values() if f.copy in names}

    def _in_transaction(self) -> bool:
        first, second = (self._database.execute("SELECT txid_current()").fetchall() for _ in "12")
        return first == second

    def explain(self, message: str) -> str:
        """What to add to one of DuckDB's errors."""
        blanks = [column for each in self._attached.values() for column in each.blanks]
        if not blanks or not re.search("convert string ''|field format: \"\"", message):
            return ""
        return (
            f". The empty texts in SQLite's {', '.join(blanks[:5])} were read as NULL. Write "
            "IS NOT NULL in place of <> '', and IS NULL in place of = ''."
        )

    def _attach(self, name: str, file: Attached, how: str | None) -> None:
        version = _version(file.path)  # first, so that a write during the copy is noticed later
        with tempfile.TemporaryDirectory(prefix="sqlite-") as folder:
            copy, blanks = os.path.realpath(f"{folder}/copy.duckdb"), []
            with _opened(file.path, folder) as source, duckdb.connect(copy) as target:
                target.execute("SET TimeZone = 'UTC'")  # as SQLite takes a time with no zone
                listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
                for (table,) in source.execute(
                    f"{listing} AND name NOT GLOB 'sqlite_*'"
                ).fetchall():
                    blanks += _copy(source, target, table, f"{folder}/rows.json", file)
            # DuckDB keeps the copy open, so its space is freed when the last branch detaches it.
            attach = f"ATTACH {how or ''} {literal(copy)} AS {quoted(name)} (READ_ONLY)"
            self._database.execute(attach)
        if self._database.execute("FROM duckdb_databases() WHERE path = ?", [copy]).fetchall():
            self._attached[name] = file._replace(version=version, copy=copy, blanks=(*blanks,))


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(100)


def _is_readable(path: Path) -> bool:
    """Try to read the file, since `os.access` does not know what the sandbox refuses."""
    with contextlib.suppress(OSError):
        _header(path)
        return True
    return False


def _log_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def _version(path: Path) -> Any:
    """A mark of the file's version. It has the headers, where SQLite counts its changes."""
    parts: list[Any] = []
    for each in (path, _log_of(path)):
        with contextlib.suppress(OSError):
            status = each.stat()
            parts.append((status.st_ino, status.st_size, status.st_mtime_ns, _header(each)))
    with contextlib.suppress(OSError):
        parts.append(_header(Path(f"{path.resolve()}-shm"))[:48])
    return parts or None


@contextlib.contextmanager
def _opened(path: Path, scratch: str) -> Iterator[sqlite3.Connection]:
    """Open the file in one transaction, with the changes that are only in its write-ahead log."""
    log, mode = _log_of(path), "mode=ro"
    if _header(path)[18:19] == b"\2":
        if not _is_readable(log):
            _check_no_log(path, log)
            mode = "immutable=1"  # or SQLite would have to create the log's files
        elif not os.path.exists(f"{path.resolve()}-shm"):
            shutil.copyfile(log, f"{scratch}/source.db-wal")
            path = Path(shutil.copyfile(path, f"{scratch}/source.db"))
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as source:
        source.text_factory = lambda data: data.decode(errors="surrogateescape")
        source.execute("BEGIN")
        yield source


def _check_no_log(path: Path, log: Path) -> None:
    """Refuse a file that was granted by itself, since a log beside it would not be seen."""
    real = path.resolve()
    escaped = re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", str(real))
    mounts = ""
    with contextlib.suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="surrogateescape")
    if log.exists() or any(line.split(" ")[4] == escaped for line in mounts.splitlines()):
        raise OSError(
            f"{path.name} keeps its latest changes in {log.name}, which is closed to the session. "
            f"Grant their folder, with --read {real.parent}"
        )


class Column:
    """Chooses a column's type. In SQLite it may hold anything, so its values decide."""

    def __init__(self, name: str, declared: str) -> None:
        self.name, self._declared = name, declared
        self._is_moment = bool(re.match("DATE|TIMESTAMP", declared))
        self._seen: dict[str, Any] = {}  # the first value of each kind

    def text_of(self, value: Any) -> str:
        """The value as text, after a letter that tells bytes from the rest."""
        if type(value) is bytes:
            self._seen.setdefault("blob", value)
            return f"b{value.hex()}"
        if type(value) is not str:
            kind = "real" if type(value) is float else "long" if float(value) != value else "int"
        elif not value.strip(" "):
            kind = "blank"
        elif self._is_moment and (found := _MOMENT.fullmatch(value)):
            kind = "zoned" if found[2] else "time" if found[1] else "day"
        elif not value.isascii() and re.search("[\udc80-\udcff]", value):
            kind, data = "broken", value.encode(errors="surrogateescape")
            value = data.decode(errors="backslashreplace")
        else:
            kind = "text"
        self._seen.setdefault(kind, value)
        return f"t{value}"

    @property
    def has_blanks(self) -> bool:
        return "blank" in self._seen and self.type not in ("VARCHAR", None)

    @property
    def type(self) -> str | None:
        """The DuckDB type that holds all of the column's values, or None."""
        kinds = self._seen.keys() - {"blank"}
        if not kinds:
            return self._declared_type()
        for name, holds in (
            ("BIGINT", {"int", "long"}),
            ("DOUBLE", {"int", "real"}),
            ("BLOB", {"blob"}),
            ("DATE" if self._declared == "DATE" else "TIMESTAMP", {"day"}),
            ("TIMESTAMP", {"day", "time"}),
            ("TIMESTAMPTZ", {"day", "time", "zoned"}),
            ("VARCHAR", {"day", "time", "zoned", "text"}),
        ):
            if kinds <= holds:
                return name
        return None

    def _declared_type(self) -> str:
        if self._is_moment:
            return "DATE" if self._declared == "DATE" else "TIMESTAMP"
        for words, name in (
            ("INT", "BIGINT"),
            ("CHAR|CLOB|TEXT", "VARCHAR"),
            ("BLOB", "BLOB"),
            ("REAL|FLOA|DOUB|NUM|DEC", "DOUBLE"),
        ):
            if re.search(words, self._declared):
                return name
        return "VARCHAR"

    def converted(self, text: str, kind: str | None) -> str:
        rest = f"{text}[2:]"
        if kind == "BLOB":
            return f"if({text}[1] = 'b', unhex({rest}), NULL)"
        if kind in ("VARCHAR", None):
            return f"if({text}[1] = 'b', CAST(unhex({rest}) AS VARCHAR), {rest})"
        return f"CAST(nullif(trim({rest}), '') AS {kind})"

    def problem(self, table: str) -> str:
        examples = [repr(v)[:40] for kind, v in self._seen.items() if kind != "blank"]
        held = f"both {' and '.join(examples[:4])}, which no one type holds"
        if "broken" in self._seen:
            held = f"text that is not UTF-8, such as {self._seen['broken'][:40]}"
        return (
            f"SQLite's column {table}.{self.name} has {held}. Leave it out of the query, or attach "
            "the file with (MIXED_AS_TEXT) and convert it with TRY_CAST."
        )


def _copy(source: Any, target: Any, table: str, scratch: str, file: Attached) -> list[str]:
    """Copy a table, and return the columns whose empty texts became NULL.

    A table that cannot be copied fails when it is read.
    """
    name = quoted(table)
    try:
        columns, longest = _write_rows(source, name, scratch)
    except sqlite3.OperationalError as error:
        if not str(error).startswith("no such"):  # a function, a module or a table that it needs
            raise
        problem = literal(f"SQLite cannot read {table}: {error}")
        failing = f"SELECT NULL AS unreadable WHERE error({problem})"
        target.execute(f"CREATE VIEW {name} AS {failing}")
        return []
    mixed = [each for each in columns if each.type is None and not file.mixed_as_text]
    stored = f"{_HIDDEN}.{name}" if mixed else name
    if mixed:
        target.execute(f"CREATE SCHEMA IF NOT EXISTS {_HIDDEN}")
    texts = {f"c{n}": "VARCHAR" for n in range(len(columns))}
    reader = (
        f"read_json({literal(scratch)}, format = 'newline_delimited', columns = {literal(texts)}, "
        f"maximum_object_size = {max(16 << 20, longest)})"
    )
    selected = []
    for text, column in zip(texts, columns):
        kind = column.type
        if kind in ("DATE", "TIMESTAMP", "TIMESTAMPTZ"):
            test = f"SELECT count({column.converted(text, kind)}) FROM {reader}"
            try:
                target.execute(test).fetchall()
            except duckdb.ConversionException:  # such as 0000-00-00; it is text in SQLite too
                kind = "VARCHAR"
        is_caseless = kind == "VARCHAR" and _ignores_case(source, name, quoted(column.name))
        collation = " COLLATE NOCASE" * is_caseless
        selected.append(f"{column.converted(text, kind)}{collation} AS {quoted(column.name)}")
    target.execute(f"CREATE TABLE {stored} AS SELECT {', '.join(selected)} FROM {reader}")
    os.unlink(scratch)
    if mixed:
        failing = ", ".join(
            f"CAST(error({literal(each.problem(table))}) AS DOUBLE) AS {quoted(each.name)}"
            for each in mixed
        )
        target.execute(f"CREATE VIEW {name} AS SELECT * REPLACE ({failing}) FROM {stored}")
    return [f"{table}.{each.name}" for each in columns if each.has_blanks]


def _write_rows(source: sqlite3.Connection, table: str, scratch: str) -> tuple[list[Column], int]:
    """Write a table's rows to a file. Returns the columns, and the longest line's length."""
    declared = {row[1]: row[2].upper() for row in source.execute(f"PRAGMA table_xinfo({table})")}
    rows = source.execute(f"SELECT * FROM {table}")
    columns = [Column(each[0], declared.get(each[0], "")) for each in rows.description]
    keys, longest = [f"c{n}" for n in range(len(columns))], 0
    with open(scratch, "w", encoding="utf-8") as file:
        for row in rows:
            record = {k: c.text_of(v) for k, c, v in zip(keys, columns, row) if v is not None}
            longest = max(longest, file.write(json.dumps(record) + "\n"))
    return columns, longest


def _ignores_case(source: sqlite3.Connection, table: str, column: str) -> bool:
    """Whether a column ignores case. SQLite lists no collation, but a UNION compares by it."""
    query = f"SELECT {column} FROM {table} WHERE 0 UNION SELECT 'a' UNION SELECT 'A'"
    try:
        return len(source.execute(query).fetchall()) == 1
    except sqlite3.OperationalError:  # a collation of the program that made the file
        return False
