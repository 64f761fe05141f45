"""`profile_tests`: the pass rate and the coverage of a test suite."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernel_pool import AsyncPool, InvalidRequest, Policy, Result, sdk
from kernel_pool.sdk import CoverageSettings, mask, secrets_of
from kernel_pool.sdk.project import Place
from kernel_pool.sdk.text import inert

from .models import FailedTest, Suite
from .reading import Reading
from .subject import Show, checked_policy, checked_words, in_pool, shared
from .tracing import DISPLACED, Trace, run_program

_TEST_FILE = re.compile(r"(^|/)(tests?/.*|test_[^/]*|[^/]*_test|tests?|conftest)\.py$")
_MAX_FAILURES = 1000


def profile_tests(
    path: str | os.PathLike[str] = ".",
    *,
    arguments: Iterable[str] = (),
    policy: Policy | None = None,
    hooks: Iterable[Any] = (),
    audit: str | None = None,
) -> Suite:
    """Run the tests in a file or a folder, in a new sandbox where their project is readable.

    `arguments`, and a path such as `a.py::test_b`, are for pytest. The policy's timeout is for the
    whole suite.
    """
    path, node = split_node(path)
    target, words = path.resolve(), checked_words(arguments)
    if not target.exists():
        raise InvalidRequest(f"{os.fspath(path)} does not exist; give a file or a folder of tests")
    place = Place.of(target)
    if not (root := place.root):
        raise InvalidRequest(f"{os.fspath(path)} is in no project; move the tests to a folder")
    settings = CoverageSettings(root)
    order = {
        "tests": target,
        "node": node,
        "root": root,
        "arguments": words,
        "expected": [*settings.expected()],
    }
    secrets: list[str] = []

    async def run(pool: AsyncPool, _: Show) -> tuple[Result, Trace | sdk.NoAnswer]:
        secrets.extend(secrets_of(pool))
        async with pool.session() as session:
            code = f"# the tests in {shlex.quote(str(target))!r}"
            return await run_program(session, code, order, None, None)

    result, trace = in_pool(place.opened(checked_policy(policy)), hooks, audit, run)
    if isinstance(trace, sdk.NoAnswer):
        about = shared(result) | _verdict(result, Trace(), Counter(), words, secrets)
        return Suite(**about, notes=[f"there are no results: {trace}"])
    counts = Counter(outcome for _, outcome, _ in trace.tests)
    reading = Reading(trace, root, secrets)
    reading.units = [u for u in reading.units if not _TEST_FILE.search(reading.name_of(u) or "")]
    coverage = reading.coverage(settings, None)
    if trace.displaced and result.ok:
        reading.notes.append(f"some coverage may be missing, as {DISPLACED}")
    failures = [
        FailedTest(
            name=mask(name, secrets)[:500], outcome=outcome, message=mask(why, secrets)[:500]
        )
        for name, outcome, why in trace.tests
        if outcome in ("failed", "error")
    ]
    return Suite(
        **shared(result) | _verdict(result, trace, counts, words, secrets),
        runner=trace.runner,
        passed=counts["passed"],
        failed=counts["failed"],
        errors=counts["error"],
        skipped=counts["skipped"],
        failures=failures[:_MAX_FAILURES],
        coverage=coverage,
        notes=reading.notes,
    )


def split_node(path: str | os.PathLike[str]) -> tuple[Path, str]:
    """Split a path such as `a.py::test_b` into the file and the rest."""
    file, mark, test = os.fspath(path).partition("::")
    return (Path(path), "") if os.path.exists(path) else (Path(file), mark + test)


def _verdict(
    result: Result, trace: Trace, counts: Counter[Any], words: list[str], secrets: list[str]
) -> dict[str, Any]:
    bad = counts["failed"] + counts["error"]
    if not result.ok:
        return {}
    if not trace.finished:
        lines = inert(result.stderr.strip() or result.stdout, colour=False).strip().splitlines()
        errors = [line for line in lines if re.search(r"^E |error: |^ERROR", line)]
        lines = [line for line in lines if re.search(r"\w\w", line)]  # not its row of dots
        said = (errors or lines or ["it gave no reason"])[-1].strip()
        message = f"the tests did not run to their end: {mask(said, secrets)[:500]}"
    elif bad:
        message = f"{bad} of {bad + counts['passed']} tests did not pass"
    elif counts["skipped"] and not counts["passed"]:
        message = "every test was skipped"
    elif words and not counts["passed"]:
        message = f"pytest ran no tests with {shlex.join(words)}; check those arguments"
    elif not counts["passed"]:
        remedy = "name them test_*.py" if trace.runner == "pytest" else "try --with pytest"
        message = f"{trace.runner} found no tests; {remedy}"
    else:
        return {}
    return {"status": "error", "message": message, "exit_code": 1}
