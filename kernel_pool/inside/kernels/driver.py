"""Runs one of ipykernel's kernel classes on one thread and a descriptor."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import math
import os
import select
import selectors
import signal
import socket
import sys
import threading
import time
import uuid
from collections import deque
from typing import Any

import tornado.platform.asyncio  # noqa: F401  (or each fork would import it)
from tornado.ioloop import IOLoop

from ..branching import waits
from ..branching.forking import Forkable, Forker, HoldOrder
from ..isolation import Isolation
from ..protocol import Key, Ready
from . import Kernel
from . import ipykernel_private as private
from .connection import Connection, Message, is_terse
from .hot_pages import HotPages
from .streams import LinkSession

# What `signal` wraps. Its wrappers raise and catch an error for each handler that is a function.
_signal: Any = sys.modules["_signal"]
_COMM_TYPES = {"comm_open", "comm_msg", "comm_close"}
_IDLE = 0.03  # seconds after a cell. A fork that comes sooner has the next cell waiting for it
_EPOLL = (0, select.EPOLLIN, select.EPOLLOUT, select.EPOLLIN | select.EPOLLOUT)  # by selectors'


class Driver(Kernel, Forkable):
    """Runs a kernel class. It is built in the template, and serves in each fork."""

    calls_before_code = False
    """The kernel calls `before_code`, so an interrupt can wait for that."""

    def __init__(self, kernel_class: Any, **options: Any) -> None:
        self._session = LinkSession(key=b"", username="kernel")
        self._streams = [private.Stream(self._session, name) for name in ("stdout", "stderr")]
        sys.stdout, sys.stderr = self._streams
        log = logging.Logger("kernel", logging.CRITICAL)
        self.kernel = kernel_class.instance(
            session=self._session, iopub_socket="iopub", stdin_socket="stdin", log=log, **options
        )
        private.adapt(self.kernel, self._ask, self._abort_queued)
        self._queue: deque[Message | HoldOrder] = deque()
        self._answers: deque[Message] = deque()
        self._comm_tasks: set[asyncio.Task[None]] = set()
        self._busy = False
        self._interrupts = _Interrupts()
        self._hold_order: HoldOrder | None = None
        self._hot_pages = HotPages()
        self._undoable_since = math.inf  # the end of the last cell, if a copy for undo may follow

    def language_info(self) -> Any:
        return self.kernel.language_info

    def after_fork(self) -> None:
        """Make what must not be shared with the template."""

    def before_code(self) -> None:
        """A cell's own code is about to run."""
        if self._busy and threading.current_thread() is threading.main_thread():
            self._interrupts.allow()

    def before_exit(self) -> None:
        """Finish as the interpreter would; the process then ends without clean-up."""

    def has_background_work(self) -> bool:
        """Whether a thread, a task or a timer could change the state between two cells."""
        return (
            len(sys._current_frames()) > 1
            or len(asyncio.all_tasks(self._loop)) > 1
            or self._has_connections()
            or private.has_work(self._loop)
            or signal.getitimer(signal.ITIMER_REAL)[0] > 0
        )

    def serve(self, connection: Connection, isolation: Isolation) -> None:
        isolation.confine_kernel()
        self._connection = self._session.connection = connection
        connection.is_direct = True
        self._take_identity()
        for stream in self._streams:
            stream.writer = connection.writer
        signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to children
        if self.sure_to_start:  # then the first cell is on its way while the rest is done
            connection.ready(Ready(self.kernel.language_info))

        selector = self._selector = selectors.EpollSelector()
        self._loop = loop = asyncio.SelectorEventLoop(selector)
        asyncio.set_event_loop(loop)
        self.kernel.io_loop = IOLoop.current()
        self._arrived = asyncio.Event()
        # Without this, a signal's handler could schedule work that the sleeping loop never sees.
        wakeup, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        loop.add_reader(wakeup, wakeup.recv, 4096)
        loop.add_reader(connection.requests, self._receive)
        self._own_readers = len(selector.get_map())

        self.after_fork()
        # One task for all cells, so that context variables last from each to the next.
        dispatcher = loop.create_task(self._dispatch_forever())
        if not self.sure_to_start:
            connection.ready(Ready(self.kernel.language_info))
        loop_fds = [selector.fileno(), wakeup.fileno(), waker.fileno(), *private.self_pipe(loop)]
        forker = self._forker = Forker(self, connection, loop_fds)
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                loop.run_forever()
                order, self._hold_order = self._hold_order, None
                if order is None:
                    break
                # Between two runs, a fork finds no loop running that it would have to disown.
                watched = {key.fd: _EPOLL[key.events] for key in selector.get_map().values()}
                if is_idle := time.monotonic() > self._undoable_since + _IDLE:
                    self._hot_pages.learn()
                self._undoable_since = math.inf
                if forker.obey(order, {selector.fileno(): watched}):
                    self._take_identity()
                    self._queue.clear()
                    if waits.is_on():
                        selector.select = functools.partial(self._select_in_a_copy, dispatcher)
                elif is_idle:
                    self._copy_hot_pages()
        del dispatcher
        self.before_exit()

    def _select_in_a_copy(
        self, dispatcher: asyncio.Task[None], timeout: float | None = None
    ) -> Any:
        """Fail a cell that awaits a thread which waits for a lost process.

        With no `timeout`, the loop has no timer or callback. A connection or a widget could still
        end the wait.
        """
        attempt = functools.partial(selectors.EpollSelector.select, self._selector)
        if timeout is not None or not self._busy or self._has_connections():
            return attempt(timeout)
        if private.CONCURRENT_COMMS and self.kernel.comm_manager.comms:
            return attempt(timeout)
        try:
            return waits.until_a_thread_acts(attempt)
        except sys.modules["multiprocessing"].ProcessError as error:
            private.raise_in(dispatcher, error.with_traceback(None))
            return []

    def _has_connections(self) -> bool:
        return len(self._selector.get_map()) > self._own_readers

    def _copy_hot_pages(self) -> None:
        """A request that arrives meanwhile comes first."""
        requests = select.poll()
        requests.register(self._connection.requests, select.POLLIN)
        for _ in self._hot_pages.copy():
            if self._queue or requests.poll(0):
                return

    def _take_identity(self) -> None:
        self._session.session = self.kernel.ident = str(uuid.uuid4())
        self._pid = os.getpid()

    def _receive(self) -> None:
        for message in self._connection.receive():
            if isinstance(message, HoldOrder):
                self._enqueue(message)
            elif message["channel"] == "stdin":
                self._answers.append(message)
            elif self._busy and private.CONCURRENT_COMMS and message["msg_type"] in _COMM_TYPES:
                task = self._loop.create_task(self._handle_beside_cell(message))
                self._comm_tasks.add(task)
                task.add_done_callback(self._comm_tasks.discard)
            else:
                self._enqueue(message)
        if self._connection.closed:
            self._loop.stop()

    def _enqueue(self, request: Message | HoldOrder) -> None:
        self._queue.append(request)
        self._arrived.set()

    async def _dispatch_forever(self) -> None:
        while True:
            # A cell may cancel every task that it can find.
            with contextlib.suppress(asyncio.CancelledError):
                if not self._queue:
                    self._arrived.clear()
                    await self._arrived.wait()
                message = self._queue.popleft()
                if isinstance(message, HoldOrder):
                    self._hold_order = message
                    self._loop.stop()
                    await asyncio.sleep(0)
                    continue
                await self._dispatch(message)
                if self._queue:
                    await asyncio.sleep(0)  # background tasks get a turn between cells

    async def _dispatch(self, message: Message) -> None:
        self.kernel.set_parent([], message, "shell")
        for stream in self._streams:
            stream.set_parent(message)
        self._busy = True
        # The supervisor interrupts from the busy status to the idle one.
        interrupts = self._interrupts = _Interrupts()
        idle_handler = _signal.signal(signal.SIGINT, interrupts.note)
        self._connection.echoes = message["content"].get("silent") is False
        if is_terse(message):
            self._connection.started()
        else:
            self._publish_status("busy", message)
        try:
            try:
                if self.calls_before_code and message["msg_type"] == "execute_request":
                    interrupts.allow_a_second()
                else:
                    interrupts.allow()
                await self._handle(message)
            finally:
                _signal.signal(signal.SIGINT, idle_handler)
        except (Exception, KeyboardInterrupt, asyncio.CancelledError) as error:
            _signal.signal(signal.SIGINT, idle_handler)
            if self._session.answered is not message:
                name, text = type(error).__name__, str(error)
                self._reply(message, status="error", ename=name, evalue=text, traceback=[])
        if os.getpid() != self._pid:  # a cell forked, and the child ran off its end
            os._exit(0)
        self._busy = False
        self._publish_status("idle", message)
        if Key.BACKGROUND in message["metadata"]:
            self._undoable_since = time.monotonic()

    async def _handle(self, message: Message) -> None:
        handler = self.kernel.shell_handlers.get(message["msg_type"])
        snapshot = message["metadata"].get(Key.SNAPSHOT)  # the host did not wait for it
        if message.get("aborted") or snapshot not in (None, self._forker.latest):
            self._reply(message, status="aborted")
        elif handler and inspect.isawaitable(outcome := handler("shell", [], message)):
            await outcome

    async def _handle_beside_cell(self, message: Message) -> None:
        cell = self.kernel.get_parent("shell")
        self.kernel.set_parent([], message, "shell")
        try:
            with contextlib.suppress(Exception):
                await self._handle(message)
        finally:
            contextvars.copy_context().run(self.kernel.set_parent, [], cell, "shell")

    def _publish_status(self, state: str, parent: Message) -> None:
        self._session.send("iopub", "status", {"execution_state": state}, parent)

    def _reply(self, request: Message, **content: Any) -> None:
        if request["msg_type"].endswith("_request"):
            reply_type = request["msg_type"].replace("_request", "_reply")
            self._session.send("shell", reply_type, content, request)

    def _abort_queued(self) -> None:
        for message in self._queue:
            if isinstance(message, dict):
                message["aborted"] = message["msg_type"] == "execute_request"

    def _ask(self, prompt: str, parent: Message, password: bool) -> str:
        if Key.STDIN in parent["metadata"]:
            line = sys.__stdin__.readline() if sys.__stdin__ else ""
            if not line:
                raise EOFError("EOF when reading a line")
            return line.rstrip("\r\n")
        for stream in self._streams:
            stream.flush()
        self._answers.clear()
        request = {"prompt": prompt, "password": password}
        self._session.send("stdin", "input_request", request, parent)
        requests = select.poll()
        requests.register(self._connection.requests, select.POLLIN)
        try:
            while not self._answers and not self._connection.closed:
                requests.poll(50)  # on another thread, the loop may take the answer first
                self._receive()
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Interrupted by user") from None
        value = self._answers.popleft()["content"]["value"] if self._answers else "\x04"
        if value == "\x04":
            raise EOFError
        return value


class _Interrupts:
    """Holds back an interrupt that comes before a cell's code. IPython's callbacks would swallow
    it, and elsewhere it could leave a lock held.
    """

    def __init__(self) -> None:
        self._seen = self._insists = self._allowed = False

    def note(self, *_: Any) -> None:
        if self._seen and self._insists:
            self._seen = False
            raise KeyboardInterrupt
        self._seen = True

    def allow_a_second(self) -> None:
        """Let a second interrupt through, in case a callback never ends."""
        self._insists = True

    def allow(self) -> None:
        if self._allowed:
            return
        self._allowed = True
        if _signal.getsignal(signal.SIGINT) == self.note:  # an awaiting cell has another
            _signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._seen:
            raise KeyboardInterrupt
