"""The kernel's part in a fork: it pauses, is held, and goes on as the original or as the copy."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import pkgutil
import signal
import stat
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import protocol
from ..protocol import Forked, Moved, Paused, Ready, Setup
from ..workdir import imports
from . import Refused, holding, libraries, sqlite, workers

if TYPE_CHECKING:
    from ..kernels.connection import Connection

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class HoldOrder(NamedTuple):
    hold: protocol.Hold
    control: int
    """The socket on which the supervisor gives its orders, or -1 if it could not be received."""


class Forkable:
    """What a kernel does around a fork."""

    sure_to_start = False
    """The kernel starts no process, prints nothing and cannot fail, as it starts or revives."""

    def language_info(self) -> Any:
        raise NotImplementedError

    def pause(self) -> Paused:
        """Called in the original, before the fork. It may raise Refused."""
        return Paused()

    def revive(self, setup: Setup) -> None:
        """Called in the copy before its first cell. Its threads are running by then."""

    def moved(self, folder: str) -> None:
        """A trial has won a race, and its cells are to run in this real folder."""


class Forker:
    def __init__(self, kernel: Forkable, connection: Connection, loop_fds: list[int]) -> None:
        self._kernel, self._connection = kernel, connection
        self._loop_fds = [0, 1, 2, connection.requests.fileno(), connection.writer.fd, *loop_fds]
        self.latest: int | None = None
        """The id of the last copy that was made."""

    def obey(self, order: HoldOrder, watched: dict[int, dict[int, int]]) -> bool:
        """Returns True in a copy. `watched` has the event loop's epoll, as in `Paused`."""
        if order.control < 0:
            return False
        timers = {which: signal.getitimer(which) for which in _TIMERS}  # a fork clears them
        try:
            paused = self._pause(order.hold, watched)
        except Exception as error:
            paused = Paused(problem=reason(error))
        release = _hold(order.control, paused)
        if isinstance(release, Setup):
            self._become_copy(release, timers)
        elif isinstance(release, Forked):
            self.latest = release.id
        elif isinstance(release, Moved):
            os.environ["PWD"] = os.getcwd()
            sqlite.follow_copies(release.inodes)
            self._kernel.moved(release.folder)
        return isinstance(release, Setup)

    def _pause(self, hold: protocol.Hold, watched: dict[int, dict[int, int]]) -> Paused:
        paused = (
            self._kernel.pause() if hold.to_fork else Paused(own_children=workers.replaceable())
        )
        opened = {*map(int, os.listdir("/proc/self/fd"))}.difference(self._loop_fds)
        if any(map(_is_file_to_write, opened)):
            libraries.flush_files()  # or both would write the rest
        return paused._replace(
            language_info=self._kernel.language_info(),
            sure_to_start=self._kernel.sure_to_start,
            own_fds=[*paused.own_fds, *self._connection.unread_fds],
            loop_fds=self._loop_fds,
            watched=[(epoll, *each) for epoll, fds in watched.items() for each in fds.items()],
        )

    def _become_copy(self, setup: Setup, timers: dict[int, tuple[float, float]]) -> None:
        try:
            _adapt(setup, was_read_only=self._connection.setup.options.read_only)
            self._connection.renew(setup)
            holding.renumber_threads()
            for which, times in timers.items():
                signal.setitimer(which, *times)
            self._kernel.revive(setup)
        except BaseException as error:
            os.write(2, f"\n{reason(error)}".encode(errors="replace"))
            os._exit(1)
        if not self._kernel.sure_to_start:
            self._connection.ready(Ready({}))


def be_confined(control: int) -> None:
    """Let the supervisor trace or confine a new kernel. It runs no cell if that fails."""
    if not isinstance(setup := _hold(control, Paused()), Setup):
        os._exit(1)
    _adapt(setup, was_read_only=False)


def reason(error: BaseException) -> str:
    """Why there is no copy, for the user."""
    text = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
    if isinstance(error, BlockingIOError):
        text = "it is at its limit of processes; close some branches, or raise processes="
    return " ".join(text.split())[:500]


def _hold(control: int, paused: Paused) -> protocol.Release | None:
    try:
        os.write(control, protocol.pack(paused))
        data = b"" if paused.problem else holding.be_held(control)
    except ConnectionError:
        data = b""
    finally:
        os.close(control)
    return protocol.order_from(json.loads(data)) if data else None


def _adapt(setup: Setup, was_read_only: bool) -> None:
    """Tell Python where the supervisor has put this kernel's files."""
    if setup.moves:
        _follow(setup.moves)
    sqlite.follow_copies(setup.inodes)
    if setup.options.trial:
        os.environ["PWD"] = os.getcwd()
        imports.hasten()
    if setup.options.read_only and not was_read_only:
        os.environ["TMPDIR"], tempfile.tempdir = f"{setup.area}/tmp", None
        sys.dont_write_bytecode = True


def after_moves(text: str, moves: Sequence[Sequence[str]]) -> str:
    for old, new in moves:
        text = text.replace(old, new)
    return text


def _follow(moves: Sequence[Sequence[str]]) -> None:
    """Have variables and imports lead to the private folders at their new paths."""

    def find_moved(path: str) -> Any:
        if (new := after_moves(path, moves)) == path or not (finder := pkgutil.get_importer(new)):
            raise ImportError
        return finder

    for name, value in os.environ.copy().items():
        if (new := after_moves(value, moves)) != value:
            os.environ[name] = new
    tempfile.tempdir = None
    sys.path[:] = [after_moves(each, moves) if isinstance(each, str) else each for each in sys.path]
    sys.path_hooks.insert(0, find_moved)  # for the rest of a package that has been imported
    for path in [each for each in sys.path_importer_cache if after_moves(each, moves) != each]:
        del sys.path_importer_cache[path]


def _is_file_to_write(fd: int) -> bool:
    with contextlib.suppress(OSError):
        is_file = stat.S_ISREG(os.fstat(fd).st_mode)
        return is_file and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return False
