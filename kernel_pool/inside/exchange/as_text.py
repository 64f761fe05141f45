"""Values for a language that has only text to hold them."""

from __future__ import annotations

import base64
import datetime as dt
import json
from typing import Any

from . import tables


def text_of(value: Any) -> str:
    """Bytes are in base64, dates in ISO 8601, and what is nested is JSON."""
    plain = _plain(value)
    if plain is None or isinstance(plain, str):
        return plain or ""
    return json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, tables.Rows):
        return _plain(value.records())
    if isinstance(value, dict):
        return {text_of(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, (dt.date, dt.time)):
        return value.isoformat()
    return value.total_seconds() if isinstance(value, dt.timedelta) else str(value)
