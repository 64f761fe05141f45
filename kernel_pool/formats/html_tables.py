"""Reads the tables in an output's HTML, as pandas, polars and SQL cells show them."""

import re
from dataclasses import dataclass
from html.parser import HTMLParser

MAX_CELLS = 1_000_000
_ELLIPSES = ("...", "…")
_SQL_IS_CUT = re.compile(r"[\d,]+ rows, first \d+ shown")


@dataclass(frozen=True)
class Table:
    """A table as a cell showed it. `session.get` gives the exact values."""

    columns: list[str]
    rows: list[list[str]]
    """Each has a text for every column, the index among them."""
    is_cut: bool
    """Rows, columns or the end of a value may have been left out."""


class _Grid:
    def __init__(self) -> None:
        self.head: list[dict[int, str]] = []
        self.body: list[dict[int, str]] = []
        self.is_cut = self.in_head = self.has_data = False
        self.row: dict[int, str] = {}
        self.column = 0
        self._spanning: dict[int, tuple[str, int]] = {}  # by column, a text and its rows to come

    def add(self, text: str, columns: int, rows: int) -> None:
        self.is_cut |= text.endswith(_ELLIPSES)
        for _ in range(columns):
            while self.column in self.row:
                self.column += 1
            self.row[self.column] = text
            if rows > 1:
                self._spanning[self.column] = text, rows - 1

    def end_row(self) -> None:
        is_heading = not (self.has_data or self.body) and (self.in_head or not self.head)
        if self.row and is_heading:
            self.head.append(self.row)
        elif self.row and not self.in_head:  # polars has its types under the names
            self.body.append(self.row)
        self.row, self.column, self.has_data = {}, 0, False

    def begin_row(self) -> int:
        """Returns how many of its cells come from the rows above."""
        self.end_row()
        self.row = {column: text for column, (text, _) in self._spanning.items()}
        self._spanning = {at: (text, n - 1) for at, (text, n) in self._spanning.items() if n > 1}
        return len(self.row)

    def table(self) -> Table:
        self.end_row()
        width = max((max(row) + 1 for row in (*self.head, *self.body)), default=0)
        head, body = (rows[: MAX_CELLS // max(width, 1)] for rows in (self.head, self.body))
        names = [" ".join(filter(None, (row.get(n) for row in head))) for n in range(width)]
        rows = [[row.get(n, "") for n in range(width)] for row in body]
        return Table(names, rows, self.is_cut or len(body) < len(self.body))


class _Reader(HTMLParser):
    """A table inside another counts as the text of its cell."""

    def __init__(self) -> None:
        super().__init__()
        self.grids: list[_Grid] = []
        self._depth, self._room = 0, MAX_CELLS
        self._cell: tuple[list[str], int, int] | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._depth += tag == "table"
        if self._depth != 1:
            return
        if tag == "table":
            self.grids.append(_Grid())
        elif tag in ("thead", "tbody", "tr", "th", "td"):
            self.end_cell()
            grid, given = self.grids[-1], dict(attrs)
            if self._room < 0:
                grid.is_cut = True
            elif tag in ("th", "td"):
                grid.has_data |= tag == "td"
                self._cell = [], _span(given.get("colspan")), _span(given.get("rowspan"))
            elif tag == "tr":
                self._room -= grid.begin_row()
            else:
                grid.end_row()
                grid.in_head = tag == "thead"

    def handle_endtag(self, tag: str) -> None:
        if self._depth == 1 and tag in ("th", "td", "table", "thead"):
            self.end_cell()
            if tag == "thead":
                self.grids[-1].end_row()
                self.grids[-1].in_head = False
        self._depth -= bool(self._depth) and tag == "table"

    def handle_data(self, data: str) -> None:
        if self._cell:
            self._cell[0].append(data)
        elif self.grids and _SQL_IS_CUT.fullmatch(data):
            self.grids[-1].is_cut = True

    def end_cell(self) -> None:
        if self._cell:
            (parts, columns, rows), self._cell = self._cell, None
            self._room -= columns
            self.grids[-1].add("".join(parts).strip(), columns, rows)


def tables_in(html: str) -> list[Table]:
    reader = _Reader()
    try:
        reader.feed(html)
        reader.close()
    except AssertionError:  # how the parser refuses an unknown declaration
        for grid in reader.grids[-1:]:
            grid.is_cut = True
    reader.end_cell()
    return [grid.table() for grid in reader.grids]


def _span(text: str | None) -> int:
    """Browsers allow no more."""
    return min(max(int(text), 1), 65_534) if text and re.fullmatch(r"[0-9]{1,9}", text) else 1
