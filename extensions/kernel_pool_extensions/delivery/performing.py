"""Carries out one step, on a copy of the project that is its own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import kernel_pool_analysis as analysis
from kernel_pool.errors import InvalidRequest
from kernel_pool.policy import Policy
from kernel_pool.pool.pool import AsyncPool
from kernel_pool.runner.batch import Batch
from kernel_pool.runner.discovery import discover
from kernel_pool.runner.job import Job
from kernel_pool.runner.options import Options
from kernel_pool.runner.reports import text
from kernel_pool.runner.reports.summary import Summary
from kernel_pool.runner.secrets import Secrets
from kernel_pool.tasks import in_thread

from ..changes import suite
from ..changes.copies import Copy, unpacked
from ..changes.modification import Terms
from ..worktree import File
from .steps import Step


@dataclass(frozen=True)
class Done:
    passed: bool
    detail: str
    output: str = ""
    files: dict[str, File] = field(default_factory=dict)


async def perform(step: Step, copy: Copy, pool: AsyncPool, policy: Policy) -> Done:
    if step.uses == "review":
        return await _review(step, copy, policy)
    if step.uses == "notebooks":
        return await _notebooks(step, copy, policy)
    async with unpacked(copy, pool, policy) as ready:
        ran = await ready.run(step.run, step.paths)
        if step.uses == "tests":
            passed, detail = suite.judged(ran, Terms(tests=step.paths))
        else:
            passed, detail = ran.code == 0, ran.problem or f"exit code {ran.code}"
        try:
            files = await ready.outputs(step.outputs, copy.home) if passed else {}
        except InvalidRequest as error:
            return Done(False, str(error), ran.output)
    made = f"it made {len(files)} file{'s' * (len(files) != 1)}"
    return Done(bool(passed), made if files else detail, ran.output, files)


async def _review(step: Step, copy: Copy, policy: Policy) -> Done:
    with copy.on_the_host() as top:
        paths = [str(top / each) for each in step.paths or ["."]]
        try:
            if policy._in_image:  # which has none of our tools
                found = await in_thread(analysis.review, paths)
            else:
                found = await analysis.review_in_sandbox(paths, [top], policy, python=policy.python)
        except InvalidRequest as error:
            return Done(False, _from(top, str(error)))
    report = found.to_text().replace(f"{top}{os.sep}", "").rstrip()
    return Done(found.ok, "; ".join(report.split("\n")[-2:]), report)


class _Unwatched:
    def planned(self, jobs: Sequence[Job]) -> None: ...

    def running(self, job: Job) -> None: ...

    def finished(self, job: Job) -> None: ...


async def _notebooks(step: Step, copy: Copy, policy: Policy) -> Done:
    """As `kpool run` does, and with no settings of the user's, which could grant more."""
    with copy.on_the_host(granted=(*policy.read, *policy.write)) as top:
        (top / ".git").mkdir()  # by this, it is the project of every notebook in it
        given = policy.model_dump(exclude_defaults=True) | {"timeout": policy.timeout}
        options = Options(given, secrets=Secrets(step.secrets), fail_fast=True, flags_only=True)
        try:
            targets = discover([str(top / each) for each in step.paths or ["."]], None, False)
            await (batch := Batch(targets, options, _Unwatched())).run()
        except InvalidRequest as error:
            return Done(False, _from(top, str(error)))
    summary = Summary(batch.jobs, sum(each.seconds for each in batch.jobs))
    lines = (line for job in batch.jobs for line in (text.headline(job), *text.details(job)))
    counts = (
        f"{count} {status.replace('_', ' ')}" for status, count in summary.counts.items() if count
    )
    return Done(not summary.exit_code, ", ".join(counts), _from(top, "\n".join(lines)))


def _from(top: Path, said: str) -> str:
    return said.replace(f"{top}{os.sep}", "").replace(str(top), ".")
