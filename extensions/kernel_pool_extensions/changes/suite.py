"""Runs a project's tests, or any command, on a copy of it in a sandbox, and judges the result."""

import contextlib
import itertools
import re
import textwrap
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kernel_pool import AsyncPool, AsyncSession, InvalidRequest, Policy, sdk
from kernel_pool.sdk import File, PytestReport
from kernel_pool.sdk.text import one_line

from .. import worktree
from ..verifier import Evidence
from ..worktree import MAX_PROJECT_SIZE, Snapshot
from .modification import Terms, is_test

_FOLDER = "project"  # the copy, in the session's working folder
_SHOWN, _TAIL, _LONGEST_REASON, _MAX_OUTPUTS = 3, 600, 1000, 10_000
_NO_TESTS = 5  # pytest's exit code
_SETTINGS = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_CODE = (".py", ".sh", ".js", ".ts", ".ini", ".toml")


@dataclass(frozen=True)
class SandboxedProject:
    """A copy of a project in the private folder of a new session."""

    session: AsyncSession
    code: sdk.LoadedCode
    home: Path
    names: list[str]

    async def run(self, command: str | None, arguments: Sequence[str] = ()) -> PytestReport:
        """Run a shell command, or else pytest with the arguments, within the policy's timeout."""
        if not command:
            words = ["-q", "--tb=short", *arguments]
            return await sdk.run_tests(self.session, words, folder=_FOLDER)
        call = f"{self.code.expression('run')}({_FOLDER!r}, {command!r})"
        if not (result := await sdk.run_hidden(self.session, call)).ok:
            return PytestReport(output=result.stdout, problem=result.message or result.status)
        try:
            exit_code = await self.code.call("exit_code", shape=int)
        except sdk.NoAnswer as error:
            return PytestReport(output=result.stdout, problem=str(error))
        return PytestReport(exit_code=exit_code, output=result.stdout)

    async def run_tests(self, terms: Terms) -> tuple[PytestReport, list[str]]:
        """Run the tests. Return their report, and the test files that the run changed."""
        watched = [name for name in self.names if is_test(name, terms) and name.endswith(_CODE)]
        shape = dict[str, list[int]]
        before = await self.code.call("stamps", _FOLDER, watched, shape=shape)
        if (report := await self.run(terms.test_command, terms.tests)).problem:
            return report, []
        try:
            after = await self.code.call("stamps", _FOLDER, watched, shape=shape)
        except sdk.NoAnswer as error:
            return PytestReport(output=report.output, problem=str(error)), []
        return report, [name for name in watched if before.get(name) != after.get(name)]

    async def outputs(self, patterns: Sequence[str]) -> dict[str, File]:
        """Download the files that match. Raises InvalidRequest if a pattern matches nothing."""
        files, room = {}, MAX_PROJECT_SIZE
        for pattern in patterns:
            found = await self.code.call("matches", _FOLDER, pattern, shape=dict[str, int])
            if not found:
                raise InvalidRequest(f"the step made no file that matches {pattern}")
            for name, mode in found.items():
                data = await self.session.download(f"{_FOLDER}/{name}")
                if (room := room - len(data)) < 0 or len(files) >= _MAX_OUTPUTS:
                    raise InvalidRequest(
                        f"the step's outputs are over {MAX_PROJECT_SIZE >> 20:,} MB or "
                        f"{_MAX_OUTPUTS:,} files"
                    )
                file = File(data, 0o755 if mode & 0o100 else 0o644)
                files[worktree.name_in(self.home, name)] = file
        return files


@contextlib.asynccontextmanager
async def sandboxed(
    project: Snapshot, pool: AsyncPool, policy: Policy
) -> AsyncIterator[SandboxedProject]:
    """Copy the project into a new session. An `sdk.trial` would expose all of it, even `.env`."""
    async with pool.session(policy=policy.model_copy(update={"workdir": None})) as session:
        names = await sdk.in_thread(project.names)
        entries = itertools.chain(project.entries(names), project.granted_links(policy))
        await sdk.upload_files(session, entries, _FOLDER)
        code = await sdk.load(session, f"{__package__}.inside.commands")
        await code.call("prepare", _FOLDER, project.home, packages(names))
        yield SandboxedProject(session, code, project.home, names)


