"""Tries edits against the tests, thousands a second, and drops each at its first failure.

Loops and calls are bounded by a count, the fuel, so a hang is the same on every machine.
"""

from __future__ import annotations

import ast
import builtins
import itertools
import operator
import re
import signal
import time
from collections.abc import Callable
from typing import Any

from .batches import Batch, Hung, alarm, hang, shared_numbers
from .finding import is_skip

Mark = tuple[int, bool, str]
"""A place for a meter: an offset, whether the text there opens something, and that text."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CHANGES_METERS = re.compile(r"\b(while|for|def)\b")
_NAMES: dict[str, Any] = builtins.__dict__

FUEL = (2_000, 40_000, 1_000_000, 30_000_000)
"""The loops and calls that a test gets at each level. An edit that runs out may go up one."""

_SECONDS_A_STEP = 4e-6
_REORDER_EVERY = 16

PASSED, FAILED, STARVED = "passed", "failed", "starved"


class Fuel:
    """Fills the meters with `steps` of fuel. Once that is used up, each meter raises Hung."""

    def __init__(self, steps: int) -> None:
        self._steps, self._left = steps, itertools.repeat(True, steps)
        flow = itertools.chain(self._left, iter(hang, None))
        _NAMES["_kpool_fuel"], _NAMES["_kpool_step"] = flow, flow.__next__
        _NAMES["_kpool_each"] = itertools.compress

    @property
    def used(self) -> int:
        return self._steps - operator.length_hint(self._left)


class Metered:
    """Source text with meters in its loops and functions, so that a hang is cheap to find.

    The meters are spliced into the text, so most edits cost a single compilation. They are
    iterators written in C, which cost almost nothing to run.
    """

    def __init__(self, text: str) -> None:
        self._text, self._marks = text, _marks(text)
        self._around: dict[tuple[int, int], tuple[str, str] | None] = {}

    def edited(self, start: int, end: int, new: str) -> str:
        """The metered text after an edit. An edit that spoils the text may raise SyntaxError."""
        if (start, end) not in self._around:
            self._around[start, end] = self._split(start, end)
        around = self._around[start, end]
        if around is None or _CHANGES_METERS.search(new):
            text = self._text[:start] + new + self._text[end:]
            return _spliced(text, _marks(text), 0, len(text))
        return around[0] + new + around[1]

    def _split(self, start: int, end: int) -> tuple[str, str] | None:
        text = self._text
        early = [m for m in self._marks if m[0] < start or (m[0] == start and m[1])]
        late = [m for m in self._marks if m[0] > end or (m[0] == end and not m[1])]
        if len(early) + len(late) < len(self._marks) or _CHANGES_METERS.search(text[start:end]):
            return None
        return _spliced(text, early, 0, start), _spliced(text, late, end, len(text))


def _spliced(text: str, marks: list[Mark], start: int, end: int) -> str:
    parts = []
    for offset, _, words in marks:
        parts += text[start:offset], words
        start = offset
    return "".join(parts) + text[start:end]


def _marks(text: str) -> list[Mark]:
    starts = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))]

    def offset(line: int, column: int) -> int:
        start = starts[line - 1]
        return start + len(text[start : start + column].encode()[:column].decode())

    def around(node: Any, opening: str, closing: str) -> list[Mark]:
        end = offset(node.end_lineno, node.end_col_offset)
        return [(offset(node.lineno, node.col_offset), True, opening), (end, False, closing)]

    def entry(first: Any) -> Mark:
        line = min(each.lineno for each in [first, *getattr(first, "decorator_list", ())])
        start = offset(first.lineno, first.col_offset)
        indent = text[starts[first.lineno - 1] : start]
        if indent.strip():
            return start, True, "_kpool_step(); "
        end_above = len(text[: starts[line - 1]].removesuffix("\n").removesuffix("\r"))
        return end_above, True, f"\n{indent}_kpool_step()"

    marks: list[Mark] = []
    waiting: list[ast.AST] = [ast.parse(text)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.While):
            marks += around(node.test, " _kpool_step() and (", ")")
        elif isinstance(node, (ast.For, ast.comprehension)) and not getattr(node, "is_async", 0):
            marks += around(node.iter, " _kpool_each((", "), _kpool_fuel)")
        elif isinstance(node, _FUNCTIONS):
            # A docstring must stay first, or its doctests are lost and every edit passes.
            body = node.body[ast.get_docstring(node, clean=False) is not None :]
            marks += map(entry, body[:1])
        if not isinstance(node, ast.JoinedStr):  # before Python 3.12, positions in it may be wrong
            waiting += ast.iter_child_nodes(node)
    return sorted(marks, key=lambda mark: mark[:2])


def prepare_timers() -> None:
    signal.signal(signal.SIGPROF, hang)
    alarm(0)


def bounded(run: Callable[[], object], steps: int, seconds: float = 0) -> str:
    """Call `run` with limited fuel. Timers end a hang in other code, if need be with the
    process.
    """
    limit = 0.02 + seconds + steps * _SECONDS_A_STEP
    Fuel(steps)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1 + limit * 2)
            signal.setitimer(signal.ITIMER_PROF, limit, 0.02)
            signal.setitimer(signal.ITIMER_REAL, 0.2 + limit * 4, 0.1)
            run()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except Hung:
        return STARVED
    except BaseException as error:
        return PASSED if is_skip(error) else FAILED
    return PASSED


class Screen:
    def __init__(self, subject: Any, surveyed: list[list[dict[str, Any]]], workers: int) -> None:
        self.subject, self._workers = subject, workers
        statuses = [{part["status"] for part in parts} for parts in surveyed]
        self.numbers = [n for n, found in enumerate(statuses) if found - {"skipped"}]
        self._failing = {n for n in self.numbers if statuses[n] & {"failed", "hung"}}
        ended = [[part for part in parts if part["status"] != "hung"] for parts in surveyed]
        self._steps = [3 * sum(part["steps"] for part in parts) for parts in ended]
        self._seconds = [2 * sum(part["seconds"] for part in parts) for parts in ended]
        # Which test rejects the most for its time is learnt as it goes, and shared by all forks.
        self._rejected, self._spent = shared_numbers(len(surveyed)), shared_numbers(len(surveyed))
        for number in self.numbers:
            self._rejected[number] = 1 if number in self._failing else 0.05
            self._spent[number] = 1e-4 + sum(part["seconds"] for part in surveyed[number]) / 10
        self._order = self.numbers

    def batch(self, edits: list[Any], seconds: float, grace: float) -> dict[str, Any]:
        """Screen edits, each given as a start, an end, a text and a level. Failures are
        left out.
        """

        def work(job: int) -> Any:
            if job % _REORDER_EVERY < self._workers or self._order is self.numbers:
                self._order = sorted(self.numbers, key=lambda n: self._spent[n] / self._rejected[n])
            return self._judge(*edits[job])

        batch = Batch(len(edits), work, self._workers)
        found = batch.run(seconds, grace)
        results = [[job, *result] for job, result in found.items() if isinstance(result, list)]
        return {"begun": batch.begun, "results": results}

    def apply(self, start: int, end: int, text: str) -> bool:
        return bounded(lambda: self.subject.apply(start, end, text), FUEL[1], 1) == PASSED

    def run(self, number: int, level: int) -> str:
        steps = max(FUEL[level], self._steps[number])
        return bounded(lambda: self.subject.run(number), steps, self._seconds[number])

    def _judge(self, start: int, end: int, text: str, level: int) -> list[Any] | None:
        """An edit's verdict and the share of the failing tests that it mends, or None if
        it fails.
        """
        if not self.apply(start, end, text):
            return None
        mended = starved = 0
        for number in self._order:
            began = time.perf_counter()
            verdict = self.run(number, level)
            self._spent[number] += min(time.perf_counter() - began, 0.01)
            if verdict == FAILED:
                self._rejected[number] += 1
                return None
            mended += verdict == PASSED and number in self._failing
            starved += verdict == STARVED
            if starved > (level == 0):
                break
        return [STARVED if starved else PASSED, mended / max(len(self._failing), 1)]
