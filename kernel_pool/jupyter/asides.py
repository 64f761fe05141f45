"""What passes between front ends and a kernel besides cells: completion, widgets, the debugger,
and output that comes after its cell has ended.
"""

import asyncio
import dataclasses
from dataclasses import dataclass

from ..inside.frames import MIB
from ..kernels import events
from ..kernels.events import Exited, Message
from ..kernels.kernel import Kernel
from ..session import AsyncSession
from ..tasks import Tasks
from . import masking
from .messages import Asked, Voice, refusal

_MAX_PENDING = 1000
_MAX_PENDING_SIZE = 64 * MIB
_MAX_WIDGETS = 2000
_MAX_HEARD = 64 * MIB  # that waits for slow hooks
_OVERHEAD = 512


@dataclass
class _Pending:
    asked: Asked
    kernel: Kernel
    wants_reply: bool
    wants_idle: bool = True


class Asides:
    def __init__(self, session: AsyncSession, voice: Voice) -> None:
        self.session = session
        self._voice = voice
        self._pending: dict[str, _Pending] = {}
        self._heard: asyncio.Queue[Message | list[_Pending]] = asyncio.Queue()
        self._size = self._dropped = 0
        self._asking = Tasks()
        self._task = asyncio.create_task(self._pass_on())

    def send(self, asked: Asked) -> None:
        """The kernel takes it when it can, and its answers come back in their own time."""
        kernel = self.session._engine.kernel
        slim = dataclasses.replace(asked, content={}, metadata={}, buffers=[])
        pending = _Pending(slim, kernel, asked.kind.endswith("_request"))
        if len(self._pending) >= _MAX_PENDING:
            self._give_up(next(iter(self._pending.values())))
        self._pending[asked.header["msg_id"]] = pending
        is_full = sum(each.asked.size for each in self._pending.values()) > _MAX_PENDING_SIZE
        if is_full:
            self._voice.note(
                "a message was dropped, as the kernel is busy and has too many", asked.header
            )
        if kernel.exited or is_full:
            self._give_up(pending)
            return
        if asked.kind == "complete_request" and kernel.forked_python:
            kernel.supervisor.expect_completions()
        kernel.overhear = self.overhear
        kernel.send(
            asked.kind,
            asked.content,
            channel=asked.channel,
            metadata=asked.metadata,
            buffers=asked.buffers,
            header=asked.header,
        )

    def renew_widgets(self) -> None:
        """Have each widget say its state again, which a front end may have from a later time."""

        async def ask() -> None:
            reply = await kernel.request("comm_info_request", {"target_name": "jupyter.widget"})
            comms = reply and reply["content"].get("comms")
            for comm in [*comms][:_MAX_WIDGETS] if isinstance(comms, dict) else ():
                kernel.send("comm_msg", {"comm_id": comm, "data": {"method": "request_state"}})

        if (kernel := self.session._engine.kernel).forked_python:
            kernel.overhear = self.overhear
            self._asking.start(ask())

    def interrupt(self) -> None:
        for kernel in {each.kernel for each in self._pending.values()}:
            kernel.interrupt_callback()

    def overhear(self, kernel: Kernel, event: Message | Exited) -> None:
        if self._task.done():
            return
        if isinstance(event, Exited):
            if unanswered := [each for each in self._pending.values() if each.kernel is kernel]:
                self._heard.put_nowait(unanswered)
        elif self._size > _MAX_HEARD:
            self._dropped += 1
        else:
            self._size += event["size"] + _OVERHEAD
            self._heard.put_nowait(event)

    async def close(self) -> None:
        self._task.cancel()
        self._asking.cancel()
        await asyncio.wait([self._task])
        for pending in [*self._pending.values()]:
            self._give_up(pending)

    async def _pass_on(self) -> None:
        while True:
            item = await self._heard.get()
            if isinstance(item, list):
                for pending in item:
                    self._give_up(pending)
                continue
            self._size -= item["size"] + _OVERHEAD
            parent = item["parent_header"] or {}
            await self._take(item, parent)
            if self._dropped and self._heard.empty():
                self._voice.note(f"{self._dropped:,} messages came too fast for the hooks", parent)
                self._dropped = 0

    async def _take(self, message: Message, parent: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        pending = self._pending.get(parent.get("msg_id") or "")
        if message["channel"] == "iopub" and kind != "status":
            if raw := events.output_of(message):
                if (output := await masking.output(self.session, raw)) is None:
                    return
                message = events.showing(message, output)
            self._voice.publish(message["msg_type"], message["content"], parent, message)
        elif pending is None:
            return
        elif kind == "status":
            pending.wants_idle = content.get("execution_state") != "idle"
            self._voice.status("busy" if pending.wants_idle else "idle", pending.asked.header)
        elif pending.wants_reply and kind.endswith("_reply"):
            if pending.asked.kind == "inspect_request":
                content["data"] = await masking.bundle(self.session, content.get("data"))
            pending.wants_reply = False
            self._voice.reply(pending.asked, content, message)
        if pending and not (pending.wants_reply or pending.wants_idle):
            self._give_up(pending)

    def _give_up(self, pending: _Pending) -> None:
        """Say what is still owed. A widget sends nothing more until it has seen the idle status."""
        asked = pending.asked
        if self._pending.get(asked.header["msg_id"]) is pending:
            del self._pending[asked.header["msg_id"]]
            if pending.wants_reply:
                self._voice.reply(asked, refusal("KernelDied", "the kernel gave no answer"))
            if pending.wants_idle:
                self._voice.status("idle", asked.header)
