"""Tables, as Parquet or else as rows, to and from pandas, pyarrow and polars."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from . import Unfit

_FIRST_SAFE_ARROW = 15  # an earlier one unpickles what a file tells it to
_BATCH = 4096
_NOT_ARROW = (ImportError, ValueError, TypeError, NotImplementedError, OverflowError)
_UNNAMED = "(values)"
_KINDS = {
    "pandas": ("DataFrame", "Series"),
    "polars": ("DataFrame", "LazyFrame"),
    "pyarrow": ("Table", "RecordBatch"),
}

Orders = Sequence[tuple[str, list[str]]]
"""The columns of ordered categories, each with its labels from the least to the greatest."""


class Parquet(NamedTuple):
    data: bytes
    kind: Any = None
    """The table's type, if not a pandas DataFrame: "series", "arrow" or "polars"."""
    columns: Sequence[str] = ()
    orders: Orders = ()


class Rows(NamedTuple):
    columns: list[str]
    rows: list[Any]
    labels: Sequence[Any] = ()
    """The names of a DataFrame's index levels, which travel as its first columns."""
    orders: Orders = ()

    def records(self) -> list[dict[str, Any]]:
        if len({*self.columns}) < len(self.columns):
            twice = next(name for name in self.columns if self.columns.count(name) > 1)
            raise Unfit(f"two of its columns are named {twice!r}; rename one")
        return [dict(zip(self.columns, row)) for row in self.rows]


def _installed(module: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        return importlib.util.find_spec(module) is not None
    return False


def readable() -> list[str]:
    """The formats for arrays and tables that this interpreter has the packages to read."""
    arrow = _installed("pyarrow") and _arrow_version() >= _FIRST_SAFE_ARROW
    return ["array"] * _installed("numpy") + ["parquet"] * arrow


@functools.cache
def _arrow_version() -> int:
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
        return int(metadata.version("pyarrow").partition(".")[0])
    return 0


def classes() -> tuple[type, ...]:
    """The classes of tables, in the libraries that are loaded."""
    found = (getattr(sys.modules.get(lib), name, None) for lib in _KINDS for name in _KINDS[lib])
    return tuple(each for each in found if isinstance(each, type))


def has_numbers_for_labels(table: Any) -> bool:
    """Whether a table has an unnamed integer index with gaps or out of order, as after a filter.

    Such an index travels as a column.
    """
    if not hasattr(type(table), "reset_index"):
        return False
    index = table.index
    return index.names == [None] and index.dtype.kind in "iu" and not _only_counts(index)


def _only_counts(index: Any) -> bool:
    return index.names == [None] and index.equals(sys.modules["pandas"].RangeIndex(len(index)))


def pack(value: Any, rich: Collection[str]) -> Parquet | Rows | None:
    """A table as Parquet or as rows. None if the value is no table."""
    as_parquet, is_flat = "parquet" in rich, "array" not in rich  # only Python has an index
    if isinstance(value, (Parquet, Rows)):
        return value
    if not isinstance(value, classes()):
        return None
    arrow, polars = map(sys.modules.get, ("pyarrow", "polars"))
    if polars and isinstance(value, (polars.DataFrame, polars.LazyFrame)):
        return _pack_polars(value, as_parquet, is_flat)
    if arrow and isinstance(value, (arrow.Table, arrow.RecordBatch)):
        table = value if isinstance(value, arrow.Table) else arrow.Table.from_batches([value])
        if as_parquet and (not is_flat or _keeps(table, is_flat)):
            return Parquet(_write(table), "arrow", table.column_names)
        return Rows(table.column_names, list(zip(*(each.to_pylist() for each in table.columns))))
    return _pack_pandas(value, as_parquet, is_flat)


def _pack_polars(value: Any, as_parquet: bool, is_flat: bool) -> Parquet | Rows:
    polars = sys.modules["polars"]
    frame = value.collect() if isinstance(value, polars.LazyFrame) else value
    enums = ((name, kind) for name, kind in frame.schema.items() if kind == polars.Enum)
    orders = _of_text((name, kind.categories) for name, kind in enums)
    if not as_parquet or (is_flat and "Duration" in str(frame.dtypes)):
        return Rows(frame.columns, frame.rows(), (), orders)
    frame.write_parquet(buffer := io.BytesIO())
    return Parquet(buffer.getvalue(), "polars", frame.columns, orders)


def _pack_pandas(value: Any, as_parquet: bool, is_flat: bool) -> Parquet | Rows:
    is_series = value.ndim == 1
    frame = value.to_frame(_UNNAMED if value.name is None else value.name) if is_series else value
    frame, orders = _flattened(frame) if is_flat else (frame, [])
    if as_parquet:
        with contextlib.suppress(*_NOT_ARROW):
            import pyarrow

            table = pyarrow.Table.from_pandas(frame, nthreads=1)
            if _keeps(table, is_flat):
                kind = "series" if is_series else None
                return Parquet(_write(table), kind, table.column_names, orders)
    labels = [] if _only_counts(frame.index) else [*frame.index.names]
    frame = frame.reset_index(drop=not labels, allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return Rows(list(map(str, frame.columns)), cells.to_numpy().tolist(), labels, orders)


def _flattened(frame: Any) -> tuple[Any, Orders]:
    """The frame with its index as columns, and text for the kinds that only pandas has."""
    index, columns, as_index = frame.index, frame.columns, sys.modules["pandas"].Index
    is_repeated = all(  # as `set_index(..., drop=False)` leaves it
        [*columns].count(name) == 1 and index.get_level_values(n).equals(as_index(frame[name]))
        for n, name in enumerate(index.names)
    )
    frame = frame.reset_index(drop=_only_counts(index) or is_repeated, allow_duplicates=True)
    orders = []
    for place, (name, kind) in enumerate(zip(frame.columns, frame.dtypes)):
        labels = getattr(kind, "categories", None)
        if str(kind if labels is None else labels.dtype).startswith(("period", "interval")):
            frame.isetitem(place, frame.iloc[:, place].astype("string"))
            labels = None if labels is None else labels.astype("string")
        if labels is not None and kind.ordered:
            orders.append((str(name), labels))
    return frame, _of_text(orders)


def _of_text(orders: Iterable[tuple[str, Any]]) -> Orders:
    listed = ((name, [*labels]) for name, labels in orders)
    return [(name, labels) for name, labels in listed if {*map(type, labels)} == {str}]


def _keeps(table: Any, is_flat: bool) -> bool:
    """Whether Parquet keeps the table's meaning.

    DuckDB takes a duration for a number, and pandas would get the dicts of a column back with each
    other's keys.
    """
    kinds = [str(kind) for kind in table.schema.types]
    if is_flat:
        return not any("duration" in kind for kind in kinds)
    return not any("struct<" in kind and "extension" not in kind for kind in kinds)


def _write(table: Any) -> bytes:
    import pyarrow.parquet

    pyarrow.parquet.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def unpack(table: Parquet | Rows, limit: int) -> Any:
    """The table in its own type, else as a DataFrame, else as dicts. `limit` is in bytes."""
    if isinstance(table, Rows):
        return _from_rows(table) if _installed("pandas") else table.records()
    if "parquet" not in readable():
        raise Unfit(f"it is Parquet, which needs pyarrow {_FIRST_SAFE_ARROW}; install that")
    import pyarrow

    try:
        return _convert(_read(table.data, limit), table.kind)
    except (pyarrow.ArrowException, OSError, SyntaxError) as error:
        raise Unfit(f"its table cannot be read ({str(error)[:200]})") from None


def _from_rows(table: Rows) -> Any:
    import pandas

    columns = []
    for place in range(len(table.columns)):
        cells = [row[place] for row in table.rows]
        whole = [cell for cell in cells if type(cell) is int]
        kind = None
        if 0 < len(whole) < len(cells):  # as floats, they could lose digits
            is_int64 = all(abs(cell) < 2**63 for cell in whole)
            if is_int64 and len(whole) + sum(cell is None for cell in cells) == len(cells):
                kind = "Int64"
            elif any(abs(cell) > 2**53 for cell in whole):
                kind = object
        columns.append(pandas.Series(cells, dtype=kind))
    frame = pandas.DataFrame(dict(enumerate(columns)))
    if count := len(table.labels):
        frame = frame.set_index(list(range(count)))
        frame.index.names = table.labels
    frame.columns = table.columns[count:]
    return frame


def _read(data: bytes, limit: int) -> Any:
    import pyarrow
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), pre_buffer=False)
    batches = []
    for batch in file.iter_batches(_BATCH, use_threads=False):
        batches.append(batch)
        if (limit := limit - batch.nbytes - batch.num_rows) < 0:
            raise Unfit("its table is larger than the session's memory; raise memory_mb")
    return pyarrow.Table.from_batches(batches, file.schema_arrow)


