"""Tells when a CSV column holds numbers or dates in a spelling that DuckDB did not recognise.

As text they would sort and compare wrongly, with no error: '9' comes after '100'.
"""

from __future__ import annotations

import re
from typing import Any

from .quoting import literal

_MISSING = re.compile(r"\W*|n\W?a\W?|nan|null|none|nil|missing|unknown|#.*|\\n|<na>", re.IGNORECASE)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]\d+)?")
_CODE = re.compile(r"0\d+|\+\d{7,}")  # such as a postcode or a telephone number
_DECORATION = re.compile(r"^[-+(\u2212]?\s*[$€£¥₹]?\s*-?|\s*[$€£¥₹%]?[-)]?$")
_SEPARATORS = [  # of thousands and of decimals
    ("", ","),
    *((mark, ".") for mark in ",' \xa0\u202f\u2019"),
    *((mark, ",") for mark in ". \xa0\u202f"),
]
_DATE = re.compile(
    r"(\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|\d{4}[-/.]\d\d?[-/.]\d|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d\d?,? \d{4})([ T]\d\d?:[\d:.]+( ?[AP]M)?)?"
)
_DAYS = [
    *(mark.join(order) for mark in "/-." for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
    *(mark.join(("%Y", "%m", "%d")) for mark in "/-."),
    *(mark.join(("%d", name, "%Y")) for mark in "- " for name in ("%b", "%B")),
    *(f"{name} %d{comma} %Y" for name in ("%b", "%B") for comma in (",", "")),
]
_TIMES = ["", " %H:%M", " %H:%M:%S", "T%H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DATES_TRIED = 500


def doubt(side_cursor: Any, name: str, kind: str, values: list[str], given: dict[str, Any]) -> str:
    """The cause and the remedy, or nothing. `values` are the column's distinct texts."""
    keep = f"types = {literal({name: 'VARCHAR'})}"
    if kind == "BOOLEAN":
        if values in (["F"], ["f"], ["T"], ["t"], ["NO"]):
            return (
                f"{name} has only {shown(values[0])}, which would become true or false. Add {keep} "
                f"to keep it, or types = {literal({name: 'BOOLEAN'})}."
            )
    elif kind == "DOUBLE":
        is_open = not given.keys() & {"thousands", "decimal_separator"}
        if is_open and all(map(_pattern(".", "").fullmatch, values)):
            return (
                f"{name} has {shown(max(values, key=len))}, whose point could mark thousands. Add "
                "thousands = '.', decimal_separator = ',' if it does, or decimal_separator = '.'."
            )
    elif found := _as_text(side_cursor, name, values, given):
        return f"{name} would be text, since it has {found} To keep it as text, add {keep}."
    elif all(each.startswith(" ") for each in values) and any(map(str.strip, values)):
        return (
            f"{name} has a space before each value, as in {shown(values[-1])}, so a comparison "
            f"would miss. Use trim(), or add {keep} to keep the spaces."
        )
    return ""


def other_orders(guess: str) -> list[str]:
    """The formats that differ from this one only in the order of day, month and year."""
    year = "%y" if "%y" in guess else "%Y"
    orders = [("%d", "%m", year), ("%m", "%d", year), *[(year, "%m", "%d")] * (year == "%y")]
    shape = re.sub("%[dmyY]", "{}", guess)
    return [each for order in orders if (each := shape.format(*order)) != guess]


def are_words(cells: list[str]) -> bool:
    """Whether the cells are words, rather than numbers or marks for a missing value."""
    return all(each[0].isalpha() and not _MISSING.fullmatch(each) for each in cells)


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:59] + "…")


def _odd_values(name: str, values: list[str], given: dict[str, Any]) -> list[str]:
    """The words, and a number that was typed wrongly if it is the only one."""
    words = [each for each in values if _MISSING.fullmatch(each) or not re.search(r"\d", each)]
    others = [each for each in {*values} - {*words} if not _PLAIN.fullmatch(each.strip())]
    if len(others) != 1 or len(values) < 4 or len(others[0]) < 3:  # 3+ ends a scale
        return words
    return words + others if _of_numbers(name, others, given) is None else words


