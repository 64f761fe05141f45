"""Runs candidate repairs of a cell or a file, each on a fork that is then thrown away."""

import contextlib
import re
import shlex
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from kernel_pool import AsyncSession, Result, sdk

from .. import search
from ..verifier import Evidence, dialect_of, running
from . import failures
from .failures import Failure, failure_of, without_location
from .proposals import Proposal, logic

OnProgress = Callable[[str], object] | None

_LIVE_NAMES = (
    "globals().update(each for each in __import__('IPython').get_ipython().user_ns.items() "
    "if not each[0].startswith('__'))\n"
)


@dataclass(frozen=True)
class Outcome:
    """What one run of a candidate showed."""

    evidence: list[Evidence]
    failure: Failure | None = None


class CellRunner:
    """Runs a cell on forks of a session."""

    where = "on a fork of the session"
    tests = ""
    path = "kpool_cell.py"
    """The name of the file in which the repair search runs the code."""
    _prelude = _LIVE_NAMES
    """The code that goes above it in that file."""

    def __init__(self, session: AsyncSession, *, offline: bool = True) -> None:
        self.session, self.language = session, dialect_of(sdk.Details(session).dialect)
        self.done = ""
        """The start of the cell, which has already had its effect and must not run again."""
        self._offline = offline

    def rest_of(self, code: str) -> str:
        """Blank out the part that is `done`, so that line numbers stay the same."""
        if not code.startswith(self.done):
            return code
        return "\n" * self.done.count("\n") + code[len(self.done) :]

    def branch(self) -> contextlib.AbstractAsyncContextManager[AsyncSession]:
        return sdk.trial(self.session, offline=self._offline)

    async def attempt(self, code: str, seconds: float) -> Outcome:
        async with self.branch() as branch:
            result = await self._run(branch, code, seconds)
            if (failure := failure_of(result, self.language)) is None:
                ran = Evidence(
                    "runs", True, f"it runs without error {self.where}{self._stderr_note(result)}"
                )
                asserts = self.language == "python" and re.search(r"^assert\b", code, re.MULTILINE)
                return Outcome(
                    [ran, *[Evidence("tests", True, "its assertions hold")] * bool(asserts)]
                )
            failure = await self._with_state(branch, code, failure)
        return Outcome([Evidence("runs", False, _one_line(failure))], failure)

    async def search(
        self, code: str, seconds: float, on_progress: OnProgress
    ) -> AsyncGenerator[Proposal]:
        """Search for repairs of logic. That needs tests or assertions."""
        if self.language != "python":
            for each in logic.other_operators(code, self.language) if self.tests else ():
                yield each
        elif case := self._case(self._prelude + code, seconds):
            async with (
                self.branch() as branch,
                contextlib.aclosing(search.search(branch, case, on_progress)) as found,
            ):
                async for each in found:
                    if each.code.startswith(self._prelude):
                        line = each.line - self._prelude.count("\n")
                        edited = each.code.removeprefix(self._prelude)
                        yield Proposal(edited, f"line {line}: {each.why}")

    def _case(self, code: str, seconds: float) -> "search.Case | None":
        """Describe the code for the search. None if it has no assertion to judge edits by."""
        asserts = re.search(r"^\s*assert\b", code, re.MULTILINE)
        return search.Case(code, self.path, self.path, code, seconds) if asserts else None

    def _stderr_note(self, result: Result) -> str:
        """Mention bash's stderr, since a shell goes on after a command has failed."""
        said = result.stderr.strip().partition("\n")[0][:200] if self.language == "bash" else ""
        return said and f", but it wrote `{said}` to stderr, where `set -e` may show a failure"

    async def _run(self, branch: AsyncSession, code: str, seconds: float) -> Result:
        return await branch.run(self.rest_of(code), timeout=seconds)

    async def _with_state(self, branch: AsyncSession, code: str, failure: Failure) -> Failure:
        return await failures.with_state(branch, code, failure)


