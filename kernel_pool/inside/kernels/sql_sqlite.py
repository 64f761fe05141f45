"""`ATTACH` for SQLite files, without DuckDB's SQLite extension, which needs a download.

The tables are copied into a DuckDB file that is attached read-only, so a write is refused rather
than lost.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sqlite3
import tempfile
from pathlib import Path
from typing import Any

import duckdb

_COMMENTS = r"(?:\s|--[^\n]*\n|/\*.*?\*/)*"
_ATTACH = re.compile(
    _COMMENTS + r"attach\s+(?:database\s+)?(?P<if>if\s+not\s+exists\s+)?(?:database\s+)?"
    r"'(?P<path>(?:[^']|'')*)'(?:\s+as\s+(?P<name>\"(?:[^\"]|\"\")+\"|\w+))?",
    re.IGNORECASE | re.DOTALL,
)
_EXTENSION = re.compile(
    _COMMENTS + r"(?:install|load)\s+['\"]?sqlite(?:3|_scanner)?['\"]?\s*;?\s*$",
    re.IGNORECASE | re.DOTALL,
)


def handle(connection: Any, statement: str) -> bool:
    """Carry out the statement if it is about SQLite. False if it is not."""
    if _EXTENSION.match(statement):
        return True
    found = _ATTACH.match(statement)
    if not found:
        return False
    path = Path(found["path"].replace("''", "'").removeprefix("sqlite:")).expanduser()
    if not re.search(r"^sqlite:|\btype\s+'?sqlite", found["path"] + statement[found.end() :], re.I):
        try:
            with path.open("rb") as file:
                if file.read(16) != b"SQLite format 3\0":
                    return False
        except OSError:
            return False
    path.stat()  # names a missing file better than SQLite does
    folder = tempfile.mkdtemp(prefix="sqlite-")
    source = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
    source.text_factory = lambda data: data.decode(errors="replace")
    with contextlib.closing(source), duckdb.connect(f"{folder}/copy.duckdb") as target:
        listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
        for (table,) in source.execute(f"{listing} AND name NOT GLOB 'sqlite_*'").fetchall():
            _copy(source, target, _quote(table), f"{folder}/rows.json")
    copy = f"{folder}/copy.duckdb".replace("'", "''")
    name = found["name"] or _quote(path.stem)
    connection.execute(f"ATTACH {found['if'] or ''} '{copy}' AS {name} (READ_ONLY)")
    return True


def _copy(source: sqlite3.Connection, target: Any, table: str, scratch: str) -> None:
    declared = {row[1]: row[2].upper() for row in source.execute(f"PRAGMA table_xinfo({table})")}
    rows = source.execute(f"SELECT * FROM {table}")
    names = [column[0] for column in rows.description]
    seen: list[set[type]] = [set() for _ in names]
    with open(scratch, "w", encoding="utf-8") as file:
        for row in rows:
            record = {}
            for index, value in enumerate(row):
                if value is not None:
                    seen[index].add(type(value))
                    record[f"c{index}"] = value.hex() if type(value) is bytes else str(value)
            file.write(json.dumps(record) + "\n")
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(names)))
    selected = ", ".join(
        f"{_convert(f'c{index}', seen[index], declared.get(name, ''))} AS {_quote(name)}"
        for index, name in enumerate(names)
    )
    reader = f"read_json(?, format = 'newline_delimited', columns = {{{columns}}})"
    target.execute(f"CREATE TABLE {table} AS SELECT {selected} FROM {reader}", [scratch])
    os.unlink(scratch)
    for index, name in enumerate(names):
        kind = {"DATE": "DATE", "DATETIME": "TIMESTAMP", "TIMESTAMP": "TIMESTAMP"}.get(
            declared.get(name, "")
        )
        if kind and seen[index] <= {str}:
            with contextlib.suppress(duckdb.ConversionException):  # it stays text
                target.execute(f"ALTER TABLE {table} ALTER {_quote(name)} TYPE {kind}")


def _convert(column: str, seen: set[type], declared: str) -> str:
    """A SQLite column may hold anything, so its values decide the type when it has any."""
    if seen == {bytes}:
        return f"unhex({column})"
    if seen == {int} or (not seen and "INT" in declared):
        return f"CAST({column} AS BIGINT)"
    if seen <= {int, float} and (seen or re.search("REAL|FLOA|DOUB|NUM|DEC", declared)):
        return f"CAST({column} AS DOUBLE)"
    return column


def _quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
