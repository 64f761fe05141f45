"""Keeps a trial from changing real files until it wins a race.

Landlock cannot be lifted from a winner that is adopted, so the supervisor decides each call. That
stops mistakes, and not a cell that means harm: the sandbox is what confines.
"""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Callable

from .. import linux
from ..branching import Refused, calls
from ..branching.held import Held
from ..tracing import notices, stops
from ..tracing.stopped_call import After, StoppedCall
from . import redirects, untraced
from .mirror import Mirror


class Guard:
    """`kernel` is always a kernel's id."""

    def __init__(self, listen: Callable[[int, int], None]) -> None:
        """Where ptrace is denied, `listen(fd, kernel)` gets the listener of a kernel's calls."""
        self._listen = listen
        self._traced: dict[int, redirects.Redirects] = {}
        self._untraced: dict[int, untraced.Checks] = {}
        self._dismissed: set[int] = set()
        self._names: dict[int | None, str] = {}

    async def install(self, process: Held, kernel: int, is_traced: bool) -> None:
        """Have the calls of a held kernel stop for `redirect`, or else for `check`."""
        try:
            if is_traced:
                rules = redirects.rules(stops.TRACE | stops.TO_NOTE)
                await process.load_filter(calls.program(rules))
            elif linux.version() < (5, 5):
                raise OSError(errno.ENOSYS, "it needs Linux 5.5, without gVisor")
            else:
                program = calls.program(untraced.rules(calls.NOTIFY))
                self._listen(await notices.install(process, program), kernel)
        except OSError as error:
            raise Refused(
                f"this sandbox cannot keep a candidate's files apart ({error.strerror}); "
                "run the candidates on forks instead, or use bubblewrap"
            ) from None

    def admit(self, kernel: int, pid: int, mirror: Mirror, is_traced: bool) -> None:
        if is_traced:
            self._traced[kernel] = redirects.Redirects(mirror, pid)
        else:
            self._untraced[kernel] = untraced.Checks(mirror)

    def redirects(self, kernel: int) -> bool:
        return kernel in self._traced or kernel in self._dismissed

    def redirect(self, kernel: int, thread: int, number: int, arguments: list[int]) -> int | After:
        """Decide a stopped call of a traced trial or its descendant, as `Stops` asks."""
        if kernel in self._dismissed:  # it has outlived its trial, and has no files
            os.kill(thread, signal.SIGKILL)
            return errno.EROFS
        if not (name := self._name(number)):
            return 0
        call = StoppedCall(thread, name, arguments)
        try:
            self._traced[kernel].at_call(call)
        except ProcessLookupError:
            raise
        except OSError as error:
            return error.errno or errno.EIO
        except RecursionError:
            return errno.ENAMETOOLONG
        return call.begin() or 0

    def check(self, kernel: int, thread: int, number: int, arguments: list[int]) -> int:
        """The errno for a call of an untraced trial or its descendant, or 0 to let it go on."""
        if not ((trial := self._untraced.get(kernel)) and (name := self._name(number))):
            return 0
        try:
            return trial.decide(thread, name, arguments, self._untraced.values())
        except OSError:
            return errno.EROFS

    def made_in_place(self, kernel: int) -> list[str]:
        return sorted(self._untraced[kernel].made) if kernel in self._untraced else []

    def release(self, kernel: int) -> None:
        """Stop guarding a trial whose files are kept."""
        self.keep_what_it_made(kernel)
        self._traced.pop(kernel, None)

    def keep_what_it_made(self, kernel: int) -> None:
        if winner := self._untraced.pop(kernel, None):
            for other in self._untraced.values():
                other.made -= winner.made

    def dismiss(self, kernel: int) -> None:
        """Call it when a kernel has ended."""
        if self._traced.pop(kernel, None):
            self._dismissed.add(kernel)
        if loser := self._untraced.pop(kernel, None):
            loser.remove_what_it_made(self._untraced.values())

    def _name(self, number: int) -> str:
        self._names = self._names or {calls.number(name): name for name in calls.CALLS}
        return self._names.get(number, "")
