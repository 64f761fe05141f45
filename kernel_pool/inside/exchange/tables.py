"""Tables, as Parquet or else as rows, to and from pandas, pyarrow and polars."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from . import Unfit

_FIRST_SAFE_ARROW = 15  # an earlier one unpickles what a file tells it to
_BATCH = 4096
_NOT_ARROW = (ImportError, ValueError, TypeError, NotImplementedError, OverflowError)
_UNNAMED = "(values)"


class Parquet(NamedTuple):
    data: bytes
    kind: Any = None
    """What it was, if not a pandas DataFrame: "series", "arrow" or "polars"."""


class Rows(NamedTuple):
    columns: list[str]
    rows: list[Any]
    labels: Sequence[Any] = ()
    """The names in a DataFrame's index, which is then the first columns."""

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row)) for row in self.rows]


def _installed(module: str) -> bool:
    with contextlib.suppress(ImportError, ValueError):
        return importlib.util.find_spec(module) is not None
    return False


def readable() -> list[str]:
    """The rich kinds that this interpreter can read."""
    arrow = _installed("pyarrow") and _arrow_version() >= _FIRST_SAFE_ARROW
    return ["array"] * _installed("numpy") + ["parquet"] * arrow


@functools.cache
def _arrow_version() -> int:
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
        return int(metadata.version("pyarrow").partition(".")[0])
    return 0


def pack(value: Any, rich: Collection[str]) -> Parquet | Rows | None:
    """None if it is no table."""
    as_parquet, is_flat = "parquet" in rich, "array" not in rich  # only Python has an index
    if isinstance(value, (Parquet, Rows)):
        return value
    pandas, arrow, polars = map(sys.modules.get, ("pandas", "pyarrow", "polars"))
    if polars and isinstance(value, polars.DataFrame):
        if not as_parquet or (is_flat and "Duration" in str(value.dtypes)):
            return Rows(value.columns, value.rows())
        value.write_parquet(buffer := io.BytesIO())
        return Parquet(buffer.getvalue(), "polars")
    if arrow and isinstance(value, arrow.Table):
        if as_parquet and (not is_flat or _keeps(value, is_flat)):
            return Parquet(_write(value), "arrow")
        return Rows(value.column_names, list(zip(*(each.to_pylist() for each in value.columns))))
    if not (pandas and isinstance(value, (pandas.DataFrame, pandas.Series))):
        return None
    is_series = isinstance(value, pandas.Series)
    frame: Any = (
        value.to_frame(_UNNAMED if value.name is None else value.name) if is_series else value
    )
    index = frame.index
    is_counter = index.names == [None] and index.dtype.kind in "iu"
    if is_flat:
        frame = frame.reset_index(drop=is_counter, allow_duplicates=True)
        for place, kind in enumerate(map(str, frame.dtypes)):
            if kind.startswith(("period", "interval")):
                frame.isetitem(place, frame.iloc[:, place].astype("string"))
    if as_parquet:
        with contextlib.suppress(*_NOT_ARROW):
            import pyarrow

            table = pyarrow.Table.from_pandas(frame, nthreads=1)
            if _keeps(table, is_flat):
                return Parquet(_write(table), "series" if is_series else None)
    labels = [] if is_flat or index.equals(pandas.RangeIndex(len(index))) else [*index.names]
    frame = frame.reset_index(drop=not labels, allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return Rows(list(map(str, frame.columns)), cells.to_numpy().tolist(), labels)


def _keeps(table: Any, is_flat: bool) -> bool:
    """Whether it reads as it was meant. DuckDB takes a duration for a number, and pandas would get
    the dicts of a column back with each other's keys.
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
    """As it was sent, else as a DataFrame, else as a list of dicts. `limit` is in bytes."""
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
    if not _installed("pandas"):
        return table.to_pylist()
    import pandas

    frame = table.to_pandas(use_threads=False)
    for place, column in enumerate(() if table.schema.pandas_metadata else table.columns):
        if column.null_count and str(column.type) == "int64":  # as floats, they would lose digits
            frame.isetitem(place, pandas.Int64Dtype().__from_arrow__(column))
    if kind != "series":
        return frame
    series = frame.iloc[:, 0]
    return series.rename(None) if series.name == _UNNAMED else series
