"""Speaks Jupyter's kernel protocol for one session, whatever carries the messages."""

import abc
import asyncio
import contextlib
import dataclasses
import functools
import logging
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from ..errors import InvalidRequest, KernelPoolError, PoolBusy
from ..inside.protocol import MIB, Message
from ..kernels.languages import IPYKERNEL, Language
from ..result import Result
from ..sandboxes.denials import Flag
from ..session import magics
from ..session.control import Control
from ..session.run import Request, Watch, check_cell
from ..session.session import AsyncSession
from .messages import (
    CellView,
    Incoming,
    Outgoing,
    Send,
    failure,
    masked_bundle,
    masked_text,
    refusal,
)
from .side_messages import SideMessages

log = logging.getLogger("kernel_pool")

UNDO = 10  # cells that a person at a front end can undo
MAX_QUEUED = 4096
_MAX_QUEUED_SIZE = 128 * MIB
_COMMS = ("comm_open", "comm_msg", "comm_close")
_QUESTIONS = ("complete", "inspect", "history", "is_complete", "comm_info")
_FOR_THE_KERNEL = (*_COMMS, *(f"{name}_request" for name in _QUESTIONS))
_FOR_LATE_CELLS = 0.03  # "Run all" sends its cells one by one, and the first can fail that soon


