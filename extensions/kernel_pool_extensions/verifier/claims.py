"""What a candidate is claimed to do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernel_pool import InvalidRequest

MAX_EXAMPLES = 1000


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
    """What the candidate prints, but for spaces at the ends of lines."""


def examples_of(given: Iterable[Any] | None) -> tuple[Example, ...]:
    """From pairs of (arguments, result). A tuple or a list is the arguments, and any other value
    is the only one.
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
