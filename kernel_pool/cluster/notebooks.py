"""Runs notebooks on a worker, in its copy of their projects."""

import asyncio
import dataclasses
import itertools
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import projects, safe_files, settings
from ..errors import InvalidRequest
from ..kernels import languages
from ..runner import planning, sweeps
from ..runner.executor import Executor
from ..runner.job import Job
from ..runner.notebook import Observer
from ..runner.options import Options
from ..tasks import Tasks, in_thread
from . import parcels
from .parcels import Changes, Files

OUTCOME = ("denied", "notices", "progress", "plots", "error", "ran", "sandbox", "seconds", "setup")
"""The fields of a job that its run sets."""


@dataclass(frozen=True)
class Work:
    """A whole run. `places` are the folders that the parcels came from."""

    jobs: list[Job]
    places: list[Path]
    options: Options
    hooks: list[str]
    coverage: bool

    def __call__(self, tops: list[Path], width: int) -> "Runner":
        return Runner(self, tops, width)


@dataclass(frozen=True)
class Order:
    jobs: list[int]
    """They run one after another, and share cells if they are a sweep's."""
    after: int | None = None
    """In a run that keeps its order, how many orders have ended."""
    files: list[Files] | None = field(default=None, repr=False)
    """All that those have written, for a worker that has not seen them."""


@dataclass
class Done:
    outcomes: list[dict[str, Any]]
    ends: list[float]
    """For each job, the seconds from its end to that of the order."""
    notebooks: list[bytes | None]
    turn: int
    """Of two answers from one worker, the later has the newer files."""
    files: list[Files]
    left: list[str]
    audit: bytes
    arcs: dict[Path, Any]


