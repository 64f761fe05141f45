"""Has pytest collect a file, and then hands its items over in place of running them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import io
import os
import unittest
from collections.abc import Callable
from typing import Any

from kernel_pool.sdk.inside import PytestRun

from .forks import alarm
from .plain import Test, defines_tests, run_case

_HARMLESS_MARKS = {"parametrize", "timeout", "slow", "filterwarnings"}


def suits_pytest(path: str) -> bool:
    return importlib.util.find_spec("pytest") is not None and defines_tests(path)


def collect(
    path: str, seconds: float, use: Callable[[list[Any]], None], words: list[str]
) -> BaseException | None:
    """Calls `use` with the items, while pytest is set up. If there are none, returns why."""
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
    """The quickest way to run the item again and again."""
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
    """Whether it is a plain function whose arguments are just its parameters."""
    if not inspect.isroutine(function := getattr(item, "obj", None)):
        return False
    if inspect.iscoroutinefunction(function) or set(item.fixturenames) != set(given):
        return False
    makers = (each[-1].func for each in item._fixtureinfo.name2fixturedefs.values())
    return all(maker.__name__ == "get_direct_param_fixture_func" for maker in makers)


def _skip() -> None:
    raise unittest.SkipTest("it is expected to fail")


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
