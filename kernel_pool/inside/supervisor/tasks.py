"""Coroutines in the supervisor's loop, so that a slow copy delays no other kernel."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

_TURN = 0.01  # seconds
_Fd = TypeVar("_Fd", int, socket.socket)


class Fds:
    """Descriptors that a task keeps open. A new kernel, as a fork of the supervisor, closes all."""

    def __init__(self) -> None:
        self._kept: list[int | socket.socket] = []

    def add(self, fd: _Fd) -> _Fd:
        self._kept.append(fd)
        _open.add(self)
        return fd

    def close(self) -> None:
        _open.discard(self)
        while self._kept:
            fd = self._kept.pop()
            os.close(fd) if isinstance(fd, int) else fd.close()

    def __enter__(self) -> Fds:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_open: set[Fds] = set()
_turn_ends = 0.0


def close_all() -> None:
    for each in [*_open]:
        each.close()


@types.coroutine
def until_readable(source: socket.socket | None) -> Generator[Any, None, None]:
    """It also returns if the socket is closed. With None, it waits for the loop's next step."""
    yield source


async def take_turns() -> None:
    """Let the loop run, if this task has kept it waiting for a while."""
    if time.monotonic() > _turn_ends:
        await until_readable(None)


def finish(work: Coroutine[Any, Any, None]) -> None:
    """Do work that only takes turns, while the loop waits."""
    for _ in work.__await__():
        pass


Context = Callable[[], contextlib.AbstractContextManager[None]]
_Task = Coroutine[Any, None, None]


class Tasks:
    def __init__(self) -> None:
        self._waiting: dict[_Task, tuple[socket.socket | None, Context]] = {}

    def start(self, task: _Task, context: Context = contextlib.nullcontext) -> None:
        """Run a task until it waits. Each of its steps runs inside `context()`."""
        global _turn_ends
        _turn_ends = time.monotonic() + _TURN
        with context(), contextlib.suppress(StopIteration):
            self._waiting[task] = task.send(None), context

    def register(self, waits: select.poll) -> bool:
        """Add what the tasks wait for. Returns whether one can go on at once."""
        fds = [source.fileno() if source else -1 for source, _ in self._waiting.values()]
        for fd in fds:
            if fd >= 0:
                waits.register(fd, select.POLLIN)
        return any(fd < 0 for fd in fds)

    def step(self, ready: dict[int, int]) -> None:
        for task, (source, context) in [*self._waiting.items()]:
            if not source or source.fileno() < 0 or source.fileno() in ready:
                del self._waiting[task]
                self.start(task, context)
