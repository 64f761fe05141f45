"""`--watch`: runs notebooks again whenever they, or the files that they read, are saved.

Events only say when to look. What has changed is found by comparing the files with what the cells
saw of them, so a lost event costs a second, and a notebook's own writes start no run.
"""

import asyncio
import contextlib
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import watchfiles

from ..errors import InvalidRequest
from ..formats import safe_files
from ..session.session import AsyncSession
from ..tasks import Tasks, in_thread
from . import planning
from .batch import Watcher
from .discovery import Target
from .executor import Executor
from .job import Job
from .notebook import Observer
from .observations import Mark, Observation, mark, names_in
from .options import Options
from .resuming import Place, Resumer, Resumption, keys_of

MAX_LIVE = 4  # notebooks whose states are kept
_QUIET_MS, _LONGEST_SAVE_MS, _LOOK_EVERY_MS = 10, 200, 1000
_MAX_RESTARTS = 3  # in a row for one file, which another program may never stop writing
_CODE = (".py", ".sh", ".sql", ".js", ".ts")  # a person saves these, so they always count
_MAX_FOLDERS = 1000


class Viewer(Watcher):
    """What a watch reports, beyond what a batch does."""

    def resumed(self, job: Job, resumption: Resumption) -> None: ...

    def observer(self, job: Job) -> Observer:
        """What follows the cells of one run."""
        return Observer()

    def say(self, target: Target, line: str) -> None: ...

    def idle(self, jobs: Sequence[Job]) -> None:
        """Called with the latest job of each notebook, when no run is left to do."""


@dataclass(eq=False)
class _Watched:
    target: Target
    job: Job | None = None
    session: AsyncSession | None = None
    resumer: Resumer | None = None
    stamp: object = ()
    """The status of the notebook's file when it was last read."""
    keys: list[str] = field(default_factory=list)
    settled: dict[str, Mark] = field(default_factory=dict)
    """The status after the last run of each file that a notebook wrote."""
    told: dict[str, object] = field(default_factory=dict)
    """The changes that have started a run, so that none starts a second while it lasts."""
    is_superseded: bool = False

    @property
    def observations(self) -> list[Observation]:
        return self.resumer.observations if self.resumer else []

    @property
    def was_saved(self) -> bool:
        return planning.stamp(self.target.source) != self.stamp


