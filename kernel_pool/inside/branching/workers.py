"""What becomes of worker processes in a copy: their pool starts new ones, or raises at once.

`children.py` makes the workers look killed. That is enough for `ProcessPoolExecutor` and loky,
which mark themselves as broken. The pools here would wait for ever, or reach the original's.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import stat
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from ..noticing.wrapping import wrap
from . import children

_TRACKERS = (
    "multiprocessing.resource_tracker",
    "joblib.externals.loky.backend.resource_tracker",
    "loky.backend.resource_tracker",
)
_EXECUTORS = ("joblib.externals.loky.reusable_executor", "loky.reusable_executor")
_LOST = "its processes were left behind by a fork or a rollback; make a new one"
_PATIENCE = 1  # seconds, for a thread that is about to end

_lost_executors: weakref.WeakSet[Any] = weakref.WeakSet()
_lost_managers: set[Any] = set()


def replaceable() -> list[int]:
    """The children that a copy starts again when it needs them."""
    found = [each._pid for each in _trackers() if each._pid]
    for name in _EXECUTORS:
        executor: Any = getattr(sys.modules.get(name), "_executor", None)
        if not getattr(executor, "_pending_work_items", True):
            found += [*(executor._processes or ())]
    return found


def any_running() -> bool:
    """Whether a descendant is alive, other than those that only keep books or start workers."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    spared = {getattr(server, "_forkserver_pid", None), *(each._pid for each in _trackers())}
    running = sys.modules["multiprocessing"].active_children() or {*children.living()} - spared
    return bool(running or children.orphans())


def let_go() -> None:
    """In a copy, part each pool from the original's processes."""
    for tracker in _trackers():
        tracker._fd = tracker._pid = None
    for module in filter(None, map(sys.modules.get, _EXECUTORS)):
        if executor := vars(module).get("_executor"):
            _lost_executors.add(executor)
            vars(module)["_executor"] = None  # its thread may not have seen the workers' end yet
    getattr(sys.modules.get("multiprocessing.process"), "_children", set()).clear()
    finalizers = getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", {})
    for finalizer in [*finalizers.values()]:
        job = getattr(finalizer._callback, "__name__", "")
        if job == "_finalize_manager":
            _cut_off_manager(finalizer._args[1])
        elif job == "_terminate_pool" and (pool := finalizer._weakref()) and _are_lost(pool._pool):
            finalizer.cancel()  # it would wait for a lock that a worker holds
            with contextlib.suppress(AttributeError):  # a subclass with queues of another kind
                _end_pool(pool)


def adapt_pool(module: Any) -> None:
    """Keep a `Pool` from replacing lost workers. New ones would wait for the old ones' lock."""

    def maintain(real: Any, *arguments: Any) -> None:
        if not _are_lost(arguments[3]):
            real(*arguments)

    wrap(module.Pool, "_maintain_pool", maintain)


def adapt_fork_server(module: Any) -> None:
    """The server sends a worker's status through a pipe. A copy has a reset socket in its place."""

    def poll(real: Any, worker: Any, /, *arguments: Any, **options: Any) -> int | None:
        if worker.returncode is None and stat.S_ISSOCK(os.fstat(worker.sentinel).st_mode):
            worker.returncode = -signal.SIGKILL.value
        return real(worker, *arguments, **options)

    wrap(module.Popen, "poll", poll)


def adapt_joblib(module: Any) -> None:
    """A `Parallel` that keeps its workers between calls gets new ones too."""

    def start_call(real: Any, backend: Any) -> None:
        if getattr(backend, "_workers", None) in _lost_executors:
            backend.parallel._initialize_backend()
        real(backend)

    wrap(module.LokyBackend, "start_call", start_call)


def adapt_data_loader(module: Any) -> None:
    """A `DataLoader` starts new workers for its next pass. A pass that was under way raises."""

    def start_pass(real: Any, loader: Any) -> Any:
        if _are_lost(getattr(getattr(loader, "_iterator", None), "_workers", ())):
            loader._iterator = None
        return real(loader)

    def next_batch(real: Any, iterator: Any) -> Any:
        if _are_lost(iterator._workers):
            raise RuntimeError(f"this pass over a DataLoader cannot go on: {_LOST}")
        return real(iterator)

    wrap(module.DataLoader, "__iter__", start_pass)
    wrap(module._MultiProcessingDataLoaderIter, "_get_data", next_batch)


def _trackers() -> list[Any]:
    """The resource trackers, which watch the original's semaphores. A copy starts its own."""
    found = (getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS)
    return [each for each in found if each is not None]


def _are_lost(workers: Iterable[Any]) -> bool:
    """A `ThreadPool`'s workers have no parent's id."""
    return any(children.is_original(vars(each).get("_parent_pid", 0)) for each in [*workers])


def _end_pool(pool: Any) -> None:
    """End its threads, and fail the jobs that it has not finished."""
    module = sys.modules["multiprocessing.pool"]
    error = sys.modules["multiprocessing"].ProcessError(f"this Pool cannot be used: {_LOST}")

    def refuse() -> None:
        raise error.with_traceback(None)

    pool._state, pool._check_running = module.TERMINATE, refuse
    pool._outqueue._wlock.acquire(False)  # a worker may have held it
    pool._outqueue._wlock.release()
    pool._task_handler._state = pool._worker_handler._state = module.TERMINATE
    pool._inqueue._reader.close()
    pool._outqueue._writer.close()
    pool._result_handler.join(_PATIENCE)
    pool._task_handler.join(_PATIENCE)
    for job in [*pool._cache.values()]:
        if isinstance(job, module.ApplyResult):
            with contextlib.suppress(Exception):  # from the job's own `error_callback`
                module.ApplyResult._set(job, 0, (False, error))
            job._event.set()
        else:
            with job._cond:
                job._items.append((False, error))
                job._length = job._index
                job._cond.notify_all()


def _cut_off_manager(address: Any) -> None:
    """A proxy connects by address, and would then change the original's objects."""

    def connect(real: Any, address: Any) -> Any:
        if isinstance(address, (str, tuple)) and address in _lost_managers:
            raise ConnectionResetError(errno.ECONNRESET, f"this Manager cannot be used: {_LOST}")
        return real(address)

    if not _lost_managers:
        wrap(sys.modules["multiprocessing.connection"], "SocketClient", connect)
    _lost_managers.add(address)
