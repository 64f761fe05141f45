"""The grammar over dates and times: shifting them, their parts, and the time between two."""

import calendar
import itertools
import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from .arithmetic import ORDINAL
from .date_reading import Moment
from .problem import Problem
from .terms import FORMAT, Operator, Term, combine, has_type
from .text import LOWER, UPPER, Terms


def _shift(unit: str, sign: int) -> Operator:
    return Operator(
        f"{{0}} {'+' if sign > 0 else '-'} timedelta({unit}={{1}})",
        lambda when, count: when + sign * timedelta(**{unit: count}),
        "later" if sign > 0 else "earlier",
    )


def _add_months(when: datetime, months: int) -> datetime:
    year, month = divmod(when.year * 12 + when.month - 1 + months, 12)
    day = min(when.day, calendar.monthrange(year, month + 1)[1])
    return when.replace(year=year, month=month + 1, day=day)


_LATER = {unit: _shift(unit, 1) for unit in ("days", "hours", "minutes")}
_EARLIER = {unit: _shift(unit, -1) for unit in ("days", "hours", "minutes")}
_MONTHS_LATER = Operator("add_months({0}, {1})", _add_months, "later")
_WINDOW = Operator(
    "{0} - ({0} - datetime.min) % timedelta(minutes={1})",
    lambda when, size: when - (when - datetime.min) % timedelta(minutes=size),
    "start",
)
_WINDOW_END = Operator(
    "{0} + (datetime.min - {0}) % timedelta(minutes={1})",
    lambda when, size: when + (datetime.min - when) % timedelta(minutes=size),
    "end",
)
_END = Operator(_LATER["minutes"].source, _LATER["minutes"].run, "end")
_MONDAY = Operator(
    "{0} - timedelta(days={0}.weekday())", lambda d: d - timedelta(d.weekday()), "monday"
)
_SUNDAY = Operator(
    "{0} - timedelta(days={0}.isoweekday() % 7)",
    lambda d: d - timedelta(d.isoweekday() % 7),
    "sunday",
)
_MONTH_END = Operator(
    "{0}.replace(day=calendar.monthrange({0}.year, {0}.month)[1])",
    lambda when: when.replace(day=calendar.monthrange(when.year, when.month)[1]),
    "month_end",
)
_MONTH_START = Operator("{0}.replace(day=1)", lambda when: when.replace(day=1), "month_start")
_DAY = Operator("{0}.day", lambda when: when.day, "day")
_NUMBERS = (
    ("y", Operator("{0}.year", lambda when: when.year, "year"), 0.2),
    ("m", Operator("{0}.month", lambda when: when.month, "month"), 0.2),
    ("d", _DAY, 0.2),
    ("H", Operator("{0}.hour", lambda when: when.hour, "hour"), 0.2),
    ("H", Operator("{0}.hour % 12 or 12", lambda when: when.hour % 12 or 12, "hour"), 0.21),
    ("M", Operator("{0}.minute", lambda when: when.minute, "minute"), 0.7),
    ("S", Operator("{0}.second", lambda when: when.second, "second"), 0.7),
    ("m", Operator("({0}.month + 2) // 3", lambda when: (when.month + 2) // 3, "quarter"), 0.45),
    ("m", Operator("({0}.month + 5) // 6", lambda when: (when.month + 5) // 6, "half"), 0.9),
    ("ymd", Operator("{0}.isocalendar()[1]", lambda when: when.isocalendar()[1], "week"), 0.7),
    ("ymd", Operator("{0}.isoweekday()", lambda when: when.isoweekday(), "weekday"), 0.8),
    ("ymd", Operator("{0}.weekday()", lambda when: when.weekday(), "weekday"), 0.9),
    ("ymd", Operator("{0}.timetuple().tm_yday", lambda when: when.timetuple().tm_yday, "day"), 0.7),
    ("H", Operator("{0}.hour * 60 + {0}.minute", lambda t: t.hour * 60 + t.minute, "minutes"), 0.7),
)
_CODES = {
    "%Y": ("y", 0.25), "%y": ("y", 0.35), "%m": ("m", 0.3), "%B": ("m", 0.3), "%b": ("m", 0.31),
    "%d": ("d", 0.3), "%A": ("ymd", 0.35), "%a": ("ymd", 0.36), "%H": ("H", 0.27),
    "%I": ("H", 0.38), "%M": ("M", 0.25), "%S": ("S", 0.3), "%p": ("H", 0.1), "%j": ("ymd", 0.85),
    "%V": ("ymd", 0.8), "%f": ("f", 0.4), "%Y-%m-%d": ("ymd", 0.6), "%H:%M": ("H", 0.6),
    "%H:%M:%S": ("H", 0.8),
}  # fmt: skip
_GAPS = (
    ("d", "({1} - {0}).days", lambda a, b: (b - a).days, 0.5),
    ("d", "abs(({1} - {0}).days)", lambda a, b: abs((b - a).days), 0.7),
    ("H", "({1} - {0}) // timedelta(minutes=1)", lambda a, b: (b - a) // timedelta(minutes=1), 0.6),
    ("H", "({1} - {0}).seconds // 60", lambda a, b: (b - a).seconds // 60, 0.65),
    ("H", "({1} - {0}) // timedelta(seconds=1)", lambda a, b: (b - a) // timedelta(seconds=1), 0.7),
    (
        "y",
        "{1}.year - {0}.year - (({1}.month, {1}.day) < ({0}.month, {0}.day))",
        lambda a, b: b.year - a.year - ((b.month, b.day) < (a.month, a.day)),
        0.7,
    ),
    ("y", "{1}.year - {0}.year", lambda a, b: b.year - a.year, 0.75),
    (
        "y",
        "({1}.year - {0}.year) * 12 + {1}.month - {0}.month",
        lambda a, b: (b.year - a.year) * 12 + b.month - a.month,
        0.9,
    ),
)
_OBJECTS = (
    Operator("{0}.date()", lambda when: when.date(), "day"),
    Operator("{0}.time()", lambda when: when.time(), "clock"),
)
_EXTREMES = (Operator("min({0}, {1})", min, "earlier"), Operator("max({0}, {1})", max, "later"))


def numbers(moments: list[Moment]) -> Terms:
    """Yield the parts of each date as numbers, and the time between each two dates."""
    for one, other in itertools.permutations(moments[:4], 2):
        if one.fields == other.fields and one.term.parts[:1] != (other.term.parts[:1] or None):
            for needs, source, run, cost in _GAPS:
                if needs in one.fields:
                    yield combine(Operator(source, run, "elapsed"), cost, (one.term, other.term))
    for moment in moments[:3]:
        for needs, operator, cost in _NUMBERS:
            if moment.fields.issuperset(needs):
                yield moment.term.then(operator, cost + 0.5)


def moved(moments: list[Moment], amounts: list[Term], problem: Problem) -> Iterator[Moment]:
    """Yield each date unchanged, and the first few also rounded or shifted."""
    yield from moments
    for moment in moments[:3]:
        terms: list[Term | None] = []
        if "H" in moment.fields:
            terms += _times(moment.term)
        if moment.fields.issuperset("md"):
            terms += _days(moment.term)
        for amount in amounts:
            for shift in (*_LATER.values(), *_EARLIER.values(), _MONTHS_LATER):
                terms.append(combine(shift, 0.7, (moment.term, amount)))
        for other in moments[:3]:
            if other is not moment and other.fields == moment.fields:
                terms += [combine(pick, 1.0, (moment.term, other.term)) for pick in _EXTREMES]
        for term in filter(None, terms):
            if term.values != moment.term.values and _shows_change(term, moment.term, problem):
                yield Moment(term, moment.fields)


def _shows_change(new: Term, old: Term, problem: Problem) -> bool:
    """Whether the results show the part of the date that a shift has changed."""
    for after, before, output in zip(new.values, old.values, problem.outputs, strict=True):
        if isinstance(after, datetime) and after.time() != before.time():
            hour = f"(?<!\\d)0?({after.hour}|{after.hour % 12 or 12})"
            wanted = hour + (rf"\D?{after:%M}" if after.minute else r"(00)?(?!\d)")
        else:
            wanted = f"{after.day}|{after:%a}" if after.day != before.day else ""
        if not re.search(wanted, output):
            return False
    return True


def objects(moment: Moment) -> Terms:
    yield moment.term
    yield from (moment.term.then(operator, 0.1) for operator in _OBJECTS)


def written(moment: Moment, problem: Problem, no_zero_cost: float) -> Iterator[Term]:
    """Yield the parts of the date as text, if they appear in every result."""
    for term in filter(None, _texts(moment, no_zero_cost)):
        if problem.shows(term.values):
            yield term
        elif term.values[0][-1].isalpha():
            cased = (term.then(case, 0.2) for case in (UPPER, LOWER))
            yield from (each for each in cased if each and problem.shows(each.values))


def cost_of_no_zero(problem: Problem) -> float:
    """The cost of writing 5 for 05, judged from the other numbers or else from the layout."""
    shown = "\n".join(problem.outputs)
    if re.search(r"(?<![\d:])0\d(?!\d)", shown):
        return 0.2
    if re.search(r"(?<![\dQ])\d(?!\d)", shown) or re.search(r"[A-Za-z],? \d|\d [A-Za-z]", shown):
        return 0.02
    return 0.2


def _texts(moment: Moment, no_zero_cost: float) -> Terms:
    when = moment.term
    for code, (needs, cost) in _CODES.items():
        if moment.fields.issuperset(needs):
            yield when.then(FORMAT, cost, code)
    for needs, operator, cost in _NUMBERS[1:]:
        if moment.fields.issuperset(needs) and (number := when.then(operator, cost)):
            yield number.then(FORMAT, no_zero_cost, "")
            if operator is _DAY or operator.name == "quarter":
                yield number.then(ORDINAL, 0.1)


def _times(when: Term) -> Terms:
    if not has_type(when, datetime):
        return
    for rank, size in enumerate((30, 15, 60, 10, 5, 20, 120, 180, 240, 360, 1)):
        cost = 0.6 + 0.03 * rank
        if start := when.then(_WINDOW, cost, size):
            yield start
            yield start.then(_END, 0.3, size)
            yield start.then(_END, 0.5, size - 1)
            yield start.then(_EARLIER["minutes"], 1.0, size)
            yield start.then(_END, 1.0, size * 2)
        yield when.then(_WINDOW_END, cost + 0.35, size)
        if halfway := when.then(_LATER["minutes"], 0.2, size / 2 if size % 2 else size // 2):
            yield halfway.then(_WINDOW, cost, size)
    for shifts in (_LATER, _EARLIER):
        yield from (when.then(shifts["hours"], 1.3 + n / 50, n) for n in range(1, 13))
        yield from (when.then(shifts["minutes"], 1.4, n) for n in (5, 10, 15, 20, 30, 45, 90, 330))


def _days(when: Term) -> Terms:
    yield when.then(_MONTH_END, 0.9)
    yield when.then(_MONTH_START, 1.2)
    for start in filter(None, (when.then(_MONDAY, 0.9), when.then(_SUNDAY, 1.0))):
        yield start
        yield from (start.then(_LATER["days"], 0.5, days) for days in (4, 6, 7))
    for days in (*range(1, 16), 21, 28, 30, 45, 60, 90, 100, 120, 180, 365):
        cost = 0.9 if days in (1, 7, 30) else 1.3
        yield when.then(_LATER["days"], cost, days)
        yield when.then(_EARLIER["days"], cost + 0.1, days)
    yield from (when.then(_MONTHS_LATER, 1.3, months) for months in (1, 2, 3, 6, 12, -1, -12))
