"""The kernel's side of being held: it stops its threads, and obeys the supervisor until let go.

`threads.c` does that. Where it cannot load, Python follows the same orders, and cannot copy a
process that has threads.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import struct
import sys
import threading
from typing import Any

from .. import linux

LEND, COPY, START, GO = -1, -2, -3, -4
"""The orders that are no system call: send a descriptor, fork, start the threads, and go on."""
BY_NAME = -5
"""In place of the number of a system call, on a processor whose numbers we do not know."""
PASSED = -1 << 63
"""An argument that stands for the descriptor which comes with the order."""
ORDER = struct.Struct("=7q16s")
"""The call, its arguments and its name. Bytes that an argument points to follow."""
REPLY = struct.Struct("=2q")
"""The result or a negative errno, and the address at which an order's bytes arrive."""
MAX_DATA = 65536
NO_HELPER = errno.ENOSYS
"""The errno of a COPY that Python refuses because of threads."""

_GET_TID_ADDRESS = 40
_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the interpreter's lock


def _load() -> tuple[Any, tuple[int, int, int]] | None:
    """The C helper, and the arguments that tell it where glibc and asyncio keep things."""
    try:
        _libc.gnu_get_libc_version  # noqa: B018  (another libc lays its threads out differently)
        path = os.path.join(os.path.dirname(__file__), f"threads-{os.uname().machine}.so")
        helper, own_id = ctypes.PyDLL(path), _address_of_own_id()
        helper.kpool_set_up(_libc.dlsym, ctypes.c_long(os.sysconf("SC_PAGESIZE")))
    except (AttributeError, OSError, ValueError):
        return None
    helper.kpool_hold.argtypes, helper.kpool_hold.restype = [ctypes.c_long] * 4, ctypes.c_char_p
    rseq = 0
    with contextlib.suppress(ValueError):  # glibc has it from 2.35
        if ctypes.c_uint.in_dll(_libc, "__rseq_size").value:
            rseq = ctypes.c_long.in_dll(_libc, "__rseq_offset").value
    after_loop = object.__basicsize__ + struct.calcsize("P") if sys.version_info < (3, 12) else 0
    return helper, (own_id, rseq, after_loop)


def _address_of_own_id() -> int:
    address = ctypes.c_size_t()
    with contextlib.suppress(OSError):
        linux.call("prctl", _GET_TID_ADDRESS, ctypes.byref(address), 0, 0, 0)
        return address.value
    # gVisor lacks that call. From 2.34, glibc tells debuggers the offset in a thread's record.
    return threading.get_ident() + (ctypes.c_uint * 3).in_dll(_libc, "_thread_db_pthread_tid")[2]


_helper = _load()


def be_held(control: int) -> bytes:
    """Obey the supervisor on this socket. It returns in this process and in each copy of it.

    The result is the data of the order GO, which is empty if the supervisor gave up.
    """
    if _helper:
        return _helper[0].kpool_hold(control, *_helper[1])
    channel = socket.socket(fileno=control)
    try:
        channel.setblocking(True)
        return _PlainHold(channel).obey()
    finally:
        channel.detach()


def renumber_threads() -> None:
    """In a copy, give each `Thread.native_id` its new value."""
    for thread in threading.enumerate():
        if old := thread.native_id:
            vars(thread)["_native_id"] = _helper[0].kpool_new_id(old) if _helper else os.getpid()


class _PlainHold:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._is_copy = channel, False
        self._data = ctypes.create_string_buffer(MAX_DATA)

    def obey(self) -> bytes:
        self._reply(0)
        while True:
            order, passed = b"", []
            with contextlib.suppress(ConnectionError):
                order, passed, _, _ = socket.recv_fds(self._channel, ORDER.size + MAX_DATA, 1)
            if not order:
                return os._exit(0) if self._is_copy else b""
            call, *arguments, name = ORDER.unpack_from(order)
            ctypes.memmove(self._data, order[ORDER.size :], len(order) - ORDER.size)
            if call == GO:
                return self._data.value
            arguments = [[*passed, -1][0] if each == PASSED else each for each in arguments]
            try:
                result = self._carry_out(call, name.rstrip(b"\0").decode(), arguments)
            except OSError as error:
                result = -(error.errno or errno.EIO)
            for fd in passed:
                os.close(fd)
            self._reply(result, arguments[:1] if call == LEND and result >= 0 else [])

    def _carry_out(self, call: int, name: str, arguments: list[int]) -> int:
        if call == LEND:
            return int(not os.get_inheritable(arguments[0]))
        if call == COPY:
            return self._copy(arguments[0])
        if call == START:
            return 0
        function = _libc[name if call == BY_NAME else "syscall"]
        function.restype = ctypes.c_long
        result = function(*map(ctypes.c_long, arguments if call == BY_NAME else [call, *arguments]))
        return -ctypes.get_errno() if result == -1 else result

    def _copy(self, new_control: int) -> int:
        """Fork twice, so that the copy is the supervisor's child."""
        if _has_threads():  # OpenBLAS ends its own at a fork, and starts them again when needed
            _wait_for(_libc.fork() or os._exit(0))
        if _has_threads():
            return -NO_HELPER
        if pid := _libc.fork():
            return _wait_for(pid)
        if pid := _libc.fork():
            os._exit(ctypes.get_errno() if pid < 0 else 0)
        os.setsid()
        os.dup2(new_control, self._channel.fileno(), inheritable=False)
        self._is_copy = True
        return os.getpid()

    def _reply(self, result: int, fds: list[int] | None = None) -> None:
        with contextlib.suppress(ConnectionError):
            reply = REPLY.pack(result, ctypes.addressof(self._data))
            socket.send_fds(self._channel, [reply], fds or [])


def _has_threads() -> bool:
    return len(os.listdir("/proc/self/task")) > 1


def _wait_for(child: int) -> int:
    """The negative errno of a fork that failed, or that the child exits with."""
    if child < 0:
        return -ctypes.get_errno()
    with contextlib.suppress(ChildProcessError):
        return -abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return 0
