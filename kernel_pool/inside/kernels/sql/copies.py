"""Knows which of DuckDB's tables and variables are still the copies that it was given."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import duckdb

from .quoting import quoted


class Copies:
    """Tracks the copies, by name in lower case. A copy's origin is the sender's digest of it."""

    def __init__(self, database: Any) -> None:
        self._database = database
        self.variables: dict[str, tuple[Any, Any, str]] = {}
        """What the database held, the value that this stood for, and its origin."""
        self.borrowed: set[str] = set()
        """Temporary tables that stand for DataFrames, until SQL makes a table of the same name."""
        self._tables: dict[int, tuple[str, Any, str]] = {}  # by oid: the name, content and origin
        self._current: dict[str, str] = {}

    def variable(self, name: str) -> Any:
        query = "SELECT type, value FROM duckdb_variables() WHERE lower(name) = lower(?)"
        return self._all(query, name)

    def add_variable(self, name: str, value: Any, origin: str) -> None:
        self.variables[name.lower()] = self.variable(name), value, origin
        self._current[name.lower()] = origin

    def add_table(self, name: str, origin: str, is_borrowed: bool) -> None:
        key = name.lower()
        self._tables[max(self._oids(name))] = key, self._content(name), origin
        self._current[key] = origin
        if is_borrowed:
            self.borrowed.add(key)

    def compare(self, current: Mapping[str, str]) -> dict[str, str]:
        """For each name, "missing", "current" or "own". A copy that is out of date is dropped."""
        self._current.update({name.lower(): digest for name, digest in current.items()})
        try:
            return {name: self._state(name.lower()) for name in current}
        except duckdb.TransactionException:  # it has failed, and `tidy` follows its ROLLBACK
            return dict.fromkeys(current, "current")

    def tidy(self, after_transaction: bool) -> None:
        """Drop the copies that hide a table of SQL's own, and old ones that a ROLLBACK restored."""
        if self.borrowed:
            visible = self._visible()
            for name in [each for each in self.borrowed if visible.count(each) > 1]:
                self.return_borrowed(name)
        for name in self._current if after_transaction else ():
            self._state(name)

    def return_borrowed(self, name: str) -> None:
        if name.lower() in self.borrowed:
            self._all(f"DROP TABLE IF EXISTS temp.{quoted(name)}")
            self.borrowed.discard(name.lower())

    def drop_table(self, name: str) -> None:
        """Drop a table if it is a copy that SQL has not changed."""
        if (copy := self._copy(name.lower())) and copy[1] == self._content(name):
            self._all(f"DROP TABLE {quoted(name)}")

    def _state(self, name: str) -> str:
        if copy := self._copy(name):
            if copy[2] == self._current[name]:
                return "current"
            self.drop_table(name)
        if name in self._visible():
            return "own"
        held, _, origin = self.variables.get(name, (None, None, ""))
        if not (now := self.variable(name)) or held is None:
            return "missing"
        if origin == self._current[name]:
            return "current"
        if now != held:
            return "own"
        self._all(f"RESET VARIABLE {quoted(name)}")
        return "missing"

    def _copy(self, name: str) -> tuple[str, Any, str] | None:
        """The table that the name leads to, if it began as a copy."""
        if not self._tables:
            return None
        with contextlib.suppress(KeyError, IndexError):
            if (copy := self._tables[self._oids(name)[0]])[0] == name:
                return copy
        return None

    def _oids(self, name: str) -> list[int]:
        query = """SELECT table_oid FROM duckdb_tables() WHERE lower(table_name) = lower(?) AND
            (temporary OR (database_name, schema_name) = (current_database(), current_schema()))
            ORDER BY temporary DESC"""
        return [oid for (oid,) in self._all(query, name)]

    def _visible(self) -> list[str]:
        return [name.lower() for (name,) in self._all("SHOW TABLES")]

    def _content(self, name: str) -> Any:
        table = self._database.sql(f"FROM {quoted(name)}")
        row = ", ".join(f"#{n}" for n in range(1, len(table.columns) + 1))
        summary = table.aggregate(f"count(*), sum(hash({row}))").fetchall()
        return table.columns, [*map(str, table.types)], summary

    def _all(self, query: str, *parameters: Any) -> list[Any]:
        return self._database.execute(query, parameters).fetchall()
