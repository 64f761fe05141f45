"""What an extension can do with a session beyond its public methods. All of it is async."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from ..errors import CannotFork, InvalidRequest, KernelPoolError
from ..inside.protocol import ForkOptions, SetValues
from ..result import Result
from ..session.run import CellRun, OnOutput, Request, check_cell, time_limit
from ..session.session import AsyncSession

T = TypeVar("T")

_GLANCE = 0.1  # seconds between looks for an interrupt


class Interrupted(KernelPoolError):
    """The user interrupted the cell that a hook was working on."""


@contextlib.asynccontextmanager
async def trial(session: AsyncSession, *, offline: bool = True) -> AsyncIterator[AsyncSession]:
    """A fork of the session to try code on. Its variables and its changes to files end with it.

    An `offline` trial has no network. Its cells pass only the other hooks that are required or that
    mask secrets. A kernel that cannot fork runs its cells again. `upload` and `download` use the
    trial's own version of its current folder.
    """
    policy = _checked(session).policy
    offline = offline and (policy.network or bool(policy.allow_hosts))
    how = ForkOptions(trial="offline" if offline else True)
    others = (hook for hook in session._owner._hooks if hook is not session._borrower)
    hooks = [*filter(_protects, others)]
    async with contextlib.AsyncExitStack() as stack:
        async with session._turn():
            if offline and not session._state.can_fork:
                raise CannotFork(
                    "the session's cells would have to run again, with the network open"
                )
            trials = session._trials(1, how, replay=True, hooks=hooks)
            [made] = await stack.enter_async_context(trials)
        yield made


async def touched_files(trial: AsyncSession) -> list[str] | None:
    """The existing files that a trial has changed, or was refused. Its new files are not listed.

    It is None if the trial's kernel has ended, so that this cannot be told.
    """
    async with _checked(trial)._turn():
        return (await trial._state.compare()).touched


async def run_hidden(
    session: AsyncSession, code: str, *, timeout: float | None = None, internal: bool = True
) -> Result:
    """Run code that stays out of the session's notebook and its count of cells.

    In Python the result has no `value` or `text`. To get data back, print it, assign it and use
    `session.get`, or call a function through `load`.

    `internal` code is the extension's own: it is not audited, and passes no hook but that of a
    notebook's `--secret`. So `mask` its result before you show it. Pass False for anything that a
    user or a model wrote.
    """
    limit = time_limit(timeout, _checked(session).policy)
    return await session._run_hidden(code, limit, internal=internal)


async def run_through(
    session: AsyncSession,
    code: str,
    launcher: Callable[[AsyncSession, str], Awaitable[str]],
    *,
    timeout: float | None = None,
    stdin: str | None = None,
    on_output: OnOutput | None = None,
) -> Result:
    """Run a user's code by way of other code, such as a profiler's, as one cell.

    Hooks and the audit see `code`. The kernel runs what `launcher(session, code)` returns.
    """
    check_cell(code, stdin, on_output)
    request = Request(time_limit(timeout, _checked(session).policy), stdin, on_output)

    async def perform(cell: CellRun) -> None:
        async with session._lend(None, False) as lent:
            launching = await launcher(lent, cell.code)
        await cell.execute(launching)

    async with session._turn():
        return await session._run(code, request, perform)


async def unless_interrupted(session: AsyncSession, work: Coroutine[Any, Any, T]) -> T:
    """Await a hook's long work. It is cancelled with `Interrupted` if the user interrupts."""
    task, cells = asyncio.ensure_future(work), [*session._context.running]
    try:
        while not (await asyncio.wait([task], timeout=_GLANCE))[0]:
            if any(cell.interrupted for cell in cells):
                raise Interrupted("it was interrupted")
        return task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])


class Details:
    """What a session knows about itself beyond its properties. Each is read when it is asked."""

    def __init__(self, session: AsyncSession) -> None:
        self._context, self._main = _checked(session)._context, session._state.main

    @property
    def dialect(self) -> str:
        """The cells' language: python, deno, bash or sql, whatever the kernel is named."""
        return self._main.language.dialect

    @property
    def version(self) -> str | None:
        """The version of the kernel's language."""
        return self._main.kernel.language_info.get("version")

    @property
    def sandbox(self) -> str:
        return self._main.kernel.sandbox.name

    @property
    def kernel_died(self) -> bool:
        """Whether the kernel has died since the last cell, so that its variables are lost."""
        return bool(self._main.kernel.exited or self._main.loss)

    @property
    def has_companions(self) -> bool:
        """Whether the session has started a kernel for `%%sql`, `%%js` or `%%ts` cells."""
        return bool(self._context.state.companions)

    @property
    def notebook_cell(self) -> int | None:
        """If a notebook is being run, the place of the present cell in the file."""
        return self._context.origin.cell if self._context.as_notebook else None

    @property
    def last_failure(self) -> tuple[str, Result] | None:
        """The code and the result, less its outputs, of the last cell that failed."""
        return self._context.last_failure

    def forget_failure(self) -> None:
        self._context.last_failure = None

    @property
    def replayed(self) -> list[str]:
        """For a kernel that cannot fork, the code that it has run, and the names given to `set`."""
        found = []
        for step in self._main.history.steps:
            header = step.requests[0].header if step.requests else None
            found += header.names if isinstance(header, SetValues) else [step.code.text]
        return found


def _checked(session: AsyncSession) -> AsyncSession:
    if not isinstance(session, AsyncSession):
        raise InvalidRequest(
            f"the SDK takes an AsyncSession, not {type(session).__name__}; "
            "in a hook, write the method as async def"
        )
    return session


def _protects(hook: object) -> bool:
    return bool(getattr(hook, "required", False) or getattr(hook, "_masks", False))
