"""Runs a script or a test suite in a new interpreter, a child of the kernel.

There it is a true `__main__`, with no event loop running and none of IPython's modules loaded.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from kernel_pool.sdk.inside import FILENAME, python_command

from .allocations import Allocations
from .stopwatch import Stopwatch, Unit, unit_of_file

_orders: list[dict[str, Any]] = []
_started: list[tuple[Any, str]] = []  # the child, and the path of its report


def prepare(order: dict[str, Any]) -> None:
    _orders[:] = [order]


def run() -> None:
    """Start the program and wait. If it fails, so does the cell, with the program's error."""
    import subprocess  # not at the top, or the child could not import a module of the same name
    import tempfile

    order, folder = _orders.pop(), tempfile.mkdtemp()
    order |= {"report": f"{folder}/report.json", "scratch": folder}
    python, *words = python_command(f"{__name__}.be_the_child", order)
    # In a group of its own, it gets each interrupt once.
    child = subprocess.Popen([python, "-B", *words], start_new_session=True)
    _started[:] = [(child, order["report"])]
    try:
        status = child.wait()
    except KeyboardInterrupt:
        child.send_signal(signal.SIGINT)
        raise _rendered("KeyboardInterrupt", "", []) from None
    if error := _read(order["report"]).get("error"):
        raise _rendered(error["name"], error["message"], error["traceback"].splitlines())
    if status < 0:
        raise _rendered("Crashed", f"the program was ended by signal {-status}", [])
    if status and "script" in order:
        raise _rendered("SystemExit", str(status), [])


def report() -> dict[str, Any]:
    """Collect the program's data. One that ignored the interrupt is terminated, then killed."""
    import subprocess

    child, path = _started.pop()
    for patience, insist in ((1, child.terminate), (10, child.kill)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(patience)
            break
        insist()
    return {**_read(path), "status": child.wait()}


def _read(path: str) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        return json.load(file)
    return {}


def _rendered(name: str, message: str, lines: list[str]) -> Exception:
    """An exception for which IPython shows these lines, and no traceback through our code."""
    return type(name, (Exception,), {"_render_traceback_": lambda _: lines})(message)


def be_the_child(order: dict[str, Any]) -> Any:
    """Run the script or the tests in the new interpreter, and return the exit code."""
    pid, saving = os.getpid(), threading.Lock()
    sys.stdout.reconfigure(line_buffering=True)  # pyright: ignore[reportAttributeAccessIssue]
    os.register_at_fork(after_in_child=_leave_a_fork_alone)

    def saver(gather: Callable[[], dict[str, Any]]) -> Callable[[], None]:
        def save() -> None:
            if os.getpid() == pid and saving.acquire(blocking=False):
                with open(order["report"], "w") as file:
                    json.dump(gather(), file)

        def on_terminate(*_: Any) -> None:
            if os.getpid() != pid or not saving.locked():
                save()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGTERM)

        signal.signal(signal.SIGTERM, on_terminate)
        return save

    if "script" in order:
        return _run_script(order, saver)
    from .testing import run_tests

    return run_tests(order, saver)


def _leave_a_fork_alone() -> None:
    import _tracemalloc

    sys.settrace(None)
    threading.settrace(None)
    _tracemalloc.stop()


def _run_script(order: dict[str, Any], saver: Any) -> Any:
    """Run the script as `__main__` under the tracer, and return its exit code."""
    path, ending = order["script"], {}
    units: dict[str, Unit | None] = {path: Unit(path, order["source"])}

    def locate(code: types.CodeType) -> Unit | None:
        if (name := code.co_filename) not in units:
            units[name] = unit_of_file(name, order["root"])
        return units[name]

    memory = Allocations() if order["memory"] else None
    watch = Stopwatch(locate, order["timed"], memory)

    def gather() -> dict[str, Any]:
        watch.stop()
        if memory:
            memory.stop()
        return {**watch.report(), **ending}

    save = saver(gather)
    main = types.ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __builtins__=sys.modules["builtins"])
    sys.modules["__main__"], sys.argv = main, [path, *order["arguments"]]
    sys.path.insert(0, os.path.dirname(path))
    try:
        code = compile(order["source"], path, "exec", dont_inherit=True)
        watch.start()
        exec(code, vars(main))
        # As the interpreter would, wait for its threads and pools.
        getattr(threading, "_shutdown", lambda: None)()
    except SystemExit as leaving:
        if not isinstance(leaving.code, (int, type(None))):
            gather()
            ending["error"] = {**_described(leaving, path), "traceback": ""}
            return 1
        return leaving.code
    except BaseException as error:
        gather()  # so that describing the error is not measured
        ending["error"] = _described(error, path)
        return 1
    finally:
        save()
    return 0


def _described(error: BaseException, path: str) -> dict[str, Any]:
    import traceback

    whole = traceback.TracebackException.from_exception(error)
    whole.stack[:] = [frame for frame in whole.stack if frame.filename != FILENAME]
    lines = [frame.lineno for frame in whole.stack if frame.filename == path]
    if not lines and isinstance(error, SyntaxError):
        lines = [error.lineno]
    return {
        "name": type(error).__name__,
        "message": str(error)[:2000],
        "traceback": "".join(whole.format())[-20_000:],
        "line": lines[-1] if lines else None,
    }
