"""Keeps the signals that a traced thread ignores from cutting its system calls short.

Linux drops such a signal, unless the thread is traced: then it wakes the thread, for the tracer to
see. The usual one is the SIGCHLD of a child's end. Most calls then carry on by themselves, but
`epoll_wait` and a few others fail with EINTR, and a write to a full pipe returns early. So those
waits are made with the ignored signals blocked. So are writes larger than a pipe. Smaller ones are
too frequent to stop for, so one that was cut short is finished afterwards, in the same way.
"""

from __future__ import annotations

import errno
import os
import re
import select
import signal
import socket
import time
from typing import NamedTuple

from .. import processes
from ..branching import calls
from . import ptrace

_IGNORED_BY_DEFAULT = sum(
    1 << (number - 1) for number in (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
)
_SETS = re.compile(rb"^(?:SigPnd|ShdPnd|SigIgn|SigCgt):\s*(\w+)", re.MULTILINE)
# The call itself raises the first two, and a pause cuts a call short with no tracer too.
_BLAMELESS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCONT)
# On x86-64: write and sendto; then read, accept, recvfrom and the like, which fail with
# EINTR on a socket that has a timeout.
_WRITES = (1, 44)
_ON_SOCKETS = (*_WRITES, 0, 19, 20, 43, 45, 46, 47, 288)
_PIPE = 65536
_AT_ONCE = 0.05  # seconds, on a busy machine
_RESTART_UNLESS_HANDLED = 514  # ERESTARTNOHAND
_DATA, _SIZE = 13, 12  # the registers of a write's second and third arguments


def rules(action: int) -> list[calls.Rule]:
    """The calls to stop for."""
    # On Arm, a call's result replaces its first argument, so a write cannot be finished later.
    large = _PIPE if ptrace.IS_X86 else select.PIPE_BUF
    always = ("epoll_pwait2", "rt_sigtimedwait", "semop", "semtimedop", "io_getevents")
    return [
        *(calls.Rule(name, action) for name in always),
        *(calls.Rule(name, action, 3) for name in ("epoll_wait", "epoll_pwait")),  # with a timeout
        *(calls.Rule(name, action, 2, above=large) for name in ("write", "sendto")),
        calls.Rule("read", action, 2, above=1 << 20),  # as of /dev/urandom
        calls.Rule("getrandom", action, 1, above=select.PIPE_BUF),
        calls.Rule("recvfrom", action, 3, socket.MSG_WAITALL),
    ]


class _Shield(NamedTuple):
    blocked: int
    """The signals that the thread itself blocks."""
    since: float
    cut: list[int] | None = None
    """The thread's registers after a call that was cut short, while the rest of it is made."""


class Shields:
    """Each method is about a stopped thread, and returns the way to resume it."""

    def __init__(self) -> None:
        self._raised: dict[int, _Shield] = {}
        self._returning: dict[int, list[int]] = {}  # on their way back into a call that was cut
        self._restarted: set[int] = set()
        self._write = calls.number("write")
        self._with_own_mask = [calls.number(name) for name in ("epoll_pwait", "epoll_pwait2")]

    def at_call(self, thread: int, number: int, arguments: list[int]) -> int:
        if thread in self._raised:
            return ptrace.TO_NEXT_EDGE
        if number in self._with_own_mask and arguments[4]:
            return ptrace.CONTINUE
        if number == self._write and os.path.isfile(f"/proc/{thread}/fd/{arguments[0]}"):
            return ptrace.CONTINUE
        return self._raise(thread, None)

    def at_edge(self, thread: int) -> int:
        if cut := self._returning.pop(thread, None):
            return self._raise(thread, cut)
        if shield := self._raised.pop(thread, None):
            ptrace.block(thread, shield.blocked)
            if cut := shield.cut:
                done, more = cut[ptrace.RESULT], ptrace.registers(thread)[ptrace.RESULT]
                cut[ptrace.RESULT] = done + max(more, 0) if done > 0 else more
                ptrace.set_registers(thread, cut)
            elif thread in self._restarted:
                self._restarted.remove(thread)
            elif time.monotonic() < shield.since + _AT_ONCE:
                self._restart_if_woken(thread)
        return ptrace.CONTINUE

    def at_signal(self, thread: int, number: int) -> int:
        """Before a signal is delivered: if it is ignored, resume the call that it cut short."""
        self.call_off(thread)
        if not ptrace.IS_X86 or number in _BLAMELESS:
            return ptrace.CONTINUE
        cut = ptrace.registers(thread)
        call, done = cut[ptrace.NUMBER], cut[ptrace.RESULT]
        is_short = call in _WRITES and 0 < done < cut[_SIZE]
        has_failed = call in _ON_SOCKETS and done == -errno.EINTR
        if not ((is_short or has_failed) and _signals(thread)[0] >> (number - 1) & 1):
            return ptrace.CONTINUE
        rest = cut.copy()
        if is_short:
            rest[_DATA] += done
            rest[_SIZE] -= done
        ptrace.repeat_call(thread, rest)
        self._returning[thread] = cut
        return ptrace.TO_NEXT_EDGE

    def call_off(self, thread: int) -> None:
        """Let a call end as it was cut, since something else has come before the rest of it."""
        if cut := self._returning.pop(thread, None):
            ptrace.set_registers(thread, cut)

    def forget(self, thread: int) -> None:
        self._raised.pop(thread, None)
        self._returning.pop(thread, None)
        self._restarted.discard(thread)

    def _restart_if_woken(self, thread: int) -> None:
        """A signal may have woken it just before the shield went up, and then gone to another
        thread. A restart begins the timeout anew, so there is never a second.
        """
        values = ptrace.registers(thread)
        if values[ptrace.RESULT] == -errno.EINTR:
            values[ptrace.RESULT] = -_RESTART_UNLESS_HANDLED
            ptrace.set_registers(thread, values)
            self._restarted.add(thread)

    def _raise(self, thread: int, cut: list[int] | None) -> int:
        (ignored, pending), blocked = _signals(thread), ptrace.blocked(thread)
        if ignored & pending & ~blocked and not cut:  # too late to block, so it is delivered first
            ptrace.repeat_call(thread, ptrace.registers(thread))
            return ptrace.CONTINUE
        ptrace.block(thread, blocked | ignored)
        self._raised[thread] = _Shield(blocked, time.monotonic(), cut)
        return ptrace.TO_NEXT_EDGE


def _signals(thread: int) -> tuple[int, int]:
    """The signals that a thread ignores, and those that are pending."""
    found = _SETS.findall(processes.read_proc(f"/proc/{thread}/status"))
    if len(found) < 4:
        return 0, 0
    own, shared, ignored, caught = (int(each, 16) for each in found)
    return ignored | (_IGNORED_BY_DEFAULT & ~caught), own | shared
