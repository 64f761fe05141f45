"""Gives a parameter's value the type of its default."""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import Any

from ...errors import InvalidRequest

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "f", "0"), False),
}
_NULLS = ("None", "null", "Null", "NULL", "~")
_NUMBER = re.compile(
    r"[+-]?((\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?|\.?inf(inity)?|\.?nan)", re.ASCII
)
_WANTED = {
    "text": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "list": "a list, such as '[1, 2]'",
    "mapping": "a mapping, such as '{a: 1}'",
}


class Plain(str):
    """Text with no quotes around it, which may stand for a number, a boolean or a list."""


class Nothing(Plain):
    """A file's null."""


@dataclass(frozen=True)
class Default:
    """One assignment of the cell tagged `parameters`."""

    name: str
    kind: str | None
    """A key of `_WANTED`, or None if the cell does not show the type."""
    text: str
    sample: Any = None
    """For a list or a mapping, one whose parts have the right types."""
    form: str = ""
    """What its language needs in order to assign it again, such as `const`."""
    annotation: str = ""
    help: str = ""


def kind_of(value: Any) -> str | None:
    kinds = {str: "text", bool: "boolean", int: "integer", float: "number", dict: "mapping"}
    return "list" if isinstance(value, list | tuple | set) else kinds.get(type(value))


def typed(value: Any, default: Default) -> Any:
    """Raises InvalidRequest, which quotes no value, since that may be a secret."""
    try:
        return _convert(value, default.kind, default.sample)
    except ValueError:
        raise InvalidRequest(
            f"the parameter {default.name!r} must be {_WANTED[default.kind or 'text']}, like its "
            f"default {default.text[:60]}; correct the value or the default"
        ) from None


def _convert(value: Any, kind: str | None, sample: Any) -> Any:
    if isinstance(value, Nothing):
        return None
    if kind is None:
        return guess(value)
    if isinstance(value, Plain) and kind != "text" and value.strip() in _NULLS:
        return None
    if isinstance(value, str) and kind in ("list", "mapping"):
        from .sources import parse

        value = parse(value)
    if kind == "list" and isinstance(value, list):
        return [_item(item, _common(sample)) for item in value]
    if kind == "mapping" and isinstance(value, dict):
        known = sample if isinstance(sample, dict) else {}
        keys = (_item(Plain(key), _common(list(known)) if known else "") for key in value)
        other = _common(list(known.values()))
        return {k: _item(v, known.get(k, other)) for k, v in zip(keys, value.values(), strict=True)}
    if not isinstance(value, str) or kind in ("list", "mapping"):
        raise ValueError
    return str(value) if kind == "text" else _scalar(value.strip().lower(), kind)


def _common(samples: Any) -> Any:
    """One that stands for them all, if they agree."""
    kinds = {kind_of(each): each for each in samples} if kind_of(samples) == "list" else {}
    if set(kinds) == {"integer", "number"}:
        return 0.5
    return next(iter(kinds.values())) if len(kinds) == 1 else None


def _item(value: Any, sample: Any) -> Any:
    with contextlib.suppress(ValueError):  # a list may be mixed
        return _convert(value, kind_of(sample), sample)
    return guess(value)


def _scalar(word: str, kind: str) -> Any:
    if kind == "boolean":
        if word not in _BOOLEANS:
            raise ValueError
        return _BOOLEANS[word]
    if not _NUMBER.fullmatch(word):
        raise ValueError
    if kind == "integer" and re.fullmatch(r"[+-]?[\d_]+", word):
        return int(word)
    number = float(re.sub(r"\.(?=inf|nan)", "", word))
    if kind == "integer" and not (number.is_integer() and abs(number) <= 2**53):
        raise ValueError
    return int(number) if kind == "integer" else number


def guess(value: Any) -> Any:
    """With no type to go by, text becomes a number only if the number is written just so."""
    if isinstance(value, list):
        return [guess(item) for item in value]
    if isinstance(value, dict):
        return {str(key): guess(item) for key, item in value.items()}
    if not isinstance(value, Plain):
        return value
    if isinstance(value, Nothing) or value in _NULLS:
        return None
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    with contextlib.suppress(ValueError):
        if str(int(value)) == value:
            return int(value)
    with contextlib.suppress(ValueError):
        exponent = re.fullmatch(r"-?\d(\.\d+)?[eE][+-]?\d\d?", value)
        if math.isfinite(number := float(value)) and (repr(number) == value or exponent):
            return number
    return str(value)
