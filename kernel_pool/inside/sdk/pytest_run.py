"""`PytestRun` runs pytest and notes how each test ends. The rest serves `sdk.run_tests`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from . import python_command

_FROM_BEST_TO_WORST = ("passed", "skipped", "error", "failed")
_MAX_MESSAGE = 4000  # the host masks secrets and then cuts, since half a secret looks like none


class PytestRun:
    """A pytest plugin. `on_start` gets each test's name, and `on_error` each exception."""

    def __init__(
        self,
        on_start: Callable[[str], object] = bool,
        on_error: Callable[[BaseException], object] = bool,
    ) -> None:
        self._on_start, self._on_error = on_start, on_error
        self.outcomes: dict[str, tuple[str, str]] = {}
        """By each test's name: passed, skipped, error or failed, and why. An error is a failure in
        a fixture, or in importing a file.
        """

    def run(self, arguments: list[str], *plugins: object, here: bool = True) -> int:
        """Run pytest in this process, and return its exit code.

        Unless `here` is False, the project's settings cannot move the tests to xdist's workers, or
        have pytest-cov replace the tracer.
        """
        import pytest

        on_error = self._on_error

        class Start:
            @pytest.hookimpl(hookwrapper=True)
            def pytest_load_initial_conftests(self, early_config: Any, args: list[str]) -> Any:
                known = early_config.known_args_namespace
                if here and hasattr(known, "numprocesses"):
                    args.append("-n0")
                if here and hasattr(known, "no_cov"):
                    known.no_cov = True
                    args.append("--no-cov")
                if raised := (yield).excinfo:
                    on_error(getattr(raised[1], "cause", raised[1]))

        return int(pytest.main(arguments, [self, Start(), *plugins]))

    def note(self, name: str, status: str, why: str = "") -> None:
        """Add an outcome. A test that has several parts counts once, as the worst of them."""
        rank = _FROM_BEST_TO_WORST.index
        if name not in self.outcomes or rank(status) > rank(self.outcomes[name][0]):
            self.outcomes[name] = status, why.strip()[:_MAX_MESSAGE]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.note(report.nodeid or "collection", "error", _why(report))
        elif report.skipped:
            self.note(report.nodeid, "skipped")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._on_start(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.note(report.nodeid, "failed" if report.when == "call" else "error", _why(report))
        elif report.skipped or report.when == "call":
            self.note(report.nodeid, "skipped" if report.skipped else "passed")

    def pytest_exception_interact(self, call: Any) -> None:
        error = call.excinfo.value
        is_wrapped = type(error).__name__ == "CollectError"
        self._on_error((is_wrapped and error.__cause__) or error)


def _why(report: Any) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    last_line = report.longreprtext.strip().rpartition("\n")[2]
    return crash.message if crash else last_line.removeprefix("E ")


_reports: list[dict[str, Any]] = []


def run_in_new_process(arguments: list[str], folder: str, env: dict[str, str | None]) -> None:
    """Run pytest in a new process, printing to the cell. `take_report` then has the outcomes."""
    env = {**os.environ, "MPLBACKEND": None, "NO_COLOR": "1", **env}  # the kernel's is for cells
    with tempfile.NamedTemporaryFile("r") as saved:
        process = subprocess.Popen(
            python_command(f"{__name__}.main", arguments, saved.name),
            cwd=folder,
            env={name: value for name, value in env.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            exit_code = process.wait()
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        _reports[:] = [{"exit_code": exit_code, "tests": json.loads(saved.read() or "null")}]


def take_report() -> dict[str, Any]:
    return _reports.pop()


def main(arguments: list[str], report_path: str) -> int:
    sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    try:
        import pytest
    except ImportError:
        print(f"{sys.executable}: No module named pytest", file=sys.stderr)
        return 1
    sys.argv = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *arguments]
    run = PytestRun()

    class Save:
        def pytest_sessionfinish(self) -> None:
            tests = [{"name": n, "status": s, "message": m} for n, (s, m) in run.outcomes.items()]
            with open(report_path, "w") as file:
                json.dump(tests, file)

    return run.run(["--continue-on-collection-errors", *arguments], Save(), here=False)
