"""Traces the user's own code: each line's time, hits and successors, and each function's calls."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from kernel_pool.sdk.inside import arcs

if TYPE_CHECKING:
    from .allocations import Allocations

_MAX_SOURCE = 2 << 20
_CODING = re.compile(rb"(?:[ \t\f]*(?:#.*|\r)?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_TRIAL = "def trial():\n for _ in range(200):\n  a = 1\n  b = 2\n  c = 3"


class Unit:
    """A file or a cell. `offset` is how many lines of a cell stand above its compiled `source`."""

    def __init__(
        self, file: str | None, source: str, cell: int | None = None, offset: int = 0
    ) -> None:
        self.file, self.source, self.cell, self.offset = file, source[:_MAX_SOURCE], cell, offset
        self.shown = ""
        """The cell's text as the user wrote it."""


def unit_of_file(name: str, root: str | None) -> Unit | None:
    if not (path := arcs.project_file(name, root)):
        return None
    try:
        with open(path, "rb") as file:
            # It sets aside all that is asked for, which would count in the peak of memory.
            data = file.read(min(_MAX_SOURCE, os.path.getsize(path)))
    except OSError:
        return None
    text = data.decode("utf-8-sig", "replace")
    if declared := _CODING.match(data):  # importing tokenize here could find the user's token.py
        with contextlib.suppress(LookupError, ValueError):
            text = data.decode(declared[1].decode(), "replace")
    return Unit(path, text.replace("\r\n", "\n").replace("\r", "\n"))


class Line:
    __slots__ = ("after", "hits", "number", "seconds", "unit")

    def __init__(self, unit: Unit | None, number: int) -> None:
        self.unit, self.number = unit, number
        self.hits, self.seconds = 0, 0.0
        self.after: set[int] = set()


class Function:
    def __init__(self, unit: Unit, code: CodeType) -> None:
        self.unit, self.name = unit, getattr(code, "co_qualname", code.co_name)
        self.entry = Line(unit, arcs.outside_of(code))
        self.lines = {self.entry.number: self.entry}
        self.calls, self.total = 0, 0.0
        self.is_cell = unit.cell is not None and code.co_name == "<module>"
        self.reached = self.entry
        """The line at which the cell's last statement ended, as IPython runs each separately."""

    def line(self, number: int) -> Line:
        return self.lines.setdefault(number, Line(self.unit, number))


