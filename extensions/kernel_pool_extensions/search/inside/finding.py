"""Finds a file's tests, with pytest if it suits.

Without pytest it knows test functions, unittest's classes, doctests and top-level asserts.
"""

from __future__ import annotations

import ast
import asyncio
import contextlib
import doctest
import functools
import importlib.util
import inspect
import io
import itertools
import os
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kernel_pool.sdk.inside import PytestRun

from .batches import alarm
from .imports import import_name

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_HARMLESS_MARKS = {"parametrize", "timeout", "slow", "filterwarnings"}


class Test(NamedTuple):
    name: str
    run: Callable[[], object]
    """Runs the test, and raises if it fails."""
    data: Any = None
    """The test's parameters, which a run may change."""


def is_skip(error: BaseException) -> bool:
    return isinstance(error, unittest.SkipTest) or type(error).__name__ in ("Skipped", "XFailed")


def parsed(path: str) -> ast.Module:
    with open(path, "rb") as file:
        return ast.parse(file.read(), path)


def defines_tests(path: str) -> bool:
    """Whether the file has test functions or classes. True if it cannot be parsed."""
    try:
        tree = parsed(path)
    except (SyntaxError, ValueError):
        return True
    functions = (node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS[:2]))
    is_named = any(node.name.startswith("test") for node in functions)
    is_for_tests = "test" in os.path.basename(path)
    return is_named or (is_for_tests and not any(map(_asserts, tree.body)) and _imports_tests(tree))


def _imports_tests(tree: ast.Module) -> bool:
    bases = (base for node in tree.body if isinstance(node, ast.ClassDef) for base in node.bases)
    return any("Test" in ast.unparse(base) for base in bases)


def _asserts(node: ast.AST) -> bool:
    if isinstance(node, _DEFINITIONS):
        return False
    return isinstance(node, ast.Assert) or any(map(_asserts, ast.iter_child_nodes(node)))


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


class Script:
    """A test file that is run from the top."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.relpath(path)
        self.tree = parsed(path)
        self.has_functions = defines_tests(path)
        self._has_doctests = any(
            isinstance(node, ast.Constant) and isinstance(node.value, str) and ">>> " in node.value
            for node in ast.walk(self.tree)
        )
        self.has_definitions = self.has_functions or self._has_doctests
        checks = [node for node in self.tree.body if _asserts(node)]
        self._is_main = any(map(_is_main_guard, checks)) or not (checks or self.has_definitions)
        self._is_broken = False
        self.module = self._new_module()

    def steps(self, tree: ast.Module | None = None) -> list[Test]:
        """Tests that each run the file up to its next check. Run them once each, in order."""
        found, waiting = [], []
        for node in (tree or self.tree).body:
            is_opened = self._is_main and isinstance(node, ast.If) and _is_main_guard(node)
            for statement in getattr(node, "body", []) if is_opened else [node]:
                waiting.append(statement)
                if _asserts(statement):
                    run = functools.partial(self._step, waiting[:-1], [statement])
                    found.append(Test(f"{self.name}:{statement.lineno}", run))
                    waiting = []
        if waiting:
            found.append(Test(self.name, functools.partial(self._step, waiting, [])))
        return found

    @property
    def only_defines(self) -> bool:
        """Whether the file only defines things, so that running it checks nothing."""
        return not (self._is_main or any(map(_asserts, self.tree.body)))

    def load(self, code: types.CodeType | None = None) -> None:
        """Run the whole file, or `code` in its place, in a new module."""
        self.module = self._new_module()
        self._execute(code or self.compiled(self.tree.body))

    def compiled(self, body: list[ast.stmt]) -> types.CodeType:
        futures = [n for n in self.tree.body if getattr(n, "module", None) == "__future__"]
        return compile(ast.Module([*futures, *body], []), self.path, "exec", dont_inherit=True)

    def defined(self) -> list[Test]:
        """The tests that the module has, once it has been run."""
        if self.has_functions:
            members = list(vars(self.module).items())
            return [test for name, each in members for test in _tests(self.name, name, each)]
        found = doctest.DocTestFinder().find(self.module) if self._has_doctests else []
        return [
            Test(f"{self.name}::{each.name}", functools.partial(_run_doctest, each, self.module))
            for each in found
            if each.examples
        ]

    def _new_module(self) -> types.ModuleType:
        name = import_name(self.path)[1]
        module = types.ModuleType("__main__" if self._is_main else name)
        module.__file__, module.__package__ = self.path, name.rpartition(".")[0]
        sys.modules[module.__name__], sys.argv = module, [self.path]
        return module

    def _step(self, before: list[ast.stmt], check: list[ast.stmt]) -> None:
        if self._is_broken:
            raise unittest.SkipTest("the code above it failed")
        self._is_broken = True
        self._execute(self.compiled(before))
        self._is_broken = False
        self._execute(self.compiled(check))

    def _execute(self, code: types.CodeType) -> None:
        try:
            exec(code, vars(self.module))
        except SystemExit as leaving:
            if leaving.code:
                raise


def _tests(prefix: str, name: str, member: Any) -> Iterator[Test]:
    full = f"{prefix}::{name}"
    if isinstance(member, type) and issubclass(member, unittest.TestCase):
        for method in unittest.TestLoader().getTestCaseNames(member):
            yield Test(f"{full}::{method}", functools.partial(run_case, member, method))
    elif isinstance(member, type) and name.startswith("Test"):
        for method in filter(lambda each: each.startswith("test"), dir(member)):
            for given in _parameters(getattr(member, method)):
                run = functools.partial(_run_method, member, method, given)
                yield Test(f"{full}::{method}", run, given)
    elif inspect.isfunction(member) and name.startswith("test"):
        for given in _parameters(member):
            yield Test(full, functools.partial(_call, member, given), given)


def _parameters(function: Any) -> list[dict[str, Any]]:
    """The arguments that pytest's marks give a test, for a file that pytest cannot import."""
    axes = []
    for mark in getattr(function, "pytestmark", ()):
        if mark.name in ("skip", "skipif", "xfail"):
            return []
        if mark.name == "parametrize":
            names, rows = mark.args[:2]
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            axes.append([list(zip(names, _row(row, len(names)))) for row in rows])
    return [dict(itertools.chain(*parts)) for parts in itertools.product(*axes)]


