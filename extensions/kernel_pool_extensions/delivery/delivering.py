"""Takes a modification through the pipeline to a branch, and a pull request with the evidence."""

import re
from collections.abc import Callable, Sequence

from pydantic import BaseModel, ConfigDict, computed_field

from kernel_pool import InvalidRequest
from kernel_pool.sdk import mask
from kernel_pool.sdk.text import one_line

from .. import worktree
from ..changes.modification import Modification
from ..changes.workspace import Approve
from ..model import fenced
from ..repos import commits
from ..repos.github import PullRequest
from ..repos.repository import Repository
from ..verifier import Verdict
from ..worktree import Snapshot
from . import steps
from .pipeline import Pipeline, PipelineResult, StepResult

_LONGEST_SECTION = 20_000  # characters of a pull request's body


class Delivery(BaseModel):
    model_config = ConfigDict(frozen=True)

    branch: str
    verdict: Verdict | None
    """None in a dry run."""
    pipeline: PipelineResult
    commit: str | None = None
    pull_request: PullRequest | None = None

    @computed_field
    @property
    def ok(self) -> bool:
        return self.pipeline.ok


def deliver(
    repository: Repository,
    modification: Modification | int | None = None,
    *,
    branch: str | None = None,
    base: str | None = None,
    only: Sequence[str] = (),
    approve: Approve = None,
    dry_run: bool = False,
    draft: bool = False,
    remote: str = "origin",
    github: str | None = None,
    on_step: Callable[[StepResult], object] | None = None,
) -> Delivery:
    """Validate it and run the pipeline on the current commit with just this change. If all passes,
    commit it to a new branch, push that, and open a pull request. No file of the checkout changes.

    `approve` is asked about the change, and then about the pipeline's grants. `github` is
    OWNER/NAME, if not the remote's. Raises `NotApplied` if the change is refused.
    """
    if not isinstance(repository, Repository):
        raise InvalidRequest(f"deliver takes a Repository, not {type(repository).__name__}")
    git, space = repository._git, repository.workspace
    found = modification if isinstance(modification, Modification) else space.proposal(modification)
    title = found.description.partition("\n")[0]
    words = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:40].rstrip("-")
    branch = commits.branch_name(git, branch or f"kpool/{found.id}-{words}".rstrip("-"))
    is_named = base is not None
    server, base = repository._github(remote, github), base or repository._branch
    if branch in (base, repository._branch):
        raise InvalidRequest(f"{branch} is the change's base; name a new branch for it")
    parent = commits.resolved(git, "HEAD")
    if unpushed := int(git("rev-list", "--count", parent, "--not", f"--remotes={remote}")):
        raise InvalidRequest(
            f"the pull request would include {unpushed} other commit(s) that {remote} lacks; "
            "push them first, or deliver from a branch that has none"
        )
    if not (is_named or git.maybe("rev-parse", "--verify", f"refs/remotes/{remote}/{base}")):
        base = None
    with commits.checked_out(git, parent) as (top, names):
        for each in found._changes:
            committed = worktree.read(top, each.path)
            if (committed and committed.data) != (each.before and each.before.data):
                raise InvalidRequest(
                    f"{each.path} in HEAD differs from the file that the modification changes; "
                    "commit your edits first, or propose it anew"
                )
        pipeline = Pipeline(space, steps.load(top, space.root, only))
        original = Snapshot(top, listed=names, stands_for=space.root)
        verdict = None if dry_run else space._accepted(found, approve, original).verdict
        result = pipeline.run(original.with_files(found._new_files), approve, dry_run, on_step)
    delivery = Delivery(branch=branch, verdict=verdict, pipeline=result)
    if not (verdict and result.ok):
        return delivery
    commit = commits.commit_on(git, parent, found._changes, found.description + "\n", branch)
    repository.push(branch, remote)
    opened = server.open(title, _body(found, verdict, result, parent), branch, base, draft)
    return delivery.model_copy(update={"commit": commit, "pull_request": opened})


def _body(found: Modification, verdict: Verdict, result: PipelineResult, parent: str) -> str:
    """The pull request's body. Text is fenced, so that it cannot mention anyone or link
    anywhere.
    """
    marks = {True: "passed", False: "failed", None: "not checked"}
    checks = (
        f"{e.kind}: {marks[e.passed]}{f' ({e.detail})' * bool(e.detail)}" for e in verdict.evidence
    )
    sections = {
        "The change:": found.description,
        f"Its checks at the level `{found.level}`, on {parent}:": "\n".join(map(one_line, checks)),
        "The pipeline, with each step in a sandbox:": "\n".join(map(str, result.steps)),
    }
    return "\n\n".join(
        f"{heading}\n\n{fenced(mask(text)[:_LONGEST_SECTION], 'text')}"
        for heading, text in sections.items()
    )
