"""Keeps the private files that a notebook's clean run starts with, for a session that resumes.

They are the files from before the first run, and what has been uploaded, or put in the working
folder, between runs. What the notebook wrote is not among them.
"""

import os
from collections.abc import Iterable

from ..errors import CannotFork
from ..inside.protocol import RestoreFiles, SaveFiles
from ..kernels.kernel import Kernel
from ..state.state import State


class PrivateFiles:
    """Each snapshot is held by a kernel with no process."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.start: Kernel | None = None
        """The files that a clean run starts with."""
        self._left: Kernel | None = None  # as the last run left them
        self._all: list[Kernel] = []
        self._problem = ""

    async def before_a_run(self) -> list[str]:
        """Bring `start` up to date. Returns the paths that were changed since the last run.

        One outside the working folder is absolute.
        """
        if self._problem:
            raise CannotFork(
                f"the notebook cannot start again on clean files, as {self._problem}; "
                "do that in a new session"
            )
        changed: list[str] = []
        if not self.start:
            self.start = await self._save_or_note()
        elif self._left:
            start, changed = await self._merge(self.start, self._left, await self._save())
            self.start = start if changed else self.start
        if self.start:
            holder = self._holder()
            question = SaveFiles(holder.folders, self.start.id, with_transfers=True)
            if path := await _ask(holder, question):
                self.start = holder
                changed.append(os.fsdecode(path))
        return changed

    async def after_a_run(self) -> None:
        if self.start and self._state.policy.workdir is None:
            self._left = await self._save_or_note()

    async def put_back(self) -> None:
        """Make the files those of `start`. The kernel must have ended."""
        if self.start:
            await self._restore(self.start, user=None)

    async def catch_up(self, earlier: Kernel | None) -> None:
        """After going back to a state whose run began on `earlier`, add what `start` has gained."""
        if earlier and self.start and earlier is not self.start:
            merged, _ = await self._merge(await self._save(), earlier, self.start)
            await self._restore(merged, user=self._state.main.kernel.id)

    def release(self, but: Iterable[Kernel | None] = ()) -> None:
        """Drop the snapshots that nothing needs."""
        needed = {self.start, self._left, *but}
        for each in [each for each in self._all if each not in needed]:
            self._all.remove(each)
            each.discard()

    def clear(self) -> None:
        self.start, self._left, self._problem = None, None, ""
        self.release()

    async def _save_or_note(self) -> Kernel | None:
        """With no room for a snapshot, this run can go on, and only the next cannot."""
        try:
            return await self._save() if self._state.main.kernel.changes_real_files else None
        except CannotFork as error:
            self._problem = str(error)
            return None

    async def _save(self) -> Kernel:
        holder = self._holder()
        await _ask(holder, SaveFiles(holder.folders))
        return holder

    async def _merge(self, onto: Kernel, old: Kernel, new: Kernel) -> tuple[Kernel, list[str]]:
        holder = self._holder()
        data = await _ask(holder, SaveFiles(holder.folders, onto.id, (old.id, new.id)))
        return holder, [*map(os.fsdecode, data.split(b"\0"))] if data else []

    async def _restore(self, holder: Kernel, user: int | None) -> None:
        if await _ask(holder, RestoreFiles(holder.folders, user)):
            raise CannotFork(
                "a notebook cannot start on clean files while a branch shares them; close the "
                "branch, or fork it with files of its own"
            )

    def _holder(self) -> Kernel:
        self._all.append(holder := self._state.main.kernel.placeholder())
        return holder


async def _ask(holder: Kernel, question: SaveFiles | RestoreFiles) -> bytes:
    _, problem, data = await holder.ask(question)
    if problem:
        raise CannotFork(problem[:500])
    return data
