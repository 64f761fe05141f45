"""`profile`: time, memory and coverage of one piece of code, a script or a notebook."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_pool import AsyncPool, AsyncSession, InvalidRequest, Policy, Result, sdk
from kernel_pool.sdk import CoverageSettings, check_cell, did_you_mean, in_thread, mask, secrets_of

from . import tracing
from .models import Profile
from .reading import Reading
from .subject import Piece, Show, Subject, checked_words, in_pool, load, shared
from .tracing import Trace, run_program

MEASURES = ("time", "memory", "coverage")
_MEMORY = frozenset(["memory"])

_MAX_ENTRIES = 200_000
_CLOSED = (".git", "__pycache__")
_TICK_NS = 10_000_000  # files are stamped by a coarse clock


def profile(
    code: str | os.PathLike[str],
    language: str | None = None,
    *,
    arguments: Iterable[str] = (),
    stdin: str | None = None,
    measure: Iterable[str] = MEASURES,
    once: bool = False,
    policy: Policy | None = None,
    hooks: Iterable[Any] = (),
    audit: str | None = None,
    on_output: Show | None = None,
) -> Profile:
    """Run code, or the file at a `Path`, in a new sandbox, and measure it.

    Code that fails gives a `Profile` that says so, with what was measured until then. Tracing
    memory inflates times, so it gets a second run, unless `once` is given or the first run could
    have had an effect outside the sandbox. A file's project is readable.
    """
    subject, words = load(code, language, policy), checked_words(arguments)
    check_cell("", stdin, on_output)
    if words and not subject.script:
        raise InvalidRequest(f"only a Python script takes arguments; leave out {words[0]!r}")
    job = _Job(subject, words, stdin, checked_measures(measure), bool(once), audit)
    return in_pool(subject.program.policy, hooks, audit, job.profile, on_output)


def checked_measures(measure: Iterable[str]) -> frozenset[str]:
    names = [measure] if isinstance(measure, str) else list(measure)
    for name in names or [""]:
        if name not in MEASURES:
            raise InvalidRequest(
                f"cannot measure {name!r}{did_you_mean(str(name), MEASURES)}; "
                "choose from time, memory and coverage"
            )
    return frozenset(names)


@dataclass(frozen=True)
class _Job:
    subject: Subject
    arguments: list[str]
    stdin: str | None
    measure: frozenset[str]
    once: bool
    audit: str | None

    async def profile(self, pool: AsyncPool, show: Show) -> Profile:
        subject, measure = self.subject, self.measure
        language = subject.program.language
        if not subject.is_python:
            async with await subject.open(pool) as session:
                result = await subject.run_cells(session, self.stdin, show)
            note = f"{language} has only wall time, processor time and peak memory"
            return Profile(**shared(result), language=language, notes=[note])

        root = subject.root
        settings = CoverageSettings(root) if root and "coverage" in measure else None
        notes, both = [], {"time", "memory"} <= measure
        why_once = "--once was given" if self.once else unseen_effects(subject.program.policy)
        first = measure - _MEMORY if both and not why_once else measure
        if both and why_once:
            notes.append(f"tracing memory inflates these times; it ran only once, as {why_once}")
        result, trace, began = await self._run(pool, first, show)
        about = {**shared(result), "language": language}
        if isinstance(trace, sdk.NoAnswer):
            return Profile(**about, notes=[f"there are no measurements: {trace}"])
        reading = Reading(trace, subject.root, secrets_of(pool))
        about |= reading.tables(first, result.ok)
        if "coverage" in measure:
            about["coverage"] = await in_thread(reading.coverage, settings, subject.path)
        if first != measure and trace.units:
            about |= await self._memory(pool, result, began, notes)
        return Profile(**about, notes=[*reading.notes, *notes])

    async def _memory(
        self, pool: AsyncPool, first: Result, began: int, notes: list[str]
    ) -> dict[str, Any]:
        """Trace memory in a second run, if that is harmless and can end."""
        if first.status in ("ok", "error"):
            why_not = await in_thread(changes, self.subject.program.policy, began, self.audit)
        else:
            why_not = "it did not run to its end"
        if why_not:
            notes.append(
                f"it was not run again to trace its memory, as {why_not}; "
                "use --once or --measure memory"
            )
            return {}
        result, trace, _ = await self._run(pool, _MEMORY, None)
        if result.status != first.status:
            ending = mask(result.message or "ok", secrets_of(pool))
            notes.append(f"the run that traced memory ended otherwise: {ending}")
        if isinstance(trace, sdk.NoAnswer):
            notes.append(f"there are no measurements of memory: {trace}")
            return {"runs": 2}
        reading = Reading(trace, self.subject.root, secrets_of(pool))
        tables = reading.tables(_MEMORY, ended_well=False)
        notes += reading.notes
        return {"runs": 2, **tables}

    async def _run(
        self, pool: AsyncPool, measure: frozenset[str], show: Show | None
    ) -> tuple[Result, Trace | sdk.NoAnswer, int]:
        """Run once. Return the result, the trace or its error, and the start time in ns."""
        subject = self.subject
        async with await subject.open(pool) as session:
            began = time.time_ns()
            if not subject.script:
                return *await self._run_cells(session, measure, show), began
            order = {
                "script": subject.script,
                "root": subject.root,
                "arguments": self.arguments,
                "timed": "time" in measure,
                "memory": "memory" in measure,
            }
            code = subject.pieces[0].code
            return *await run_program(session, code, order, self.stdin, show), began

    async def _run_cells(
        self, session: AsyncSession, measure: frozenset[str], show: Show | None
    ) -> tuple[Result, Trace | sdk.NoAnswer]:
        problems: list[sdk.NoAnswer] = []

        async def arm(piece: Piece) -> None:
            try:
                await tracing.arm(
                    session, self.subject.root, piece.number, piece.code, measure, adds_up=True
                )
            except sdk.NoAnswer as error:
                problems.append(error)

        await (await sdk.load(session, tracing.INSIDE)).call("cells.write_no_bytecode")
        result = await self.subject.run_cells(session, self.stdin, show, arm)
        if result.state_lost:
            return result, sdk.NoAnswer("they were lost with the kernel")
        try:
            return result, problems[0] if problems else await tracing.trace_of_cells(session)
        except sdk.NoAnswer as error:
            return result, error


def unseen_effects(policy: Policy) -> str | None:
    """Why a run could have effects that cannot be checked afterwards, or None."""
    if policy.sandbox == "none":
        return "there is no sandbox"
    return "it may use the network" if policy.network or policy.allow_hosts else None


def changes(policy: Policy, since_ns: int, audit: str | None) -> str | None:
    """What a run has changed in the places that it may write, apart from kpool's own output."""
    ours = set()
    for file in filter(None, (1, 2, audit)):
        with contextlib.suppress(OSError):
            ours.add(os.stat(file)[1:3])
    pending = [*policy.write]
    if (folder := policy.workdir) and not any(map(folder.is_relative_to, policy.read)):
        pending.append(folder)
    pending = [str(path.resolve()) for path in pending]
    seen, folders = set(), []
    while pending:
        if (path := pending.pop()) in seen:
            continue
        seen.add(path)
        if len(seen) > _MAX_ENTRIES:
            return "it may write to more files than can be checked"
        with contextlib.suppress(OSError):
            info = os.lstat(path)
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            if info.st_ctime_ns >= since_ns - _TICK_NS and info[1:3] not in ours:
                if not is_folder:
                    return f"it changed {Path(path).name}"
                folders.append(path)
            if is_folder:
                pending += [f"{path}/{name}" for name in os.listdir(path) if name not in _CLOSED]
    return f"it changed the folder {Path(folders[0]).name}" if folders else None
