"""Values in DuckDB: tables as tables, and all else as variables, for `getvariable`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import duckdb

from . import Unfit, parcel
from .as_text import text_of
from .store import Missing, Store
from .tables import Parquet, Rows

_NESTED = (list, tuple, set, frozenset, dict)
_NOT_PARQUET = re.compile(
    r"\b(INTERVAL|BIT|BIGNUM|VARINT|UUID|UNION|VARIANT|TIME WITH)\b|HUGEINT\W"
)


class SqlStore(Store):
    def __init__(self, database: Any) -> None:
        self._database = database
        self._given: dict[str, tuple[Any, Any]] = {}  # what the database holds, and what that was
        self._from_records: set[str] = set()
        self.last_query: Any = None
        """The rows that ended the last cell, if it asked to keep them."""
        self.last_changes = ""
        """That cell's statements, but for its queries."""

    def get(self, name: str) -> Any:
        key, last = name.lower(), self.last_query if self.header.get("alone") else None
        if last is not None and key not in re.findall(r"\w+", self.last_changes.lower()):
            return self._export(last)
        if held := self._variable(name):
            if key in self._given and self._given[key][0] == held:
                return self._given[key][1]
            return self._scalar("getvariable(?)", [name])
        with contextlib.suppress(duckdb.CatalogException):
            table = self._database.sql(f"FROM {_quoted(name)}")
            as_records = key in self._from_records and not self.header.get("as_tables")
            return _rows(table).records() if as_records else self._export(table)
        if last is not None:
            return self._export(last)
        known = "SELECT table_name FROM duckdb_tables() UNION SELECT name FROM duckdb_variables()"
        raise Missing("table or variable", name, (row[0] for row in self._all(known)))

    def set(self, values: dict[str, Any]) -> None:
        if any(_holds_table(each) for each in values.values() if type(each) in _NESTED):
            raise Unfit("in SQL a table cannot be part of another value; set it by itself")
        for name, value in values.items():
            key = name.lower()
            self._given.pop(key, None)
            self._from_records.discard(key)
            if rows := _as_rows(value):
                self._from_records.add(key)
            with _explained(name):
                if rows or isinstance(value, (Parquet, Rows)):
                    self._set_table(name, rows or value)
                    self._all(f"RESET VARIABLE {_quoted(name)}")
                else:
                    self._set_variable(name, value)
                    self._given[key] = self._variable(name), value

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if _holds_table([arguments, keywords]):
            raise Unfit("a SQL function takes no table; set it, and pass its name")
        listing = "SELECT function_type FROM duckdb_functions() WHERE lower(function_name) = ?"
        if not (kinds := {row[0] for row in self._all(listing, [name.split(".")[-1].lower()])}):
            raise Missing("function or macro", name)
        places = [*["?"] * len(arguments), *(f"{_quoted(word)} := ?" for word in keywords)]
        call = f"{'.'.join(map(_quoted, name.split('.')))}({', '.join(places)})"
        values = [*arguments, *keywords.values()]
        if kinds <= {"table", "table_macro", "pragma"}:
            return self._export(self._database.sql(f"FROM {call}", params=values))
        return self._scalar(call, values)

    def _all(self, query: str, parameters: list[Any] | None = None) -> list[Any]:
        return self._database.execute(query, parameters).fetchall()

    def _scalar(self, expression: str, parameters: list[Any]) -> Any:
        result = self._database.execute(f"SELECT {expression}", parameters)
        is_integer = str(result.description[0][1]) in ("BIGNUM", "VARINT")
        value = result.fetchall()[0][0]
        return int(value) if is_integer and value is not None else value

    def _variable(self, name: str) -> Any:
        query = "SELECT type, value FROM duckdb_variables() WHERE lower(name) = lower(?)"
        return self._all(query, [name])

    def _set_variable(self, name: str, value: Any) -> None:
        """With its own type where DuckDB has one that keeps it, and else as JSON or text."""
        statement = f"SET VARIABLE {_quoted(name)} = "
        if type(value) is int and value.bit_length() > 126:
            self._all(f"{statement}CAST(? AS BIGNUM)", [str(value)])
            return
        with contextlib.suppress(duckdb.Error):
            plain = list(value) if isinstance(value, (tuple, set, frozenset)) else value
            self._all(f"{statement}?", [plain])
            if not isinstance(value, _NESTED) or _same(
                plain, self._scalar("getvariable(?)", [name])
            ):
                return
        kind = "JSON" if isinstance(value, _NESTED) else "VARCHAR"
        self._all(f"{statement}CAST(? AS {kind})", [text_of(value)])

    def _set_table(self, name: str, table: Parquet | Rows) -> None:
        create = f"CREATE OR REPLACE TABLE {_quoted(name)} AS SELECT"
        if isinstance(table, Parquet):
            with open(self.path, "wb") as file:
                file.write(table.data)
            self._all(f"{create} * FROM read_parquet(?)", [self.path])
        elif not table.columns:
            raise Unfit("a table needs a column")
        else:
            columns = [[row[n] for row in table.rows] for n in range(len(table.columns))]
            selected = ", ".join(f"unnest(?) AS {_quoted(each)}" for each in table.columns)
            self._all(f"{create} {selected}", columns)

    def _export(self, table: Any) -> Parquet | Rows:
        kinds = [str(kind) for kind in table.types]
        if "parquet" not in self.header["rich"] or any(map(_NOT_PARQUET.search, kinds)):
            return _rows(table)
        # A sum of integers is a HUGEINT, which would be written as a float.
        for whole in ("BIGINT", "DECIMAL(38, 0)", "VARCHAR"):
            casts = (whole if "HUGEINT" in kind and kind.isalpha() else None for kind in kinds)
            selected = (
                f"{f'CAST(#{n} AS {cast})' if cast else f'#{n}'} AS {_quoted(column)}"
                for n, (column, cast) in enumerate(zip(table.columns, casts), 1)
            )
            with contextlib.suppress(*[duckdb.ConversionException] * (whole != "VARCHAR")):
                table.project(", ".join(selected)).write_parquet(self.path, use_tmp_file=False)
                break
        with open(self.path, "rb") as file:
            return Parquet(file.read())


def _rows(table: Any) -> Rows:
    return Rows(list(table.columns), table.fetchall())


def _holds_table(value: Any) -> bool:
    if type(value) in _NESTED:
        return any(map(_holds_table, value.values() if type(value) is dict else value))
    return isinstance(value, (Parquet, Rows))


def _as_rows(value: Any) -> Rows | None:
    """A list of flat records with the same keys, and one type under each, is a table."""
    if type(value) is not list or not value or any(type(each) is not dict for each in value):
        return None
    columns = list(value[0])
    if not columns or not all(type(name) is str and name for name in columns):
        return None
    if any(each.keys() != value[0].keys() for each in value):
        return None
    for name in columns:
        kinds = {type(each[name]) for each in value} - {type(None)}
        if kinds & {*_NESTED} or (len(kinds) > 1 and kinds != {int, float}):
            return None
    return Rows(columns, [[each[name] for name in columns] for each in value])


def _same(one: Any, other: Any) -> bool:
    return one == other or parcel.pack({"": one}, ()) == parcel.pack({"": other}, ())


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise
    except (duckdb.Error, RuntimeError, ValueError) as error:
        raise Unfit(f"DuckDB cannot hold {name!r}: {str(error).splitlines()[0][:300]}") from None
