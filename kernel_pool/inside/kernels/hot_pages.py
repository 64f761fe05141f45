"""Has a kernel copy the pages that cells write to while it is idle, after a fork.

A fork shares every page, and the next cell would wait for a fault at each one that it writes to.
For a small cell that takes twice as long as the cell itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Generator, Iterator

from ..linux import libc

_PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST = 2048  # pages, which each copy then holds alone
_LARGEST_MAPPING = 128 << 20  # a larger one holds data
_POPULATE_WRITE = 23  # from Linux 5.14
_MAPPING = re.compile(rb"^(\w+)-(\w+) rw-p", re.MULTILINE)
_OWN = re.compile(rb"\x81+")  # the top bytes of pagemap's entries: present, and not shared


class HotPages:
    def __init__(self) -> None:
        self._runs: list[tuple[int, int]] = []

    def learn(self) -> None:
        """Note the pages written since the last fork, unless the cells were no small ones."""
        runs, size = [], 0
        with contextlib.suppress(OSError), contextlib.closing(_own_runs()) as found:
            for run in found:
                runs.append(run)
                if (size := size + run[1]) > _MOST * _PAGE:
                    return
            self._runs = runs

    def copy(self) -> Iterator[None]:
        """Take those pages for this process alone, a few at each step. No byte changes."""
        for number, (start, size) in enumerate(self._runs):
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _POPULATE_WRITE)
            if number % 32 == 31:
                yield


def _own_runs() -> Generator[tuple[int, int], None, None]:
    with open("/proc/self/maps", "rb") as maps, open("/proc/self/pagemap", "rb", 0) as pages:
        for start, end in ((int(a, 16), int(b, 16)) for a, b in _MAPPING.findall(maps.read())):
            if end - start <= _LARGEST_MAPPING:
                entries = os.pread(pages.fileno(), (end - start) // _PAGE * 8, start // _PAGE * 8)
                for run in _OWN.finditer(entries[7::8]):
                    yield start + run.start() * _PAGE, len(run[0]) * _PAGE
