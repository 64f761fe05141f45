"""One kernel in a sandbox, at the level of Jupyter messages, and one cell that runs on it."""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ..errors import KernelStartError
from ..inside import protocol
from ..inside.protocol import Answer, Exited, Finished, ForkOptions, Key, Message, Observed
from ..result import SandboxInfo
from .link import CLOSE_TIMEOUT, Inbox, Link, Mailbox, Supervisor, untrusted_json

START_TIMEOUT = 120
EXIT_GRACE = 2
_PING_TIMEOUT = 2
_KILL_AFTER = 1.0  # an interrupt that has had no effect
_GIVE_UP_AFTER = 0.7  # a kill that has had no answer
_GIVE_UP_ON_A_FAMILY = 60  # its supervisor may be moving files, and every branch would be lost

Overhearer = Callable[["Kernel", Message | Exited], None]


class Kernel:
    def __init__(self, supervisor: Supervisor, folders: int = 0, is_spare: bool = False) -> None:
        """A sandbox's first kernel starts by itself. For others, see `fork` and `beside`."""
        self.supervisor = supervisor
        self.mailbox = Mailbox(supervisor, is_spare)
        self.folders = self._copied_folders = folders
        """The number of its private folders in the sandbox. A restart keeps them."""
        supervisor.folder_users[folders] += 1
        self.forks = self.forked_python = self.warm = False
        self.read_only_area = ""
        """Names the one folder in which a read-only kernel can write. A restart keeps it."""
        self.trial: protocol.TrialMode = False
        """The kernel works on its own copy of the files, also after a restart."""
        self.subfolder = ""
        """Where a restart starts the next kernel, below the working folder."""
        self.has_saved_files = False
        self.saved_like: int | None = None
        """A placeholder can keep a snapshot of the files, which may be that of another."""
        self.is_asleep = False
        """Its threads are stopped, and it runs no cell until `wake`."""
        self._session = os.urandom(8).hex()
        self._serial = itertools.count(1)

    @property
    def id(self) -> int:
        return self.mailbox.id

    @property
    def ready(self) -> protocol.Ready:
        return self.mailbox.ready

    @property
    def exited(self) -> Exited | None:
        return self.mailbox.exited

    @property
    def link(self) -> Link:
        return self.supervisor.link

    @property
    def sandbox(self) -> SandboxInfo:
        sandbox = self.supervisor.sandbox
        if self.folders and sandbox.name != "bubblewrap":
            return SandboxInfo(name=sandbox.name, unenforced=[*sandbox.unenforced, "moved_folders"])
        return sandbox

    @property
    def language_info(self) -> dict[str, Any]:
        return self.ready.language_info

    @property
    def changes_real_files(self) -> bool:
        """A trial changes only its mirror, and a read-only kernel changes no file."""
        return not (self.trial or self.read_only_area)

    @property
    def lost(self) -> bool:
        """Whether the sandbox itself is gone, so that there can be no restart."""
        return self.link.closed.is_set()

    async def settled(self) -> None:
        """Wait until the kernel is ready or dead."""
        await self.mailbox.settled.wait()

    async def started(self) -> None:
        try:
            if not self.mailbox.settled.is_set():  # every cell asks, and a timer is not free
                async with asyncio.timeout(START_TIMEOUT):
                    await self.mailbox.settled.wait()
        except TimeoutError:
            self.link.abort(f"it did not answer in {START_TIMEOUT} s")
        if self.exited:
            lines = self.exited.log.strip().splitlines() if self.exited.cause != "lost" else []
            detail = f": {' '.join(lines[-3:])[-500:]}" if lines else ""
            raise KernelStartError(f"the kernel did not start: {describe(self.exited)}{detail}")

    def send(
        self,
        msg_type: str,
        content: dict[str, Any],
        *,
        channel: str = "shell",
        metadata: dict[str, Any] | None = None,
        parent: dict[str, Any] | None = None,
        buffers: Sequence[bytes] = (),
        header: dict[str, Any] | None = None,
    ) -> str:
        header = header or {
            "msg_id": f"{self._session}_{next(self._serial)}",
            "msg_type": msg_type,
            "session": self._session,
            "username": "kpool",
            "date": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
            "version": "5.3",
        }
        message = {
            "channel": channel,
            "header": header,
            "parent_header": parent or {},
            "metadata": metadata or {},
            "content": content,
        }
        self.link.send(protocol.MESSAGE, self.id, protocol.join(protocol.dump(message), buffers))
        return header["msg_id"]

    @contextlib.contextmanager
    def exchange(
        self,
        msg_type: str,
        content: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        header: dict[str, Any] | None = None,
    ) -> Iterator[Inbox]:
        """Send a request, and collect what answers it. Only one cell may run at a time."""
        mailbox, inbox = self.mailbox, Inbox(self.supervisor.room)
        msg_id = self.send(msg_type, content, metadata=metadata, header=header)
        mailbox.inboxes[msg_id] = inbox
        if msg_type == "execute_request":
            mailbox.cell = inbox
        if mailbox.exited:
            mailbox.deliver(inbox, mailbox.exited)
        try:
            yield inbox
        finally:
            del mailbox.inboxes[msg_id]
            if mailbox.cell is inbox:
                mailbox.cell = None
            while mailbox.overhear and msg_type == "execute_request" and not inbox.queue.empty():
                mailbox.deliver(None, inbox.queue.get_nowait())

    async def request(self, msg_type: str, content: dict[str, Any]) -> Message | None:
        """The reply to a request other than execute, or None if the kernel died."""
        with self.exchange(msg_type, content) as inbox:
            while not isinstance(event := await inbox.queue.get(), Exited):
                if isinstance(event, dict) and event["channel"] == "shell":
                    return event
        return None

    async def answers(self) -> bool:
        """Whether the kernel is alive and waiting, now."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PING_TIMEOUT):
                # Its supervisor can see that in a third of the time that waking it would take.
                if self.forked_python and (await self.ask(protocol.Ping())).data == protocol.ASLEEP:
                    return True
                return await self.request("kernel_info_request", {}) is not None
        return False

    async def rehearse(self) -> None:
        """Run a silent, empty cell in a forked Python kernel. It leaves no trace, but the pages
        that any cell writes to get copied now, while nobody is waiting.
        """
        if not self.forked_python:
            return
        content = {"code": "pass", "silent": True, "user_expressions": {"": "0"}}
        with self.exchange("execute_request", content) as inbox:
            while not inbox.complete:
                await inbox.queue.get()

    def overheard_by(self, overhear: Overhearer) -> None:
        """Have `overhear` get the messages that no exchange waits for, and the kernel's end."""
        self.mailbox.overhear = functools.partial(overhear, self)

    def order(self, order: protocol.Order) -> None:
        """Give the supervisor an order about this kernel, and wait for nothing."""
        self.link.send(protocol.CONTROL, self.id, protocol.pack(order))

    async def ask(self, question: protocol.Question) -> Answer:
        """The supervisor's answer. If the sandbox has ended, that is the answer's `problem`."""
        number, answers = next(self._serial), self.mailbox.answers
        if self.lost:
            return Answer(number, "the sandbox has ended", b"")
        if _edits_files(question):
            self.supervisor.edited_folders.add(self.folders)
        future = answers[number] = asyncio.get_running_loop().create_future()
        try:
            self.link.send(protocol.CONTROL, self.id, protocol.pack(question, number))
            return await future
        finally:
            del answers[number]

    async def observe(self, question: protocol.Observe) -> Observed:
        """The answer is empty if the sandbox has gone, which fails the cell in any case."""
        answer = await self.ask(question)
        with contextlib.suppress(ValueError):
            return protocol.checker(Observed)(untrusted_json(answer.data))
        return Observed()

    async def own_memory(self) -> int:
        """The bytes that ending this sleeping copy would free: the pages, page tables and saved
        files that it shares with no other kernel. It is 0 once the copy has ended.
        """
        if self.mailbox.closed:
            return 0
        digits = (await self.ask(protocol.OwnMemory())).data
        return int(digits) if digits.isdigit() and len(digits) < 16 else 0

    def interrupt(self) -> None:
        self.order(protocol.Interrupt())

    def interrupt_callback(self) -> None:
        """Interrupt what the kernel does outside a cell, such as a widget's callback."""
        if self.forked_python:
            self.order(protocol.Interrupt(callback=True))

    def kill(self) -> None:
        self.order(protocol.Kill())

    def restart(self, trace: dict[str, Any] | None = None) -> None:
        """Replace the kernel and keep the sandbox's files. Await `started` before the next cell.

        With a tracer's plan, the supervisor notes which files the new one uses.
        """
        if not self.lost:
            old = self.id
            self.mailbox.renew()
            order = protocol.Restart(self._start(ForkOptions())._replace(trace=trace))
            self.link.send(protocol.CONTROL, old, protocol.pack(order))
            if self.mailbox.overhear:
                self.mailbox.overhear(Exited("killed"))

    def fork(self, how: ForkOptions) -> "Kernel":
        """A copy of this idle kernel, which is starting."""
        made = self._relative(how := self._with_own_files(how))
        made.is_asleep = how.park
        made.order(protocol.Fork(self.id, made._start(how)))
        return made

    def beside(self, how: ForkOptions) -> "Kernel":
        """A new kernel in the same sandbox, which is starting."""
        made = self._relative(how := self._with_own_files(how))
        if not (how.own_files or how.replacing) and made.changes_real_files:
            self.supervisor.shared_folders.add(self.folders)
        made.order(made._start(how))
        return made

    def placeholder(self) -> "Kernel":
        """A kernel with no process, which keeps the sandbox open."""
        made = self._relative(ForkOptions())
        made.mailbox.exited = Exited("killed")
        made.saved_like = self.id if self.has_saved_files else None
        return made

    def wake(self) -> None:
        """Have a sleeping copy run cells. Await `started`."""
        self.is_asleep = False
        if not self.exited:
            self.mailbox.settled.clear()
            self.order(protocol.Wake())

    def abandon_file(self) -> None:
        """Drop a transfer that is under way."""
        self.order(protocol.AbandonFile())

    async def end(self, patience: float) -> Exited:
        """Give an idle kernel so many seconds for its exit handlers. Its sandbox stays."""
        if not self.exited:
            self.order(protocol.Close(patience))
        deadline, pings = time.monotonic() + patience, 0
        while not self.exited:
            try:
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    if (pings := pings + 1) > 1:  # it is the supervisor that keeps the time
                        await self.ask(protocol.Ping())
                    await self._until_exited(1)
            except TimeoutError:
                deadline = -math.inf
            if time.monotonic() > deadline + CLOSE_TIMEOUT:
                self.link.abort("its sandbox stopped answering")
                break
        return self.exited or Exited("lost")

    async def _until_exited(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.exited:
                    self.mailbox.settled.clear()
                    await self.mailbox.settled.wait()

    async def close(self, patience: float = EXIT_GRACE) -> None:
        """End the kernel, and wait until its processes are gone. The last one ends the sandbox."""
        was_open, is_last = not self.mailbox.closed, self._leave()
        try:
            await self.end(patience)
        finally:
            if is_last:
                await self.supervisor.close()
            elif was_open:
                self._leave_folders()

    def discard(self) -> None:
        """Kill the kernel, and wait for nothing."""
        self.kill()
        was_open = not self.mailbox.closed
        if self._leave():
            self.link.hang_up()
        elif was_open:
            self._leave_folders()

    def _relative(self, how: ForkOptions) -> "Kernel":
        is_branch = how.own_files and not how.park
        folders = self.supervisor.new_folders() if is_branch else self.folders
        made = Kernel(self.supervisor, folders, how.is_spare)
        made._copied_folders = self.folders
        made.forks, made.forked_python = self.forks, self.forked_python
        made.mailbox.ready = protocol.Ready(self.language_info)
        made.read_only_area = self.read_only_area or (made._session if how.read_only else "")
        made.trial = how.trial or self.trial
        if made.read_only_area and not self.trial:  # it has no files to lose
            made.trial = False
        if self.lost:
            made.mailbox.put(Exited("lost", log="its sandbox has ended"))
        return made

    def _start(self, how: ForkOptions) -> protocol.Start:
        confined = how._replace(read_only=bool(self.read_only_area), trial=self.trial)
        folders = self.folders, self._copied_folders
        return protocol.Start(
            self.id, confined, self.read_only_area, None, *folders, self.subfolder
        )

    def _with_own_files(self, how: ForkOptions) -> ForkOptions:
        return how if self.changes_real_files else how._replace(own_files=False)

    def _leave_folders(self) -> None:
        users = self.supervisor.folder_users
        users[self.folders] -= 1
        if not users[self.folders]:
            del users[self.folders]
            self.order(protocol.DropFolders(self.folders))

    def _leave(self) -> bool:
        """Returns whether no kernel of the sandbox is wanted any more."""
        self.mailbox.close()
        return not (self.supervisor.users or self.supervisor.spares)


def _edits_files(question: protocol.Question) -> bool:
    if isinstance(question, protocol.WriteFile):
        return bool(question.name)
    return isinstance(
        question,
        protocol.RemoveFile | protocol.RestoreFiles | protocol.KeepChanges | protocol.SetAside,
    )


def describe(exited: Exited) -> str:
    """How a kernel ended, as a clause."""
    if exited.cause == "lost":
        return exited.log[:500]
    if exited.cause == "memory":
        return "it went over its memory limit; raise --memory (memory_mb=)"
    if exited.cause == "processes":
        return "it went over its limit of processes; raise --processes (processes=)"
    if exited.cause == "disk":
        return "its private folders went over their limit; raise --disk (disk_mb=)"
    if exited.cause == "dropped":
        return "it was dropped to make room"
    if exited.cause == "late":
        return "its exit handlers ran past the time limit"
    if exited.returncode is None:
        return "it was killed"
    if exited.returncode >= 0:
        return f"it exited with code {exited.returncode}"
    number = -exited.returncode
    try:
        return f"it was killed by {signal.Signals(number).name} (signal {number})"
    except ValueError:
        return f"it was killed by signal {number}"


def removal(exited: Exited) -> str:
    """A sentence on the private files that were removed to make room for a new kernel, if any."""
    names = ", ".join(exited.removed[:5]) + (" and more" if exited.removed[5:] else "")
    return f"To make room, its largest private files were removed: {names}" if names else ""


@dataclass(frozen=True)
class Code:
    """What a kernel is asked to run, and how."""

    text: str
    timeout: float | None
    stdin: str | None
    """All the input that the cell can read. With None, nobody can answer a prompt."""
    silent: bool
    metadata: Message = field(default_factory=dict)
    asked: Message | None = None
    """A front end's request for the cell. The kernel gets its header and its choices."""


class Execution:
    """One cell on a kernel: its deadline, its interrupts and how it ended.

    It sends the code when it is made. Read `next_message` to the end, or else call `abandon`.
    """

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
            metadata = {**metadata, Key.STDIN: stdin}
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
        """How the cell ended: ok, error, or stopped if it did not run to its own end."""
        if self.reply is None or self.interrupted:
            return "stopped"
        return "ok" if self.answer.get("status") == "ok" else "error"

    @property
    def facts(self) -> dict[str, Any]:
        """What one of our own kernels adds to its reply, such as the last expression's value."""
        facts = self.reply and self.reply["metadata"].get(Key.FACTS)
        return facts if isinstance(facts, dict) else {}

    @property
    def asked_to_exit(self) -> bool:
        """Whether the cell called IPython's `exit()`, which ends the kernel after the reply."""
        with contextlib.suppress(TypeError, AttributeError):
            payloads = self.answer.get("payload") or ()
            return any(p.get("source") == "ask_exit" and not p.get("keepkernel") for p in payloads)
        return False

    @property
    def lost_state(self) -> bool:
        return bool(self.exited) or self.asked_to_exit or self.facts.get("state_lost") is True

    @property
    def failure(self) -> str:
        """Why the cell did not succeed, in a few words that no hook has seen."""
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
        """Interrupt the cell. With `insist`, the kernel is killed if the cell does not stop."""
        if not self._inbox.complete:
            self.interrupted = True
            self._kernel.interrupt()
            if insist:
                self._later(_KILL_AFTER, self._kill)

    def kill(self) -> None:
        """Stop the cell by killing its kernel at once."""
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
            supervisor = self._kernel.supervisor
            has_branches = supervisor.folder_users.keys() != {0}
            self._later(_GIVE_UP_ON_A_FAMILY if has_branches else _GIVE_UP_AFTER, self._give_up)

    def _give_up(self) -> None:
        if not self._kernel.exited:
            self._kernel.link.abort("its sandbox stopped answering")
