"""Runs a project's steps in order until one fails, each on its own copy of the project."""

import contextlib
import functools
import gzip
import io
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

import kernel_pool_analysis as analysis
from kernel_pool import AsyncPool, InvalidRequest, Policy
from kernel_pool.sdk import File, find_secrets, in_thread, mask, secret_variables, secrets_of
from kernel_pool.sdk.project import replace_file, run_notebooks
from kernel_pool.sdk.text import one_line

from ..changes import suite
from ..changes.modification import Terms
from ..changes.workspace import Approve, Workspace, is_approved
from ..verifier import Verifier, with_verifier
from ..worktree import MAX_PROJECT_SIZE, Snapshot, StrPath
from . import steps
from .steps import Step

_KEPT_OUTPUT = 20_000
_READ_AS_TEXT = 16 << 20


class StepResult(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    does: str
    grants: list[str]
    status: Literal["passed", "failed", "not_run"] = "not_run"
    detail: str = ""
    seconds: float = 0
    output: str = ""
    """The end of the step's output, with secrets masked."""
    files: list[str] = []

    def __str__(self) -> str:
        if self.status != "not_run":
            return f"{self.name}: {self.status} in {self.seconds:.1f} s ({self.detail})"
        lines = [f"{self.name}: {self.does}".replace("\n", "\n    | ")]
        return "\n".join([*lines, *(f"    with {one_line(each)}" for each in self.grants)])


class PipelineResult(BaseModel):
    model_config = ConfigDict(frozen=True)

    steps: list[StepResult]
    dry_run: bool = False
    approved: bool = True

    @computed_field
    @property
    def ok(self) -> bool:
        return self.dry_run or all(each.status == "passed" for each in self.steps)

    @computed_field
    @property
    def summary(self) -> str:
        if self.dry_run:
            return "A dry run: nothing was run."
        if not self.approved:
            return "Not approved: to give its grants, answer yes, or pass --yes or approve=True"
        failed = [each.name for each in self.steps if each.status == "failed"]
        return f"The pipeline stopped at {failed[0]}." if failed else "Every step passed."


def run_pipeline(
    workspace: Workspace | StrPath = ".",
    *,
    only: Sequence[str] = (),
    approve: Approve = None,
    dry_run: bool = False,
    output: StrPath | None = None,
    on_step: Callable[[StepResult], object] | None = None,
) -> PipelineResult:
    """Run the project's steps, or `only` some, on copies of its files as they are.

    If a step names a grant or a secret, `approve` must say yes to the plan. The steps' outputs are
    saved in the folder `output` if all of them pass.
    """
    space = workspace if isinstance(workspace, Workspace) else Workspace(workspace)
    folder = None if output is None else Path(output).expanduser().resolve()
    if folder and folder.exists() and not folder.is_dir():
        raise InvalidRequest(f"{output} is not a folder; name one for the outputs")
    pipeline = Pipeline(space, steps.load(space.root, space.root, only))
    result = pipeline.run(Snapshot(space.root), approve, dry_run, on_step)
    if folder and result.ok:
        _save(pipeline.files, folder)
    return result


def _save(files: dict[str, File], folder: Path) -> None:
    for name, file in files.items():
        try:
            replace_file(folder / name, file.data, file.mode)
        except OSError as error:
            raise InvalidRequest(f"cannot save {folder / name}: {error.strerror}") from None


def _file_with_a_secret(files: dict[str, File], secrets: dict[str, str]) -> str | None:
    """The first file that holds a secret. A large file is searched only for the exact values."""
    given = [each for each in secrets.values() if each.strip()]
    values = [os.fsencode(each.strip()) for each in given]
    for name, file in files.items():
        for data in _contents(file.data):
            text = data.decode(errors="replace") if len(data) <= _READ_AS_TEXT else ""
            if any(each in data for each in values) or find_secrets(text, given, by_shape=False):
                return name
    return None


def _contents(data: bytes) -> Iterator[bytes]:
    """The data, and its contents if it is a zip or gzip archive, as wheels and sdists are."""
    yield data
    room = MAX_PROJECT_SIZE
    with contextlib.suppress(Exception):  # a damaged archive raises many kinds
        if data.startswith(b"\x1f\x8b"):
            yield gzip.GzipFile(fileobj=io.BytesIO(data)).read(room)
        elif data.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            # zipfile bounds what it unpacks at once only for this method.
            deflated = (e for e in archive.infolist() if e.compress_type == zipfile.ZIP_DEFLATED)
            for member in deflated:
                yield (content := archive.open(member).read(room))
                room -= len(content)


class Pipeline:
    def __init__(self, workspace: Workspace, chosen: list[Step]) -> None:
        self._space, self._steps = workspace, chosen
        self.files: dict[str, File] = {}
        """The outputs so far, which later steps find among the project's files."""

    def run(
        self,
        project: Snapshot,
        approve: Approve,
        dry_run: bool,
        on_step: Callable[[StepResult], object] | None,
    ) -> PipelineResult:
        results = [StepResult(name=e.name, does=e.does, grants=e.grants) for e in self._steps]
        for each in self._steps:
            steps.check_grants(each, self._space.root)
        if dry_run:
            return PipelineResult(steps=results, dry_run=True)
        secrets = secret_variables({name for each in self._steps for name in each.secrets})
        if any(each.grants for each in results) and not is_approved(
            approve, "\n".join(map(str, results))
        ):
            return PipelineResult(steps=results, approved=False)
        with self._space._open_pool() as pool:
            for index, step in enumerate(self._steps):
                work = functools.partial(self._result_of, step, project, results[index], secrets)
                results[index] = with_verifier(work, self._space._policy, pool)
                if on_step:
                    on_step(results[index])
                if results[index].status == "failed":
                    break
        return PipelineResult(steps=results)

    async def _result_of(
        self,
        step: Step,
        project: Snapshot,
        plan: StepResult,
        secrets: dict[str, str],
        verifier: Verifier,
    ) -> StepResult:
        def clean(text: str) -> str:
            return mask(text, known)

        policy = step.policy(verifier.policy)
        known = [*secrets.values(), *verifier.secrets, *secrets_of(policy)]
        began = time.monotonic()
        done = await _run_step(step, project.with_files(self.files), verifier.pool, policy)
        if secrets and (name := await in_thread(_file_with_a_secret, done.files, secrets)):
            done = replace(done, passed=False, detail=f"its output {name} holds a secret", files={})
        self.files |= done.files
        found = {
            "status": "passed" if done.passed else "failed",
            "detail": one_line(clean(done.detail)),
            "seconds": time.monotonic() - began,
            "output": clean(done.output)[-_KEPT_OUTPUT:],
            "files": [*map(clean, done.files)],
        }
        return plan.model_copy(update=found)


@dataclass(frozen=True)
class _Outcome:
    passed: bool
    detail: str
    output: str = ""
    files: dict[str, File] = field(default_factory=dict)


async def _run_step(step: Step, project: Snapshot, pool: AsyncPool, policy: Policy) -> _Outcome:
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
            return _Outcome(False, str(error), ran.output)
    made = f"it made {len(files)} file{'s' * (len(files) != 1)}"
    return _Outcome(bool(passed), made if files else detail, ran.output, files)


async def _review(step: Step, project: Snapshot, policy: Policy) -> _Outcome:
    with project.on_the_host() as top:
        paths = [str(top / each) for each in step.paths or ["."]]
        try:
            if policy.in_image:  # which has none of our tools
                found = await in_thread(analysis.review, paths)
            else:
                found = await analysis.review_in_sandbox(paths, [top], policy, python=policy.python)
        except InvalidRequest as error:
            return _Outcome(False, _relative_to(top, str(error)))
    report = found.to_text().replace(f"{top}{os.sep}", "").rstrip()
    return _Outcome(found.ok, "; ".join(report.split("\n")[-2:]), report)


async def _notebooks(step: Step, project: Snapshot, policy: Policy) -> _Outcome:
    """Run the notebooks as `kpool run` does, but without the user's settings, which could grant
    more.
    """
    with project.on_the_host(policy=policy) as top:
        (top / ".git").mkdir()  # by this, it is the project of every notebook in it
        paths = [str(top / each) for each in step.paths or ["."]]
        try:
            ran = await run_notebooks(paths, policy, step.secrets)
        except InvalidRequest as error:
            return _Outcome(False, _relative_to(top, str(error)))
    counts = (f"{n} {status.replace('_', ' ')}" for status, n in ran.counts.items() if n)
    return _Outcome(ran.ok, ", ".join(counts), _relative_to(top, ran.report))


def _relative_to(top: Path, said: str) -> str:
    return said.replace(f"{top}{os.sep}", "").replace(str(top), ".")
