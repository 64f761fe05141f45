"""Finds the `strptime` formats in which a column of text holds dates or times."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

from .problem import Problem
from .terms import AT, Operator, Term, combine, has_type
from .text import FIND_ALL

_MONTHS = "january february march april may june july august september october november december"
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_NAMES = {
    **{name[:3]: ["%b"] for name in _MONTHS.split()},
    **{name: ["%B"] for name in _MONTHS.split()},
    **{name[:3]: ["%a"] for name in _DAYS.split()},
    **{name: ["%A"] for name in _DAYS.split()},
    "may": ["%B", "%b"],
    **{word: [word] for word in ("at", "of", "on", "the")},
    **{word: [word.upper()] for word in ("t", "z", "utc", "gmt")},
}
_CLOCK = re.compile(
    r"(?i)(?<!\d)\d\d?(?::\d\d(:\d\d([.,]\d{1,6})?)?( ?[ap]m\b)?( ?[-+]\d\d:?\d\d$)?"
    r"|(?:\.\d\d)?( ?[ap]m\b))(?![:\d])"
)
_ORDERS = {
    "Ymd": 0.0, "mdY": 0.02, "dmY": 0.04, "Ydm": 1.2, "mYd": 1.5, "dYm": 1.5,
    "mdy": 0.1, "dmy": 0.12, "ymd": 0.3, "md": 0.3, "dm": 0.32, "mY": 0.1, "Ym": 0.1, "my": 0.5,
    "m": 0.6, "Y": 0.8, "": 0.0,
}  # fmt: skip
_COMPACT = {
    1: ["%H"],
    2: ["%H"],
    3: ["%H%M"],
    4: ["%H%M"],
    6: ["%Y%m", "%y%m%d", "%m%d%y", "%d%m%y", "%H%M%S"],
    8: ["%Y%m%d", "%m%d%Y", "%d%m%Y"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
}
_USUAL_DATES = "%Y-%m-%d|%m/%d/%Y|%d/%m/%Y|%d.%m.%Y|%Y/%m/%d|%d %B %Y|%d %b %Y|%B %d, %Y|%b %d, %Y"
_USUAL_TIMES = "%H:%M|%H:%M:%S|%I:%M %p|%I:%M%p|%I:%M:%S %p|%I %p|%I%p"
_SUFFIX = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_INSIDE = [
    re.compile(pattern)
    for pattern in (
        r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?",
        r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}",
        r"\d\d?(?:st|nd|rd|th)? [A-Z][a-z]{2,8},? \d{4}",
        r"[A-Z][a-z]{2,8} \d\d?(?:st|nd|rd|th)?,? \d{4}",
        r"\d\d?:\d\d(?::\d\d)?(?: ?[AaPp][Mm]\b)?",
        r"(?<!\d)\d{8}(?!\d)",
    )
]


def _parse_any(text: str, formats: tuple[str, ...]) -> datetime:
    for pattern in formats:
        try:
            return datetime.strptime(text.strip(), pattern)
        except ValueError:
            continue
    raise ValueError(text)


_PARSE = Operator(
    "datetime.strptime({0}.strip(), {1})", lambda s, f: datetime.strptime(s.strip(), f), "when"
)
_PARSE_ANY = Operator("parse_date({0}, {1})", _parse_any, "when")
_NO_SUFFIX = Operator(
    f're.sub(r"{_SUFFIX.pattern}", "", {{0}})', lambda s: _SUFFIX.sub("", s), "plain"
)
_ON_A_DAY = Operator(
    "datetime.combine(date.min, {0})", lambda t: datetime.combine(date.min, t), "when"
)
_EPOCH = Operator(
    "datetime(1970, 1, 1) + timedelta(seconds=int({0}))",
    lambda seconds: datetime(1970, 1, 1) + timedelta(seconds=int(seconds)),
    "when",
)
_TOGETHER = {
    2: Operator('f"{{{0}}} {{{1}}}"', lambda a, b: f"{a} {b}", "written"),
    3: Operator('f"{{{0}}} {{{1}}} {{{2}}}"', lambda a, b, c: f"{a} {b} {c}", "written"),
}


@dataclass(frozen=True)
class Moment:
    """A term whose values are dates or times."""

    term: Term
    fields: frozenset[str]
    """Which of y, m, d, H, M and S were given. The others are only `strptime`'s defaults."""


def read(columns: list[Term], terms: Iterable[Term], problem: Problem, most: int) -> list[Moment]:
    """Find the cheapest dates and times that the arguments are, or contain."""
    found = [moment for column in columns for moment in _objects(column)]
    texts = itertools.islice((term for term in terms if has_type(term, str)), 40 * most)
    seen: dict[object, Moment] = {}
    for term in itertools.chain(_located(columns), texts):
        problem.deadline.check()
        for moment in _parsed(term) if term else ():
            key = (moment.term.values, moment.fields)
            if moment.term.cost < seen.setdefault(key, moment).term.cost:
                seen[key] = moment
    return sorted([*found, *seen.values()], key=lambda moment: moment.term.cost)[:most]


def _objects(column: Term) -> Iterator[Moment]:
    if has_type(column, datetime):
        yield Moment(column, frozenset("ymdHMS"))
    elif has_type(column, date):
        yield Moment(column, frozenset("ymd"))
    elif has_type(column, time) and (term := column.then(_ON_A_DAY, 0.1)):
        yield Moment(term, frozenset("HMS"))
    elif has_type(column, int, str) and all(
        re.fullmatch(r"\d{9,10}", str(v)) for v in column.values
    ):
        yield from (Moment(t, frozenset("ymdHMS")) for t in [column.then(_EPOCH, 1.2)] if t)


