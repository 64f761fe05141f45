"""Notices the failures that leave a Python cell's status at ok.

What it notices goes out in the metadata of the next reply.
"""

from __future__ import annotations

import asyncio
import gc
import os
import re
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from typing import Any

from ..protocol import Key
from .lookups import Lookups
from .wrapping import when_imported, wrap

_KEPT = 50
_THREAD_WAIT, _DAEMON_WAIT = 5.0, 0.05
_POOLS = ("concurrent.", "joblib.", "loky.")  # their idle workers end only with the process


class TestsFailed(Exception):
    """Names the failure of a test run. It is never raised."""


def finish_pools() -> None:
    """Wait for thread and process pools, as the interpreter does before exit handlers."""
    calls = threading._threading_atexits  # pyright: ignore[reportAttributeAccessIssue]
    while calls:
        calls.pop()()


class Incidents:
    def __init__(self, shell: Any, lookups: Lookups) -> None:
        self._shell, self._lookups = shell, lookups
        self._found: list[dict[str, Any]] = []
        self._threads = set(threading.enumerate())
        self._code = ""
        self._count = 0
        self._testing = False
        self._used_asyncio = False
        self._in_pools: list[tuple[BaseException, int]] = []
        self._asked_for: set[type] = set()
        self._last_shown = 0
        self._shown_at: int | None = None
        self._watch_exceptions()
        self._watch_futures()
        self._watch_tests()
        self._watch_cd()
        self._watch_exits()
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        finish = shell.kernel.finish_metadata

        def finish_metadata(*arguments: Any) -> Any:
            found, self._found = self._found[:_KEPT], []
            if arguments[-1].get("status") != "ok":  # its own error may be one that is allowed
                self._found = [each for each in found if "ename" in each]
            line, self._shown_at = self._shown_at, None
            return {**finish(*arguments), Key.INCIDENTS: found, Key.SHOWN_AT: line}

        shell.kernel.finish_metadata = finish_metadata
        shell.kpool_settle = self.settle

    def settle(self) -> None:
        """After the last cell: wait for its threads and pools, as the interpreter would. Threads
        that a library started get only a moment, since the notebook cannot join them.
        """
        finish_pools()
        while own := [each for each in threading.enumerate() if getattr(each, "_kpool_own", False)]:
            own[0].join()
        began = time.monotonic()
        for thread in set(threading.enumerate()) - self._threads:
            owner = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
            if not owner.startswith(_POOLS) and type(thread).__name__ != "_DummyThread":
                patience = _DAEMON_WAIT if thread.daemon else _THREAD_WAIT
                thread.join(max(0.0, began + patience - time.monotonic()))
                if thread.is_alive() and not thread.daemon:
                    self._warn("unfinished-thread", "a thread was still running at the end")
        self._fail_for_futures()
        if self._used_asyncio:  # a task tells of its exception only when it is freed
            for task in gc.get_objects():
                if type(task) is asyncio.Task and getattr(task, "_log_traceback", False):
                    self._fail("task", task.exception())

    def _watch_exceptions(self) -> None:
        in_thread, unraisable = threading.excepthook, sys.unraisablehook
        in_loop = asyncio.BaseEventLoop.default_exception_handler

        def excepthook(about: Any) -> None:
            if not isinstance(about.exc_value, SystemExit):
                count = getattr(about.thread, "_kpool_cell", None)
                self._fail(f"thread of In[{count}]" if count else "thread", about.exc_value)
            in_thread(about)

        def unraisablehook(about: Any) -> None:
            if "in thread started" in (about.err_msg or ""):
                self._fail("thread", about.exc_value)
            elif "atexit" in (about.err_msg or ""):  # no reply is left to carry it
                if not isinstance(about.exc_value, SystemExit):
                    said = f"{about.exc_type.__name__}: {about.exc_value}"
                    self._lookups.notes.add("exit", said[:2000])
            else:
                self._warn("ignored-exception", f"a {about.exc_type.__name__} was ignored")
            unraisable(about)

        def default_exception_handler(self_: Any, context: dict[str, Any]) -> None:
            if "future" in context or "handle" in context:  # the rest are a server's clients
                self._fail("task", context.get("exception"))
            in_loop(self_, context)

        def start(real: Any, thread: Any) -> None:
            thread._kpool_cell = getattr(threading.current_thread(), "_kpool_cell", self._count)
            askers = self._lookups.askers
            thread._kpool_own = not thread.daemon and askers.is_own(askers.caller())
            real(thread)

        wrap(threading.Thread, "start", start)
        threading.excepthook, sys.unraisablehook = excepthook, unraisablehook
        asyncio.BaseEventLoop.default_exception_handler = default_exception_handler  # pyright: ignore[reportAttributeAccessIssue]

    def _watch_futures(self) -> None:
        """Note the exceptions that a pool keeps until somebody asks for them.

        `result` is left unwrapped, since a wrapper would show in tracebacks.
        """
        keep, give = Future.set_exception, Future.exception

        def set_exception(future: Any, exception: Any) -> None:
            if exception is not None and len(self._in_pools) < _KEPT:
                self._in_pools.append((exception, self._count))
            keep(future, exception)

        def exception(future: Any, timeout: float | None = None) -> Any:
            self._asked_for.add(type(found := give(future, timeout)))
            return found

        for name, method in (("set_exception", set_exception), ("exception", exception)):
            setattr(Future, name, method)

    def _fail_for_futures(self) -> None:
        """Fail for exceptions that nobody asked for. Asking for one excuses all of its type."""
        unheard = []
        for error, count in self._in_pools:
            files = [
                frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)
            ]
            if any(name.endswith("futures/_base.py") for name in files):
                self._asked_for.add(type(error))
            elif files[1:] and files[0].endswith("futures/thread.py"):
                own = next((name for name in files if "/futures/" not in name), "-packages/")
                unheard += [] if "-packages/" in own else [(error, count)]
        for error, count in unheard:
            if type(error) not in self._asked_for:
                self._fail(f"thread of In[{count}]", error)

    def _watch_tests(self) -> None:
        """Note failed test runs, but not nested ones, which the outer may expect to fail."""

        def watch(owner: Any, name: str, problem: Any) -> None:
            def run(real: Any, /, *arguments: Any, **options: Any) -> Any:
                nested, self._testing = self._testing, True
                try:
                    outcome = real(*arguments, **options)
                finally:
                    self._testing = nested
                if not nested and (said := problem(outcome)):
                    self._fail("test run", TestsFailed(said), traceback.extract_stack())
                return outcome

            wrap(owner, name, run)

        def of_unittest(result: Any) -> str | None:
            count = len(result.failures) + len(result.errors) + len(result.unexpectedSuccesses)
            return None if result.wasSuccessful() else f"{count} of {result.testsRun} tests failed"

        def of_doctest(result: Any) -> str | None:
            return result.failed and f"{result.failed} of {result.attempted} examples failed"

        def of_pytest(status: Any) -> str | None:
            return status and f"pytest ended with status {int(status)}"

        when_imported("unittest.runner", lambda m: watch(m.TextTestRunner, "run", of_unittest))
        when_imported("doctest", lambda m: watch(m.DocTestRunner, "run", of_doctest))
        when_imported("pytest", lambda m: watch(m, "main", of_pytest))

    def _watch_cd(self) -> None:
        """Make a failed `%cd` raise, or the cell would go on in the wrong folder."""

        class Os:
            def __getattr__(self, name: str) -> Any:
                return getattr(os, name)

            def chdir(self, path: Any) -> None:
                try:
                    os.chdir(path)
                except OSError as error:
                    usage = sys.modules["IPython.core.error"].UsageError
                    raise usage(f"%cd failed: {error}") from None

        when_imported("IPython.core.magics.osm", lambda module: setattr(module, "os", Os()))

    def _watch_exits(self) -> None:
        """Make `exit(1)` fail the cell. To IPython it means that the kernel is to stay."""
        kind = type(self._shell.exiter)
        leave = kind.__call__

        def call(exiter: Any, *status: Any, **options: Any) -> None:
            if status and status[0] and status[0] is not True:
                raise SystemExit(status[0])
            leave(exiter, *status, **options)

        kind.__call__ = call

    def _before_cell(self, info: Any) -> None:
        if not info.store_history:  # a magic runs the rest of its cell as one
            return
        self._count += 1
        self._code = info.raw_cell
        self._last_shown = id(getattr(sys, "last_traceback", None))
        self._used_asyncio |= bool(re.search(r"\b(asyncio|await|async)\b", self._code))

    def _after_cell(self, result: Any) -> None:
        if result is None or not result.info.store_history:
            return
        # Inside a `with`, the traceback that IPython shows points at the `with` itself.
        if id(shown := getattr(sys, "last_traceback", None)) != self._last_shown:
            cell = f"In[{self._count}]"
            frames = traceback.walk_tb(shown)
            lines = [n for frame, n in frames if self._cell_of(frame.f_code.co_filename) == cell]
            self._shown_at = lines[-1] + self._lines_above() if lines else None

    def command_failed(self, status: int, line: int | None) -> None:
        """Warn of a failed command. `line` counts in the cell's script."""
        if line is None:
            frames = traceback.extract_stack()
            mine = [f.lineno or 0 for f in frames if self._cell_of(f.filename) is not None]
            mine = mine[1:] if self._code.lstrip().startswith("%%") else mine
            line = mine[0] if mine else None
        line = line and line + self._lines_above()
        self._warn("command-failed", f"a command ended with status {status}", line)

    def _warn(self, rule: str, message: str, line: int | None = None) -> None:
        if len(self._found) < _KEPT:
            self._found.append({"rule": rule, "message": message, "line": line})

    def _fail(self, place: str, error: BaseException | None, frames: Any = None) -> None:
        if error is None or isinstance(error, asyncio.CancelledError):
            return
        name, text = type(error).__name__, str(error)[:2000]
        frames = frames or traceback.extract_tb(error.__traceback__)
        lines = [
            f"Cell {cell}, line {frame.lineno}"
            for frame in frames
            if (cell := self._cell_of(frame.filename))
        ]
        trace = [f"In a {place}:", *lines[-20:], f"{name}: {text}"]
        self._found.insert(
            sum("ename" in each for each in self._found),
            {"ename": name, "evalue": text, "traceback": trace},
        )

    def _cell_of(self, filename: str) -> str | None:
        """The label of the cell that has this file name, such as `In[3]`."""
        label = self._shell.compile.format_code_name(filename)
        return label[1] if label else None

    def _lines_above(self) -> int:
        """How many of the cell's first lines IPython has dropped: blank ones, and a magic's own."""
        code = self._code.lstrip()
        return self._code[: len(self._code) - len(code)].count("\n") + code.startswith("%%")
