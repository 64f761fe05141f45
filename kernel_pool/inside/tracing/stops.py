"""Stops the system calls that a kernel's filter names, until the supervisor has looked at them.

The supervisor traces the kernel and all its descendants with ptrace. Only SIGKILL can end such a
stop, so no signal makes a stopped call fail. Everything else that ptrace reports is passed on as
if there were no tracer. Cells themselves are denied ptrace.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import signal
from collections.abc import Callable, Collection
from typing import Any

from .. import linux, processes
from ..branching import calls
from ..branching.held import Held
from . import ptrace, shields
from .stopped_call import After

TO_NOTE, _TO_SHIELD = range(2)
"""The tags by which a filter says why it stops a call."""
TRACE = 0x7FF00000
"""A filter's action, to which it adds a tag."""
OLDEST_LINUX = (5, 7)
"""Before it, reading the memory of a process whose thread calls exec could block us for ever."""

_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_RELATIVES = re.compile(rb"^(?:Tgid|PPid):\s*(\d+)", re.MULTILINE)


def denial(isolation: dict[str, Any]) -> bytes | None:
    """The filter that keeps ptrace from a kernel. A sandbox that has a filter of ours leaves
    ptrace open for the supervisor, on these machines.
    """
    is_filtered = isolation.get("by") in ("landlock", "namespaces") or isolation.get("seccomp")
    if not (is_filtered and calls.is_known_machine()):
        return None
    return calls.program([calls.Rule("ptrace", calls.failing(errno.EPERM))], hiding=False)


class Stops:
    """The supervisor's side. It does all waiting for processes, since stops come the same way."""

    def __init__(
        self,
        decide: Callable[[int, int, int, list[int]], int | After],
    ) -> None:
        """`decide(kernel, thread, call, arguments)` returns an errno, or 0 to let the call go on,
        or something to do when it has ended.
        """
        self.ended: list[tuple[int, int]] = []
        """The id and return code of each process that has ended, for the caller to take."""
        self.kernel_of: dict[int, int] = {}
        """For each traced thread, the id of the kernel that it came from."""
        self._decide = decide
        self._after: dict[int, After] = {}
        self._early: set[int] = set()  # seen before the one that started them had said so
        self._paused: dict[int, int | None] = {}  # for each thread, the stop at which it waits
        self._shields: shields.Shields | None = None

    async def enter(self, process: Held, kernel: int) -> bool:
        """Trace a held kernel whose threads have not started. Returns False if that cannot be."""
        if process.pid in self.kernel_of:  # a fork of one that is traced
            return True
        if not calls.is_known_machine() or linux.version() < OLDEST_LINUX:
            return False
        try:
            ptrace.seize(process.pid)
        except OSError:
            return False
        self.kernel_of[process.pid] = kernel
        self._shields = self._shields or shields.Shields()
        await process.load_filter(calls.program(shields.rules(TRACE | _TO_SHIELD)))
        return True

    def pause_children(self, kernel: int, pid: int) -> None:
        """Have a held kernel's descendants wait at their next stopped call, until `go_on`.

        A child that it starts later does not wait, since its thread may be in vfork meanwhile.
        """
        for thread, owner in self.kernel_of.items():
            if owner == kernel and not os.path.exists(f"/proc/{pid}/task/{thread}"):
                self._paused.setdefault(thread)

    def go_on(self, kernel: int) -> None:
        for thread in [each for each in self._paused if self.kernel_of[each] == kernel]:
            if (status := self._paused.pop(thread)) is not None:
                self._take(thread, status)

    def serve(self) -> None:
        """Take all that has happened to our processes. Call it after each SIGCHLD."""
        found = []
        with contextlib.suppress(ChildProcessError):
            while (each := os.waitpid(-1, os.WNOHANG))[0]:
                found.append(each)
        for thread, status in found:
            self._take(thread, status)

    def wait_for(self, children: Collection[int]) -> None:
        """Reap these. A traced one ends only once each of its threads has been reaped."""
        left = set(children)
        with contextlib.suppress(ChildProcessError):
            while left:
                thread, status = os.waitpid(-1, 0)
                self._take(thread, status)
                if thread in left and not os.WIFSTOPPED(status):
                    left.remove(thread)
                    self.ended.pop()

    def _take(self, thread: int, status: int) -> None:
        if thread in self._paused and status >> 16 == ptrace.SECCOMP:
            self._paused[thread] = status
        elif os.WIFSTOPPED(status):
            try:  # noqa: SIM105  (it is the cost of each watched call)
                self._resume(thread, status >> 16, os.WSTOPSIG(status))
            except ProcessLookupError:
                pass
        else:
            self.ended.append((thread, os.waitstatus_to_exitcode(status)))
            self._after.pop(thread, None)
            self._paused.pop(thread, None)
            if self.kernel_of.pop(thread, None) is not None and self._shields:
                self._shields.forget(thread)

    def _resume(self, thread: int, event: int, number: int) -> None:
        if not self._shields:  # a child made us its tracer, where there is no sandbox to deny it
            ptrace.resume(thread, signal=number)
            return
        if thread not in self.kernel_of:
            self._meet(thread)
        how, delivered = ptrace.CONTINUE, 0
        if event == ptrace.SECCOMP:
            how = self._at_call(thread, self._shields)
        elif event in ptrace.BIRTHS:
            if (child := ptrace.newborn(thread)) in self._early:
                self._early.remove(child)
            else:
                self._inherit(child, thread)
        elif event == ptrace.GROUP_STOP:
            self._shields.call_off(thread)
            how = ptrace.LISTEN if number in _STOPPING else how  # it then waits for SIGCONT
        elif number == ptrace.EDGE:
            how = self._at_edge(thread, self._shields)
        else:
            how, delivered = self._shields.at_signal(thread, number), number
        ptrace.resume(thread, how, delivered)

    def _at_call(self, thread: int, shielded: shields.Shields) -> int:
        call, arguments, tag = ptrace.held_call(thread)
        if tag == _TO_SHIELD:
            return shielded.at_call(thread, call, arguments)
        if not isinstance(
            said := self._decide(self.kernel_of[thread], thread, call, arguments), int
        ):
            self._after[thread] = said
            return ptrace.TO_NEXT_EDGE
        if said:
            ptrace.fail_call(thread, said)
        return ptrace.CONTINUE

    def _at_edge(self, thread: int, shielded: shields.Shields) -> int:
        if not (after := self._after.pop(thread, None)):
            return shielded.at_edge(thread)
        with contextlib.suppress(OSError):  # it has been killed
            after()
        return ptrace.CONTINUE

    def _meet(self, thread: int) -> None:
        """Find a new thread's kernel from its parent, which is stopped until it has told us."""
        relatives = map(int, _RELATIVES.findall(processes.read_proc(f"/proc/{thread}/status")))
        self._inherit(thread, next((each for each in relatives if each in self.kernel_of), 0))
        self._early.add(thread)

    def _inherit(self, thread: int, parent: int) -> None:
        self.kernel_of[thread] = self.kernel_of.get(parent, -1)
        if parent in self._paused:
            self._paused[thread] = None
