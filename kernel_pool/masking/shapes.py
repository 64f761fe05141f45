"""Finds a secret by how it looks: a known format, or a likely value after a telling name."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from .views import COLOUR, LINE_BREAK, Span, View, compiled

_FORMATS = {
    "a private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?=(?:\s|\\{1,2}[nr]|[\"'+,]){0,200}(?:[A-Za-z0-9+/]{16}|Proc-Type|Version))"
    r"(?:[\w+/=\s\\:,.\"']|-(?!-)){0,16000}(?:-----END [A-Z ]{0,30}-----)?",
    "an AWS access key": r"(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    "a GitHub token": r"gh[pousr]_[A-Za-z0-9]{30,255}|github_pat_\w{40,255}",
    "a GitLab token": r"glpat-[\w-]{20,255}",
    "a Slack token": r"xox[abeprs]-[\w-]{10,255}|hooks\.slack\.com/services/T[\w/]{20,255}",
    "a Stripe key": r"[rs]k_(?:live|test)_[A-Za-z0-9]{16,255}",
    "a Google API key": r"AIza[\w-]{35}",
    "an API key": r"sk-(?:(?:proj|ant|svcacct|or)-[\w-]{20,255}|[A-Za-z0-9]{20,255})",
    "a Hugging Face token": r"hf_[A-Za-z0-9]{30,255}",
    "a package registry's token": r"pypi-AgE[\w-]{50,1000}|npm_[A-Za-z0-9]{36}",
    "a SendGrid key": r"SG\.[\w-]{20,30}\.[\w-]{30,60}",
    "a JSON web token": r"eyJ[\w-]{10,2000}+\.eyJ[\w-]{10,8000}+\.[\w-]{10,2000}",
}
_CUT = (
    r"(?:gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|[rs]k_(?:live|test)_|AIza|AKIA|pypi-AgE"
    r"|sk-(?:proj|ant|svcacct|or)-)[\w-]{6,255}|eyJ[\w-]{10,2000}+\.eyJ[\w-]{6,8000}"
)
"""Matches a truncated token, for formats whose prefix is unmistakable."""
_WHOLE = r"gh[pousr]_\w{36}|github_pat_\w{82}|hf_\w{34}|npm_\w{36}|AIza.{35}|A[KS]IA\w{16}"
"""Matches the formats of fixed length, which show where a wrapped token ends."""
_NAMES = (
    r"pass(?:word|wd|phrase)|secret(?:[_-]?(?:access[_-]?)?key)?|token"
    r"|(?:api|access|account|private)[_-]?key"
)
_SHORT_NAMES = "pass|pwd|key"  # most of what they name is no secret
_SIGN = r"\\?[\"']?\]?[ \t]{0,8}+(?::[ \t]?(?:str|string)[ \t]?)?(?:=>?|:=?)[ \t]{0,8}+"
_GAP = r"(?P<gap>[\"'], ?|[ \t]{2,40}+)"  # as in a default of `getenv`, or a table
_OPENING = r"[bru]?\\?(?P<quote>[\"'`])"
_QUOTED = r"[^\s\"'`\\]{4,500}+(?=\\?(?P=quote))"
_BARE = r"(?![\w.]{1,80}+[(\[])[^\s\"'`\\,;<>{}\[\]\x1b]{4,500}+"
_BY_CONTEXT = {
    "a password in an address": r"://[^\s/:@\"']{0,200}+:(?P<value>[^\s/\"']{3,200})@",
    "a token": r"(?i:bearer|basic|(?<=authorization: )token)(?P<space> ?)"
    r"(?P<value>[\w.~+/=-]{16,4000}+)",
    "a password or key": rf"(?i:(?P<name>{_NAMES}|(?P<short>{_SHORT_NAMES})))"
    rf"(?:{_SIGN}|{_GAP}| (?=[bru]?\\?[\"'`]))(?:{_OPENING})?"
    rf"(?P<value>(?(quote){_QUOTED}|{_BARE}))",
}
_FORMAT = "|".join(f"({each})" for each in _FORMATS.values())
_PREFIXES = (
    "-----BEGIN AKIA ASIA ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xox hooks.slack sk_ "
    "rk_live rk_test AIza sk- hf_ pypi- npm_ SG. eyJ"
).split()
_HINTS = [*map(str.lower, _PREFIXES), "://", "bearer", "basic"]
_HINTS += "pass pwd key secret token api access account private".split()
"""Every secret or its name begins with one of these, so the search looks for them first."""
_HINT = "|".join(map(re.escape, _HINTS))
_PREFIX = "|".join(map(re.escape, _PREFIXES))
_BEGINNINGS = sorted({re.escape(each[:end]) for each in _PREFIXES for end in range(1, len(each))})
_BEGUN = rf"(?:{'|'.join(_BEGINNINGS)})\Z"
_ESCAPE = r"(?:\\[nrt]|\\x[0-9a-f]{2}|%[0-9A-F]{2})\Z"
_CHANGE = r"(?=[a-z][A-Z](?![a-z]{3})|\d[A-Za-z]|[A-Za-z]\d)"
_PLACEHOLDER = (
    r"(?i)^(?:[<{(\[*./~]|[$%@#-]+[(a-z_-]*\d{0,2}(?:[)/.:@].*)?$)|[{}<>]|\.\.\.|xxx|\*\*"
    r"|your|example|dummy|fake|placeholder|change_?me|redacted"
    r"|^(?:my|the|some|test|new|old|wrong)?_?(?:pass(?:word|wd)?|pwd|secret|token|key)$|://"
    r"|^(?:none|null|true|false|undefined|required|optional|string|hidden)$"
)
_NAMED = r"[.:(]|(?:[A-Z][a-z]{3,}\d?){2}"
_WORDS = r"[A-Za-z]+\d{0,3}(?:[_.:/-]+(?:[A-Za-z]+\d{0,3}|\d{1,2}))*\W?"


@dataclass(frozen=True)
class Secret:
    start: int
    end: int
    kind: str
    is_sure: bool
    """True if it matches a known token format, False if only its name or a prefix suggests it."""

    @property
    def span(self) -> Span:
        return self.start, self.end


def find(text: str, *, bare: bool = True, partial: bool = False) -> list[Secret]:
    """Find what looks like a secret, in order.

    Unless `bare`, a value with no quotes must look random, since in most code it is a name. With
    `partial`, a truncated token counts too.
    """
    plain = View(text, COLOUR)
    joined = View(plain, LINE_BREAK)
    found = [*_in_view(plain, bare, partial, across_lines=False)]
    if joined.text != plain.text:
        found += _in_view(joined, bare, partial, across_lines=True)
    apart: list[Secret] = []
    for each in sorted(found, key=lambda each: (each.start, not each.is_sure)):
        if not apart or each.start >= apart[-1].end:
            apart.append(each)
        elif each.end > (last := apart[-1]).end:
            apart[-1] = Secret(last.start, each.end, last.kind, last.is_sure)
    return apart


def undecided(text: str, found: list[Span]) -> int:
    """The offset from which to hold the text back, since more could start or extend a secret."""
    key = text.rfind("-----BEGIN")
    if key >= 0 and not compiled("-----END [A-Z ]*-----").search(text, key):
        return key
    joined = View(View(text, COLOUR), LINE_BREAK)
    places = [len(text), *_open_word(text, joined, found)]
    last = found[-1][1] if found else 0
    if word := compiled(r"(?a)(?<![\w./-])[\w./-]{1,200}+\Z").search(joined.text[-201:]):
        start = len(joined.text) - len(word[0])
        for prefix in compiled(_PREFIX).finditer(joined.text, start):
            at = joined.place(prefix.start())
            is_recent = prefix[0] == "eyJ" or len(joined.text) - prefix.start() < 60
            places += (
                [at] if is_recent and at >= last and joined.starts_word(prefix.start()) else []
            )
    return min(places)


def _open_word(text: str, joined: View, found: list[Span]) -> Iterator[int]:
    """Where the last word begins, if it has not ended and may be a secret."""
    line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
    if not line[-1:].strip():
        return
    word = len(text) - len(line.rsplit(None, 1)[-1])  # no other kind holds a space
    begun = compiled(_BEGUN).search(joined.text, max(0, len(joined.text) - 32))
    ends = [end for start, end in found if start < word]
    goes_on = ends and (ends[-1] > word or compiled(LINE_BREAK).fullmatch(text[ends[-1] : word]))
    if (
        goes_on
        or compiled(_HINT).search(View(line, COLOUR).text.lower())
        or (begun and joined.starts_word(begun.start()))
    ):
        yield word


def _in_view(view: View, bare: bool, partial: bool, *, across_lines: bool) -> Iterator[Secret]:
    text, start = view.text, 0
    lowered = text.encode("ascii", "replace").lower().decode()
    while hint := compiled(_HINT).search(lowered, start):  # many times quicker than the patterns
        at = hint.start()
        found = _at(view, at, bare, partial)
        if found and across_lines:
            found = _as_wrapped(view, at, found, bare, partial)
        start = found.end if found else at + 1
        if found:
            yield Secret(*view.span(found.start, found.end), found.kind, found.is_sure)


def _at(view: View, at: int, bare: bool, partial: bool, end: int | None = None) -> Secret | None:
    """The secret whose format or name begins here, with its places in the view."""
    text, end = view.text, end or len(view.text)
    is_start = view.starts_word(at) or compiled(_ESCAPE).search(text, max(0, at - 4), at)
    if is_start and (found := _formatted(text, at, end, partial)):
        return found
    for kind, pattern in _BY_CONTEXT.items():
        if named := compiled(pattern, re.ASCII).match(text, at, end):
            start = named.start("value")
            if named.groupdict().get("space") == "" and not view.cuts(start, start):
                return None  # only a line break can take the place of that space
            inner = _formatted(text, start, end, partial=False)
            if inner or not _is_likely(named, bare):
                return inner
            return Secret(start, named.end("value"), kind, False)
    return None


def _formatted(text: str, at: int, end: int, partial: bool) -> Secret | None:
    if found := compiled(_FORMAT, re.ASCII).match(text, at, end):
        is_placeholder = not found[0][-12:].strip("xX0")
        kind = [*_FORMATS][(found.lastindex or 1) - 1]
        return None if is_placeholder else Secret(at, found.end(), kind, True)
    cut = partial and compiled(_CUT, re.ASCII).match(text, at, end)
    return Secret(at, cut.end(), "a token", False) if cut and _changes(cut[0]) > 0.1 else None


def _as_wrapped(view: View, at: int, found: Secret, bare: bool, partial: bool) -> Secret | None:
    """Trim a match that spans line breaks to the lines that seem to be one secret, if any do."""
    text, ends = view.text, [*view.cuts(found.start + 1, found.end - 1), found.end]
    follows_a_break = view.cuts(at + 1, found.start)
    is_closed = text[found.end : found.end + 1] in ("'", '"')
    kept = _end_of_wrapped(text, found.start, ends)
    if found.kind == "a private key" or not (kept > ends[0] or is_closed or follows_a_break):
        return None  # it is found without joining lines
    value = text[found.start : kept]
    if _changes(value) < 0.1 or (follows_a_break and not _is_random(value)):
        return None
    whole = _at(view, at, bare, partial, kept) if found.is_sure else found
    return whole and Secret(found.start, kept, whole.kind, whole.is_sure)


def _end_of_wrapped(text: str, first: int, ends: list[int]) -> int:
    """The end of the last line that looks random. Full-width lines before it need not."""
    kept, width = first, 0
    for start, end in itertools.pairwise([first, *ends]):
        if compiled(_WHOLE).fullmatch(text, first, end):
            return end
        if _changes(text[start:end]) >= 0.15:
            kept = end
        elif end - first > 60 and end - start != width:
            break
        width = end - start
    return kept


def _changes(text: str) -> float:
    """How often the text switches case or between letters and digits, which words seldom do."""
    return len(compiled(_CHANGE).findall(text)) / max(1, len(text))


def _is_likely(found: re.Match[str], bare: bool) -> bool:
    parts = found.groupdict()
    value, name, quote = parts["value"], parts.get("name", "").lower(), parts.get("quote")
    if compiled(_PLACEHOLDER).search(value):
        return False
    is_words = bool(compiled(_WORDS).fullmatch(value.rstrip(")")))
    if not name:  # in an address or a header
        return len(value) < 16 or not is_words
    if found["short"] or found["gap"] or not (quote or bare):
        return not is_words and _is_random(value)
    return _suits(name, value, is_words, bool(quote))


def _suits(name: str, value: str, is_words: bool, is_quoted: bool) -> bool:
    """Whether the value is likely for a secret of this name. Only a password may be a word."""
    if name.startswith("pass") and len(value) >= 6:
        return not (is_words and re.search(r"[_.:)]", value)) and (is_quoted or not value.istitle())
    if is_words and not (is_quoted and "secret" in name and re.search(r"\d", value)):
        return len(value) >= 20 and value.isalnum() and _entropy(value) > 4
    return len(value) >= 8 and bool(re.search(r"[A-Za-z]", value)) and _entropy(value) > 2.5


def _is_random(value: str) -> bool:
    """Whether the value looks random, unlike a one-case hash, a path or a numbered name."""
    kinds = all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d[A-Za-z]"))
    return (
        kinds and len(value) >= 12 and _entropy(value) > 3.3 and not compiled(_NAMED).search(value)
    )


def _entropy(text: str) -> float:
    """The text's Shannon entropy, in bits per character."""
    shares = (count / len(text) for count in Counter(text).values())
    return -sum(share * math.log2(share) for share in shares)
