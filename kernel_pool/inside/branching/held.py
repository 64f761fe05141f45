"""The supervisor's handle on a kernel whose threads are stopped. It makes system calls in it."""

from __future__ import annotations

import array
import contextlib
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple, Union

from .. import protocol
from ..supervisor.tasks import Fds, until_readable
from . import Refused, calls, holding

_AHEAD = 64  # orders that may be unanswered; the socket has room for them
_ROOM_FOR_FD = socket.CMSG_SPACE(4)
_SET_SECCOMP, _FILTER, _NO_NEW_PRIVILEGES = 22, 2, 38
_ORDERS = {"lend": holding.LEND, "copy": holding.COPY, "start": holding.START, "go": holding.GO}
_CANNOT_STOP = {
    errno.ETIMEDOUT: "one of its threads did not stop in 5 s; end that thread, or try again",
    errno.E2BIG: "it has over 4,096 threads; end some",
}


class Passed(NamedTuple):
    """A descriptor of the supervisor, which the held process has for the length of one call."""

    fd: int


Argument = Union[int, bytes, Passed]


class Held:
    def __init__(self, pid: int = 0) -> None:
        """The process must be sent `their_end`. Then call `close_their_end`, and await `arrive`."""
        self.pid = pid
        self.paused = protocol.Paused()
        self._own, self._theirs = Fds(), Fds()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        theirs.setblocking(True)
        self._socket, self.their_end = self._own.add(ours), self._theirs.add(theirs.detach())
        info = os.fstat(self.their_end)
        self.control = info.st_dev, info.st_ino
        """The identity of the socket on which it takes orders."""
        self._unanswered: deque[tuple[str, Collection[int]]] = deque()
        self._data_at = 0

    def close_their_end(self) -> None:
        self.their_end = -1
        self._theirs.close()

    def close(self) -> None:
        """Hang up. An original then goes on, and a copy that was not let go exits."""
        self._own.close()
        self._theirs.close()

    async def arrive(self) -> None:
        """Wait until the kernel has paused and stopped its threads."""
        message = (await self._receive(self._own))[0]
        self.paused = protocol.checker(protocol.Paused)(protocol.load(message)[0][1])
        if self.paused.problem:
            raise Refused(self.paused.problem)
        if (result := (await self._next_reply())[0]) < 0:
            raise Refused(_CANNOT_STOP.get(-result) or os.strerror(-result))

    async def post(self, name: str, *arguments: Argument, allowed: Collection[int] = ()) -> None:
        """Order a call without waiting. `settle` raises if it fails with an errno not `allowed`."""
        if len(self._unanswered) >= _AHEAD:
            await self.settle()
        self._send(name, arguments)
        self._unanswered.append((name, allowed))

    async def settle(self, fds: Fds | None = None) -> list[tuple[int, int]]:
        """Wait for the posted calls. Each has a result, and a descriptor if it lent one."""
        replies, failure = [], None
        while self._unanswered:
            replies.append(reply := await self._next_reply(fds))
            name, allowed = self._unanswered.popleft()
            if reply[0] < 0 and -reply[0] not in allowed:
                failure = failure or _error(name, -reply[0])
        if failure:
            raise failure
        return replies

    async def call(self, name: str, *arguments: Argument, allowed: Collection[int] = ()) -> int:
        """Make a system call. Bytes are passed by their address. A failure is a negative errno."""
        await self.post(name, *arguments, allowed=allowed)
        return (await self.settle())[-1][0]

    def read_back(self, size: int) -> bytes:
        """The bytes that the last call was given, as that call has left them."""
        with open(f"/proc/{self.pid}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, self._data_at)

    async def borrow(self, numbers: Sequence[int], fds: Fds) -> list[tuple[bool, int]]:
        """For each of its descriptors, whether exec closes it, and a duplicate that `fds` owns."""
        await self.settle()
        lent = []
        for start in range(0, len(numbers), _AHEAD):
            for number in numbers[start : start + _AHEAD]:
                await self.post("lend", number)
            lent += await self.settle(fds)
        if any(fd < 0 for _, fd in lent):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return [(bool(flags), fd) for flags, fd in lent]

    async def load_filter(self, program: bytes, flags: int | None = None) -> int:
        """Add a seccomp filter. With `flags`, the call `seccomp` adds it, and gives the result."""
        await self.post("prctl", _NO_NEW_PRIVILEGES, 1)
        size = struct.calcsize("HP")
        described = struct.pack("HP", len(program) // 8, self._data_at + size) + program
        if flags is None:
            return await self.call("prctl", _SET_SECCOMP, _FILTER, described)
        return await self.call("seccomp", 1, flags, described)

    async def restrict_files(self, ruleset: int) -> None:
        """Add a Landlock layer. This closes `ruleset`."""
        with Fds() as fds:
            fds.add(ruleset)
            await self.post("prctl", _NO_NEW_PRIVILEGES, 1)
            await self.call("landlock_restrict_self", Passed(ruleset))

    async def begin_copy(self, copy: Held) -> None:
        """Order the copy, unless that is done. It can be ordered before `arrive`."""
        if copy.their_end >= 0:
            await self.post("copy", Passed(copy.their_end))
            copy.close_their_end()

    async def finish_copy(self, copy: Held) -> None:
        """The copy is then held too. It has no threads until `start_threads`."""
        await self.settle()
        if not copy.pid:
            copy.pid, copy.paused = (await copy._next_reply())[0], self.paused

    async def start_threads(self) -> None:
        await self.call("start")

    def let_go(self, order: protocol.Release | None) -> None:
        with contextlib.suppress(Refused, OSError):
            self._send("go", [protocol.dump(protocol.document_of(order)) if order else b""])
        self.close()

    def _send(self, name: str, arguments: Sequence[Argument]) -> None:
        data, passed, words = b"", [], [0] * 6
        for place, each in enumerate(arguments):
            if isinstance(each, Passed):
                words[place] = holding.PASSED
                passed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [each.fd]))]
            elif isinstance(each, bytes):
                words[place], data = self._data_at, each + b"\0"
            else:
                words[place] = each
        number = _ORDERS.get(name) or (calls.number(name) if calls.is_known_machine() else None)
        order = holding.ORDER.pack(number or holding.BY_NAME, *words, name.encode())
        try:
            self._socket.sendmsg([order, data], passed)
        except OSError as error:
            if self._socket.fileno() < 0 or isinstance(error, ConnectionError):
                raise Refused("its kernel has ended") from None
            raise

    async def _next_reply(self, fds: Fds | None = None) -> tuple[int, int]:
        data, fd = await self._receive(fds or self._own)
        result, self._data_at = holding.REPLY.unpack(data)
        return result, fd

    async def _receive(self, fds: Fds) -> tuple[bytes, int]:
        data, extra = b"", []
        while self._socket.fileno() >= 0:
            try:
                data, extra, _, _ = self._socket.recvmsg(holding.MAX_DATA, _ROOM_FOR_FD)
                break
            except ConnectionResetError:  # it has left an order unread, and may have said why
                continue
            except BlockingIOError:
                await until_readable(self._socket)
        if not data:
            raise Refused("its kernel has ended")
        lent = [fds.add(fd) for _, _, rights in extra for fd in array.array("i", rights)]
        return data, lent[0] if lent else -1


def _error(call: str, number: int) -> Exception:
    if (call, number) == ("copy", holding.NO_HELPER):
        return Refused(
            "it has threads, which can be copied only on x86-64 or 64-bit Arm with glibc; "
            "end them first, or use an image such as python:3-slim"
        )
    return OSError(number, f"{call}: {os.strerror(number)}")
