"""Carries out a supervisor's order to fork."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import packets, protocol
from ..protocol import MAX_NAMED, ForkOptions, Ready, Setup, Wake
from . import Refused, confinement, descriptors, leftovers, libraries, mappings

if TYPE_CHECKING:
    from ..kernels.connection import Connection

_REQUESTS, _STDOUT, _STDERR = 0, 2, 3  # of `ForkOrder.fds`
_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the interpreter's lock
_fork, _setsid = _libc.fork, _libc.setsid
_before, _in_parent, _in_child = (
    ctypes.PYFUNCTYPE(None)((f"PyOS_{name}", ctypes.pythonapi))
    for name in ("BeforeFork", "AfterFork_Parent", "AfterFork_Child")
)


class ForkOrder(NamedTuple):
    setup: Setup
    fds: list[int]
    """The copy's lines to the supervisor, in the order of `Connection.ends`."""


class Forkable:
    """What a kernel does around a fork. Any of these may raise Refused."""

    sure_to_start = False
    """The kernel starts no process, prints nothing and cannot fail, as it starts or revives."""

    def language_info(self) -> Any:
        raise NotImplementedError

    def pause(self) -> None:
        """Called in the original, before the fork."""

    def left_behind(self, snapshots: Iterable[int]) -> list[str]:
        return leftovers.threads() + leftovers.children(os.getpid(), set(snapshots))

    def resume(self) -> None:
        """Called in the original afterwards, whether or not it has forked."""

    def detach(self) -> None:
        """Called in the copy, at once."""

    def revive(self, options: ForkOptions) -> None:
        """Called in the copy before its first cell. A snapshot may never get that far."""


class Forker:
    def __init__(self, kernel: Forkable, connection: Connection) -> None:
        self._kernel, self._connection = kernel, connection
        self._snapshots: set[int] = set()  # brief ones, which are our children
        self._parked = False
        self._orders: list[ForkOrder | Wake] = []
        self.latest: int | None = None
        """The id of the last brief snapshot that was made."""

    def fork(
        self,
        order: ForkOrder,
        pairs: list[tuple[int, int]],
        watched: Mapping[int, Mapping[int, int]],
    ) -> bool:
        """Returns False in the original, and True in a copy that is to run cells.

        `pairs` and `watched` are the event loop's descriptors; see `Survey`.
        """
        wakeup = signal.set_wakeup_fd(-1)  # from Python 3.12, a fork would forget it
        is_copy = self._fork_once(order, pairs, watched)
        while self._parked:
            if isinstance(later := self._next_order(), Wake):
                self._parked = False
                self._revive(Ready({}))
            else:
                self._fork_once(later, pairs, watched)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        return is_copy

    def _next_order(self) -> ForkOrder | Wake:
        connection = self._connection
        while not self._orders:
            _wait_for(connection.requests.fileno())
            self._orders += [each for each in connection.receive() if not isinstance(each, dict)]
            if connection.closed:
                os._exit(0)
        return self._orders.pop(0)

    def _fork_once(
        self,
        order: ForkOrder,
        pairs: list[tuple[int, int]],
        watched: Mapping[int, Mapping[int, int]],
    ) -> bool:
        fds, awake, is_copy = order.fds, not self._parked, False
        survey, ready = None, Ready({})
        try:
            if len(fds) < 4:
                raise Refused("it has too many open files; close some")
            self._reap()
            if awake:
                self._kernel.pause()
            survey = self._survey(order, pairs, watched)
            if awake:
                left = self._kernel.left_behind(self._snapshots) + (survey.cut if survey else [])
                ready = Ready({}, tuple(dict.fromkeys(left))[:MAX_NAMED])
            if not order.setup.options.brief:
                is_copy = _fork_orphan()
            elif pid := _fork_child():
                self._see_off(pid, order, ready)
            else:
                is_copy = True
        except Exception as error:
            with contextlib.suppress(OSError, IndexError):
                os.write(fds[_STDERR], _reason(error))
        if is_copy:
            with _or_exit(fds[_STDERR]):
                is_announced = self._announce_early(order, survey, ready)
                survey = survey or descriptors.Survey(self._connection.ends, fds, pairs)
            self._become_copy(order, survey, watched, None if is_announced else ready)
            return True
        for fd in fds:
            os.close(fd)
        if awake:
            self._kernel.resume()
        return False

    def _survey(
        self, order: ForkOrder, pairs: list[tuple[int, int]], watched: Iterable[int]
    ) -> descriptors.Survey | None:
        """What the kernel has open, before the fork. None if cells have opened nothing."""
        connection = self._connection
        lines = (0, 1, 2, connection.requests.fileno(), connection.writer.fd)
        own = (*lines, *order.fds, *watched, *(fd for pair in pairs for fd in pair))
        if descriptors.has_only(own):
            return None
        survey = descriptors.Survey(connection.ends, order.fds, pairs)
        if self._parked:
            return survey
        if any(each.writes for each in survey.files):
            libraries.flush_files()  # or both would write the rest
            survey = descriptors.Survey(connection.ends, order.fds, pairs)
        # A trial takes the locks on its copies, and on the real files if it is adopted.
        for each in survey.files if order.setup.options.trial else ():
            each.note_locks()
        return survey

    def _see_off(self, pid: int, order: ForkOrder, ready: Ready) -> None:
        """A brief snapshot stays our child, and we announce it, which saves a fork."""
        self._snapshots.add(pid)
        self.latest = order.setup.id
        os.setpgid(pid, pid)
        self._announce(pid, order, ready)

    def _announce_early(
        self, order: ForkOrder, survey: descriptors.Survey | None, ready: Ready
    ) -> bool:
        """Announce the copy now, if nothing can fail. Returns whether it is announced."""
        options = order.setup.options
        if options.brief:
            if not survey:  # it holds nothing open, and may never be needed
                _wait_for(order.fds[_REQUESTS])
            return True
        is_special = survey or options.park or options.read_only or options.trial
        if is_special or not self._kernel.sure_to_start or mappings.may_write_shared():
            return False
        # Its first cell can be on its way while the rest is done.
        self._announce(
            os.getpid(), order, ready._replace(language_info=self._kernel.language_info())
        )
        return True

    def _announce(self, pid: int, order: ForkOrder, ready: Ready) -> None:
        writer = packets.Writer(order.fds[_STDOUT], self._connection.writer.mark)
        writer.payload(packets.BORN, b"%d" % pid, more=True)
        writer.payload(packets.READY, protocol.pack(ready))

    def _become_copy(
        self,
        order: ForkOrder,
        survey: descriptors.Survey,
        watched: Mapping[int, Mapping[int, int]],
        ready: Ready | None,
    ) -> None:
        """`ready` is None if the copy has been announced."""
        connection, options = self._connection, order.setup.options
        complaints = os.dup(order.fds[_STDERR])
        with _or_exit(complaints):
            ends = [descriptors.identity(fd) for fd in order.fds]
            survey.renew(watched)
            connection.renew(order.setup, ends)
            self._snapshots, self._orders, self._parked = set(), [], options.park
            self._kernel.detach()
            if ready:
                connection.writer.payload(packets.BORN, b"%d" % os.getpid())
                confined = options.read_only or options.trial
                shared = mappings.shared() if confined or mappings.may_write_shared() else []
                mappings.copy_memory(shared)
                written = [each.path for each in survey.files if each.writes]
                written += [each.path for each in shared if each.writes and not each.is_memory]
                ready = ready._replace(written=tuple(written[:MAX_NAMED]))
                connection.trial = confinement.confine(
                    order.setup, connection.requests, survey.files, shared
                )
            if not self._parked:
                self._revive(ready)
            elif ready:
                connection.ready(ready)
        os.close(complaints)

    def _revive(self, ready: Ready | None) -> None:
        with _or_exit(2):
            self._kernel.revive(self._connection.setup.options)
        if ready:
            self._connection.ready(ready._replace(language_info=self._kernel.language_info()))

    def _reap(self) -> None:
        for pid in list(self._snapshots):
            try:
                gone = os.waitpid(pid, os.WNOHANG)[0]
            except ChildProcessError:
                gone = pid
            self._snapshots.discard(gone)


