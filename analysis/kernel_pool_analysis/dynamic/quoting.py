"""Keeps secrets out of what a report quotes, which no hook's `on_output` sees."""

from collections.abc import Iterable
from typing import Any

from .. import secrets
from ..hooks.redact import Redact


def masked(text: str, hooks: Iterable[Any]) -> str:
    """Without what looks like a secret, or the values that a `redact` among the hooks knows.

    Each line keeps its number. Cut text short only afterwards: half a secret looks like none.
    """
    spans = [(each.start, each.end) for each in secrets.find(text)]
    spans += [span for hook in hooks if isinstance(hook, Redact) for span in hook._spans(text)]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            lines = text.count("\n", max(start, done), end) + 1
            pieces += text[done:start], "\n".join([secrets.MASK] * lines)
            done = end
    return "".join([*pieces, text[done:]])
