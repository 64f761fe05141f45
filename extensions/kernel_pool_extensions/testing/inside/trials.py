"""Calls a function of the rewritten module once, and says what the call reached."""

from __future__ import annotations

import ast
import re
import sys
from types import FrameType
from typing import Any

from kernel_pool.sdk.inside import arcs as tracing

from . import isolation, loading, probes, recipes
from .isolation import Refused, Watch

Goal = tuple[int, int]
"""A branch, as a pair of lines, or a line to reach, as (0, line)."""
Case = dict[str, Any]
"""A recipe for each parameter that is given."""

LAST = -1
"""The site that stands for the last condition tested, which is often why a call was refused."""
_NOT_A_NUMBER = re.compile(r"(?:invalid literal for int|could not convert string).*?: '(.*)'")
LONG = "does not end soon"


class Trial:
    """One call, and what it reached. If `why` is not empty, the call is of no use for a test."""

    def __init__(self, case: Case) -> None:
        self.case, self.why, self.steps = case, "", 0
        self.work = 0
        """The call's steps, plus its calls of code outside the module."""
        self.goals: frozenset[Goal] = frozenset()
        self.near: dict[int, float] = {}
        self.seen: dict[int, tuple[str, Any, Any]] = {}
        self.hits: dict[int, int] = {}
        self.raised: tuple[str, int] | None = None
        """The exception's name and its line."""
        self.is_accident = False
        """Whether the exception came from no `raise` or `assert` of the module's."""
        self.result: Any = None
        """What the call returned, if that is a short text."""
        self.cost, self.fits, self.label = 0.0, True, ""


class Bench:
    """The module, with probes in it. Steps are lines, so that a limit on them repeats exactly."""

    def __init__(self, order: dict[str, Any]) -> None:
        import coverage
        from coverage.python import PythonFileReporter

        self.tree, self._file = loading.tree_of(order), order["file"]
        rewriter, self._probe = probes.Rewriter(), probes.Probe()
        code = compile(
            rewriter.visit(loading.tree_of(order)), self._file, "exec", dont_inherit=True
        )
        self.site_lines = rewriter.lines
        self.module = loading.load(order, code, **{probes.NAME: self._probe})
        self._clearers = loading.cache_clearers(self.module)
        counter = coverage.Coverage(data_file=None, config_file=False, branch=True)
        self._reporter = PythonFileReporter(self._file, counter)
        self.goals = self._all_goals()
        self._raising = {
            line
            for node in ast.walk(self.tree)
            if isinstance(node, (ast.Raise, ast.Assert))
            for line in range(node.lineno, (node.end_lineno or 0) + 1)
        }
        self._translated: dict[Goal, list[Goal]] = {}
        self._counted: dict[str, bool] = {}
        self.watch: Watch

    def enter(self) -> None:
        """Prepare the fork that is to make the calls."""
        self.watch = Watch()
        # A call that goes deeper might not fit under pytest's own frames.
        sys.setrecursionlimit(min(sys.getrecursionlimit(), 800))

    def run(self, target: loading.Target, case: Case, steps: int) -> Trial:
        trial, arcs, left = Trial(case), set(), [steps, 0]
        (probe := self._probe).begin()
        trial.near, trial.hits, trial.seen = probe.near, probe.hits, probe.seen
        for clear in self._clearers:
            clear()
        isolation.allow(0.3 + steps / 200_000)
        self.watch.begin()
        sys.settrace(self._tracer(arcs, left))
        try:
            self._call(target, trial)
        finally:
            sys.settrace(None)
            self.watch.on = False
        trial.why, trial.steps = self.watch.why or trial.why, steps - left[0]
        if probe.last:
            trial.seen.setdefault(LAST, probe.last)
        trial.work = trial.steps + 2 * left[1]
        for arc in arcs - self._translated.keys():
            self._translated[arc] = self._translate(arc)
        trial.goals = frozenset([goal for arc in arcs for goal in self._translated[arc]])
        return trial

    def _call(self, target: loading.Target, trial: Trial) -> None:
        trial.why = recipes.UNMADE
        try:
            given = recipes.build(trial.case)
            arguments, keywords = target.arranged(given)
            trial.why = ""
            result = target.call(given.get("self"), arguments, keywords)
            trial.result = result if type(result) in (str, bytes) and len(result) < 80 else None
        except MemoryError:
            trial.why = isolation.HUNGRY
        except RecursionError:
            trial.why = isolation.DEEP
        except BaseException as error:
            if hint := _hint_in(error) or _hint_in(error.__context__):
                trial.seen[LAST] = hint
            last, line = error.__traceback__, 0
            while last:
                line = last.tb_lineno if last.tb_frame.f_code.co_filename == self._file else line
                last = last.tb_next
            trial.raised, trial.is_accident = (
                (type(error).__name__, line),
                line not in self._raising,
            )

    def _tracer(self, arcs: set[Goal], left: list[int]) -> Any:
        add, file, counted, watch = arcs.add, self._file, self._counted, self.watch

        def count(*_: Any) -> None:
            left[0] -= 1
            if left[0] < 0:
                watch.refuse(LONG)

        def on_call(frame: FrameType, *_: Any) -> Any:
            code = frame.f_code
            if (name := code.co_filename) != file:
                left[1] += 1
                if name not in counted:
                    is_own = name.startswith(tuple(recipes.own_folders))
                    counted[name] = is_own and "-packages/" not in name
                return count if counted[name] else None
            outside = -code.co_firstlineno
            last = frame.f_lineno if tracing.is_resuming(frame) else outside

            def on_line(frame: FrameType, event: str, _: Any) -> None:
                nonlocal last
                if event == "line":
                    add((last, last := frame.f_lineno or last))
                    left[0] -= 1
                    if left[0] < 0:
                        watch.why = LONG
                        raise Refused
                elif event == "return" and not tracing.is_pausing(frame):
                    add((last, outside))

            return on_line

        return on_call

    def _all_goals(self) -> set[Goal]:
        reporter = self._reporter
        exits, skipped = reporter.exit_counts(), reporter.excluded_lines()
        forks = {line for line, count in exits.items() if count > 1} - reporter.no_branch_lines()
        branches = {(a, b) for a, b in reporter.arcs() if a in forks and b not in skipped}
        return branches | {(0, line) for line in reporter.lines()}

    def _translate(self, arc: Goal) -> list[Goal]:
        lines = [(0, line) for line in self._reporter.translate_lines([arc[1]])]
        return [*self.goals.intersection([*self._reporter.translate_arcs([arc]), *lines])]


def _hint_in(error: BaseException | None) -> tuple[str, Any, Any] | None:
    """The check that would have avoided this error, as a comparison that the search can flip."""
    said = error.args[0] if type(error) in (KeyError, ValueError) and error and error.args else None
    if type(error) is KeyError:
        return "In", said, []
    found = _NOT_A_NUMBER.match(said) if type(said) is str else None
    return ("isdigit", found[1], None) if found else None