def _wait_for(fd: int) -> None:
    waits = select.poll()
    waits.register(fd, select.POLLIN)
    waits.poll()


@contextlib.contextmanager
def _or_exit(complaints: int) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.write(complaints, _reason(error))
        os._exit(1)


def _reason(error: BaseException) -> bytes:
    text = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
    if isinstance(error, BlockingIOError):
        text = "it is at its limit of processes; close some branches, or raise processes="
    return f"\n{' '.join(text.split())[:500]}".encode(errors="replace")


def _fork_child() -> int:
    if sys.version_info < (3, 12):
        return os.fork()
    with warnings.catch_warnings():  # about other threads, which are reported
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _fork_orphan() -> bool:
    """Fork twice, so that the copy is the supervisor's child. True in the copy. Raises OSError."""
    # Only the second fork needs a working interpreter, unless a thread may ask for its lock.
    alone = len(sys._current_frames()) == 1  # pyright: ignore[reportPrivateUsage]
    if pid := _bare_fork() if alone else _fork_child():
        with contextlib.suppress(ChildProcessError):
            if (error := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) > 0:
                raise OSError(error, os.strerror(error))
        return False
    _setsid()
    try:
        if pid := _fork() if alone else _fork_child():
            os._exit(ctypes.get_errno() if pid < 0 else 0)
    except BaseException as error:
        os._exit(getattr(error, "errno", None) or 1)
    if alone:
        _in_child()
    _setsid()
    return True


def _bare_fork() -> int:
    _before()
    if pid := _fork():
        error = ctypes.get_errno()
        _in_parent()
        if pid < 0:
            raise OSError(error, os.strerror(error))
    return pid
