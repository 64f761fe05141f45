"""Stops a statement that would read a CSV file by a guess which could be wrong.

`sniff_csv` says how DuckDB will read the file. Where that drops a row, changes a value or could
have another meaning, the statement fails with the option that settles it. Nothing here changes how
a file is read, so a statement that runs gives what it gives in any DuckDB.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import duckdb

from . import spellings
from .quoting import literal, quoted
from .spellings import shown
from .survey import CsvRead, Survey, Surveyor

SAMPLE_ROWS = 20_480  # DuckDB's own
_KEPT = 256
_MOST_NOTES = 3
_LONGEST_TITLE = 12
_ALIASES = {
    **dict.fromkeys(("sep", "separator", "delimiter"), "delim"),
    **dict.fromkeys(("column_types", "dtypes"), "types"),
    **dict.fromkeys(("store_rejects", "rejects_table", "rejects_scan"), "ignore_errors"),
    "null": "nullstr",
    "date_format": "dateformat",
    "timestamp_format": "timestampformat",
    "column_names": "names",
    "maximum_line_size": "max_line_size",
}
_OF_THE_TEXT = {
    *"nullstr encoding compression ignore_errors null_padding strict_mode max_line_size".split(),
    *"allow_quoted_nulls new_line buffer_size parallel".split(),
}
_OF_THE_SNIFFER = _OF_THE_TEXT | {
    *"delim quote escape comment skip header names types columns all_varchar sample_size".split(),
    *"dateformat timestampformat decimal_separator thousands auto_type_candidates".split(),
    "normalize_names",
}
_DELIMITERS = ",;\t|"
_RAGGED = "with null_padding = true to fill short rows or ignore_errors = true to drop odd ones"
_WHOLE = ("BIGINT", "HUGEINT", "BIGNUM")
_TOTAL = r"(?i)\W*(grand )?(totals?\b.*|sum|all|summe|gesamt|totaal|total[et]|suma)\W*"
_SUBTOTAL = r"(?i)\W*sub-? ?total.*|.+ total\W*"
_NOTE = r"(?i)[*#].*|(notes?|sources?|generated|exported|printed|created)\b.*|.*: .*"
_NO_DATA = re.compile(r"\s*|sep=.")
_UNREADABLE = (duckdb.InvalidInputException, duckdb.BinderException, duckdb.CatalogException)
_UNNAMED = re.compile(r"column\d+|C\d+")

# For each type, the values that it would change, and how. The cheap half of a test comes first.
_FRACTION = (
    "if(contains({0}, '.') OR contains({0}, '-'), try_cast({0} AS DOUBLE) % 1 <> 0, false)",
    "which would be rounded",
    "DOUBLE",
)
_ZEROS = (
    "if(starts_with({0}, '0'), regexp_matches({0}, '^0[0-9]'), false)",
    "which would lose its leading zero",
    "VARCHAR",
)
_DIGITS = (
    "if(strlen({0}) > 15 AND NOT contains({0}, '.'), "
    "try_cast({0} AS HUGEINT) <> try_cast(try_cast({0} AS DOUBLE) AS HUGEINT), false)",
    "which would lose its last digits",
    "VARCHAR",
)
_TIME = (
    "if(strlen({0}) > 10, try_cast({0} AS TIMESTAMP) <> try_cast({0} AS DATE), false)",
    "which would lose its time",
    "TIMESTAMP",
)
_ZONE = (
    r"if(strlen({0}) > 19, regexp_matches({0}, ':\d\d(\.\d+)? ?[-+](0?[1-9]|1|00:?[1-9])'), false)",
    "which would lose its time zone",
    "TIMESTAMPTZ",
)
_CHANGED = {
    **dict.fromkeys(_WHOLE, (_FRACTION, _ZEROS)),
    "DOUBLE": (_DIGITS,),
    "DATE": (_TIME,),
    "TIMESTAMP": (_ZONE,),
}


class AmbiguousFile(Exception):
    """A CSV file could be misread. The text names the file, the cause and the option."""


class Doubt(NamedTuple):
    text: str
    about: str = "rows"
    """"rows", or what a query can settle: "names", "blanks", "total", "text" or "values"."""
    word: str = ""
    """The column or the label that the doubt is about."""

    def stops(self, query: Survey) -> bool:
        word = self.word.lower()
        if self.about == "names":
            return not any(map(_UNNAMED.fullmatch, query.named | query.converted))
        if self.about == "blanks":
            return not query.drops_nulls
        if self.about == "total":
            return not any(len(part := s.strip("% ")) > 2 and part in word for s in query.literals)
        if self.about == "text" and word in query.converted:
            return word in query.named
        return self.about == "rows" or _uses(query, word)


class Sniffed(NamedTuple):
    delim: str
    quote: str
    escape: str
    comment: str
    skip: int
    header: bool
    dateformat: str
    timestampformat: str
    names: tuple[str, ...]
    types: tuple[str, ...]


class CsvChecks:
    def __init__(self, database: Any, side_cursor: Any, surveyor: Surveyor) -> None:
        self._database, self._side_cursor, self._surveyor = database, side_cursor, surveyor
        self._checked: dict[str, list[Files]] = {}

    def check(self, statement: str) -> None:
        """Raise AmbiguousFile, or DuckDB's own error, if a statement could misread a file."""
        if not self._surveyor.may_read_csv(statement):
            return
        query = self._surveyor.survey(statement)
        for read in query.files:
            try:
                path, options = self._surveyor.value(read.path), self._options(read)
            except LookupError:  # the statement's own error is the better one
                continue
            if not path or not _is_guessed(str(path), options, bool(read.into)):
                continue
            for files in self._files(path, options):
                if doubts := [each.text for each in files.doubts(query) if each.stops(query)]:
                    raise AmbiguousFile(_message(files.paths, doubts, bool(read.into)))

    def _options(self, read: CsvRead) -> dict[str, Any]:
        options = {}
        for name, expression in read.options.items():
            value, name = self._surveyor.value(expression), _ALIASES.get(name, name)
            options[name] = bool(value) if name == "ignore_errors" else value
        if read.into:
            table = self._database.sql(read.into)
            plain = (str(kind) if kind.id != "enum" else "VARCHAR" for kind in table.types)
            options["columns"] = dict(zip(table.columns, plain))
        return options

    def _files(self, pattern: Any, options: dict[str, Any]) -> list[Files]:
        """The matching files, in groups that are read alike. They are kept until one changes."""
        listed = self._database.execute("FROM glob(?)", [pattern]).fetchall()
        versions = {path: version for (path,) in listed if (version := _version(path))}
        key = repr((versions, options))
        if key not in self._checked:
            alike: dict[Sniffed, list[str]] = {}
            for path in versions:
                with contextlib.suppress(*_UNREADABLE):  # the statement will say why
                    alike.setdefault(_sniff(self._side_cursor, path, options), []).append(path)
            _check_same_columns(alike, options)
            if len(self._checked) >= _KEPT:
                del self._checked[next(iter(self._checked))]
            self._checked[key] = [Files(self._side_cursor, p, options, s) for s, p in alike.items()]
        return self._checked[key]


