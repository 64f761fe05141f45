"""Measures each candidate in a fork of the kernel, and then ends all that it has started."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import hashlib
import importlib
import importlib.util
import inspect
import io
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
from typing import Any

from kernel_pool.sdk.inside import Fork

_SUBREAPER = 36
_PATIENCE = 1  # seconds for the processes that are left to end
_MOST_METRICS = 30

_private: list[str] = []
_untouched: list[object] = []


def note_clean_state(has_mounts: bool) -> None:
    """Adopt orphaned processes and list the files, to detect what a candidate leaves behind."""
    with contextlib.suppress(AttributeError):  # Linux alone has it
        ctypes.CDLL(None).prctl(_SUBREAPER, 1, 0, 0, 0)
    _private[:] = os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()
    _private.extend(["/tmp", "/dev/shm"] * has_mounts)
    _untouched[:] = _files()
    gc.freeze()  # or each fork would copy the pages that a collection touches


def run(order: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Measure a candidate in a fork. Return its `answer`, how it `ended`, and if all is `clean`."""
    folder = tempfile.mkdtemp()

    def work(parent: Fork) -> None:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        parent.send(measure(order))

    worker, answer, is_late = Fork(work, detached=True), None, False
    try:
        answer = next(worker.messages(seconds), None)
    except TimeoutError:
        is_late = True
    exit_code = worker.end()
    are_gone = _end_the_rest()
    shutil.rmtree(folder, ignore_errors=True)
    is_clean = are_gone and _files() == _untouched
    return {"answer": answer, "ended": None if is_late else exit_code, "clean": is_clean}


def _end_the_rest() -> bool:
    """Kill the processes that left the fork's group. Returns whether all are gone."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return True
        with contextlib.suppress(OSError), open("/proc/thread-self/children") as children:
            for each in children.read().split():
                os.kill(int(each), signal.SIGKILL)
        time.sleep(0.001)
    return False


def _files() -> list[object]:
    """The names and change times in the private folders, without the grants in them."""
    found: list[object] = []
    for up, folders, names in (step for top in _private for step in os.walk(top)):
        found.append(sorted(folders))
        folders[:] = sorted(each for each in folders if os.access(os.path.join(up, each), os.W_OK))
        with contextlib.suppress(OSError):
            found += [
                (each, os.lstat(os.path.join(up, each)).st_ctime_ns) for each in sorted(names)
            ]
    return found


class EvaluationResult:
    """What evaluators import from OpenEvolve, which need not be installed."""

    def __init__(self, metrics: dict[str, Any], artifacts: dict[str, Any] | None = None) -> None:
        self.metrics, self.artifacts = metrics, dict(artifacts or {})

    @classmethod
    def from_dict(cls, metrics: dict[str, Any]) -> EvaluationResult:
        return cls(metrics)

    def to_dict(self) -> dict[str, Any]:
        return self.metrics


def preload(modules: list[str]) -> None:
    """Import what the candidates will need, once for all the forks."""
    for name in modules + ["pkgutil"] + ["numpy.random"] * ("numpy" in sys.modules):
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    if importlib.util.find_spec("openevolve") is None:
        for name in ("openevolve", "openevolve.evaluation_result"):
            module = sys.modules[name] = types.ModuleType(name)
            vars(module).update(EvaluationResult=EvaluationResult, __path__=[])


def measure(order: dict[str, Any]) -> dict[str, Any]:
    clock = time.perf_counter
    program, judge = _lay_out(order)
    _seed(order["seed"])
    faults, began = _Faults(program, order["watch"]), clock()
    try:
        found = (_evaluated if order["kind"] == "evaluator" else _timed)(program, judge)
    except BaseException as error:
        found = {"status": "crashed", "detail": f"{type(error).__name__}: {error}"[:2000]}
    return {**found, "seconds": clock() - began, "faults": faults.counted()}


class _Faults:
    """Counts the program's hangs and crashes, which an evaluator may catch and give a score."""

    def __init__(self, program: str, watch: bool) -> None:
        """With `watch` the program is traced for exceptions, which slows it."""
        self._program, self._counts = program, {"timed_out": 0, "crashed": 0}
        self._raising: object = None
        self._open: set[object] = set()  # a RecursionError ends the tracing, and leaves one here
        made = subprocess.TimeoutExpired.__init__

        def expired(*given: Any, **named: Any) -> None:
            self._counts["timed_out"] += 1
            made(*given, **named)

        subprocess.TimeoutExpired.__init__ = expired
        if watch:
            threading.settrace(self._called)
            sys.settrace(self._called)

    def counted(self) -> dict[str, int]:
        sys.settrace(None)
        threads = sys._current_frames()
        del threads[threading.get_ident()]
        stacks = map(traceback.walk_stack, threads.values())
        left = sum(any(self._is_ours(frame) for frame, _ in stack) for stack in stacks)
        lost = max(len(self._open) - left, 0)
        return {
            "timed_out": self._counts["timed_out"] + left,
            "crashed": self._counts["crashed"] + lost,
        }

    def _is_ours(self, frame: Any) -> bool:
        """Whether a frame is the program's. Evaluators may compile its text under no name."""
        return frame is not None and frame.f_code.co_filename in (self._program, "<string>")

    def _called(self, frame: Any, *_: object) -> Any:
        if not self._is_ours(frame) or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return None
        above = frame.f_back
        while above and not self._is_ours(above) and above.f_code is not measure.__code__:
            above = above.f_back
        if self._is_ours(above):
            return None
        self._open.add(frame)
        return self._in_the_outermost

    def _in_the_outermost(self, frame: Any, event: str, _: object) -> Any:
        if event == "return":
            self._open.discard(frame)
            self._counts["crashed"] += self._raising is frame
        self._raising = frame if event == "exception" else None
        return self._in_the_outermost


