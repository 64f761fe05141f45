"""A proposed repair, and ways to tell a line's code from its strings and its comment."""

import re
from dataclasses import dataclass

_STRING = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
COMMENT = {"python": "#", "bash": r"(?<!\S)#", "deno": "//", "sql": "--"}


@dataclass(frozen=True)
class Proposal:
    code: str
    why: str
    """What was changed, in words."""


def without_comment(line: str, language: str) -> tuple[str, str]:
    """Split a line into its code, and the spaces and comment after that."""
    marks = re.finditer(f"{_STRING}|{COMMENT[language]}", line)
    end = next((mark.start() for mark in marks if not mark[1]), len(line))
    code = line[:end].rstrip()
    return code, line[len(code) :]


def blank_strings(line: str) -> str:
    """Replace the contents of the line's strings with underscores, which keeps its length."""
    return re.sub(
        _STRING, lambda found: found[0][0] + "_" * (len(found[0]) - 2) + found[0][0], line
    )
