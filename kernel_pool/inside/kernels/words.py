"""The word at a cursor, and the replies that complete and inspect it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable

from .connection import Message


def word_at(code: str, cursor: int, letters: str) -> str:
    """The word that the cursor touches, or else the last before it. `letters` is a class."""
    words = (found[0] for found in re.finditer(f"{letters}+", code) if found.start() <= cursor)
    return next(iter(deque(words, maxlen=1)), "")


def inspection(text: str) -> Message:
    data = {"text/plain": text} if text else {}
    return {"status": "ok", "found": bool(text), "data": data, "metadata": {}}


def completions(matches: Iterable[str], start: int, end: int) -> Message:
    found = sorted(set(matches))[:1000]
    return {
        "status": "ok",
        "matches": found,
        "cursor_start": start,
        "cursor_end": end,
        "metadata": {},
    }
