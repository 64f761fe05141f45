"""Keeps a record of each pass, with its outputs and the state of each file that it used."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ...errors import InvalidRequest
from ...formats import safe_files
from ...inside.protocol import ListAccesses
from ...kernels.family import Preload
from ...kernels.languages import PYTHON
from ...kernels.launcher import Launcher
from ...local_run import withheld
from ...sandboxes import tracing
from ...sandboxes.base import CannotStart
from ...session.session import AsyncSession
from ...tasks import in_thread
from ..conventions import Plan
from ..job import Job, Progress
from ..options import Options
from .dependencies import Dependencies, dependencies_from, within_grants
from .keys import FORMAT, Key, Keys, why_never
from .states import Accesses, Doubt, States

KEPT_DAYS = 30

_OURS = re.compile(r"[0-9a-f]{40}(\.outputs)?\.json")
_METADATA = ("widgets", "language_info")


class Pass(BaseModel):
    """The stored record of a notebook that passed."""

    model_config = ConfigDict(defer_build=True)

    format: int = FORMAT
    key: str
    dependencies: Dependencies
    outputs: str
    """The digest of the file that holds the outputs."""
    progress: Progress
    numbers: list[int]
    """The numbers of the code cells, which change if a text cell is added between them."""


@dataclass
class Watch:
    key: Key
    preloaded: frozenset[str]
    report: bytes = b""

    async def take_report(self, session: AsyncSession) -> None:
        """Ask the tracer which files were used. That ends the kernel."""
        if session._state.companions:
            doubt = "its cells in other languages are not traced"
            self.report = json.dumps({"doubt": doubt, "paths": {}}).encode()
        else:
            self.report = (await session._state.main.kernel.ask(ListAccesses())).data


class Passes:
    def __init__(self, folder: Path, options: Options, launcher: Launcher) -> None:
        self._folder = folder / f"passes-{FORMAT}"
        self._secrets, self._launcher = options.secrets, launcher
        self._states = States(folder / "digests.json")
        self._keys = Keys(options, launcher, self._states)
        self._found: dict[Job, Pass | None] = {}  # since any cell last ran
        self._stored = False

    async def find(self, job: Job, load: Callable[[], Plan]) -> Pass | None:
        """The job's stored pass, if it still holds. Call this only while no notebook is running."""
        if why_never(job):
            return None
        if job not in self._found:
            plan = load()
            try:
                self._found[job] = self._find(job, await self._keys.of(job, plan), plan)
            except Doubt:
                return None
        return self._found[job]

    def restore(self, found: Pass, plan: Plan) -> bool:
        try:
            data = safe_files.read(self._folder / f"{found.key}.outputs.json")
            if hashlib.sha256(data).hexdigest() != found.outputs:
                return False
            kept = json.loads(data)
            for step, cell in zip(plan.steps, kept["cells"], strict=True):
                step.clear()
                step.cell.update(outputs=cell["outputs"], execution_count=cell["execution_count"])
            plan.notebook["metadata"].pop("widgets", None)
            plan.notebook["metadata"].update(kept["metadata"])
        except (OSError, ValueError, LookupError, TypeError):
            return False
        return True

    async def watch(
        self, job: Job, plan: Plan, session: AsyncSession, preload: Preload
    ) -> Watch | None:
        """Start tracing, before the first cell. Returns None if this run cannot be cached."""
        self._found.clear()
        kernel = session._state.main.kernel
        if "read_only_inside_writable" in kernel.sandbox.unenforced and self._is_granted(job):
            raise InvalidRequest(
                f"the {kernel.sandbox.name} sandbox cannot keep cells from writing to a cache in "
                "the project; give --cache-dir a folder outside it, or use --read-only"
            )
        try:
            if reason := why_never(job):
                raise Doubt(reason)
            key = await self._keys.of(job, plan)
            with contextlib.suppress(OSError):  # whatever happens now, that pass is outdated
                os.unlink(self._folder / f"{key.digest}.json")
            where = {"within": key.mounts, "without": ["/sys", *key.sites]}
            await session._state.restart(trace=tracing.plan() | where)
        except (Doubt, CannotStart) as reason:
            job.notices.append(f"is never cached, as {reason}")
            return None
        if job.language.dialect == "python" and (problem := await watch_python(session)):
            job.notices.append(f"is not cached, as its Python cannot be watched: {problem}")
            return None
        template = None
        if preload.stages:
            template = await self._launcher.template(PYTHON, job.policy, preload)
        return Watch(key, template.report.names if template else frozenset())

    async def store(self, job: Job, plan: Plan, watch: Watch) -> None:
        """Store the job if it passed. Call this when its session has ended."""
        if job.status != "passed":
            return
        try:
            await in_thread(self._store, job, plan, watch)
        except Doubt as reason:
            job.notices.append(self._secrets.mask(f"will run again, as {reason}"))
        except OSError as error:
            job.notices.append(f"cannot be cached in {self._folder.parent}: {error.strerror}")

    def close(self) -> None:
        self._states.save()
        oldest = time.time() - KEPT_DAYS * 86400
        with contextlib.suppress(OSError):
            for name in filter(_OURS.fullmatch, os.listdir(self._folder) if self._stored else ()):
                if os.lstat(self._folder / name).st_mtime < oldest:
                    os.unlink(self._folder / name)

    def _find(self, job: Job, key: Key, plan: Plan) -> Pass | None:
        try:
            found = Pass.model_validate_json(safe_files.read(self._folder / f"{key.digest}.json"))
            moved = dict(zip(found.numbers, (step.number for step in plan.steps), strict=True))
        except (OSError, ValueError):
            return None
        if found.key != key.digest or found.progress.failures:
            return None
        if any(withheld.among(found.progress.lookups, job.caller, job.policy)):
            return None  # what it looked for in vain is there now, outside its sandbox
        if not found.dependencies.hold(key, self._states, job.policy.workdir):
            return None
        for name in (f"{key.digest}.json", f"{key.digest}.outputs.json"):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, follow_symlinks=False)
        progress = found.progress
        progress.cells = [replace(each, cell=moved.get(each.cell, 0)) for each in progress.cells]
        progress.warnings = [replace(w, cell=moved.get(w.cell or 0)) for w in progress.warnings]
        return found

    def _store(self, job: Job, plan: Plan, watch: Watch) -> None:
        if job.progress.left_files:
            raise Doubt("it saved files outside its project")
        report = within_grants(Accesses.parse(watch.report), watch.key)
        rests_on = dependencies_from(report, watch.key, self._states)
        rests_on.preloaded = " ".join(sorted(watch.preloaded))
        if any(
            self._secrets.mask(text, pieces=False) != text
            for texts in (*rests_on.files.items(), *job.progress.lookups)
            for text in texts
        ):
            raise Doubt("a secret is in the name of something that it looked for")
        metadata = plan.notebook["metadata"]
        kept = {
            "cells": [
                {name: step.cell[name] for name in ("outputs", "execution_count")}
                for step in plan.steps
            ],
            "metadata": {name: metadata[name] for name in _METADATA if name in metadata},
        }
        outputs, key = json.dumps(kept).encode(), watch.key.digest
        record = Pass(
            key=key,
            dependencies=rests_on,
            outputs=hashlib.sha256(outputs).hexdigest(),
            progress=job.progress,
            numbers=[step.number for step in plan.steps],
        )
        safe_files.replace(self._folder / f"{key}.outputs.json", outputs)
        safe_files.replace(self._folder / f"{key}.json", json.dumps(record.model_dump()).encode())
        self._stored = True

    def _is_granted(self, job: Job) -> bool:
        writable = [*job.policy.write] + ([] if job.project else [job.policy.workdir])
        return any(path and self._folder.is_relative_to(path.resolve()) for path in writable)


async def watch_python(session: AsyncSession, *, hasten: bool = False) -> str:
    """Start `inside/tracing/precision.py` in a traced kernel. Returns why that failed, if so."""
    boot = session._state.main.kernel.supervisor.basis.blueprint.boot
    module = f"__import__('runpy').run_path({boot!r})['load']('tracing.precision')"
    outcome = await session._context.run_internal(f"{module}.install({hasten})")
    return "" if outcome.status == "ok" else outcome.message[:300]
