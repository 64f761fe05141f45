"""kpool's exceptions, by what the caller should do next. A failing cell is a `Result` instead."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .result import Result


class KernelPoolError(Exception):
    """The base of every error that kernel-pool raises."""


class InvalidRequest(KernelPoolError, ValueError):
    """An argument, a setting or an input file is wrong. Correct it."""


class SandboxUnavailable(KernelPoolError):
    """No permitted sandbox works on this host, so no cell ran. Fix the host's setup."""

    def __init__(self, message: str, refusals: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.refusals = dict(refusals or {})
        """Why each sandbox that was tried did not start."""


class KernelStartError(KernelPoolError):
    """The sandbox works, but the kernel did not start in it. Fix its environment."""


class PoolBusy(KernelPoolError, TimeoutError):
    """No session came free in time, or too many callers are waiting. Try again later."""


class Closed(KernelPoolError):
    """The pool or the session has been closed. Make another."""


class Evicted(Closed):
    """The pool closed this idle session to make room. Make another, and pin it."""


class Unreachable(KernelPoolError, ConnectionError):
    """The gateway does not answer. Start it, or correct its address."""


class CannotFork(KernelPoolError):
    """The session's state cannot be copied as asked. It is unchanged; the message has a remedy."""


class CallFailed(KernelPoolError):
    """The code behind `call`, `get` or `set` did not end well. `result` says how."""

    def __init__(self, message: str, result: "Result") -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return self.args[0]


class PapermillExecutionError(KernelPoolError):
    """A cell failed under `execute_notebook`, which raises as papermill does."""

    def __init__(
        self,
        message: str,
        status: str,
        cell_index: int,
        exec_count: int | None,
        source: str,
        ename: str,
        evalue: str,
        traceback: list[str],
    ) -> None:
        super().__init__(message, status, cell_index, exec_count, source, ename, evalue, traceback)
        self.status, self.cell_index, self.exec_count = status, cell_index, exec_count
        self.source, self.ename, self.evalue, self.traceback = source, ename, evalue, traceback

    def __str__(self) -> str:
        return self.args[0]


def first_problem(error: Any) -> tuple[str, Any, str]:
    """The field, its value and the remedy, for the first problem in pydantic's ValidationError."""
    problem = error.errors()[0]
    remedy = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return str(problem["loc"][0]), problem["input"], remedy


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The text ` (did you mean 'x'?)` to put after an unknown word, or "" if none is near it."""
    import difflib

    near = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" (did you mean {near[0]!r}?)" if near else ""
