"""The user's side of `--pdb`: standard input, standard output and Ctrl-C."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

from ..formats.terminal import one_line, without_colour
from ..runner.job import Job
from ..runner.reports.text import failures, variables
from ..tasks import in_thread
from .console import print_text

_LONGEST_LINE = 1 << 20


class DebuggerTerminal:
    def __init__(self) -> None:
        self.echoes = os.isatty(0) and sys.stdout.isatty()
        self._unread = b""
        self._reading: asyncio.Future[bytes] | None = None
        self._is_mid_line = False

    @contextlib.contextmanager
    def attached(self, job: Job, interrupt: Callable[[], None]) -> Iterator[None]:
        if sys.stdout.isatty():
            print("\r\x1b[K", end="", flush=True)  # the line of progress
        lines = [f"Debugging {one_line(job.name)}. Type h for help, and q to leave."]
        lines += [f"    {line}" for line in (*failures(job), *variables(job))]
        self.write("\n".join([*lines, ""]))
        loop, before = asyncio.get_running_loop(), signal.getsignal(signal.SIGINT)
        if os.isatty(0):  # with commands from a pipe, Ctrl-C ends the run as usual
            signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(interrupt))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
            self.write("\n" * self._is_mid_line)

    def write(self, text: str) -> None:
        if plain := without_colour(text):  # a colour could hide what follows
            self._is_mid_line = not plain.endswith("\n")
            print_text(sys.stdout, plain)

    async def read_line(self) -> str | None:
        """A read outlasts a call that is cancelled, and the next call takes it over."""
        while b"\n" not in self._unread and len(self._unread) < _LONGEST_LINE:
            self._reading = self._reading or asyncio.ensure_future(in_thread(_read))
            data = await asyncio.shield(self._reading)
            self._reading, self._unread = None, self._unread + data
            if not data:
                break
        if not self._unread:
            return None
        line, _, self._unread = self._unread.partition(b"\n")
        self._is_mid_line &= not self.echoes
        return line.decode(getattr(sys.stdin, "encoding", "utf-8"), "replace").removesuffix("\r")


def _read() -> bytes:
    """Not through `sys.stdin`, whose lock a waiting thread would hold as Python exits."""
    try:
        return os.read(0, 1 << 16) if sys.stdin else b""
    except OSError:  # the terminal has gone
        return b""
