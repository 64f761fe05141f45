"""The life of a cell, from top to bottom: hooks, the kernel, its outputs, hooks, a `Result`.

Every cell comes this way, whichever front end sent it. `CellRun.run` lists the steps, and the
methods below it follow in the same order. `Outcome`, at the end, records how the cell ended.
"""

import asyncio
import contextlib
import inspect
import math
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import plugins
from ..errors import CannotFork, InvalidRequest
from ..hooks import Cell
from ..inside import protocol
from ..inside.protocol import Key
from ..kernels import outputs
from ..kernels.kernel import Code, Execution, Kernel, describe, removal
from ..policy import Policy
from ..result import CellError, Finding, Output, Result, Status, Usage
from ..sandboxes.denials import Flag
from ..state.checkpoints import Checkpoints
from ..state.log import CellLog
from ..state.state import Slot, State
from ..state.undo import Step, UndoHistory
from . import atomic, magics, undoing
from .audit import Origin
from .hook_chain import HookChain, Lend
from .monitor import Monitor
from .safeguards import Ended, Safeguards

if TYPE_CHECKING:
    from ..runner.resuming import Resumer

MAX_INPUT = 4 << 20  # characters of code, and of standard input
OWN_TIMEOUT = 60  # seconds, for code that kpool runs for its own purposes

_TO_SKIP = 2  # seconds
_UNWATCHED = "this kernel cannot tell of withheld variables, or of failures in threads and commands"
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# A request for memory that was refused, so that the kernel lived on.
_NO_MEMORY = re.compile(
    r"^((_Array|Arrow)?MemoryError|OutOfMemoryException):|^RangeError: Array buffer allocation"
)
_NO_MEMORY_LEFT = re.compile(r"Fatal (JavaScript|process) out of memory|x\w*alloc: cannot allocate")

OnOutput = Callable[[Output], Any]
Perform = Callable[["CellRun"], Awaitable[None]]


@dataclass
class Watch:
    """How a Jupyter front end follows a cell."""

    show: Callable[[protocol.Message], Awaitable[None]]
    """Gets each message of the cell. Its outputs have passed the hooks."""
    overhear: Callable[[Kernel, protocol.Message | protocol.Exited], None]
    """Gets what the kernel says after the cell, which has not passed the hooks."""
    asked: protocol.Message | None = None
    """The execute request, if the front end itself sent the cell."""
    room: float = math.inf
    """How many more bytes of its outputs may be kept."""
    reply: dict[str, Any] = field(default_factory=dict)
    denied: tuple[Flag, ...] = ()
    """The flags that would have granted what the cell was refused."""


@dataclass(frozen=True)
class Request:
    """How to run a cell."""

    timeout: float | None
    stdin: str | None = None
    on_output: OnOutput | None = None
    silent: bool = False
    """Leave the cell out of the session's notebook and of the kernel's count of cells."""
    internal: bool = False
    """The code is kpool's own. Only the hook of `--secret` sees it, and it is not audited."""
    atomic: bool = False
    replay: bool = False
    watch: Watch | None = None


class Context:
    """What the cells of one session share: its state, and what outlasts a rollback."""

    def __init__(
        self, state: State, monitor: Monitor, max_checkpoints: int, as_notebook: bool
    ) -> None:
        """`as_notebook` follows nbclient. Then `input()`, `sys.exit(0)` and a failure that the
        kernel only shows are errors, and no cell runs once the state has been lost.
        """
        self.state, self.monitor, self.as_notebook = state, monitor, as_notebook
        self.origin = Origin(os.urandom(8).hex(), None, state.main.language.name)
        self.checkpoints = Checkpoints(max_checkpoints)
        self.undo = UndoHistory(state, self.checkpoints)
        """It is off until its `keep` is called."""
        self.refusal_told = ""
        """The reason for having no undo that the user was last given."""
        self.safeguards = Safeguards(state.policy, as_notebook)
        self.cells_run = 0
        self.running: list[CellRun] = []
        """The cell that is running, and any that its hooks are running."""
        self.times: dict[str, Any] = {}
        """When the last cell started and ended, under nbclient's names."""
        self.later: Sequence[str] | None = None
        """The code of the cells to come, if a notebook is being run."""
        self.last_failure: tuple[str, Result] | None = None
        self.atomic_cells: magics.AtomicCells | None = None
        """Set while `%atomic on` holds."""
        self.resumer: Resumer | None = None
        """The states that `run_notebook` has kept."""

    def for_fork(self, state: State) -> "Context":
        made = Context(state, self.monitor, self.checkpoints.limit, self.as_notebook)
        made.origin.notebook = self.origin.notebook
        made.safeguards.denied = self.safeguards.denied.copy()
        return made

    def internal_cell(self, timeout: float | None = OWN_TIMEOUT) -> "CellRun":
        """A cell for kpool's own code, which passes no hook. Call its `execute`."""
        cell = CellRun(self, "", Request(timeout, silent=True, internal=True))
        cell.log.begin("")
        return cell

    async def run_internal(
        self, code: str, timeout: float | None = OWN_TIMEOUT, slot: Slot | None = None
    ) -> "Outcome":
        cell = self.internal_cell(timeout)
        await cell.execute(code, slot)
        return cell.outcome


