"""The worker of a search.

It collects the tests once, and surveys which lines and types each meets in the faulty program. Then
it screens and vets the edits that the host sends.
"""

from __future__ import annotations

import ast
import builtins
import collections
import gc
import itertools
import os
import sys
import time
import types
import warnings
from typing import Any

from kernel_pool.sdk.inside import Fork

from .batches import Batch, Hung, hang, within
from .finding import Script, Test, collect, is_skip, repeatable, suits_pytest
from .screening import Fuel, Screen, prepare_timers
from .subject import Rerun, Swapped, forget_project, is_ours
from .vetting import vet

_STEPS = 30_000
_SECONDS = 2.0
_SAMPLED = {1, 2, 3, 4, 6, 8, 16, 32, 64, 256}
_HEADS = {bool: "bool", int: "int", float: "float", str: "str", type(None): "None"}
_CONTAINERS: Any = (list, tuple, set, collections.deque, dict)

_MOST_WORKERS = 4
_MEGABYTES_A_WORKER = 256


class _Probing(ast.NodeTransformer):
    """Reports each statement before it runs, and the value of each expression."""

    def __init__(self) -> None:
        self._function = 0

    def visit(self, node: Any) -> Any:
        is_word = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_word or isinstance(node, (ast.JoinedStr, ast.Constant, ast.arguments, ast.Assert)):
            return node
        if type(node).__name__.startswith("Match") and not isinstance(node, ast.stmt):
            return node
        outer = self._function
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            self._function = node.lineno
        self.generic_visit(node)
        self._function = outer
        if isinstance(node, ast.stmt):
            if getattr(node, "module", None) == "__future__":
                return node
            probe = _call("_kpool_line", node, ast.Constant(node.lineno), ast.Constant(outer))
            return [ast.copy_location(ast.Expr(probe), node), node]
        is_value = isinstance(node, ast.expr) and not isinstance(node, (ast.Slice, ast.Starred))
        if not (is_value and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)):
            return node
        place = f"{node.lineno} {node.col_offset} {node.end_lineno} {node.end_col_offset}"
        return _call("_kpool_value", node, ast.Constant(place), node)


def _call(name: str, at: Any, *arguments: ast.expr) -> Any:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(arguments), []), at)


class _Notes:
    """The lines that one test reaches, and the kinds of value that it meets."""

    def __init__(self) -> None:
        self.lines: dict[int, int] = collections.defaultdict(int)
        self.values: dict[str, int] = collections.defaultdict(int)
        self.kinds: dict[str, set[str]] = collections.defaultdict(set)
        self.steps = 0
        builtins.__dict__.update(_kpool_line=self._line, _kpool_value=self._value)

    def _line(self, line: int, function: int) -> None:
        self.steps += 1
        self.lines[line] += 1
        if self.steps > _STEPS:
            hang()
        if function and self.lines[line] in _SAMPLED:
            for name, value in list(sys._getframe(1).f_locals.items()):
                self.kinds[f"{function} {name}"].add(self._kind(value))

    def _value(self, place: str, value: Any) -> Any:
        self.values[place] += 1
        if (count := self.values[place]) in _SAMPLED:
            self.kinds[place].add(self._kind(value))
        elif count > _STEPS:
            hang()
        elif value is None:  # it tends to come last, as at the end of a chain
            self.kinds[place].add("None")
        return value

    def _kind(self, value: Any, depth: int = 0) -> str:
        """The kind of a value, in the notation of `edits/kinds.py`."""
        if head := _HEADS.get(type(value)):
            return head
        if base := next((each for each in _CONTAINERS if issubclass(type(value), each)), None):
            head = base.__name__
            for first in itertools.islice(base.__iter__(value), depth < 3):
                if base is dict:
                    head, first = f"dict={self._kind(first, 3)}", dict.__getitem__(value, first)
                return f"{head}/{self._kind(first, depth + 1)}"
            return head
        if is_ours(type(value)):
            return self._object(value)
        if isinstance(value, (range, frozenset)):
            return "iter/int" if isinstance(value, range) else "set"
        return "function" if callable(value) else "iter" if hasattr(value, "__iter__") else "other"

    def _object(self, value: Any) -> str:
        head = f"@{type(value).__name__}"
        self.values[head] += 1
        if self.values[head] <= 40:
            for kind in filter(is_ours, type(value).__mro__):
                for name, member in vars(kind).items():
                    if type(member) is types.FunctionType and not name.startswith("__"):
                        taken = member.__code__.co_argcount - 1
                        self.kinds[f"{head} {name}"].add(f"method/{taken}")
                    elif type(member) is types.MemberDescriptorType and hasattr(value, name):
                        self.kinds[f"{head} {name}"].add(self._kind(getattr(value, name), 1))
            for name, member in list(getattr(value, "__dict__", {}).items()):
                self.kinds[f"{head} {name}"].add(self._kind(member, 1))
        return head


