"""Names and plain values as SQL, for the places that take no parameter."""

from __future__ import annotations

from typing import Any


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(literal, value))}]"
    if value is None or isinstance(value, (bool, int)):
        return "NULL" if value is None else str(value).lower()
    return "'" + str(value).replace("'", "''") + "'"
