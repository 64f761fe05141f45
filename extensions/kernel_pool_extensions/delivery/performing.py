"""Carries out one step, on a copy of the project that is its own."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import kernel_pool_analysis as analysis
from kernel_pool import AsyncPool, InvalidRequest, Policy
from kernel_pool.sdk import in_thread
from kernel_pool.sdk.project import in_image, run_notebooks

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
            if in_image(policy):  # which has none of our tools
                found = await in_thread(analysis.review, paths)
            else:
                found = await analysis.review_in_sandbox(paths, [top], policy, python=policy.python)
        except InvalidRequest as error:
            return Done(False, _from(top, str(error)))
    report = found.to_text().replace(f"{top}{os.sep}", "").rstrip()
    return Done(found.ok, "; ".join(report.split("\n")[-2:]), report)


async def _notebooks(step: Step, copy: Copy, policy: Policy) -> Done:
    """As `kpool run` does, and with no settings of the user's, which could grant more."""
    with copy.on_the_host(granted=(*policy.read, *policy.write)) as top:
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
