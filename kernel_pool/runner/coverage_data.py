"""Gathers the arcs of a run's notebooks, and saves them as one data file of coverage.py."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import coverage
from pydantic import BaseModel, Field

from ..errors import InvalidRequest
from ..formats import safe_files
from ..inside import sdk as inside
from ..sandboxes.grants import host_path
from ..session.loading import NoAnswer, load
from ..session.session import AsyncSession
from .coverage_settings import CoverageSettings
from .job import Job

LineNumber = Annotated[int, Field(gt=-(1 << 24), lt=1 << 24)]
Arc = tuple[LineNumber, LineNumber]
DISPLACED = "a debugger, another tracer or a RecursionError stopped the tracing"


class Traced(BaseModel):
    """What `inside/sdk/arcs.py` reports."""

    files: Annotated[dict[str, list[Arc]], Field(max_length=50_000)]
    displaced: bool


class Arcs:
    def __init__(self) -> None:
        self._arcs: dict[Path, set[Arc]] = defaultdict(set)

    async def begin(self, job: Job, session: AsyncSession) -> None:
        if _is_measured(job):
            try:
                code = await load(session, inside.__name__)
                await code.call("arcs.trace_notebook", job.project)
            except NoAnswer as error:
                job.notices.append(f"cannot be traced for coverage: {error}")

    async def collect(self, job: Job, session: AsyncSession) -> None:
        if not _is_measured(job) or not job.project:
            return
        try:
            code = await load(session, inside.__name__)
            traced = await code.call("arcs.report_notebook", shape=Traced | None)
        except NoAnswer as error:
            job.notices.append(f"adds nothing to the coverage: {error}")
            return
        if traced is None:
            job.notices.append("adds nothing to the coverage: its kernel was replaced")
            return
        if traced.displaced:
            job.notices.append(f"has only part of its coverage, as {DISPLACED}")
        for name, arcs in traced.files.items():
            path = Path(host_path(name))
            if path.is_relative_to(job.project) and _is_module(path):
                self._arcs[path].update(arcs)

    def take(self) -> dict[Path, set[Arc]]:
        taken, self._arcs = self._arcs, defaultdict(set)
        return taken

    def add(self, others: dict[Path, set[Arc]]) -> None:
        for path, arcs in others.items():
            self._arcs[path].update(arcs)


class CoverageFile(Arcs):
    def __init__(self) -> None:
        """Fix the settings and the file's place now, before a cell can change them."""
        self._settings = CoverageSettings(Path.cwd())
        self.name = self._settings.data_file
        self._path = Path(self.name).parent.resolve() / Path(self.name).name
        if self._path.is_dir():
            raise InvalidRequest(f"{self.name} is a folder; set COVERAGE_FILE to a file's name")
        super().__init__()

    def save(self) -> int:
        """Write the data file, and return how many modules it covers, less any that have gone."""
        settings = self._settings
        found = {path: set() for path in settings.expected()} | self._arcs
        named = {
            self._spelled(path): arcs
            for path, arcs in found.items()
            if settings.wants(path) and _is_module(path)
        }
        with tempfile.TemporaryDirectory() as folder:
            data = coverage.CoverageData(made := os.path.join(folder, "data"))
            data.add_arcs(named)
            data.touch_files(list(named))
            data.close(force=True)
            try:
                safe_files.replace(self._path, Path(made).read_bytes())
            except OSError as error:
                raise InvalidRequest(
                    f"cannot write {self.name}: {error.strerror}; set COVERAGE_FILE to another"
                ) from None
        return len(named)

    def _spelled(self, path: Path) -> str:
        folder = self._settings.folder
        is_relative = self._settings.relative_files and path.is_relative_to(folder)
        return str(path.relative_to(folder) if is_relative else path)


def _is_measured(job: Job) -> bool:
    return job.language.dialect == "python" and job.project is not None


def _is_module(path: Path) -> bool:
    """Whether this is a real Python file. A link could make a report show any file of the host."""
    if path.suffix != ".py" or ".." in path.parts:
        return False
    try:
        safe_files.open_regular(path).close()
    except (OSError, ValueError):
        return False
    return True
