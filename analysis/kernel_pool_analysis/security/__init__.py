"""Our own security rules: what ruff lacks for Python, and all of those for the other languages."""

import importlib
from typing import Any

from kernel_pool import Finding

from ..source import Source


def check(source: Source, known: dict[str, str]) -> list[Finding]:
    """Run the rules of the source's language, whose parser loads on first use.

    `known` holds what earlier cells left, such as aliases, and is updated.
    """
    return [*importlib.import_module(f".{source.language}", __name__).check(source, known)]


def shares(source: Source) -> bool:
    """Whether the source shares state with other cells. `%%python` is a program of its own."""
    return source.language != "python" or not source._above


def check_text(text: str, language: str, within: Source, place: dict[str, Any]) -> list[Finding]:
    """Check code that stands in a string. Its findings are put at the string's place."""
    depth = within._depth + 1
    if depth > 4:
        return []
    found = check(Source(text, language, is_cell=True, _depth=depth), {})
    # A program has its reasons to empty or drop a table of its own.
    is_program = language == "sql" and not within.is_cell
    changes = {**place, "severity": "warning"} if is_program else place
    return [each.model_copy(update=changes) for each in found]