def _as_text(side_cursor: Any, name: str, values: list[str], given: dict[str, Any]) -> str:
    words = _odd_values(name, values, given)
    strange = [each for each in words if not _MISSING.fullmatch(each.strip())]
    if len(strange) > 1 or len(values) - len(words) <= len(strange):
        return ""
    rest = [each.strip() for each in sorted({*values} - {*words})]
    if any(map(_CODE.fullmatch, rest)):
        return ""
    spelling = _of_numbers(name, rest, given)
    if spelling is None:
        spelling = _of_dates(side_cursor, rest)
    if spelling is None or not words:
        return spelling or ""
    remedy = f"Add nullstr = {literal(['', *words[:12]])} if that stands for no value"
    if strange:
        remedy += "; skip and header say where a table starts, and WHERE leaves out a row"
    return f"{shown((strange or words)[0])} beside {shown(rest[0])}. {remedy}."


def _pattern(thousands: str, point: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}})+)" if thousands else r"\d+"
    return re.compile(rf"[-+]?{whole}" + (rf"({re.escape(point)}\d+)?" if point else ""))


def _of_numbers(name: str, values: list[str], given: dict[str, Any]) -> str | None:
    """Advice on the numbers' spelling. None if they are no numbers, and empty if all is well."""
    mark, point = given.get("thousands") or "", given.get("decimal_separator") or "."
    usual = _PLAIN if (mark, point) == ("", ".") else _pattern(mark, point)
    if all(map(usual.fullmatch, values)):
        signed = [each for each in values if each[0] == "+"]
        return f"{shown(signed[0])}. Add types = {literal({name: 'DOUBLE'})}." if signed else ""
    example = shown(next(each for each in values if not usual.fullmatch(each)))
    fitting = [pair for pair in _SEPARATORS if all(map(_pattern(*pair).fullmatch, values))]
    if fitting and len(fitting[0][0].encode()) < 2:  # DuckDB takes a separator of one byte
        return f"{example}. Add {_choices(fitting, any(',' in each for each in values))}."
    bare = [_DECORATION.sub("", each) for each in values]
    patterns = (_PLAIN, *(_pattern(*pair) for pair in _SEPARATORS))
    if any(all(map(pattern.fullmatch, bare)) for pattern in patterns):
        return f"{example}. Remove the signs with replace() and cast the result."
    return None


def _choices(fitting: list[tuple[str, str]], has_commas: bool) -> str:
    """The options that would read the numbers. The comma of 1,200 can be either separator."""
    by_point = {pair[1]: _options(*pair) for pair in reversed(fitting)}
    return " or else ".join(by_point.values()) if has_commas else _options(*fitting[0])


def _options(thousands: str, point: str) -> str:
    options = [f"thousands = {literal(thousands)}"] * bool(thousands)
    return ", ".join(options + [f"decimal_separator = {literal(point)}"] * (point != "."))


def _of_dates(side_cursor: Any, values: list[str]) -> str | None:
    """As `_of_numbers`, for dates and times."""
    if not all(map(_DATE.fullmatch, values)):
        return None
    values = values[:: len(values) // _DATES_TRIED + 1]
    if all(re.match(r"\d{4}-\d\d-\d\d", each) for each in values):
        return ""
    has_century = all(re.search(r"\d{4}", each) for each in values)
    days = _DAYS if has_century else [each.replace("%Y", "%y") for each in _DAYS]
    formats = [day + time for day in days for time in _TIMES]
    tests = ", ".join(f"try_strptime(v, {literal(each)}) IS NOT NULL" for each in formats)
    rows = side_cursor.execute(
        f"SELECT {tests} FROM unnest(?::VARCHAR[]) t(v)", [values]
    ).fetchall()
    if not all(map(any, rows)):
        return None
    if not (fitting := [each for each, fits in zip(formats, zip(*rows)) if all(fits)]):
        return (
            f"dates in several formats, such as {shown(values[0])} and {shown(values[-1])}. "
            "Convert them with strptime() and a list of formats."
        )
    option = "timestampformat" if "%M" in fitting[0] else "dateformat"
    choices = " or ".join(f"{option} = {literal(each)}" for each in fitting[:3])
    return f"{shown(values[0])}. Add {choices}."
