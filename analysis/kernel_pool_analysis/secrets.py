"""What a secret looks like, in code and in output."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import regex

from kernel_pool.result import Finding

from .source import finding, place_in

MASK = "***"
LONGEST = 1 << 14
Span = tuple[int, int]

_FORMATS = {
    "a private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?=(?:\s|\\{1,2}[nr]|[\"'+,]){0,200}+(?:[A-Za-z0-9+/]{16}|Proc-Type|Version))"
    r"(?:[\w+/=\s\\:,.\"']|-(?!-)){0,16000}+(?:-----END [A-Z ]{0,30}-----)?",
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
_NAMES = (
    r"pass(?:word|wd|phrase)|secret(?:[_-]?(?:access[_-]?)?key)?|token"
    r"|(?:api|access|account|private)[_-]?key"
)
_SHORT_NAMES = "pass|pwd|key"  # most of what they name is no secret
_SIGN = r"\\?[\"']?\]?[ \t]{0,8}+(?::[ \t]?(?:str|string)[ \t]?)?(?:=>?|:=?)[ \t]{0,8}+"
_GAP = r"(?P<gap>[\"'], ?|[ \t]{2,40}+)"  # as in a default of `getenv`, or a table
_QUOTED = r"[bru]?\\?(?P<quote>[\"'`])(?P<value>[^\s\"'`\\]{4,500}+)\\?(?P=quote)"
_BARE = r"(?![\w.]{1,80}+[(\[])(?P<value>[^\s\"'`\\,;<>{}\[\]\x1b]{4,500}+)"
_BY_CONTEXT = {
    "a password in an address": r"://[^\s/:@\"']{0,200}+:(?P<value>[^\s/\"']{3,200})@",
    "a token": r"(?i:bearer|basic|(?<=authorization: )token) (?P<value>[\w.~+/=-]{16,4000}+)",
    "a password or key": rf"(?i:(?P<name>{_NAMES}|(?P<short>{_SHORT_NAMES})))"
    rf"(?:(?:{_SIGN}|{_GAP})(?:{_QUOTED}|{_BARE})| {_QUOTED})",
}
_KINDS = [*_FORMATS, *_BY_CONTEXT]
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]|\x1b\[[0-9;]{0,12}m))"
_PATTERN = regex.compile(
    "|".join(
        f"(?P<k{index}>{_START * (kind in _FORMATS)}(?:{pattern}))"
        for index, (kind, pattern) in enumerate((_FORMATS | _BY_CONTEXT).items())
    ),
    regex.ASCII,
)
_PREFIXES = (
    "-----BEGIN AKIA ASIA ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xox hooks.slack sk_ "
    "rk_live rk_test AIza sk- hf_ pypi- npm_ SG. eyJ"
).split()
_HINTS = [*map(str.lower, _PREFIXES), "://", "bearer ", "basic "]
_HINTS += "pass pwd key secret token api access account private".split()
"""Every match begins with one."""
_HINT = re.compile("|".join(map(re.escape, _HINTS)))
_BEGINNINGS = {re.escape(each[:end]) for each in _PREFIXES for end in range(1, len(each))}
_BEGUN = regex.compile(rf"{_START}(?:{'|'.join(sorted(_BEGINNINGS))})\Z")
_KEY_END = re.compile("-----END [A-Z ]*-----")
_PLACEHOLDER = re.compile(
    r"^(?:[<{(\[*./~]|[$%@#-]+[(a-z_-]*\d{0,2}(?:[)/.:@].*)?$)|[{}<>]|\.\.\.|xxx|\*\*"
    r"|your|example|dummy|fake|placeholder|change_?me|redacted"
    r"|^(?:my|the|some|test|new|old|wrong)?_?(?:pass(?:word|wd)?|pwd|secret|token|key)$|://"
    r"|^(?:none|null|true|false|undefined|required|optional|string|hidden)$",
    re.IGNORECASE,
)
_NAMED = re.compile(r"[.:(]|(?:[A-Z][a-z]{3,}\d?){2}")
_WORDS = re.compile(r"[A-Za-z]+\d{0,3}(?:[_.:/-]+(?:[A-Za-z]+\d{0,3}|\d{1,2}))*\W?")


@dataclass(frozen=True)
class Secret:
    start: int
    end: int
    kind: str
    is_sure: bool
    """It has the form of one, and not just the name."""

    @property
    def span(self) -> Span:
        return self.start, self.end


def find(text: str, *, bare: bool = True) -> Iterator[Secret]:
    """Unless `bare`, a value with no quotes must look random, since in most code it is a name."""
    lowered, start = text.encode("ascii", "replace").lower().decode(), 0
    while hint := _HINT.search(lowered, start):  # many times quicker than the whole pattern
        start = hint.start() + 1
        if not (found := _PATTERN.match(text, hint.start())):
            continue
        if found["value"] and (inner := _PATTERN.match(text, found.start("value"))):
            found = found if inner["value"] else inner
        kind = next(each for index, each in enumerate(_KINDS) if found[f"k{index}"])
        if kind in _FORMATS and found[0][-12:].strip("xX0"):  # or it is a placeholder
            start = found.end()
            yield Secret(*found.span(), kind, True)
        elif found["value"] and _is_likely(found, bare):
            start = found.end()
            yield Secret(*found.span("value"), kind, False)


def undecided(text: str) -> int:
    """Where the part begins that more text could show to be a secret."""
    key = text.rfind("-----BEGIN", -LONGEST)
    if key >= 0 and not _KEY_END.search(text, key):
        return key
    tail = text[-LONGEST:]
    line = tail[max(tail.rfind("\n"), tail.rfind("\r")) + 1 :]
    if line[-1:].strip() and (_HINT.search(line.lower()) or _BEGUN.search(line[-32:])):
        return len(text) - len(line.rsplit(None, 1)[-1])  # no other kind holds a space
    return len(text)


def mask(text: str) -> str:
    return covered(text, (each.span for each in find(text)))


def covered(text: str, spans: Iterable[Span], start: int = 0, *, by_line: bool = False) -> str:
    """The text from `start`, with a mask for each span. They may overlap.

    `by_line` gives each line of a span its own mask, so that all lines keep their numbers.
    """
    pieces = []
    for first, last in sorted(spans):
        if first >= start:
            pieces += text[start:first], MASK
        if by_line:
            pieces.append(f"\n{MASK}" * text.count("\n", max(first, start), last))
        start = max(start, last)
    return "".join([*pieces, text[start:]])


def in_code(text: str, found: Iterable[Secret]) -> Iterator[Finding]:
    """No finding holds the value."""
    for secret in found:
        advice = "read it from a variable, and replace it if this has been shared"
        severity = "error" if secret.is_sure else "warning"
        message = f"{'this is' if secret.is_sure else 'this looks like'} {secret.kind}"
        yield finding(
            "security", "secret", severity, message, advice, **place_in(text, secret.start)
        )


def _is_likely(found: regex.Match[str], bare: bool) -> bool:
    value, name, quote = found["value"], (found["name"] or "").lower(), found["quote"]
    if _PLACEHOLDER.search(value):
        return False
    is_words = bool(_WORDS.fullmatch(value.rstrip(")")))
    if not name:  # in an address or a header
        return len(value) < 16 or not is_words
    if found["short"] or found["gap"] or not (quote or bare):
        return not is_words and _is_random(value)
    return _suits(name, value, is_words, bool(quote))


def _suits(name: str, value: str, is_words: bool, is_quoted: bool) -> bool:
    """A person may choose a word for a password, but a key is made by a machine."""
    if name.startswith("pass") and len(value) >= 6:
        return not (is_words and re.search(r"[_.:)]", value)) and (is_quoted or not value.istitle())
    if is_words and not (is_quoted and "secret" in name and re.search(r"\d", value)):
        return len(value) >= 20 and value.isalnum() and _entropy(value) > 4
    return len(value) >= 8 and bool(re.search(r"[A-Za-z]", value)) and _entropy(value) > 2.5


def _is_random(value: str) -> bool:
    """Not a hash or an id in one case, a path, or a name with a number."""
    kinds = all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d[A-Za-z]"))
    return kinds and len(value) >= 12 and _entropy(value) > 3.3 and not _NAMED.search(value)


def _entropy(text: str) -> float:
    """In bits for each character."""
    shares = (count / len(text) for count in Counter(text).values())
    return -sum(share * math.log2(share) for share in shares)
