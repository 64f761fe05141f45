"""Runs pytest in a session, and says how each test ended."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ..inside import sdk as inside
from ..session.loading import NoAnswer, load
from ..session.session import AsyncSession
from .sessions import run_hidden


class PytestOutcome(BaseModel):
    """How one test ended. Its text comes from the sandbox, and no hook has masked it."""

    name: str
    status: Literal["passed", "failed", "error", "skipped"]
    """An error is a failure in a fixture, or in importing a file."""
    message: Annotated[str, Field(max_length=4096)]


class PytestReport(BaseModel):
    exit_code: int | None = None
    """None if pytest was stopped."""
    tests: list[PytestOutcome] | None = None
    """None if pytest did not get to the end of its run."""
    output: str = ""
    problem: str = ""
    """Why pytest was stopped."""


async def run_tests(
    session: AsyncSession,
    arguments: Sequence[str] = (),
    *,
    folder: str = ".",
    env: Mapping[str, str | None] | None = None,
    timeout: float | None = None,
) -> PytestReport:
    """Run pytest with these arguments, in a new process of the session's sandbox.

    It starts in `folder`, and `env` sets variables, or removes those that are None. A file that
    cannot be imported is an error, and the other files still run. `timeout` replaces the policy's.
    """
    code = await load(session, inside.__name__)
    order = [*arguments], folder, dict(env or {})
    start = code.expression("pytest_run.run_in_new_process")
    result = await run_hidden(session, f"{start}{order!r}", timeout=timeout)
    if not result.ok:
        return PytestReport(output=result.stdout, problem=result.message or result.status)
    try:
        report = await code.call("pytest_run.take_report", shape=PytestReport)
    except NoAnswer as error:
        return PytestReport(output=result.stdout, problem=str(error))
    return PytestReport(exit_code=report.exit_code, tests=report.tests, output=result.stdout)
