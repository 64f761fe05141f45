"""The one path that every cell takes: hooks, the kernel, bounded output, hooks, a `Result`."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any

from . import denials
from .audit import Origin
from .cell_flow import CellFlow, Request
from .errors import Closed
from .execution import Execution
from .hook_chain import HookChain
from .kernels import events
from .kernels.kernel import Kernel, describe
from .kernels.languages import Language
from .monitor import Monitor
from .outcome import removal
from .policy import Policy
from .result import Result
from .transcript import Transcript

_DENIALS_KEPT = 64


class Engine:
    """Keeps a working kernel under a session. Its callers take turns."""

    def __init__(
        self,
        kernel: Kernel,
        language: Language,
        policy: Policy,
        new_kernel: Callable[[], Awaitable[Kernel]],
        as_notebook: bool,
        name: str | None,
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
        self.origin = Origin(self.id, name, language.name)
        self.cells_run = 0
        self.denied: dict[denials.Flag, None] = {}
        """The flags that would have granted what its cells were refused."""
        self._monitor = monitor
        self._new_kernel = new_kernel
        self._cells: set[CellFlow] = set()  # the one that is running, and any that its hooks run
        self._stopping: asyncio.Task[None] | None = None
        self._loss: str | None = None  # a loss of state that no result has told of yet
        self._reported: events.Exited | None = None

    async def ready(self) -> Kernel:
        """The kernel, once it is idle, and replaced if it has died."""
        await self._settle()
        if exited := self.kernel.exited:
            if exited is not self._reported:
                self._loss = f"The kernel had died before this cell: {describe(exited)}"
                self._loss = ". ".join(filter(None, (self._loss, removal(exited))))
            self.kernel.restart()
        await self._started()
        return self.kernel

    async def restart(self, trace: dict[str, Any] | None = None) -> None:
        await self._settle()
        self._loss = None
        self.kernel.restart(trace)
        await self._started()

    def interrupt(self, *, insist: bool = False) -> None:
        for cell in self._cells:  # it may still be with its hooks, or waiting for a new kernel
            cell.interrupted = True
        if self.execution:
            self.execution.interrupt(insist=insist or self.language.interrupt_may_stall)

    async def close(self) -> None:
        self.closed = True
        await self.kernel.close()
        if self._stopping:
            await self._stopping

    def check_open(self) -> None:
        if self.closed:
            raise Closed("the session is closed; ask the pool for another")

    async def run(self, chain: HookChain, transcript: Transcript, request: Request) -> Result:
        transcript.begin(chain.cell.code)
        cell = CellFlow(chain, transcript, request, lambda: self.interrupt(insist=True))
        self._cells.add(cell)
        self.cells_run += 1
        number = self.origin.cell if self.as_notebook else self.cells_run
        try:
            result = await self._run(cell, chain)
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

    async def _run(self, cell: CellFlow, chain: HookChain) -> Result:
        answer = await chain.before_cell()
        if answer:
            shown = {"output_type": "execute_result", "data": {"text/plain": answer.text}}
            for output in [*answer.outputs, *([] if answer.text is None else [shown])]:
                await cell.emit(events.message_of(events.checked_output(output)))
        elif chain.rejection is None:
            await self._execute(cell)
        result = cell.result(self.kernel.sandbox)
        if not chain.has_after_cell:
            return result
        for output in await chain.after_cell(result):
            await cell.emit(events.message_of(output))
        return cell.result(self.kernel.sandbox)

    async def _execute(self, cell: CellFlow) -> None:
        kernel, request, outcome = await self.ready(), cell.request, cell.outcome
        if cell.interrupted:
            outcome.fail("interrupted", "the cell was interrupted before it began")
            return
        if self._loss and self.as_notebook:
            outcome.fields["state_lost"] = True
            outcome.fail("crashed", self._loss)
            return
        stdin = "" if request.stdin is None and not self.as_notebook else request.stdin
        if kernel.proxy:
            kernel.proxy.refused.clear()
        cell.sent = True
        code = cell.chain.cell.code
        execution = self.execution = Execution(kernel, code, stdin, request.timeout, request.silent)
        self.times = execution.times
        try:
            await execution.pump(cell.emit)
        except BaseException:
            self._stopping = asyncio.create_task(execution.abandon())
            raise
        finally:
            self.execution = None
        if execution.exited:
            self.check_open()
        reply = execution.reply["content"] if execution.reply else {}
        cell.transcript.cells[-1]["execution_count"] = reply.get("execution_count")
        if execution.exited or _asked_to_exit(reply):
            outcome.fields["state_lost"] = True
            kernel.restart()
            self._reported = execution.exited
        else:
            for content, parent in cell.transcript.take_widget_updates():
                kernel.send("comm_msg", content, parent=parent)

        outcome.record_reply(execution, await cell.error(reply), not self.as_notebook)
        if self.as_notebook and execution.reply:
            await cell.take_incidents(execution.reply)
        left = self.language.exit_ends_kernel and not self.as_notebook
        outcome.record_ending(execution, request.timeout, self.policy, exit_is_ok=left)
        self._explain(cell, execution, kernel)
        if self._loss:
            outcome.fields["state_lost"] = True
            outcome.note(self._loss)
            self._loss = None

    def _explain(self, cell: CellFlow, execution: Execution, kernel: Kernel) -> None:
        """Say what the policy denied. A cell that goes on regardless may make a later one fail."""
        outcome, code = cell.outcome, cell.chain.cell.code
        status, error = outcome.fields["status"], outcome.fields.get("error")
        stderr = outcome.stream("stderr")
        if kernel.proxy and kernel.proxy.refused:
            denial = denials.by_proxy(kernel.proxy.refused)
        elif execution.summary.fork_refused:
            denial = denials.too_many_processes(self.policy)
        elif status == "error" and error:
            sandbox = kernel.sandbox.name
            denial = denials.explain(error, code, stderr, self.policy, kernel.grants, sandbox)
        elif stderr:
            denial = denials.Denial(flags=denials.wanted_packages(stderr))
        else:
            return
        if status != "ok":
            outcome.note(denial.sentence)
        if len(self.denied) < _DENIALS_KEPT:
            self.denied |= dict.fromkeys(denial.flags)

    async def _settle(self) -> None:
        """Wait for the end of a cell whose caller was cancelled."""
        self.check_open()
        if self._stopping:
            await asyncio.shield(self._stopping)
            self._stopping = None
            self.check_open()

    async def _started(self) -> None:
        try:
            if self.kernel.lost:
                fresh = await self._new_kernel()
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
