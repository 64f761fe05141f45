"""`kpool run --scheduler`: plans a run here, has workers do it, and saves what they bring back."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InvalidRequest
from ..formats import safe_files
from ..local_run import withheld
from ..local_run.caller import all_copies
from ..machine import cache_folder
from ..project import settings
from ..project.files import PathPatterns
from ..project.projects import FOR_RESULTS
from ..runner import planning, sweeps
from ..runner.batch import Watcher, waves
from ..runner.discovery import Target
from ..runner.job import Job, Problem
from ..runner.options import Options
from ..runner.planning import History
from ..sandboxes import protected
from ..session.audit import AuditFile
from ..tasks import Tasks, in_thread
from . import WorkerLost, shipping
from .connection import PATIENCE, Cluster, connected
from .notebooks import Done, Order, Work
from .shipping import LocalProject, Sender

_MOST_NAMED = 3
_APART = "give each run a file of its own, or use -j 1, which runs them in order"
_WITHHELD = (
    "could not open the files that --exclude names; to use the workers' own, keep them at the "
    "same path there and grant them with --read"
)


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
                "--cache works only on this machine; leave out --cache or --scheduler"
            )
        self._targets, self._options, self._watcher = targets, options, watcher
        self._scheduler, self._excluded = scheduler, PathPatterns(exclude)
        self.jobs: list[Job] = []
        self._numbers: dict[Job, int] = {}
        self._places: list[Path] = []
        self._history, self._began = History(cache_folder()), time.perf_counter()
        self._stamps: dict[Path, object] = {}
        self._audit: AuditFile | None = None
        self._projects: list[LocalProject] = []
        self._withheld: set[Path] = set()
        self._outside: dict[Path, int | None] = {}
        """The paths that cells may change and that were not sent, and when each last changed."""
        self._last: str | None = None
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """Run the notebooks. If this is cancelled, those running are saved as far as they got."""
        options, jobs = self._options, self._plan()
        if not jobs:
            return
        places = dict.fromkeys(job.project or job.target.path for job in jobs)
        self._places = [each for each in places if places.keys().isdisjoint(each.parents)]
        sent = [await in_thread(self._archive, place, jobs) for place in self._places]
        self._outside = {path: shipping.changed_at(path) for path in self._unsent_writable(jobs)}
        theirs = dataclasses.replace(options, coverage=None, flags={}, language=None)
        hooks, covers = options.chosen(None).hooks, bool(options.coverage)
        about = theirs, hooks, covers, [*self._outside], all_copies()
        work = Work([*map(_to_send, self.jobs)], self._places, *about)
        with contextlib.ExitStack() as stack:
            stack.callback(self._history.save)
            if options.audit:
                self._audit = stack.enter_context(contextlib.closing(AuditFile(options.audit)))
            has_secrets = bool(options.secrets) or any(job.chosen.values.get("env") for job in jobs)
            async with connected(self._scheduler, sent, work, has_secrets) as cluster:
                del sent
                for stage, orders in enumerate(self._stages(jobs)):
                    if not self._stopping.is_set():
                        await self._hand_out(cluster, stage, orders)

    def _plan(self) -> list[Job]:
        planner = planning.Planner(self._options, 1)
        self.jobs = [job for target in self._targets for job in planner.jobs_for(target)]
        planner.check_names()
        self._numbers = {job: index for index, job in enumerate(self.jobs)}
        self._watcher.planned(self.jobs)
        for job in self.jobs:
            job.copies = job.caller.copies  # by its path here, wherever it runs
            self._history.apply(job)
            self._stamps[job.target.source] = planning.stamp(job.target.source)
            if job.error:
                self._finished(job)
        jobs = [] if self._stopping.is_set() else [job for job in self.jobs if not job.error]
        planning.choose_preloads(jobs, self._options)
        return jobs

    def _archive(self, place: Path, jobs: list[Job]) -> tuple[str, bytes]:
        """The name and the archive of a project, or of a notebook that has none."""
        own = [job for job in jobs if (job.project or job.target.path).is_relative_to(place)]
        granted = {path for job in own for path in (*job.policy.read, *job.policy.write)}
        saved = [job.target.save_as for job in self.jobs if job.target.save_as]
        if not place.is_dir():
            self._projects.append(LocalProject(place, None, ()))
            top, extra = place.parent, {place.name: own[0].target.source}
            return top.name or "project", shipping.pack(top, lambda _: True, extra)

        def left_out(path: Path) -> bool:
            """Whether the path is granted and excluded, so that the workers use their own."""
            is_granted = any(place in up.parents for up in granted & {path, *path.parents})
            return is_granted and self._is_excluded(path)

        def is_withheld(path: Path) -> bool:
            self._withheld.update([path] * self._is_excluded(path))
            return path in self._withheld

        def is_missed(target: Target) -> bool:
            """Whether the walk of the project misses the notebook, so that it has to be added."""
            return not target.source.is_relative_to(place) or self._is_excluded(target.path.parent)

        known = shipping.stamps(
            place, lambda path: (path.is_file() and self._is_excluded(path)) or left_out(path)
        )
        folders = {job.target.path.parent for job in own}
        closed = {path: True for each in folders for path in protected.within(place, each)}
        closed |= {path: False for job in own for path in job.policy.write}
        self._projects.append(LocalProject(place, known, saved, closed))
        missed = filter(is_missed, (job.target for job in own))
        extra = {each.path.relative_to(place).as_posix(): each.source for each in missed}
        return place.name or "project", shipping.pack(place, left_out, extra, is_withheld)

    def _is_excluded(self, path: Path) -> bool:
        """Whether --exclude keeps a file here. A pattern for notebooks only stops their running."""
        path = path.parent if path.suffix == ".ipynb" else path
        shown = path.relative_to(Path.cwd()) if Path.cwd() in path.parents else None
        return bool(shown and self._excluded.covers(shown, path.is_dir()))

    def _unsent_writable(self, jobs: list[Job]) -> list[Path]:
        paths = {p.resolve() for job in jobs for p in (*job.policy.write, job.policy.workdir) if p}
        named = {p.resolve() for job in jobs for p in job.chosen.values.get("write", ())}
        outside = {path for path in paths if not any(map(path.is_relative_to, self._places))}
        return sorted(outside | {*filter(self._is_excluded, named)})

    def _stages(self, jobs: list[Job]) -> list[list[list[Job]]]:
        """Each stage has orders that may run at once, and sees the files of the earlier stages."""
        stages = [self._orders(wave) for wave in waves(jobs)]
        return [[e] for stage in stages for e in stage] if self._options.jobs == 1 else stages

    def _orders(self, jobs: list[Job]) -> list[list[Job]]:
        """Group jobs into orders, longest first. Jobs that share their first cells go together."""
        shared = sweeps.find(jobs) if self._options.share else {}
        groups: dict[object, list[Job]] = {}
        for job in jobs:
            groups.setdefault(shared.get(job, job), []).append(job)
        orders = [*groups.values()]
        if self._options.jobs != 1:
            orders.sort(key=lambda order: -sum(job.expected_seconds for job in order))
        return orders

    async def _hand_out(self, cluster: Cluster, stage: int, orders: list[list[Job]]) -> None:
        waiting, tasks = [*enumerate(orders)][::-1], Tasks()

        async def work() -> None:
            while waiting and not self._stopping.is_set():
                rank, jobs = waiting.pop()
                order = Order([self._numbers[each] for each in jobs], stage, len(orders) == 1)
                await self._perform(cluster, jobs, order, -rank)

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
            try:
                if not all(each.done() for each in lines):
                    self._stopping.set()
                    await cluster.stop()
                    await asyncio.wait(lines, timeout=PATIENCE)
            finally:
                tasks.cancel()
                await tasks.wait()

    async def _perform(self, cluster: Cluster, jobs: list[Job], order: Order, rank: int) -> None:
        """Run an order. A worker that ran the last stage alone is preferred, as it has
        the files.
        """
        try:
            worker, done = await cluster.call(order, rank, self._last if order.alone else None)
            if done is None:
                order = dataclasses.replace(order, files=[each.so_far() for each in self._projects])
                worker, done = await cluster.call(order, rank, worker)
        except WorkerLost as error:
            for job in jobs:
                job.error = error
                self._finished(job)
            return
        self._last = worker if order.alone else None
        self._take(jobs, Sender(jobs[-1].name, worker, done.turn, order.stage), done)

    def _take(self, jobs: list[Job], sender: Sender, done: Done) -> None:
        clashes, unsaved = [], [*done.unsaved, *self._on_another_disk(done)]
        for project, files in zip(self._projects, done.files, strict=True):
            taken = project.take(files, sender)
            clashes += taken.clashes
            unsaved += taken.unsaved
        if done.copies:
            with contextlib.suppress(OSError):
                all_copies().mkdir(0o700, parents=True, exist_ok=True)
            refused = shipping.write(all_copies(), done.copies)
            unsaved += [f"{all_copies() / name} cannot be saved here" for name in refused]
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
            if not job.progress.failures:
                self._fail_for_what_is_here(job)
            job.notices += [_WITHHELD] * bool(self._withheld and job.progress.failures)
            if data is not None:
                self._save(job, data)
            if clashes and job is jobs[-1]:
                job.progress.failures.append(Problem("clash", f"{self._some(clashes)}; {_APART}"))
            if unsaved and job is jobs[-1]:
                job.error = job.error or InvalidRequest(self._some(unsaved))
            if job.status != "not_run":
                self._history.note(job)
                self._finished(job)

    def _fail_for_what_is_here(self, job: Job) -> None:
        """Fail a job that looked for a path which its worker lacks but this machine may have."""
        for denial in withheld.among(job.progress.lookups, job.caller, job.policy):
            said = f"Withheld: {denial.sentence} It must also be at that path on the workers."
            job.progress.failures.append(Problem("error", self._options.secrets.mask(said)))
            job.denied += denial.flags
            break

    def _on_another_disk(self, done: Done) -> Iterator[str]:
        """A sentence for each writable path that is not on a disk which the worker shares.

        On a shared disk, the worker saw each path as it was here at some moment of the run.
        """
        for (path, before), seen in zip(self._outside.items(), done.outside, strict=True):
            if before and seen and not before <= seen <= (shipping.changed_at(path) or seen):
                yield (
                    f"its worker has a {path} of its own, so what it wrote there is not here; "
                    "write in the project, or on a disk that the workers share with this machine"
                )

    def _some(self, sentences: list[str]) -> str:
        more = len(sentences) - _MOST_NAMED
        text = "; ".join(sentences[:_MOST_NAMED]) + f"; and the same for {more:,} more" * (more > 0)
        return self._options.secrets.mask(text)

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


def _locale(job: Job) -> dict[str, str | None]:
    """`CI`, and what sets the time zone, the order of text and the form of numbers here."""
    named: dict[str, str | None] = dict.fromkeys(
        {"CI", "TZ", *FOR_RESULTS}.intersection(os.environ)
    )
    if job.policy.in_image:
        return named
    zone = os.path.realpath("/etc/localtime").partition("/zoneinfo/")[2]
    ours = (name for name in os.environ if name in ("LANG", "LANGUAGE") or name.startswith("LC_"))
    return {"LANG": "C.UTF-8", **({"TZ": zone} if zone else {}), **named, **dict.fromkeys(ours)}


def _to_send(job: Job) -> Job:
    """The job with this host's values of the variables that it names, and no active Python."""
    values = dict(job.chosen.values)
    named = {name: text for name, text in _locale(job).items() if name not in job.policy.unset}
    named |= values.get("env", {})
    values["unset"] = [*job.policy.unset, *({"CI", "LANGUAGE", "LC_ALL"} - named.keys())]
    for name in (each for each, value in named.items() if value is None and each not in os.environ):
        raise InvalidRequest(f"{name} is not set here; set it, or write --env {name}=VALUE")
    values["env"] = {name: os.environ[name] if v is None else v for name, v in named.items()}
    if job.chosen.python_is_active:
        del values["python"]
    return job.fresh(chosen=settings.Settings(values, job.chosen.hooks))
