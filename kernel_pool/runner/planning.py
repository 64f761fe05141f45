"""Reads the notebooks, makes a job of each run that is asked for, and estimates its time."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from ..errors import InvalidRequest
from ..formats import notebook_file, requirements, safe_files
from ..formats.notebook_file import Notebook
from ..kernels.languages import PYTHON
from ..kernels.packages import project_indexes
from ..policy import Policy
from ..project import settings
from ..project.projects import defaults_for, links_out, policy_for
from . import conventions, imports, preloads, selection
from .cache.keys import may_preload
from .conventions import Plan, Step
from .discovery import Target
from .job import Job, digest
from .options import Options
from .parameters import binding
from .selection import Selection

_LONGEST_LABEL = 100
_KEPT = 20_000
_SLEEP = re.compile(r"\bsleep[( ]\s*(\d{1,5}(?:\.\d+)?)")
_HEAVY = re.compile(r"\b(?:import|from) (pandas|matplotlib|seaborn|scipy|sklearn|torch|tensorflow)")


class Planner:
    def __init__(self, options: Options, width: int) -> None:
        self._options = options
        self._defaults = defaults_for(width)
        self._settings: dict[Path | None, settings.Settings] = {}
        self._places: dict[Path, tuple[Path | None, Policy]] = {}
        self._names = [*options.parameters, *options.matrix]
        self._taken: set[str] = set()
        self._declared: set[str] = set()
        self._tags: set[str] = set()
        self._any_read = False
        self._links_in = functools.cache(links_out)
        self._variables = frozenset(() if options.flags_only else os.environ)

    def jobs_for(self, target: Target) -> list[Job]:
        """A notebook's jobs in this shard.

        A bad notebook gives a job with an error, and a bad call raises InvalidRequest.
        """
        job = self._job(target)
        if not (self._names or self._options.skip_tags or self._in_shard(job)):
            return []
        try:
            notebook = notebook_file.read(target.source)
            self._describe(job, notebook)
        except InvalidRequest as error:
            job.error = error
            return [job] if self._in_shard(job) else []
        self._any_read = True
        self._tags.update(selection.tags_in(notebook))
        try:
            jobs = self._variants(job, notebook)
        except InvalidRequest as error:
            raise InvalidRequest(f"{target.shown}: {error}") from None
        try:
            self._select(jobs, notebook)
        except InvalidRequest as error:
            job.error, jobs = error, [job]
        return [each for each in jobs if self._in_shard(each)]

    def check_names(self) -> None:
        """Refuse a parameter or a tag that no notebook has. Call this when all have been read."""
        if self._any_read:
            binding.check_names(self._names, self._taken, self._declared)
            selection.check_tags(self._options.skip_tags, self._tags)

    def _job(self, target: Target) -> Job:
        folder, options = target.path.parent, self._options
        if folder not in self._places:
            project = settings.find_project(folder)
            if project not in self._settings:
                self._settings[project] = options.chosen(project)
            chosen = self._settings[project]
            policy = policy_for(
                folder, project, chosen, self._defaults, options.read_only, self._links_in
            )
            self._places[folder] = project, with_secrets(_with_cache(policy, options), options)
        project, policy = self._places[folder]
        job = Job(target, project, policy, self._settings[project], variables=self._variables)
        if policy.workdir is None:
            job.notices.append("is in the home folder itself, so it runs in a private folder")
        return job

    def _describe(self, job: Job, notebook: Notebook) -> None:
        job.language, notice = (
            (self._options.language, None)
            if self._options.language
            else conventions.language_of(notebook, job.policy.in_image)
        )
        sources = [cell["source"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
        job.declared = requirements.declared(sources, job.language.dialect)
        job.policy = job.policy._with_declared(job.declared)
        project_indexes.check_block(job.policy, job.declared)
        conventions.execution(notebook)
        steps = conventions.steps(notebook)
        job.notices += [notice] if notice else []
        job.notices += [] if steps else ["has no code to run"]
        job.progress.total = len(steps)
        job.code_digest = digest("\0".join(sources))
        job.expected_seconds, job.timed = _estimate(steps)

    def _variants(self, job: Job, notebook: Notebook) -> list[Job]:
        options, dialect = self._options, job.language.dialect
        if not self._names and not options.secrets:
            return [job]
        known = binding.taken(notebook, dialect, self._names)
        self._taken.update(known)
        self._declared.update(binding.declared(notebook, dialect))
        matrix = {name: values for name, values in options.matrix.items() if name in known}
        jobs = []
        for variant in binding.combinations(matrix):
            parameters = binding.with_types({**options.parameters, **variant}, known)
            each = job.fresh(variant=variant, parameters=parameters)
            _cell_sources(each, notebook, options)  # so that a bad value is refused now
            if variant and job.target.save_as:
                each.target = dataclasses.replace(job.target, save_as=_labelled(each))
            jobs.append(each)
        return jobs

    def _select(self, jobs: list[Job], notebook: Notebook) -> None:
        """Record which cells the jobs of one notebook will leave out. It changes `notebook`."""
        if self._options.until is None and not self._options.skip_tags:
            return
        steps, left_out, notices = _steps(jobs[0], notebook, self._options)
        numbers = tuple(step.number for step in left_out if step.number)
        if numbers:
            notices.append(f"leaves out {selection.cell_list(numbers)}")
        if left_out and not steps:
            notices.append("has no code left to run")
        if jobs[0].parameters and len(numbers) < len(left_out):
            notices.append("stops before its parameters are set, so they have no effect")
        estimate = _estimate(steps)
        for job in jobs:
            job.left_out, job.progress.total = numbers, len(steps)
            job.expected_seconds, job.timed = estimate
            job.notices += notices

    def _in_shard(self, job: Job) -> bool:
        """Whether the job is in this shard. Its name alone decides, so no other job moves it."""
        index, count = self._options.shard
        name = unicodedata.normalize("NFC", f"{job.relative}\0{job.label}")
        return int(digest(name), 16) % count == index - 1


def load(job: Job, options: Options) -> Plan:
    """Read the job's notebook as it is now, inject its parameters, and choose the steps to run."""
    before = stamp(job.target.source)
    return plan_of(notebook_file.read(job.target.source), job, options, before)


