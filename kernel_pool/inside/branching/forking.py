"""Carries out a supervisor's order to fork."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import frames, packets
from . import Refused, confinement, descriptors, leftovers, libraries, mappings, splitting

if TYPE_CHECKING:
    from ..kernels.connection import Connection

_MAX_NAMED = 20
_REQUESTS, _STDOUT, _STDERR = 0, 2, 3  # of an order's four "fds", which follow `Connection.ends`


class Forkable:
    """What a kernel does around a fork. Any of these may raise Refused."""

    sure_to_start = False
    """It starts no process, prints nothing and cannot fail, as it starts or is revived."""

    def language_info(self) -> Any:
        raise NotImplementedError

    def pause(self) -> None:
        """In the original, before the fork."""

    def left_behind(self, snapshots: Iterable[int]) -> list[str]:
        return leftovers.threads() + leftovers.children(os.getpid(), set(snapshots))

    def resume(self) -> None:
        """In the original, whether or not it has forked."""

    def detach(self) -> None:
        """In the copy, at once."""

    def revive(self, order: dict[str, Any]) -> None:
        """In the copy, before its first cell. A snapshot may never get there."""


class Forker:
    def __init__(self, kernel: Forkable, connection: Connection) -> None:
        self._kernel, self._connection = kernel, connection
        self._snapshots: set[int] = set()  # brief ones, which are our children
        self._parked = False
        self._orders: list[dict[str, Any]] = []
        self.latest: int | None = None
        """The id of the last brief snapshot that was made."""

    def fork(
        self,
        order: dict[str, Any],
        pairs: list[tuple[int, int]],
        watched: Mapping[int, Mapping[int, int]],
    ) -> bool:
        """Returns False in the original, and True in a copy that is to run cells.

        `pairs` and `watched` are the event loop's descriptors; see `Survey`.
        """
        wakeup = signal.set_wakeup_fd(-1)  # from Python 3.12, a fork would forget it
        is_copy = self._fork_once(order, pairs, watched)
        while self._parked:
            order = self._next_order()
            if order["op"] == "wake":
                self._parked = False
                self._revive(self._connection.order, {})
            else:
                self._fork_once(order, pairs, watched)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        return is_copy

    def _next_order(self) -> dict[str, Any]:
        connection = self._connection
        while not self._orders:
            _wait_for(connection.requests.fileno())
            self._orders += [each for each in connection.receive() if each["channel"] == "kpool"]
            if connection.closed:
                os._exit(0)
        return self._orders.pop(0)

    def _fork_once(
        self,
        order: dict[str, Any],
        pairs: list[tuple[int, int]],
        watched: Mapping[int, Mapping[int, int]],
    ) -> bool:
        fds, awake, is_copy = order["fds"], not self._parked, False
        connection, survey = self._connection, None
        facts: dict[str, Any] = {}
        try:
            if len(fds) < 4:
                raise Refused("it has too many open files; close some")
            self._reap()
            if awake:
                self._kernel.pause()
            lines = (0, 1, 2, connection.requests.fileno(), connection.writer.fd)
            own = (*lines, *fds, *watched, *(fd for pair in pairs for fd in pair))
            if not descriptors.has_only(own):
                survey = descriptors.Survey(connection.ends, fds, pairs)
            if awake:
                if survey and any(each.writes for each in survey.files):
                    libraries.flush_files()  # or both would write the rest
                    survey = descriptors.Survey(connection.ends, fds, pairs)
                _note_locks(order, survey)
                left = self._kernel.left_behind(self._snapshots) + (survey.cut if survey else [])
                facts["left"] = list(dict.fromkeys(left))[:_MAX_NAMED]
            if not order.get("brief"):
                is_copy = splitting.fork_orphan()
            elif pid := splitting.fork():
                self._see_off(pid, order, facts)
            else:
                is_copy = True
        except Exception as error:
            with contextlib.suppress(OSError, IndexError):
                os.write(fds[_STDERR], _reason(error))
        if is_copy:
            announced = bool(order.get("brief"))
            with _or_exit(fds[_STDERR]):
                if announced and not survey:  # it holds nothing open, and may never be needed
                    _wait_for(fds[_REQUESTS])
                elif not survey and self._is_plain(order):  # its first cell can be on its way
                    self._announce(os.getpid(), order, self._kernel.language_info(), facts)
                    announced = True
                survey = survey or descriptors.Survey(connection.ends, fds, pairs)
            self._become_copy(order, survey, watched, None if announced else facts)
            return True
        for fd in fds:
            os.close(fd)
        if awake:
            self._kernel.resume()
        return False

    def _see_off(self, pid: int, order: dict[str, Any], facts: dict[str, Any]) -> None:
        """A brief snapshot stays our child, and we announce it, which saves a fork."""
        self._snapshots.add(pid)
        self.latest = order["id"]
        os.setpgid(pid, pid)
        self._announce(pid, order, {}, facts)

    def _is_plain(self, order: dict[str, Any]) -> bool:
        is_special = any(map(order.get, ("park", "read_only", "trial")))
        return self._kernel.sure_to_start and not (is_special or mappings.may_write_shared())

    def _announce(
        self, pid: int, order: dict[str, Any], language_info: Any, facts: dict[str, Any]
    ) -> None:
        writer = packets.Writer(order["fds"][_STDOUT], self._connection.writer.mark)
        writer.payload(packets.BORN, b"%d" % pid, more=True)
        event = {"event": "ready", "language_info": language_info, **facts}
        writer.payload(packets.READY, frames.join(frames.dump(event)))

    def _become_copy(
        self,
        order: dict[str, Any],
        survey: descriptors.Survey,
        watched: Mapping[int, Mapping[int, int]],
        facts: dict[str, Any] | None,
    ) -> None:
        """`facts` is None if it has been announced."""
        connection = self._connection
        complaints = os.dup(order["fds"][_STDERR])
        with _or_exit(complaints):
            ends = [descriptors.identity(fd) for fd in order["fds"]]
            survey.renew(watched)
            connection.renew(order, ends)
            self._snapshots, self._orders, self._parked = set(), [], bool(order.get("park"))
            self._kernel.detach()
            if facts is not None:
                connection.writer.payload(packets.BORN, b"%d" % os.getpid())
                confined = order.get("read_only") or order.get("trial")
                shared = mappings.shared() if confined or mappings.may_write_shared() else []
                mappings.copy_memory(shared)
                written = [each.path for each in survey.files if each.writes]
                written += [each.path for each in shared if each.writes and not each.is_memory]
                facts["written"] = written[:_MAX_NAMED]
                connection.trial = confinement.confine(
                    order, connection.requests, survey.files, shared
                )
            if not self._parked:
                self._revive(order, facts)
            elif facts is not None:
                connection.ready({}, **facts)
        os.close(complaints)

    def _revive(self, order: dict[str, Any], facts: dict[str, Any] | None) -> None:
        with _or_exit(2):
            self._kernel.revive(order)
        if facts is not None:
            self._connection.ready(self._kernel.language_info(), **facts)

    def _reap(self) -> None:
        for pid in list(self._snapshots):
            try:
                gone = os.waitpid(pid, os.WNOHANG)[0]
            except ChildProcessError:
                gone = pid
            self._snapshots.discard(gone)


def _note_locks(order: dict[str, Any], survey: descriptors.Survey | None) -> None:
    """A trial takes them on its copies, and on the real files if it is adopted."""
    for each in survey.files if survey and order.get("trial") else ():
        each.note_locks()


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