def check_cell(code: object, stdin: object = None, on_output: object = None) -> None:
    for what, text in (("code", code), ("stdin", "" if stdin is None else stdin)):
        if not isinstance(text, str):
            raise InvalidRequest(f"{what} must be text, not {type(text).__name__}")
        if len(text) > MAX_INPUT:
            raise InvalidRequest(
                f"{what} has {len(text):,} characters, over the limit of {MAX_INPUT:,}; "
                "put large data in a file"
            )
    if on_output is not None and not callable(on_output):
        raise InvalidRequest(f"on_output must be a function, not {type(on_output).__name__}")


def time_limit(timeout: float | None, policy: Policy) -> float | None:
    """The seconds that a cell may take, or None for no limit."""
    if timeout is None:
        return policy.timeout
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise InvalidRequest(f"timeout is {timeout!r}; give a number of seconds above 0")
    return None if math.isinf(timeout) else timeout


class CellRun:
    """Runs one cell. The caller must hold the session's turn."""

    def __init__(self, context: Context, code: str, request: Request, logged: bool = True) -> None:
        self.context, self.state = context, context.state
        self.code, self.request = code, request
        self.logged = logged and not request.silent
        """Whether the cell goes in the session's notebook."""
        self.log = self.state.log if self.logged else CellLog(None)
        self.outcome = Outcome()
        self.findings: list[Finding] = []
        self.hooks: HookChain | None = None
        self.sent = False
        """Whether a kernel has been asked to run the cell."""
        self.snapshot: State | None = None
        """An atomic cell's fork, if it is still on its way. The kernel makes it before the cell."""
        self.count: int | None = None
        """The execution count to show, where a companion kernel has another."""
        self.step: Step | None = None
        """Its place in the history that undo follows."""
        self._interrupts = self.state.interrupts
        self._raw_error: str | None = None  # its name, before the hooks saw it
        self._streaming: protocol.Message | None = None  # the parent of text that hooks may hold

    @property
    def interrupted(self) -> bool:
        return self.state.interrupts > self._interrupts

    @property
    def rejection(self) -> str | None:
        return self.hooks and self.hooks.rejection

    @property
    def id(self) -> str | None:
        """The id that its front end gave the cell."""
        found = self._from_front_end("cellId")
        return found[:256] if found and isinstance(found, str) else None

    @property
    def deleted_ids(self) -> list[Any]:
        found = self._from_front_end("deletedCells")
        return found if isinstance(found, list) else []

    def _from_front_end(self, key: str) -> object:
        asked = self.request.watch and self.request.watch.asked
        return asked["metadata"].get(key) if asked else None

    async def run(self, hooks: Sequence[Any], lend: Lend, perform: Perform | None = None) -> Result:
        """Run the cell. `lend` gives a hook the session. `perform` replaces the kernel's step."""
        written = self.code
        magic = await self._choose_hooks(hooks, lend)
        self.log.begin(written)
        self.context.running.append(self)
        self.context.cells_run += 1
        number = self.context.origin.cell if self.context.as_notebook else self.context.cells_run
        try:
            may_run = not self.context.undo.is_on or await magics.prepare_undo(self)
            if may_run and await self._before_cell():
                await (perform or CellRun._perform)(self)
            result = await self._after_cell()
        except BaseException as error:
            if self.sent:
                self.outcome = Outcome()
                self.outcome.fail("interrupted", f"its call ended with {type(error).__name__}")
                self._record(number, self.result())
            raise
        finally:
            self.context.running.remove(self)
        self._record(number, result)
        if self.hooks and not self.request.internal:
            result = self.hooks.masked(result)
        is_about_another_cell = magic and self.code == written
        if result.status not in ("ok", "rejected") and self.logged and not is_about_another_cell:
            brief = result.model_copy(update={"outputs": [], "stdout": ""})
            self.context.last_failure = self.code, brief
        return result

    # 1. Hooks may rewrite the cell, answer for it, or reject it.

    async def _choose_hooks(self, hooks: Sequence[Any], lend: Lend) -> str | None:
        """Returns the name of the cell's magic, if a hook answers that."""
        context, magic = self.context, None
        if self.request.internal:
            hooks = [hook for hook in hooks if getattr(hook, "_masks", False)]
        elif self.logged and "%" in self.code:
            magic, hooks = await magics.with_answering_hook(context, self.code, hooks)
        if hooks:
            about = context.origin.language, len(self.state.log.cells) + self.logged
            memory, session = self.state.main.memory, context.origin.session
            cell = Cell(self.code, *about, session, None, memory, context.later, magic)
            self.hooks = HookChain(hooks, cell, lend)
            self.findings = self.hooks.findings
        return magic

    async def _before_cell(self) -> bool:
        """Returns whether the code is to run."""
        if not self.hooks:
            return True
        answered, outputs = await self.hooks.before_cell()
        self.code = self.hooks.cell.code
        for output in outputs:
            await self.show(output)
        return not answered and self.rejection is None

    # 2. A kernel runs it.

    async def _perform(self) -> None:
        if "%" in self.code or self.context.atomic_cells:
            await magics.perform(self)
        elif self.request.atomic:
            await atomic.execute(self, self.code)
        else:
            await self.execute(self.code)
        if self.step or self.outcome.state_lost or self.outcome.status == "out_of_memory":
            await undoing.end_step(self)

    async def execute(
        self, code: str, slot: Slot | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        """Run `code` as this cell, on the main kernel unless a companion's `slot` is given."""
        slot, metadata = slot or self.state.main, metadata or {}
        if not await self._prepare(slot, metadata):
            return
        kernel, left_behind = slot.kernel, slot.left_behind
        if follows := self.context.undo.limit and slot is self.state.main:
            metadata[Key.BACKGROUND] = True
            self.context.undo.note_still(False)
        with self.state.executing(slot, self._order(code, kernel, metadata)) as execution:
            self.sent = True
            if self.logged:
                self.context.times = execution.times
            if self.snapshot:
                await self._wait_for_snapshot(self.snapshot, execution)
            execution.start_clock()
            while message := await execution.next_message():
                await self._take(message)
        if follows and not execution.lost_state:
            self.context.undo.note_still(not execution.facts.get("background"))
        self._keep_a_kernel(slot, execution)
        await self._read_reply(slot, execution)
        if left_behind and self.outcome.status == "timeout":
            self.outcome.note(
                f"It may have waited for what did not survive a fork: {', '.join(left_behind)}; "
                "start that again in this session"
            )
        elif left_behind and kernel.trial == "candidate" and not kernel.forks:
            self.outcome.note(f"Its replay left behind {', '.join(left_behind)}")
        await self._check_afterwards(slot, execution)

    async def _prepare(self, slot: Slot, metadata: dict[str, Any]) -> bool:
        """Get the kernel ready. Returns False, having failed the cell, if it must not run."""
        context = self.context
        if not (kernel := await self.state.ready(slot)).forks:
            await slot.history.note_files(kernel)
        if not self.request.internal and not (slot.loss and context.as_notebook):
            if why := context.safeguards.before(slot):
                await self.fail("TokenExposed", why)
                return False
            if context.safeguards.local_run:
                metadata |= await self._start_notes(slot)
        if self.interrupted and self in context.running:
            self.outcome.fail("interrupted", "the cell was interrupted before it began")
            return False
        if slot.loss and context.as_notebook:
            self.outcome.state_lost = True
            self.outcome.fail("crashed", slot.loss)
            return False
        return True

    async def _start_notes(self, slot: Slot) -> dict[str, str]:
        """Have a new kernel note what its cells cannot find. Returns the cell's metadata."""
        local_run = self.context.safeguards.local_run_of(slot)
        assert local_run is not None
        code, metadata = await local_run.set_up(slot.kernel, slot.language.dialect)
        if code:
            status = (await self.context.run_internal(code, slot=slot)).status
            if status == "interrupted":
                local_run.forget_set_up()
            elif status != "ok":
                self.findings.append(Finding(rule="unwatched", message=_UNWATCHED))
            await self.state.ready(slot)
        return metadata

    def _order(self, code: str, kernel: Kernel, metadata: dict[str, Any]) -> Code:
        request, watch = self.request, self.request.watch
        if proxy := kernel.supervisor.proxy:
            proxy.refused.clear()
        if self.snapshot:
            metadata[Key.SNAPSHOT] = self.snapshot.main.kernel.id
        if "lsmagic" in code:
            metadata[Key.MAGICS] = sorted(plugins.names(plugins.MAGICS))
        if watch:
            kernel.overheard_by(watch.overhear)
        elif not self.context.as_notebook:
            metadata[Key.TERSE] = True
        stdin = "" if request.stdin is None and not self.context.as_notebook else request.stdin
        return Code(code, request.timeout, stdin, request.silent, metadata, watch and watch.asked)

    async def _wait_for_snapshot(self, snapshot: State, execution: Execution) -> None:
        try:
            await self.state.finish_fork(snapshot)
        except CannotFork:
            self.sent = snapshot.main.kernel.mailbox.was_ready  # if so, the cell runs
            if not self.sent:
                # The kernel skips the cell. An interrupt could come late, and hit the next one.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TO_SKIP):
                        await execution.drain()
                raise

    # 3. Each output passes the hooks, and goes to the log and to the caller.

    async def show(self, output: Output) -> None:
        """Add an output that no kernel sent."""
        await self._take(outputs.message_of(output))

    async def say(self, text: str) -> None:
        """Print kpool's own lines under the cell."""
        if not self.request.silent:
            await self.show({"output_type": "stream", "name": "stdout", "text": f"{text}\n"})

    async def fail(self, name: str, message: str, line: int | None = None) -> None:
        """Fail the cell with an error that no kernel raised."""
        error = {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}
        await self.show({"output_type": "error", **error})
        self.outcome.record_error(self.outcome.shown_error or error, line)

    async def _take(self, message: protocol.Message) -> None:
        if message["metadata"].get(Key.TRUNCATED):
            self.outcome.truncated = True
        if self.count and message["msg_type"] == "execute_result":
            message["content"]["execution_count"] = self.count
        raw = protocol.output_of(message)
        if raw and raw["output_type"] == "stream":
            self._streaming = message["parent_header"]
        else:
            await self._flush()
        if raw is None:
            await self._take_other(message)
            return
        output = await self.hooks.on_output(raw) if self.hooks else raw
        if output is not raw and output != raw:
            self.outcome.hides_value |= raw["output_type"] == "execute_result"
            if output is None:  # a required hook broke
                self.state.interrupt(insist=True)
            if output is None or output.get("text") == "":
                return
            message = outputs.showing(message, output)
        if raw["output_type"] == "error":
            self._raw_error = raw["ename"]
        await self._deliver(message, output or raw)

    async def _take_other(self, message: protocol.Message) -> None:
        """Pass on a message that is no output, such as a widget's or a prompt."""
        watch = self.request.watch
        if self.hooks:
            message = await self.hooks.on_comm(message)
        if self.step and message["msg_type"] == "execute_input":  # a crash leaves no reply
            self.step.count = _whole_number(message["content"].get("execution_count"))
        if watch:
            await watch.show(message)
        # A front end keeps its widgets itself, and answers for them.
        if not (watch and watch.asked and message["msg_type"].startswith("comm_")):
            self.log.add(message)

    async def _flush(self) -> None:
        """Let through the text that hooks have held back in case more of it would come."""
        if self.hooks and (parent := self._streaming) is not None:
            self._streaming = None
            for output in await self.hooks.flush_output():
                await self._deliver(outputs.message_of(output) | {"parent_header": parent}, output)

    async def _deliver(self, message: protocol.Message, output: Output) -> None:
        if watch := self.request.watch:
            await watch.show(message)
            watch.room -= message.get("size", 0)
            if watch.room < 0 and output["output_type"] != "error":
                self.outcome.truncated = True
                return
        self.outcome.add(output)
        self.log.add(message)
        if self.request.on_output and inspect.isawaitable(done := self.request.on_output(output)):
            await done

    # 4. The kernel's reply, or its death, says how the cell ended.

    def _keep_a_kernel(self, slot: Slot, execution: Execution) -> None:
        """Replace a kernel that has ended, unless it was a trial's or a snapshot will do so."""
        if execution.exited or execution.asked_to_exit:
            is_done_with = self.request.atomic or slot.kernel.trial
            if not (execution.exited and is_done_with):
                slot.replace_kernel()
            slot.reported = execution.exited
        else:
            for content, parent in self.log.take_widget_updates():
                slot.kernel.send("comm_msg", content, parent=parent)

    async def _read_reply(self, slot: Slot, execution: Execution) -> None:
        reply, watch, as_notebook = execution.answer, self.request.watch, self.context.as_notebook
        count = self.count or reply.get("execution_count")
        self.log.cells[-1]["execution_count"] = count
        if watch:
            watch.reply = {**reply, "execution_count": count}
        self.outcome.record_reply(execution, await self._error_in(reply), not as_notebook)
        if reply.get("payload") and not (as_notebook or (watch and watch.asked)):  # no pager
            for page in outputs.pages(reply):
                await self.show(page)
        if as_notebook and execution.reply:
            await self._take_incidents(execution.reply)
        may_exit = slot.language.exit_ends_kernel and not as_notebook
        self.outcome.record_ending(execution, self.request, self.state.policy, may_exit)

    async def _error_in(self, reply: dict[str, Any]) -> Output | None:
        """The reply's error, as the hooks let it be seen."""
        if reply.get("status") != "error":
            return None
        # ipykernel has no name for an error in showing the last expression.
        if self.outcome.shown_error and reply["ename"] in (self._raw_error, "NoneType"):
            return self.outcome.shown_error
        error = {name: reply[name] for name in ("ename", "evalue", "traceback")}
        output = {"output_type": "error", **error}
        seen = await self.hooks.on_output(output) if self.hooks else output
        return seen if seen and seen["output_type"] == "error" else None

    async def _take_incidents(self, reply: protocol.Message) -> None:
        """Fail a cell that its kernel calls ok, for an error that it showed or that a thread met.

        Lesser incidents become findings.
        """
        errors, warnings = outputs.incidents(reply)
        self.findings += [Finding(**warning) for warning in warnings]
        if reply["content"].get("status") != "ok":
            return
        if errors and not self.outcome.shown_error:
            await self.show(errors[0])
        if self.outcome.shown_error and self.code.split()[:1] != ["%tb"]:
            line = reply["metadata"].get(Key.SHOWN_AT)
            self.outcome.record_error(self.outcome.shown_error, line)

    # 5. Safeguards say what the sandbox denied, and fail a cell that went wrong for that.

    async def _check_afterwards(self, slot: Slot, execution: Execution) -> None:
        outcome, request = self.outcome, self.request
        if outcome.status == "out_of_memory" and slot.kernel.supervisor.users > 1 + request.atomic:
            outcome.note("Its branches and checkpoints count towards the same limit")
        streams = outcome.stream("stdout"), outcome.stream("stderr")
        ended = Ended(self.code, outcome.status, outcome.error, *streams, self.findings)
        verdict = await self.context.safeguards.after(
            slot, ended, execution.summary, silent=request.silent, internal=request.internal
        )
        if outcome.status != "ok":
            outcome.note(verdict.explanation)
            outcome.note(verdict.fault)
        elif verdict.fault:
            await self.fail(verdict.fault_name, verdict.fault)
        outcome.note(verdict.copied)
        if request.watch:
            request.watch.denied += verdict.flags
        if slot.loss and not request.internal:
            outcome.state_lost = True
            outcome.note(slot.loss)
            slot.loss = None

    # 6. Hooks see the result, and may add to it. The pool counts and audits the cell.

    async def _after_cell(self) -> Result:
        await self._flush()
        if self.hooks and self.hooks.has("after_cell"):
            for output in await self.hooks.after_cell(self.result()):
                await self.show(output)
            await self._flush()
        return self.result()

    def result(self) -> Result:
        outcome = self.outcome
        if self.rejection is not None:
            outcome.fail("rejected", self.rejection)
        return Result(
            status=outcome.status,
            message=outcome.message,
            stdout=outcome.stream("stdout"),
            stderr=outcome.stream("stderr"),
            text=outcome.text,
            value=None if outcome.hides_value else outcome.value,
            outputs=self.log.outputs(),
            error=outcome.error,
            exit_code=outcome.exit_code,
            files=outcome.files,
            usage=outcome.usage,
            findings=self.findings,
            truncated=outcome.truncated,
            state_lost=outcome.state_lost,
            rolled_back=outcome.rolled_back,
            sandbox=self.state.main.kernel.sandbox,
        )

    def _record(self, number: int, result: Result) -> None:
        if not self.request.internal:
            self.context.monitor.ran(self.context.origin, number, self.code, result)


class Outcome:
    """The fields of a cell's `Result`, filled in as it runs."""

    def __init__(self) -> None:
        self.status: Status = "ok"
        self.message = ""
        self.text: str | None = None
        self.value: Any = None
        self.hides_value = False
        """A hook changed the last expression's output, and the value would show what it hid."""
        self.error: CellError | None = None
        self.shown_error: Output | None = None
        self.exit_code = 0
        self.files: list[str] = []
        self.usage = _NO_USAGE
        self.truncated = self.state_lost = self.rolled_back = False
        self._streams: dict[str, list[str]] = {"stdout": [], "stderr": []}

    def add(self, output: Output) -> None:
        kind = output["output_type"]
        if kind == "stream":
            self._streams[output["name"]].append(output["text"])
        elif kind == "execute_result":
            self.text = output["data"].get("text/plain")
        elif kind == "error":
            self.shown_error = output

    def stream(self, name: str) -> str:
        return "".join(self._streams[name])

    def note(self, sentence: str) -> None:
        if sentence:
            self.message = f"{self.message.rstrip('.')}. {sentence}" if self.message else sentence

    def fail(self, status: Status, message: str) -> None:
        self.status, self.message, self.exit_code = status, message, self.exit_code or 1

    def record_error(self, error: Output, line: object) -> None:
        self.error = CellError(
            name=error["ename"],
            message=error["evalue"],
            traceback=_ESCAPES.sub("", "\n".join(error.get("traceback", ()))),
            line=_whole_number(line),
        )
        self.fail("error", self.error.headline)

    def record_reply(self, execution: Execution, error: Output | None, exit_is_ok: bool) -> None:
        """`error` is the failure that the reply reports, as the hooks let it be seen."""
        summary, facts = execution.summary, execution.facts
        self.files = [*summary.files]
        self.truncated |= summary.truncated
        self.state_lost |= execution.lost_state
        self.usage = Usage(
            wall_ms=execution.wall_ms, cpu_ms=summary.cpu_ms, peak_memory_mb=summary.peak_memory_mb
        )
        if execution.reply is None:
            return
        exit_code = _whole_number(facts.get("exit_code"))
        if execution.answer.get("status") == "ok":
            self.value = facts.get("value")
        elif not (exit_code == 0 and exit_is_ok):
            self.exit_code = exit_code or 0
            refused = {"ename": "Error", "evalue": "the kernel refused the cell"}
            self.record_error(error or refused, facts.get("line"))

    def record_ending(
        self, execution: Execution, request: Request, policy: Policy, exit_is_ok: bool
    ) -> None:
        """Record that a limit, an interrupt or the kernel's death ended the cell."""
        exited, lost = execution.exited, "The kernel was replaced, so its state is lost"
        state = "" if request.atomic else f". {lost if self.state_lost else 'Its state is kept'}"
        if self._is_out_of_memory(exited):
            peak = execution.summary.peak_memory_mb
            self.fail(
                "out_of_memory",
                f"the session ran out of memory at a peak of {peak:.0f} MB, with a limit of "
                f"{policy.memory_mb} MB; raise --memory (memory_mb=){state}",
            )
        elif execution.timed_out:
            limit, remedy = f"{request.timeout:g} s", "raise --timeout (timeout=)"
            self.fail("timeout", f"the cell ran past its limit of {limit}; {remedy}{state}")
        elif execution.interrupted and (exited or self.status != "ok"):
            self.fail("interrupted", f"the cell was interrupted{state}")
        elif exited and not (exited.returncode == 0 and exit_is_ok):
            if code := exited.returncode:
                self.exit_code = code if code > 0 else 128 - code
            self.fail("crashed", f"the kernel died: {describe(exited)}{state}")
        elif self.state_lost:
            self.note(lost)
        elif execution.reply is None:
            self.fail("error", "the kernel ended the cell without a reply")
        if exited:
            self.note(removal(exited))

    def _is_out_of_memory(self, exited: protocol.Exited | None) -> bool:
        if exited and exited.cause == "memory":
            return True
        if exited and exited.cause is None and exited.returncode:
            return bool(_NO_MEMORY_LEFT.search(self.stream("stderr")[-20_000:]))
        error = self.error
        return bool(error and _NO_MEMORY.search(f"{error.name}: {error.message[:200]}"))


_NO_USAGE = Usage.model_construct()


def _whole_number(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 1 << 32 else None
