"""The worker that runs a file of tests in full, with a time limit for each test."""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any

from kernel_pool.sdk.inside import Fork, PytestRun

from .batches import CRASHED, Batch, Hung, alarm, shared_numbers, within
from .finding import Script, Test, collect, is_skip, suits_pytest

_FIRST_FRAMES, _LAST_FRAMES, _LOCALS = 4, 6, 12
_MOST_DESCRIBED, _LONGEST_SCENE = 50, 500_000
_LONGEST_VALUE = 2000  # the host masks secrets, and then cuts: half of one looks like none
_AFTER_A_HANG = 0.25  # seconds for each test, once the run is known to have failed so

Outcome = dict[str, Any]


def serve(order: dict[str, Any], parent: Fork) -> None:
    parent.limit_memory(order["memory"] * 2 // 3)
    parent.send({"tests": _Run(order).outcomes()})


class _Run:
    def __init__(self, order: dict[str, Any]) -> None:
        self._path, self._deadline = order["test_path"], time.monotonic() + order["seconds"]
        self._program, self._describer = order["path"], order["describer"]
        self._hangs, self._has_scene = shared_numbers(1), shared_numbers(2)
        self._found: list[Outcome] = []
        self._failures = 0

    def outcomes(self) -> list[Outcome]:
        if suits_pytest(self._path):
            error = collect(self._path, self._left() * 0.8, self._run_items, [])
        else:
            error = self._run_plainly()
        if error:
            self._found.append({"name": os.path.relpath(self._path), **self._outcome(error)})
        return self._found

    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def _run_plainly(self) -> BaseException | None:
        try:
            script = Script(self._path)
            if not script.only_defines:
                self._run_tests(script.steps())
                if any(each["status"] != "passed" for each in self._found):
                    return None
                if not script.has_definitions:
                    return None
            with within(self._left() * 0.6):
                script.load()
                tests = script.defined()
        except BaseException as error:
            return error
        self._run_tests(tests)
        return None

    def _run_tests(self, tests: list[Test]) -> None:
        def run(number: int, seconds: float) -> Outcome:
            try:
                with within(seconds):
                    tests[number].run()
            except BaseException as error:
                return self._outcome(error)
            return {"status": "passed"}

        self._run_each([test.name for test in tests], run)

    def _run_items(self, items: list[Any]) -> None:
        import pytest

        failures: list[Outcome] = []
        limit = [0.0]

        def describe(error: BaseException) -> None:
            """Describe the first failure at once, while the test's fixtures still exist."""
            if not failures:
                failures.append(self._outcome(error))

        class Deadline:
            @pytest.hookimpl(hookwrapper=True)
            def pytest_runtest_setup(self) -> Any:
                theirs = signal.getitimer(signal.ITIMER_REAL)[0]  # pytest-timeout's
                alarm(min(theirs or limit[0], limit[0]))
                yield

            @pytest.hookimpl(hookwrapper=True)
            def pytest_runtest_makereport(self, call: Any) -> Any:
                if call.excinfo:
                    alarm(0)
                yield

        def run(number: int, seconds: float) -> Outcome:
            failures.clear()
            limit[0] = seconds
            item, following = items[number], items[number + 1 : number + 2] or [None]
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following[0])
            alarm(0)
            status, why = tests.outcomes.pop(item.nodeid, ("passed", ""))
            if status in ("passed", "skipped"):
                return {"status": status}
            describe(AssertionError(why))  # as for a test that was expected to fail, and passed
            return failures[0]

        tests = PytestRun(on_error=describe)
        for plugin in (tests, Deadline()) if items else ():
            items[0].config.pluginmanager.register(plugin)
        self._run_each([item.nodeid for item in items], run)

    def _run_each(self, names: list[str], run: Callable[[int, float], Outcome]) -> None:
        def work(number: int) -> Outcome:
            seconds = self._left() * (0.9 if number == len(names) - 1 else 0.5)
            if self._hangs[0]:
                seconds = min(_AFTER_A_HANG, self._left() / (len(names) - number + 1))
            batch.allow(seconds + min(1, self._left() / 4))
            hangs, self._hangs[0] = self._hangs[0], 1  # which stands if this process is killed
            outcome = run(number, seconds)
            self._hangs[0] = hangs or outcome["status"] == "hung"
            return outcome

        batch = Batch(len(names), work)
        results = batch.run(self._left(), 0.5)
        for number, name in enumerate(names):
            result = results.get(number)
            if result == CRASHED:
                result = {"status": "failed", "error": "Crashed", "message": "its process ended"}
            elif not isinstance(result, dict):
                why = "it did not finish" if result else "no time was left for it"
                result = {"status": "hung", "message": why}
            self._found.append({"name": name[:500], **result})

    def _outcome(self, error: BaseException) -> Outcome:
        if is_skip(error):
            return {"status": "skipped"}
        self._failures += 1
        outcome: Outcome = {"status": "failed", "error": type(error).__name__[:200]}
        if isinstance(error, Hung):
            outcome = {"status": "hung"}
        try:
            with within(1):  # these call the program's own __str__ and __repr__
                outcome["message"] = str(error)[:2000]
                if self._failures <= _MOST_DESCRIBED:
                    outcome["frames"] = _frames(error, self._program)
        except (Exception, Hung):
            outcome.setdefault("message", "it could not be described")
        kind = int(outcome.get("error") == "AssertionError")
        if self._describer and outcome["status"] == "failed" and not self._has_scene[kind]:
            self._has_scene[kind] = 1
            outcome["scene"] = self._scene(error)
        return outcome

    def _scene(self, error: BaseException) -> str:
        with contextlib.suppress(Exception, Hung), within(min(3, self._left() / 3)):
            describe = eval(self._describer, {})  # kpool: ignore[S307]
            text = json.dumps(describe(error, self._program))
            return text if len(text) <= _LONGEST_SCENE else ""
        return ""


def _frames(error: BaseException, program: str) -> list[dict[str, Any]]:
    """The traceback's frames that are in the project, outermost first."""
    here = os.getcwd() + "/"
    walked = traceback.walk_tb(error.__traceback__)
    ours = [each for each in walked if each[0].f_code.co_filename.startswith(here)]
    ours[_FIRST_FRAMES:-_LAST_FRAMES] = []
    telling = ([each for each in ours if each[0].f_code.co_filename == program] or ours)[-1:]
    found = [
        {
            "file": frame.f_code.co_filename[len(here) :],
            "line": line or frame.f_code.co_firstlineno,
            "function": frame.f_code.co_name[:200],
            "locals": _shown(frame.f_locals) if (frame, line) in telling else {},
        }
        for frame, line in ours
    ]
    if isinstance(error, SyntaxError) and (error.filename or "").startswith(here):
        file = os.path.relpath(error.filename or "")
        found.append({"file": file, "line": error.lineno or 1, "function": "<module>"})
    return found


def _shown(variables: Any) -> dict[str, str]:
    short = reprlib.Repr()
    short.maxlevel = 3
    short.maxstring = short.maxother = _LONGEST_VALUE
    shown: dict[str, str] = {}
    for name, value in list(variables.items()):
        is_data = not (callable(value) or isinstance(value, type(os)))
        if is_data and name.isidentifier() and name[:2] != "__" and len(shown) < _LOCALS:
            try:
                shown[name[:200]] = short.repr(value)[:_LONGEST_VALUE]
            except (ValueError, MemoryError):
                shown[name[:200]] = f"<a very large {type(value).__name__}>"[:120]
    return shown
