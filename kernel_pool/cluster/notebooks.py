"""Runs notebooks on a worker, in its copy of their projects."""

import asyncio
import dataclasses
import itertools
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest
from ..formats import safe_files
from ..kernels import languages
from ..project import projects, settings
from ..runner import planning, sweeps
from ..runner.executor import Executor
from ..runner.job import Job
from ..runner.notebook import Observer
from ..runner.options import Options
from ..tasks import Tasks, in_thread
from . import shipping
from .shipping import Changes, Files

OUTCOME = ("denied", "notices", "progress", "plots", "error", "ran", "sandbox", "seconds", "setup")
"""The fields of a job that are filled in by running it."""
_STAYS = (
    "links, repositories, environments and what is over 512 MB do not travel; "
    "make it in a folder from tempfile, or run this notebook without --scheduler"
)


@dataclass(frozen=True)
class Work:
    """A whole run. `places` are the caller's paths of the folders that were sent."""

    jobs: list[Job]
    places: list[Path]
    options: Options
    hooks: list[str]
    coverage: bool
    outside: list[Path]
    """The paths that cells may change and that were not sent."""
    copies: Path
    """The caller's folder for what notebooks save outside their projects."""

    def __call__(self, roots: list[Path], width: int) -> "Runner":
        return Runner(self, roots, width)


@dataclass(frozen=True)
class Order:
    jobs: list[int]
    """Indexes of jobs. Several are combinations of one notebook that share their first cells."""
    stage: int
    """The order's notebooks must find all that those of the earlier stages wrote."""
    alone: bool
    """Whether it is the only order of its stage."""
    files: list[Files] | None = field(default=None, repr=False)
    """All that the earlier stages wrote, for a worker that has not seen it."""


@dataclass
class Done:
    outcomes: list[dict[str, Any]]
    ends: list[float]
    """For each job, how many seconds before the end of the order it ended."""
    notebooks: list[bytes | None]
    turn: int
    """Counts this worker's answers. An answer with a higher number has newer files."""
    files: list[Files]
    copies: Files
    unsaved: list[str]
    """A sentence for each file that cannot come back as a local run would have made it."""
    outside: list[int | None]
    """When each of the work's `outside` paths last changed, as this worker sees it."""
    audit: bytes
    arcs: dict[Path, Any]


