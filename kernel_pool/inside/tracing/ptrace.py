"""The requests of ptrace that the supervisor makes, on x86-64 and 64-bit Arm.

All but `seize` are about a thread that is stopped, and raise ProcessLookupError if it was killed.
"""

from __future__ import annotations

import ctypes
import os
import struct

from ..linux import libc

IS_X86 = os.uname().machine == "x86_64"
CONTINUE, TO_NEXT_EDGE, LISTEN = 7, 24, 0x4208
"""Ways to resume. The second also stops where a system call begins or ends."""
BIRTHS, SECCOMP, GROUP_STOP = (1, 2, 3), 7, 128
"""Events, as the third byte of a wait status has them."""
EDGE = 0x85
"""In place of a signal, where a system call begins or ends."""
# Places among the registers. NUMBER is the call's on x86-64, where RESULT holds it at first.
RESULT, NUMBER, COUNTER = (10, 15, 16) if IS_X86 else (0, 8, 32)
ARGUMENTS, STACK = ((14, 13, 12, 7), 19) if IS_X86 else ((0, 1, 2, 3), 31)

_GET_MESSAGE, _GET_REGISTERS, _SET_REGISTERS, _SEIZE = 0x4201, 0x4204, 0x4205, 0x4206
_GET_MASK, _SET_MASK, _GET_CALL, _POKE = 0x420A, 0x420B, 0x420E, 5
# Mark edges; follow fork, vfork and clone; stop for seccomp; kill the threads if we die.
_OPTIONS = 1 | 2 | 4 | 8 | 0x80 | 0x100000
_GENERAL, _ARM_CALL = 1, 0x404
_REGISTERS = struct.Struct("=27q" if IS_X86 else "=34q")
_CALL, _WORD = struct.Struct("=24x7QI"), struct.Struct("=Q")

_ptrace = libc["ptrace"]
_ptrace.argtypes = [ctypes.c_long] * 4
_buffer = ctypes.create_string_buffer(_REGISTERS.size)
_ADDRESS = ctypes.addressof(_buffer)


def seize(pid: int) -> None:
    """Trace a process, and all that it starts from now on. Raises OSError."""
    _ask(_SEIZE, pid, 0, _OPTIONS)


def resume(thread: int, how: int = CONTINUE, signal: int = 0) -> None:
    _ask(how, thread, 0, signal)


def newborn(thread: int) -> int:
    """The thread or process that this thread has just started."""
    _ask(_GET_MESSAGE, thread, 0, _ADDRESS)
    return _WORD.unpack_from(_buffer)[0]


def held_call(thread: int) -> tuple[int, list[int], int]:
    """The number and arguments of the call that a filter has stopped, and that filter's tag."""
    _ask(_GET_CALL, thread, _CALL.size, _ADDRESS)
    number, *arguments, tag = _CALL.unpack_from(_buffer)
    return number, arguments, tag


def blocked(thread: int) -> int:
    """The signals that the thread blocks. Signal 1 is the lowest bit."""
    _ask(_GET_MASK, thread, _WORD.size, _ADDRESS)
    return _WORD.unpack_from(_buffer)[0]


def block(thread: int, signals: int) -> None:
    _WORD.pack_into(_buffer, 0, signals)
    _ask(_SET_MASK, thread, _WORD.size, _ADDRESS)


def registers(thread: int) -> list[int]:
    _transfer(_GET_REGISTERS, thread, _GENERAL, _REGISTERS.size)
    return list(_REGISTERS.unpack_from(_buffer))


def set_registers(thread: int, values: list[int]) -> None:
    _REGISTERS.pack_into(_buffer, 0, *values)
    _transfer(_SET_REGISTERS, thread, _GENERAL, _REGISTERS.size)


def write(thread: int, address: int, data: bytes) -> None:
    """Write whole words of 8 bytes to a thread's memory. A sandbox's /proc may be read-only."""
    for n, (word,) in enumerate(struct.iter_unpack("=q", data)):
        _ask(_POKE, thread, address + 8 * n, word)


def fail_call(thread: int, error: int) -> None:
    """Skip the held call, and make it fail with this errno."""
    values = registers(thread)
    values[RESULT] = -error
    _leave_call(thread, values)


def repeat_call(thread: int, values: list[int]) -> None:
    """Send the thread back to the instruction of its call, with these registers."""
    values = values.copy()
    values[COUNTER] -= 2 if IS_X86 else 4
    if IS_X86:
        values[RESULT] = values[NUMBER]
    _leave_call(thread, values)


def renumber_call(thread: int, number: int) -> None:
    """On Arm, the number of the held call is not among the registers."""
    if not IS_X86:
        struct.pack_into("=i", _buffer, 0, number)
        _transfer(_SET_REGISTERS, thread, _ARM_CALL, 4)


def _leave_call(thread: int, values: list[int]) -> None:
    if IS_X86:
        values[NUMBER] = -1
    renumber_call(thread, -1)
    set_registers(thread, values)


def _transfer(request: int, thread: int, kind: int, size: int) -> None:
    vector = (ctypes.c_size_t * 2)(_ADDRESS, size)
    _ask(request, thread, kind, ctypes.addressof(vector))


def _ask(request: int, thread: int, address: int, data: int) -> None:
    if _ptrace(request, thread, address, data) < 0:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
