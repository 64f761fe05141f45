"""`Control`: what Jupyter's bridge and the servers do with a session beyond its public methods.

They use no private member of a session but through this class.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import IO, Any

from ..errors import Closed
from ..hooks import Cell
from ..inside import boot
from ..kernels.kernel import Kernel
from ..kernels.languages import Language
from ..local_run import LocalRun
from ..result import Result
from ..state.checkpoints import Checkpoint
from ..workdir import transfer
from .hook_chain import HookChain
from .run import CellRun, Outcome, Request
from .safeguards import exposed_token
from .session import AsyncSession


class Control:
    def __init__(self, session: AsyncSession) -> None:
        self.session = session
        self._context, self._state = session._context, session._state

    @property
    def language(self) -> Language:
        return self._state.main.language

    @property
    def kernel(self) -> Kernel:
        """The main kernel. A restart or a rollback replaces it."""
        return self._state.main.kernel

    @property
    def hooks(self) -> Sequence[Any]:
        return self.session._hooks

    @property
    def calls(self) -> int:
        """How many calls are running, or waiting for their turn."""
        return self.session._queued

    def has_turn(self, task: asyncio.Task[Any]) -> bool:
        return self.session._holder is task

    def hook_chain(self) -> HookChain:
        """The session's hooks, for output that belongs to no running cell."""
        cell = Cell("", self.session.language, len(self._state.log.cells), self.session.id)
        return HookChain(self.hooks, cell, self.session._lend)

    async def run(self, code: str, request: Request, begin: Callable[[], bool]) -> Result:
        """Run a cell. `begin` is called when its turn comes, and returns False to interrupt it."""
        async with self.session._turn():
            return await self.session._run(code, request, None if begin() else _interrupt_early)

    def interrupt(self, *, insist: bool = False) -> None:
        """Interrupt the running cell. With `insist`, a kernel that does not stop is killed."""
        self._state.interrupt(insist=insist)

    def send_input(self, text: str) -> None:
        """Answer the running cell's `input()`."""
        for slot in (each for each in self._state.slots if each.execution):
            slot.kernel.send("input_reply", {"status": "ok", "value": text}, channel="stdin")

    async def replace_dead_kernel(self) -> None:
        """Replace a kernel that has died, unless a call is under way, which will replace it."""
        if self.kernel.exited and not self.calls:
            async with self.session._turn():
                await self._state.ready()

    def find_checkpoint(self, number: int | None) -> Checkpoint:
        """The checkpoint with this number, or else the latest."""
        return self._context.checkpoints.find(number)

    async def download(self, name: str, limit: int, remedy: str) -> bytes:
        """A file of at most `limit` bytes. The error for a larger one ends with `remedy`."""
        async with self.session._turn():
            return await transfer.download(await self._state.ready(), name, limit, remedy)

    async def refuse_folder(self, name: str) -> None:
        """Raise InvalidRequest, as `download` does without `to`, if it is a folder."""
        async with self.session._turn():
            await transfer.refuse_folder(await self._state.ready(), name)

    async def add_packages(self, archive: IO[bytes]) -> Outcome:
        """Unpack a tar file of Python packages where `%pip` would put them."""
        async with self.session._turn():
            path = await transfer.send(await self._state.ready(), archive)
            module = f"__import__('sys').modules['{boot.NAME}.kernels.pip_magic']"
            code = f"{module}.adopt({path!r})"
            return await self._context.run_internal(code, self.session.policy.timeout)

    def keep_undo(self, at_least: int, notebook: str = "") -> None:
        """Keep the states before so many cells, or as many as the pool says if that is more.

        An undo does not name the file `notebook` among those that cells changed.
        """
        history, limit = self._context.undo, max(at_least, self.session._registry.undo)
        history.keep(limit)
        history.files.notebook = notebook
        if not limit:
            history.clear()
            history.is_on = history.rewinds = False

    def note_change(self, what: str) -> None:
        """Note that a message to the kernel may change its state. `what` names the sender."""
        self._context.undo.note_change(what)

    @property
    def checkpoint_names(self) -> list[str]:
        return [each._key for each, _ in self._context.checkpoints.all()]

    async def restart_as_in_jupyter(self) -> None:
        """Restart in the same sandbox, after the exit handlers have had Jupyter's time."""
        self._state.interrupt(insist=True)
        async with self.session._turn():
            await self._state.settle()
            await self.session._end_as_in_jupyter()
        await self.session.restart()

    def needs_new_sandbox(self) -> bool:
        """Whether the host has changed in a way that this sandbox cannot follow."""
        return bool(self.kernel.supervisor.why_outdated() or exposed_token(self.kernel))

    def compare_with(self, local_run: LocalRun) -> None:
        """Have each cell report where the sandbox made it differ from a local run."""
        self._context.safeguards.local_run = local_run

    def report_loss(self, why: str) -> None:
        """Have the next result say that the state was lost, and why."""
        self._state.main.loss = why

    def begin_closing(self, error: tuple[type[Closed], str] | None = None) -> asyncio.Future[None]:
        """Close the session. Calls then raise `error`. The future ends when its processes have."""
        self._state.why_closed = error or self._state.why_closed
        return self.session._begin_closing()


async def _interrupt_early(cell: CellRun) -> None:
    cell.outcome.fail("interrupted", "the cell was interrupted before it began")
