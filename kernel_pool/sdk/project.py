"""Work with a user's project: its files, notebooks, languages and Python environment."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..formats.notebook_file import MAX_SIZE as MAX_NOTEBOOK_SIZE
from ..formats.notebook_file import Notebook
from ..formats.notebook_file import parse as parse_notebook
from ..formats.notebook_file import read as read_notebook
from ..formats.notebook_file import serialize as serialize_notebook
from ..formats.requirements import Declared, declared, is_by_name
from ..formats.safe_files import Destination, open_regular
from ..formats.safe_files import remove as remove_file
from ..formats.safe_files import replace as replace_file
from ..kernels import languages
from ..kernels.languages import ENDINGS, RESERVED_IN_DENO, Language, deno_program, ending_for
from ..kernels.languages import built_in as built_in_language
from ..machine import cores, data_folder
from ..policy import Policy
from ..project.files import PathPatterns, find_files, project_files
from ..project.projects import defaults_for, policy_for
from ..project.settings import active_environment, find_project, read_toml, tool_table, user_file
from ..runner import conventions
from ..runner.conventions import Step
from ..sandboxes.grants import check_paths, host_path, sandbox_path
from ..sandboxes.interpreter import Interpreter
from ..sandboxes.interpreter import inspect as inspect_python
from ..sandboxes.variables import THREAD_COUNTS

__all__ = [
    "ENDINGS",
    "MAX_NOTEBOOK_SIZE",
    "RESERVED_IN_DENO",
    "THREAD_COUNTS",
    "Declared",
    "Destination",
    "Interpreter",
    "Language",
    "Notebook",
    "NotebookResults",
    "PathPatterns",
    "Place",
    "Step",
    "active_environment",
    "built_in_language",
    "check_paths",
    "cores",
    "data_folder",
    "declared",
    "defaults_for",
    "deno_program",
    "ending_for",
    "find_files",
    "find_project",
    "host_path",
    "in_image",
    "inspect_python",
    "is_by_name",
    "language_for",
    "notebook_steps",
    "open_regular",
    "parse_notebook",
    "policy_for",
    "project_files",
    "read_notebook",
    "read_toml",
    "remove_file",
    "replace_file",
    "run_notebooks",
    "sandbox_path",
    "serialize_notebook",
    "tool_table",
    "user_file",
    "with_declared",
]


@dataclass(frozen=True)
class Place:
    """The project of a file or a folder, and the folder in which to run it."""

    root: Path | None
    """None if it lies right in a home folder, which is never a project."""
    folder: Path

    @classmethod
    def of(cls, path: Path) -> "Place":
        """A notebook runs in its own folder, and the rest in the current one if that is inside."""
        folder = path if path.is_dir() else path.parent
        root = find_project(folder)
        if root and path.suffix.lower() != ".ipynb":
            folder = Path.cwd() if Path.cwd().is_relative_to(root) else folder
        return cls(root, folder)

    def opened(self, policy: Policy) -> Policy:
        """A copy of the policy that can read the project, and has a working folder."""
        if self.root is None:
            return policy
        granted = (*policy.read, *policy.write, *filter(None, [policy.workdir]))
        is_open = any(self.root.is_relative_to(path.resolve()) for path in granted)
        read = policy.read if is_open else (*policy.read, self.root)
        return policy.model_copy(update={"read": read, "workdir": policy.workdir or self.folder})


def in_image(policy: Policy) -> bool:
    """Whether this policy's kernels run in a Docker image, without the host's Python and tools."""
    return policy._in_image


def with_declared(policy: Policy, needs: Declared) -> Policy:
    """A copy of the policy that also has the packages that `declared` found in some code."""
    return policy._with_declared(needs)


def language_for(subject: str | Notebook, policy: Policy | None = None) -> Language:
    """The language with this name, or the one that `kpool run` would choose for this notebook.

    Installed kernelspecs count too. Raises InvalidRequest if there is no such language.
    """
    is_in_image = policy is not None and policy._in_image
    if isinstance(subject, dict):
        return conventions.language_of(subject, is_in_image)[0]
    return languages.resolve(subject, is_in_image)


def notebook_steps(notebook: Notebook) -> list[Step]:
    """The cells that `kpool run` would run. Each may raise if its tags or the notebook say so."""
    all_may_raise = conventions.execution(notebook).allow_errors
    steps = conventions.steps(notebook)
    for step in steps:
        step.may_raise |= all_may_raise
    return steps


@dataclass(frozen=True)
class NotebookResults:
    """What `run_notebooks` returns."""

    ok: bool
    counts: dict[str, int]
    """How many notebooks ended with each status."""
    report: str
    """The lines that `kpool run` prints for each notebook."""


async def run_notebooks(
    paths: Sequence[str], policy: Policy, secrets: Iterable[str] = ()
) -> NotebookResults:
    """Run notebooks, and folders of them, as `kpool run -x` does, and save nothing.

    Each gets its project and what `policy` grants. No settings are read, as they could grant more.
    `secrets` names variables to pass and to mask, as `--secret` does.
    """
    from ..runner.batch import Batch, Watcher
    from ..runner.discovery import discover
    from ..runner.options import Options
    from ..runner.reports import text
    from ..runner.reports.text import Summary
    from ..runner.secrets import Secrets

    flags = policy.model_dump(exclude_defaults=True) | {"timeout": policy.timeout}
    options = Options(flags, secrets=Secrets(secrets), fail_fast=True, flags_only=True)
    batch = Batch(discover(paths, None, False), options, Watcher())
    await batch.run()
    summary = Summary(batch.jobs, sum(job.seconds for job in batch.jobs))
    lines = (line for job in batch.jobs for line in (text.headline(job), *text.details(job)))
    return NotebookResults(not summary.exit_code, {**summary.counts}, "\n".join(lines))