class Files:
    """Files that DuckDB reads in one way, and the doubts about that way."""

    def __init__(
        self, side_cursor: Any, paths: list[str], given: dict[str, Any], how: Sniffed
    ) -> None:
        self.paths, self._side_cursor, self._given, self._how = paths, side_cursor, given, how
        self._columns = range(len(how.names))
        self._layout: list[Doubt] | None = None
        self._in_sample: list[Doubt] | None = None
        self._empty_in_sample: set[int] = set()
        self._is_long = False
        self._in_all: list[Doubt] = []
        self._scanned: set[int] | None = None

    def doubts(self, query: Survey) -> Iterator[Doubt]:
        """The doubts that stop this query. The layout comes first, as the values depend on it."""
        if self._layout is None:
            self._layout = [*self._of_layout()]
        if doubts := [each for each in self._layout if each.stops(query)]:
            yield doubts[0]
            return
        if self._in_sample is None:
            self._in_sample = [*self._of_sample(), *self._of_dates()]
            self._in_sample += self._of_rows(self._rows(SAMPLE_ROWS), self._columns, True)
        yield from self._in_sample
        if self._is_long and not query.only_peeks:
            names, done = self._how.names, self._scanned or set()
            used = {n for n in self._columns if _uses(query, names[n].lower())}
            columns = [n for n in sorted(used - done) if self._needs_every_row(n)]
            self._in_all += [*self._of_rows(self._rows(), columns, self._scanned is None)]
            self._scanned = done | used
            yield from self._in_all

    def _needs_every_row(self, n: int) -> bool:
        """Whether a column must be checked in every row, which costs as much as a query."""
        if self._how.types[n] == "VARCHAR" and n not in self._empty_in_sample:
            return not self._how.quote and self._may_have_quotes
        return self._how.types[n] != "DOUBLE"

    @functools.cached_property
    def _may_have_quotes(self) -> bool:
        for path in self.paths:
            if not self._is_plain(path):
                return True
            with open(path, "rb") as file:
                if any(b'"' in chunk for chunk in iter(lambda: file.read(1 << 20), b"")):
                    return True
        return False

    def _is_plain(self, path: str) -> bool:
        is_coded = self._given.keys() & {"compression", "encoding"}
        return not (is_coded or "://" in path or path.lower().endswith((".gz", ".zst")))

    def _all(self, query: str, *parameters: Any) -> list[Any]:
        return self._side_cursor.execute(query, parameters).fetchall()

    def _rows(self, limit: int = 0, **changes: Any) -> str:
        """The rows as DuckDB will split them, but as text, in the columns c0, c1 and so on."""
        how = self._how
        options = {
            **{name: value for name, value in self._given.items() if name in _OF_THE_TEXT},
            **dict(zip(how._fields, how[:6])),
            "columns": {f"c{n}": "VARCHAR" for n in self._columns},
            "auto_detect": False,
            "hive_partitioning": False,
            **changes,
        }
        listed = ", ".join(f"{name} = {literal(value)}" for name, value in options.items())
        end = f"LIMIT {limit}" if limit else ""
        return f"(SELECT *, filename FROM read_csv({literal(self.paths)}, {listed}) {end})"

    def _is_typed(self, column: int) -> bool:
        """Whether the user chose the column's type."""
        given, types = self._given, self._given.get("types") or ()
        if "columns" in given or given.get("all_varchar") or "auto_type_candidates" in given:
            return True
        if isinstance(types, dict):
            return self._how.names[column].lower() in map(str.lower, types)
        return column < len(types)

    def _of_layout(self) -> Iterator[Doubt]:
        how, given = self._how, self._given
        if how.names[0].startswith("\ufffe"):
            yield Doubt("It is in big-endian UTF-16, which DuckDB cannot read. Save it as UTF-8.")
        if "\0" in how.names[0] and "encoding" not in given:
            yield Doubt("Its text has NUL characters, as UTF-16 has. Add encoding = 'utf-16'.")
        if how.comment and "comment" not in given:
            yield Doubt(
                f"DuckDB would drop all that follows a {how.comment} on any line, rows included. "
                f"Add comment = {literal(how.comment)} if those are comments, or else comment = ''."
            )
        if how.quote == "'" and "quote" not in given:
            yield Doubt(
                "DuckDB would take its apostrophes for quotes, which removes them and can join "
                "rows. Add quote = '\"' to keep them, or quote = '''' if they are quotes."
            )
        if len(how.names) == 1 and not given.keys() & {"delim", "columns"}:
            yield from self._of_one_column()
        if "skip" not in given:
            yield from self._of_skipped_lines() if how.skip else ()
            yield from self._of_title()
        if "header" not in given:
            yield from self._of_header()

    def _lines(self, count: int) -> list[str]:
        whole = {"delim": "\x1f", "quote": "", "escape": "", "comment": "", "strict_mode": False}
        rows = self._rows(count, skip=0, header=False, columns={"line": "VARCHAR"}, **whole)
        return [line or "" for (line,) in self._all(f"SELECT line FROM {rows}")]

    def _of_one_column(self) -> Iterator[Doubt]:
        """Doubt a single column: DuckDB ignores a delimiter that splits the lines unevenly."""
        how = self._how
        lines = [line for line in self._lines(how.skip + 100)[how.skip :] if line.strip()]
        for mark in _DELIMITERS.replace(how.delim, ""):
            split = [line for line in lines if mark in line and not line.startswith('"')]
            if mark in how.names[0] or len(split) > len(lines) / 2:
                yield Doubt(
                    "Its lines differ in their number of fields, so it would be read as one "
                    f"column, {shown(how.names[0])}. Add delim = {literal(mark)}, {_RAGGED}. Add "
                    f"delim = {literal(how.delim)} if it is one column."
                )

    def _of_skipped_lines(self) -> Iterator[Doubt]:
        """Doubt skipped lines, unless they have no delimiter and a typed table follows."""
        how = self._how
        lines = [line for line in self._lines(how.skip) if not _NO_DATA.fullmatch(line)]
        is_table = how.header and {*how.types} != {"VARCHAR"}
        if lines and (not is_table or any(how.delim in s and s[0] != "#" for s in lines)):
            yield Doubt(
                f"DuckDB would drop its first {how.skip} line{'s' * (how.skip > 1)}, from "
                f"{shown(lines[0])}, since the later ones have another number of fields. Add "
                f"skip = {how.skip} if that is a title. If not, add skip = 0 and delim = "
                f"{literal(next((m for m in _DELIMITERS if m in lines[0]), ';'))}, {_RAGGED}."
            )

    def _of_title(self) -> Iterator[Doubt]:
        """Doubt a header that may be a title, whose line a spreadsheet fills with delimiters."""
        how = self._how
        if not how.header or {*how.types} != {"VARCHAR"}:
            return
        named = [name for name in how.names if not _UNNAMED.fullmatch(name)]
        has_index = named and how.names[0] not in named and len(named) == len(how.names) - 1
        is_sparse = len(named) <= len(how.names) / 2 and not has_index
        best, skip, first = (len(named), False), 0, ""
        for lines in range(how.skip + 1, how.skip + (_LONGEST_TITLE if is_sparse else 3)):
            with contextlib.suppress(*_UNREADABLE):
                other = _sniff(self._side_cursor, self.paths[0], {**self._given, "skip": lines})
                names = [name for name in other.names if not _UNNAMED.fullmatch(name)]
                is_typed = {*other.types} != {"VARCHAR"} and spellings.are_words(names)
                if other.header and (is_sparse or is_typed) and (len(names), is_typed) > best:
                    best, skip, first = (len(names), is_typed), lines, ", ".join(names)
        if skip:
            yield Doubt(
                f"DuckDB would take the line {shown(self._lines(how.skip + 1)[-1])} for its "
                f"header. Add skip = {skip} if the header is {shown(first)}, or else "
                f"skip = {how.skip}."
            )

    def _of_header(self) -> Iterator[Doubt]:
        how, has_names = self._how, self._given.keys() & {"names", "columns"}
        remedy = "Add header = true if it names the columns, or header = false if it is data."
        if not how.header and not has_names:
            if line := self._lines(how.skip + 1)[how.skip :]:
                text = f"DuckDB would take its first line, {shown(line[0])}, for data. {remedy}"
                yield Doubt(text, "names")
        elif how.header and has_names and {*how.types} == {"VARCHAR"}:
            line = "".join(self._lines(how.skip + 1)[how.skip :])
            if not any(name.lower() in line.lower() for name in how.names):
                yield Doubt(f"DuckDB would drop its first line, {shown(line)}. {remedy}")

    def _of_sample(self) -> Iterator[Doubt]:
        """Doubt the columns whose type is not what their values look like."""
        how = self._how
        kinds = ("VARCHAR", "BOOLEAN", *(["DOUBLE"] if how.delim == ";" else []))
        columns = [n for n in self._columns if how.types[n] in kinds and not self._is_typed(n)]
        if not columns:
            return
        lists = ", ".join(f"list(DISTINCT left(c{n}, 80))" for n in columns)
        (found,) = self._all(f"SELECT {lists} FROM {self._rows(SAMPLE_ROWS)}")
        for n, listed in zip(columns, found):
            name, values = how.names[n], sorted(each for each in listed or () if each is not None)
            if not values:
                self._empty_in_sample.add(n)
            elif name in values and n == 0 and how.header and "header" not in self._given:
                yield Doubt(
                    f"{shown(name)} is both the name of a column and one of its values. Add "
                    "header = false if the first line is data. If the header is repeated, add "
                    "header = true and leave those rows out with WHERE."
                )
            elif text := spellings.doubt(
                self._side_cursor, name, how.types[n], values, self._given
            ):
                yield Doubt(text, "text" if how.types[n] == "VARCHAR" else "values", name)

    def _of_dates(self) -> Iterator[Doubt]:
        """Doubt the order of day and month, unless some date fits only one order."""
        how = self._how
        for option, kind in (("dateformat", "DATE"), ("timestampformat", "TIMESTAMP")):
            guess = getattr(how, option)
            columns = [n for n in self._columns if how.types[n].startswith(kind)]
            if not guess or option in self._given or guess.startswith("%Y") or not columns:
                continue
            others = spellings.other_orders(guess)
            proof = " OR ".join(
                f"(try_strptime(c{n}, $1) IS NOT NULL AND try_strptime(c{n}, $2) IS NULL)"
                for n in columns
            )
            query = f"SELECT 1 FROM {self._rows()} WHERE {proof} LIMIT 1"
            if "%y" not in guess and self._all(query, guess, others[0]):
                continue
            listed = ", ".join(f"any_value(c{n})" for n in columns)
            (examples,) = self._all(f"SELECT {listed} FROM {self._rows(SAMPLE_ROWS)}")
            unknown = "which part is the year" if "%y" in guess else "which part is the day"
            choices = " or ".join(f"{option} = {literal(each)}" for each in (guess, *others))
            for n, example in zip(columns, examples):
                if example is not None:
                    text = f"{how.names[n]} has {shown(example)}, and nothing says {unknown}."
                    yield Doubt(f"{text} Add {choices}.", "values", how.names[n])

    def _of_rows(self, rows: str, columns: Iterable[int], with_odd: bool) -> Iterator[Doubt]:
        """Find, in one pass, values that their type would change, and rows that are no data."""
        tests = [test for n in columns for test in self._tests(n)]
        labels = [n for n in self._columns[:3] if self._how.types[n] == "VARCHAR"][:2]
        is_total = " OR ".join(_matches(f"c{n}", _TOTAL) for n in labels) or "false"
        odd = f"bool_or(c0 IS NULL OR {is_total} OR {self._is_note(3)})" if with_odd else "false"
        if not tests and not with_odd:
            return
        firsts = "".join(f", min(if({condition}, c{n}, NULL))" for n, condition, _ in tests)
        ((count, has_odd_rows, *examples),) = self._all(
            f"SELECT count(*), {odd}{firsts} FROM {rows}"
        )
        self._is_long |= count >= SAMPLE_ROWS
        for (n, _, text), example in zip(tests, examples):
            name = self._how.names[n]
            if example is not None:
                yield Doubt(f"{name} has {shown(example)}, {text}", "values", name)
        if has_odd_rows and len(self._columns) > 1:
            yield from self._of_odd_rows(rows, labels, is_total)

    def _tests(self, n: int) -> Iterator[tuple[int, str, str]]:
        name, kind = self._how.names[n], self._how.types[n]
        if kind == "VARCHAR" and not self._how.quote and "quote" not in self._given:
            in_quotes = f"starts_with(c{n}, '\"') AND ends_with(c{n}, '\"')"
            harm = "whose quotes would be kept, as the first rows have none. Add quote = '\"'."
            yield n, in_quotes, harm
        if self._is_typed(n):
            return
        for condition, harm, better in _CHANGED.get(kind, ()):
            if better != "DOUBLE" or self._given.get("thousands") != ".":
                remedy = f"Add types = {literal({name: better})}."
                yield n, condition.format(f"c{n}"), f"{harm} in a column of {kind}. {remedy}"
        if kind == "VARCHAR" and "sample_size" not in self._given and n in self._empty_in_sample:
            harm = "which would be text, as the first rows are empty there. Add sample_size = -1."
            yield n, f"regexp_full_match(c{n}, '[-+0-9.:/ ]+')", harm

    def _of_odd_rows(self, rows: str, labels: list[int], is_total: str) -> Iterator[Doubt]:
        """Doubt totals and blank rows. A total is labelled so, or not at all, and has the sum."""
        how = self._how
        is_blank = " AND ".join(f"c{n} IS NULL" for n in self._columns)
        is_subtotal = " OR ".join(_matches(f"c{n}", _SUBTOTAL) for n in labels) or "false"
        numbers = [self._number(n) for n in self._columns if how.types[n] in (*_WHOLE, "DOUBLE")]
        label = f"coalesce({', '.join(f'c{n}' for n in labels) or 'NULL'}, '')"
        query = f"""
            SELECT filename, CASE WHEN {is_blank} THEN 'blank' WHEN {is_total} THEN 'total'
                WHEN {self._is_note(len(how.names))} THEN 'note'
                WHEN {is_subtotal} THEN 'part' WHEN c0 IS NULL THEN 'bare' ELSE 'data' END,
                count(*), min({label}), [{", ".join(f"sum({each})" for each in numbers)}]
            FROM {rows} GROUP BY 1, 2"""
        found = {(path, kind): rest for path, kind, *rest in self._all(query)}
        for (_, kind), (count, word, _) in found.items():
            yield from self._of_filler(kind, count, word)
        for (path, kind), (count, word, totals) in found.items():
            others, _, sums = found.get((path, "data"), (0, "", []))
            is_single = count == 1 and others > {"total": 0, "bare": 2}.get(kind, others)
            if is_single and kind == "total" and numbers:
                above = self._sums_above(rows, path, is_total, numbers)
                totals, sums = [*totals, *totals], [*sums, *above]
            if is_single and any(map(_is_same_sum, totals, sums)):
                yield from self._of_total(word if kind == "total" else "", labels)
                return

    def _sums_above(self, rows: str, path: str, is_total: str, numbers: list[str]) -> list[Any]:
        """Add up the rows above a total, since more may have been added below it."""
        query = f"""
            WITH numbered AS (SELECT *, row_number() OVER () AS n FROM {rows} WHERE filename = ?)
            SELECT {", ".join(f"sum({each})" for each in numbers)} FROM numbered
            WHERE n < (SELECT min(n) FROM numbered WHERE {is_total}) HAVING count(*) > 1"""
        return [each for row in self._all(query, path) for each in row]

    def _of_filler(self, kind: str, count: int, word: str) -> Iterator[Doubt]:
        is_note = kind == "note" and count <= _MOST_NOTES and self._given.get("comment") != ""
        if (kind == "blank" or is_note) and self._given.get("nullstr") != "":
            what = f"the note {shown(word)}" if is_note else "rows of delimiters alone"
            yield Doubt(
                f"It has {what}, which count(*) would count. Add WHERE "
                f"{quoted(self._how.names[is_note])} IS NOT NULL, or nullstr = '' to keep them.",
                "blanks",
            )

    def _is_note(self, columns: int) -> str:
        """SQL that finds a remark, which a spreadsheet saves in the first field of an empty row."""
        empty = " AND ".join(f"c{n} IS NULL" for n in self._columns[1:columns]) or "false"
        return f"if({empty}, regexp_full_match(c0, {literal(_NOTE)}), false)"

    def _of_total(self, word: str, labels: list[int]) -> Iterator[Doubt]:
        column = labels[0] if word else 0
        if self._is_typed(column) and "columns" not in self._given:
            return
        name, kind = self._how.names[column], self._how.types[column]
        condition = f"IS DISTINCT FROM {literal(word)}" if word else "IS NOT NULL"
        keep = (
            "auto_detect = false"
            if "columns" in self._given
            else f"types = {literal({name: kind})}"
        )
        yield Doubt(
            "One row holds the total of the others, which a sum would count twice. Leave it out "
            f"with WHERE {quoted(name)} {condition}, or add {keep} to keep it.",
            "total" if word else "blanks",
            word,
        )

    def _number(self, n: int) -> str:
        text = f"replace(c{n}, {literal(self._given.get('thousands') or ' ')}, '')"
        point = literal(self._given.get("decimal_separator") or ".")
        return f"try_cast(replace({text}, {point}, '.') AS DOUBLE)"


