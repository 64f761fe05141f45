"""Takes each message of one cell past the hooks, to the transcript and to the caller."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from ..kernels import events
from ..kernels.kernel import Kernel
from ..result import Finding, Output, Result, SandboxInfo
from ..sandboxes.denials import Flag
from .hook_chain import HookChain
from .outcome import Outcome
from .transcript import Transcript

OnOutput = Callable[[Output], Any]


@dataclass
class Watch:
    """How Jupyter front ends follow a cell."""

    show: Callable[[events.Message], Awaitable[None]]
    """Gets each message of the cell. Its outputs have passed the hooks."""
    overhear: Callable[[Kernel, events.Message | events.Exited], None]
    """Gets what the kernel says afterwards, which has not."""
    asked: events.Message | None = None
    """The execute request, if it was a front end that sent the cell."""
    room: float = float("inf")
    """For the record of its outputs, in bytes."""
    reply: dict[str, Any] = field(default_factory=dict)
    denied: tuple[Flag, ...] = ()
    """The flags that would have granted what the cell was refused."""


@dataclass(frozen=True)
class Request:
    timeout: float | None
    stdin: str | None
    on_output: OnOutput | None
    silent: bool = False
    """It leaves no mark on the kernel's count of cells."""
    ours: bool = False
    """It is no code of the user's, so no record is kept of it."""
    atomic: bool = False
    replay: bool = False
    watch: Watch | None = None


@dataclass(frozen=True)
class Snapshot:
    """One that is on its way. The kernel runs the cell only if it has made it."""

    id: int
    born: Callable[[], Awaitable[None]]


class CellFlow:
    def __init__(
        self, chain: HookChain, transcript: Transcript, request: Request, stop: Callable[[], None]
    ) -> None:
        self.chain = chain
        self.transcript = transcript
        self.request = request
        self.outcome = Outcome()
        self.interrupted = self.sent = False
        self.snapshot: Snapshot | None = None
        self.count: int | None = None
        """The execution count to show, where a companion kernel has another."""
        self._stop = stop
        self._raw_error: str | None = None
        self._streaming: events.Message | None = None  # the parent of text not yet flushed

    async def emit(self, message: events.Message) -> None:
        if message["metadata"].get("kpool_truncated"):
            self.outcome.fields["truncated"] = True
        if self.count and message["msg_type"] == "execute_result":
            message["content"]["execution_count"] = self.count
        raw, watch = events.output_of(message), self.request.watch
        if raw is None:
            await self.flush()
            message = await self.chain.on_comm(message)
            if watch:
                await watch.show(message)
            # A front end keeps its widgets itself, and answers for them.
            if not (watch and watch.asked and message["msg_type"].startswith("comm_")):
                self.transcript.add(message)
            return
        if raw["output_type"] == "stream":
            self._streaming = message["parent_header"]
        else:
            await self.flush()
        output = await self.chain.on_output(raw)
        if output is not raw and output != raw:
            if raw["output_type"] == "execute_result":
                self.outcome.fields["value"] = None  # it would show what the hook hid
            if output is None:
                self._stop()
                return
            if output["output_type"] == "stream" and not output["text"]:
                return
            message = events.showing(message, output)
        assert output is not None
        if raw["output_type"] == "error":
            self._raw_error = raw["ename"]
        await self._deliver(message, output)

    async def flush(self) -> None:
        """Let through the text that hooks have held back in case more of it would come."""
        if (parent := self._streaming) is not None:
            self._streaming = None
            for output in await self.chain.flush_output():
                await self._deliver(events.message_of(output) | {"parent_header": parent}, output)

    async def _deliver(self, message: events.Message, output: Output) -> None:
        if watch := self.request.watch:
            await watch.show(message)
            watch.room -= message.get("size", 0)
            if watch.room < 0 and output["output_type"] != "error":
                self.outcome.fields["truncated"] = True
                return
        self.outcome.add(output)
        self.transcript.add(message)
        if self.request.on_output and inspect.isawaitable(done := self.request.on_output(output)):
            await done

    async def error(self, reply: dict[str, Any]) -> Output | None:
        """The failure in a reply, as the hooks let it be seen."""
        if reply.get("status") != "error":
            return None
        # ipykernel has no name for an error in showing the last expression.
        if self.outcome.shown_error and reply["ename"] in (self._raw_error, "NoneType"):
            return self.outcome.shown_error
        unshown = {name: reply[name] for name in ("ename", "evalue", "traceback")}
        output = await self.chain.on_output({"output_type": "error", **unshown})
        return output if output and output["output_type"] == "error" else None

    async def take_incidents(self, reply: events.Message) -> None:
        """Fail a cell that its kernel calls ok, for an error that it showed or that a thread met.

        Lesser incidents become findings.
        """
        errors, warnings = events.incidents(reply)
        self.chain.findings += [Finding(**warning) for warning in warnings]
        if reply["content"].get("status") != "ok":
            return
        if errors and not self.outcome.shown_error:
            await self.emit(events.message_of(errors[0]))
        if self.outcome.shown_error and self.chain.cell.code.split()[:1] != ["%tb"]:
            line = reply["metadata"].get("kpool_shown_at")
            self.outcome.record_error(self.outcome.shown_error, line)

    async def fail(self, name: str, message: str, line: int | None = None) -> None:
        """With an error that no kernel raised."""
        error = {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}
        await self.emit(events.message_of({"output_type": "error", **error}))
        self.outcome.record_error(self.outcome.shown_error or error, line)

    def result(self, sandbox: SandboxInfo) -> Result:
        outcome = self.outcome
        if self.chain.rejection is not None:
            outcome.fail("rejected", self.chain.rejection)
        return Result(
            **outcome.fields,
            stdout=outcome.stream("stdout"),
            stderr=outcome.stream("stderr"),
            outputs=self.transcript.outputs(),
            findings=self.chain.findings,
            sandbox=sandbox,
        )
