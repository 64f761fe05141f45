"""A changed program, and the ways to make one."""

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
    """The code of a line, and the spaces and comment after it."""
    marks = re.finditer(f"{_STRING}|{COMMENT[language]}", line)
    end = next((mark.start() for mark in marks if not mark[1]), len(line))
    code = line[:end].rstrip()
    return code, line[len(code) :]


def blanked(line: str) -> str:
    """With the same length, and nothing inside its strings."""
    return re.sub(
        _STRING, lambda found: found[0][0] + "_" * (len(found[0]) - 2) + found[0][0], line
    )
