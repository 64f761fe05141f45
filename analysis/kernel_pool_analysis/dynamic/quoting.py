"""Keeps secrets out of what a report quotes, which no hook's `on_output` sees."""

from collections.abc import Iterable
from typing import Any

from .. import secrets
from ..hooks.redact import Redact


def masked(text: str, hooks: Iterable[Any]) -> str:
    """Without what looks like a secret, or the values that a `redact` among the hooks knows.

    Each line keeps its number. Cut text short only afterwards: half a secret looks like none.
    """
    spans = [each.span for each in secrets.find(text)]
    spans += [span for hook in hooks if isinstance(hook, Redact) for span in hook._spans(text)]
    return secrets.covered(text, spans, by_line=True)
