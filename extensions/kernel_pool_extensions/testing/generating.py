"""`generate_tests`: finds cases, checks that they repeat, writes the tests, and runs them."""

import asyncio
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, computed_field

from kernel_pool import InvalidRequest, Policy, Pool
from kernel_pool.sdk import mask
from kernel_pool.sdk.project import sandbox_path
from kernel_pool.sdk.text import one_line

from ..verifier import Evidence, Verdict, Verifier, with_verifier
from . import writing
from . import writing as cases
from .expressions import Names, Unwritable
from .inside.recipes import UNMADE
from .stages import Measured, Observations, Searched, Seen, Stages
from .subject import Function, Subject, load

MAX_SECONDS = 3600
_LACKING = {
    "hypothesis": "there are no random cases from Hypothesis",
    "crosshair-tool": "CrossHair did not try the branches that were hard to reach",
}


class MeasuredCoverage(BaseModel):
    """The coverage of the functions that were asked for, including those that got no test."""

    model_config = ConfigDict(frozen=True)

    branches: int
    covered_branches: int
    lines: int
    covered_lines: int
    missing_branches: list[tuple[int, int]]
    """Pairs of a line and the next. A negative number is the exit of the function on that line."""
    missing_lines: list[int]

    @computed_field
    @property
    def share(self) -> float:
        """The share of the branches that is covered, from 0 to 1, or of the lines if there are
        none.
        """
        if self.branches:
            return self.covered_branches / self.branches
        return self.covered_lines / self.lines if self.lines else 1.0


class GeneratedTests(BaseModel):
    model_config = ConfigDict(frozen=True)

    code: str
    """A pytest file, or nothing if no function could be tested."""
    coverage: MeasuredCoverage
    verdict: Verdict
    tests: dict[str, int]
    """How many tests each function has."""
    left_out: dict[str, str]
    """For each function that got no test, the reason."""
    notes: list[str]
    """Cases that were dropped or weakened, and tools that were missing."""
    finished: bool
    """Whether the search ended within its time. If so, the same seed gives the same file."""


