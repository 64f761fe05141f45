"""Sends the code of `inside/` to a kernel, and talks to a child process that it starts there."""

import contextlib
import functools
import json
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Mapping
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from kernel_pool import AsyncSession, InvalidRequest, KernelPoolError
from kernel_pool.runner import probes
from kernel_pool.sdk import MAX_INPUT

Shape = TypeVar("Shape", bound=BaseModel)

_PACKAGE = "_kpool_search"
_CHILDREN = f"__import__('importlib').import_module('{_PACKAGE}.children')"
_LONGEST_WAIT = 20  # seconds, well within the limit on a probe
_MAX_CODE = MAX_INPUT // 4
_INSTALL = """
import importlib.util, os, sys
# The kernel itself must import nothing of the project's. Its children put the folder back.
sys.path[:] = [each for each in sys.path if os.path.abspath(each) != os.getcwd()]
class Loader:
    def find_spec(self, name, *_):
        if name in texts:
            return importlib.util.spec_from_loader(name, self, is_package='.' not in name)
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(texts[module.__name__], '<kpool>', 'exec'), vars(module))
sys.meta_path.append(Loader())
"""

_installed: weakref.WeakSet[Any] = weakref.WeakSet()


class Ended(KernelPoolError):
    """The code under test ended the child's process."""


class _Reply(BaseModel, Generic[Shape]):
    message: Shape | None = None
    ended: bool = False
    failure: str | None = None


class Child:
    def __init__(self, session: AsyncSession) -> None:
        self._session, self.key = session, uuid.uuid4().hex

    async def ask(self, order: Any, shape: type[Shape], deadline: float) -> Shape | None:
        """Send the order, unless it is None, and wait for a message until `deadline`."""
        text = None if order is None else json.dumps(order)
        while True:
            wait = min(max(deadline - time.monotonic(), 0.01), _LONGEST_WAIT)
            call = f"{_CHILDREN}.exchange({self.key!r}, {text!r}, {wait})"
            reply, text = await probes.ask(self._session, call, _Reply[shape]), None
            if reply.failure:
                raise probes.NoAnswer(f"the tests could not be run: {reply.failure[-1000:]}")
            if reply.ended:
                raise Ended("its process ended")
            if reply.message is not None or time.monotonic() >= deadline:
                return reply.message


@contextlib.asynccontextmanager
async def started(
    session: AsyncSession, role: str, files: Mapping[str, str], **order: Any
) -> AsyncIterator[Child]:
    """A child that runs `serve` of the module `role`. Meanwhile the `files` hold the given text."""
    if session.language not in ("python", "ipykernel"):
        raise InvalidRequest(f"tests run in a Python session, and this is {session.language}")
    for name, code in files.items():
        if len(code) > _MAX_CODE:
            raise InvalidRequest(f"{name} is over {_MAX_CODE:,} characters; give a smaller file")
    await _install(session)
    child = Child(session)
    text = json.dumps({**order, "files": files, "memory": session.policy.memory_mb})
    await probes.tell(session, f"{_CHILDREN}.start({child.key!r}, {role!r}, {text!r})")
    try:
        yield child
    finally:
        with contextlib.suppress(KernelPoolError):  # the session may have gone already
            await probes.tell(session, f"{_CHILDREN}.stop({child.key!r})")


async def preload(session: AsyncSession) -> None:
    """For a session whose forks will each run tests."""
    await _install(session)
    await probes.tell(session, f"__import__('{_PACKAGE}.trial'); {_CHILDREN}.preload()")


async def _install(session: AsyncSession) -> None:
    if (kernel := await session._state.ready()) not in _installed:
        await probes.tell(session, f"exec({_INSTALL!r}, {{'texts': {_texts()!r}}})")
        _installed.add(kernel)


def checked_path(path: str) -> str:
    found = PurePosixPath(PurePath(path).as_posix())
    if found.is_absolute() or ".." in found.parts or not found.name or "\0" in str(found):
        raise InvalidRequest(f"{path!r} is not in the working folder; give a relative path")
    return str(found)


@functools.cache
def _texts() -> dict[str, str]:
    return {
        f"{_PACKAGE}.{file.stem}".removesuffix(".__init__"): file.read_text(encoding="utf-8")
        for file in sorted(Path(__file__).with_name("inside").glob("*.py"))
    }
