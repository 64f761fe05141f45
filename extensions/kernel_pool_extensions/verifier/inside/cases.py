"""Runs the tests that a cell has defined, beside the code that they are about."""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
import tempfile
import types
import unittest
from typing import Any

from kernel_pool.sdk.inside import PytestRun


def stand_in(imports: list[tuple[str, str]]) -> None:
    """Fake the missing modules that tests import the code from. `imports` has (module, name)."""
    space = sys.modules["IPython"].get_ipython().user_ns
    for name, member in imports:
        if member in space and name not in sys.modules and not importlib.util.find_spec(name):
            vars(sys.modules.setdefault(name, types.ModuleType(name))).update(space)


async def run(names: list[str], space: dict[str, Any]) -> None:
    """Run the tests among these names. Raises the exception of the first that fails."""
    found = {name: space[name] for name in names if _is_a_test(name, space.get(name))}
    if any(map(_needs_pytest, found.values())) and importlib.util.find_spec("pytest"):
        _by_pytest(found, names, space)
        return
    for each in found.values():
        if isinstance(each, type) and issubclass(each, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(each).debug()
            continue
        calls = [each]
        if isinstance(each, type):
            calls = [getattr(each(), name) for name in dir(each) if name.startswith("test")]
        for call in calls:
            if inspect.isawaitable(result := call()):
                await result


def _is_a_test(name: str, value: object) -> bool:
    if isinstance(value, type):
        return name.startswith("Test") or issubclass(value, unittest.TestCase)
    return name.startswith("test") and callable(value)


def _needs_pytest(test: Any) -> bool:
    if isinstance(test, type):
        return not issubclass(test, unittest.TestCase)
    return bool(inspect.signature(test).parameters) or hasattr(test, "pytestmark")


def _by_pytest(tests: dict[str, Any], names: list[str], space: dict[str, Any]) -> None:
    errors: list[BaseException] = []
    pytest = PytestRun(on_error=errors.append)
    given = sys.modules["_kpool_given"] = types.ModuleType("_kpool_given")
    vars(given).update({name: space[name] for name in names if name in space}, **tests)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "test_given.py"), "w") as file:
            file.write("from _kpool_given import *\n")
        flags = ["-qqx", "--tb=no", "--capture=no", "--assert=plain", "-pno:faulthandler"]
        code = pytest.run([*flags, f"--rootdir={folder}", path])
    if errors and isinstance(errors[0], Exception):
        raise errors[0]
    if errors or code or all(status != "passed" for status, _ in pytest.outcomes.values()):
        raise AssertionError(errors[0] if errors else "pytest passed no test")