def _sniff(side_cursor: Any, path: str, given: dict[str, Any]) -> Sniffed:
    options = (f", {k} = {literal(v)}" for k, v in given.items() if k in _OF_THE_SNIFFER)
    ((*dialect, columns),) = side_cursor.execute(
        "SELECT Delimiter, Quote, Escape, Comment, SkipRows, HasHeader, DateFormat, "
        f"TimestampFormat, Columns FROM sniff_csv(?, force_match = false{''.join(options)})",
        [path],
    ).fetchall()
    plain: list[Any] = ["" if each in (None, "(empty)", "\0") else each for each in dialect]
    return Sniffed._make([*plain, *(tuple(c[key] for c in columns) for key in ("name", "type"))])


def _is_guessed(path: str, options: dict[str, Any], is_copy: bool) -> bool:
    if str(options.get("auto_detect", True)).lower() in ("false", "0"):
        return False
    if not is_copy:
        return True
    ending = re.search(r"\.(parquet|json|jsonl|ndjson|xlsx|arrows?)(\.gz|\.zst)?$", path, re.I)
    return str(options.get("format", ending[1] if ending else "csv")).lower() == "csv"


def _version(path: str) -> Any:
    """A mark of a file's version. None for a pipe, which reads only once, or a missing file."""
    if "://" in path:
        return time.monotonic()  # it may have changed at any time
    try:
        status = os.stat(path)
    except OSError:
        return None
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return version if stat.S_ISREG(status.st_mode) and status.st_size else None


