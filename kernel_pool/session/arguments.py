"""Checks the arguments of a call that runs a cell."""

import math

from ..errors import InvalidRequest
from ..policy import Policy

MAX_INPUT = 4 << 20  # characters of code, and of standard input


def check_cell(code: object, stdin: object = None, on_output: object = None) -> None:
    _check_text("code", code)
    if stdin is not None:
        _check_text("stdin", stdin)
    if on_output is not None and not callable(on_output):
        raise InvalidRequest(f"on_output must be a function, not {type(on_output).__name__}")


def _check_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise InvalidRequest(f"{what} must be text, not {type(text).__name__}")
    if len(text) > MAX_INPUT:
        raise InvalidRequest(
            f"{what} has {len(text):,} characters, over the limit of {MAX_INPUT:,}; "
            "put large data in a file"
        )


def time_limit(timeout: float | None, policy: Policy) -> float | None:
    if timeout is None:
        return policy.timeout
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidRequest(f"timeout is {timeout!r}; give a number of seconds above 0")
    return None if math.isinf(timeout) else timeout