class Runner:
    def __init__(self, work: Work, tops: list[Path], width: int) -> None:
        self._work, self._tops, self._width = work, tops, width
        self._folder = tops[0].parent.parent
        self._audit = self._folder / "audit" if work.options.audit else None
        homeward = [  # outputs are compared here, with those that were saved at home
            (re.compile(re.escape(str(top))), place.as_posix().replace("\\", "\\\\"))
            for top, place in zip(tops, work.places, strict=True)
        ]
        rules = work.options.rules
        self._options = dataclasses.replace(
            work.options,
            audit=self._audit and str(self._audit),
            rules=dataclasses.replace(rules, sanitizers=[*homeward, *rules.sanitizers]),
        )
        if work.coverage:
            from ..runner.coverage_data import Arcs

            self._options = dataclasses.replace(self._options, coverage=Arcs())
        self._executor = Executor(self._options, width, work.hooks)
        self._running, self._looking, self._turns = Tasks(), asyncio.Lock(), itertools.count()
        self._is_stopped, self._seen, self._audited = False, 0, 0
        for top in tops:  # by this it is a project, and is kept from being made one of the host's
            (top / ".git").mkdir(exist_ok=True)
        for top, place in zip(tops, work.places, strict=True):
            chosen = (job.chosen.values for job in work.jobs if job.project == place)
            values = next(chosen, {})  # the same for all of a project
            _link_unsent([*values.get("read", ()), *values.get("write", ())], place, top)
        self._changes = [Changes(each) for each in tops]

    async def handle(self, order: Order) -> Done | None:
        """None if it must be sent again, with the files."""
        if order.after not in (None, self._seen):
            if order.files is None:
                return None
            for top, files, changes in zip(self._tops, order.files, self._changes, strict=True):
                parcels.write(top, files)
                changes.take()
        self._seen = (order.after or 0) + 1
        jobs, ends = [self._moved(each) for each in order.jobs], []
        if not self._is_stopped:
            running = self._running.start(self._run(jobs, ends))
            await asyncio.wait([running])
            if not running.cancelled():
                running.result()
        async with self._looking:
            ends += [time.monotonic()] * (len(jobs) - len(ends))
            return await in_thread(self._done, jobs, ends, self._arcs())

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self._running.cancel()

    async def close(self) -> None:
        await self._running.wait()
        await self._executor.close()

    async def _run(self, jobs: list[Job], ends: list[float]) -> None:
        sound = [each for each in jobs if not each.error]
        shared = sweeps.find(sound) if self._options.share else {}
        try:
            for job in jobs:
                if not job.error:
                    if sweep := shared.get(job):
                        sweep.claim(job)
                    await self._executor.run(job, Observer(), alone=False, sweep=sweep)
                ends.append(time.monotonic())
                if self._options.fail_fast and job.has_failed:
                    break
        finally:
            for sweep in shared.values():
                sweep.give_up()

    def _moved(self, index: int) -> Job:
        """With this worker's paths, and the defaults of its machine."""
        job = self._work.jobs[index]
        place = job.project or job.target.path
        top = self._tops[self._work.places.index(place)]

        def here(path: Path) -> Path:
            if not job.project:
                return top / path.name if path == place else path
            return top / path.relative_to(place) if path.is_relative_to(place) else path

        path = here(job.target.path)
        source = here(job.target.source) if job.project else path
        source = source if source.is_relative_to(top) else path
        is_in_place = job.target.save_as == job.target.source
        save_as = job.target.save_as and (
            source if is_in_place else self._folder / f"{index}.ipynb"
        )
        target = dataclasses.replace(job.target, path=path, source=source, save_as=save_as)
        values = dict(job.chosen.values)
        values |= {name: [*map(here, values[name])] for name in ("read", "write") if name in values}
        values |= {"workdir": here(values["workdir"])} if values.get("workdir") else {}
        if job.project:
            start = re.compile(rf"(?<![^{os.pathsep}]){re.escape(str(place))}(?![^/{os.pathsep}])")
            values["env"] = {n: start.sub(lambda _: str(top), v) for n, v in values["env"].items()}
        chosen, project = settings.Settings(values, job.chosen.hooks), job.project and top
        moved = job.fresh(target=target, project=project, chosen=chosen)
        try:
            defaults = projects.defaults_for(self._width)
            policy = projects.policy_for(
                path.parent, project, chosen, defaults, self._options.read_only
            )
            moved.policy = planning.with_secrets(policy, self._options)._with_declared(job.declared)
            moved.language = languages.resolve(job.language.name, policy._in_image)
        except InvalidRequest as error:
            moved.error = InvalidRequest(f"on its worker, {error}")
        return moved

    def _arcs(self) -> dict[Path, Any]:
        if not self._options.coverage:
            return {}
        found = self._options.coverage.take()
        return {Path(self._as_at_home(str(path))): arcs for path, arcs in found.items()}

    def _done(self, jobs: list[Job], ends: list[float], arcs: dict[Path, Any]) -> Done:
        saved = [self._saved(each) for each in jobs]
        taken = [each.take() for each in self._changes]
        return Done(
            outcomes=[{n: self._as_at_home(getattr(job, n)) for n in OUTCOME} for job in jobs],
            ends=[max(ends) - each for each in ends],
            notebooks=saved,
            turn=next(self._turns),
            files=[files for files, _ in taken],
            left=[name for _, names in taken for name in names],
            audit=self._as_at_home(self._new_audit()),
            arcs=arcs,
        )

    def _saved(self, job: Job) -> bytes | None:
        if not (job.ran and job.target.save_as and not job.error):
            return None
        with safe_files.open_regular(path := job.target.save_as) as file:
            data = file.read()
        if path != job.target.source:
            path.unlink()
        return self._as_at_home(data)

    def _new_audit(self) -> bytes:
        if not self._audit:
            return b""
        with self._audit.open("rb") as file:
            file.seek(self._audited)
            lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._audited += len(lines)
        return lines

    def _as_at_home(self, value: Any) -> Any:
        """With the caller's paths for this worker's, in whatever text it holds."""
        if isinstance(value, str | bytes):
            for top, place in zip(self._tops, self._work.places, strict=True):
                old, new = str(top), place.as_posix()
                pair = (old, new) if isinstance(value, str) else map(_in_json, (old, new))
                value = value.replace(*pair)  # pyright: ignore[reportArgumentType]
        elif isinstance(value, list | tuple):
            value = type(value)(map(self._as_at_home, value))
        elif isinstance(value, Exception):
            value = type(value)(self._as_at_home(str(value)))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = type(value)(
                **{name: self._as_at_home(each) for name, each in vars(value).items()}
            )
        return value


def _link_unsent(granted: list[Path], place: Path, top: Path) -> None:
    """What is granted in the project but was not sent is taken from this machine's own path."""
    for path in sorted(each for each in granted if place in each.parents and os.path.exists(each)):
        link = top / path.relative_to(place)
        if not os.path.lexists(link) and link.parent.resolve().is_relative_to(top.resolve()):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)


def _in_json(path: str) -> bytes:
    return os.fsencode(path.replace("\\", "\\\\").replace('"', '\\"'))