def _located(columns: list[Term]) -> Iterator[Term | None]:
    for column in columns:
        for pattern in _INSIDE if has_type(column, str) else ():
            if matches := column.then(FIND_ALL, 0.5, pattern):
                yield matches.then(AT, 0.3, 0)
                yield matches.then(AT, 0.4, -1)
    short = [column for column in columns if has_type(column, str, int)]
    for size, operator in _TOGETHER.items():
        for start in range(len(short) - size + 1):
            yield combine(operator, 0.6, short[start : start + size])


def _parsed(term: Term) -> Iterator[Moment]:
    if not all(0 < len(value) <= 48 for value in term.values):
        return
    if any(map(_SUFFIX.search, term.values)):
        term = term.then(_NO_SUFFIX, 0.1) or term
    options = []
    for value in term.values:
        if not (formats := _formats(value.strip())):
            return
        options.append(formats)
    shared = [pattern for pattern in options[0] if all(pattern in each for each in options)]
    # If day and month can change places, moving the digits as text is the safer reading.
    doubt = 0.7 if sum(options[0][pattern] < 0.2 for pattern in shared) > 1 else 0.0
    for pattern in shared:
        if "%B" in pattern and pattern.replace("%B", "%b") in shared:
            both = (pattern, pattern.replace("%B", "%b"))
            yield from _moment(term.then(_PARSE_ANY, 0.39 + options[0][pattern], both), both)
        else:
            cost = 0.4 + options[0][pattern] + doubt
            yield from _moment(term.then(_PARSE, cost, pattern), [pattern])
    if not shared and term.cost < 1.5:
        yield from _mixed(term, options)


def _mixed(term: Term, options: list[dict[str, float]]) -> Iterator[Moment]:
    """Parse a column that mixes formats. Common formats that no example shows are added."""
    for first in ("%m", "%d"):
        chosen = [
            min(each, key=lambda f, each=each, first=first: each[f] - 0.05 * f.startswith(first))
            for each in options
        ]
        if max(each[pattern] for each, pattern in zip(options, chosen, strict=True)) > 0.5:
            continue
        twins = [f.replace(a, b) for f in chosen for a, b in (("%b", "%B"), ("%B", "%b"))]
        usual = (_USUAL_DATES if "%d" in chosen[0] else _USUAL_TIMES).split("|")
        usual.sort(key=lambda pattern, first=first: not pattern.startswith(first))
        formats = tuple(dict.fromkeys([*chosen, *twins, *usual]))
        yield from _moment(term.then(_PARSE_ANY, 0.9 + 0.02 * (first == "%d"), formats), chosen)


def _moment(term: Term | None, formats: Iterable[str]) -> Iterator[Moment]:
    if term:
        same = str.maketrans("YbBI", "ymmH")
        given = [{code.translate(same) for code in re.findall(r"%(\w)", f)} for f in formats]
        fields = set.intersection(*given)
        yield Moment(term, frozenset(fields | ({"M", "S"} if "H" in fields else set())))


def _formats(text: str) -> dict[str, float]:
    """Each format that reads this text, with a surcharge for how unusual it is."""
    if "%" in text or not text.isascii():
        return {}
    found = dict(_layouts(text))
    if text.isdigit():
        found |= {
            f: (0.2 if len(text) > 2 else 0.9) + 0.02 * n
            for n, f in enumerate(_COMPACT.get(len(text), ()))
        }
    return {pattern: cost for pattern, cost in found.items() if _reads(text, pattern)}


def _reads(text: str, pattern: str) -> bool:
    try:
        return 1000 <= datetime.strptime(text, pattern).year <= (2200 if text.isdigit() else 9999)
    except (ValueError, re.error):
        return False


def _clock(match: re.Match[str]) -> str:
    seconds, fraction, half, zone, only_half = match.groups()
    half = half or only_half
    minutes = ":%M" if ":" in match[0] else ".%M" if "." in match[0] else ""
    parts = [
        "%I" if half else "%H",
        minutes,
        ":%S" if seconds else "",
        f"{fraction[0]}%f" if fraction else "",
        f"{half[:-2]}%p" if half else "",
        " " * zone.startswith(" ") + "%z" if zone else "",
    ]
    return "".join(parts)


def _layouts(text: str) -> Iterator[tuple[str, float]]:
    choices = []
    for token in re.findall(r"%\w|\d+|[A-Za-z]+|.", _CLOCK.sub(_clock, text, count=1)):
        if token.isdigit():
            choices.append({1: ["%m", "%d"], 2: ["%m", "%d", "%y"], 4: ["%Y"]}.get(len(token), []))
        else:
            choices.append(_NAMES.get(token.lower(), []) if token.isalpha() else [token])
    if sum(len(each) > 1 for each in choices) > 4:
        return
    for layout in itertools.product(*choices):
        pattern = "".join(layout)
        order = "".join(re.findall(r"%([YymdbB])", pattern)).replace("b", "m").replace("B", "m")
        if order in _ORDERS and re.search("%[YmbBHI]", pattern):
            named = "%b" in pattern.lower()
            dotted = 0.03 if "." in pattern and order.startswith("m") else 0.0
            yield pattern, _ORDERS[order] * (0.4 if named else 1.0) + dotted
