"""Shows a DuckDB result as text, as HTML and as rows of JSON data."""

from __future__ import annotations

import html
import json
import unicodedata
from typing import Any

from .. import values

HELD_ROWS = 10_000
SHOWN_ROWS = 100
VALUE_ROWS = 1_000
_WIDEST_CELL = 200
_NUMERIC = ("INT", "DECIMAL", "DOUBLE", "FLOAT")


def describe(relation: Any) -> tuple[dict[str, str], Any]:
    """A MIME bundle of a result, and its rows as a value if they are few."""
    held = relation.limit(HELD_ROWS + 1).materialize()
    count = len(held)
    names = list(relation.columns)
    if count > HELD_ROWS:  # compute every value and keep none, since an error may lie in any row
        every = ", ".join(f"bit_xor(hash(#{n}))" for n in range(1, len(names) + 1))
        count = relation.aggregate(f"count(*), {every}").fetchall()[0][0]
    types = [str(kind) for kind in relation.types]
    # DuckDB spells the values: Python lacks some of its types, and prints others differently.
    rows = _fetch(held, "CAST(#{} AS VARCHAR)", len(names), SHOWN_ROWS)
    cells = [[_shorten(text) for text in row] for row in rows]
    footer = f"{count:,} row{'' if count == 1 else 's'}"
    if count > SHOWN_ROWS:
        footer += f", first {SHOWN_ROWS} shown"
    right = [any(word in kind for word in _NUMERIC) and kind != "INTERVAL" for kind in types]
    bundle = {
        "text/plain": _text(names, cells, right, footer),
        "text/html": _html(names, cells, footer),
    }
    if count > VALUE_ROWS or len(set(names)) < len(names):
        return bundle, None
    data = _fetch(held, "to_json(#{})", len(names), VALUE_ROWS)
    records = [{name: json.loads(text or "null") for name, text in zip(names, row)} for row in data]
    return bundle, values.plain(records)


def _fetch(held: Any, expression: str, columns: int, rows: int) -> list[tuple[Any, ...]]:
    selected = ", ".join(f"{expression.format(n)} AS c{n}" for n in range(1, columns + 1))
    return held.limit(rows).project(selected).fetchall()


def _shorten(text: str | None) -> str:
    if text is None:
        return "NULL"
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 1] + "…"


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(bool(unicodedata.combining(char)) for char in text)


def _text(names: list[str], cells: list[list[str]], right: list[bool], footer: str) -> str:
    rows = [[text.replace("\n", "\\n").replace("\r", "\\r") for text in r] for r in (names, *cells)]
    widths = [max(map(_width, column)) for column in zip(*rows)]

    def line(row: list[str]) -> str:
        padded = (
            " " * (width - _width(text)) + text if end else text + " " * (width - _width(text))
            for text, width, end in zip(row, widths, right)
        )
        return " | ".join(padded).rstrip()

    rule = "-+-".join("-" * width for width in widths)
    return "\n".join([line(rows[0]), rule, *map(line, rows[1:]), f"({footer})"])


def _html(names: list[str], cells: list[list[str]], footer: str) -> str:
    def row(tag: str, texts: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    body = "\n".join(row("td", texts) for texts in cells)
    head = row("th", names)
    return f"<table>\n<thead>{head}</thead>\n<tbody>\n{body}\n</tbody>\n</table>\n<p>{footer}</p>"
