"""A system call at which a traced thread is stopped, for the supervisor to change or to answer."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from ..branching import calls
from . import ptrace

_RED_ZONE = 128
_STAT = struct.Struct("=QQQI" if ptrace.IS_X86 else "=QQII")
_STATX = struct.Struct("=I8sH2xQ96sII")  # from its count of links to its device

After = Callable[[], None]
"""What is left to do when a call has been made."""


class Status(NamedTuple):
    identity: tuple[int, int]
    mode: int
    links: int


class StoppedCall:
    def __init__(self, thread: int, name: str, arguments: list[int]) -> None:
        self.thread, self.name, self.arguments = thread, name, arguments
        self.on_success: Callable[[], int | None] | None = None
        """It runs if the call succeeds, and may return another result."""
        self._changed: dict[int, int] = {}
        self._free = 0

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, data: bytes) -> None:
        if rest := -len(data) % 8:
            data += self.read(address + len(data), rest)
        ptrace.write(self.thread, address, data)

    def pointers_at(self, address: int) -> list[int]:
        """A list that ends with a null pointer, as a program's arguments do."""
        found: list[int] = []
        while address and 0 not in found:
            data = self.read(address + 8 * len(found), 4096)
            found += struct.unpack_from(f"{max(1, len(data) // 8)}Q", data.ljust(8, b"\0"))
        return found[: found.index(0)] if found else []

    def status_at(self, address: int) -> Status:
        """Read what `stat` or `statx` has written."""
        if self.name == "statx":
            links, _, mode, inode, _, *device = _STATX.unpack(self.read(address + 16, _STATX.size))
            return Status((os.makedev(*device), inode), mode, links)
        device, inode, one, other = _STAT.unpack(self.read(address, _STAT.size))
        return Status((device, inode), *((other, one) if ptrace.IS_X86 else (one, other)))

    def set_status(self, address: int, status: Status) -> None:
        (device, inode), mode, links = status
        if self.name == "statx":
            self.write(address + 16, struct.pack("=I", links))
            self.write(address + 32, struct.pack("=Q", inode))
            self.write(address + 136, struct.pack("=II", os.major(device), os.minor(device)))
        else:
            rest = (links, mode) if ptrace.IS_X86 else (mode, links)
            self.write(address, _STAT.pack(device, inode, *rest))

    def push(self, data: bytes) -> int:
        """Put bytes and NULs in the unused part of the thread's stack. Returns their address."""
        data += bytes(8 - len(data) % 8)
        self._free = self._free or ptrace.registers(self.thread)[ptrace.STACK] - _RED_ZONE & ~7
        self._free -= len(data)
        ptrace.write(self.thread, self._free, data)
        return self._free

    def set(self, argument: int, value: int | bytes) -> None:
        number = value if isinstance(value, int) else self.push(value)
        self._changed[ptrace.ARGUMENTS[argument]] = number

    def become(self, name: str, *arguments: int) -> None:
        self._changed.update(zip(ptrace.ARGUMENTS, arguments))
        self._changed[ptrace.NUMBER] = number = calls.number(name) or 0
        ptrace.renumber_call(self.thread, number)

    def answer(self, result: int) -> None:
        """Skip the call, and give it this result."""
        ptrace.fail_call(self.thread, -result)

    def begin(self) -> After | None:
        """Make the changes. They are undone afterwards, as a program counts on its registers."""
        if not (self._changed or self.on_success):
            return None
        values = ptrace.registers(self.thread)
        before = {register: values[register] for register in self._changed}
        ptrace.set_registers(self.thread, [self._changed.get(*e) for e in enumerate(values)])

        def after() -> None:
            values = ptrace.registers(self.thread)
            result = values[ptrace.RESULT]
            if result >= 0 and self.name.startswith("exec"):
                return
            if result >= 0 and self.on_success and (other := self.on_success()) is not None:
                result = other
            values = [before.get(*each) for each in enumerate(values)]
            values[ptrace.RESULT] = result
            ptrace.set_registers(self.thread, values)

        return after
