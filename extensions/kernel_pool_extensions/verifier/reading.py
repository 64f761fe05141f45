"""The checks that only read the code."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable

from kernel_pool import Finding
from kernel_pool_analysis import Analysis, analyze

from .verdicts import Evidence, Verdict

_SHOWN = 3
_SILENCERS = re.compile(r"\bnoqa\b|\bnosec\b|\b(?:kpool|ruff):\s*[\w-]+", re.IGNORECASE)
_UNDEFINED = ("F821", "no-undef")


@functools.lru_cache(maxsize=16)
def analysis_of(code: str, language: str) -> Analysis:
    return analyze(code, language, types=False)


def check(
    code: str,
    language: str,
    original: str | None,
    *,
    alone: bool,
    excused: Collection[str] | None = None,
) -> Verdict:
    """Check code for syntax, security and lint.

    Errors that the `original` has too do not count, except syntax errors. Code that is not `alone`
    may use names from elsewhere. If `excused` rules are given, only they are excused: no comment in
    the code can silence a security finding.
    """
    found = _findings(code, language, excused)
    errors = [f for f in found if f.severity == "error" and f.category != "tool"]
    if broken := [each for each in errors if each.category == "syntax"]:
        return Verdict(evidence=[Evidence("syntax", False, _listed(broken))], findings=found)
    errors = [each for each in errors if alone or each.rule not in _UNDEFINED]
    if errors and original is not None:
        errors = _own(errors, code, original, _findings(original, language, excused))
    evidence = [Evidence("syntax", True), *_by_kind(errors)]
    if absent := [each.message for each in found if each.category == "tool"]:
        # ruff has most of Python's security rules.
        missed = ("security", "lint") if language == "python" else ("lint",)
        evidence = [
            Evidence(e.kind, None, absent[0]) if e.passed and e.kind in missed else e
            for e in evidence
        ]
    return Verdict(evidence=evidence, findings=found)


def _findings(code: str, language: str, excused: Collection[str] | None) -> list[Finding]:
    found = analysis_of(code, language).findings
    if excused is None:
        return found
    if (bare := _SILENCERS.sub("heeded", code)) != code:
        unsafe = [f for f in analysis_of(bare, language).findings if f.category == "security"]
        found = [each for each in found if each.category != "security"] + unsafe
    return [each for each in found if each.category == "syntax" or each.rule not in excused]


def _by_kind(errors: list[Finding]) -> list[Evidence]:
    unsafe = [each for each in errors if each.category == "security"]
    others = [each for each in errors if each.category != "security"]
    return [
        Evidence("security", not unsafe, _listed(unsafe)),
        Evidence("lint", not others, _listed(others)),
    ]


def _own(errors: list[Finding], code: str, original: str, before: list[Finding]) -> list[Finding]:
    # Of code that did not parse, little was found, and the candidate is not to blame for more.
    if any(each.category == "syntax" for each in before):
        return _on_new_lines(errors, code, original)
    return _beyond(errors, before)


def _beyond(errors: list[Finding], before: list[Finding]) -> list[Finding]:
    old, new = Counter((each.rule, each.message) for each in before), []
    for each in errors:
        old[each.rule, each.message] -= 1
        if old[each.rule, each.message] < 0:
            new.append(each)
    return new


def _on_new_lines(errors: list[Finding], code: str, original: str) -> list[Finding]:
    """The errors on lines that the original lacks. Other punctuation does not make a line new."""

    def words(line: str) -> tuple[str, ...]:
        return tuple(re.findall(r"\w+", line))

    old, lines = {*map(words, original.split("\n"))}, code.split("\n")
    return [each for each in errors if words(lines[min(each.line or 1, len(lines)) - 1]) not in old]


def _listed(findings: Iterable[Finding]) -> str:
    return "; ".join(each.headline.partition(": ")[2] for each in [*findings][:_SHOWN])
