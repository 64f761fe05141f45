"""Speaks Jupyter's kernel protocol for one session, whatever carries the messages."""

import abc
import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from ..errors import InvalidRequest, KernelPoolError, PoolBusy
from ..inside.protocol import MIB, Message
from ..kernels.languages import IPYKERNEL, Language
from ..result import Result
from ..sandboxes.denials import Flag
from ..session.run import CellRun, Request, Watch, check_cell
from ..session.session import AsyncSession
from . import masking
from .asides import Asides
from .messages import Asked, Send, Voice, failure, refusal
from .showing import Showing

log = logging.getLogger("kernel_pool")

MAX_QUEUED = 4096
_MAX_QUEUED_SIZE = 128 * MIB
_COMMS = ("comm_open", "comm_msg", "comm_close")
_QUESTIONS = ("complete", "inspect", "history", "is_complete", "comm_info")
_FOR_THE_KERNEL = (*_COMMS, *(f"{name}_request" for name in _QUESTIONS))
_STRAGGLERS = 0.03  # "Run all" sends its cells one by one, and the first can fail that soon


class Bridge(abc.ABC):
    """Shell requests are taken in order. Cells go through the session, and so through its hooks."""

    def __init__(self, language: Language, publish: Send) -> None:
        self.language = language
        self.voice = Voice(publish)
        self._queue: deque[Asked] = deque()
        self._queued_size = 0
        self._doomed = 0  # so many at the head of the queue came behind a cell that failed
        self._worker: asyncio.Task[None] | None = None
        self._asides: Asides | None = None
        self._own: Showing | None = None  # the front end's cell that is running, or waiting to
        self._running: Showing | None = None
        self._count = 0

    @abc.abstractmethod
    async def session(self) -> AsyncSession:
        """Raises KernelPoolError if there is none to be had."""

    def why_refuse(self) -> KernelPoolError | None:
        """Why a request that arrives now cannot join the queue."""
        if len(self._queue) >= MAX_QUEUED or self._queued_size > _MAX_QUEUED_SIZE:
            return PoolBusy("too many requests are waiting; let them finish")
        return None

    def after_cell(self, code: str, result: Result, denied: tuple[Flag, ...]) -> str:
        """It may return advice, to be shown under the cell."""
        return ""

    @property
    def has_work(self) -> bool:
        return bool(self._worker and not self._worker.done())

    def receive(self, message: Message, respond: Send, shut_down: Callable[[bool], None]) -> None:
        """`shut_down(restart)` is called if that is what the message asks for."""
        try:
            asked = Asked.of(message, respond)
        except InvalidRequest as error:
            self.voice.note(f"a message was refused: {error}", {})
            return
        if asked.channel == "stdin":
            self._type_in(asked)
        elif asked.kind == "shutdown_request":
            content = {"status": "ok", "restart": asked.content.get("restart") is True}
            self._answer(asked, content)
            self.voice.publish("shutdown_reply", content, asked.header)
            shut_down(content["restart"])
        elif asked.kind == "interrupt_request":
            self.interrupt()
            self._answer(asked, {"status": "ok"})
        elif asked.channel == "control" and (self._asides or asked.kind != "kernel_info_request"):
            self._control(asked)
        elif asked.kind in _COMMS and self._running and self._asides:
            self._asides.send(asked)  # a cell may be awaiting it
        elif error := self.why_refuse():
            told = failure(type(error).__name__, str(error))
            self.voice.status("busy", asked.header)
            self.voice.publish("error", told, asked.header)
            self._answer(asked, {"status": "error", **told, "execution_count": self._count})
        else:
            self._queue.append(asked)
            self._queued_size += asked.size
            if not self.has_work:
                self._worker = asyncio.create_task(self._work())

    async def run(self, session: AsyncSession, code: str, request: Request) -> Result:
        """A cell that came by another door. Front ends see it as they see another client's."""
        showing = Showing(self.voice, code, None)
        try:
            return (await self._cell(self._attach(session), showing, code, request, None))[0]
        finally:
            showing.end()

    def interrupt(self) -> None:
        if self._own:
            self._own.interrupted = True
        if self._asides:
            self._asides.session._state.interrupt()
            self._asides.interrupt()

    def drop_queued(self) -> None:
        """The cells that are waiting will be answered as aborted."""
        self._doomed = len(self._queue)

    async def close(self) -> None:
        self._queue.clear()
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])
        if self._asides:
            await self._asides.close()

    async def _attached(self) -> Asides:
        return self._attach(await self.session())

    def _attach(self, session: AsyncSession) -> Asides:
        self._asides = self._asides or Asides(session, self.voice)
        return self._asides

    async def _work(self) -> None:
        while self._queue:
            asked = self._queue.popleft()
            self._queued_size -= asked.size
            doomed, self._doomed = self._doomed > 0, max(0, self._doomed - 1)
            try:
                if asked.kind != "execute_request":
                    await self._other(asked)
                elif doomed:
                    self._answer(asked, {"status": "aborted", "execution_count": self._count})
                else:
                    await self._execute(asked)
            except Exception as error:  # the front end must not be left waiting
                if not isinstance(error, KernelPoolError):
                    log.exception("kpool: a %s failed", asked.kind)
                self._answer(asked, refusal(type(error).__name__, str(error)))

    async def _other(self, asked: Asked) -> None:
        if asked.kind == "kernel_info_request":
            with contextlib.suppress(KernelPoolError):  # the first cell will tell of it
                await self._attached()
            self._answer(asked, self._info())
        elif asked.kind in _FOR_THE_KERNEL:
            asides = await self._attached()
            session = asides.session
            if session._state.main.kernel.exited and not session._queued:
                async with session._turn():
                    await session._state.ready()
            asides.send(asked)
        else:
            self._answer(asked, _unknown(asked))

    async def _execute(self, asked: Asked) -> None:
        code, silent = asked.content.get("code"), asked.content.get("silent") is True
        showing = self._own = Showing(self.voice, code if isinstance(code, str) else "", asked)
        try:
            check_cell(code)
            asides = await self._attached()
            session = asides.session
            request = Request(session.policy.timeout, silent=silent)
            result, told = await self._cell(asides, showing, str(code), request, asked)
            reply = await self._reply(session, asked, result, told, showing)
        except KernelPoolError as error:
            showing.refuse(error)
            reply = {"status": "error", **(showing.error or {})}
        finally:
            self._own = None
        if reply["status"] != "ok" and asked.content.get("stop_on_error", True) and not silent:
            waiting = -1
            while waiting < len(self._queue):
                waiting = len(self._queue)
                await asyncio.sleep(_STRAGGLERS)
            self.drop_queued()
        metadata = {"started": showing.started, "status": reply["status"]}
        self.voice.reply(asked, {**reply, "execution_count": self._count}, {"metadata": metadata})
        showing.end()

    async def _cell(
        self, asides: Asides, showing: Showing, code: str, request: Request, asked: Asked | None
    ) -> tuple[Result, Message]:
        """The result, and the content of the kernel's reply."""
        session = asides.session
        watch = Watch(functools.partial(showing.show, session), asides.overhear)
        if asked:
            watch.asked = _for_kernel(asked, may_evaluate=not session._hooks)
            watch.room = session.policy.output_mb * MIB
        async with session._turn():
            showing.begin()
            self._running, kernel = showing, session._state.main.kernel
            try:
                stop = _stop_before_it_begins if showing.interrupted else None
                result = await session._run(code, dataclasses.replace(request, watch=watch), stop)
            finally:
                self._running = None
            if session._state.main.kernel is not kernel:  # it was rolled back
                asides.renew_widgets()
        self._count = watch.reply.get("execution_count") or showing.count or self._count
        advice = "" if request.silent else self.after_cell(code, result, watch.denied)
        showing.explain(result, advice)
        return result, watch.reply

    async def _reply(
        self, session: AsyncSession, asked: Asked, result: Result, told: Message, showing: Showing
    ) -> Message:
        # `sys.exit(0)` is ok to us, but the kernel's error goes on, for the client to judge.
        if showing.error and (not result.ok or told.get("status") == "error"):
            return {"status": "error", **showing.error}
        payload = [each for each in _typed(told.get("payload"), list) if isinstance(each, dict)]
        for each in payload:
            if "data" in each:
                each["data"] = await masking.bundle(session, each["data"])
            if "text" in each:
                each["text"] = await masking.text(session, each["text"])
        expressions = _typed(told.get("user_expressions"), dict)
        if session._hooks:
            refused = refusal("Rejected", "hooks do not see user_expressions; use a cell")
            expressions = dict.fromkeys(
                _typed(asked.content.get("user_expressions"), dict), refused
            )
        return {"status": "ok", "payload": payload, "user_expressions": expressions}

    def _control(self, asked: Asked) -> None:
        if asked.kind == "debug_request" and self._asides and not self._why_no_debugger():
            self._asides.send(asked)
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

    def _type_in(self, asked: Asked) -> None:
        answer = {"status": "ok", "value": str(asked.content.get("value", ""))}
        slots = self._asides.session._state.slots if self._asides and self._own else ()
        for slot in (each for each in slots if each.execution):
            slot.kernel.send("input_reply", answer, channel="stdin")

    def _answer(self, asked: Asked, content: Message) -> None:
        self.voice.answer(asked, content)
        if self._running:
            self.voice.status("busy", self._running.parent)

    def _why_no_debugger(self) -> str:
        if self.language is not IPYKERNEL:
            return "this kernel has no debugger; add one that has with `kpool install -l ipykernel`"
        state = self._asides and self._asides.session._state
        if state and state.main.kernel.sandbox.name == "process" and not state.policy.network:
            return "the debugger needs a port, which the process sandbox denies; use bubblewrap"
        hooks = self._asides.session._hooks if self._asides else ()
        if any(getattr(hook, "required", False) for hook in hooks):
            return "the debugger would run code that a required hook had not seen"
        return ""

    def _info(self) -> Message:
        info = {"name": self.language.kernelspec[2]}
        banner = f"kpool: {self.language.description}"
        if self._asides:
            kernel = self._asides.session._state.main.kernel
            info |= kernel.language_info
            banner += f", in the {kernel.sandbox.name} sandbox"
            if kernel.sandbox.unenforced:
                banner += f", which does not enforce: {', '.join(kernel.sandbox.unenforced)}"
            if folders := self._asides.session.policy.write:
                banner += f". It can change {', '.join(map(str, folders))}"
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


def _for_kernel(asked: Asked, may_evaluate: bool) -> Message:
    given = asked.content
    silent = given.get("silent") is True
    content = {
        "store_history": not silent and given.get("store_history") is not False,
        "allow_stdin": given.get("allow_stdin") is True,
        "user_expressions": _typed(given.get("user_expressions") if may_evaluate else {}, dict),
    }
    return {"header": asked.header, "metadata": asked.metadata, "content": content}


async def _stop_before_it_begins(cell: CellRun) -> None:
    cell.outcome.fail("interrupted", "the cell was interrupted before it began")


def _unknown(asked: Asked) -> Message:
    return refusal("NotImplementedError", f"this kernel does not take {asked.kind}")


def _typed(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()