def _lay_out(order: dict[str, Any]) -> tuple[str, str]:
    """Mirror the project with links, add the candidate, and return its path and the judge's."""
    top, real = tempfile.mkdtemp(), order["top"]
    _link(real, top, [order["program"].split("/"), order["judge"].split("/")])
    program, judge = (os.path.join(top, order[each]) for each in ("program", "judge"))
    with contextlib.suppress(FileNotFoundError):
        os.remove(program)
    with open(program, "wb") as file:
        file.write(order["data"].encode("latin-1"))
    start = os.path.dirname(program)
    while start != top and os.path.exists(os.path.join(start, "__init__.py")):
        start = os.path.dirname(start)
    sys.path[:0] = dict.fromkeys([os.path.dirname(judge), start, top])
    sys.dont_write_bytecode = True
    sys.argv = [judge]
    os.chdir(os.path.normpath(os.path.join(top, order["start"])))
    return program, judge


def _link(real: str, place: str, ways: list[list[str]]) -> None:
    """Link each entry of `real` into `place`, but make real folders on the paths in `ways`."""
    for name in set(os.listdir(real)) - {"__pycache__"}:
        pair = os.path.join(real, name), os.path.join(place, name)
        if below := [way[1:] for way in ways if way[0] == name and way[1:]]:
            os.mkdir(pair[1])
            _link(*pair, below)
        else:
            os.symlink(*pair)


def _seed(seed: int) -> None:
    os.environ["KPOOL_SEED"] = str(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def _evaluated(program: str, judge: str) -> dict[str, Any]:
    name = os.path.basename(judge)[:-3]
    name = "evaluation_module" if name in sys.modules else name
    spec: Any = importlib.util.spec_from_file_location(name, judge)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    result = module.evaluate(program)
    given = getattr(result, "metrics", result)
    given = given if isinstance(given, dict) else {"combined_score": given}
    pairs = sorted(given.items(), key=lambda pair: pair[0] != "combined_score")
    numbers = {str(key)[:80]: float(value) for key, value in pairs if hasattr(value, "__float__")}
    error = given.get("error")
    if given.get("timeout") is True:
        return {"status": "timed_out", "detail": "the evaluator reports a timeout"}
    if error is True or (error and isinstance(error, (str, BaseException))):
        return {"status": "failed", "detail": f"the evaluator reports: {error}"[:2000]}
    if not numbers or ("combined_score" in given and "combined_score" not in numbers):
        return {"status": "failed", "detail": "the evaluator gives no number as combined_score"}
    score = numbers.get("combined_score", sum(numbers.values()) / len(numbers))
    if score - score != 0:
        return {"status": "failed", "detail": f"its score is {score}"}
    finite = [(key, value) for key, value in numbers.items() if value - value == 0]
    return {"status": "scored", "score": score, "metrics": dict(finite[:_MOST_METRICS])}


def _timed(program: str, judge: str) -> dict[str, Any]:
    clock, printed = time.perf_counter, io.BytesIO()
    sys.stdout = text = io.TextIOWrapper(printed, "utf-8", "replace")
    began = clock()
    try:
        runpy.run_path(judge, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    seconds = clock() - began
    text.flush()
    output = hashlib.sha256(printed.getvalue()).hexdigest() * bool(printed.tell())
    metrics = {"seconds": seconds}
    return {"status": "scored", "score": 1 / seconds, "metrics": metrics, "output": output}
