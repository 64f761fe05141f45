"""Runs one notebook's cells in a session, judges each, and puts the outputs in the notebook."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..kernels.kernel import EXIT_GRACE, Kernel, describe
from ..local_run import Caller, LocalRun
from ..project.projects import CELL_TIMEOUT
from ..result import Output, Result
from ..sandboxes.denials import Denial
from ..session.run import OWN_TIMEOUT
from ..session.safeguards import Faults
from ..session.session import AsyncSession
from . import judge
from .conventions import Plan, Step
from .job import CellRecord, Problem, Progress
from .judge import Judge
from .options import Rules
from .parameters import binding, defaults
from .secrets import Secrets

SHELL = "__import__('IPython').get_ipython()"
_SETTLE = f"getattr({SHELL}, 'kpool_settle', lambda: None)()"
_SET_UP = {
    "bash": "set -E",  # so that a failure in a function or a subshell is noticed too
    "deno": "globalThis.prompt = globalThis.confirm = () => "
    "{ throw new Error('nobody is there to answer a prompt; use a parameter') };",
}


class Observer:
    def before_cell(self, step: Step) -> None: ...

    def on_output(self, output: Output) -> None: ...

    def after_cell(self, step: Step, failed: bool, times: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Head:
    """The record of a notebook's first cells, from which a fork of its session continues."""

    cells: list[CellRecord]
    warnings: list[Problem]
    seconds: float
    lookups: list[Sequence[str]]


AfterCell = Callable[[Head], Awaitable[None]]
"""It is called after each cell that passes. If it is cancelled, the run is interrupted."""


