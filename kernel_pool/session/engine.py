"""The one path that every cell takes: hooks, the kernel, bounded output, hooks, a `Result`."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any

from ..errors import Closed
from ..formats.terminal import log_line
from ..hooks import Cell
from ..kernels import events
from ..kernels.execution import Execution
from ..kernels.kernel import Kernel, describe
from ..kernels.languages import Language
from ..policy import Policy
from ..result import Result
from ..sandboxes import denials
from .audit import Origin
from .cell_flow import CellFlow, Request
from .history import History, Step
from .hook_chain import HookChain
from .monitor import Monitor
from .outcome import removal
from .safeguards import Safeguards
from .transcript import Transcript

log = logging.getLogger("kernel_pool")

_DENIALS_KEPT = 64
_SET_UP_TIMEOUT = 60
_EXIT_LIMIT, _JUPYTERS_EXIT_LIMIT = 30, 5

Perform = Callable[[CellFlow], Awaitable[None]]


class Engine:
    """Keeps a working kernel under a session. Its callers take turns."""

    def __init__(
        self,
        kernel: Kernel,
        language: Language,
        policy: Policy,
        new_kernel: Callable[[Language], Awaitable[Kernel]],
        as_notebook: bool,
        monitor: Monitor,
    ) -> None:
        """`as_notebook` follows nbclient: `input()` is an error, and so is `sys.exit(0)`. So, too,
        is a failure that the kernel only shows, and no cell runs on once the state is lost.
        """
        self.id = os.urandom(8).hex()
        self.kernel = kernel
        self.language = language
        self.policy = policy
        self.as_notebook = as_notebook
        self.closed = False
        self.execution: Execution | None = None
        self.times: dict[str, Any] = {}
        """Those of the last cell."""
        self.origin = Origin(self.id, None, language.name)
        self.cells_run = 0
        self.denied: dict[denials.Flag, None] = {}
        """The flags that would have granted what its cells were refused."""
        self.safeguards = Safeguards(policy, language.dialect, as_notebook)
        self.companions: dict[Language, Engine] = {}
        """For the cells of a Python session that are in other languages."""
        self.racers: list[Engine] = []
        self.history = History()
        self.memory: dict[str, Any] = {}
        """The hooks'. It is changed in place, since the cell that is running holds it."""
        self.later: Sequence[str] | None = None
        self.left_behind: tuple[str, ...] = ()
        """What its state had before it was forked, and has no more."""
        self.loss: str | None = None
        """A loss of state that no result has told of yet."""
        self.cut_short: str | None = None
        """Why its exit handlers did not finish."""
        self.why_closed: tuple[type[Closed], str] = (
            Closed,
            "the session is closed; ask the pool for another",
        )
        self._monitor = monitor
        self._new_kernel = new_kernel
        self._cells: set[CellFlow] = set()  # the one that is running, and any that its hooks run
        self._stopping: asyncio.Task[None] | None = None
        self._reported: events.Exited | None = None

    @property
    def family(self) -> list["Engine"]:
        return [self, *self.companions.values()]

    def like(self, kernel: Kernel, language: Language | None = None) -> "Engine":
        """Another of the same session's kind. Unless it is a companion, it has the same past."""
        about = self.policy, self._new_kernel, self.as_notebook, self._monitor
        made = Engine(kernel, language or self.language, *about)
        made.origin.notebook, made.denied = self.origin.notebook, self.denied.copy()
        if language is None:
            made._take_past(self)
        return made

    def take_over(self, other: "Engine") -> None:
        """Go on with the kernel of `other`, which is then of no use. Ours is killed."""
        old, self.kernel = self.kernel, other.kernel
        self._take_past(other)
        old.discard()

    @property
    def _is_jupyters(self) -> bool:
        return bool(self.safeguards.local_run and self.safeguards.local_run.interactive)

    @property
    def _exit_limit(self) -> float:
        """A front end's user is waiting for a restart, so that has as long as a stock kernel."""
        return _JUPYTERS_EXIT_LIMIT if self._is_jupyters else self.policy.timeout or _EXIT_LIMIT

    def with_its_end(self, result: Result) -> Result:
        """For the only cell of a session that has been closed."""
        if not (result.ok and self.cut_short):
            return result
        failed = {"status": "timeout", "message": self.cut_short, "exit_code": 1}
        return result.model_copy(update=failed)

    async def companion(self, language: Language) -> "Engine":
        if language not in self.companions:
            made = self.like(await self._confined(language), language)
            if self.closed:
                await made.close()
                self.check_open()
            self.companions[language] = made
        self.safeguards.extend_to(self.companions[language].safeguards)
        return self.companions[language]

    async def ready(self) -> Kernel:
        """The kernel, once it is idle, and replaced if it has died."""
        await self.settle()
        if exited := self.kernel.exited:
            if exited is not self._reported:
                self.loss = f"The kernel had died before this cell: {describe(exited)}"
                self.loss = ". ".join(filter(None, (self.loss, removal(exited))))
            self._replace()
        await self._started()
        return self.kernel

    async def restart(self, trace: dict[str, Any] | None = None) -> None:
        await self.settle()
        self.loss = None
        if self.kernel.forked_python:
            self.kernel.supervisor.note_restart()
        self._replace(trace)
        while self.companions:
            self.companions.popitem()[1].kernel.discard()
        await self._started()

    def interrupt(self, *, insist: bool = False) -> None:
        for cell in self._cells:  # it may still be with its hooks, or waiting for a new kernel
            cell.interrupted = True
        if self.execution:
            self.execution.interrupt(insist=insist or self.language.interrupt_may_stall)
        for other in (*self.companions.values(), *self.racers):
            other.interrupt(insist=insist)

    def defer(self, work: Coroutine[Any, Any, None]) -> None:
        """Do this before the next call, whatever becomes of the current one."""
        earlier = self._stopping

        async def later() -> None:
            with contextlib.closing(work):
                if earlier:
                    await earlier
                await work

        self._stopping = asyncio.create_task(later())

    async def settle(self) -> None:
        """Wait for what is deferred, such as the end of a cell whose caller was cancelled."""
        self.check_open()
        if self._stopping:
            await asyncio.shield(self._stopping)
            self._stopping = None
            self.check_open()

    async def close(self) -> None:
        self.closed = True
        others = (*self.companions.values(), *self.racers)
        kernel, was_alive = self.kernel, not self.kernel.exited
        await asyncio.gather(*(each.close() for each in others), self._close_kernel(kernel))
        if was_alive and kernel.exited and kernel.exited.cause == "late":
            remedy = "save in a cell" if self._is_jupyters else "raise --timeout (timeout=)"
            limit = f"the limit of {self._exit_limit:g} s"
            self.cut_short = f"its exit handlers ran past {limit}, and were killed; {remedy}"
            log.warning("kpool: a session was closed, and %s", self.cut_short)
        if self._stopping:
            await self._stopping

    async def _close_kernel(self, kernel: Kernel) -> None:
        try:
            if self._is_jupyters:
                await kernel.end(self._exit_limit)
                if said := await self.safeguards.last_look(kernel):
                    log.warning("kpool: as a kernel ended: %s", log_line(said))
        finally:
            await kernel.close(self._exit_limit)

    def check_open(self) -> None:
        if self.closed:
            raise self.why_closed[0](self.why_closed[1])

    async def run(
        self, chain: HookChain, transcript: Transcript, request: Request, perform: Perform
    ) -> Result:
        """`perform` has a kernel run the cell, once the hooks have let it pass."""
        transcript.begin(chain.cell.code)
        cell = CellFlow(chain, transcript, request, lambda: self.interrupt(insist=True))
        self._cells.add(cell)
        self.cells_run += 1
        number = self.origin.cell if self.as_notebook else self.cells_run
        try:
            result = await self._run(cell, chain, perform)
        except BaseException as error:
            if cell.sent and not request.ours:
                gave_up = f"its call ended with {type(error).__name__}"
                result = Result(status="interrupted", message=gave_up, sandbox=self.kernel.sandbox)
                self._monitor.ran(self.origin, number, chain.cell.code, result)
            raise
        finally:
            self._cells.discard(cell)
        if not request.ours:
            self._monitor.ran(self.origin, number, chain.cell.code, result)
        return result

    def aside(self, code: str, timeout: float | None, stdin: str | None = None) -> CellFlow:
        """For `execute`: a cell of ours, which passes no hook and is kept nowhere."""
        chain = HookChain((), Cell(code, self.language.name, 0, self.id), contextlib.nullcontext)
        (transcript := Transcript(None)).begin(code)
        request = Request(timeout, stdin, None, silent=True, ours=True)
        return CellFlow(chain, transcript, request, lambda: None)

    async def _run(self, cell: CellFlow, chain: HookChain, perform: Perform) -> Result:
        answer = await chain.before_cell()
        for output in chain.preface:
            await cell.emit(events.message_of(output))
        if answer:
            shown = {"output_type": "execute_result", "data": {"text/plain": answer.text}}
            for output in [*answer.outputs, *([] if answer.text is None else [shown])]:
                await cell.emit(events.message_of(events.checked_output(output)))
        elif chain.rejection is None:
            await perform(cell)
        await cell.flush()
        result = cell.result(self.kernel.sandbox)
        if not chain.has_after_cell:
            return result
        for output in await chain.after_cell(result):
            await cell.emit(events.message_of(output))
        await cell.flush()
        return cell.result(self.kernel.sandbox)

    async def execute(self, cell: CellFlow, code: str | None = None, **metadata: Any) -> None:
        """Run the cell on this kernel, or `code` in its place."""
        kernel, request, outcome = await self.ready(), cell.request, cell.outcome
        if not request.ours and not (self.loss and self.as_notebook):
            if not await self.safeguards.before(cell, kernel):
                return
            metadata |= await self.safeguards.set_up(cell, kernel, self._run_ours)
            kernel = await self.ready()
        if cell.interrupted:
            outcome.fail("interrupted", "the cell was interrupted before it began")
            return
        if self.loss and self.as_notebook:
            outcome.fields["state_lost"] = True
            outcome.fail("crashed", self.loss)
            return
        code = cell.chain.cell.code if code is None else code
        stdin = "" if request.stdin is None and not self.as_notebook else request.stdin
        execution = self.execution = self._send(cell, kernel, code, stdin, metadata)
        self.times = execution.times
        try:
            if cell.snapshot:
                await cell.snapshot.born()
            execution.limit(request.timeout)
            await execution.pump(cell.emit)
        except BaseException:
            self.defer(execution.abandon())
            raise
        finally:
            self.execution = None
            if not kernel.forks and "kpool_parcel" not in metadata:
                self.history.add(Step(code, stdin, request.timeout, execution.status))
        if execution.exited:
            self.check_open()
        await self._conclude(cell, execution, kernel)

    async def _conclude(self, cell: CellFlow, execution: Execution, kernel: Kernel) -> None:
        """Fill in the cell's outcome, now that it has ended."""
        outcome = cell.outcome
        missing = self.left_behind  # which a new kernel would forget
        self._carry_on(cell, execution, kernel)
        await self._record(cell, execution)
        if missing and outcome.fields["status"] == "timeout":
            outcome.note(
                f"It may have waited for what did not survive a fork: {', '.join(missing)}; "
                "start that again in this session"
            )
        found = await self.safeguards.after(cell, kernel, execution.summary.quiet)
        if not any(denial.flags for _, denial in found):
            self._explain(cell, execution, kernel)
        await self.safeguards.fail(cell, kernel, found)
        self.note_denied(flag for _, denial in found for flag in denial.flags)
        if self.loss and not cell.request.ours:
            outcome.fields["state_lost"] = True
            outcome.note(self.loss)
            self.loss = None

    def note_denied(self, flags: Iterable[denials.Flag]) -> None:
        if len(self.denied) < _DENIALS_KEPT:
            self.denied |= dict.fromkeys(flags)

    async def _run_ours(self, code: str) -> str:
        """Returns its status."""
        await self.execute(cell := self.aside(code, _SET_UP_TIMEOUT))
        return cell.outcome.fields["status"]

    def _send(
        self, cell: CellFlow, kernel: Kernel, code: str, stdin: str | None, metadata: dict[str, Any]
    ) -> Execution:
        if proxy := kernel.supervisor.proxy:
            proxy.refused.clear()
        cell.sent = True
        if cell.snapshot:
            metadata["kpool_snapshot"] = cell.snapshot.id
        if watch := cell.request.watch:
            kernel.overhear = watch.overhear
        elif not self.as_notebook:
            metadata["kpool_terse"] = True
        return Execution(kernel, code, stdin, cell.request.silent, metadata, watch and watch.asked)

    def _carry_on(self, cell: CellFlow, execution: Execution, kernel: Kernel) -> None:
        """Replace a kernel that has ended, unless a snapshot is to, or it was only a trial."""
        if execution.exited or _asked_to_exit(execution.answer):
            cell.outcome.fields["state_lost"] = True
            if not (execution.exited and (cell.request.atomic or "trial" in kernel.confinement)):
                self._replace()
            self._reported = execution.exited
        else:
            for content, parent in cell.transcript.take_widget_updates():
                kernel.send("comm_msg", content, parent=parent)

    async def _record(self, cell: CellFlow, execution: Execution) -> None:
        request, reply, watch = cell.request, execution.answer, cell.request.watch
        count = cell.count or reply.get("execution_count")
        cell.transcript.cells[-1]["execution_count"] = count
        if watch:
            watch.reply = {**reply, "execution_count": count}
        cell.outcome.record_reply(execution, await cell.error(reply), not self.as_notebook)
        if not (self.as_notebook or (watch and watch.asked)):  # there is no pager
            for page in events.pages(reply):
                await cell.emit(events.message_of(page))
        if self.as_notebook and execution.reply:
            await cell.take_incidents(execution.reply)
        left = self.language.exit_ends_kernel and not self.as_notebook
        cell.outcome.record_ending(
            execution, request.timeout, self.policy, exit_is_ok=left, atomic=request.atomic
        )

    def _explain(self, cell: CellFlow, execution: Execution, kernel: Kernel) -> None:
        """Say what the policy denied. A cell that goes on regardless may make a later one fail."""
        outcome, code = cell.outcome, cell.chain.cell.code
        status, error = outcome.fields["status"], outcome.fields.get("error")
        stderr = outcome.stream("stderr")
        supervisor = kernel.supervisor
        if status == "out_of_memory" and supervisor.users > 1 + cell.request.atomic:
            outcome.note("Its branches and checkpoints count towards the same limit")
        if supervisor.proxy and supervisor.proxy.refused:
            denial = denials.by_proxy(supervisor.proxy.refused)
        elif (
            status == "error"
            and error
            and (why := denials.by_branch(error, stderr, kernel.confinement))
        ):
            denial = denials.Denial(why)
        elif execution.summary.fork_refused:
            denial = denials.too_many_processes(self.policy)
        elif status == "error" and error:
            sandbox = kernel.sandbox.name
            denial = denials.explain(error, code, stderr, self.policy, supervisor.grants, sandbox)
        elif stderr:
            denial = denials.Denial(flags=denials.wanted_packages(stderr))
        else:
            return
        if status != "ok":
            outcome.note(denial.sentence)
        if cell.request.watch:
            cell.request.watch.denied = denial.flags
        self.note_denied(denial.flags)

    def _take_past(self, other: "Engine") -> None:
        self.history, self.left_behind = other.history.copy(), other.left_behind
        self.loss = other.loss
        self.memory.clear()
        self.memory.update(other.memory)

    def _replace(self, trace: dict[str, Any] | None = None) -> None:
        self.history, self.left_behind = History(), ()
        self.memory.clear()
        self.kernel.restart(trace)

    async def _confined(self, language: Language) -> Kernel:
        """A kernel in a new sandbox, which is to change no more files than ours may."""
        kernel = await self._new_kernel(language)
        if self.kernel.confinement:
            kernel.confinement = self.kernel.confinement.copy()
            kernel.restart()
        return kernel

    async def _started(self) -> None:
        try:
            if self.kernel.lost:
                fresh = await self._confined(self.language)
                self.kernel = fresh
                if self.closed:
                    await fresh.close()
            await self.kernel.started()
        finally:
            self.check_open()


def _asked_to_exit(reply: dict[str, Any]) -> bool:
    """IPython's `exit()` answers, and ends the kernel a moment later."""
    with contextlib.suppress(TypeError, AttributeError):
        payloads = reply.get("payload") or ()
        return any(p.get("source") == "ask_exit" and not p.get("keepkernel") for p in payloads)
    return False
