"""Values in DuckDB: tables as tables, and all else as variables, for `getvariable`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import duckdb

from ...exchange import Unfit, value_file
from ...exchange.store import Missing, Store, text_of
from ...exchange.tables import Parquet, Rows
from ...exchange.value_file import ValueFile
from ...protocol import CompareCopies, CopyStates, SqlUses, SurveySql
from .copies import Copies
from .quoting import literal, quoted

_NESTED = (list, tuple, set, frozenset, dict)
_NOT_PARQUET = re.compile(
    r"\b(INTERVAL|BIT|BIGNUM|VARINT|UUID|UNION|VARIANT|TIME WITH)\b|HUGEINT\W"
)


class SqlStore(Store):
    def __init__(self, database: Any, names_in: Callable[[str], SqlUses]) -> None:
        """`names_in(code)` tells which tables a cell will read and make."""
        self._database, self._names_in = database, names_in
        self._from_records: set[str] = set()
        self.copies = Copies(database)
        self.last_query: Any = None
        """The rows that ended the last cell, if it asked to keep them."""
        self.last_written: set[str] = set()
        """The tables and variables that the last cell made or changed, in lower case."""
        self.last_a_table: set[str] = set()
        """The names that were written as tables since they were last written as variables."""

    def answer(self, request: ValueFile) -> ValueFile:
        if isinstance(order := request.header, SurveySql):
            uses = self._names_in(request.unpack(self.table)["code"])
            return ValueFile(uses._replace(variables=[*self.copies.variables]))
        if isinstance(order, CompareCopies):
            return ValueFile(CopyStates(self.copies.compare(order.current)))
        return super().answer(request)

    def get(self, name: str) -> Any:
        key, last = name.lower(), self.last_query if self.wanted.alone else None
        if last is not None and key not in self.last_written:
            return self._export(last)
        held = self.copies.variable(name)
        if not held or key in self.last_a_table:
            with contextlib.suppress(duckdb.CatalogException):
                table = self._database.sql(f"FROM {quoted(name)}")
                as_records = key in self._from_records and not self.wanted.as_tables
                return _rows(table).records() if as_records else self._export(table)
        if held:
            was, given, _ = self.copies.variables.get(key, (None, None, ""))
            return given if was == held else self._scalar("getvariable(?)", [name])
        if last is not None:
            return self._export(last)
        known = "SELECT table_name FROM duckdb_tables() UNION SELECT name FROM duckdb_variables()"
        raise Missing("table or variable", name, (row[0] for row in self._all(known)))

    def set(self, values: dict[str, Any]) -> None:
        if any(_holds_table(each) for each in values.values() if type(each) in _NESTED):
            raise Unfit("in SQL a table cannot be part of another value; set it by itself")
        _check_distinct(values, "names")
        for name, value in values.items():
            key, origin = name.lower(), self.given.origins.get(name, "")
            self.copies.variables.pop(key, None)
            self._from_records.discard(key)
            self.last_a_table.discard(key)
            if rows := _as_rows(value):
                self._from_records.add(key)
            with _explained(name):
                self.copies.return_borrowed(name)
                if rows or isinstance(value, (Parquet, Rows)):
                    is_borrowed = name in self.given.borrowed
                    self._set_table(name, rows or value, is_borrowed)
                    self.copies.add_table(name, origin, is_borrowed)
                    if not is_borrowed:
                        self._all(f"RESET VARIABLE {quoted(name)}")
                else:
                    self._set_variable(name, value)
                    self.copies.drop_table(name)
                    self.copies.add_variable(name, value, origin)

    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if _holds_table([arguments, keywords]):
            raise Unfit("a SQL function takes no table; set it, and pass its name")
        listing = "SELECT function_type FROM duckdb_functions() WHERE lower(function_name) = ?"
        if not (kinds := {row[0] for row in self._all(listing, [name.split(".")[-1].lower()])}):
            raise Missing("function or macro", name)
        places = [*["?"] * len(arguments), *(f"{quoted(word)} := ?" for word in keywords)]
        call = f"{'.'.join(map(quoted, name.split('.')))}({', '.join(places)})"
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

    def _set_variable(self, name: str, value: Any) -> None:
        """Set a variable, with its own type where DuckDB has one, and else as JSON or text."""
        statement = f"SET VARIABLE {quoted(name)} = "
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

    def _set_table(self, name: str, table: Parquet | Rows, is_temporary: bool) -> None:
        if isinstance(table, Parquet):
            with open(self.path, "wb") as file:
                file.write(table.data)
            source, parameters = "read_parquet(?)", [self.path]
        elif not table.columns:
            raise Unfit("a table needs a column")
        else:
            parameters = [[row[n] for row in table.rows] for n in range(len(table.columns))]
            for column, cells in zip(table.columns, parameters):
                _check_exact(column, cells)
            source = f"(SELECT {', '.join(f'unnest(?) AS {quoted(c)}' for c in table.columns)})"
        _check_distinct(table.columns, "columns")
        enums = ", ".join(
            f"CAST({quoted(column)} AS ENUM({literal(labels)[1:-1]})) AS {quoted(column)}"
            for column, labels in table.orders
        )
        self._all(
            f"CREATE OR REPLACE {'TEMP' * is_temporary} TABLE {quoted(name)} AS "
            f"SELECT * {enums and f'REPLACE ({enums})'} FROM {source}",
            parameters,
        )

    def _export(self, table: Any) -> Parquet | Rows:
        kinds = [str(kind) for kind in table.types]
        if "parquet" not in self.wanted.rich or any(map(_NOT_PARQUET.search, kinds)):
            return _rows(table)
        # A sum of integers is a HUGEINT, which would be written as a float.
        for whole in ("BIGINT", "DECIMAL(38, 0)", "VARCHAR"):
            casts = (whole if "HUGEINT" in kind and kind.isalpha() else None for kind in kinds)
            selected = (
                f"{f'CAST(#{n} AS {cast})' if cast else f'#{n}'} AS {quoted(column)}"
                for n, (column, cast) in enumerate(zip(table.columns, casts), 1)
            )
            with contextlib.suppress(*[duckdb.ConversionException] * (whole != "VARCHAR")):
                table.project(", ".join(selected)).write_parquet(self.path, use_tmp_file=False)
                break
        with open(self.path, "rb") as file:
            return Parquet(file.read())


def _rows(table: Any) -> Rows:
    rows = table.fetchall()
    if any(huge := [str(kind) == "BIGNUM" for kind in table.types]):  # which come as text
        rows = [[int(v) if is_huge and v else v for v, is_huge in zip(row, huge)] for row in rows]
    return Rows(list(table.columns), rows)


def _check_distinct(names: Iterable[str], what: str) -> None:
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(name.encode().lower().decode(), name)) != name:
            raise Unfit(f"SQL cannot tell the {what} {other!r} and {name!r} apart; rename one")


def _check_exact(column: str, cells: list[Any]) -> None:
    has_long = any(type(cell) is int and abs(cell) > 2**53 for cell in cells)
    if has_long and any(type(cell) is float for cell in cells):
        raise Unfit(
            f"the column {column!r} has floats, beside which its long integers would lose digits; "
            "give it one type"
        )


def _holds_table(value: Any) -> bool:
    if type(value) in _NESTED:
        return any(map(_holds_table, value.values() if type(value) is dict else value))
    return isinstance(value, (Parquet, Rows))


def _as_rows(value: Any) -> Rows | None:
    """The value as rows, if it is a list of flat records with the same keys and types."""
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
    return one == other or value_file.pack({"": one}, ()) == value_file.pack({"": other}, ())


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise
    except (duckdb.Error, RuntimeError, ValueError) as error:
        raise Unfit(f"DuckDB cannot hold {name!r}: {str(error).splitlines()[0][:300]}") from None
