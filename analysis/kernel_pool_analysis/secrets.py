"""What a secret looks like, in code and in output."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import regex

from kernel_pool.result import Finding

from .source import finding, place_in

MASK = "***"
LONGEST = 1 << 14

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
_SIGN = r"\\?[\"']?\]?[ \t]{0,8}+(?::[ \t]?(?:str|string)[ \t]?)?(?:=>?|:=?)[ \t]{0,8}+"
_QUOTED = r"[bru]?\\?(?P<quote>[\"'`])(?P<value>[^\s\"'`\\]{4,500}+)\\?(?P=quote)"
_BARE = r"(?P<value>[^\s\"'`\\,;&<>(){}\[\]\x1b]{4,500}+)(?![(\[])"
_BY_CONTEXT = {
    "a password in an address": r"://[^\s/:@\"']{0,200}+:(?P<value>[^\s/@\"']{3,200}+)@",
    "a token": r"(?:Bearer|Basic) (?P<value>[\w.~+/=-]{16,4000}+)",
    "a password or key": rf"(?P<name>(?i:{_NAMES}))(?:{_SIGN}(?:{_QUOTED}|{_BARE})| {_QUOTED})",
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
_HINTS += "passw passph secret token api access account private".split()
"""Every match begins with one."""
_HINT = re.compile("|".join(map(re.escape, _HINTS)))
_BEGINNINGS = {re.escape(each[:end]) for each in _PREFIXES for end in range(1, len(each))}
_BEGUN = regex.compile(rf"{_START}(?:{'|'.join(sorted(_BEGINNINGS))})\Z")
_KEY_END = re.compile("-----END [A-Z ]*-----")
_PLACEHOLDER = re.compile(
    r"^[$<%{(\[*./~@#-]|[{}<>]|\.\.\.|xxx|\*\*|your|example|dummy|fake|placeholder|change_?me|redacted"
    r"|^(?:my|the|some|test|new|old|wrong)?_?(?:pass(?:word|wd)?|pwd|secret|token|key)$|://"
    r"|^(?:none|null|true|false|undefined|required|optional|string|hidden)$",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[A-Za-z]+\d{0,3}(?:[_.:/-]+(?:[A-Za-z]+\d{0,3}|\d{1,2}))*\W?")


@dataclass(frozen=True)
class Secret:
    start: int
    end: int
    kind: str
    is_sure: bool
    """It has the form of one, and not just the name."""


def find(text: str, *, bare: bool = True) -> Iterator[Secret]:
    """`bare` also takes values with no quotes, which in most code are names."""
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
        elif found["value"] and _is_likely(found["value"], found["name"], found["quote"], bare):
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
    pieces, done = [], 0
    for secret in find(text):
        pieces += text[done : secret.start], MASK
        done = secret.end
    return "".join([*pieces, text[done:]])


def in_code(text: str, language: str) -> Iterator[Finding]:
    """No finding holds the value."""
    for secret in find(text, bare=language == "bash"):
        advice = "read it from a variable, and replace it if this has been shared"
        severity = "error" if secret.is_sure else "warning"
        message = f"{'this is' if secret.is_sure else 'this looks like'} {secret.kind}"
        yield finding(
            "security", "secret", severity, message, advice, **place_in(text, secret.start)
        )


def _is_likely(value: str, name: str | None, quote: str | None, bare: bool) -> bool:
    if _PLACEHOLDER.search(value) or (name and not quote and not bare):
        return False
    if name is None:  # in an address or a header
        return len(value) < 16 or not _WORDS.fullmatch(value)
    is_words = bool(_WORDS.fullmatch(value))
    if name.lower().startswith("pass") and len(value) >= 6:
        return not (is_words and re.search(r"[_.:]", value)) and bool(quote or not value.istitle())
    if is_words and not (quote and "secret" in name.lower() and re.search(r"\d", value)):
        return len(value) >= 20 and value.isalnum() and _entropy(value) > 4
    return len(value) >= 8 and bool(re.search(r"[A-Za-z]", value)) and _entropy(value) > 2.5


def _entropy(text: str) -> float:
    """In bits for each character."""
    shares = (count / len(text) for count in Counter(text).values())
    return -sum(share * math.log2(share) for share in shares)
