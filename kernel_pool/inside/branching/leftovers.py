"""Finds the threads and child processes that a fork will not have, after stopping those it can."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import os
import re
import struct
import threading
from collections.abc import Collection

from .. import processes
from .mappings import read_maps

_CODE = re.compile(rb"^(\w+)-(\w+) r-x\S+ \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
_OPENMP = re.compile(r"lib[gi]?omp\d*[-.]")
_RUNTIME = re.compile(r"(libc|libpthread|libstdc\+\+|libc\+\+|libgcc_s|libm|ld-linux|ld-musl)[-._]")
# These start their threads again in a fork, or can do without them.
_FORK_SAFE = re.compile(r"lib(scipy_)?openblas|libarrow|libparquet|jemalloc")
_HARMLESS = {"tqdm._monitor"}
_PAUSE_SOFT = 1
_EXITING = 4  # among the flags of a task in /proc
_STACK_READ = 16384

_libraries: dict[int, str] = {}  # by thread id


def threads() -> list[str]:
    """Name the threads that a fork will lack.

    It stops OpenMP's first, whose next parallel loop would wait for threads that are gone.
    """
    ours = {each.native_id: each for each in threading.enumerate()}
    native = _native(ours)
    if not all(_FORK_SAFE.match(_libraries.get(tid, "")) for tid in native):
        code = sorted(
            (int(start, 16), int(end, 16), os.fsdecode(path))
            for start, end, path in _CODE.findall(read_maps())
        )
        for path in {path for _, _, path in code if _OPENMP.match(os.path.basename(path))}:
            with contextlib.suppress(OSError, AttributeError):
                ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_PAUSE_SOFT)
        found = {tid: _libraries.get(tid) or _library(tid, code) for tid in _native(ours)}
        _libraries.clear()
        _libraries.update(found)
    names = (_libraries.get(tid, "") for tid in native)
    left = [f"threads of {name}" for name in names if name and not _FORK_SAFE.match(name)]
    left += [
        f"the thread {each.name!r}"
        for each in ours.values()
        if each is not threading.current_thread()
        and type(each).__module__ not in _HARMLESS
        and type(each).__name__ != "_DummyThread"
    ]
    return list(dict.fromkeys(left))


def children(parent: int, known: Collection[int | None]) -> list[str]:
    try:
        pids = []
        for task in os.listdir(f"/proc/{parent}/task"):
            with open(f"/proc/{parent}/task/{task}/children", "rb", 0) as file:
                pids += map(int, file.read().split())
    except OSError:
        pids = processes.children(parent)
    found = (processes.read_proc(f"/proc/{pid}/stat") for pid in pids if pid not in known)
    parts = (re.match(rb"(\d+) \((.*)\) [^ZX]", line, re.DOTALL) for line in found)
    return [f"the child process {os.fsdecode(each[2])!r}" for each in parts if each]


def _native(ours: dict[int | None, threading.Thread]) -> list[int]:
    known = {tid for tid, each in ours.items() if type(each).__name__ != "_DummyThread"}
    tids = map(int, os.listdir("/proc/self/task"))
    return [tid for tid in tids if tid not in known and tid != os.getpid()]


def _library(tid: int, code: list[tuple[int, int, str]]) -> str:
    """The library that runs a thread, from its stack. Empty if the thread has ended."""
    state: list[bytes] = []
    for _ in range(500):  # an idle worker may spin for a tenth of a second before it sleeps
        state = processes.read_proc(f"/proc/self/task/{tid}/syscall").split()
        if state != [b"running"]:
            break
        threading.Event().wait(0.0005)
    name = os.fsdecode(processes.read_proc(f"/proc/self/task/{tid}/comm")).strip()
    fields = processes.stat_fields(tid)
    if not name or (fields and (fields[0] in b"ZX" or int(fields[6]) & _EXITING)):
        return ""
    callers = []
    with (
        contextlib.suppress(OSError, IndexError, ValueError),
        open("/proc/self/mem", "rb", 0) as mem,
    ):
        stack = os.pread(mem.fileno(), _STACK_READ, int(state[-2], 16) & ~7)
        for (word,) in struct.iter_unpack("P", stack[: len(stack) & ~7]):
            start, end, path = code[bisect.bisect(code, (word,)) - 1]
            if start <= word < end and not _RUNTIME.match(found := os.path.basename(path)):
                callers.append(found)
    if callers:  # a stack that is used again has stale words of its last thread among them
        return next(filter(_FORK_SAFE.match, callers), callers[0])
    return name if _FORK_SAFE.match(name) else f"native code ({name})"
