"""What a candidate is claimed to do, and whether a result is the one that was claimed."""

import datetime
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from kernel_pool import InvalidRequest

MAX_EXAMPLES = 1000

_NUMBER = int | float | Decimal


@dataclass(frozen=True)
class Example:
    arguments: tuple[Any, ...]
    result: Any


@dataclass(frozen=True)
class Claim:
    function: str | None = None
    """The function, or SQL macro, that the examples call. By default the last one defined."""
    examples: Sequence[Example] = ()
    tests: str | None = None
    """Code in the same language that runs after the candidate, and fails if that is wrong.
    Python's `test_*` functions are called, and the last query of SQL may give no `false`."""
    setup: str | None = None
    """Code that runs before the candidate."""
    stdout: str | None = None
    """What the candidate must print. Spaces at the ends of lines do not count."""


def examples_of(given: Iterable[Any] | None) -> tuple[Example, ...]:
    """Make examples from pairs of (arguments, result).

    A tuple or a list is the arguments, and any other value is the only argument.
    """
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable | None):
        raise InvalidRequest(
            f"examples cannot be a {type(given).__name__}; give a list of (arguments, result)"
        )
    found = []
    for number, item in enumerate(given or (), 1):
        if number > MAX_EXAMPLES:
            raise InvalidRequest(f"there are over {MAX_EXAMPLES:,} examples; give fewer")
        if not isinstance(item, Example):
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InvalidRequest(
                    f"example {number} is {item!r:.80}; write (arguments, result), "
                    "as in ((2, 3), 5)"
                )
            arguments, result = item
            many = isinstance(arguments, tuple | list)
            item = Example(tuple(arguments) if many else (arguments,), result)
        found.append(item)
    return tuple(found)


def same(expected: Any, got: Any, language: str = "python") -> bool:
    """Whether a result is the expected one, given what its language can hold.

    A tuple equals a list, and floats may differ by rounding. `True` is not 1.
    """
    expected, got = _plain(expected), _plain(got)
    if language == "bash" and isinstance(got, str) and not isinstance(expected, str):
        return _same_as_text(expected, got)
    if isinstance(expected, bool) or isinstance(got, bool):
        return expected is got
    if isinstance(expected, _NUMBER) and isinstance(got, _NUMBER):
        return _same_number(expected, got)
    if isinstance(expected, list | tuple) and isinstance(got, list | tuple):
        pairs = zip(expected, got, strict=False)
        return len(expected) == len(got) and all(same(*pair, language) for pair in pairs)
    if isinstance(expected, Mapping) and isinstance(got, Mapping):
        return _same_mapping(expected, got, language)
    if language == "deno" and type(expected) is datetime.date:
        expected = datetime.datetime.combine(expected, datetime.time())
        got = got.replace(tzinfo=None) if isinstance(got, datetime.datetime) else got
    return bool(expected == got)


def _plain(value: Any) -> Any:
    """Turn a table into a list of rows, and an array into a list."""
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    if hasattr(value, "to_dict") and hasattr(value, "columns"):
        return value.to_dicts() if hasattr(value, "to_dicts") else value.to_dict("records")
    return value.tolist() if hasattr(value, "tolist") else value


def _same_mapping(expected: Mapping[Any, Any], got: Mapping[Any, Any], language: str) -> bool:
    if language != "python":  # their keys are text
        expected, got = ({str(k): v for k, v in each.items()} for each in (expected, got))
    alike = (same(value, got[key], language) for key, value in expected.items())
    return expected.keys() == got.keys() and all(alike)


def _same_number(expected: _NUMBER, got: _NUMBER) -> bool:
    if expected == got or (isinstance(expected, int) and isinstance(got, int)):
        return expected == got
    try:
        one, other = float(expected), float(got)
    except OverflowError:
        return False
    if math.isnan(one):
        return math.isnan(other)
    return math.isclose(one, other, rel_tol=1e-12, abs_tol=0 if one else 1e-12)


def _same_as_text(expected: Any, got: str) -> bool:
    """Compare with what a shell printed: JSON, a value on each line, or values between spaces."""
    try:
        if same(expected, json.loads(got)):
            return True
    except (ValueError, RecursionError):
        pass
    if isinstance(expected, list | tuple):
        return any(same(expected, parts, "bash") for parts in (got.splitlines(), got.split()))
    return got == ("" if expected is None else str(expected))