class Bridge(abc.ABC):
    """Shell requests are taken in order. Cells go through the session, and so through its hooks."""

    def __init__(self, language: Language, publish: Send) -> None:
        self.language = language
        self.outgoing = Outgoing(publish)
        self._queue: deque[Incoming] = deque()
        self._queued_size = 0
        self._to_abort = 0  # so many at the head of the queue came behind a cell that failed
        self._worker: asyncio.Task[None] | None = None
        self._side: SideMessages | None = None
        self._own: CellView | None = None  # the front end's cell that is running, or waiting to
        self._running: CellView | None = None
        self._count = 0

    @abc.abstractmethod
    async def session(self) -> AsyncSession:
        """The session for the next request. Raises KernelPoolError if it cannot be opened."""

    def why_refuse(self) -> KernelPoolError | None:
        """Why a request that arrives now cannot join the queue."""
        if len(self._queue) >= MAX_QUEUED or self._queued_size > _MAX_QUEUED_SIZE:
            return PoolBusy("too many requests are waiting; let them finish")
        return None

    def after_cell(self, code: str, result: Result, denied: tuple[Flag, ...]) -> str:
        """Called after each cell that is not silent. It may return advice to show under
        the cell.
        """
        return ""

    @property
    def has_work(self) -> bool:
        return bool(self._worker and not self._worker.done())

    def receive(self, message: Message, respond: Send, shut_down: Callable[[bool], None]) -> None:
        """Take a front end's message. A shutdown request leads to `shut_down(restart)`."""
        try:
            asked = Incoming.of(message, respond)
        except InvalidRequest as error:
            self.outgoing.note(f"a message was refused: {error}", {})
            return
        if asked.channel == "stdin":
            self._pass_input(asked)
        elif asked.kind == "shutdown_request":
            content = {"status": "ok", "restart": asked.content.get("restart") is True}
            self._answer(asked, content)
            self.outgoing.publish("shutdown_reply", content, asked.header)
            shut_down(content["restart"])
        elif asked.kind == "interrupt_request":
            self.interrupt()
            self._answer(asked, {"status": "ok"})
        elif asked.channel == "control" and (self._side or asked.kind != "kernel_info_request"):
            self._control(asked)
        elif asked.kind in _COMMS and self._running and self._side:
            self._side.send(asked)  # a cell may be awaiting it
        elif error := self.why_refuse():
            told = failure(type(error).__name__, str(error))
            self.outgoing.status("busy", asked.header)
            self.outgoing.publish("error", told, asked.header)
            self._answer(asked, {"status": "error", **told, "execution_count": self._count})
        else:
            self._queue.append(asked)
            self._queued_size += asked.size
            if not self.has_work:
                self._worker = asyncio.create_task(self._work())

    async def run(self, code: str, request: Request) -> Result:
        """Run a cell from HTTP or MCP. Front ends see it as they see another client's."""
        view = CellView(self.outgoing, code, None)
        try:
            return (await self._cell(await self._attached(), view, code, request, None))[0]
        finally:
            view.end()

    def interrupt(self) -> None:
        if self._own:
            self._own.interrupted = True
        if self._side:
            self._side.control.interrupt()
            self._side.interrupt()

    def drop_queued(self) -> None:
        """Have the cells that are waiting answered as aborted."""
        self._to_abort = len(self._queue)

    async def close(self) -> None:
        self._queue.clear()
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])
        if self._side:
            await self._side.close()

    async def _attached(self) -> SideMessages:
        return self._attach(await self.session())

    def _attach(self, session: AsyncSession) -> SideMessages:
        self._side = self._side or SideMessages(Control(session), self.outgoing)
        return self._side

    async def _work(self) -> None:
        while self._queue:
            asked = self._queue.popleft()
            self._queued_size -= asked.size
            is_aborted, self._to_abort = self._to_abort > 0, max(0, self._to_abort - 1)
            try:
                if asked.kind != "execute_request":
                    await self._other(asked)
                elif is_aborted:
                    self._answer(asked, {"status": "aborted", "execution_count": self._count})
                else:
                    await self._execute(asked)
            except Exception as error:  # the front end must not be left waiting
                if not isinstance(error, KernelPoolError):
                    log.exception("kpool: a %s failed", asked.kind)
                self._answer(asked, refusal(type(error).__name__, str(error)))

    async def _other(self, asked: Incoming) -> None:
        if asked.kind == "kernel_info_request":
            with contextlib.suppress(KernelPoolError):  # the first cell will tell of it
                await self._attached()
            self._answer(asked, self._info())
        elif self.language.dialect != "python" and (completions := _complete_magic(asked)):
            self._answer(asked, completions)
        elif asked.kind in _FOR_THE_KERNEL:
            side = await self._attached()
            await side.control.replace_dead_kernel()
            side.send(asked)
        else:
            self._answer(asked, _unknown(asked))

    async def _execute(self, asked: Incoming) -> None:
        code, silent = asked.content.get("code"), asked.content.get("silent") is True
        view = self._own = CellView(self.outgoing, code if isinstance(code, str) else "", asked)
        try:
            check_cell(code)
            side = await self._attached()
            request = Request(side.control.session.policy.timeout, silent=silent)
            result, told = await self._cell(side, view, str(code), request, asked)
            reply = await self._reply(side.control, asked, result, told, view)
        except KernelPoolError as error:
            view.refuse(error)
            reply = {"status": "error", **(view.error or {})}
        finally:
            self._own = None
        if reply["status"] != "ok" and asked.content.get("stop_on_error", True) and not silent:
            waiting = -1
            while waiting < len(self._queue):
                waiting = len(self._queue)
                await asyncio.sleep(_FOR_LATE_CELLS)
            self.drop_queued()
        metadata = {"started": view.started, "status": reply["status"]}
        self.outgoing.reply(
            asked, {**reply, "execution_count": self._count}, {"metadata": metadata}
        )
        view.end()

    async def _cell(
        self,
        side: SideMessages,
        view: CellView,
        code: str,
        request: Request,
        asked: Incoming | None,
    ) -> tuple[Result, Message]:
        """Run a cell. Returns its result, and the content of the kernel's reply."""
        control = side.control
        watch = Watch(functools.partial(view.show, control), side.overhear)
        if asked:
            watch.asked = _for_kernel(asked, may_evaluate=not control.hooks)
            watch.room = control.session.policy.output_mb * MIB
        kernel = control.kernel

        def begin() -> bool:
            nonlocal kernel
            view.begin()
            self._running, kernel = view, control.kernel
            return not view.interrupted

        try:
            result = await control.run(code, dataclasses.replace(request, watch=watch), begin)
        finally:
            if self._running is view:
                self._running = None
        if control.kernel is not kernel:  # it was rolled back
            side.renew_widgets()
        self._count = watch.reply.get("execution_count") or view.count or self._count
        advice = "" if request.silent else self.after_cell(code, result, watch.denied)
        view.explain(result, advice)
        return result, watch.reply

    async def _reply(
        self, control: Control, asked: Incoming, result: Result, told: Message, view: CellView
    ) -> Message:
        # `sys.exit(0)` is ok to us, but the kernel's error goes on, for the client to judge.
        if view.error and (not result.ok or told.get("status") == "error"):
            return {"status": "error", **view.error}
        payload = [each for each in _typed(told.get("payload"), list) if isinstance(each, dict)]
        for each in payload:
            if "data" in each:
                each["data"] = await masked_bundle(control, each["data"])
            if "text" in each:
                each["text"] = await masked_text(control, each["text"])
        expressions = _typed(told.get("user_expressions"), dict)
        if control.hooks:
            refused = refusal("Rejected", "hooks do not see user_expressions; use a cell")
            expressions = dict.fromkeys(
                _typed(asked.content.get("user_expressions"), dict), refused
            )
        return {"status": "ok", "payload": payload, "user_expressions": expressions}

    def _control(self, asked: Incoming) -> None:
        if asked.kind == "debug_request" and self._side and not self._why_no_debugger():
            self._side.send(asked)
        elif asked.kind == "debug_request":
            about = {
                "request_seq": asked.content.get("seq"),
                "command": asked.content.get("command"),
            }
            why = self._why_no_debugger() or "the kernel has not started"
            self._answer(asked, {"type": "response", "success": False, "message": why, **about})
        elif asked.kind == "kernel_info_request":
            self._answer(asked, self._info())
        else:
            self._answer(asked, _unknown(asked))

    def _pass_input(self, asked: Incoming) -> None:
        if self._side and self._own:
            self._side.control.send_input(str(asked.content.get("value", "")))

    def _answer(self, asked: Incoming, content: Message) -> None:
        self.outgoing.answer(asked, content)
        if self._running:
            self.outgoing.status("busy", self._running.parent)

    def _why_no_debugger(self) -> str:
        if self.language is not IPYKERNEL:
            return "this kernel has no debugger; add one that has with `kpool install -l ipykernel`"
        if not self._side:
            return ""
        control = self._side.control
        if control.kernel.sandbox.name == "process" and not control.session.policy.network:
            return "the debugger needs a port, which the process sandbox denies; use bubblewrap"
        if any(getattr(hook, "required", False) for hook in control.hooks):
            return "the debugger would run code that a required hook had not seen"
        return ""

    def _info(self) -> Message:
        info = {"name": self.language.kernelspec[2]}
        banner = f"kpool: {self.language.description}"
        if self._side:
            kernel = self._side.control.kernel
            info |= kernel.language_info
            banner += f", in the {kernel.sandbox.name} sandbox"
            if kernel.sandbox.unenforced:
                banner += f", which does not enforce: {', '.join(kernel.sandbox.unenforced)}"
            if folders := self._side.control.session.policy.write:
                banner += f". It can change {', '.join(map(str, folders))}"
            if kernel.forks:
                banner += ". %undo takes back the last cell"
        debugs = not self._why_no_debugger()
        return {
            "status": "ok",
            "protocol_version": "5.3",
            "implementation": "kpool",
            "implementation_version": "1",
            "language_info": {"version": "", "mimetype": "", "file_extension": "", **info},
            "banner": f"{banner}\n",
            "help_links": [],
            "debugger": debugs,
            "supported_features": ["debugger"] * debugs,
        }


def _for_kernel(asked: Incoming, may_evaluate: bool) -> Message:
    given = asked.content
    silent = given.get("silent") is True
    content = {
        "store_history": not silent and given.get("store_history") is not False,
        "allow_stdin": given.get("allow_stdin") is True,
        "user_expressions": _typed(given.get("user_expressions") if may_evaluate else {}, dict),
    }
    return {"header": asked.header, "metadata": asked.metadata, "content": content}


def _complete_magic(asked: Incoming) -> Message | None:
    """The reply to a request to complete one of our magics, for a kernel that knows of none."""
    code, end = asked.content.get("code"), asked.content.get("cursor_pos")
    if asked.kind != "complete_request" or not (isinstance(code, str) and type(end) is int):
        return None
    typed = code[:end].rpartition("\n")[2].lstrip()
    if not re.fullmatch(r"%\w*", typed):
        return None
    matches = [name for name in magics.names() if name.startswith(typed)]
    place = {"cursor_start": end - len(typed), "cursor_end": end}
    return {"status": "ok", "matches": matches, "metadata": {}, **place}


def _unknown(asked: Incoming) -> Message:
    return refusal("NotImplementedError", f"this kernel does not take {asked.kind}")


def _typed(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()
