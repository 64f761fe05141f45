"""In a copy, a wait of `multiprocessing` raises if only a lost process could end it.

Nothing tells who will use a queue or a lock. So a cell's wait with no time limit is made in steps,
and raises once the copy has no child, and each other thread of Python's waits with no limit too.
Another thread's wait never raises, since a later cell may end it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ..noticing.wrapping import wrap
from . import calls, children, workers

_STEP = 0.05  # seconds
_ENDLESS = (
    "this would wait for ever: the kernel's child processes were left behind by a fork or a "
    "rollback; start new ones, with new queues and locks"
)
_THREAD_TIME = 6  # the low bits of the id of a thread's clock
_PLAIN_WAITS = (
    *("threading.wait", "threading.join", "threading._wait_for_tstate_lock"),
    *("multiprocessing.queues.", "multiprocessing.synchronize.", "multiprocessing.connection."),
    *("concurrent.futures.thread._worker", f"{__name__}.acquire"),
)

_adapted: set[str] = set()
_inherited: set[tuple[int, int]] = set()
"""What was open when the copy was made. Only its own children can have the other end of those."""


def watch() -> None:
    """Call this in a copy, before its first cell."""
    if not children.were_lost() or not (modules := _ADAPTERS.keys() & sys.modules.keys()):
        return
    _inherited.clear()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            _inherited.add(_identity(int(fd)))
    for name in modules - _adapted:
        _adapted.add(name)
        with contextlib.suppress(AttributeError):  # it is another version
            _ADAPTERS[name](sys.modules[name])


def _identity(fd: int) -> tuple[int, int]:
    info = os.fstat(fd)
    return info.st_dev, info.st_ino


def _is_watched(*fds: int) -> bool:
    is_cell = threading.current_thread() is threading.main_thread() and children.were_lost()
    return is_cell and all(_identity(fd) in _inherited for fd in fds)


def _until(attempt: Callable[[float], Any]) -> Any:
    """The first true result of `attempt`, which takes a time limit."""
    before = None
    while not (result := attempt(_STEP)):
        now = _sleepers()
        if now is not None and now == before:  # so no thread has run during a whole attempt
            raise sys.modules["multiprocessing"].ProcessError(_ENDLESS)
        before = now
    return result


def _sleepers() -> dict[int, int] | None:
    """The processor time of each other thread, or None if a thread or a child may yet act."""
    others = [
        each
        for each in threading.enumerate()
        if each is not threading.current_thread() and type(each).__module__ != "tqdm._monitor"
    ]
    try:
        clocks = [~(each.native_id or 0) << 3 | _THREAD_TIME for each in others]
        times = {each: time.clock_gettime_ns(each) for each in clocks}
        return times if all(map(_waits_for_ever, others)) and not workers.any_running() else None
    except (KeyError, OSError):  # a thread has just ended
        return None


def _waits_for_ever(thread: threading.Thread) -> bool:
    """A wait in any other function may be for a native thread, which is at work."""
    frame = sys._current_frames()[thread.ident or 0]  # pyright: ignore[reportPrivateUsage]
    if not f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(_PLAIN_WAITS):
        return False
    with open(f"/proc/self/task/{thread.native_id}/syscall") as file:
        number, *arguments = file.read().split()
    if number == str(calls.number("futex")):
        return arguments[3] == "0x0"  # its time limit
    is_transfer = number in (str(calls.number("read")), str(calls.number("write")))
    return is_transfer and _identity(int(arguments[0], 16)) in _inherited


def _adapt_locks(module: Any) -> None:
    """Queues, events, conditions and barriers are made of these locks."""

    def acquire(lock: Any, block: bool = True, timeout: float | None = None) -> bool:
        if block and timeout is None and _is_watched():
            return _until(functools.partial(lock._semlock.acquire, True))
        return lock._semlock.acquire(block, timeout)

    def notify(real: Any, condition: Any, n: int = 1) -> None:
        try:
            real(condition, n)
        except sys.modules["multiprocessing"].ProcessError:  # a lost process was among the sleepers
            while condition._wait_semaphore.acquire(False):
                pass

    wrap(module.Condition, "notify", notify)
    # A property hides the method that each instance has bound for itself.
    module.SemLock.acquire = property(lambda lock: acquire.__get__(lock), lambda *_: None)
    module.SemLock.__enter__ = acquire
    module.Condition.acquire = property(lambda each: each._lock.acquire, lambda *_: None)


def _adapt_values(module: Any) -> None:
    """A `Value` or an `Array` has bound its lock's method too."""
    module.SynchronizedBase.acquire = property(lambda each: each._lock.acquire, lambda *_: None)


def _adapt_connections(module: Any) -> None:
    def when_ready(fd: int, event: int) -> int:
        (waits := select.poll()).register(fd, event)
        _until(lambda seconds: waits.poll(seconds * 1000))
        return fd

    def receive(real: Any, end: Any, size: int) -> Any:
        if not _is_watched(end._handle):
            return real(end, size)
        return real(end, size, lambda fd, size: os.read(when_ready(fd, select.POLLIN), size))

    def write(fd: int, data: memoryview) -> int:
        return os.write(when_ready(fd, select.POLLOUT), data[: select.PIPE_BUF])  # that much fits

    def send(real: Any, end: Any, data: Any) -> None:
        real(end, memoryview(data), write) if _is_watched(end._handle) else real(end, data)

    class Selector(module._WaitSelector):
        def select(self, timeout: float | None = None) -> Any:
            keys = self.get_map()
            are_pipes = all(isinstance(each.fileobj, module.Connection) for each in keys.values())
            if timeout is None and are_pipes and _is_watched(*keys):
                return _until(super().select)
            return super().select(timeout)

    wrap(module.Connection, "_recv", receive)
    wrap(module.Connection, "_send", send)
    module._WaitSelector = Selector


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "multiprocessing.synchronize": _adapt_locks,
    "multiprocessing.sharedctypes": _adapt_values,
    "multiprocessing.connection": _adapt_connections,
}
