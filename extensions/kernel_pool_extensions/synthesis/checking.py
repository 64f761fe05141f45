"""Reads the examples forgivingly, and refuses those that the search cannot take."""

import math
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from itertools import islice
from typing import Any

from kernel_pool import InvalidRequest

from ..verifier import Example, examples_of, same
from ..verifier.claims import MAX_EXAMPLES
from ..verifier.running import brief

_MOST_ARGUMENTS = 12
_LARGEST = 2000
_DEEPEST = 4


def checked(given: Iterable[Any]) -> tuple[Example, ...]:
    """Examples of plain values, all with the same number of arguments."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        given = list(islice(given, MAX_EXAMPLES + 1))
    examples = examples_of(given)
    if not examples:
        raise InvalidRequest('there are no examples; give some, as in [("John Smith", "Smith")]')
    counts = {len(each.arguments) for each in examples}
    if len(counts) > 1 and all(map(_takes_a_list, given)):
        examples = tuple(Example((list(each.arguments),), each.result) for each in examples)
    elif len(counts) > 1 or not 0 < min(counts) <= _MOST_ARGUMENTS:
        raise InvalidRequest(
            f"the examples have {' or '.join(map(str, sorted(counts)))} arguments; give each the "
            f"same number, from 1 to {_MOST_ARGUMENTS}, and write one list as ([1, 2],)"
        )
    return tuple(
        Example(tuple(_taken(value, n) for value in each.arguments), _taken(each.result, n))
        for n, each in enumerate(examples, 1)
    )


def contradiction(examples: tuple[Example, ...]) -> str | None:
    first: dict[str, tuple[int, Any]] = {}
    for number, each in enumerate(examples, 1):
        earlier, result = first.setdefault(repr(each.arguments), (number, each.result))
        if not same(result, each.result):
            return (
                f"examples {earlier} and {number} contradict each other, giving {brief(result)} "
                f"and {brief(each.result)} for the same arguments"
            )
    return None


def _taken(value: Any, number: int) -> Any:
    try:
        return _plain(value, 0, [_LARGEST])
    except ValueError as error:
        raise InvalidRequest(f"example {number} has {error}") from None


def _plain(value: Any, depth: int, room: list[int]) -> Any:
    """A copy in built-in types, also of NumPy's and pandas'. `room` holds the size that is left."""
    room[0] -= len(value) if isinstance(value, str) else depth > 0
    if room[0] < 0 or depth > _DEEPEST:
        raise ValueError(
            f"a value of over {_LARGEST:,} characters and items, or over {_DEEPEST} levels deep; "
            "give a smaller one"
        )
    if isinstance(value, list | tuple):
        items = [_plain(item, depth + 1, room) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {_plain(k, depth + 1, room): _plain(v, depth + 1, room) for k, v in value.items()}
    for method in ("to_pydatetime", "tolist"):
        if hasattr(value, method):
            return _plain(getattr(value, method)(), depth + 1, room)
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if type(value) in (int, float, Decimal):
        finite = value.is_finite() if isinstance(value, Decimal) else value == value != math.inf
        if not finite or (value and not 1e-30 < abs(value) < 1e30):
            raise ValueError("a number that is not finite or has over 30 digits; give it as text")
    elif value is not None and type(value) not in (str, bool, date, datetime, time):
        raise ValueError(
            f"a {type(value).__name__}; give text, numbers, dates, times, None, or lists, tuples "
            "and dicts of those"
        )
    return value


def _takes_a_list(pair: Any) -> bool:
    return not isinstance(pair, Example) and isinstance(pair[0], list)
