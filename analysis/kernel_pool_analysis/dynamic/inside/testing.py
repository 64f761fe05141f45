"""Runs a test suite under the tracer, with pytest if the environment has it, or else unittest."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernel_pool.inside.sdk.arcs import Arcs

    from .stopwatch import unit_of_file

Outcomes = dict[str, tuple[str, str]]
"""By each test's name: passed, failed, error or skipped, and why."""

_WORSE = ("passed", "skipped", "error", "failed")


def run_tests(order: dict[str, Any], saver: Any) -> int:
    from importlib.util import find_spec

    arcs, outcomes = Arcs(order["root"]), {}
    told = {"runner": "pytest" if find_spec("pytest") else "unittest", "finished": False}

    begun: list[str] = []

    def begin(name: str) -> None:
        begun[:] = [name]
        arcs.start()  # in case the last test ended the tracing

    def gather() -> dict[str, Any]:
        if begun and not told["finished"]:
            outcomes.setdefault(begun[0], ("error", "it did not finish"))
        traced = arcs.report()
        unimported = dict.fromkeys(order["expected"], ())
        files = {**unimported, **traced["files"]}
        units = [_traced_unit(path, found, order["root"]) for path, found in files.items()]
        tests = [(name, *outcome) for name, outcome in outcomes.items()]
        kept = list(filter(None, units))
        return {**told, "tests": tests, "units": kept, "displaced": traced["displaced"]}

    save = saver(gather)
    sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    run = _with_pytest if told["runner"] == "pytest" else _with_unittest
    try:
        told["finished"] = run(order, outcomes, arcs, begin)
    finally:
        save()
    return 0


def _traced_unit(path: str, arcs: Any, root: str) -> dict[str, Any] | None:
    unit = unit_of_file(path, root)
    return unit and {**vars(unit), "arcs": arcs}


def _note(outcomes: Outcomes, name: str, outcome: str, why: str = "") -> None:
    """A test that has several parts counts once, as the worst of them."""
    if name not in outcomes or _WORSE.index(outcome) > _WORSE.index(outcomes[name][0]):
        outcomes[name] = outcome, why.strip()[:4000]  # the host masks it, and then cuts it


def _with_pytest(
    order: dict[str, Any], outcomes: Outcomes, arcs: Arcs, begin: Callable[[str], None]
) -> bool:
    import pytest

    def why(report: Any) -> str:
        crash = getattr(report.longrepr, "reprcrash", None)
        last = report.longreprtext.strip().rpartition("\n")[2]
        return crash.message if crash else last.removeprefix("E ")

    class Plugin:
        @pytest.hookimpl(hookwrapper=True)
        def pytest_load_initial_conftests(self, early_config: Any, args: list[str]) -> Any:
            # Workers would not be traced, and pytest-cov would put its tracer in place of ours.
            known = early_config.known_args_namespace
            if hasattr(known, "numprocesses"):
                args.append("-n0")
            if hasattr(known, "no_cov"):
                known.no_cov = True
                args.append("--no-cov")
            yield

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed:
                _note(outcomes, report.nodeid or "collection", "error", why(report))
            elif report.skipped:
                _note(outcomes, report.nodeid, "skipped")

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.failed:
                kind = "failed" if report.when == "call" else "error"
                _note(outcomes, report.nodeid, kind, why(report))
            elif report.skipped or report.when == "call":
                _note(outcomes, report.nodeid, report.outcome.replace("rerun", "passed"))

        def pytest_runtest_logstart(self, nodeid: str) -> None:
            begin(nodeid)

    words = ["-q", "--continue-on-collection-errors", "-o", f"cache_dir={order['scratch']}/cache"]
    arcs.start()
    if order["tests"] != os.getcwd():  # naming this folder would override the project's testpaths
        words.append(order["tests"] + order["node"])
    status = pytest.main([*words, *order["arguments"]], [Plugin()])
    return status in (0, 1, 5)  # the last is for no tests


def _with_unittest(
    order: dict[str, Any], outcomes: Outcomes, arcs: Arcs, begin: Callable[[str], None]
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
            _note(outcomes, test.id(), "passed")

        def addFailure(self, test: Any, err: Any) -> None:
            _note(outcomes, test.id(), "failed", why(err))
            super().addFailure(test, err)

        def addError(self, test: Any, err: Any) -> None:
            _note(outcomes, test.id(), "error", why(err))
            super().addError(test, err)

        def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
            if err:
                _note(outcomes, test.id(), "failed", why(err))
            super().addSubTest(test, subtest, err)

        def addSkip(self, test: Any, reason: str) -> None:
            _note(outcomes, test.id(), "skipped")

        def addExpectedFailure(self, test: Any, err: Any) -> None:
            _note(outcomes, test.id(), "skipped")

        def addUnexpectedSuccess(self, test: Any) -> None:
            _note(outcomes, test.id(), "failed", "it was expected to fail")

    path, pattern = order["tests"], "test*.py"
    if os.path.isfile(path):
        path, pattern = os.path.split(path)
    top = path
    while os.path.exists(f"{top}/__init__.py") and top != "/":
        top = os.path.dirname(top)
    if given := order["node"] or " ".join(order["arguments"]):
        print(f"{given} is for pytest, which is not installed; try --with pytest", file=sys.stderr)
        return False
    arcs.start()
    suite = unittest.TestLoader().discover(path, pattern, top)
    if not suite.countTestCases() and pattern == "test*.py" and os.path.isdir(f"{path}/tests"):
        suite = unittest.TestLoader().discover(f"{path}/tests")  # it need not be a package
    unittest.TextTestRunner(resultclass=Result).run(suite)  # pyright: ignore[reportArgumentType]
    return True