def _convert(table: Any, kind: Any) -> Any:
    if kind == "polars" and _installed("polars"):
        return importlib.import_module("polars").from_arrow(table)
    if kind == "arrow":
        return table
    try:
        return _to_pandas(table, kind) if _installed("pandas") else table.to_pylist()
    except (ValueError, OverflowError):
        _check_dates(table)
        raise


def _check_dates(table: Any) -> None:
    for name, column in zip(table.column_names, table.columns):
        try:
            if "date" in str(column.type) or "timestamp" in str(column.type):
                column.to_pylist()
        except OverflowError:
            raise Unfit(
                f"its column {name[:100]!r} has a date that Python cannot hold, such as infinity "
                "or a year past 9999; make that NULL, or cast the column to VARCHAR"
            ) from None


def _to_pandas(table: Any, kind: Any) -> Any:
    import pandas

    frame = table.to_pandas(use_threads=False)
    for place, column in enumerate(() if table.schema.pandas_metadata else table.columns):
        exact = {"int64": pandas.Int64Dtype, "uint64": pandas.UInt64Dtype}.get(str(column.type))
        if column.null_count and exact:  # as floats, they would lose digits
            frame.isetitem(place, exact().__from_arrow__(column))
        elif column.type.num_fields and "int64" in str(column.type):  # and so would those inside
            frame.isetitem(place, pandas.Series(column.to_pylist(), dtype=object))
    if kind != "series":
        return frame
    series = frame.iloc[:, 0]
    return series.rename(None) if series.name == _UNNAMED else series