def generate_tests(
    source: str | os.PathLike[str],
    functions: Iterable[str] | None = None,
    *,
    seconds: float = 30,
    seed: int = 0,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> GeneratedTests:
    """A pytest file that pins what the functions of a Python file, or of source text, do today.

    `functions` names functions, classes or `Class.method`s; the default is all. `seconds` is the
    most for the search. The code runs only in a sandbox, with its project read-only.
    """
    if type(seconds) not in (int, float) or not 0 < seconds <= MAX_SECONDS:
        raise InvalidRequest(f"seconds is {seconds!r}; give a number above 0, up to {MAX_SECONDS}")
    if type(seed) is not int or abs(seed) >= 1 << 64:
        raise InvalidRequest("seed must be a whole number of at most 64 bits")
    subject = load(source)
    chosen = subject.chosen(functions)

    async def work(verifier: Verifier) -> GeneratedTests:
        opened = subject.opened(verifier.policy)
        async with verifier.pool.session("python", policy=opened) as session:
            job = _Job(subject, chosen, Stages(session, subject))
            await job.search(seconds, seed, all_public=functions is not None)
            await job.observe(verifier.secrets)
            return await job.measure()

    return with_verifier(work, policy, pool)


def rounds(seconds: float) -> list[tuple[int, int]]:
    """For each round: the lines that a function may run, and the paths that CrossHair may try."""
    longer = [(3_000_000, 0)] * math.ceil(seconds / 15)
    return [(50_000, 0), (200_000, 0), (800_000, 0), (1_500_000, 60), *longer]


class _Job:
    def __init__(self, subject: Subject, functions: Sequence[Function], stages: Stages) -> None:
        self._subject, self._functions, self._stages = subject, functions, stages
        self._names = Names(subject)
        self._searched = Searched()
        self._tests: list[cases.Test] = []
        self._dropped: Counter[tuple[str, str]] = Counter()
        self._folders: list[Path] = []

    async def search(self, seconds: float, seed: int, all_public: bool) -> None:
        listed = [
            {
                "name": f.name,
                "line": f.line,
                "body": f.body,
                "public": all_public or not f.is_private,
            }
            for f in self._functions
            if not f.refusal
        ]
        private = [each.body for each in self._subject.functions if each.is_private]
        order = {"functions": listed, "private": private, "seed": seed, "rounds": rounds(seconds)}
        found = self._searched = await self._stages.run("search", Searched, 0, seconds, **order)
        if found.cannot_start and found.lacking:
            flags = " ".join(f"--with {name}" for name in found.lacking)
            raise InvalidRequest(
                f"the sandbox's Python has no {' or '.join(found.lacking)}, which tests are run "
                f"and measured with; add {flags} --with hypothesis --with crosshair-tool, or "
                "Policy(packages=[...])"
            )
        if said := found.import_error or found.failure:
            remedy = "add what is missing with --with PACKAGE or --read PATH"
            if "ModuleNotFoundError" not in said:
                remedy = 'mend it, or move its work under `if __name__ == "__main__":`'
            raise InvalidRequest(f"cannot import {self._subject.title}: {one_line(said)}; {remedy}")

    async def observe(self, secrets: Sequence[str]) -> None:
        """Repeat the cases in new processes, in both orders. Code that uses sets gets more runs."""
        known = {each.name for each in self._functions}
        wanted = [case for case in self._searched.cases if case.function in known]
        listed = [case.model_dump() for case in wanted]
        uses_sets = re.search(
            r"set\b|Set\b|\bhash\(|\{[^:{}\n]+(,| for )[^:{}\n]+\}", self._subject.text
        )
        seen: list[list[Seen] | None] = [[] for _ in wanted]
        for turn in range(1, 7 if uses_sets else 3) if wanted else ():
            order = {"cases": listed, "backwards": turn % 2}
            found = await self._stages.run("observe", Observations, turn, 30, **order)
            answers = found.seen if len(found.seen) == len(wanted) else [[]] * len(wanted)
            seen = [
                old + new if new and old is not None else None
                for old, new in zip(seen, answers, strict=True)
            ]
            self._folders = [f for at, f in enumerate(self._subject.folders) if at in found.paths]
        for case, observations in zip(wanted, seen, strict=True):
            try:
                if not observations:
                    raise cases.Unsteady
                test = cases.written(case, observations, self._subject.module, self._names)
            except cases.Unsteady:
                self._dropped[case.function, "did not do the same in every run"] += 1
            except Unwritable:
                self._dropped[case.function, "had a value that a test may not hold"] += 1
            else:
                self._keep(test, secrets)

    def _keep(self, test: cases.Test, secrets: Sequence[str]) -> None:
        """Keep a test, unless it holds a secret that the module read from a variable or a file."""
        text = "\n".join(test.lines)
        if mask(text, secrets) == text:
            self._tests.append(test)
        else:
            self._dropped[test.function, "had what looks like a secret"] += 1

    async def measure(self) -> GeneratedTests:
        """Run the file under coverage.py. A test that fails is dropped, and the rest run again."""
        path, tries = self._subject.path, 4
        while True:
            tests = writing.named(self._tests)
            about = tests, self._subject, self._names, self._folders
            code = await asyncio.to_thread(writing.file_of, *about, str(path)) if tests else ""
            # On Windows, the sandbox spells the module's path in another way.
            run = (
                code.replace(repr(str(path))[1:-1], sandbox_path(path))
                if path and os.name == "nt"
                else code
            )
            found = await self._stages.run("measure", Measured, 7 + tries, 30, code=run)
            failed = [test for name, test in tests.items() if name in found.failed]
            if not failed or not (tries := tries - 1):
                return self._result(code, tests, found)
            self._tests = [each for each in self._tests if each not in failed]
            self._dropped.update((each.function, "failed under pytest") for each in failed)

    def _result(self, code: str, tests: dict[str, cases.Test], found: Measured) -> GeneratedTests:
        coverage = _coverage(found, self._functions)
        counts = Counter(each.function for each in tests.values())
        reasons = {f.name: self._why_none(f, found) for f in self._functions if not counts[f.name]}
        return GeneratedTests(
            code=code,
            coverage=coverage,
            verdict=_verdict(tests, found, coverage),
            tests=dict(counts),
            left_out=reasons,
            notes=self._notes(counts),
            finished=self._searched.finished,
        )

    def _why_none(self, function: Function, found: Measured) -> str:
        name, searched = function.name, self._searched
        if said := function.refusal or searched.left_out.get(name):
            return one_line(said)[:300]
        if dropped := [why for each, why in self._dropped if each == name]:
            return f"each of its cases {' or '.join(dropped)}"
        own = _coverage(found, [function])
        if function.is_private and not (own.missing_lines and not own.covered_lines):
            return "it is private, and is tested through its callers"
        if refusals := searched.refusals.get(name):
            return one_line(f"each call that was tried {' or '.join(refusals)}")[:300]
        return "the time ran out before its turn; give more seconds"

    def _notes(self, counts: Counter[str]) -> list[str]:
        searched = self._searched
        notes = [
            f"{_LACKING[name]}, as the sandbox's Python lacks it; add --with {name}"
            for name in _LACKING
            if name in searched.lacking
        ]
        for (name, why), count in self._dropped.items():
            notes.append(f"{name}: dropped {count} case{'s' * (count > 1)} that {why}")
        weakened = ((each.function, each.weakened) for each in self._tests if each.weakened)
        notes += [f"{name}: {why}" for name, why in dict.fromkeys(weakened)]
        for name in counts:
            if refusals := [why for why in searched.refusals.get(name, ()) if why != UNMADE]:
                notes.append(
                    one_line(f"{name}: no test makes a call that {' or '.join(refusals)}")[:300]
                )
        if not searched.finished:
            notes.append("the time ran out, so another run may differ; give more seconds")
        return notes


def _coverage(found: Measured, functions: Sequence[Function]) -> MeasuredCoverage:
    own = {line for each in functions for line in range(each.body[0], each.body[1] + 1)}
    taken, missed = (
        [arc for arc in arcs if arc[0] in own]
        for arcs in (found.executed_branches, found.missing_branches)
    )
    run, unrun = (
        sorted(own.intersection(lines)) for lines in (found.executed_lines, found.missing_lines)
    )
    if found.failure:
        unrun = sorted(own)
    return MeasuredCoverage(
        branches=len(taken) + len(missed),
        covered_branches=len(taken),
        lines=len(run) + len(unrun),
        covered_lines=len(run),
        missing_branches=missed,
        missing_lines=unrun,
    )


def _verdict(tests: dict[str, cases.Test], found: Measured, coverage: MeasuredCoverage) -> Verdict:
    passed = len(tests.keys() & {*found.passed} - {*found.failed})
    if not tests:
        evidence = Evidence("tests", False, "no function could be tested")
    elif found.failure:
        evidence = Evidence("tests", False, f"pytest did not finish: {one_line(found.failure)}")
    elif passed < len(tests):
        evidence = Evidence("tests", False, f"only {passed} of {len(tests)} tests pass")
    else:
        evidence = Evidence(
            "tests",
            True,
            f"{passed} tests of observed behaviour pass, and cover {coverage.covered_branches} of "
            f"{coverage.branches} branches and {coverage.covered_lines} of {coverage.lines} lines",
        )
    return Verdict(evidence=[evidence])