def _row(row: Any, width: int) -> Any:
    if type(row).__name__ == "ParameterSet":
        return row.values
    return [row] if width == 1 else row


def _call(function: Any, given: dict[str, Any]) -> None:
    if inspect.iscoroutine(result := function(**given)):
        asyncio.run(result)


def _run_method(kind: type, name: str, given: dict[str, Any]) -> None:
    method = getattr(instance := kind(), name)
    if set_up := getattr(instance, "setup_method", None):
        set_up(*[method][: len(inspect.signature(set_up).parameters)])
    _call(method, given)


def run_case(kind: Any, name: str) -> None:
    """Run one method of a TestCase, and let its failure be raised as it is."""
    case = kind(name)
    method = getattr(case, name)
    marks = ("__unittest_skip__", "__unittest_expecting_failure__")
    if any(getattr(each, mark, False) for each in (kind, method) for mark in marks):
        raise unittest.SkipTest("the test is marked as skipped or as expected to fail")
    if set_up := getattr(sys.modules.get(kind.__module__), "setUpModule", None):
        set_up()
    kind.setUpClass()
    try:
        case.debug()
    finally:
        case.doCleanups()
        kind.tearDownClass()


def _run_doctest(test: doctest.DocTest, module: types.ModuleType) -> None:
    test.globs = dict(vars(module))
    try:
        doctest.DebugRunner(verbose=False).run(test)
    except doctest.UnexpectedException as failure:
        raise failure.exc_info[1] from None
    except doctest.DocTestFailure as failure:
        source, wanted = failure.example.source.strip(), failure.example.want.strip()
        raise AssertionError(f"{source} gave {failure.got.strip()}, not {wanted}") from None


def suits_pytest(path: str) -> bool:
    return importlib.util.find_spec("pytest") is not None and defines_tests(path)


def collect(
    path: str, seconds: float, use: Callable[[list[Any]], None], words: list[str]
) -> BaseException | None:
    """Have pytest collect a file, and call `use` with its items. Returns the error, if any."""
    import pytest

    errors: list[BaseException] = []
    used = []

    class HandOver:
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtestloop(self, session: Any) -> bool:
            alarm(0)
            if not errors:
                used.append(True)
                use(session.items)
            return True

    quiet = ["-q", "-s", "--tb=native", "--maxfail=0", "-p", "no:faulthandler"]
    quiet += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # plugins are imported already
    said = io.StringIO()
    alarm(seconds)
    try:
        with contextlib.redirect_stderr(said):
            PytestRun(on_error=errors.append).run(
                [*quiet, *words, os.path.relpath(path)], HandOver()
            )
    except BaseException as error:
        errors.append(error)
    finally:
        alarm(0)
    if used:
        return None
    return errors[0] if errors else RuntimeError(said.getvalue().strip() or "pytest did not start")


def repeatable(item: Any) -> Test:
    """Make a test of pytest's item that is as quick as possible to run again and again."""
    kind, given = getattr(item, "cls", None), getattr(getattr(item, "callspec", 0), "params", {})
    marks = {mark.name for mark in item.iter_markers()}
    if "xfail" in marks:
        return Test(item.nodeid, _skip)
    if marks <= _HARMLESS_MARKS:
        if kind and issubclass(kind, unittest.TestCase):
            return Test(item.nodeid, functools.partial(run_case, kind, item.name))
        if _is_bare(item, given):
            function = getattr(kind(), item.originalname) if kind else item.obj
            return Test(item.nodeid, functools.partial(function, **given), given)
    return Test(item.nodeid, functools.partial(_run_with_fixtures, item), given)


def _is_bare(item: Any, given: dict[str, Any]) -> bool:
    """Whether the item is a plain function that takes its parameters and no fixture."""
    if not inspect.isroutine(function := getattr(item, "obj", None)):
        return False
    if inspect.iscoroutinefunction(function) or set(item.fixturenames) != set(given):
        return False
    makers = (each[-1].func for each in item._fixtureinfo.name2fixturedefs.values())
    return all(maker.__name__ == "get_direct_param_fixture_func" for maker in makers)


def _skip() -> None:
    raise unittest.SkipTest("the test is expected to fail")


def _run_with_fixtures(item: Any) -> None:
    if hasattr(item, "_initrequest"):
        item._initrequest()
    try:
        item.ihook.pytest_runtest_setup(item=item)
        item.ihook.pytest_runtest_call(item=item)
    finally:
        # All but the session's fixtures go, since the candidate may have built or changed them.
        item.ihook.pytest_runtest_teardown(item=item, nextitem=item.session)
    if failures := item.__dict__.pop("_excinfo", None):  # as a TestCase reports them
        raise failures[0].value
