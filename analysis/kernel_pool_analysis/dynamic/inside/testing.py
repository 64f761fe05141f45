"""Runs a test suite under the tracer, with pytest if the environment has it, or else unittest."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from kernel_pool.sdk.inside import PytestRun, arcs

from .stopwatch import unit_of_file


def run_tests(order: dict[str, Any], saver: Any) -> int:
    from importlib.util import find_spec

    tracer = arcs.Arcs(order["root"])
    told = {"runner": "pytest" if find_spec("pytest") else "unittest", "finished": False}
    begun: list[str] = []

    def begin(name: str) -> None:
        begun[:] = [name]
        tracer.start()  # in case the last test ended the tracing

    def gather() -> dict[str, Any]:
        if begun and not told["finished"]:
            tests.outcomes.setdefault(begun[0], ("error", "it did not finish"))
        traced = tracer.report()
        unimported = dict.fromkeys(order["expected"], ())
        files = {**unimported, **traced["files"]}
        units = [_traced_unit(path, found, order["root"]) for path, found in files.items()]
        ended = [(name, *outcome) for name, outcome in tests.outcomes.items()]
        kept = list(filter(None, units))
        return {**told, "tests": ended, "units": kept, "displaced": traced["displaced"]}

    tests, save = PytestRun(on_start=begin), saver(gather)
    sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    run = _with_pytest if told["runner"] == "pytest" else _with_unittest
    try:
        told["finished"] = run(order, tests, tracer, begin)
    finally:
        save()
    return 0


def _traced_unit(path: str, seen: Any, root: str) -> dict[str, Any] | None:
    unit = unit_of_file(path, root)
    return unit and {**vars(unit), "arcs": seen}


def _with_pytest(
    order: dict[str, Any], tests: PytestRun, tracer: arcs.Arcs, begin: Callable[[str], None]
) -> bool:
    import pytest  # noqa: F401  (before the tracing starts)

    words = ["-q", "--continue-on-collection-errors", "-o", f"cache_dir={order['scratch']}/cache"]
    tracer.start()
    if order["tests"] != os.getcwd():  # naming this folder would override the project's testpaths
        words.append(order["tests"] + order["node"])
    return tests.run([*words, *order["arguments"]]) in (0, 1, 5)  # the last is for no tests


def _with_unittest(
    order: dict[str, Any], tests: PytestRun, tracer: arcs.Arcs, begin: Callable[[str], None]
) -> bool:
    import unittest

    def why(error: Any) -> str:
        text = str(error[1]).strip()
        is_import = text.startswith("Failed to import test module")
        return text.rpartition("\n")[2] if is_import else f"{error[0].__name__}: {text}"

    class Result(unittest.TextTestResult):
        def startTest(self, test: Any) -> None:
            begin(test.id())
            super().startTest(test)

        def addSuccess(self, test: Any) -> None:
            tests.note(test.id(), "passed")

        def addFailure(self, test: Any, err: Any) -> None:
            tests.note(test.id(), "failed", why(err))
            super().addFailure(test, err)

        def addError(self, test: Any, err: Any) -> None:
            tests.note(test.id(), "error", why(err))
            super().addError(test, err)

        def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
            if err:
                tests.note(test.id(), "failed", why(err))
            super().addSubTest(test, subtest, err)

        def addSkip(self, test: Any, reason: str) -> None:
            tests.note(test.id(), "skipped")

        def addExpectedFailure(self, test: Any, err: Any) -> None:
            tests.note(test.id(), "skipped")

        def addUnexpectedSuccess(self, test: Any) -> None:
            tests.note(test.id(), "failed", "it was expected to fail")

    path, pattern = order["tests"], "test*.py"
    if os.path.isfile(path):
        path, pattern = os.path.split(path)
    top = path
    while os.path.exists(f"{top}/__init__.py") and top != "/":
        top = os.path.dirname(top)
    if given := order["node"] or " ".join(order["arguments"]):
        print(f"{given} is for pytest, which is not installed; try --with pytest", file=sys.stderr)
        return False
    tracer.start()
    suite = unittest.TestLoader().discover(path, pattern, top)
    if not suite.countTestCases() and pattern == "test*.py" and os.path.isdir(f"{path}/tests"):
        suite = unittest.TestLoader().discover(f"{path}/tests")  # it need not be a package
    unittest.TextTestRunner(resultclass=Result).run(suite)  # pyright: ignore[reportArgumentType]
    return True
