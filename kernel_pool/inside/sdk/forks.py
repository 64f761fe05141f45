"""`Fork`: a function that runs in a forked process, so that a hang or a crash costs only that.

It is a plain fork. A session's own `fork` costs twice as much, as its copy must be a whole kernel.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import json
import os
import pickle
import resource
import select
import signal
import socket
import stat
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_HEAD = 4  # bytes, which give the size of the message after them
_MAX_MESSAGE = 256 << 20
_GLANCE = 0.1  # seconds between looks at whether the worker has ended


class Fork:
    """Starts `work(fork)` in a forked worker. Both sides can then `send` and `receive` messages.

    The parent must call `end`. A `detached` worker has a process group of its own, no input or
    output, and none of the kernel's connections; use that when the parent is a kernel. Messages are
    JSON, unless they are `pickled`, which lets the worker run code in its parent.
    """

    def __init__(
        self, work: Callable[[Fork], object], *, detached: bool = False, pickled: bool = False
    ) -> None:
        # The functions are looked up now, since the work may replace those of a module.
        self._dumps, self._loads = (
            (pickle.dumps, pickle.loads) if pickled else (json.dumps, json.loads)
        )
        self._detached, self._received = detached, bytearray()
        self._exit_code: int | None = None
        self._socket, theirs = socket.socketpair()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the kernel's threads
            self._pid = os.fork()
        self._sender = os.getpid()
        if not self._pid:
            self._socket, theirs = theirs, self._socket
        theirs.close()
        self._socket.setblocking(True)  # whatever default timeout the user's code has set
        if not self._pid:
            self._work(work)

    def send(self, message: Any) -> None:
        """Raises OSError if the other side has ended. A worker's own forks send nothing."""
        if os.getpid() == self._sender:
            data = self._dumps(message)
            data = data.encode() if isinstance(data, str) else data
            self._socket.sendall(len(data).to_bytes(_HEAD, "big") + data)

    def receive(self, seconds: float | None = None) -> Any:
        """The next message. Raises TimeoutError if none came in time, and EOFError if none will."""
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        while (data := self._take()) is None:
            left = max(deadline - time.monotonic(), 0)
            has_ended = self._has_ended()  # a child of the worker may keep the socket open
            if waiting.poll(0 if has_ended else min(left, _GLANCE) * 1000):
                self._read()
            elif has_ended:
                raise EOFError
            elif not left:
                raise TimeoutError
        try:
            return self._loads(data)
        except (ValueError, RecursionError, pickle.UnpicklingError):
            raise EOFError from None

    def messages(self, seconds: float) -> Iterator[Any]:
        """Each message until the other side ends. Raises TimeoutError if that takes longer."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(EOFError):
            while True:
                yield self.receive(deadline - time.monotonic())

    @staticmethod
    def limit_memory(megabytes: int) -> None:
        """In a worker: beyond this much more it gets a MemoryError, and the kernel lives on."""
        with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as file:
            limit = int(file.read().split()[5]) * resource.getpagesize() + (megabytes << 20)
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def fileno(self) -> int:
        """Lets `select` wait for several workers. Then read all that has come, by `messages(0)`."""
        return self._socket.fileno()

    def end(self) -> int:
        """Kill the worker, and a detached one's group. Returns its exit code, or minus a signal."""
        if self._exit_code is None:
            for pid in [-self._pid] * self._detached + [self._pid]:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            self._exit_code = -signal.SIGKILL
            with contextlib.suppress(ChildProcessError):
                self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._socket.close()
        return self._exit_code

    def _work(self, work: Callable[[Fork], object]) -> None:
        leave, exit_code = os._exit, 1
        try:
            if self._detached:
                _detach(self._socket.fileno())
            work(self)
            exit_code = 0
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            leave(exit_code)

    def _take(self) -> bytes | None:
        size = int.from_bytes(self._received[:_HEAD], "big")
        if size > _MAX_MESSAGE:
            raise EOFError
        if len(self._received) < _HEAD + size:
            return None
        data = bytes(self._received[_HEAD : _HEAD + size])
        del self._received[: _HEAD + size]
        return data

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._received += data

    def _has_ended(self) -> bool:
        try:
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            return bool(self._pid and os.waitid(os.P_PID, self._pid, flags))
        except ChildProcessError:
            return True


def _detach(kept: int) -> None:
    """Make this fork of a kernel an ordinary process, which cannot speak for the kernel."""
    os.setsid()
    gc.freeze()  # or a collection would copy each page, and finalize the kernel's objects
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGVTALRM):
        signal.signal(number, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {kept, nowhere}:
        with contextlib.suppress(OSError):  # a library may still need a file that it has opened
            if descriptor < 3 or not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.dup2(nowhere, descriptor, descriptor < 3)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = open(1, "w", errors="replace", closefd=False)  # noqa: SIM115
    sys.displayhook, sys.excepthook = sys.__displayhook__, sys.__excepthook__
    builtins.input = _input
    if events := sys.modules.get("asyncio.events"):
        events._set_running_loop(None)


def _input(prompt: object = "") -> str:
    """Python's usual `input`. The kernel's would ask the host."""
    sys.stdout.write(str(prompt))
    if not (line := sys.stdin.readline()):
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")
