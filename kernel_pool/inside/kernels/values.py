"""Decides whether a cell's result is small and plain enough to travel as JSON data."""

from __future__ import annotations

import math
import sys
from typing import Any

MAX_ITEMS = 100_000
MAX_TEXT = 250_000
MAX_DEPTH = 32


class _NotPlain(Exception):
    pass


def plain(value: Any) -> Any:
    """`value` as JSON data, or None. It goes by exact types, so it runs none of the user's code."""
    numpy = sys.modules.get("numpy")
    items, text = MAX_ITEMS, MAX_TEXT

    def convert(value: Any, depth: int) -> Any:
        nonlocal items, text
        kind = type(value)
        if kind.__module__ == "numpy" and numpy and isinstance(value, numpy.generic):
            value = value.item()
            kind = type(value)
        items -= 1
        text -= len(value) if kind is str else 2
        if items < 0 or text < 0 or depth > MAX_DEPTH:
            raise _NotPlain
        if value is None or kind in (bool, str):
            return value
        if (kind is int and value.bit_length() <= 1024) or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, tuple):
            return [convert(item, depth + 1) for item in value]
        if kind is dict and all(type(key) is str for key in value):
            return {convert(key, depth): convert(item, depth + 1) for key, item in value.items()}
        raise _NotPlain

    try:
        return convert(value, 0)
    except (_NotPlain, RuntimeError):  # a thread may be changing it
        return None


def exit_code(argument: Any) -> int:
    """The status that `sys.exit(argument)` stands for."""
    if argument is None:
        return 0
    return int(argument) if isinstance(argument, int) and abs(argument) < 1 << 31 else 1
