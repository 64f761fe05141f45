"""Records which line follows which in a project's modules, as coverage.py's tracer does.

The user's environment may have no coverage.py, and the host's may not run on its interpreter.
"""

from __future__ import annotations

import opcode
import os
import sys
import threading
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

_RESUMABLE = 0x20 | 0x80 | 0x200  # the flags of generators and coroutines
_RESUME, _YIELD, _YIELD_FROM = map(opcode.opmap.get, ("RESUME", "YIELD_VALUE", "YIELD_FROM"))


def project_file(name: str, root: str | None) -> str | None:
    """The real path of a module of the project. An environment inside it is no part of it."""
    if not root or not name.endswith(".py"):
        return None
    path, root = os.path.realpath(name), os.path.join(root, "")
    prefixes = [os.path.join(os.path.realpath(each), "") for each in (sys.prefix, sys.base_prefix)]
    apart = tuple(each + "lib/" if root.startswith(each) else each for each in prefixes)
    installed = path.startswith(apart) or "site-packages" in path[len(root) :].split(os.sep)
    return path if path.startswith(root) and not installed and os.path.isfile(path) else None


def outside_of(code: CodeType) -> int:
    """The negative line number by which coverage.py marks entering and leaving this code."""
    return -1 if code.co_name == "<module>" else -code.co_firstlineno


def is_resuming(frame: FrameType) -> bool:
    """At a call event: whether a generator or a coroutine goes on from where it paused."""
    code, at = frame.f_code, frame.f_lasti
    if not code.co_flags & _RESUMABLE or at < 0:
        return False
    return code.co_code[at] != _RESUME or bool(code.co_code[at + 1] & 3)


def is_pausing(frame: FrameType) -> bool:
    """At a return event: whether it only yields or awaits."""
    code, at = frame.f_code, frame.f_lasti
    if not code.co_flags & _RESUMABLE:
        return False
    here, *following = code.co_code[at : at + 3 : 2] or [None]
    return here in (_YIELD, _RESUME) or following == [_YIELD_FROM]


class Arcs:
    """A tracer for the modules below `root`. An arc is a line and the line that ran next."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._by_name: dict[str, dict[int, set[int]] | None] = {}
        self._by_path: dict[str, dict[int, set[int]]] = {}
        self._trace = self._on_call
        self._started = self._displaced = False

    def start(self) -> None:
        self._displaced |= self._started and sys.gettrace() is not self._trace
        self._started = True
        threading.settrace(self._trace)
        sys.settrace(self._trace)

    def add(self, path: str, arcs: list[tuple[int, int]]) -> None:
        """Add the arcs that another tracer saw while it replaced this one."""
        for line, to in arcs:
            self._by_path.setdefault(path, defaultdict(set))[line].add(to)

    def report(self) -> dict[str, Any]:
        """Stop tracing, and return each file's arcs. `displaced` means another tracer took over."""
        displaced = self._displaced or (self._started and sys.gettrace() is not self._trace)
        sys.settrace(None)
        files = {
            path: [(line, to) for line, after in list(arcs.items()) for to in list(after) if to]
            for path, arcs in list(self._by_path.items())
        }
        return {"files": files, "displaced": displaced}

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        name = frame.f_code.co_filename
        if name not in self._by_name:
            path = project_file(name, self._root)
            self._by_name[name] = self._by_path.setdefault(path, defaultdict(set)) if path else None
        if (arcs := self._by_name[name]) is None:
            return None
        outside = outside_of(frame.f_code)
        last = (frame.f_lineno or outside) if is_resuming(frame) else outside

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            # It returns None, which keeps it in place: naming itself would make a cycle per call.
            nonlocal last
            if event == "line":
                line = frame.f_lineno or last
                arcs[last].add(line)
                last = line
            elif event == "return" and not is_pausing(frame):
                arcs[last].add(outside)

        return on_line


_notebook: list[Arcs] = []  # the tracer of `kpool run --coverage`, once it has begun


def trace_notebook(root: str) -> None:
    """Trace each cell for the rest of this kernel's life, and of its forks' lives."""
    _notebook[:] = [tracer := Arcs(root)]
    shell = sys.modules["IPython"].get_ipython()
    shell.events.register("pre_run_cell", lambda info: info.store_history and tracer.start())


def report_notebook() -> dict[str, Any] | None:
    return _notebook[0].report() if _notebook else None


def credit(path: str, arcs: list[tuple[int, int]]) -> None:
    """For a tracer that replaces that of `kpool run --coverage`: pass on what it has seen."""
    for tracer in _notebook:
        tracer.add(path, arcs)
