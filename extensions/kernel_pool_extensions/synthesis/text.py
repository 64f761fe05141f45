"""The grammar over text: the ways to cut, clean and tokenise one string."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from urllib.parse import quote, unquote

from .problem import Problem
from .terms import LENGTH, SLICE, Operator, Term, combine, has_type, literal

Terms = Iterator[Term | None]


def _unaccented(text: str) -> str:
    return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()


def _repeated(text: str, times: int) -> str:
    if len(text) * times > 20_000:
        raise OverflowError("the text is too long to build")
    return text * times


WORDS = Operator("{0}.split()", str.split, "words")
SPLIT = Operator("{0}.split({1})", str.split, "parts")
FIND_ALL = Operator("re.findall({1}, {0})", lambda text, pattern: pattern.findall(text), "matches")
REPLACE = Operator("{0}.replace({1}, {2})", str.replace, "cleaned")
COUNT = Operator("{0}.count({1})", lambda items, item: items.count(item), "count")
STRIP = Operator("{0}.strip()", str.strip)
UPPER = Operator("{0}.upper()", str.upper)
LOWER = Operator("{0}.lower()", str.lower)
TITLE = Operator("{0}.title()", str.title)
CAPITALIZE = Operator("{0}.capitalize()", str.capitalize)
_SUB = Operator("re.sub({1}, {2}, {0})", lambda text, old, new: old.sub(new, text), "cleaned")
_AFTER_FIRST = Operator("{0}.split({1}, 1)[-1]", lambda text, at: text.split(at, 1)[-1], "rest")
_AFTER = Operator("{0}.partition({1})[2]", lambda text, at: text.partition(at)[2], "rest")
_BEFORE = Operator("{0}.partition({1})[0]", lambda text, at: text.partition(at)[0], "head")
_BEFORE_LAST = Operator("{0}.rsplit({1}, 1)[0]", lambda text, at: text.rsplit(at, 1)[0], "head")
_REPLACE_FIRST = Operator("{0}.replace({1}, {2}, 1)", lambda s, a, b: s.replace(a, b, 1), "cleaned")
_TRIM = Operator("{0}.strip({1})", str.strip)
_TRIM_LEFT = Operator("{0}.lstrip({1})", str.lstrip)
_TRIM_RIGHT = Operator("{0}.rstrip({1})", str.rstrip)
_NO_PREFIX = Operator("{0}.removeprefix({1})", str.removeprefix)
_NO_SUFFIX = Operator("{0}.removesuffix({1})", str.removesuffix)
_SQUEEZE = Operator('" ".join({0}.split())', lambda text: " ".join(text.split()), "cleaned")
MASK = Operator("{1} * len({0})", lambda text, filler: filler * len(text), "mask")
_FIND = Operator("{0}.find({1})", str.find, "position")
_CHARACTERS = Operator("list({0})", list, "characters")
_REPEAT = Operator("{0} * {1}", _repeated, "repeated")
_UNACCENT = Operator(
    'unicodedata.normalize("NFKD", {0}).encode("ascii", "ignore").decode()', _unaccented, "plain"
)
_WHOLE = (
    (_UNACCENT, 1.2),
    (Operator("{0}.swapcase()", str.swapcase), 1.3),
    (Operator("unquote({0})", unquote), 1.0),
    (Operator("quote({0})", quote), 1.6),
    (_CHARACTERS, 1.4),
)

DECIMAL = re.compile(r"-?\d*\.\d+")
DIGITS = re.compile(r"\d+")
_TOKENS = [
    (re.compile(pattern), cost, Operator(FIND_ALL.source, FIND_ALL.run, name))
    for pattern, cost, name in (
        (r"\d+", 0.72, "numbers"),
        (r"\d+(?:\.\d+)?", 0.78, "numbers"),
        (r"-?\d+(?:,\d{3})*(?:\.\d+)?", 0.8, "numbers"),
        (r"[^\W\d_]+", 1.15, "words"),
        (r"\w+", 1.2, "words"),
        (r"[^\W_]+", 1.22, "words"),
        (r"[\w'-]+", 1.25, "words"),
        (r"[A-Z]", 1.2, "capitals"),
        (r"[A-Z]+", 1.22, "capitals"),
        (r"\b[A-Z]{2,}\b", 1.08, "codes"),
        (r"\b[A-Z]{2}\b", 1.1, "codes"),
        (r"[A-Z][a-z]+", 1.3, "words"),
        (r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", 1.35, "words"),
        (r"[a-z]+", 1.4, "words"),
        (r"[A-Z][\w'-]+(?: [A-Z][\w'-]+)*", 1.7, "names"),
        (r"[^\W\d_]+(?: [^\W\d_]+)*", 1.9, "phrases"),
        (r"\D+", 1.3, "parts"),
        (r"\S*\d\S*", 1.25, "codes"),
        (r"\b[A-Z0-9]{2,}\b", 1.3, "codes"),
        (r"\d", 1.3, "digits"),
        (r"\b\d{4}\b", 1.05, "numbers"),
        (r"\b\d{5}\b", 1.05, "numbers"),
        (r"\d{3,}", 1.4, "numbers"),
        (r"\d+(?:\.\d+)+", 1.0, "numbers"),
        (r"\d+(?:[-/:.]\d+)+", 1.15, "codes"),
        (r"[$€£]\d+(?:,\d{3})*(?:\.\d+)?", 1.0, "prices"),
        (r"(\d+(?:\.\d+)?) ?%", 0.9, "percentages"),
        (r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+", 0.6, "addresses"),
        (r"https?://\S+", 0.7, "links"),
        (r"://([^/:?#\s]+)", 0.8, "hosts"),
        (r"^(?:\w+://)?(?:www\.)?([\w-]+\.[\w.-]+)", 1.2, "hosts"),
        (r"#\w+", 0.9, "tags"),
        (r"@\w+", 1.1, "mentions"),
        (r"\(([^()]*)\)", 0.6, "fields"),
        (r"\[([^\[\]]*)\]", 0.6, "fields"),
        (r"<([^<>]*)>", 0.6, "fields"),
        (r"\{([^{}]*)\}", 0.6, "fields"),
        (r'"([^"]*)"', 0.6, "fields"),
        (r"'([^']*)'", 0.8, "fields"),
    )
]
_REMOVALS = [
    (re.compile(pattern), cost)
    for pattern, cost in (
        (r"\D", 0.95),
        (r"\d", 1.1),
        (r"[^\d.]", 1.3),
        (r"[^\d.-]", 1.28),
        (r"[\W_]", 1.2),
        (r"[^\w\s]", 1.2),
        (r"[\W\d_]", 1.3),
        (r"[A-Za-z]", 1.4),
        (r"\s*\([^)]*\)", 1.2),
        (r"\s*\[[^\]]*\]", 1.3),
        (r"<[^>]*>", 1.1),
        (r"^[\W\d_]+", 1.4),
        (r"[\W\d_]+$", 1.4),
        (r"^\W+|\W+$", 1.4),
        (r"\s*\d+$", 1.3),
        (r"^\d+\s*", 1.3),
        (r"^0+(?=\d)", 0.9),
        (r"[aeiouAEIOU]", 1.6),
    )
]
_GAPS = [(re.compile(r"[\W_]+"), 1.45), (re.compile(r"\s+"), 1.1)]
_CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z\d])(?=[A-Z])")
_DIGIT = re.compile(r"\d")
_PUNCTUATION = re.compile(r"[\W_]+")
_FILE = re.compile(r".*\.(?!com$|org$|net$|edu$)[a-z][a-z0-9]{1,3}")


def delimiters(values: tuple[str, ...]) -> list[tuple[str, float]]:
    """The punctuation in these texts, each with a surcharge if only some of them have it."""
    seen: Counter[str] = Counter()
    for value in values:
        runs = dict.fromkeys(_PUNCTUATION.findall(value))
        seen.update(list(dict.fromkeys([*(r for r in runs if len(r) <= 4), *"".join(runs)])))
    return [
        (mark, 0.0 if count == len(values) else 0.3 if len(mark) == 1 else 0.45)
        for mark, count in seen.most_common(20)
    ]


def grow(term: Term, problem: Problem) -> Terms:
    """Yield every term that applies one more operator to this text."""
    marks = delimiters(term.values)
    yield from _cuts(term, marks)
    yield from _keyword_cuts(term, problem)
    yield from _tokens(term, problem)
    yield from _cleanings(term, marks, problem)
    yield from _substitutions(term, problem)
    yield from _slices(term)
    yield term.then(LENGTH, 0.8)
    if not problem.textual:
        yield from (term.then(case, 0.6) for case in (LOWER, UPPER))
    if term.cost < 0.7:
        yield from (term.then(operator, cost) for operator, cost in _WHOLE)
        for mark, _ in marks:
            yield term.then(COUNT, 1.4, mark)
            yield term.then(_FIND, 1.7, mark)


def pair(term: Term, other: Term, columns: list[Term]) -> Terms:
    """Yield terms that apply another argument to this one, as an index or a separator."""
    if has_type(other, int):
        for source, run in (
            ("{0}[:{1}]", lambda text, n: text[:n]),
            ("{0}[{1}:]", lambda text, n: text[n:]),
            ("{0}[-{1}:]", lambda text, n: text[-n:]),
            ("{0}[:-{1}]", lambda text, n: text[:-n]),
            ("{0}[{1}]", lambda text, n: text[n]),
            ("{0}[{1} - 1]", lambda text, n: text[n - 1]),
        ):
            yield combine(Operator(source, run), 1.0, (term, other))
        if has_type(term, str):
            yield combine(_REPEAT, 1.2, (term, other))
    elif has_type(term, list):
        yield combine(COUNT, 1.0, (term, other))
        yield combine(Operator("{1}.join({0})", lambda a, b: b.join(a)), 0.8, (term, other))
        yield combine(Operator("{0}.index({1})", list.index, "position"), 1.0, (term, other))
    elif has_type(other, str) and any(map(str.__contains__, term.values, other.values)):
        yield combine(REPLACE, 0.8, (term, other), "")
        for operator in (SPLIT, COUNT, _FIND, _AFTER):
            yield combine(operator, 0.8, (term, other))
        for third in columns:
            if has_type(third, str) and max(map(len, third.values)) <= 100:
                yield combine(REPLACE, 0.8, (term, other, third))


def _cuts(term: Term, marks: list[tuple[str, float]]) -> Terms:
    for mark, extra in marks:
        # A longer delimiter is the safer one, and a space is the likeliest to be inside a field.
        extra += 0.04 if mark == " " else -0.02 * len(mark)
        yield term.then(WORDS, 0.55 + extra) if mark == " " else None
        yield term.then(SPLIT, 0.6 + extra, mark)
        yield term.then(_AFTER_FIRST, 1.2 + extra, mark)
        yield term.then(_AFTER, 1.3 + extra / 3, mark)
        extension = mark == "." and all(map(_FILE.fullmatch, term.values))
        yield term.then(_BEFORE_LAST, (0.95 if extension else 1.2) + extra, mark)


def _keyword_cuts(term: Term, problem: Problem) -> Terms:
    for word in problem.keywords:
        found = sum(word in value for value in term.values)
        if found < 2:
            continue
        extra = (0.3 if found < problem.count else 0.0) - 0.01 * sum(not c.isalpha() for c in word)
        yield term.then(_AFTER, 1.35 + extra, word)
        yield term.then(_BEFORE, 1.4 + extra, word)
        yield term.then(_NO_PREFIX, 1.25 + extra / 3, word)
        yield term.then(_NO_SUFFIX, 1.25 + extra / 3, word)
        yield term.then(REPLACE, 1.5 + extra, word, "")
        if term.cost == 0 and word[0] == " " and word[-1].isalpha():
            pattern = re.compile(rf"(\S+) {re.escape(word[1:])}")
            yield term.then(FIND_ALL, 1.3 + extra, pattern)
        elif term.cost == 0 and word.isalpha():
            yield term.then(FIND_ALL, 1.3 + extra, re.compile(rf"(\d+(?:\.\d+)?) ?{word}"))


def _tokens(term: Term, problem: Problem) -> Terms:
    joined = "\n".join(term.values)
    # In a phone number or a date, the groups of digits outlast a change of punctuation.
    grouped = all(re.fullmatch(r"\W*\d+(\W+\d+){2,}", value) for value in term.values)
    for pattern, cost, operator in _TOKENS:
        if pattern.search(joined):
            yield term.then(operator, 0.5 if grouped and pattern == DIGITS else cost, pattern)
    if term.cost == 0:
        for index, pattern in enumerate(problem.shapes):
            yield term.then(FIND_ALL, 1.2 - 0.05 * index, pattern)


def _cleanings(term: Term, marks: list[tuple[str, float]], problem: Problem) -> Terms:
    yield term.then(STRIP, 0.3)
    yield term.then(_SQUEEZE, 0.7)
    edges = "".join(value[:1] + value[-1:] for value in term.values)
    for mark, extra in marks:
        yield term.then(REPLACE, (0.9 if mark == "," else 1.0) + extra / 2, mark, "")
        if len(mark) == 1 and mark in edges:
            yield term.then(_TRIM, 0.9, mark)
            yield term.then(_TRIM_LEFT, 0.95, mark)
            yield term.then(_TRIM_RIGHT, 0.88, mark)
        for new in problem.separators:
            if new != mark and not extra > 0.3:
                yield term.then(REPLACE, 1.15 + extra / 2, mark, new)
                yield term.then(_REPLACE_FIRST, 3.2, mark, new) if term.cost == 0 else None
    if len(outer := "".join(sorted(c for c in set(edges) if not c.isalnum()))) > 1:
        yield term.then(_TRIM, 0.8 + 0.1 * len(outer), outer)
    if "0" in edges:
        yield term.then(_TRIM_RIGHT, 1.4, "0")


def _substitutions(term: Term, problem: Problem) -> Terms:
    joined = "\n".join(term.values)
    for pattern, cost in _REMOVALS:
        if any(map(pattern.search, term.values)) and (kept := term.then(_SUB, cost, pattern, "")):
            # Where one unbroken piece is left, cutting it out is likelier than sifting for it.
            sifts = pattern.pattern.endswith(("]", r"\D", r"\d"))
            if sifts and all(map(str.__contains__, term.values, kept.values)):
                kept.charge(0.5)
            yield kept
    for old, new in problem.edits:
        if old in joined:
            yield term.then(REPLACE, 1.3 + 0.2 * (len(old) == 1 and old.isalnum()), old, new)
    for new in problem.separators[:2]:
        if "\\" not in new:
            yield from (term.then(_SUB, cost, pattern, new) for pattern, cost in _GAPS)
            yield term.then(_SUB, 1.2, _CAMEL_CASE_JOINT, new)
    for filler in problem.fillers:
        yield term.then(MASK, 0.6, filler)
        yield term.then(_SUB, 1.1, _DIGIT, filler) if filler != "\\" else None


def _slices(term: Term) -> Terms:
    longest = max(map(len, term.values))
    extra = offset_surcharge(term)
    yield term.then(SLICE, 0.5 + extra, slice(None, 1))
    yield term.then(SLICE, 1.5, slice(None, None, -1))
    for size in range(1, min(longest, 11 if term.cost < 1 else 5)):
        cost = 1.2 + 0.04 * size + extra
        yield term.then(SLICE, cost, slice(None, size))
        yield term.then(SLICE, cost + 0.03, slice(-size, None))
        yield term.then(SLICE, cost + (0.1 if size > 1 else -0.2), slice(size, None))
        yield term.then(SLICE, cost + 0.15, slice(None, -size))


def offset_surcharge(term: Term) -> float:
    """The penalty for slicing a decimal number, where rounding is more likely meant."""
    return 1.0 if any(map(DECIMAL.fullmatch, term.values)) else 0.0


_BETWEEN = Operator("{0}[{1}:{2}]", lambda text, start, end: text[start:end], "piece")
_FROM = Operator("{0}[{1}:]", lambda text, start: text[start:], "rest")
_UP_TO = Operator("{0}[:{1}]", lambda text, end: text[:end], "head")
_RUN = Operator("{0}[{1} : {1} + {2}]", lambda text, at, size: text[at : at + size], "piece")
_RUN_BEFORE = Operator("{0}[:{1}][-{2}:]", lambda text, at, size: text[:at][-size:], "piece")
_EDGES = (
    Operator(
        "[match.start() for match in re.finditer({1}, {0})][{2}]",
        lambda text, pattern, index: [match.start() for match in pattern.finditer(text)][index],
        "position",
    ),
    Operator(
        "[match.end() for match in re.finditer({1}, {0})][{2}]",
        lambda text, pattern, index: [match.end() for match in pattern.finditer(text)][index],
        "position",
    ),
)
_CLASSES = (r"\d+", r"[A-Za-z]+", r"[A-Z]", r"[a-z]+", r"[A-Z][a-z]+", r"[A-Z]{2,}", r" \d", r"\d ")


def offsets(term: Term, problem: Problem) -> Terms:
    """Slices at fixed offsets that give a part of every result."""
    folded = [value.lower() for value in term.values]
    size = min(max(map(len, folded)), 64)
    # In texts of one length, such as codes, an offset is a position like any other.
    base = (1.35 if len(set(map(len, folded))) == 1 else 1.7) + offset_surcharge(term)
    for near in range(size):
        problem.deadline.check()
        for backward in (False, True):
            for far in range(near + 1, size + 1):
                span = slice(-far, -near or None) if backward else slice(near or None, far)
                if not all(s[span] in out for s, out in zip(folded, problem.folded, strict=True)):
                    break
                yield term.then(SLICE, base + 0.2 * (near > 0) + 0.1 * backward + far / 80, span)
        for span in (slice(near, None), slice(None, -near), slice(1, -near), slice(near, -1)):
            if all(s[span] in out for s, out in zip(folded, problem.folded, strict=True)):
                yield term.then(SLICE, base + 0.3 + near / 40, span)


def between(term: Term, problem: Problem) -> Terms:
    """Slices from or to the edge of a token that give a part of every result."""
    folded = [value.lower() for value in term.values]
    places = _positions(term, problem)
    fixed = [literal(at, 0.9, problem.count) for at in (1, 2, -1, -2)]
    for place in places:
        problem.deadline.check()
        yield combine(_FROM, 0.7, (term, place))
        yield combine(_UP_TO, 0.7, (term, place))
        for edge in fixed:
            yield combine(
                _BETWEEN, 0.7, (term, edge, place) if edge.values[0] > 0 else (term, place, edge)
            )
        for size in range(1, 9):
            yield combine(_RUN_BEFORE, 1.7, (term, place), size)
        reach = list(map(_reach, folded, place.values, problem.folded))
        for size in range(1, min(map(int.__sub__, reach, place.values)) + 1):
            yield combine(_RUN, 1.6, (term, place), size)
        for end in places:
            if all(map(int.__lt__, place.values, end.values)) and all(
                map(int.__le__, end.values, reach)
            ):
                yield combine(_BETWEEN, 0.6, (term, place, end))


def _reach(text: str, start: int, output: str) -> int:
    end = start
    while end < len(text) and text[start : end + 1] in output:
        end += 1
    return end


def _positions(term: Term, problem: Problem) -> list[Term]:
    best: dict[tuple[int, ...], Term] = {}
    for pattern, cost in _anchor_patterns(term, problem):
        problem.deadline.check()
        found = min(len(pattern.findall(value)) for value in term.values)
        for nth in range(min(found, 8)):
            for index, extra in ((nth, 0.0), (-1 - nth, 0.05)):
                for edge in _EDGES:
                    place = term.then(edge, cost + extra + 0.3 * nth**0.5, pattern, index)
                    if place and place.cost < best.setdefault(place.values, place).cost:
                        best[place.values] = place
    return sorted(best.values(), key=lambda place: place.cost)[:150]


def _anchor_patterns(term: Term, problem: Problem) -> Iterator[tuple[re.Pattern[str], float]]:
    for mark, missing in delimiters(term.values):
        if not missing:
            yield re.compile(re.escape(mark)), 1.0
    yield from ((re.compile(pattern), 1.15) for pattern in _CLASSES)
    yield from ((re.compile(re.escape(word)), 1.3) for word in problem.keywords[:16])
