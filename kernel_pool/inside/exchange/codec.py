"""Values as JSON, with binary buffers beside it.

What JSON lacks is an object such as {"$": "bytes", "v": "AAE="}. A receiver says which of the rich
kinds it can read: "parquet", "array" and "pickle". Without them, tables are rows and arrays are
lists. `in_deno.js` has the same format.
"""

from __future__ import annotations

import base64
import contextlib
import datetime as dt
import decimal
import math
import re
import sys
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from . import Unfit, tables

MAX_DEPTH = 100
_SAFE_INTEGER = 2**53 - 1
_NUMBERS = re.compile(r"[<>|]([biufc]\d{1,2}|[Mm]8\[\w{1,4}\])")
_EXACT = {
    *(type(None), bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict),
    *(dt.date, dt.datetime, dt.time, dt.timedelta, decimal.Decimal, uuid.UUID),
}


class Encoder:
    def __init__(
        self, rich: Collection[str], pickler: Callable[[Any], bytes] | None = None
    ) -> None:
        self.buffers: list[bytes] = []
        self._rich = rich
        self._pickler = pickler if "pickle" in rich else None

    def encode(self, value: Any) -> Any:
        if not self._pickler:
            return self._encode(value, 0)
        try:
            return self._encode(value, 0)
        except Unfit:
            return self._buffer("pickle", self._pickler(value))

    def _buffer(self, kind: str, data: bytes, **more: Any) -> Any:
        self.buffers.append(data)
        return {"$": kind, "v": len(self.buffers) - 1, **more}

    def _encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if self._pickler and kind not in _EXACT:
            raise Unfit
        if isinstance(value, int):
            return int(value) if abs(value) <= _SAFE_INTEGER else {"$": "int", "v": hex(value)}
        if isinstance(value, float):
            number = float(value)
            return number if math.isfinite(number) else {"$": "float", "v": repr(number)}
        if depth >= MAX_DEPTH:
            raise Unfit(f"it contains itself, or is nested over {MAX_DEPTH} deep")
        depth += 1
        if isinstance(value, Mapping):
            return self._mapping(value, depth)
        if table := tables.pack(value, self._rich):
            return self._table(table, depth)
        for sequence in (list, tuple, set, frozenset):
            if isinstance(value, sequence):
                items = [self._encode(item, depth) for item in value]
                return items if sequence is list else {"$": sequence.__name__, "v": items}
        return self._leaf(value, depth)

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> Any:
        if "$" not in value and all(type(key) is str for key in value):
            return {key: self._encode(item, depth) for key, item in value.items()}
        pairs = [[self._encode(part, depth) for part in pair] for pair in value.items()]
        return {"$": "map", "v": pairs}

    def _table(self, table: tables.Parquet | tables.Rows, depth: int) -> Any:
        about = {"columns": [*table.columns], "orders": [*table.orders]}
        if isinstance(table, tables.Parquet):
            return self._buffer("parquet", table.data, **{"as": table.kind}, **about)
        rows = [[self._encode(item, depth) for item in row] for row in table.rows]
        return {"$": "rows", "labels": self._encode([*table.labels], depth), "v": rows, **about}

    def _leaf(self, value: Any, depth: int) -> Any:
        numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
        if pandas and (value is pandas.NaT or value is pandas.NA):
            return None
        if pandas and isinstance(value, (pandas.Interval, pandas.Period)):
            return str(value)
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
            dtype = value.dtype.str
            if type(value) is numpy.ndarray and "array" in self._rich and _NUMBERS.fullmatch(dtype):
                return self._buffer("array", value.tobytes(), dtype=dtype, shape=value.shape)
            if value.dtype.kind in "Mm" and "ns" in value.dtype.str:  # or it would be a number
                value = value.astype(f"{value.dtype.kind}8[us]")
            return self._encode(value.tolist(), depth)
        return _scalar(value)


