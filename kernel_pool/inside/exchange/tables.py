"""Tables, as Parquet or else as rows, to and from pandas, pyarrow and polars."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import sys
from typing import Any, NamedTuple

from . import Unfit

_FIRST_SAFE_ARROW = 15  # an earlier one unpickles what a file tells it to
_BATCH = 4096
_UNNAMED = "(values)"


class Parquet(NamedTuple):
    data: bytes
    kind: Any = None
    """What it was, if not a pandas DataFrame: "series", "arrow" or "polars"."""


class Rows(NamedTuple):
    columns: list[str]
    rows: list[Any]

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


def pack(value: Any, as_parquet: bool) -> Parquet | Rows | None:
    """None if it is no table."""
    if isinstance(value, (Parquet, Rows)):
        return value
    pandas, arrow, polars = map(sys.modules.get, ("pandas", "pyarrow", "polars"))
    if polars and isinstance(value, polars.DataFrame):
        if not as_parquet:
            return Rows(value.columns, value.rows())
        value.write_parquet(buffer := io.BytesIO())
        return Parquet(buffer.getvalue(), "polars")
    if arrow and isinstance(value, arrow.Table):
        if as_parquet:
            return Parquet(_write(value), "arrow")
        return Rows(value.column_names, list(zip(*(each.to_pylist() for each in value.columns))))
    if not (pandas and isinstance(value, (pandas.DataFrame, pandas.Series))):
        return None
    is_series = isinstance(value, pandas.Series)
    frame: Any = (
        value.to_frame(_UNNAMED if value.name is None else value.name) if is_series else value
    )
    if as_parquet:
        with contextlib.suppress(
            ImportError, ValueError, TypeError, NotImplementedError, OverflowError
        ):
            import pyarrow  # a column of mixed types fails here, and goes as rows

            table = pyarrow.Table.from_pandas(frame, nthreads=1)
            return Parquet(_write(table), "series" if is_series else None)
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return Rows(list(map(str, frame.columns)), cells.to_numpy().tolist())


def _write(table: Any) -> bytes:
    import pyarrow.parquet

    pyarrow.parquet.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def unpack(table: Parquet | Rows, limit: int) -> Any:
    """As it was sent, else as a DataFrame, else as a list of dicts. `limit` is in bytes."""
    if isinstance(table, Rows):
        if not _installed("pandas"):
            return table.records()
        import pandas

        return pandas.DataFrame(table.rows, columns=table.columns)  # pyright: ignore[reportArgumentType]
    if "parquet" not in readable():
        raise Unfit(f"it is Parquet, which needs pyarrow {_FIRST_SAFE_ARROW}; install that")
    import pyarrow

    try:
        return _convert(_read(table.data, limit), table.kind)
    except (pyarrow.ArrowException, OSError, SyntaxError) as error:
        raise Unfit(f"its table cannot be read ({str(error)[:200]})") from None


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
