"""One full run of a test file against a version of the program."""

import time
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from kernel_pool import AsyncSession

from .child import Ended, checked_path, started

_GRACE = 3  # seconds for the sandbox to report after the last test is stopped

_Text = Annotated[str, Field(max_length=4096)]


class Frame(BaseModel):
    model_config = ConfigDict(frozen=True)

    file: _Text
    """From the working folder."""
    line: Annotated[int, Field(ge=0, lt=1 << 31)]
    function: _Text
    locals: Annotated[dict[_Text, _Text], Field(max_length=100)] = {}
    """As reprs, and only in the program's innermost frame, or else in the last."""


class Outcome(BaseModel):
    """Of one test, or of the file if it could not be imported."""

    model_config = ConfigDict(frozen=True)

    name: _Text
    status: Literal["passed", "failed", "hung", "skipped"]
    error: _Text = ""
    """The exception's name."""
    message: _Text = ""
    frames: Annotated[tuple[Frame, ...], Field(max_length=100)] = ()
    """Those in the project, outermost first. For a test that hung, where it was stopped."""
    scene: Annotated[str, Field(max_length=500_000)] = ""
    """As JSON, what the describer made of the exception, if it was asked and could tell."""


class Trial(BaseModel):
    """Its text comes from the sandbox, and is not safe to print as it is."""

    model_config = ConfigDict(frozen=True)

    tests: Annotated[tuple[Outcome, ...], Field(max_length=200_000)]

    @property
    def failures(self) -> tuple[Outcome, ...]:
        """Those that failed or hung."""
        return tuple(each for each in self.tests if each.status in ("failed", "hung"))

    @property
    def ok(self) -> bool:
        """A test passed, and none failed or hung."""
        return not self.failures and any(each.status == "passed" for each in self.tests)


async def run_tests(
    session: AsyncSession,
    path: str,
    code: str,
    test_path: str,
    seconds: float,
    describer: str | None = None,
) -> Trial:
    """Run the tests with `code` in the file `path`. The session must be an `sdk.trial`.

    `seconds` is for the whole run. A test may take half of the time that is left, or once one has
    hung, a quarter of a second.

    `describer` is a `LoadedCode.expression` for a function `(error, path)` that returns plain data.
    It is called on the first failed assertion, and on the first exception of any other kind.
    """
    path, test_path = checked_path(path), checked_path(test_path)
    order = {"path": path, "test_path": test_path, "seconds": seconds}
    async with started(session, "trial", {path: code}, describer=describer, **order) as worker:
        try:
            trial = await worker.ask(None, Trial, time.monotonic() + seconds + _GRACE)
        except Ended as end:
            crash = Outcome(name=test_path, status="failed", error="Crashed", message=str(end))
            return Trial(tests=(crash,))
    hang = Outcome(name=test_path, status="hung", message="it did not finish")
    return trial or Trial(tests=(hang,))
