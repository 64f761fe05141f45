"""One wrong operator or boundary, in the languages whose tests give no coverage."""

import re
from collections.abc import Iterator

from ...splicing import with_line
from .proposal import Proposal, blanked, without_comment

_KINDS = [
    "< <= > >=",
    "=== !==",
    "== !=",
    "= <>",
    "+ - * / %",
    "+= -= *=",
    "++ --",
    "&& ||",
    "-lt -le -gt -ge",
    "-eq -ne",
    "true false",
    "min max",
    "floor ceil round",
    "AND OR",
    "ASC DESC",
    "MIN MAX",
    "SUM COUNT AVG",
]
_NUMBERS_RANK = 3
_TOKEN = re.compile(r"=>|->|[=!]==|<>|[<>=!+*-]=|\+\+|--|&&|\|\||-[a-z]{2}\b|\w+|[<>=+*/%-]")


def propose(code: str, language: str) -> Iterator[Proposal]:
    """Every line's likeliest change comes before any second, and operators before numbers."""
    found = []
    for number, line in enumerate(code.split("\n"), 1):
        text = without_comment(line, language)[0]
        for token in _TOKEN.finditer(text if language == "bash" else blanked(text)):
            first = _NUMBERS_RANK if token[0].isdecimal() else 0
            for rank, new in enumerate(_others(token[0], language), first):
                found.append(
                    (rank, number, line[: token.start()], token[0], new, line[token.end() :])
                )
    for _, number, before, old, new, after in sorted(found, key=lambda each: each[:2]):
        changed = with_line(code, number, before + new + after)
        yield Proposal(changed, f"line {number}: `{old}` becomes `{new}`")


def _others(token: str, language: str) -> list[str]:
    if token.isdecimal() and len(token) < 10:
        return [str(each) for each in (int(token) - 1, int(token) + 1) if each >= 0]
    if token == "=" and language != "sql":
        return []
    for words in map(str.split, _KINDS):
        if token in words:
            return [each for each in words if each != token]
        if language == "sql" and token.upper() in words:
            return [each.lower() for each in words if each != token.upper()]
    return []