def _check_same_columns(alike: dict[Sniffed, list[str]], options: dict[str, Any]) -> None:
    if not alike or options.keys() & {"union_by_name", "names", "columns"}:
        return
    first = {name.lower() for name in next(iter(alike)).names}
    for how, paths in alike.items():
        if first < {name.lower() for name in how.names}:
            extra = next(name for name in how.names if name.lower() not in first)
            text = (
                f"Its column {extra} would be dropped, as the first file lacks it. Add "
                "union_by_name = true to keep it, or union_by_name = false."
            )
            raise AmbiguousFile(_message(paths, [text], False))


def _message(paths: list[str], doubts: Iterable[str], is_copy: bool) -> str:
    more = f", or one of {len(paths) - 1:,} files like it," if len(paths) > 1 else ""
    where = f"read_csv({literal(paths[0])}, ...)" if len(paths) == 1 else "read_csv(files, ...)"
    where = "COPY ... (name value, ...), with no = sign" if is_copy else where
    first, *others = [*dict.fromkeys(doubts)][:8]  # a report may show only an error's first line
    return "\n".join(
        [f"{paths[0]}{more} could be misread. {first}", *others, f"Options go in {where}."]
    )


def _uses(query: Survey, column: str) -> bool:
    return query.uses_every_column or column in query.named or column in query.converted


def _matches(column: str, pattern: str) -> str:
    return f"if(strlen({column}) < 40, regexp_full_match({column}, {literal(pattern)}), false)"


def _is_same_sum(total: float | None, summed: float | None) -> bool:
    return bool(total and summed and math.isclose(total, summed, rel_tol=1e-3))
