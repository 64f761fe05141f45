"""`kpool run --scheduler`: plans a run here, has workers do it, and saves what they bring back."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from pathlib import Path

from .. import safe_files, settings
from ..audit import AuditFile
from ..errors import InvalidRequest
from ..kernels.packages import cache_folder
from ..runner import planning, sweeps
from ..runner.batch import Watcher
from ..runner.discovery import Target
from ..runner.durations import History
from ..runner.ignoring import Excluded
from ..runner.job import Job
from ..runner.options import Options
from ..tasks import Tasks, in_thread
from . import parcels
from .client import PATIENCE, Cluster, Lost, connected
from .homes import Home
from .notebooks import Done, Order, Work


class ClusterBatch:
    def __init__(
        self,
        targets: Sequence[Target],
        options: Options,
        watcher: Watcher,
        scheduler: str,
        exclude: Sequence[str],
    ) -> None:
        if options.cache:
            raise InvalidRequest(
                "the cache knows only this machine; leave out --cache, or --scheduler"
            )
        self._targets, self._options, self._watcher = targets, options, watcher
        self._scheduler, self._excluded = scheduler, Excluded(exclude)
        self.jobs: list[Job] = []
        self._places: list[Path] = []
        self._history, self._began = History(cache_folder()), time.perf_counter()
        self._stamps: dict[Path, object] = {}
        self._audit: AuditFile | None = None
        self._homes: list[Home] = []
        self._ended, self._last = 0, None
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """If cancelled, it saves the running notebooks as far as they got."""
        options, jobs = self._options, self._plan()
        if not jobs:
            return
        self._places = [*dict.fromkeys(job.project or job.target.path for job in jobs)]
        sent = [await in_thread(self._parcel, place, jobs) for place in self._places]
        theirs = dataclasses.replace(options, coverage=None, flags={}, language=None)
        hooks = options.chosen(None).hooks
        work = Work(
            [*map(_to_send, self.jobs)], self._places, theirs, hooks, bool(options.coverage)
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self._history.save)
            if options.audit:
                self._audit = stack.enter_context(contextlib.closing(AuditFile(options.audit)))
            has_secrets = bool(options.secrets) or any(job.chosen.values.get("env") for job in jobs)
            async with connected(self._scheduler, sent, work, has_secrets) as cluster:
                del sent
                await self._hand_out(cluster, self._orders(jobs))

    def _plan(self) -> list[Job]:
        planner = planning.Planner(self._options, 1)
        self.jobs = [job for target in self._targets for job in planner.jobs_for(target)]
        planner.check_names()
        self._watcher.planned(self.jobs)
        for job in self.jobs:
            self._history.apply(job)
            self._stamps[job.target.source] = planning.stamp(job.target.source)
            if job.error:
                self._finished(job)
        jobs = [] if self._stopping.is_set() else [job for job in self.jobs if not job.error]
        planning.choose_preloads(jobs, self._options)
        return jobs

    def _parcel(self, place: Path, jobs: list[Job]) -> tuple[str, bytes]:
        """A notebook that has no project goes alone."""
        results = {job.target.save_as for job in self.jobs} - self._stamps.keys()

        def left_out(path: Path) -> bool:
            shown = path.relative_to(Path.cwd()) if Path.cwd() in path.parents else None
            is_excluded = (
                shown and path.suffix != ".ipynb" and self._excluded.covers(shown, path.is_dir())
            )
            return path in results or bool(is_excluded)

        def is_missed(target: Target) -> bool:
            """By the walk of the project, so that it has to be added."""
            return not target.source.is_relative_to(place) or left_out(target.path.parent)

        own = [job.target for job in jobs if (job.project or job.target.path) == place]
        in_place = {each.source for each in self._targets if each.save_as == each.source}
        if not place.is_dir():
            self._homes.append(Home(place, None, in_place))
            top, extra = place.parent, {place.name: own[0].source}
            return top.name or "project", parcels.pack(top, lambda _: True, extra)
        self._homes.append(Home(place, parcels.stamps(place, left_out), in_place))
        missed = filter(is_missed, own)
        extra = {each.path.relative_to(place).as_posix(): each.source for each in missed}
        return place.name or "project", parcels.pack(place, left_out, extra)

    def _orders(self, jobs: list[Job]) -> list[list[Job]]:
        """The longest first. The combinations that share their first cells stay together."""
        shared = sweeps.find(jobs) if self._options.share else {}
        groups: dict[object, list[Job]] = {}
        for job in jobs:
            groups.setdefault(shared.get(job, job), []).append(job)
        orders = [*groups.values()]
        if self._options.jobs != 1:
            orders.sort(key=lambda order: -sum(job.expected_seconds for job in order))
        return orders

    async def _hand_out(self, cluster: Cluster, orders: list[list[Job]]) -> None:
        numbers, tasks = {job: index for index, job in enumerate(self.jobs)}, Tasks()
        waiting = [*enumerate(orders)][::-1]

        async def work() -> None:
            while waiting and not self._stopping.is_set():
                rank, jobs = waiting.pop()
                await self._perform(cluster, jobs, [numbers[each] for each in jobs], -rank)

        lines = [
            tasks.start(work()) for _ in range(min(self._options.jobs or len(orders), len(orders)))
        ]
        ending = tasks.start(self._stopping.wait())
        whole = tasks.start(asyncio.wait(lines, return_when=asyncio.FIRST_EXCEPTION))
        try:
            await asyncio.wait([whole, ending], return_when=asyncio.FIRST_COMPLETED)
            for each in (line for line in lines if line.done()):
                each.result()
        finally:
            self._stopping.set()
            try:
                if not all(each.done() for each in lines):
                    await cluster.stop()
                    await asyncio.wait(lines, timeout=PATIENCE)
            finally:
                tasks.cancel()
                await tasks.wait()

    async def _perform(
        self, cluster: Cluster, jobs: list[Job], numbers: list[int], rank: int
    ) -> None:
        """With `-j 1`, each notebook finds the files of those before it, on whichever worker."""
        in_order = self._options.jobs == 1
        order = Order(numbers, self._ended if in_order else None)
        try:
            worker, done = await cluster.call(order, rank, self._last)
            if done is None:
                order = dataclasses.replace(order, files=[each.so_far() for each in self._homes])
                worker, done = await cluster.call(order, rank, worker)
        except Lost as error:
            for job in jobs:
                job.error = error
                self._finished(job)
            return
        self._ended, self._last = self._ended + 1, worker if in_order else None
        self._take(jobs, worker, done)

    def _take(self, jobs: list[Job], worker: str, done: Done) -> None:
        notices = []
        lost = [f"{name} stayed on its worker, as a link or too large" for name in done.left]
        for home, files in zip(self._homes, done.files, strict=True):
            replaced, failed = home.take(files, worker, done.turn)
            notices += [f"replaced {name}, which another worker had written" for name in replaced]
            lost += failed
        notices = [] if self._options.jobs == 1 else notices[:3]
        if self._audit:
            self._audit.append(done.audit)
        if self._options.coverage:
            self._options.coverage.add(done.arcs)
        now = time.perf_counter() - self._began
        for job, outcome, end, data in zip(
            jobs, done.outcomes, done.ends, done.notebooks, strict=True
        ):
            vars(job).update(outcome)
            job.start = max(now - end - job.seconds, 0)
            job.notices += self._options.secrets.mask(notices) if job is jobs[-1] else ()
            if data is not None:
                self._save(job, data)
            if lost and job is jobs[-1]:
                job.error = job.error or InvalidRequest(
                    self._options.secrets.mask("; ".join(lost[:3]))
                )
            if job.status != "not_run":
                self._history.note(job)
                self._finished(job)

    def _save(self, job: Job, data: bytes) -> None:
        path = job.target.save_as
        assert path
        try:
            if path == job.target.source and planning.stamp(path) != self._stamps[path]:
                raise OSError(0, "it was edited while it ran, and is left as it is; run it again")
            safe_files.replace(path, data)
        except OSError as error:
            job.error = InvalidRequest(f"cannot save {path}: {error.strerror}")

    def _finished(self, job: Job) -> None:
        self._watcher.finished(job)
        if self._options.fail_fast and job.has_failed:
            self._stopping.set()


def _to_send(job: Job) -> Job:
    """With this host's values of the variables that it names, and not its active environment."""
    values = dict(job.chosen.values)
    named = {name: None for name in ("TZ",) if name in os.environ} | values.get("env", {})
    for name in (each for each, value in named.items() if value is None and each not in os.environ):
        raise InvalidRequest(f"{name} is not set here; set it, or write --env {name}=VALUE")
    values["env"] = {name: os.environ[name] if v is None else v for name, v in named.items()}
    if job.chosen.python_is_active:
        del values["python"]
    return job.fresh(chosen=settings.Settings(values, job.chosen.hooks))
