"""Notebooks as pytest's items. Each process runs its own through one pool."""

import argparse
import asyncio
import os
import shlex
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..cli.parser import parse_for_pytest
from ..cli.run_options import options_from
from ..errors import InvalidRequest, KernelPoolError
from ..formats import notebook_file
from ..formats.terminal import one_line
from ..formats.text_file import read_text
from ..pool.blocking import Pool
from ..project import settings
from ..project.files import Ignored
from ..runner import planning
from ..runner.discovery import target_for
from ..runner.executor import Executor
from ..runner.job import Job
from ..runner.notebook import Observer
from ..runner.reports import text


class NotebookWarning(UserWarning):
    """Something that `kpool run` would print under a notebook that passes."""


class Notebooks:
    """The plugin that `--kpool` adds."""

    def __init__(self, config: pytest.Config) -> None:
        width = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
        self._named = {
            Path(config.invocation_params.dir, each.partition("::")[0]).resolve()
            for each in config.args
        }
        try:
            self._options = options_from(_arguments(config))
            self._hooks = self._options.chosen(None).hooks
        except InvalidRequest as error:
            raise pytest.UsageError(f"--kpool-args: {error}") from None
        self.planner = planning.Planner(self._options, width)
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._executor: Executor | None = None

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.File | None:
        folder, ending = file_path.parent.resolve(), file_path.suffix.lower()
        if (folder / file_path.name) in self._named:
            # A named .py file is pytest's own, unless it says that it is a notebook.
            wanted = ending == ".ipynb" or (
                notebook_file.is_text(file_path) and _has_header(file_path)
            )
        else:
            wanted = (
                ending == ".ipynb"
                and not file_path.name.startswith(".")
                and not self._ignored(folder)
            )
        return NotebookFile.from_parent(parent, path=file_path, plugin=self) if wanted else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> Any:
        """Keep pytest from importing a text notebook, which would run it outside the sandbox."""
        named = module_path.parent.resolve() / module_path.name in self._named
        return (
            _Nothing.from_parent(parent, path=module_path)
            if named and _has_header(module_path)
            else None
        )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        jobs = [item.job for item in session.items if isinstance(item, NotebookItem)]
        try:
            self.planner.check_names()
        except InvalidRequest as error:
            for job in jobs:
                job.error = error
        planning.choose_preloads([job for job in jobs if not job.error], self._options)

    def pytest_sessionfinish(self) -> None:
        with self._runner:
            if self._executor:
                self._runner.run(self._executor.close())

    def run(self, job: Job) -> None:
        self._executor = self._executor or Executor(self._options, 1, self._hooks)
        self._runner.run(self._executor.run(job, Observer(), alone=True))

    def _ignored(self, folder: Path) -> bool:
        named = [path for path in self._named if path in folder.parents]
        top = max(named, key=lambda path: len(path.parts), default=folder)
        ignored = Ignored.above(top)
        for name in folder.relative_to(top).parts:
            ignored, top = ignored.within(top), top / name
            if name == ".ipynb_checkpoints" or ignored.covers(top):
                return True
        return False


class _Nothing(pytest.File):
    def collect(self) -> list[pytest.Item]:
        return []


class NotebookFile(pytest.File):
    def __init__(self, *, plugin: Notebooks, **rest: Any) -> None:
        super().__init__(**rest)
        self.plugin = plugin

    def collect(self) -> Iterator[pytest.Item]:
        shown = Path(os.path.relpath(self.path, self.config.invocation_params.dir))
        target = target_for(self.path)
        try:
            jobs = self.plugin.planner.jobs_for(replace(target, shown=str(shown)))
        except InvalidRequest as error:
            raise self.CollectError(one_line(str(error))) from None
        for job in jobs:
            name = f"notebook[{one_line(job.label)}]" if job.variant else "notebook"
            yield NotebookItem.from_parent(self, name=name, job=job, plugin=self.plugin)


class NotebookItem(pytest.Item):
    def __init__(self, *, job: Job, plugin: Notebooks, **rest: Any) -> None:
        super().__init__(**rest)
        self.job, self._plugin = job, plugin
        self._unreadable: bool | None = None

    def runtest(self) -> None:
        job = self.job
        if self._unreadable is None:
            self._unreadable = bool(job.error)
        if not self._unreadable:
            job = job.fresh()  # another plugin may run an item again
            try:
                self._plugin.run(job)
            except KernelPoolError as error:
                job.error = error
        for line in text.notes(job):
            warnings.warn_explicit(NotebookWarning(line), None, str(self.path), 0)
        self.user_properties += [("cached", True)] if job.cached else []
        if job.status not in ("passed", "cached"):
            lines = [one_line(str(job.error))] if job.error else text.failures(job)
            pytest.fail("\n".join(lines), pytrace=False)

    def reportinfo(self) -> tuple[Path, int | None, str]:
        return self.path, 0, one_line(self.job.name)


def new_pool(config: pytest.Config) -> Pool:
    """The pool of the `kernel` fixture. Its sessions have private folders, as in the API."""
    arguments = _arguments(config)
    chosen = settings.load_settings(arguments, settings.find_project(config.rootpath))
    return Pool(chosen.policy(), hooks=chosen.hooks, audit=arguments.audit)


def _arguments(config: pytest.Config) -> argparse.Namespace:
    given: Any = config.getoption("kpool_args")
    try:
        words = [word for flags in given for word in shlex.split(flags)]
    except ValueError as error:
        raise InvalidRequest(f"{error}; correct the quotes") from None
    return parse_for_pytest(words)


def _has_header(path: Path) -> bool:
    """Whether a text file is a notebook. A .py file needs jupytext's header or a cell's marker."""
    if path.suffix.lower() != ".py":
        return True
    with path.open("rb") as file:
        start = "\n" + read_text(file.read(4096), errors="replace")
    return not path.name.startswith("test_") and ("\n# %%" in start or "\n# jupyter:" in start)
