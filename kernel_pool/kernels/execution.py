"""One cell on a kernel: its deadline, its interrupts and how it ended."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from .events import Exited, Finished, Message
from .kernel import Kernel

_KILL_AFTER = 1.0  # an interrupt that has had no effect
_GIVE_UP_AFTER = 0.7  # a kill that has had no answer


class Execution:
    """Sends the cell when made. Call `pump`, and then `abandon` if that did not return."""

    def __init__(
        self,
        kernel: Kernel,
        code: str,
        stdin: str | None,
        silent: bool,
        metadata: Message,
        asked: Message | None = None,
    ) -> None:
        """With `stdin` None the kernel is told that nobody can answer a prompt, unless a front end
        has `asked` for the cell. The kernel then gets that request's header and choices.
        """
        self.reply: Message | None = None
        self.summary = Finished()
        self.exited: Exited | None = None
        self.timed_out = self.interrupted = False
        self.wall_ms = 0.0
        self.times: dict[str, Any] = {}
        """When the kernel sent each sign of progress, under nbclient's names."""
        self._kernel = kernel
        self._killed = self._idle = False
        self._timers: list[asyncio.TimerHandle] = []
        self._began = time.perf_counter()
        content = {
            "code": code,
            "silent": silent,
            "store_history": not silent,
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

    def limit(self, timeout: float | None) -> None:
        """From now."""
        if timeout is not None:
            self._later(timeout, self._time_out)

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

    async def pump(self, emit: Callable[[Message], Awaitable[None]] | None) -> None:
        """Pass each prompt and each iopub message but the status to `emit`, until the cell ends."""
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
            elif emit and (event["channel"] == "iopub" or event["msg_type"] == "input_request"):
                if event["msg_type"] == "execute_input":
                    self.times["iopub.execute_input"] = event["header"].get("date")
                if self._is_live:  # its limit is a rate, so only what is waiting here counts
                    self._inbox.give_back(event)
                await emit(event)
        self.wall_ms = round((time.perf_counter() - self._began) * 1000, 3)
        for timer in self._timers:
            timer.cancel()
        self._cleanup.close()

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
        await self.pump(None)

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
