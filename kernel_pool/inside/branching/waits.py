"""In a copy, a wait of `multiprocessing` raises if only a lost process could end it.

Nothing tells who will use a queue or a lock. So a cell's wait with no time limit is made in steps,
and raises once the copy has no process, and each other thread of Python's waits with no limit too.
Another thread's wait never raises, since a later cell may end it. A cell that waits for such a
thread raises instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..noticing.wrapping import wrap
from . import calls, children, workers

_STEP = 0.05  # seconds
_ENDLESS = (
    "this would wait for ever: the kernel's child processes were left behind by a fork or a "
    "rollback; start new ones, with new queues and locks"
)
_THREAD_TIME = 6  # the low bits of the id of a thread's clock
_WAITS_FOR_PROCESSES = (
    *("multiprocessing.queues.", "multiprocessing.synchronize.", "multiprocessing.connection."),
    f"{__name__}.acquire",
)
_PLAIN_WAITS = (
    *("threading.wait", "threading.join", "threading._wait_for_tstate_lock"),
    *("concurrent.futures.thread._worker", *_WAITS_FOR_PROCESSES),
)
_HOUSEKEEPER = "jemalloc_bg_thd\n"  # a native thread that wakes by itself, and calls nobody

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
    if not _adapted:
        _adapt_threads()
    for name in modules - _adapted:
        _adapted.add(name)
        with contextlib.suppress(AttributeError):  # it is another version
            _ADAPTERS[name](sys.modules[name])


def is_on() -> bool:
    return bool(_adapted)


def _identity(fd: int) -> tuple[int, int]:
    info = os.fstat(fd)
    return info.st_dev, info.st_ino


def _is_watched(*fds: int) -> bool:
    is_cell = threading.current_thread() is threading.main_thread() and children.were_lost()
    return is_cell and all(_identity(fd) in _inherited for fd in fds)


def until_a_thread_acts(attempt: Callable[[float], Any]) -> Any:
    """For a wait that any thread can end, a native one too. See `_until`."""
    return _until(attempt, _all_sleepers)


def _until(
    attempt: Callable[[float], Any], sleepers: Callable[[], dict[int, int] | None] | None = None
) -> Any:
    """The first true result of `attempt`, which takes a time limit."""
    before = None
    while not (result := attempt(_STEP)):
        try:
            now = (sleepers or _sleepers)()
        except (KeyError, OSError):  # a thread has just begun or ended
            now = None
        if now is not None and now == before:  # so no thread has run during a whole attempt
            raise sys.modules["multiprocessing"].ProcessError(_ENDLESS)
        before = now
    return result


def _sleepers() -> dict[int, int] | None:
    """The processor time of each other thread of Python's, or None if anything may yet act."""
    others = _other_threads()
    times = _times(each.native_id or 0 for each in others)
    if not all(map(_waits_for_ever, others)) or signal.getitimer(signal.ITIMER_REAL)[0]:
        return None
    known = {each.ident for each in threading.enumerate()}  # `_thread` starts others
    return None if sys._current_frames().keys() - known or workers.any_running() else times  # pyright: ignore[reportPrivateUsage]


def _all_sleepers() -> dict[int, int] | None:
    """The same with the native threads. It is None too if no thread waits for a process."""
    if not any(_function_of(each).startswith(_WAITS_FOR_PROCESSES) for each in _other_threads()):
        return None
    tasks = {*map(int, os.listdir("/proc/self/task"))}
    tasks -= {each.native_id for each in threading.enumerate()}
    native = [each for each in tasks if _read(each, "comm") != _HOUSEKEEPER]
    times, of_python = _times(native), _sleepers()
    return times | of_python if of_python and all(map(_has_no_limit, native)) else None


def _other_threads() -> list[threading.Thread]:
    return [
        each
        for each in threading.enumerate()
        if each is not threading.current_thread() and type(each).__module__ != "tqdm._monitor"
    ]


def _times(tasks: Iterable[int]) -> dict[int, int]:
    return {each: time.clock_gettime_ns(~each << 3 | _THREAD_TIME) for each in tasks}


def _function_of(thread: threading.Thread) -> str:
    frame = sys._current_frames()[thread.ident or 0]  # pyright: ignore[reportPrivateUsage]
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def _waits_for_ever(thread: threading.Thread) -> bool:
    """A wait in any other function may be for a native thread, which is at work."""
    return _function_of(thread).startswith(_PLAIN_WAITS) and _has_no_limit(thread.native_id or 0)


def _has_no_limit(task: int) -> bool:
    """Whether a thread waits with no time limit, for a lock or for what the copy has inherited."""
    number, *arguments = _read(task, "syscall").split()
    if number == str(calls.number("futex")):
        return arguments[3] == "0x0"  # its time limit
    is_transfer = number in (str(calls.number("read")), str(calls.number("write")))
    return is_transfer and _identity(int(arguments[0], 16)) in _inherited


def _read(task: int, name: str) -> str:
    with open(f"/proc/self/task/{task}/{name}", errors="replace") as file:
        return file.read()


def _adapt_threads() -> None:
    """Futures, events and queues between threads wait on a `Condition`."""

    def wait(real: Any, condition: Any, timeout: float | None = None) -> bool:
        if timeout is not None or not (_is_watched() and condition._is_owned()):
            return real(condition, timeout)
        # The real method in steps would miss a notice that came between two of them.
        (waiter := threading.Lock()).acquire()
        condition._waiters.append(waiter)
        held = condition._release_save()
        try:
            return until_a_thread_acts(functools.partial(waiter.acquire, True))
        finally:
            condition._acquire_restore(held)
            with contextlib.suppress(ValueError):
                condition._waiters.remove(waiter)

    def join(real: Any, thread: threading.Thread, timeout: float | None = None) -> None:
        if timeout is None and _is_watched():
            until_a_thread_acts(lambda seconds: real(thread, seconds) or not thread.is_alive())
        else:
            real(thread, timeout)

    def pass_on(real: Any, source: Any, awaited: Any) -> None:
        if not awaited.done():  # or the cell's wait for it has raised
            real(source, awaited)

    wrap(threading.Condition, "wait", wait)
    wrap(threading.Thread, "join", join)
    wrap(sys.modules["asyncio.futures"], "_copy_future_state", pass_on)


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
