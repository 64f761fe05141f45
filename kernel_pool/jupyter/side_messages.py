"""What passes between front ends and a kernel besides cells: completion, widgets, the debugger,
and output that comes after its cell has ended.
"""

import asyncio
import contextlib
import dataclasses
from dataclasses import dataclass

from .. import plugins
from ..inside import protocol
from ..inside.protocol import MIB, Exited, Key, Message
from ..kernels import outputs
from ..kernels.kernel import Kernel
from ..session.control import Control
from ..tasks import Tasks
from .messages import Incoming, Outgoing, masked_bundle, refusal

_MAX_PENDING = 1000
_MAX_PENDING_SIZE = 64 * MIB
_MAX_WIDGETS = 2000
_MAX_HEARD = 64 * MIB  # that waits for slow hooks
_OVERHEAD = 512
_QUIET = 1  # seconds without more text, after which hooks let go of what they hold


@dataclass
class _Pending:
    asked: Incoming
    kernel: Kernel
    wants_reply: bool
    wants_idle: bool = True


class SideMessages:
    def __init__(self, control: Control, outgoing: Outgoing) -> None:
        self.control = control
        self._outgoing = outgoing
        self._pending: dict[str, _Pending] = {}
        self._heard: asyncio.Queue[Message | list[_Pending]] = asyncio.Queue()
        self._size = self._dropped = 0
        self._chain = control.hook_chain()
        self._streaming: Message | None = None  # the parent of text not yet flushed
        self._asking = Tasks()
        self._task = asyncio.create_task(self._pass_on())

    def send(self, asked: Incoming) -> None:
        """Pass a message to the kernel, without waiting for its answers."""
        kernel = self.control.kernel
        slim = dataclasses.replace(asked, content={}, metadata={}, buffers=[])
        pending = _Pending(slim, kernel, asked.kind.endswith("_request"))
        if len(self._pending) >= _MAX_PENDING:
            self._give_up(next(iter(self._pending.values())))
        self._pending[asked.header["msg_id"]] = pending
        is_full = sum(each.asked.size for each in self._pending.values()) > _MAX_PENDING_SIZE
        if is_full:
            self._outgoing.note(
                "a message was dropped, as the kernel is busy and has too many", asked.header
            )
        if kernel.exited or is_full:
            self._give_up(pending)
            return
        if asked.kind == "complete_request" and kernel.forked_python:
            kernel.supervisor.expect_completions()
        metadata = asked.metadata
        if asked.kind.startswith("comm_") and asked.kind != "comm_info_request":
            self.control.note_change("a widget" if _is_from_a_person(asked) else "")
        elif "%" in str(asked.content.get("code")):
            metadata = {**metadata, Key.MAGICS: sorted(plugins.names(plugins.MAGICS))}
        kernel.overheard_by(self.overhear)
        kernel.send(
            asked.kind,
            asked.content,
            channel=asked.channel,
            metadata=metadata,
            buffers=asked.buffers,
            header=asked.header,
        )

    def renew_widgets(self) -> None:
        """Have each widget send its state again, since a rollback has outdated the front end's."""

        async def ask() -> None:
            reply = await kernel.request("comm_info_request", {"target_name": "jupyter.widget"})
            comms = reply and reply["content"].get("comms")
            for comm in [*comms][:_MAX_WIDGETS] if isinstance(comms, dict) else ():
                kernel.send("comm_msg", {"comm_id": comm, "data": {"method": "request_state"}})

        if (kernel := self.control.kernel).forked_python:
            kernel.overheard_by(self.overhear)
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
            item = await self._next()
            if isinstance(item, list):
                for pending in item:
                    self._give_up(pending)
                continue
            self._size -= item["size"] + _OVERHEAD
            parent = item["parent_header"] or {}
            await self._take(item, parent)
            if self._dropped and self._heard.empty():
                self._outgoing.note(
                    f"{self._dropped:,} messages came too fast for the hooks", parent
                )
                self._dropped = 0

    async def _take(self, message: Message, parent: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        pending = self._pending.get(parent.get("msg_id") or "")
        if message["channel"] == "iopub" and kind != "status":
            await self._show(message, parent)
        elif pending is None:
            return
        elif kind == "status":
            await self._flush()
            pending.wants_idle = content.get("execution_state") != "idle"
            self._outgoing.status("busy" if pending.wants_idle else "idle", pending.asked.header)
        elif pending.wants_reply and kind.endswith("_reply"):
            if pending.asked.kind == "inspect_request":
                content["data"] = await masked_bundle(self.control, content.get("data"))
            pending.wants_reply = False
            self._outgoing.reply(pending.asked, content, message)
        if pending and not (pending.wants_reply or pending.wants_idle):
            self._give_up(pending)

    async def _show(self, message: Message, parent: Message) -> None:
        raw = protocol.output_of(message)
        is_text = message["msg_type"] == "stream"
        if not is_text or parent != self._streaming:
            await self._flush()
        if self._chain.rejection or self._chain.findings:  # a hook broke, and gets another try
            self._chain = self.control.hook_chain()
        if raw is None:
            message = await self._chain.on_comm(message)
        else:
            self._streaming = parent if is_text and self.control.hooks else None
            if (output := await self._chain.on_output(raw)) is None or output.get("text") == "":
                return
            message = outputs.showing(message, output)
        self._outgoing.publish(message["msg_type"], message["content"], parent, message)

    async def _flush(self) -> None:
        """Let through the text that hooks have held back in case more of it would come."""
        if (parent := self._streaming) is not None:
            self._streaming = None
            for output in await self._chain.flush_output():
                held = outputs.message_of(output)
                self._outgoing.publish(held["msg_type"], held["content"], parent)

    async def _next(self) -> Message | list[_Pending]:
        if self._streaming is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUIET):
                    return await self._heard.get()
            await self._flush()
        return await self._heard.get()

    def _give_up(self, pending: _Pending) -> None:
        """Send the reply and the idle status that are still owed. A widget waits for that
        status.
        """
        asked = pending.asked
        if self._pending.get(asked.header["msg_id"]) is pending:
            del self._pending[asked.header["msg_id"]]
            if pending.wants_reply:
                self._outgoing.reply(asked, refusal("KernelDied", "the kernel gave no answer"))
            if pending.wants_idle:
                self._outgoing.status("idle", asked.header)


def _is_from_a_person(asked: Incoming) -> bool:
    """A front end also asks for widgets' states, and tells an Output widget what it shows."""
    data = asked.content.get("data")
    if asked.kind != "comm_msg" or not isinstance(data, dict):
        return False
    state = data.get("state")
    is_echo = isinstance(state, dict) and state.keys() <= {"outputs"}
    return not (is_echo or data.get("method") in ("request_state", "request_states"))
