"""Measures the cells of an IPython kernel, through its events. It defines no name of the user's."""

from __future__ import annotations

import os
import re
import sys
from types import CodeType
from typing import Any

from kernel_pool.sdk.inside import arcs

from .allocations import Allocations
from .stopwatch import Stopwatch, Unit, unit_of_file

_TIMED = ("<timed exec>", "<timed eval>")  # what `%%time` calls the rest of its cell
_installed: list[Cells] = []


def arm(root: str | None, how: dict[str, Any]) -> None:
    """Measure the next cell. With no `root`, the user's modules are in the working folder."""
    if not _installed:
        shell = sys.modules["IPython"].get_ipython()
        _installed.append(Cells(shell, root or os.path.realpath(shell.starting_dir)))
    _installed[0].arm(**how)


def report() -> dict[str, Any]:
    return _installed[0].report() if _installed else {}


def write_no_bytecode() -> None:
    sys.dont_write_bytecode = True


class Cells:
    def __init__(self, shell: Any, root: str | None) -> None:
        self._shell, self._root = shell, root
        self._units: dict[str, Unit | None] = {}
        self._timed: dict[CodeType, Unit] = {}
        self._watch: Stopwatch | None = None
        self._armed: tuple[int, str] | None = None
        self._settings: tuple[bool, bool, int | None] = False, False, None
        self._number, self._code, self._depth = 0, "", 0
        self._adds_up = False
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)
        cache, show = shell.compile.cache, shell.showtraceback

        def caching(source: str, *arguments: Any, **options: Any) -> str:
            name = cache(source, *arguments, **options)
            if self._depth and (written := options.get("raw_code")) is not None:
                self._units[name] = self._unit(source, written)
            return name

        def showing(*arguments: Any, **options: Any) -> Any:
            if self._depth == 1 and self._watch and self._watch.is_idle():
                self._stop(memory_too=True)  # formatting a traceback is not the cell's work
            return show(*arguments, **options)

        shell.compile.cache, shell.showtraceback = caching, showing

    def arm(
        self, number: int, mark: str, timed: bool, memory: bool, patience: int | None, adds_up: bool
    ) -> None:
        """Measure the cell that begins with `mark`, or any other, as a hook may rewrite it."""
        if not adds_up:
            self.report()
        self._armed, self._settings = (number, mark), (timed, memory, patience)
        self._adds_up = adds_up

    def report(self) -> dict[str, Any]:
        """Stop, and give all that was measured since the last report."""
        self._stop(memory_too=True)
        watch, self._watch, self._armed, self._depth = self._watch, None, None, 0
        found = {**watch.report(), "cell": self._number} if watch else {}
        for unit in (each for each in found.get("units", ()) if each["file"]):
            arcs.credit(unit["file"], unit["arcs"])
        return found

    def _before(self, info: Any) -> None:
        if self._depth:  # a magic runs the rest of its cell as one
            self._depth += 1
        elif self._armed:
            (self._number, mark), self._code, self._depth = self._armed, info.raw_cell, 1
            if self._code.startswith(mark):
                self._armed = None
            if not (self._watch and self._adds_up):
                timed, memory, patience = self._settings
                traced = Allocations(patience) if memory else None
                self._watch = Stopwatch(self._locate, timed, traced)
            self._watch.forget_names()
            self._watch.start()

    def _after(self, _: Any) -> None:
        if self._depth == 1:
            self._stop(memory_too=not self._adds_up)
        self._depth = max(0, self._depth - 1)

    def _stop(self, memory_too: bool) -> None:
        if self._watch:
            self._watch.stop()
            if memory_too and self._watch.memory:
                self._watch.memory.stop()

    def _unit(self, source: str, written: str) -> Unit:
        """Make the unit for `written`, which is the cell or its last part, at its line offset."""
        above = self._code[: max(0, self._code.rfind(written.strip()))].count("\n")
        unit = Unit(None, source, self._number, above)
        unit.shown = self._code
        return unit

    def _locate(self, code: CodeType) -> Unit | None:
        name = code.co_filename
        if name in _TIMED:
            found = re.match(r"\s*%%time\b.*\n", self._code)
            if found and code.co_name == "<module>":
                body = self._code[found.end() :]
                unit = self._units.get(key := f"{self._number}\0{body}")
                unit = unit or self._unit(self._shell.transform_cell(body), body)
                self._units[key], pending = unit, [code]
                while pending:
                    self._timed[each := pending.pop()] = unit
                    pending += [c for c in each.co_consts if isinstance(c, CodeType)]
            elif code.co_name == "<module>":
                return None
            return self._timed.get(code)
        if name not in self._units:
            self._units[name] = unit_of_file(name, self._root)
        return self._units[name]
