"""Checkpoints: forks of a session's state that sleep until it goes back to one."""

import asyncio
import contextlib
import time

from ..errors import InvalidRequest
from .state import CHECKPOINT, State


class Checkpoint:
    """Made by `Session.checkpoint`, for `Session.rollback`."""

    def __init__(self, owner: "Checkpoints", number: int, name: str, saved: State) -> None:
        self.number = number
        self.left_behind = saved.left_behind
        """The child processes and connections that a rollback to it will not bring back."""
        self._owner, self._name = owner, name or str(number)
        self._key = name or f"@{number}"  # for %undo, where a bare number counts cells
        self._made = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._why_gone = "it was released"

    def release(self) -> None:
        """Free its memory. Any thread may call this, and it does not wait."""
        with contextlib.suppress(RuntimeError):  # the pool has closed
            self._loop.call_soon_threadsafe(self._owner.drop, self)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.number}>"


class Checkpoints:
    """The checkpoints of one session. Past the limit, the one unused for longest is dropped."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._made = 0
        self._saved: dict[Checkpoint, State] = {}  # the latest used is last

    @property
    def latest(self) -> Checkpoint | None:
        """The checkpoint that was last made or used."""
        return next(reversed(self._saved), None)

    def __contains__(self, checkpoint: object) -> bool:
        return checkpoint in self._saved

    def all(self) -> list[tuple[Checkpoint, State]]:
        """The one that was last made or used is first."""
        return [*reversed(self._saved.items())]

    async def add(self, state: State, replay: bool, name: str = "") -> Checkpoint:
        """Save the state. The new checkpoint replaces one of the same name."""
        saved = await state.fork(CHECKPOINT, replay=replay)
        self._made += 1
        for old in [each for each in self._saved if each._name == name]:
            self.drop(old)
        self._saved[made := Checkpoint(self, self._made, name, saved)] = saved
        if len(self._saved) > self.limit:
            oldest = next(iter(self._saved))
            oldest._why_gone = f"only the last {self.limit} used are kept; raise max_checkpoints"
            self.drop(oldest)
        return made

    async def check(self, checkpoint: Checkpoint) -> None:
        """Raise unless it is one of these."""
        if not isinstance(checkpoint, Checkpoint) or checkpoint._owner is not self:
            raise InvalidRequest(
                f"{checkpoint!r:.80} is not a checkpoint of this session; use its checkpoint()"
            )
        await asyncio.sleep(0)  # a release that was just asked for comes first
        if checkpoint not in self._saved:
            raise InvalidRequest(f"checkpoint {checkpoint.number} is gone: {checkpoint._why_gone}")

    async def roll_back(self, state: State, checkpoint: Checkpoint, *, keep_log: bool) -> None:
        await self.check(checkpoint)
        saved = self._saved[checkpoint] = self._saved.pop(checkpoint)
        await state.restore(saved, keep_log=keep_log)

    def find(self, key: str | int | None) -> Checkpoint:
        """The checkpoint with this name or number. With no key, the latest."""
        for each in reversed(self._saved):
            if key in (None, "") or str(key).removeprefix("@") in (each._name, str(each.number)):
                return each
        if not self._saved:
            raise InvalidRequest("there is no checkpoint to go back to; make one first")
        known = ", ".join(str(e.number) if type(key) is int else e._key for e in self._saved)
        raise InvalidRequest(f"the session has no checkpoint {key!r:.80}; use one of {known:.500}")

    def drop(self, checkpoint: Checkpoint) -> None:
        if saved := self._saved.pop(checkpoint, None):
            saved.discard()

    def clear(self) -> None:
        for checkpoint in list(self._saved):
            self.drop(checkpoint)
