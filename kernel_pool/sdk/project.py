"""Work with a user's project: its files, notebooks, languages and Python environment."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..formats import notebook_file, requirements
from ..formats.notebook_file import Notebook
from ..formats.notebook_file import serialize as serialize_notebook
from ..formats.requirements import is_by_name
from ..formats.safe_files import Destination, open_regular
from ..formats.safe_files import remove as remove_file
from ..formats.safe_files import replace as replace_file
from ..kernels import languages
from ..kernels.languages import ENDINGS, RESERVED_IN_DENO
from ..machine import cores, data_folder
from ..policy import Policy
from ..project.files import PathPatterns, find_files, project_files
from ..project.projects import defaults_for
from ..project.settings import active_environment, find_project, read_toml, user_file
from ..runner import conventions
from ..runner.conventions import Step
from ..sandboxes.grants import host_path, sandbox_path
from ..sandboxes.interpreter import inspect as inspect_python

if TYPE_CHECKING:
    from ..pool.pool import AsyncPool
    from ..session.session import AsyncSession

__all__ = [
    "ENDINGS",
    "RESERVED_IN_DENO",
    "Destination",
    "PathPatterns",
    "Place",
    "Program",
    "active_environment",
    "cores",
    "data_folder",
    "default_policy",
    "find_files",
    "host_path",
    "inspect_python",
    "is_by_name",
    "language_named",
    "open_regular",
    "project_files",
    "read_notebook",
    "read_toml",
    "remove_file",
    "replace_file",
    "run_notebooks",
    "sandbox_path",
    "serialize_notebook",
    "user_file",
]


@dataclass(frozen=True)
class Place:
    """The project of a file or a folder, and the folder in which to run it."""

    root: Path | None
    """The project's root. None if that would be a home folder, which is never a project."""
    folder: Path

    @classmethod
    def of(cls, path: Path) -> "Place":
        """Find the project of `path`, and the folder to run it in.

        A notebook runs in its own folder. Anything else runs in the current folder, if that is in
        the project.
        """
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


class Program:
    """A notebook or some pieces of code, with the language and policy that `kpool run` gives it.

    `language` names the kernel, in place of the notebook's own or Python. `policy` gains the
    packages that the code declares. Raises InvalidRequest if either cannot be worked out.
    """

    steps: list[Step]
    """The cells to run, in order. Each may raise if its tags or the notebook say so."""

    def __init__(
        self, code: Notebook | Sequence[str], policy: Policy, language: str | None = None
    ) -> None:
        if isinstance(code, dict):
            self.steps = conventions.steps(code)
            all_may_raise = conventions.execution(code).allow_errors
            for step in self.steps:
                step.may_raise |= all_may_raise
        else:
            self.steps = [Step(n, {"source": each}) for n, each in enumerate(code, 1)]
        if isinstance(code, dict) and not language:
            kernel, _ = conventions.language_of(code, policy.in_image)
        else:
            kernel = languages.resolve(language or "python", policy.in_image)
        self.language, self.dialect = kernel.name, kernel.dialect
        self._needs = requirements.declared([step.source for step in self.steps], self.dialect)
        self.policy = policy._with_declared(self._needs)

    def check_python(self, version: str | None) -> None:
        """Raise InvalidRequest if the code declares that it needs another version of Python."""
        self._needs.check_python(version)

    async def preloaded(self, pool: "AsyncPool") -> "AsyncSession":
        """A new Python session in which the large libraries that the code imports are loaded.

        All such sessions share that work. Once its kernel has died, its cells fail.
        """
        from ..runner import imports, preloads
        from ..session.session import QUEUE_TIMEOUT

        found = frozenset().union(*(imports.preloadable([step.source]) for step in self.steps))
        safe = tuple(name for name in imports.SAFE_TO_FORK if name in found)
        usable = await preloads.usable(pool._launcher, self.policy, (safe,) if safe else ())
        return await pool._open(
            languages.PYTHON, self.policy, QUEUE_TIMEOUT, notebook_preload=usable
        )


def default_policy(width: int = 1) -> Policy:
    """A policy with the limits that `kpool run` gives each of `width` notebooks at once."""
    return Policy(**defaults_for(width))


def language_named(name: str, installed: bool = False) -> str | None:
    """python, deno, bash or sql, for any name of one, or else None.

    With `installed`, the name may be a kernelspec's, and an unknown one raises InvalidRequest.
    """
    found = languages.built_in(languages.resolve(name).dialect if installed else name)
    return found and found.dialect


def read_notebook(source: Path | bytes) -> Notebook:
    """The notebook at a real path, or in the bytes of an .ipynb file. Raises InvalidRequest."""
    return notebook_file.parse(source) if isinstance(source, bytes) else notebook_file.read(source)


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