class Watch:
    def __init__(
        self, targets: Sequence[Target], options: Options, viewer: Viewer, reports: Iterable[Path]
    ) -> None:
        """The viewer writes the `reports`, which therefore start no run."""
        self._options, self._viewer = options, viewer
        self._planner = planning.Planner(options, 1)  # it reads the settings and the grants once
        self._executor = Executor(options, MAX_LIVE, options.chosen(None).hooks)
        self._all = [*map(_Watched, targets)]
        self._live: list[_Watched] = []
        saved = (*reports, *(each.save_as for each in targets if each.save_as))
        self._ours = {str(each) for path in saved for each in (path, *path.parents)}
        self._tasks, self._woken, self._has_events = Tasks(), asyncio.Event(), False
        self._folders: set[str] = set()
        self._stop_listening = asyncio.Event()

    async def run(self) -> None:
        """Run the notebooks one at a time, and go on until cancelled."""
        try:
            jobs = [job for each in self._all for job in self._planner.jobs_for(each.target)]
            self._planner.check_names()
            self._executor.launcher.check(jobs[0].policy)
            self._viewer.planned(jobs)
            for folder in {job.target.save_as.parent for job in jobs if job.target.save_as}:
                with contextlib.suppress(OSError):  # now, or a cell that lists it would be stale
                    safe_files.make_folder(folder)
            while True:
                self._listen()
                self._woken.clear()
                if not await self._round():
                    await self._woken.wait()
        finally:
            self._stop_listening.set()
            await self._tasks.wait()
            await self._executor.close()

    async def _round(self) -> bool:
        """Run each notebook that a change affects, once. Returns whether there was any."""
        ran: list[_Watched] = []
        before = self._jobs
        while found := await self._next(but=ran):
            ran.append(found)
            restarts: list[str] = []
            while cause := await self._run(found, restarts):
                restarts.append(cause)
        if ran:
            written = _written(each for one in ran for each in one.observations)
            for each in ran:
                each.settled = {path: mark(path) for path in written}
                each.told = {path: was for path, was in each.told.items() if _now(path) == was}
        if self._jobs != before:
            self._viewer.idle(self._jobs)
        return bool(ran)

    @property
    def _jobs(self) -> list[Job]:
        return [each.job for each in self._all if each.job]

    async def _next(self, but: Collection[_Watched]) -> _Watched | None:
        waiting = [each for each in self._all if each not in but]
        for each in sorted(waiting, key=lambda each: not each.was_saved):
            if each.was_saved or await self._change(each, each.observations):
                return each
        return None

    async def _run(self, watched: _Watched, restarts: list[str]) -> str | None:
        """Run a notebook. If a save cuts that short, return the path that was saved."""
        watched.stamp, watched.is_superseded = planning.stamp(watched.target.source), False
        try:
            [job] = self._planner.jobs_for(watched.target)
            if job.error:
                raise job.error
        except InvalidRequest as error:
            self._viewer.say(watched.target, f"{error}. Waiting for the next save")
            return None
        watched.settled, cause = {}, None
        task = asyncio.create_task(self._resume(watched, job))
        task.add_done_callback(lambda _: self._woken.set())
        try:
            while not task.done():
                await self._woken.wait()
                self._woken.clear()
                if not (task.done() or cause) and (cause := await self._upset(watched, restarts)):
                    watched.is_superseded = True
                    task.cancel()
        finally:
            task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            return cause or str(watched.target.source)
        task.result()
        if job.target.save_as == job.target.source and not job.error:
            watched.stamp = planning.stamp(job.target.source)
        if not job.has_failed and any(each.is_blind for each in watched.observations):
            job.notices.append("may have read files that cannot be watched; save it to run again")
        watched.job = job
        self._viewer.finished(job)
        return None

    async def _resume(self, watched: _Watched, job: Job) -> None:
        with self._executor.recording(job):
            await self._run_cells(watched, job)

    async def _run_cells(self, watched: _Watched, job: Job) -> None:
        plan, was_run = planning.load(job, self._options), bool(watched.resumer)
        watched.stamp, watched.keys = plan.stamp, keys_of(plan, self._options.rules)
        session, is_new = await self._session(watched, job)
        if is_new or not watched.resumer:
            watched.resumer = session._context.resumer = Resumer(session._state)
        resumer, rules = watched.resumer, self._options.rules
        try:
            async with resumer.resumed(session, plan, rules, job.caller, Place()) as resumed:
                if is_new and was_run:
                    resumed.reason = "it needed a new session"
                self._viewer.resumed(job, resumed)
                how = self._viewer.observer(job), resumed.head, resumer.after_cell
                await self._executor.run_cells(job, plan, resumed.session, *how, saves_early=True)
        finally:
            if job.ran and not (watched.is_superseded or job.progress.interrupted):
                self._executor.forget(watched.job or job)
                self._executor.keep(job, plan)

    async def _session(self, watched: _Watched, job: Job) -> tuple[AsyncSession, bool]:
        """The notebook's session, and whether it is new."""
        self._live = [*(each for each in self._live if each is not watched), watched]
        if old := watched.session:
            main = old._state.main
            is_same = (main.language, old.policy) == (job.language, job.policy)
            if is_same and not old.closed and main.kernel.supervisor.basis.is_current:
                return old, False
            await old.close()
        if len(self._live) > MAX_LIVE and (oldest := self._live.pop(0).session):
            await oldest.close()
        watched.session = (await self._executor.open(job))[0]
        return watched.session, True

    # What has changed.

    async def _upset(self, watched: _Watched, restarts: list[str]) -> str | None:
        """The path of a save that makes what the present run has done useless."""
        if not (resumer := watched.resumer):
            return None
        has_events, self._has_events = self._has_events, False
        source = str(watched.target.source)
        if not (has_events or watched.was_saved or self._changes(watched, resumer.observations)):
            return None
        used = await resumer.so_far()
        if watched.was_saved and source not in _written(used):
            with contextlib.suppress(InvalidRequest):  # it is half written
                [job] = self._planner.jobs_for(watched.target)
                keys = keys_of(planning.load(job, self._options), self._options.rules)
                if keys[: len(used)] != watched.keys[: len(used)]:
                    return source
                resumer.stop_early = keys != watched.keys
        is_restless = len(restarts) >= _MAX_RESTARTS and restarts[-1] != source
        return await self._change(watched, used, _CODE if is_restless else ("",))

    async def _change(
        self, watched: _Watched, used: Sequence[Observation], endings: tuple[str, ...] = ("",)
    ) -> str | None:
        changes = await in_thread(self._changes, watched, used)
        found = {path: now for path, now in changes.items() if path.endswith(endings)}
        watched.told |= found
        return next(iter(found), None)

    def _changes(self, watched: _Watched, used: Sequence[Observation]) -> dict[str, object]:
        written = _written(used) | watched.settled.keys() | self._ours
        found = _differences(used, written, watched.settled)
        return {path: now for path, now in found if watched.told.get(path, ()) != now}

    def _listen(self) -> None:
        """Have events come from the folders of the notebooks, and of the files that they read."""
        folders = {str(each.target.source.parent) for each in self._all}
        for used in (used for each in self._all for used in each.observations):
            folders.update(used.folders)
        folders = {*filter(os.path.isdir, sorted(folders, key=len)[:_MAX_FOLDERS])}
        if folders != self._folders:
            self._stop_listening.set()
            self._folders, self._stop_listening = folders, asyncio.Event()
            self._tasks.start(self._hear(folders, self._stop_listening))

    async def _hear(self, folders: set[str], stop: asyncio.Event) -> None:
        with contextlib.suppress(OSError):  # a folder has gone, or Linux has no watch left
            async for events in watchfiles.awatch(
                *folders,
                watch_filter=None,
                debounce=_LONGEST_SAVE_MS,
                step=_QUIET_MS,
                stop_event=stop,
                rust_timeout=_LOOK_EVERY_MS,
                yield_on_timeout=True,
                recursive=False,
            ):
                self._has_events |= bool(events)
                self._woken.set()
        while not stop.is_set():
            self._woken.set()
            await asyncio.sleep(_LOOK_EVERY_MS / 1000)


def _written(used: Iterable[Observation]) -> set[str]:
    return {path for each in used for path in each.written}


def _now(path: str) -> object:
    """How a path of `_differences` is now."""
    return names_in(path) if path.endswith("/") else mark(path)


def _differences(
    used: Iterable[Observation], written: set[str], settled: dict[str, Mark]
) -> Iterator[tuple[str, object]]:
    """Each path that someone else has changed since a cell saw it, and how it is now."""
    for each in used:
        for path, was in each.looks.items():
            is_being_written = path in written and path not in settled
            if not is_being_written and (now := mark(path)) != settled.get(path, was):
                yield path, now
        for folder, (names, were_seen) in each.listed.items():
            now = names_in(folder)
            if any(f"{folder}/{name}" not in written for name in names ^ now) or not (
                were_seen or folder in map(posixpath.dirname, written)
            ):
                yield f"{folder}/", now
