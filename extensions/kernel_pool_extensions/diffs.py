"""Differences between two texts, as `patch` and `git apply` read them."""

import difflib
import re


def lines_of(text: str) -> list[str]:
    """With their ends. A form feed or U+2028 ends no line of a program."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def unified(before: str, after: str, name: str) -> str:
    found = difflib.unified_diff(lines_of(before), lines_of(after), f"a/{name}", f"b/{name}")
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in found
    )