class ScriptRunner(CellRunner):
    """Runs a file as a script, in a copy of the session's working folder."""

    where = "in a sandbox"
    _prelude = ""

    def __init__(self, session: AsyncSession, path: str) -> None:
        super().__init__(session, offline=False)
        self.path = path

    async def _run(self, branch: AsyncSession, code: str, seconds: float) -> Result:
        if self.language == "bash":
            name = f"BASH_ARGV0={shlex.quote(self.path)}"
            await sdk.run_hidden(branch, name, timeout=seconds)
        if self.language != "python":
            return await branch.run(code, timeout=seconds)

        script = await sdk.load(branch, f"{__package__}.inside.script")

        async def launcher(_: AsyncSession, source: str) -> str:
            return f"{script.expression('run')}({self.path!r}, {source!r})"

        return await sdk.run_through(branch, code, launcher, timeout=seconds)

    async def _with_state(self, branch: AsyncSession, code: str, failure: Failure) -> Failure:
        if self.language != "python":
            return await super()._with_state(branch, code, failure)
        failure = await failures.with_state(branch, code, failure, self.path)
        return replace(failure, line=failure.state.line)


class TestedScriptRunner(ScriptRunner):
    """Runs a file's tests, which are in another file or in the same one."""

    def __init__(self, session: AsyncSession, path: str, test_path: str, tests: str) -> None:
        super().__init__(session, path)
        self._test_path, self.tests = test_path, tests

    async def attempt(self, code: str, seconds: float) -> Outcome:
        async with self.branch() as branch:
            if self.language == "python":
                return await self._by_pytest(branch, code, seconds)
            return await self._as_cells(branch, code, seconds)

    def _case(self, code: str, seconds: float) -> "search.Case":
        tests = code if self._test_path == self.path else self.tests
        return search.Case(code, self.path, self._test_path, tests, seconds)

    async def _by_pytest(self, branch: AsyncSession, code: str, seconds: float) -> Outcome:
        loaded = await sdk.load(branch, f"{__package__}.inside.failure_state")
        describer = loaded.expression("describe")
        trial = await search.run_tests(branch, self.path, code, self._test_path, seconds, describer)
        count = sum(each.status != "skipped" for each in trial.tests)
        if trial.ok or not trial.failures:
            said = (
                f"{count} of {count} tests pass"
                if count
                else "no test was found, or all were skipped"
            )
            return Outcome([Evidence("tests", trial.ok or None, said)])
        # A test in which the program raises tells more than one with a failed assertion.
        first = min(trial.failures, key=lambda each: each.error == "AssertionError")
        own = [each for each in first.frames if each.file == self.path]
        last = (own or first.frames or [None])[-1]
        state = failures.parse_state(first.scene)
        if last and not (own and state.values):
            state = state.model_copy(update={"values": last.locals})
        state = failures.without_secrets(state, self.session)
        kind = "timeout" if first.status == "hung" else first.error
        message = without_location(first.message)
        is_recursive = len(own) > len({each.function for each in own})
        failure = Failure(
            "python", kind, message, own[-1].line if own else None, state, first.name, is_recursive
        )
        said = f"{len(trial.failures)} of {count} tests fail, as {first.name}: {_one_line(failure)}"
        return Outcome([Evidence("tests", False, said)], failure)

    async def _as_cells(self, branch: AsyncSession, code: str, seconds: float) -> Outcome:
        """Run bash, Deno or SQL tests after the code, unless they load its file themselves."""
        failure = None
        if PurePosixPath(self.path).name in self.tests and self.language != "sql":
            await branch.upload(code.encode(errors="replace"), self.path)
        else:
            failure = failure_of(await self._run(branch, code, seconds), self.language)
        if failure is None:
            evidence, result = await running.tested(branch, self.language, self.tests, seconds)
            if evidence.passed is not False:
                return Outcome([evidence])
            failure = failure_of(result, self.language)
            name = re.escape(PurePosixPath(self.path).name)
            told = result.stderr + (result.error.traceback if result.error else "")
            line = re.search(rf"(?:^|[/\s]){name}:(?: line )?(\d{{1,9}})", told)
            failure = replace(
                failure or Failure(self.language, "TestsFailed", evidence.detail),
                line=line and int(line[1]),
                test=self._test_path,
            )
        failure = await failures.with_state(branch, code, failure)
        return Outcome([Evidence("tests", False, _one_line(failure))], failure)


def _one_line(failure: Failure) -> str:
    return f"line {failure.line}: " * bool(failure.line) + failure.headline
