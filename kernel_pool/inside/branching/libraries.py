"""What well-known Python libraries need around a fork of a live kernel.

A library is adapted once, before the first copy that has it. It then behaves as before, until it
finds itself in a copy.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from ..noticing.wrapping import wrap
from ..protocol import Paused
from . import children, waits, workers, zeromq

# The finalizers of `multiprocessing` that end only the process's own threads and descriptors.
_PRIVATE_FINALIZERS = ("_terminate_pool", "_finalize_close", "_finalize_join", "close_fds")
_MAKER = "_kpool_maker"

_clients: weakref.WeakKeyDictionary[Any, Callable[[Any], Iterable[Any]]]
_clients = weakref.WeakKeyDictionary()
"""Each object that keeps HTTP connections open, and the function that lists its idle sockets."""


def before_fork() -> Paused:
    children.note()
    for name in [name for name in _TO_ADAPT if name in sys.modules]:
        with contextlib.suppress(AttributeError, TypeError):  # it is another version
            if not getattr(sys.modules[name].__spec__, "_initializing", False):  # in a thread
                _TO_ADAPT.pop(name)(sys.modules[name])
    return Paused(own_children=workers.replaceable(), own_fds=_idle_connections())


def in_copy() -> None:
    workers.let_go()
    waits.watch()
    zeromq.fail_futures()


def flush_files() -> None:
    for file in gc.get_objects():  # only what this kernel made: the template's are frozen
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def _renumber(owner: type, name: str, applies: Callable[[Any], bool] = lambda _: True) -> None:
    """Make an attribute that holds an original's process id read as the copy's id.

    Objects note that id to refuse work after a plain fork, which would have lost their threads.
    """

    def read(instance: Any) -> Any:
        if name not in vars(instance):
            raise AttributeError(name)
        pid = vars(instance)[name]
        return os.getpid() if children.is_original(pid) and applies(instance) else pid

    setattr(owner, name, property(read, lambda instance, pid: vars(instance).update({name: pid})))


def _adapt_locks(module: Any) -> None:
    """A spawned process opens a lock by name, and so would get the original's."""

    def create(real: Any, lock: Any, /, *arguments: Any, **options: Any) -> None:
        setattr(lock, _MAKER, os.getpid())
        real(lock, *arguments, **options)

    def pickle(real: Any, lock: Any) -> Any:
        if children.is_original(getattr(lock, _MAKER)):
            raise RuntimeError(
                "a lock or queue that is passed to the new process was made before a fork or a "
                "rollback; make a new one"
            )
        return real(lock)

    setattr(module.SemLock, _MAKER, os.getpid())  # for the locks that exist already
    wrap(module.SemLock, "__init__", create)
    wrap(module.SemLock, "__getstate__", pickle)


def _is_private(finalizer: Any) -> bool:
    return getattr(finalizer._callback, "__name__", "") in _PRIVATE_FINALIZERS


def _adapt_fsspec(module: Any) -> None:
    """Each subclass has a `_pid` of its own, which would hide the one of `_renumber`."""
    real = module.AsyncFileSystem.loop.fget

    def loop(files: Any) -> Any:
        if children.is_original(files._pid):
            files._pid = os.getpid()
        return real(files)

    module.AsyncFileSystem.loop = property(loop)


def _idle_connections() -> list[int]:
    """Their clients see them end in a copy, and connect again."""
    found: list[int] = []
    for reference in _clients.keyrefs():
        with contextlib.suppress(Exception):  # it is then named, like any other connection
            client = reference()
            found += [each.fileno() for each in _clients[client](client)]
    return found


def _track(owner: type, idle_sockets: Callable[[Any], Iterable[Any]]) -> None:
    def create(real: Any, client: Any, /, *arguments: Any, **options: Any) -> None:
        real(client, *arguments, **options)
        _clients[client] = idle_sockets

    wrap(owner, "__init__", create)
    _clients.update(
        {each: idle_sockets for each in gc.get_objects() if owner in type(each).__mro__}
    )


def _track_urllib3(module: Any) -> None:
    def idle_sockets(pool: Any) -> Iterable[Any]:
        return [each.sock for each in [*pool.pool.queue] if each and each.sock]

    _track(module.HTTPConnectionPool, idle_sockets)


def _track_httpcore(module: Any) -> None:
    def idle_sockets(connection: Any) -> Iterable[Any]:
        return [connection._network_stream.get_extra_info("socket")] if connection.is_idle() else []

    for owner in (module.HTTP11Connection, module.AsyncHTTP11Connection):
        _track(owner, idle_sockets)


_TO_ADAPT: dict[str, Callable[[Any], None]] = {
    "multiprocessing.process": lambda module: _renumber(module.BaseProcess, "_parent_pid"),
    "multiprocessing.util": lambda module: _renumber(module.Finalize, "_pid", _is_private),
    "multiprocessing.synchronize": _adapt_locks,
    "multiprocessing.popen_forkserver": workers.adapt_fork_server,
    "multiprocessing.pool": workers.adapt_pool,
    "joblib._parallel_backends": workers.adapt_joblib,
    "torch.utils.data.dataloader": workers.adapt_data_loader,
    "fsspec.asyn": _adapt_fsspec,
    "zmq": zeromq.adapt,
    "urllib3.connectionpool": _track_urllib3,
    "httpcore": _track_httpcore,
    "httpcore2": _track_httpcore,
}