class Stopwatch:
    """A tracer of lines and calls.

    `locate` gives the unit of the user's code, and None for a library's, whose time then counts for
    the line that called it.
    """

    def __init__(
        self,
        locate: Callable[[CodeType], Unit | None],
        timed: bool,
        memory: Allocations | None = None,
    ) -> None:
        self._locate, self._timed, self.memory = locate, timed, memory
        self._by_name: dict[str, dict[CodeType, Function] | None] = {}
        self._functions: dict[object, Function] = {}
        self._overhead = 0.0
        self._running = self.displaced = False
        self._trace: Any = None
        self._unwind: Callable[[], None] = lambda: None
        self._before: tuple[Any, Any] = None, None
        self.is_idle: Callable[[], bool] = lambda: True

    def start(self) -> None:
        self._before = sys.gettrace(), getattr(threading, "_trace_hook", None)
        if self.memory:
            self.memory.start()
        self._overhead = _overhead() if self._timed else 0.0
        self._running = True
        self._trace, self._unwind, self.is_idle = self._tracer(is_main=True)
        threading.settrace(self._in_new_thread)
        sys.settrace(self._trace)

    def stop(self) -> None:
        if self._running:
            self.displaced |= sys.gettrace() is not self._trace
            sys.settrace(self._before[0])
            threading.settrace(self._before[1])
            self._running = False
            self._unwind()

    def report(self) -> dict[str, Any]:
        units: dict[Unit | None, dict[str, Any]] = {}

        def about(unit: Unit) -> dict[str, Any]:
            return units.setdefault(unit, {**vars(unit), "functions": [], "lines": [], "arcs": []})

        for function in list(self._functions.values()):
            entry, lines = about(function.unit), list(function.lines.values())
            if function.is_cell:
                function.reached.after.add(-1)
            own = sum(max(0.0, line.seconds) for line in lines)
            calls = 1 if function.is_cell else function.calls
            first = -function.entry.number
            entry["functions"].append((function.name, first, calls, own, max(own, function.total)))
            for line in lines:
                entry["arcs"] += [(line.number, to) for to in list(line.after) if to]
                if line.number > 0:
                    entry["lines"].append((line.number, line.hits, max(0.0, line.seconds)))
        memory = self.memory and self.memory.report()
        for (unit, number), size in self.memory.at_peak.items() if self.memory else ():
            if unit:
                about(unit).setdefault("allocations", []).append((number, size))
        return {"units": list(units.values()), "memory": memory, "displaced": self.displaced}

    def _in_new_thread(self, frame: FrameType, event: str, argument: Any) -> Any:
        sys.settrace(trace := self._tracer(is_main=False)[0])
        return trace(frame, event, argument)

    def _function(self, code: CodeType) -> Function | None:
        name = code.co_filename
        if not (unit := self._locate(code)):
            self._by_name.setdefault(name, None)
            return None
        made = Function(unit, code)
        found = self._functions.setdefault(unit if made.is_cell else (unit, code), made)
        known = self._by_name[name] = self._by_name.get(name) or {}
        if not found.is_cell:  # an equal statement may come in another cell
            known[code] = found
        if self.memory:
            self.memory.units[name] = unit
        return found

    def forget_names(self) -> None:
        """Forget which unit each file name stands for, as IPython gives equal cells one name."""
        self._by_name.clear()

    def _tracer(self, is_main: bool) -> tuple[Any, Callable[[], None], Callable[[], bool]]:
        """Make one thread's tracer.

        The clock is read as each event begins and ends, so the tracer's own time counts for no
        line. When it does not time, it makes no objects, since tracemalloc would be slow over each.
        """
        clock = time.perf_counter if self._timed else int
        step, overhead = int(self._timed), self._overhead
        by_name: dict[str, Any] = self._by_name
        memory, is_pausing, is_resuming = self.memory, arcs.is_pausing, arcs.is_resuming
        stack: list[Any] = []
        open_calls: set[Function] = set()
        here = nowhere = Line(None, 0)
        current: Any = None
        since = elapsed = 0.0
        unchecked = 0

        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal here, current, since, elapsed
            code = frame.f_code
            if (known := by_name.get(code.co_filename, ())) is None:
                return None
            spent = clock() - since - overhead if step and stack else 0.0
            if not self._running:  # a thread that has outlived the measurement
                sys.settrace(None)
                return None
            function: Function | None = known.get(code) if known else None
            function = function or self._function(code)
            if function is None:
                since = clock() - spent - overhead
                return None
            if step:
                here.seconds += spent
                elapsed += spent
            if memory and is_main and not stack:
                memory.ignore_peak()
            elif memory and not unchecked:
                memory.look(here, False)
            stack.append((here, current, None if function in open_calls else elapsed))
            open_calls.add(current := function)
            if is_resuming(frame):
                here = function.line(frame.f_lineno or 0)
            else:
                here = function.reached
                function.calls += step
            since = clock()
            return on_event

        def on_event(frame: FrameType, event: str, _: Any) -> None:
            nonlocal here, since, elapsed, unchecked
            if step:
                spent = clock() - since - overhead
                here.seconds += spent
                elapsed += spent
            if not stack:
                return
            if event == "line":
                number = frame.f_lineno or here.number
                if memory:
                    unchecked -= 1
                    if unchecked < 0 or number not in here.after:
                        unchecked = memory.look(here, number not in here.after)
                here.after.add(number)
                here = current.lines.get(number) or current.line(number)
                here.hits += step
            elif event == "return":
                number = current.entry.number
                if memory and (not unchecked or len(stack) == 1 or number not in here.after):
                    memory.look(here, number not in here.after)
                if is_pausing(frame):
                    pass
                elif current.is_cell:
                    current.reached = here
                else:
                    here.after.add(number)
                leave()
            since = clock()

        def leave() -> None:
            nonlocal here, current
            function = current
            here, current, began = stack.pop()
            if began is not None:  # the outermost call of a recursion
                function.total += elapsed - began
                open_calls.discard(function)

        def unwind() -> None:
            """Close the calls that are still open, as after an interrupt that landed in
            the tracer.
            """
            if memory and here is not nowhere:
                memory.look(here, True)
            while stack:
                leave()

        return on_call, unwind, lambda: not stack


def _overhead() -> float:
    """Measure what the interpreter takes to call a tracer, which each reading includes."""
    names: dict[str, Any] = {}
    exec(compile(_TRIAL, "<kpool trial>", "exec"), names)
    unit, before, costs = Unit(None, ""), sys.gettrace(), []
    for _ in range(3):
        watch = Stopwatch(lambda _: unit, timed=True)
        watch._running = True
        sys.settrace(watch._tracer(is_main=True)[0])
        names["trial"]()
        sys.settrace(before)
        lines = [line for each in watch._functions.values() for line in each.lines.values()]
        costs += [line.seconds / line.hits for line in lines if line.hits > 1]
    # Three quarters, or a line that does next to nothing would show no time however often it ran.
    return 0.75 * min(costs, default=0.0)
