"""Runs many notebooks, several at a time."""

import asyncio
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from .. import notebook_file, requirements, settings
from ..denials import Flag
from ..errors import InvalidRequest, KernelPoolError, KernelStartError
from ..kernels.family import Preload
from ..kernels.languages import PYTHON, Language
from ..policy import Policy
from ..pool import AsyncPool
from ..sandboxes.grants import check_paths
from ..sandboxes.variables import THREAD_COUNTS
from ..tasks import Tasks
from . import imports, machine, preloads
from .discovery import Target
from .notebook import Progress, language_of, run_cells, runnable

CELL_TIMEOUT = 600


@dataclass(eq=False)
class Job:
    target: Target
    project: Path | None
    policy: Policy
    language: Language = PYTHON
    stages: preloads.Stages = ()
    declared: requirements.Declared = field(default_factory=requirements.Declared)
    denied: list[Flag] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    error: KernelPoolError | None = None
    """Why it could not be read, run or saved."""
    ran: bool = False
    seconds: float = 0
    template: asyncio.Task[Any] | None = None


class Watcher(Protocol):
    def running(self, job: Job) -> None:
        """Called before each cell."""

    def finished(self, job: Job) -> None: ...


class Batch:
    def __init__(
        self,
        targets: Sequence[Target],
        flags: Mapping[str, Any],
        jobs: int | None,
        language: Language | None,
        audit: str | None,
    ) -> None:
        """`language` replaces the one that each notebook names."""
        self._width = min(jobs or machine.cores(), len(targets))
        self._language = language
        self._checked_bytecode = False
        projects = [settings.find_project(target.path.parent) for target in targets]
        chosen = {project: settings.load(flags, project) for project in dict.fromkeys(projects)}
        defaults = self._defaults()
        self.jobs = [
            _job(target, project, chosen[project], defaults)
            for target, project in zip(targets, projects, strict=True)
        ]
        hooks = chosen[projects[0]].hooks  # a project cannot name any
        self._pool = AsyncPool(warm=0, max_sessions=self._width, hooks=hooks, audit=audit)
        self._tasks = Tasks()

    async def run(self, watcher: Watcher) -> None:
        """Each job records its own failure. Only what would fail them all is raised."""
        try:
            self._pool._launcher.check(self.jobs[0].policy)
            for wave in _waves(self.jobs):
                pending = await self._plan(wave, watcher)
                workers = (self._work(pending, watcher) for _ in range(self._width))
                await asyncio.gather(*map(self._tasks.start, workers))
        finally:
            self._tasks.cancel()
            await self._tasks.wait()
            await self._pool.close()

    def _defaults(self) -> dict[str, Any]:
        memory = max(1, machine.memory_mb() * 3 // 4 // self._width)
        threads = str(max(1, machine.cores() // self._width))
        ours = self._width > 1 and not any(name in os.environ for name in THREAD_COUNTS)
        env = dict.fromkeys(THREAD_COUNTS, threads) if ours else {}
        return {"timeout": CELL_TIMEOUT, "memory_mb": memory, "disk_mb": memory, "env": env}

    async def _plan(self, jobs: list[Job], watcher: Watcher) -> list[Job]:
        """Read each notebook, keeping only what it needs, and start the templates."""
        wanted: dict[object, dict[Job, frozenset[str]]] = {}
        started = False
        for job in jobs:
            try:
                notebook = notebook_file.read(job.target.source)
                job.language, notice = (
                    (self._language, None)
                    if self._language
                    else language_of(notebook, job.policy._in_image)
                )
                sources = [
                    cell["source"] for cell in notebook["cells"] if cell["cell_type"] == "code"
                ]
                job.declared = requirements.declared(sources, job.language.dialect)
            except InvalidRequest as error:
                job.error = error
                watcher.finished(job)
                continue
            job.notices += [notice] if notice else []
            job.policy = job.policy._with_declared(job.declared)
            cells = runnable(notebook)
            job.progress.total = len(cells)
            if not started:
                started = True
                self._start_template(job)
                await asyncio.sleep(0.001)  # it boots while the others are read
            if job.language is PYTHON:
                found = imports.preloadable(cell["source"] for _, cell in cells)
                wanted.setdefault((job.project, job.policy.packages), {})[job] = found
        for group in wanted.values():
            for job, stages in zip(group, preloads.plan(list(group.values())), strict=True):
                job.stages = stages
        pending = [job for job in jobs if not job.error]
        if self._width > 1:  # the heavy ones first, so that none is left to run alone at the end
            pending.sort(key=lambda job: (-len(job.stages), -job.progress.total))
        for job in pending:
            # The others' would stand idle for long.
            if (job.project, job.policy.packages) == (
                pending[0].project,
                pending[0].policy.packages,
            ):
                job.template = self._start_template(job)
        return pending

    def _start_template(self, job: Job) -> asyncio.Task[Any]:
        return self._tasks.start(
            self._pool._launcher.template(job.language, job.policy, Preload(job.stages))
        )

    async def _work(self, pending: list[Job], watcher: Watcher) -> None:
        while pending:
            job = pending[0]
            if self._width > 1:  # any whose template is up, rather than wait for one
                starting = {each.template for each in pending}
                if None not in starting and not any(task and task.done() for task in starting):
                    await asyncio.wait(filter(None, starting), return_when=asyncio.FIRST_COMPLETED)
                    continue
                job = next(each for each in pending if not each.template or each.template.done())
            pending.remove(job)
            began = time.perf_counter()
            try:
                await self._run_one(job, watcher)
            except (InvalidRequest, KernelStartError) as error:
                job.error = error
            job.seconds = time.perf_counter() - began
            watcher.finished(job)

    async def _run_one(self, job: Job, watcher: Watcher) -> None:
        notebook = notebook_file.read(job.target.source)
        preload = await preloads.usable(self._pool._launcher, job.policy, job.stages)
        session = await self._pool._open(job.language, job.policy, None, notebook_preload=preload)
        async with session:
            engine = session._engine
            engine.origin.notebook = job.target.shown
            job.declared.check_python(engine.kernel.language_info.get("version"))
            await run_cells(session, notebook, job.progress, lambda: watcher.running(job))
            job.denied = list(engine.denied)
        job.ran = True
        if job.language is PYTHON and not self._checked_bytecode:
            self._checked_bytecode = True
            template = await self._pool._launcher.template(PYTHON, job.policy, Preload())
            if template and (folder := template.report.uncompiled):
                command = f"python -m compileall -qj0 {shlex.quote(folder)}"
                job.notices.append(
                    f"starts slowly, as its packages have no bytecode; run {command}"
                )
        if save_as := job.target.save_as:
            notebook_file.write(notebook, save_as)


def _waves(jobs: list[Job]) -> list[list[Job]]:
    """A project inside another goes first, or the outer one's cells could make it a link."""
    projects = {job.project for job in jobs}
    depths = [len(projects & {*job.project.parents}) if job.project else 0 for job in jobs]
    return [
        [job for job, depth in zip(jobs, depths, strict=True) if depth == wave]
        for wave in sorted(set(depths), reverse=True)
    ]


def _job(
    target: Target, project: Path | None, chosen: settings.Settings, defaults: dict[str, Any]
) -> Job:
    if "cpus" in chosen.values:
        defaults = {**defaults, "env": {}}
    if project is None:
        job = Job(target, None, chosen.policy(**defaults))
        if job.policy.workdir is None:
            job.notices.append("is in the home folder itself, so it runs in a private folder")
    else:
        read_only = project in map(Path.resolve, chosen.values.get("read", ()))
        grants = {"read" if read_only else "write": [project], "workdir": target.path.parent}
        job = Job(target, project, chosen.policy(**defaults, **grants))
    check_paths(job.policy)
    if project:
        job.policy = _pinned(job.policy, project)
    return job


def _pinned(policy: Policy, project: Path) -> Policy:
    """Follow the links in the project now, before a cell can point them elsewhere."""

    def pin(paths: tuple[Path, ...]) -> list[Path]:
        passing = ([up.resolve() for up in path.parents] for path in paths)
        return [p.resolve() if project in ups else p for p, ups in zip(paths, passing, strict=True)]

    read, write = pin(policy.read), pin(policy.write)
    closed = [*read, project / ".git"]

    def adds_nothing(path: Path) -> bool:
        """Then it gets no mount of its own, which is what keeps a cell from replacing it."""
        reopens = any(path.is_relative_to(other) for other in closed)
        return project in write and project in path.parents and not reopens

    write = [path for path in write if not adds_nothing(path)]
    return policy.model_copy(update={"read": tuple(read), "write": tuple(write)})
