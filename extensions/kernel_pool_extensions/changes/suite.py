"""Runs a project's tests on a copy of it, and says what that shows."""

import re
from collections.abc import Sequence
from dataclasses import replace

from kernel_pool import AsyncPool, Policy
from kernel_pool.sdk import mask, secrets_of
from kernel_pool.sdk.text import one_line

from ..verifier import Evidence
from .copies import Copy, Ran, unpacked
from .modification import Terms, is_test

_SHOWN, _TAIL = 3, 600
_NO_TESTS = 5  # pytest's exit code
_SETTINGS = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_CODE = (".py", ".sh", ".js", ".ts", ".ini", ".toml")


async def tested(copy: Copy, terms: Terms, pool: AsyncPool, policy: Policy) -> Evidence:
    """Every test must pass, and none may be skipped that passes without the change."""

    async def run(version: Copy) -> Ran:
        added = {"packages": policy.packages + terms.packages * (version is copy)}
        async with unpacked(version, pool, policy.model_copy(update=added)) as ready:
            watched = [n for n in ready.names if is_test(n, terms) and n.endswith(_CODE)]
            return await ready.run(terms.test_command, terms.tests, watched)

    is_told = terms.tests or terms.test_command
    if not (is_told or _may_have_tests(copy)):
        return Evidence("tests", False if terms.packages else None, "the project has no tests")
    ran = await run(copy)
    before = None
    if copy.changed and (_named(ran, "failed") or _named(ran, "skipped") or ran.code == _NO_TESTS):
        before = await run(replace(copy, changed={}))
    passed, detail = judged(ran, terms, before)
    return Evidence(
        "tests", passed, one_line(mask(detail, [*secrets_of(pool), *secrets_of(policy)]))
    )


def _may_have_tests(copy: Copy) -> bool:
    """pytest's settings can make tests of any file."""
    for name, file in copy.items(_SETTINGS.__contains__):
        if "pytest" in name or b"pytest" in getattr(file, "data", b"pytest"):
            return True
    return any(is_test(name) and name.endswith(".py") for name in copy.names())


def judged(ran: Ran, terms: Terms, before: Ran | None = None) -> tuple[bool | None, str]:
    before = before or Ran()
    if ran.problem:
        return False, f"the tests did not finish: {ran.problem}"
    if ran.touched:
        return False, f"{_some(ran.touched)} changed while the tests ran"
    if terms.test_command:
        said = f"`{terms.test_command}`"
        return not ran.code, f"{said} fails: {_tail(ran)}" if ran.code else f"{said} passes"
    if failed := _named(ran, "failed"):
        return False, _failures(ran, failed, _named(before, "failed"))
    passed = _named(ran, "passed")
    if not terms.scope.allow_tests and (lost := sorted({*_named(before, "passed")} - {*passed})):
        return False, f"{_some(lost)} passed before, and no longer runs"
    if ran.tests is None or ran.code not in (0, _NO_TESTS):
        if "No module named pytest" in ran.output:
            return False, "pytest is not installed; add --with pytest, or give --test-command"
        return False, f"pytest did not finish (exit code {ran.code}): {_tail(ran)}"
    if not passed:
        return (False if terms.tests or terms.packages else None), "pytest found no test to run"
    skipped = f", and {len(found)} skipped" if (found := _named(ran, "skipped")) else ""
    return True, f"{len(passed)} test{' passes' if len(passed) == 1 else 's pass'}{skipped}"


def _failures(ran: Ran, failed: list[str], failed_before: list[str]) -> str:
    new = [name for name in failed if name not in failed_before]
    shown = _some([f"{name} ({(ran.tests or {})[name][1]})" for name in new or failed])
    if new or not failed_before:
        return f"{len(failed)} of {len(ran.tests or ())} tests fail: {shown}"
    return f"{shown} fails without the change too; mend that, or choose tests with --test"


def _named(ran: Ran, outcome: str) -> list[str]:
    return [name for name, (found, _) in (ran.tests or {}).items() if found == outcome]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
    return ", ".join(names[:_SHOWN]) + more


def _tail(ran: Ran) -> str:
    """Whole words, since half a secret looks like none."""
    text = ran.output.strip()
    return text if len(text) <= _TAIL else re.sub(r"^\S*", "…", text[-_TAIL:])
