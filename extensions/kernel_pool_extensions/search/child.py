"""Talks to a worker that `inside/children.py` forks in a kernel."""

import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from pathlib import PurePath, PurePosixPath
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from kernel_pool import AsyncSession, InvalidRequest, KernelPoolError, sdk
from kernel_pool.sdk.text import encode_like

Shape = TypeVar("Shape", bound=BaseModel)

_INSIDE = f"{__package__}.inside"
_LONGEST_WAIT = 20  # seconds, well within the time limit of a call
_MAX_CODE = 1 << 20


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
                "children.exchange", self.key, order, wait, shape=_Reply[shape]
            )
            order = None
            if reply.failure:
                raise sdk.NoAnswer(f"the tests could not be run: {reply.failure[-1000:]}")
            if reply.ended:
                raise Ended("its process ended")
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
    await inside.call("children.start", worker.key, role, order)
    try:
        yield worker
    finally:
        with contextlib.suppress(KernelPoolError):  # the session may have gone already
            await inside.call("children.stop", worker.key)


async def preload(session: AsyncSession) -> None:
    """Import pytest in a session whose forks will each run tests."""
    await (await sdk.load(session, _INSIDE)).call("children.preload")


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