def survey(subject: Any, seconds: float, workers: int) -> list[list[dict[str, Any]]]:
    """Run each test on the faulty program. Return what each test, or each of its parts, reached."""
    tree = ast.fix_missing_locations(_Probing().visit(ast.parse(subject.text)))

    def observe(test: Test) -> dict[str, Any]:
        notes, start, status, line = _Notes(), time.process_time(), "passed", 0
        batch.allow(_SECONDS + 1)
        try:
            with within(_SECONDS):
                test.run()
        except BaseException as error:
            status = (
                "hung" if isinstance(error, Hung) else "skipped" if is_skip(error) else "failed"
            )
            line = _raised_at(error, subject.path) if status == "failed" else 0
        kinds = {place: sorted(found)[:8] for place, found in notes.kinds.items()}
        spent = {"steps": notes.steps, "seconds": time.process_time() - start}
        return {"status": status, "lines": list(notes.lines), "line": line, "kinds": kinds, **spent}

    loaded = []

    def work(number: int) -> list[dict[str, Any]]:
        if not loaded:
            loaded.append(subject.load(tree))
        if isinstance(subject, Rerun):
            parts: list[dict[str, Any]] = []
            subject.on_step = lambda step: parts.append(observe(step))
            subject.run(number)
            return parts
        return [observe(Test("", lambda: subject.run(number)))]

    batch = Batch(len(subject.tests), work, workers)
    results = batch.run(seconds, 1)
    lost = {"status": "hung", "lines": [], "line": 0, "kinds": {}, "steps": 0, "seconds": 0.01}
    found = (results.get(number) for number in range(len(subject.tests)))
    return [each if isinstance(each, list) else [lost] for each in found]


def _raised_at(error: BaseException, path: str) -> int:
    """The program's innermost line in the traceback, if it has any."""
    line, entry = 0, error.__traceback__
    while entry:
        if entry.tb_frame.f_code.co_filename == path:
            line = entry.tb_lineno or line
        entry = entry.tb_next
    return line


def serve(order: dict[str, Any], parent: Fork) -> None:
    path, patience = order["test_path"], order["seconds"] / 4
    parent.limit_memory(order["memory"] // 2)
    failures: list[BaseException] = []

    def use(tests: list[Test]) -> None:
        try:
            _serve(Swapped(order, tests), order, parent)
        except BaseException as error:  # pytest would swallow it
            failures.append(error)

    if suits_pytest(path):
        collect(path, patience, lambda items: use([*map(repeatable, items)]), ["--assert=plain"])
    elif (script := Script(path)).only_defines and script.has_functions:
        try:
            with within(patience):
                script.load()
        except BaseException:  # kpool: ignore[S110]
            pass  # it is run from the top, below
        else:
            use(script.defined())
    if failures:
        raise failures[0]
    forget_project()
    _serve(Rerun(order), order, parent)


def _serve(subject: Any, order: dict[str, Any], parent: Fork) -> None:
    """Survey the tests, and then answer the host's requests until this worker is killed."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, order["cpus"] or _MOST_WORKERS)
    parent.limit_memory(min(_MEGABYTES_A_WORKER, order["memory"] // (2 * workers)))
    warnings.simplefilter("ignore")
    gc.freeze()
    surveyed = survey(subject, order["seconds"] / 5, workers)
    Fuel(0)
    subject.load()
    prepare_timers()
    screen = Screen(subject, surveyed, workers)
    parent.send(_merged([part for parts in surveyed for part in parts]))
    while True:
        request = parent.receive()
        if "witness" in request:
            parent.send(vet(screen, request, workers))
        else:
            parent.send(screen.batch(request["edits"], request["seconds"], request["grace"]))


def _merged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    kinds: dict[str, set[str]] = {}
    for part in parts:
        for place, found in part.pop("kinds").items():
            kinds.setdefault(place, set()).update(found)
    return {"tests": parts, "kinds": {place: sorted(each)[:12] for place, each in kinds.items()}}
