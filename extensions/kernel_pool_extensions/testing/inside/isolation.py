"""Contains a bad call with forks, limits, and a watch for side effects.

The sandbox is what protects the host. The watch is needed since the tests will later be run outside
it, where a made-up argument must not name a file to be deleted.
"""

from __future__ import annotations

import io
import mmap
import os
import signal
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

from kernel_pool.sdk.inside import Fork

Send = Callable[[Any], None]

SLOW, HUNGRY, DEEP = "takes too long", "takes too much memory", "recurses too deeply"
_HEAD = struct.Struct("qqq")
_EFFECTS = {
    **dict.fromkeys(("socket", "urllib", "webbrowser"), "uses the network"),
    **dict.fromkeys(("os", "shutil", "tempfile", "subprocess"), "uses files or processes"),
}


class Refused(BaseException):
    """Ends a call that no test should make."""


class Progress:
    """Memory shared with a fork, so that the next fork can go on after a call that killed it."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 4096)

    def write(self, place: int, effort: int, case: str = "") -> None:
        """Save the index of the next item, the effort spent, and the case that is being tried."""
        text = case.encode("ascii", "replace")[:4000]
        self._memory[: _HEAD.size + len(text)] = _HEAD.pack(place, effort, len(text)) + text

    def read(self) -> tuple[int, int, str]:
        place, effort, size = _HEAD.unpack_from(self._memory)
        return place, effort, self._memory[_HEAD.size : _HEAD.size + size].decode()


def in_fork(work: Callable[[Send], None], until: float, memory_mb: int) -> tuple[list[Any], str]:
    """Run `work` in a fork until `until`. Return its messages, and why it ended early, or ""."""

    def limited(parent: Fork) -> None:
        parent.limit_memory(memory_mb)
        work(parent.send)

    worker, messages = Fork(limited, pickled=True), []
    try:
        for message in worker.messages(until - time.monotonic()):
            messages.append(message)
    except TimeoutError:
        return messages, SLOW
    finally:
        exit_code = worker.end()
    if -exit_code in (signal.SIGPROF, signal.SIGALRM):
        return messages, SLOW
    return messages, "ends the process" if exit_code else ""


def allow(seconds: float) -> None:
    """Have this process die after so much more CPU time, even in C code or a bare `except`."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds and 4 + 10 * seconds)


class Watch:
    """Blocks side effects in a fork while it is `on`. `why` describes the last one blocked."""

    def __init__(self) -> None:
        self.on, self.why = False, ""
        self.printed = sys.stdout = _Printed()
        self._readable = tuple(os.path.join(path, "") for path in (*sys.path, sys.prefix) if path)
        sys.stderr, sys.stdin = _Printed(), _Keyboard(self)
        for number in (signal.SIGPROF, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        sys.addaudithook(self._audit)
        # These have no audit event. What a call does if a file exists cannot be seen here.
        for name in ("stat", "lstat", "access"):
            setattr(os, name, self._watched(getattr(os, name)))

    def _watched(self, look: Callable[..., Any]) -> Callable[..., Any]:
        def watched(path: Any, *more: Any, **options: Any) -> Any:
            if not any(each.startswith(f"{path}/") for each in self._readable if path):
                self._audit("os.listdir", (path,))
            return look(path, *more, **options)

        return watched

    def begin(self) -> None:
        self.on, self.why, self.printed.text = True, "", ""

    def refuse(self, why: str) -> Any:
        self.why = why
        raise Refused

    def _audit(self, event: str, about: tuple[Any, ...]) -> None:
        if not self.on or event == "object.__getattr__":
            return
        if event in ("open", "os.listdir", "os.scandir"):
            is_writing = event == "open" and about[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
            if is_writing or not f"{about[0]}/".startswith(self._readable):
                self.refuse(_EFFECTS["os"])
        elif event == "socket.__new__":
            return  # asyncio makes a pair for itself
        elif why := _EFFECTS.get(event.partition(".")[0]):
            self.refuse(why)


class _Printed(io.TextIOBase):
    text = ""

    def write(self, text: str) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        if len(self.text) < 2000:
            self.text += text[:2000]
        return len(text)


class _Keyboard(io.TextIOBase):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def read(self, *_: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        self._watch.refuse("reads standard input")

    readline = read  # pyright: ignore[reportAssignmentType]
