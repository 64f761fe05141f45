"""Runs a file of tests against a version of a program, in a worker that the kernel forks."""

import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from pathlib import PurePath, PurePosixPath
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from kernel_pool import AsyncSession, InvalidRequest, KernelPoolError, sdk
from kernel_pool.sdk.text import encode_like

Shape = TypeVar("Shape", bound=BaseModel)

_INSIDE = f"{__package__}.inside"
_LONGEST_WAIT = 20  # seconds, well within the time limit of a call
_MAX_CODE = 1 << 20

_GRACE = 3  # seconds for the sandbox to report after the last test is stopped

_Text = Annotated[str, Field(max_length=4096)]


class Ended(KernelPoolError):
    """The code under test ended the worker's process."""


class _Reply(BaseModel, Generic[Shape]):
    message: Shape | None = None
    ended: bool = False
    failure: str | None = None


class Worker:
    def __init__(self, code: sdk.LoadedCode) -> None:
        self._code, self.key = code, uuid.uuid4().hex

    async def ask(self, order: Any, shape: type[Shape], deadline: float) -> Shape | None:
        """Send the order, unless it is None, and wait for a message until `deadline`."""
        while True:
            wait = min(max(deadline - time.monotonic(), 0.01), _LONGEST_WAIT)
            reply = await self._code.call(
                "workers.exchange", self.key, order, wait, shape=_Reply[shape]
            )
            order = None
            if reply.failure:
                raise sdk.NoAnswer(f"the tests could not be run: {reply.failure[-1000:]}")
            if reply.ended:
                raise Ended("the test process ended")
            if reply.message is not None or time.monotonic() >= deadline:
                return reply.message


@contextlib.asynccontextmanager
async def started(
    session: AsyncSession, role: str, files: Mapping[str, str], **order: Any
) -> AsyncIterator[Worker]:
    """Put the `files` in the session, and start a worker that runs `serve` of the module `role`.

    The session must be an `sdk.trial`, so that the files end with it.
    """
    if session.language not in ("python", "ipykernel"):
        raise InvalidRequest(f"tests run in a Python session, and this is {session.language}")
    for name, code in files.items():
        if len(code) > _MAX_CODE:
            raise InvalidRequest(f"{name} is over {_MAX_CODE:,} characters; give a smaller file")
        try:
            await session.upload(_encoded(code), name)
        except InvalidRequest as error:
            raise sdk.NoAnswer(str(error)) from None
    inside = await sdk.load(session, _INSIDE)
    worker = Worker(inside)
    order |= {"memory": session.policy.memory_mb}
    await inside.call("workers.start", worker.key, role, order)
    try:
        yield worker
    finally:
        with contextlib.suppress(KernelPoolError):  # the session may have gone already
            await inside.call("workers.stop", worker.key)


async def preload(session: AsyncSession) -> None:
    """Import pytest in a session whose forks will each run tests."""
    await (await sdk.load(session, _INSIDE)).call("workers.preload")


def _encoded(code: str) -> bytes:
    """The code in the encoding that its coding line names, or else in UTF-8."""
    data = code.encode(errors="replace")
    with contextlib.suppress(SyntaxError, UnicodeError):
        return encode_like(data, code.removeprefix("\ufeff"), python=True)
    return data


def checked_path(path: str) -> str:
    found = PurePosixPath(PurePath(path).as_posix())
    if found.is_absolute() or ".." in found.parts or not found.name or "\0" in str(found):
        raise InvalidRequest(f"{path!r} is not in the working folder; give a relative path")
    return str(found)


class Frame(BaseModel):
    model_config = ConfigDict(frozen=True)

    file: _Text
    """The path, relative to the working folder."""
    line: Annotated[int, Field(ge=0, lt=1 << 31)]
    function: _Text
    locals: Annotated[dict[_Text, _Text], Field(max_length=100)] = {}
    """Its variables' reprs. Only the program's innermost frame, or else the last, has them."""


class Outcome(BaseModel):
    """How one test ended, or the whole file if it could not be imported."""

    model_config = ConfigDict(frozen=True)

    name: _Text
    status: Literal["passed", "failed", "hung", "skipped"]
    error: _Text = ""
    """The exception's name."""
    message: _Text = ""
    frames: Annotated[tuple[Frame, ...], Field(max_length=100)] = ()
    """The frames in the project, outermost first. If the test hung, they show where it was."""
    scene: Annotated[str, Field(max_length=500_000)] = ""
    """The describer's answer about the exception, as JSON. It is empty if there is none."""


class Outcomes(BaseModel):
    """The outcomes of one run. Their text comes from the sandbox, and is not safe to print."""

    model_config = ConfigDict(frozen=True)

    tests: Annotated[tuple[Outcome, ...], Field(max_length=200_000)]

    @property
    def failures(self) -> tuple[Outcome, ...]:
        """The tests that failed or hung."""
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
) -> Outcomes:
    """Run the tests with `code` in the file `path`. The session must be an `sdk.trial`.

    `seconds` is for the whole run. A test may take half of the time that is left, or once one has
    hung, a quarter of a second.

    `describer` is a `LoadedCode.expression` for a function `(error, path)` that returns plain data.
    It is called on the first failed assertion, and on the first exception of any other kind.
    """
    path, test_path = checked_path(path), checked_path(test_path)
    order = {"path": path, "test_path": test_path, "seconds": seconds}
    async with started(session, "running", {path: code}, describer=describer, **order) as worker:
        try:
            outcomes = await worker.ask(None, Outcomes, time.monotonic() + seconds + _GRACE)
        except Ended as end:
            crash = Outcome(name=test_path, status="failed", error="Crashed", message=str(end))
            return Outcomes(tests=(crash,))
    hang = Outcome(name=test_path, status="hung", message="it did not finish")
    return outcomes or Outcomes(tests=(hang,))
