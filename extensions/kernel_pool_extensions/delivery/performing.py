"""Carries out one step, on a project of the project that is its own."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import kernel_pool_analysis as analysis
from kernel_pool import AsyncPool, InvalidRequest, Policy
from kernel_pool.sdk import File, in_thread
from kernel_pool.sdk.project import in_image, run_notebooks

from ..changes import suite
from ..changes.modification import Terms
from ..worktree import Snapshot
from .steps import Step


@dataclass(frozen=True)
class Done:
    passed: bool
    detail: str
    output: str = ""
    files: dict[str, File] = field(default_factory=dict)


async def perform(step: Step, project: Snapshot, pool: AsyncPool, policy: Policy) -> Done:
    if step.uses == "review":
        return await _review(step, project, policy)
    if step.uses == "notebooks":
        return await _notebooks(step, project, policy)
    async with suite.sandboxed(project, pool, policy) as copy:
        ran = await copy.run(step.run, step.paths)
        if step.uses == "tests":
            passed, detail = suite.judge(ran, Terms(tests=step.paths))
        else:
            passed, detail = ran.exit_code == 0, ran.problem or f"exit code {ran.exit_code}"
        try:
            files = await copy.outputs(step.outputs) if passed else {}
        except InvalidRequest as error:
            return Done(False, str(error), ran.output)
    made = f"it made {len(files)} file{'s' * (len(files) != 1)}"
    return Done(bool(passed), made if files else detail, ran.output, files)


async def _review(step: Step, project: Snapshot, policy: Policy) -> Done:
    with project.on_the_host() as top:
        paths = [str(top / each) for each in step.paths or ["."]]
        try:
            if in_image(policy):  # which has none of our tools
                found = await in_thread(analysis.review, paths)
            else:
                found = await analysis.review_in_sandbox(paths, [top], policy, python=policy.python)
        except InvalidRequest as error:
            return Done(False, _from(top, str(error)))
    report = found.to_text().replace(f"{top}{os.sep}", "").rstrip()
    return Done(found.ok, "; ".join(report.split("\n")[-2:]), report)


async def _notebooks(step: Step, project: Snapshot, policy: Policy) -> Done:
    """As `kpool run` does, and with no settings of the user's, which could grant more."""
    with project.on_the_host(policy=policy) as top:
        (top / ".git").mkdir()  # by this, it is the project of every notebook in it
        paths = [str(top / each) for each in step.paths or ["."]]
        try:
            ran = await run_notebooks(paths, policy, step.secrets)
        except InvalidRequest as error:
            return Done(False, _from(top, str(error)))
    counts = (f"{n} {status.replace('_', ' ')}" for status, n in ran.counts.items() if n)
    return Done(ran.ok, ", ".join(counts), _from(top, ran.report))


def _from(top: Path, said: str) -> str:
    return said.replace(f"{top}{os.sep}", "").replace(str(top), ".")
