"""States that a session can go back to."""

import asyncio
import contextlib
from collections.abc import Callable

from ..errors import InvalidRequest
from . import branches
from .engine import Engine
from .transcript import Transcript


class Checkpoint:
    """Made by `Session.checkpoint`, for `Session.rollback`."""

    def __init__(self, number: int, left_behind: tuple[str, ...], drop: Callable[[], None]) -> None:
        self.number = number
        self.left_behind = left_behind
        """The threads, child processes and sockets that a rollback to it will not bring back."""
        self._name = str(number)
        self._drop = drop
        self._loop = asyncio.get_running_loop()
        self._owner: object = None
        self._why_gone = "it was released"

    def release(self) -> None:
        """Free its memory. Any thread may call this, and it does not wait."""
        with contextlib.suppress(RuntimeError):  # the pool has closed
            self._loop.call_soon_threadsafe(self._drop)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.number}>"


class Checkpoints:
    def __init__(self, most: int) -> None:
        self._most = most
        self._made = 0
        self._kept: dict[Checkpoint, tuple[Engine, Transcript]] = {}  # the latest used is last

    async def add(
        self, engine: Engine, transcript: Transcript, replay: bool, name: str = ""
    ) -> Checkpoint:
        """It replaces one of the same name."""
        saved = await branches.copy_live(engine, replay, park=True)
        if engine.closed:
            branches.discard(saved)
            engine.check_open()
        self._made += 1
        made = Checkpoint(self._made, left_behind(saved), lambda: self._drop(made))
        made._owner, made._name = self, name or made._name
        for old in [each for each in self._kept if each._name == name]:
            self._drop(old)
        self._kept[made] = saved, transcript.copy()
        if len(self._kept) > self._most:
            oldest = next(iter(self._kept))
            oldest._why_gone = f"only the last {self._most} used are kept; raise max_checkpoints"
            self._drop(oldest)
        return made

    @property
    def latest(self) -> Checkpoint | None:
        """The one last made or used."""
        return next(reversed(self._kept), None)

    def find(self, key: str | int | None) -> Checkpoint:
        """By its name or its number, or else the latest."""
        for each in reversed(self._kept):
            if key in (None, "") or str(key) in (each._name, str(each.number)):
                return each
        if not self._kept:
            raise InvalidRequest("the session has no checkpoint; make one before a risky cell")
        known = ", ".join(each._name for each in self._kept)
        raise InvalidRequest(f"the session has no checkpoint {key!r:.80}; use one of {known:.500}")

    async def roll_back(self, engine: Engine, checkpoint: Checkpoint) -> Transcript:
        """The present state is given up only once the other is running."""
        if not isinstance(checkpoint, Checkpoint) or checkpoint._owner is not self:
            raise InvalidRequest(
                f"{checkpoint!r:.80} is not a checkpoint of this session; use its checkpoint()"
            )
        await asyncio.sleep(0)  # a release that was just asked for comes first
        if checkpoint not in self._kept:
            raise InvalidRequest(f"checkpoint {checkpoint.number} is gone: {checkpoint._why_gone}")
        saved, transcript = self._kept[checkpoint] = self._kept.pop(checkpoint)
        for each in engine.family:
            await each.settle()
        branches.become(engine, await branches.copy(saved, replacing=True))
        return transcript.copy()

    def clear(self) -> None:
        for checkpoint in list(self._kept):
            self._drop(checkpoint)

    def _drop(self, checkpoint: Checkpoint) -> None:
        if kept := self._kept.pop(checkpoint, None):
            branches.discard(kept[0])


def left_behind(engine: Engine) -> tuple[str, ...]:
    return tuple(name for each in engine.family for name in each.left_behind)
