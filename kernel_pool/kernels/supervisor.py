"""The host's handle on one sandbox: its link, and the kernels that share it."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Protocol

from ..inside import frames
from ..result import SandboxInfo
from . import events
from .events import Event, Exited
from .link import Link, Listener
from .proxy import Proxy
from .reports import Report
from .stamps import Basis

CLOSE_TIMEOUT = 5
_IDS = 1 << 16
_ANEW = (
    "Cells still run, so save what you need, and then open a new session "
    "(in Jupyter, shut the kernel down and start it again)"
)


class Receiver(Protocol):
    def hear(self, event: Event, size: int) -> None: ...

    def lose(self, exited: Exited) -> None:
        """The sandbox is gone."""


class Supervisor:
    def __init__(
        self,
        connect: Callable[[Listener], Link],
        basis: Basis,
        sandbox: SandboxInfo,
        proxy: Proxy | None,
    ) -> None:
        order = basis.order
        self.sandbox, self.basis = sandbox, basis
        self.passed_over: dict[str, str] = {}
        """The sandboxes that were tried first, and why each failed."""
        self.grants = order.grants
        self.proxy = proxy
        self.isolated = False
        self.report: Report | None = None
        """Why a sandbox with no template could not build its kernel."""
        self.live = events.Live()
        self.was_out_of_memory: Callable[[], bool] = lambda: False
        self.rank: Callable[[Mapping[int, int]], None] = lambda _: None
        """Sets the scores of its processes for the out-of-memory killer."""
        self.expect_completions: Callable[[], object] = lambda: None
        """Has its template make the first completion quick for later sessions."""
        self.kernels: dict[int, Receiver] = {}
        self.users = 0
        """The kernels that have not been closed."""
        self._next_id = 0
        self._old_preload: str | None = None
        self._memory_mb = order.policy.memory_mb
        # The output, and a reply and an echo of the code, each of which may be as large.
        self.room = 4 * max(order.limits.output, frames.MIB) + 16 * frames.MIB
        self.link = connect(Listener(self.room // 2, self._on_frame, self._on_lost))
        if proxy:
            proxy.send = lambda payload: self.link.send_payload(frames.TUNNEL, 0, payload)

    def enrol(self, kernel: Receiver) -> int:
        """The first id is 0, which the supervisor starts unasked."""
        while self._next_id in self.kernels:
            self._next_id = self._next_id % (_IDS - 1) + 1
        number, self._next_id = self._next_id, self._next_id % (_IDS - 1) + 1
        self.kernels[number] = kernel
        return number

    def note_restart(self) -> None:
        """A user who restarts a kernel expects its modules as they are now."""
        self._old_preload = self.basis.sources and self.basis.sources.changed()

    def why_outdated(self) -> str | None:
        """Why a cell that ran here may have used what the host has since replaced."""
        if self.sandbox.name != "none" and (path := self.basis.held.changed()):
            return (
                f"{path} has been replaced or removed, and this session cannot see that. {_ANEW}. "
                "To follow such changes, grant the folder that holds it"
            )
        if path := self._old_preload:
            return f"{path} has changed, and the restart brought back the preloaded one. {_ANEW}"
        return None

    async def close(self) -> None:
        """Returns when the sandbox's other processes are gone, and the supervisor is exiting."""
        self.link.hang_up()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    await self.link.closed.wait()
        finally:
            self.link.abort("it was closed")

    async def ended(self) -> None:
        """Wait until its link has closed, and nothing on the host works for it any more."""
        await self.link.closed.wait()
        if self.proxy:
            await self.proxy.stopped()

    def _on_frame(self, frame: frames.Frame) -> None:
        if frame.kind == frames.TUNNEL:
            if not self.proxy:
                raise frames.FrameError("it has no allow-list, and opened a tunnel")
            self.proxy.on_frame(frame.payload)
            return
        try:
            event = events.parse(frame)
        except events.ProtocolError as error:
            raise frames.FrameError(str(error)) from None
        if isinstance(event, events.Finished | Exited):
            self.live = (event.summary if isinstance(event, Exited) else event).live
        if isinstance(event, events.Live):
            self.live = event
        elif isinstance(event, events.Ranks):
            self.rank(event.scores)
        elif isinstance(event, Report):
            self.report = event
        elif isinstance(event, events.Isolated):
            if event.namespaces_open and not self.isolated:
                gaps = [*self.sandbox.unenforced, "namespaces"]
                self.sandbox = SandboxInfo(name=self.sandbox.name, unenforced=gaps)
            self.isolated = True
        elif kernel := self.kernels.get(frame.kernel):  # or it has been replaced
            kernel.hear(event, len(frame.payload))

    def _on_lost(self, reason: str, out_of_memory: bool) -> None:
        if self.proxy:
            self.proxy.stop()
        exited = Exited("lost", log=reason)
        if out_of_memory or self.was_out_of_memory():
            exited = Exited("memory", summary=events.Finished(peak_memory_mb=self._memory_mb))
        for kernel in list(self.kernels.values()):
            kernel.lose(exited)