class NotebookRun:
    """Runs a notebook up to the first cell that fails. The cells after that get no output."""

    def __init__(
        self,
        session: AsyncSession,
        plan: Plan,
        rules: Rules,
        secrets: Secrets,
        progress: Progress,
        observer: Observer,
        caller: Caller | None,
    ) -> None:
        """With no `caller`, it stands in for no local run, and its kernel goes on afterwards."""
        self._session, self._context, self._state = session, session._context, session._state
        self._local = LocalRun(caller, session.policy, interactive=False)
        self._context.safeguards.local_run = self._local
        self._plan, self._rules, self._secrets = plan, rules, secrets
        self._progress, self._observer = progress, observer
        self._judge = Judge(plan, rules, secrets, progress, session.language)
        self.began = time.perf_counter()
        self._sources = tuple(step.source for step in plan.steps)
        self._inherited_seconds = 0.0
        self._added: dict[int, Output] = {}  # by step: an error that its kernel did not show

    async def run(
        self,
        head: Head | None = None,
        pause: AfterCell | None = None,
        before_the_end: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Run the cells and, with a caller, end the kernel. The session stays open.

        If cancelled, interrupt the cell, record how far the run got, and then raise.
        """
        steps, progress = self._plan.steps, self._progress
        progress.total = len(steps)
        for step in steps:
            step.clear()
        try:
            if head:
                await self._inherit(head)
            elif code := _SET_UP.get(self._session.language):
                await self._call(self._session._run_hidden(code, OWN_TIMEOUT, internal=True))
            self.began = time.perf_counter()
            for index in range(len(progress.cells), len(steps)):
                if progress.interrupted or not await self._run_step(index, steps[index]):
                    break
                if pause and not progress.interrupted:
                    await self._pause(pause)
            if self._local.compares:
                await self._settle()
            if before_the_end and not progress.interrupted:
                await before_the_end()
            if self._local.compares:
                await self._end()
        finally:
            self.fold()
        self._judge.outputs()
        if progress.interrupted:
            raise asyncio.CancelledError

    def fold(self) -> None:
        """Copy all outputs into the notebook. A cell can change what an earlier one displayed."""
        log, metadata = self._session._state.log, self._plan.notebook["metadata"]
        for index, step in enumerate(self._plan.steps[: len(log.cells)]):
            outputs = [*log.outputs(index), *filter(None, [self._added.get(index)])]
            step.cell.update(outputs=outputs, execution_count=index + 1)
        metadata.pop("widgets", None)
        metadata.update(log.widget_metadata())
        if info := self._state.main.kernel.language_info:
            metadata["language_info"] = info
        self._secrets.mask_results(self._plan.notebook)

    async def _inherit(self, head: Head) -> None:
        self._progress.cells += [replace(each, start=0, seconds=0, cpu_ms=0) for each in head.cells]
        self._progress.warnings += head.warnings
        self._inherited_seconds = head.seconds
        self._local.lookups.update(dict.fromkeys(head.lookups))
        if len(head.cells) == len(self._plan.steps):  # no cell is left to start the notes
            for slot in self._state.slots:
                await self._context.internal_cell()._start_notes(slot)

    async def _pause(self, call: AfterCell) -> None:
        progress = self._progress
        seconds = self._inherited_seconds + sum(each.seconds for each in progress.cells)
        try:
            lookups = [*self._local.lookups]
            await call(Head([*progress.cells], [*progress.warnings], seconds, lookups))
        except asyncio.CancelledError:
            progress.interrupted = True

    async def _run_step(self, index: int, step: Step) -> bool:
        """Run one cell, and return whether to go on to the next."""
        self._observer.before_cell(step)
        self._context.origin.cell, self._context.later = step.number, self._sources[index + 1 :]
        start = time.perf_counter() - self.began
        result = await self._call(
            self._session.run(
                step.source, timeout=self._limit(), on_output=self._observer.on_output
            )
        )
        times, usage = self._context.times, result.usage
        differed = self._context.safeguards.failed_last
        leaves = self._rules.may_exit and judge.is_clean_exit(result) and not differed
        problem = None if leaves else self._judge.cell(index, result, excusable=not differed)
        problem = self._with_true_limit(problem)
        if problem is None and result.ok:
            problem = await self._afterwards(step)
        heading = judge.source_line(self._secrets.mask(judge.quotable(step, result).source), None)
        seconds = time.perf_counter() - self.began - start
        status = problem.kind if problem else "ok"
        self._progress.cells.append(
            CellRecord(
                step.number,
                status,
                heading,
                round(start, 4),
                round(seconds, 4),
                usage.cpu_ms,
                usage.peak_memory_mb,
            )
        )
        if problem:
            self._fail(index, problem, shown=result.status == "error" == problem.kind)
        self._observer.after_cell(step, bool(problem or leaves), times)
        return not (problem or leaves)

    async def _afterwards(self, step: Step) -> Problem | None:
        """Set the secrets and nbmake's mocks, and run its `post_cell_execute`."""
        dialect = self._state.main.language.dialect
        known = defaults.in_cell(step.source, dialect) if step.mocks else {}
        mocks = binding.assignments(step.mocks, known, dialect) if step.mocks else ""
        for name, code in (
            ("secret", step.hidden),
            ("mock", mocks),
            ("post_cell_execute", step.afterwards),
        ):
            if code and not self._progress.interrupted:
                hidden = self._session._run_hidden(code, self._limit(), internal=name == "secret")
                if not (result := await self._call(hidden)).ok:
                    message = f"its {name} failed: {result.message}"
                    return judge.problem_at(step, None, name, message, self._secrets)
        return None

    async def _settle(self) -> None:
        """Wait for the notebook's threads, and hear of what fails after the last cell has ended."""
        progress, limit = self._progress, self._limit_at_the_end()
        is_python = self._state.main.language.dialect == "python"
        if is_python and progress.cells and not progress.failures and not progress.interrupted:
            result = await self._call(self._session._run_hidden(_SETTLE, limit, internal=True))
            if progress.interrupted:
                return
            if result.status == "timeout":
                self._fail_at_the_end(
                    "timeout",
                    f"a thread or a pool was still working {limit:g} s after the last cell; wait "
                    "for it in a cell, or start it with daemon=True if it may be stopped",
                )
            elif problem := self._judge.cell(len(progress.cells) - 1, result):
                numbers = [step.number for step in self._plan.steps]
                self._fail(numbers.index(problem.cell or 0), problem, shown=False)

    async def _end(self) -> None:
        """Let the exit handlers run, and copy out the files that would end with the sandbox."""
        safeguards = self._context.safeguards
        for slot in self._state.slots if self._progress.cells else ():
            local_run = safeguards.local_run_of(slot) or self._local
            found = await self._exit(slot.kernel)
            found += await safeguards.look(slot)
            safeguards.note_denied(flag for _, denial in found for flag in denial.flags)
            if copied := await local_run.saved.copy_out(slot.kernel, found):
                note = Problem("saved-outside", self._secrets.mask(copied), severity="info")
                self._progress.warnings.append(note)
            # A failed cell has said enough, unless that was of a copy which could not be made.
            if found and (not self._progress.failures or found[0][0] == "SavedOutside"):
                said = " ".join(denial.sentence for _, denial in found)
                kind = "timeout" if found[0][0] == "Timeout" else "error"
                self._fail_at_the_end(kind, said if kind == "timeout" else f"{found[0][0]}: {said}")
            self._progress.left_files |= local_run.saved.exist
        self._progress.lookups = [[*each] for each in self._local.lookups]

    async def _exit(self, kernel: Kernel) -> Faults:
        limit = self._limit_at_the_end()
        if kernel.exited:
            return []
        try:
            exited = await kernel.end(EXIT_GRACE if self._progress.interrupted else limit)
        except asyncio.CancelledError:
            self._progress.interrupted = True
            await kernel.end(EXIT_GRACE)
        else:
            if self._progress.interrupted:
                return []
            if exited.cause == "late":
                said = f"its exit handlers ran past the limit of {limit:g} s; raise --timeout"
                return [("Timeout", Denial(said))]
            if exited.returncode or exited.cause not in (None, "killed"):
                said = f"the kernel died as its exit handlers ran: {describe(exited)}"
                return [("KernelDied", Denial(said))]
        return []

    def _limit_at_the_end(self) -> float:
        """The seconds that threads and exit handlers may take. There is always a limit."""
        return CELL_TIMEOUT if (limit := self._limit()) == math.inf else max(limit, 1)

    def _fail_at_the_end(self, kind: str, message: str) -> None:
        index = len(self._progress.cells) - 1
        step = self._plan.steps[index]
        self._fail(index, judge.problem_at(step, None, kind, message, self._secrets), shown=False)

    async def _call(self, work: Coroutine[Any, Any, Result]) -> Result:
        task = asyncio.create_task(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self._progress.interrupted = True
            self._state.interrupt(insist=True)
            return await task

    def _limit(self) -> float:
        own = self._plan.execution.timeout or self._session.policy.timeout or math.inf
        return min(own, max(0.001, self._time_left()))

    def _time_left(self) -> float:
        spent = self._inherited_seconds + time.perf_counter() - self.began
        return (self._rules.notebook_timeout or math.inf) - spent

    def _with_true_limit(self, problem: Problem | None) -> Problem | None:
        if problem is None or problem.kind != "timeout":
            return problem
        if self._time_left() <= 0:
            limit, remedy = self._rules.notebook_timeout, "raise --notebook-timeout"
            return replace(
                problem, message=f"the notebook ran past its limit of {limit:g} s; {remedy}"
            )
        if limit := self._plan.execution.timeout:
            remedy = "raise metadata.execution.timeout"
            return replace(problem, message=f"the cell ran past its limit of {limit:g} s; {remedy}")
        return problem

    def _fail(self, index: int, problem: Problem, *, shown: bool) -> None:
        self._progress.failures.append(problem)
        cells = self._progress.cells
        cells[index] = replace(cells[index], status=problem.kind)
        outputs = self._session._state.log.outputs(index)
        if not (shown and any(output["output_type"] == "error" for output in outputs)):
            self._added[index] = judge.as_output(problem)

    def mark(self) -> None:
        """Say in the notebook which cells failed, and which were not reached."""
        cells = self._progress.cells
        if self._progress.failures or self._progress.interrupted:
            for index, step in enumerate(self._plan.steps):
                if index >= len(cells):
                    step.cell["metadata"]["kpool"] = {"status": "not_run"}
                elif cells[index].status != "ok":
                    step.cell["metadata"]["kpool"] = {"status": "failed"}
