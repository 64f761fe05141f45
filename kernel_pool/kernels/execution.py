"""One cell on a kernel: its deadline, its interrupts and how it ended."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .events import Exited, Finished, Message
from .kernel import Kernel, describe

_KILL_AFTER = 1.0  # an interrupt that has had no effect
_GIVE_UP_AFTER = 0.7  # a kill that has had no answer


@dataclass(frozen=True)
class Code:
    """What a kernel is asked to run, and how."""

    text: str
    timeout: float | None
    stdin: str | None
    """All that it can read. With None, the kernel is told that nobody can answer a prompt."""
    silent: bool
    metadata: Message = field(default_factory=dict)
    asked: Message | None = None
    """A front end's request for the cell. The kernel gets its header and its choices."""


class Execution:
    """Sends the code when it is made. Read `next_message` to the end, or else call `abandon`."""

    def __init__(self, kernel: Kernel, code: Code) -> None:
        metadata, asked, stdin = code.metadata, code.asked, code.stdin
        self.reply: Message | None = None
        self.summary = Finished()
        self.exited: Exited | None = None
        self.timed_out = self.interrupted = False
        self.wall_ms = 0.0
        self.times: dict[str, Any] = {}
        """When the kernel sent each sign of progress, under nbclient's names."""
        self._kernel, self._timeout = kernel, code.timeout
        self._killed = self._idle = False
        self._timers: list[asyncio.TimerHandle] = []
        self._began = time.perf_counter()
        content = {
            "code": code.text,
            "silent": code.silent,
            "store_history": not code.silent,
            "user_expressions": {},
            "allow_stdin": stdin is not None,
            "stop_on_error": False,
        }
        self._is_live = asked is not None
        if asked:
            content |= asked["content"]
            metadata = {**asked["metadata"], **metadata}
        elif stdin is not None:
            metadata = {**metadata, "kpool_stdin": stdin}
        self._cleanup = contextlib.ExitStack()
        self._inbox = self._cleanup.enter_context(
            kernel.exchange("execute_request", content, metadata, asked and asked["header"])
        )

    def start_clock(self) -> None:
        """Count the time limit from now."""
        if self._timeout is not None:
            self._later(self._timeout, self._time_out)

    @property
    def answer(self) -> Message:
        """The reply's content, which is empty if there was none."""
        return self.reply["content"] if self.reply else {}

    @property
    def status(self) -> str:
        """ok, error, or stopped for one that did not run to its own end."""
        if self.reply is None or self.interrupted:
            return "stopped"
        return "ok" if self.answer.get("status") == "ok" else "error"

    @property
    def facts(self) -> dict[str, Any]:
        """What one of our own kernels adds to its reply, such as the last expression's value."""
        facts = self.reply and self.reply["metadata"].get("kpool")
        return facts if isinstance(facts, dict) else {}

    @property
    def asked_to_exit(self) -> bool:
        """IPython's `exit()` answers, and ends the kernel a moment later."""
        with contextlib.suppress(TypeError, AttributeError):
            payloads = self.answer.get("payload") or ()
            return any(p.get("source") == "ask_exit" and not p.get("keepkernel") for p in payloads)
        return False

    @property
    def lost_state(self) -> bool:
        return bool(self.exited) or self.asked_to_exit or self.facts.get("state_lost") is True

    @property
    def failure(self) -> str:
        """Why it did not succeed, in a few words that have passed no hook."""
        if self.timed_out:
            return f"it ran past its limit of {self._timeout:g} s"
        if self.exited:
            return f"the kernel died: {describe(self.exited)}"
        if self.answer.get("status") != "error":
            return "it ended its kernel"
        first_line = self.answer["evalue"].strip().partition("\n")[0]
        return f"{self.answer['ename']}: {first_line}"[:1000]

    async def next_message(self) -> Message | None:
        """The next prompt or iopub message other than a status. None once the cell has ended."""
        # After a kill the kernel is doomed, even if the cell managed to end first.
        while not self.exited and not (self._idle and not self._killed):
            event = await self._inbox.queue.get()
            if isinstance(event, Exited):
                self.exited = event
                self.summary = self.summary if self._idle else event.summary
            elif isinstance(event, Finished):
                self.summary = event
            elif not isinstance(event, dict):
                continue
            elif event["msg_type"] == "execute_reply":
                self.reply = event
                self.times["shell.execute_reply"] = event["header"].get("date")
            elif event["msg_type"] == "status":
                self._idle = event["content"].get("execution_state") == "idle"
                state = "idle" if self._idle else "busy"
                self.times[f"iopub.status.{state}"] = event["header"].get("date")
            elif event["channel"] == "iopub" or event["msg_type"] == "input_request":
                if event["msg_type"] == "execute_input":
                    self.times["iopub.execute_input"] = event["header"].get("date")
                if self._is_live:  # its limit is a rate, so only what is waiting here counts
                    self._inbox.give_back(event)
                return event
        self.wall_ms = round((time.perf_counter() - self._began) * 1000, 3)
        for timer in self._timers:
            timer.cancel()
        self._cleanup.close()
        return None

    async def drain(self) -> None:
        """Wait for the cell to end, and drop its output."""
        self._is_live = False
        while await self.next_message():
            pass

    def interrupt(self, *, insist: bool) -> None:
        """With `insist`, a cell that does not stop costs the kernel its life."""
        if not self._inbox.complete:
            self.interrupted = True
            self._kernel.interrupt()
            if insist:
                self._later(_KILL_AFTER, self._kill)

    def kill(self) -> None:
        """Interrupt it, for a kernel that is not worth waiting for."""
        self.interrupted |= not self._inbox.complete
        self._kill()

    async def abandon(self) -> None:
        """Stop the cell and discard the rest of its output."""
        self.interrupt(insist=True)
        await self.drain()

    def _later(self, delay: float, action: Callable[[], Any]) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(delay, action))

    def _time_out(self) -> None:
        # A slow reader of the output does not make a finished cell late.
        self.timed_out = not self._inbox.complete
        self.interrupt(insist=True)

    def _kill(self) -> None:
        if not self._inbox.complete:
            self._killed = True
            self._kernel.kill()
            self._later(_GIVE_UP_AFTER, self._give_up)

    def _give_up(self) -> None:
        if not self._kernel.exited:
            self._kernel.link.abort("its sandbox stopped answering")
