"""What a failed run showed."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, Field

from kernel_pool import Result
from kernel_pool.sdk.text import headline

_Words = Annotated[list[Annotated[str, Field(max_length=500)]], Field(max_length=20_000)]
_SHELL_ERROR = re.compile(r"^(?:\S*): line (\d+): (.+)", re.MULTILINE)
# The shell goes on after these, and the script may still end with status 0.
_SHELL_FAULT = re.compile(
    r"command not found|unbound variable|division by 0|syntax error|operator expected|"
    r"bad substitution|too many arguments|missing `\]|integer expression expected"
)


class Scene(BaseModel):
    """The state at the failing line, as the kernel told it."""

    values: dict[str, str] = {}
    """Of the expressions on that line."""
    names: _Words = []
    """Variables in scope. In SQL, tables and columns."""
    known: _Words = []
    """Names that the user did not make: built-ins, commands, modules, parameters."""
    members: _Words = []
    keys: _Words = []
    files: _Words = []
    empty: _Words = []
    """The expressions whose length is 0."""
    imports: _Words = []
    """Statements that would provide the missing name."""
    definitions: Annotated[list[str], Field(max_length=50)] = []
    """The source of functions from earlier cells that had a part in it."""
    error: tuple[str, str] | None = None
    line: int | None = None
    place: str | None = None
    """Where it was raised, if that is in other code of the user's."""


@dataclass(frozen=True)
class Failure:
    language: str
    kind: str
    message: str
    line: int | None = None
    """In the code that is being debugged."""
    scene: Scene = field(default_factory=Scene, compare=False)
    test: str | None = field(default=None, compare=False)
    recurs: bool = field(default=False, compare=False)
    """It was raised in a function that had called itself."""

    @property
    def is_syntax(self) -> bool:
        names = ("SyntaxError", "IndentationError", "TabError", "ParserException")
        return self.kind in names or self.message == "Execution failed"

    @property
    def headline(self) -> str:
        first = self.message.strip().partition("\n")[0][:300]
        return f"{self.kind}: {first}" if first else self.kind


def without_place(message: str) -> str:
    """Python ends the message of a syntax error with its file and line."""
    return re.sub(r" \([^()]+\.py, line \d+\)$", "", message)


def failure_of(result: Result, language: str) -> Failure | None:
    error = result.error
    if language == "bash" and result.status in ("ok", "error"):
        said = _SHELL_ERROR.findall(result.stderr[-100_000:])
        if faults := [each for each in said if _SHELL_FAULT.search(each[1]) or not result.ok]:
            is_syntax = error and error.name == "SyntaxError"
            kind = "SyntaxError" if is_syntax else "ShellError"
            return Failure(language, kind, faults[0][1], int(faults[0][0][:9]))
    if result.ok:
        return None
    if result.status != "error" or error is None:
        return Failure(language, result.status, result.message, error and error.line)
    message = without_place(error.message[:4000])
    if error.name == "ExitStatus" and (last := result.stderr.strip().rpartition("\n")[2]):
        message = f"{last[:500]} (status {result.exit_code})"
    remedy = result.message.removeprefix(headline(error).rstrip(".")).strip(". ")
    message += f"\n{remedy}" if remedy and remedy != result.message else ""
    return Failure(language, error.name, message, error.line)