def packages(names: Sequence[str]) -> list[str]:
    """The folders of the project's top-level packages."""
    found = {
        PurePosixPath(n).parent for n in names if n.endswith("/__init__.py") and not is_test(n)
    }
    return sorted(str(each) for each in found if not found.intersection(each.parents))


async def check_tests(project: Snapshot, terms: Terms, pool: AsyncPool, policy: Policy) -> Evidence:
    """Every test must pass, and none may be skipped that passes without the change."""
    if not (terms.tests or terms.test_command or _may_have_tests(project)):
        return Evidence("tests", False if terms.packages else None, "the project has no tests")
    with_packages = policy.model_copy(update={"packages": policy.packages + terms.packages})
    async with sandboxed(project, pool, with_packages) as copy:
        report, touched = await copy.run_tests(terms)
    before = None
    if project.changed and (
        _named(report, "failed", "error", "skipped") or report.exit_code == _NO_TESTS
    ):
        async with sandboxed(project.unchanged(), pool, policy) as copy:
            before = await copy.run(terms.test_command, terms.tests)
    passed, detail = judge(report, terms, before)
    if touched:
        passed, detail = False, f"{_some(touched)} changed while the tests ran"
    secrets = [*sdk.secrets_of(pool), *sdk.secrets_of(policy)]
    return Evidence("tests", passed, one_line(sdk.mask(detail, secrets)))


def _may_have_tests(project: Snapshot) -> bool:
    """Settings for pytest count too, since they can make a test of any file."""
    names = project.names()
    for name, file in project.entries(each for each in _SETTINGS if each in names):
        if "pytest" in name or b"pytest" in getattr(file, "data", b"pytest"):
            return True
    return any(is_test(name) and name.endswith(".py") for name in names)


def judge(
    report: PytestReport, terms: Terms, before: PytestReport | None = None
) -> tuple[bool | None, str]:
    """Whether the tests passed, and a sentence on that. `before` is a run without the change."""
    if report.problem:
        return False, f"the tests did not finish: {report.problem}"
    if command := terms.test_command:
        said = f"fails: {_tail(report)}" if report.exit_code else "passes"
        return not report.exit_code, f"`{command}` {said}"
    if failed := _named(report, "failed", "error"):
        return False, _failures(report, failed, _named(before, "failed", "error"))
    passed = _named(report, "passed")
    if not terms.scope.allow_tests and (lost := sorted({*_named(before, "passed")} - {*passed})):
        return False, f"{_some(lost)} passed before, and no longer runs"
    if report.tests is None or report.exit_code not in (0, _NO_TESTS):
        if "No module named pytest" in report.output:
            return False, "pytest is not installed; add --with pytest, or give --test-command"
        return False, f"pytest did not finish (exit code {report.exit_code}): {_tail(report)}"
    if not passed:
        return (False if terms.tests or terms.packages else None), "pytest found no test to run"
    skipped = f", and {len(found)} skipped" if (found := _named(report, "skipped")) else ""
    return True, f"{len(passed)} test{' passes' if len(passed) == 1 else 's pass'}{skipped}"


def _failures(report: PytestReport, failed: dict[str, str], failed_before: dict[str, str]) -> str:
    new = [name for name in failed if name not in failed_before]
    reasons = {name: " ".join(failed[name].splitlines()[:2]) for name in new or failed}
    shown = _some([f"{n} ({textwrap.shorten(why, _LONGEST_REASON)})" for n, why in reasons.items()])
    if new:
        return f"{len(failed)} of {len(report.tests or ())} tests fail: {shown}"
    return f"{shown} fails without the change too; fix that, or choose tests with --test"


def _named(report: PytestReport | None, *statuses: str) -> dict[str, str]:
    """The tests that ended in one of these ways, each with its message."""
    tests = (report and report.tests) or ()
    return {each.name: each.message for each in tests if each.status in statuses}


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
    return ", ".join(names[:_SHOWN]) + more


def _tail(report: PytestReport) -> str:
    """The end of the output, in whole words, since half a secret looks like none."""
    text = report.output.strip()
    return text if len(text) <= _TAIL else re.sub(r"^\S*", "…", text[-_TAIL:])