def plan_of(notebook: Notebook, job: Job, options: Options, read_at: object = None) -> Plan:
    steps, left_out, _ = _steps(job, notebook, options)
    for step in left_out:
        step.clear()
        step.cell["metadata"]["kpool"] = {"status": "not_run"}
    is_kept = bool(job.target.save_as or options.cache)
    return Plan(notebook, steps, conventions.execution(notebook), read_at, is_kept, left_out)


def _steps(
    job: Job, notebook: Notebook, options: Options
) -> tuple[list[Step], list[Step], list[str]]:
    """Inject the parameters. Returns the steps to run, those left out, and notices on that."""
    chosen = Selection(notebook, options.until, options.skip_tags)
    numbers = {id(cell): number for number, cell in enumerate(notebook["cells"], 1)}
    shown, hidden = _cell_sources(job, notebook, options)
    injected = shown and binding.inject(notebook, shown)
    steps = conventions.steps(notebook)
    for step in steps:
        step.number = 0 if step.cell is injected else numbers[id(step.cell)]
        step.hidden = hidden if step.cell is injected else ""
    return *chosen.split(steps), chosen.notices


def stamp(path: Path) -> tuple[int, ...] | None:
    """A value that changes when a notebook is edited or replaced, but not when its mode is."""
    with contextlib.suppress(OSError):
        info = path.lstat()
        return info.st_ino, info.st_size, info.st_mtime_ns
    return None


def choose_preloads(jobs: list[Job], options: Options) -> None:
    if options.coverage:  # the project may be one of those libraries
        return
    wanted: dict[object, dict[Job, frozenset[str]]] = {}
    found: dict[Path, frozenset[str]] = {}
    for job in jobs:
        if job.language is PYTHON and (not options.cache or may_preload(job)):
            if (source := job.target.source) not in found:
                found[source] = _preloadable(source, options)
            wanted.setdefault((job.project, job.policy.packages), {})[job] = found[source]
    for group in wanted.values():
        for job, stages in zip(group, preloads.plan(list(group.values())), strict=True):
            job.stages = stages


