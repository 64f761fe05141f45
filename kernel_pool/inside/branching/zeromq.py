"""In a copy, the original's ZeroMQ contexts and sockets raise, and so do waits under way.

libzmq compares process ids, and answers a copy with EINTR. pyzmq would try again for ever.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from ..noticing.wrapping import when_imported, wrap
from . import children

_MAKER = "_kpool_maker"
_LOST = "this ZeroMQ context or socket was made before a fork or a rollback; make a new one"
_SOCKET_METHODS = "send recv recv_into poll get getsockopt bind connect unbind disconnect"

_entered: dict[int | None, int] = {}
"""By each thread's `ident`, the process in which it last began a call of ZeroMQ."""
_async_sockets: weakref.WeakSet[Any] = weakref.WeakSet()


def adapt(zmq: Any) -> None:
    _entered.update({each.ident: os.getpid() for each in threading.enumerate()})
    for owner in (zmq.Context, zmq.Socket, zmq.MessageTracker):
        setattr(owner, _MAKER, os.getpid())  # for the objects that exist already
        wrap(owner, "__init__", _create)
    wrap(zmq.error.InterruptedSystemCall, "__init__", _interrupted)
    wrap(zmq.sugar.poll, "zmq_poll", _poll)
    wrap(zmq.MessageTracker, "wait", _wait_until_sent)
    methods = [(zmq.Socket, name) for name in _SOCKET_METHODS.split()]
    for owner, name in (*methods, (zmq.Context, "socket"), (zmq, "proxy")):
        if hasattr(owner, name):
            wrap(owner, name, _use)


def fail_futures() -> None:
    """In a copy, end each wait of `zmq.asyncio`, in the thread that runs its loop."""
    for reference in [*_async_sockets.data]:  # pyright: ignore[reportAttributeAccessIssue]
        with contextlib.suppress(AttributeError, RuntimeError):  # it has no loop that is open
            if _is_lost(sock := reference()) and not sock.closed:
                sock._current_loop.call_soon_threadsafe(sock._handle_events)


def _is_lost(thing: Any) -> bool:
    return hasattr(type(thing), _MAKER) and children.is_original(getattr(thing, _MAKER))


def _enter(things: Iterable[Any]) -> None:
    _entered[threading.get_ident()] = os.getpid()
    if any(map(_is_lost, things)):
        raise RuntimeError(_LOST)


def _create(real: Any, instance: Any, /, *arguments: Any, **options: Any) -> None:
    vars(instance)[_MAKER] = os.getpid()
    sources = (*arguments, *options.values())  # its context, or what it is to shadow
    _enter(each for each in sources if hasattr(type(each), "underlying"))
    real(instance, *arguments, **options)


def _use(real: Any, /, *arguments: Any, **options: Any) -> Any:
    _enter(arguments)
    return real(*arguments, **options)


def _poll(real: Any, sockets: Any, /, *arguments: Any, **options: Any) -> Any:
    _enter(each for each, _ in sockets)
    return real(sockets, *arguments, **options)


def _wait_until_sent(real: Any, tracker: Any, /, *arguments: Any, **options: Any) -> None:
    _enter(() if tracker.done else [tracker])
    real(tracker, *arguments, **options)


def _interrupted(real: Any, /, *arguments: Any, **options: Any) -> None:
    """End a call that began in the original. pyzmq's own thread ends without a traceback."""
    if children.is_original(_entered.get(threading.get_ident(), 0)):
        is_own = type(threading.current_thread()).__module__ == "zmq.utils.garbage"
        raise SystemExit if is_own else RuntimeError(_LOST)
    real(*arguments, **options)


def _track(module: Any) -> None:
    def create(real: Any, sock: Any, /, *arguments: Any, **options: Any) -> None:
        real(sock, *arguments, **options)
        _async_sockets.add(sock)

    def handle_events(real: Any, sock: Any, /, *arguments: Any, **options: Any) -> None:
        if not _is_lost(sock):
            real(sock, *arguments, **options)
            return
        sock._clear_io_state()
        for event in [*sock._recv_futures, *sock._send_futures]:
            if not event.future.done():
                event.future.set_exception(RuntimeError(_LOST))

    wrap(module._AsyncSocket, "__init__", create)
    wrap(module._AsyncSocket, "_handle_events", handle_events)


when_imported("zmq._future", _track)  # to find the sockets later would take a search of the heap