class Runner:
    def __init__(self, work: Work, roots: list[Path], width: int) -> None:
        self._work, self._roots, self._width = work, roots, width
        self._folder = roots[0].parent.parent
        self._alone = {job.target.path for job in work.jobs if not job.project}
        """The notebooks that have no project, and were sent by themselves."""
        self._audit = self._folder / "audit" if work.options.audit else None
        to_callers = [  # outputs are compared here, with those that were saved by the caller
            (re.compile(re.escape(str(top))), place.as_posix().replace("\\", "\\\\"))
            for top, place in zip(roots, work.places, strict=True)
        ]
        rules = work.options.rules
        self._options = dataclasses.replace(
            work.options,
            audit=self._audit and str(self._audit),
            rules=dataclasses.replace(rules, sanitizers=[*to_callers, *rules.sanitizers]),
        )
        if work.coverage:
            from ..runner.coverage_data import Arcs

            self._options = dataclasses.replace(self._options, coverage=Arcs())
        self._executor = Executor(self._options, width, work.hooks)
        self._running, self._looking, self._turns = Tasks(), asyncio.Lock(), itertools.count()
        self._is_stopped, self._stage, self._audited = False, 0, 0
        for top in roots:  # by this it is a project, and is kept from being made one of the host's
            (top / ".git").mkdir(exist_ok=True)
        for top, place in zip(roots, work.places, strict=True):
            granted = (job.chosen.values.get(n, ()) for job in work.jobs for n in ("read", "write"))
            _link_unsent([*{path for paths in granted for path in paths}], place, top)
        saved = {self._here(job.target.save_as) for job in work.jobs if job.target.save_as}
        self._changes = [Changes(each, saved) for each in roots]
        self._copies = self._folder / "copies"
        self._copied = Changes(self._copies, ())

    async def handle(self, order: Order) -> Done | None:
        """Run an order. Returns None if it must be sent again, with the earlier stages' files."""
        if order.stage != self._stage:
            if order.files is None:
                return None
            for top, files, changes in zip(self._roots, order.files, self._changes, strict=True):
                shipping.write(top, files)
                changes.take()
        self._stage = order.stage + order.alone
        jobs, ends = [self._moved(each) for each in order.jobs], {}
        if not self._is_stopped:
            running = self._running.start(self._run(jobs, ends))
            await asyncio.wait([running])
            if not running.cancelled():
                running.result()
        async with self._looking:
            times = [ends.get(job, time.monotonic()) for job in jobs]
            return await in_thread(self._done, jobs, times, self._arcs())

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self._running.cancel()

    async def close(self) -> None:
        await self._running.wait()
        await self._executor.close()

    async def _run(self, jobs: list[Job], ends: dict[Job, float]) -> None:
        waiting = [each for each in jobs if not each.error]
        sweep = sweeps.Sweep(waiting) if len(waiting) > 1 else None

        async def work() -> None:
            while waiting:
                if sweep and not sweep.decided.is_set():
                    await sweep.decided.wait()
                    continue
                job = waiting.pop(0)
                if sweep:
                    sweep.claim(job)
                await self._executor.run(job, Observer(), alone=False, sweep=sweep)
                ends[job] = time.monotonic()
                if self._options.fail_fast and job.has_failed:
                    waiting.clear()

        width = min(self._width, self._options.jobs or self._width)
        try:
            ended = await asyncio.gather(*(work() for _ in range(width)), return_exceptions=True)
        finally:
            if sweep:
                sweep.give_up()
        for error in filter(None, ended):
            raise error

    def _here(self, path: Path) -> Path:
        """Translate a caller's path to this worker's. A path that was not sent is unchanged."""
        for top, place in zip(self._roots, self._work.places, strict=True):
            if path.is_relative_to(place):
                return top / (place.name if place in self._alone else path.relative_to(place))
        return path

    def _in_text(self, text: str) -> str:
        """Translate the caller's paths in a variable's or a parameter's text to this worker's."""
        for top, place in zip(self._roots, self._work.places, strict=True):
            if place not in self._alone:
                start = rf"(?<![^{os.pathsep}]){re.escape(str(place))}(?![^/{os.pathsep}])"
                text = re.sub(start, str(top).replace("\\", r"\\"), text)
        return text

    def _moved(self, index: int) -> Job:
        """A job with this worker's paths, and the defaults of its machine."""
        job, here = self._work.jobs[index], self._here
        path, source = here(job.target.path), here(job.target.source)
        source = source if job.project and source.is_relative_to(self._folder) else path
        save_as = job.target.save_as and here(job.target.save_as)
        if job.target.save_as == job.target.source:
            save_as = source
        elif save_as and not save_as.is_relative_to(self._folder):
            save_as = self._folder / f"{index}.ipynb"
        target = dataclasses.replace(job.target, path=path, source=source, save_as=save_as)
        values = dict(job.chosen.values)
        values |= {name: [*map(here, values[name])] for name in ("read", "write") if name in values}
        values |= {"workdir": here(values["workdir"])} if values.get("workdir") else {}
        values["env"] = _with_text(values["env"], self._in_text)
        chosen, project = (
            settings.Settings(values, job.chosen.hooks),
            job.project and here(job.project),
        )
        parameters = _with_text(job.parameters, self._in_text)
        moved = job.fresh(target=target, project=project, chosen=chosen, parameters=parameters)
        moved.copies = self._copies / job.caller.copies.name
        try:
            defaults = projects.defaults_for(self._width)
            policy = projects.policy_for(
                path.parent, project, chosen, defaults, self._options.read_only
            )
            moved.policy = planning.with_secrets(policy, self._options)._with_declared(job.declared)
            moved.language = languages.resolve(job.language.name, policy.in_image)
        except InvalidRequest as error:
            moved.error = InvalidRequest(f"on its worker, {error}")
        return moved

    def _arcs(self) -> dict[Path, Any]:
        if not self._options.coverage:
            return {}
        found = self._options.coverage.take()
        return {Path(self._with_callers_paths(str(path))): arcs for path, arcs in found.items()}

    def _done(self, jobs: list[Job], ends: list[float], arcs: dict[Path, Any]) -> Done:
        saved = [self._saved(each) for each in jobs]
        taken = [each.take() for each in self._changes]
        copies = self._copied.take()
        left = [name for _, names in (*taken, copies) for name in names]
        unsaved = [f"{name} stayed on its worker, as {_STAYS}" for name in left]
        for files, _ in taken:
            unsaved += self._put_paths_right(files)
        return Done(
            outcomes=[
                {n: self._with_callers_paths(getattr(job, n)) for n in OUTCOME} for job in jobs
            ],
            ends=[max(ends) - each for each in ends],
            notebooks=saved,
            turn=next(self._turns),
            files=[files for files, _ in taken],
            copies=copies[0],
            unsaved=unsaved,
            outside=[*map(shipping.changed_at, self._work.outside)],
            audit=self._with_callers_paths(self._new_audit()),
            arcs=arcs,
        )

    def _put_paths_right(self, files: Files) -> list[str]:
        """Replace this worker's paths with the caller's in text files.

        Returns a message for each binary file that holds such a path.
        """
        wrong = []
        for name, file in files.items():
            if file and any(os.fsencode(top) in file[0] for top in self._roots):
                if _is_text(file[0]):
                    files[name] = self._with_callers_paths(file[0].decode()).encode(), file[1]
                else:
                    wrong.append(f"{name} holds a path on its worker; write relative paths in it")
        return wrong

    def _saved(self, job: Job) -> bytes | None:
        if not (job.ran and job.target.save_as and not job.error):
            return None
        with safe_files.open_regular(path := job.target.save_as) as file:
            data = file.read()
        if path.parent == self._folder:
            path.unlink()
        return self._with_callers_paths(data)

    def _new_audit(self) -> bytes:
        if not self._audit:
            return b""
        with self._audit.open("rb") as file:
            file.seek(self._audited)
            lines = b"".join(file.read().rpartition(b"\n")[:2])
        self._audited += len(lines)
        return lines

    def _with_callers_paths(self, value: Any) -> Any:
        """A copy of the value, with the caller's paths in place of this worker's in all
        its text.
        """

        def change(text: Any) -> Any:
            places = (*self._work.places, self._work.copies)
            for top, place in zip((*self._roots, self._copies), places, strict=True):
                pair = str(top), place.as_posix()
                text = text.replace(*(pair if isinstance(text, str) else map(_in_json, pair)))
            return text

        return _with_text(value, change)


def _with_text(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, in which each piece of text has gone through `change`."""
    if isinstance(value, str | bytes):
        return value if (changed := change(value)) == value else changed
    if isinstance(value, list | tuple):
        return type(value)(_with_text(each, change) for each in value)
    if isinstance(value, dict):
        return {key: _with_text(each, change) for key, each in value.items()}
    if isinstance(value, Exception):
        return type(value)(change(str(value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**_with_text(vars(value), change))
    return value


def _is_text(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def _link_unsent(granted: list[Path], place: Path, top: Path) -> None:
    """Link each granted path of the project that was not sent to the worker's own file there."""
    for path in sorted(each for each in granted if place in each.parents and os.path.exists(each)):
        link = top / path.relative_to(place)
        if not os.path.lexists(link) and link.parent.resolve().is_relative_to(top.resolve()):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)


def _in_json(path: str) -> bytes:
    return os.fsencode(path.replace("\\", "\\\\").replace('"', '\\"'))
