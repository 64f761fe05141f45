"""Runs many notebooks, several at a time."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

from .. import machine
from ..kernels.family import Preload
from ..tasks import Tasks
from . import planning, sweeps
from .conventions import Step
from .discovery import Target
from .executor import Executor
from .job import Job
from .notebook import Observer
from .options import Options


class Watcher:
    """A batch reports its progress to these methods. They do nothing unless overridden."""

    def planned(self, jobs: Sequence[Job]) -> None: ...

    def running(self, job: Job) -> None:
        """Called before each cell."""

    def finished(self, job: Job) -> None: ...


class _EachCell(Observer):
    def __init__(self, watcher: Watcher, job: Job) -> None:
        self._watcher, self._job = watcher, job

    def before_cell(self, step: Step) -> None:
        self._watcher.running(self._job)


class Batch:
    def __init__(self, targets: Sequence[Target], options: Options, watcher: Watcher) -> None:
        most = len(targets) * math.prod(map(len, options.matrix.values()))
        self._width = min(options.jobs or machine.cores(), most)
        self._targets, self._options, self._watcher = targets, options, watcher
        self.jobs: list[Job] = []
        hooks = options.chosen(None).hooks  # a project cannot name any
        self._executor = Executor(options, self._width, hooks)
        self._tasks = Tasks()
        self._workers: list[asyncio.Task[None]] = []
        self._sweeps: dict[Job, sweeps.Sweep] = {}
        self._stopped = False

    async def run(self) -> None:
        """Run every notebook. If cancelled, save the running ones as far as they got."""
        try:
            await self._plan()
            for wave in waves([job for job in self.jobs if not job.error]):
                await self._run_wave(wave)
        finally:
            self._stop()
            try:
                await asyncio.gather(*self._workers, return_exceptions=True)
            finally:
                self._tasks.cancel()
                await self._tasks.wait()
                for sweep in self._sweeps.values():
                    sweep.give_up()
                await self._executor.close()

    async def _plan(self) -> None:
        planner = planning.Planner(self._options, self._width)
        booting = bool(self._options.cache)  # with a cache, no kernel may be needed
        for target in self._targets:
            jobs = planner.jobs_for(target)
            if jobs and not self.jobs:
                self._executor.launcher.check(jobs[0].policy)
            self.jobs += jobs
            if not booting and jobs and not jobs[0].error:
                booting = True
                self._start_template(jobs[0])
                await asyncio.sleep(0.001)  # it boots while the others are read
        planner.check_names()
        self._watcher.planned(self.jobs)
        if self._options.share and not self._options.cache:
            self._sweeps = sweeps.find([job for job in self.jobs if not job.error])
        for job in self.jobs:
            self._executor.history.apply(job)
            if job.error:
                self._finished(job)

    async def _run_wave(self, jobs: list[Job]) -> None:
        """Run the jobs. Cached passes come last, as a running job could change their files."""
        while jobs and not self._stopped:
            cached, stale = [], []
            for job in jobs:
                (cached if await self._executor.is_cached(job) else stale).append(job)
            in_order = self._width == 1 or not stale
            pending, jobs = (jobs, []) if in_order else (stale, cached)
            self._prepare(stale)
            width = 1 if in_order else self._width
            if not in_order:
                pending.sort(key=lambda job: -job.expected_seconds)
            self._workers = [self._tasks.start(self._work(pending, width)) for _ in range(width)]
            done, _ = await asyncio.wait(self._workers, return_when=asyncio.FIRST_EXCEPTION)
            for worker in done:
                if not worker.cancelled():
                    worker.result()

    def _prepare(self, jobs: list[Job]) -> None:
        planning.choose_preloads(jobs, self._options)
        jobs = sorted(jobs, key=lambda job: -job.expected_seconds) if self._width > 1 else jobs
        for job in jobs:  # the templates of other projects would stand idle for long
            if (job.project, job.policy.packages) == (jobs[0].project, jobs[0].policy.packages):
                job.template = self._start_template(job)

    def _start_template(self, job: Job) -> asyncio.Task[Any]:
        launcher = self._executor.launcher
        return self._tasks.start(launcher.template(job.language, job.policy, Preload(job.stages)))

    async def _work(self, pending: list[Job], width: int) -> None:
        while pending and not self._stopped:
            if not (free := await self._free(pending)):
                continue
            job = free[0]
            if width > 1 and job.stages and not job.timed:  # take another while its template loads
                starting = {each.template for each in free}
                if None not in starting and not any(task and task.done() for task in starting):
                    await asyncio.wait(filter(None, starting), return_when=asyncio.FIRST_COMPLETED)
                    continue
                job = next(each for each in free if not each.template or each.template.done())
            pending.remove(job)
            if sweep := self._sweeps.get(job):
                sweep.claim(job)
            try:
                observer = _EachCell(self._watcher, job)
                await self._executor.run(job, observer, alone=width == 1, sweep=sweep)
            finally:
                if job.status != "not_run":
                    self._finished(job)

    async def _free(self, pending: list[Job]) -> list[Job]:
        """The jobs that need not wait for a sweep's leader. If all must, wait and return [].

        The jobs of a sweep that has its snapshot come first, since finishing it frees memory.
        """
        if not self._sweeps:
            return pending
        of = self._sweeps.get
        free = [job for job in pending if not (sweep := of(job)) or sweep.decided.is_set()]
        if not free:
            waits = {self._tasks.start(each.decided.wait()) for each in {*map(of, pending)} if each}
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        return [job for job in free if (sweep := of(job)) and sweep.is_ready] or free

    def _finished(self, job: Job) -> None:
        self._watcher.finished(job)
        if self._options.fail_fast and job.has_failed:
            self._stop()

    def _stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            for worker in self._workers:
                if worker is not asyncio.current_task():
                    worker.cancel()


def waves(jobs: list[Job]) -> list[list[Job]]:
    """Group the jobs into waves, which run one after the other.

    A project inside another goes first, or the outer one's cells could turn it into a link.
    """
    projects = {job.project for job in jobs}
    depths = [len(projects & {*job.project.parents}) if job.project else 0 for job in jobs]
    return [
        [job for job, depth in zip(jobs, depths, strict=True) if depth == wave]
        for wave in sorted(set(depths), reverse=True)
    ]