def _preloadable(path: Path, options: Options) -> frozenset[str]:
    try:
        notebook = notebook_file.read(path)
        chosen = Selection(notebook, options.until, options.skip_tags)
        steps, _ = chosen.split(conventions.steps(notebook))
    except InvalidRequest:
        return frozenset()
    return imports.preloadable(code for step in steps for code in (step.source, step.afterwards))


def _cell_sources(job: Job, notebook: Notebook, options: Options) -> tuple[str, str]:
    """The cell to inject, and the code that sets the secrets behind it."""
    dialect, secrets = job.language.dialect, options.secrets.values
    if not job.parameters and not secrets:
        return "", ""
    known = binding.taken(notebook, dialect, [*job.parameters, *secrets])
    if not known:
        return "", ""
    hidden = binding.with_types(secrets, known)
    shown = binding.cell_source(job.parameters, known, dialect, hidden)
    return shown, binding.assignments(hidden, known, dialect)


def with_secrets(policy: Policy, options: Options) -> Policy:
    return policy.model_copy(update={"env": policy.env | options.secrets.values})


def _with_cache(policy: Policy, options: Options) -> Policy:
    read = policy.read
    writable = [path.resolve() for path in (*policy.write, *filter(None, [policy.workdir]))]
    if (cache := options.cache) and any(cache.is_relative_to(path) for path in writable):
        read += (cache,)
    if cache and any(path.is_relative_to(cache) for path in writable):
        raise InvalidRequest(f"a notebook could write to {cache}; give --cache-dir another folder")
    return policy.model_copy(update={"read": read})


def _labelled(job: Job) -> Path:
    assert job.target.save_as
    label = quote(job.label.encode(errors="surrogateescape"), safe="=,+ ")
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL - 17]}~{digest(label)}"
    return job.target.save_as.with_suffix(f".{label}.ipynb")


def _estimate(steps: Sequence[Step]) -> tuple[float, bool]:
    """How many seconds the steps may take, and whether that comes from times saved with them."""
    if saved := sum(seconds for step in steps for seconds in _saved_seconds(step)):
        return saved, True
    code = "\n".join(step.source for step in steps)
    asleep = sum(map(float, _SLEEP.findall(code)))
    return asleep + 0.5 * len(set(_HEAVY.findall(code))) + 0.02 * len(steps), False


def _saved_seconds(step: Step) -> Iterator[float]:
    """The time that papermill, nbclient or JupyterLab saved with a cell, if any did."""
    metadata = step.cell["metadata"]
    with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
        if "papermill" in metadata:
            seconds = float(metadata["papermill"]["duration"])
        else:
            times = (metadata["execution"][f"iopub.status.{state}"] for state in ("busy", "idle"))
            busy, idle = map(datetime.fromisoformat, times)
            seconds = (idle - busy).total_seconds()
        if 0 < seconds < math.inf:
            yield seconds


class History:
    """The times of earlier passes. It only orders a run, so any trouble with it is ignored."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "durations.json"
        self._known = self._read()
        self._new: dict[str, float] = {}

    def apply(self, job: Job) -> None:
        for key in _history_keys(job):
            if key in self._known:
                job.expected_seconds, job.timed = self._known[key], True
                return

    def note(self, job: Job) -> None:
        """Remember a job's time, less its set-up: the first job also waits for the template."""
        if job.status == "passed":
            self._new |= dict.fromkeys(
                _history_keys(job), round(max(job.seconds - job.setup, 0.001), 3)
            )

    def save(self) -> None:
        if self._new:
            old = [pair for pair in self._read().items() if pair[0] not in self._new]
            latest = dict([*old, *self._new.items()][-_KEPT:])
            with contextlib.suppress(OSError):
                safe_files.replace(self._path, json.dumps(latest).encode())

    def _read(self) -> dict[str, float]:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            kept = json.loads(safe_files.read(self._path, 4 << 20))
            return {key: float(value) for key, value in kept.items()}
        return {}


def _history_keys(job: Job) -> list[str]:
    """A job's keys in the history: one for its code, and one for its name in case of an edit."""
    if job.left_out:  # the history has the times of whole notebooks
        return []
    project = job.project.name if job.project else ""
    names = (f"{job.code_digest} {job.label}", f"{project}/{job.relative} {job.label}")
    return [digest(name) for name in names]