def _scalar(value: Any) -> Any:
    """Encode a standard-library type that JSON lacks, or a subclass of str."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return {"$": "bytes", "v": base64.b64encode(bytes(value)).decode()}
    if isinstance(value, dt.datetime):
        zone = {"zone": key} if (key := getattr(value.tzinfo, "key", None)) else {}
        return {"$": "datetime", "v": dt.datetime.isoformat(value), **zone}
    if isinstance(value, (dt.date, dt.time)):
        return {"$": "date" if isinstance(value, dt.date) else "time", "v": value.isoformat()}
    if isinstance(value, dt.timedelta):
        return {"$": "timedelta", "v": [value.days, value.seconds, value.microseconds]}
    for name, kind in (("decimal", decimal.Decimal), ("uuid", uuid.UUID), ("complex", complex)):
        if isinstance(value, kind):
            return {"$": name, "v": str(value)}
    raise Unfit(
        f"it is or holds a {type(value).__name__}, which is neither plain data nor a table; "
        "convert it first"
    )


class Decoder:
    """Decodes untrusted values. It runs no code unless it is given an unpickler."""

    def __init__(
        self,
        buffers: Sequence[bytes],
        table: Callable[[tables.Parquet | tables.Rows], Any],
        unpickler: Callable[[bytes], Any] | None = None,
    ) -> None:
        self._buffers, self._table, self._unpickler = buffers, table, unpickler

    def decode(self, document: Any) -> Any:
        try:
            return self._decode(document, 0)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise Unfit(f"the encoded value is malformed ({type(error).__name__})") from None

    def _decode(self, document: Any, depth: int) -> Any:
        kind = type(document)
        if kind is not list and kind is not dict:
            return document
        if depth > MAX_DEPTH:
            raise Unfit(f"it is nested over {MAX_DEPTH} deep")
        depth += 1
        if kind is list:
            return [self._decode(item, depth) for item in document]
        if "$" not in document:
            return {key: self._decode(item, depth) for key, item in document.items()}
        tag, content = document["$"], document["v"]
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self._decode(item, depth) for item in content)
        if tag == "map":
            return {_key(self._decode(k, depth)): self._decode(v, depth) for k, v in content}
        if tag in ("rows", "parquet"):
            return self._table(self._read_table(document, depth))
        if tag == "array" and _NUMBERS.fullmatch(document["dtype"]):
            import numpy

            flat = numpy.frombuffer(self._buffers[content], document["dtype"])
            return flat.reshape(document["shape"]).copy()
        if tag == "pickle" and self._unpickler:
            return self._unpickler(self._buffers[content])
        if tag == "datetime":
            return _in_zone(dt.datetime.fromisoformat(content), document.get("zone"))
        return _LEAVES[tag](content)

    def _read_table(self, document: Any, depth: int) -> tables.Parquet | tables.Rows:
        columns, content = [str(name) for name in document.get("columns", ())], document["v"]
        orders = [(str(name), [*map(str, each)]) for name, each in document.get("orders", ())]
        if document["$"] == "parquet":
            return tables.Parquet(self._buffers[content], document.get("as"), columns, orders)
        rows = [[self._decode(item, depth) for item in row] for row in content]
        labels = [*map(_key, self._decode(document.get("labels", []), depth))]
        if any(len(row) != len(columns) for row in rows) or len(labels) > len(columns):
            raise ValueError
        return tables.Rows(columns, rows, labels, orders)


def _key(value: Any) -> Any:
    """A list as a tuple, so that it can be a key. JavaScript has no tuples."""
    return tuple(map(_key, value)) if type(value) is list else value


def _in_zone(moment: dt.datetime, zone: Any) -> dt.datetime:
    if zone:
        import zoneinfo

        with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, OSError):
            return moment.astimezone(zoneinfo.ZoneInfo(zone))
    return moment


_SEQUENCES: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": lambda items: set(map(_key, items)),
    "frozenset": frozenset,
}
_LEAVES: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "timedelta": lambda parts: dt.timedelta(*parts),
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
}
