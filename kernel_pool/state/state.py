"""`State`: all that a session is between two cells.

A state has kernels, the private folders of their sandboxes, a log of cells, and the hooks' memory.
It can be forked, restored, compared and discarded. Checkpoints, atomic cells, races, trials and
shared sweeps are made of those four operations. Its callers must take turns.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import CannotFork, Closed, KernelStartError
from ..inside.protocol import CheckFiles, Exited, ForkOptions, Key, TakeLocks
from ..kernels.kernel import (
    EXIT_GRACE,
    START_TIMEOUT,
    Code,
    Execution,
    Kernel,
    describe,
    removal,
)
from ..kernels.languages import Language
from ..policy import Policy
from ..workdir import trials
from . import replay as replaying
from .log import CellLog
from .replay import History

MAX_KERNELS = 128  # in one sandbox, beside spare copies; its supervisor has descriptors for each
_MAX_NAMED = 20

BRANCH = ForkOptions(own_files=True)
CHECKPOINT = ForkOptions(park=True, own_files=True)

NewKernel = Callable[[Language], Awaitable[Kernel]]


@dataclass(eq=False)
class Slot:
    """The place of one language's kernel in a state. The kernel in it can be replaced."""

    language: Language
    kernel: Kernel
    history: History = field(default_factory=History)
    """What the kernel has run, if it cannot fork."""
    memory: dict[str, Any] = field(default_factory=dict)
    """What hooks remember about the kernel. Change it in place: a running cell holds it too."""
    left_behind: tuple[str, ...] = ()
    """The child processes and connections that a fork did not carry over."""
    loss: str | None = None
    """Why the kernel's variables were lost, until a result has reported that."""
    execution: Execution | None = None
    """The code that is running now."""
    reported: Exited | None = None
    """The last death of a kernel that a result has reported."""

    def copy(self, kernel: Kernel) -> "Slot":
        past = self.history.copy(), self.memory.copy(), self.left_behind, self.loss
        return Slot(self.language, kernel, *past)

    def take_over(self, other: "Slot") -> None:
        """Go on with the kernel of `other`, which gets this slot's old kernel."""
        self.kernel, other.kernel = other.kernel, self.kernel
        self.history, self.left_behind, self.loss = other.history, other.left_behind, other.loss
        self.memory.clear()
        self.memory.update(other.memory)

    def note_left_behind(self, *more: str) -> None:
        left = dict.fromkeys(
            (*self.left_behind, *self.kernel.ready.left_behind, *filter(None, more))
        )
        self.left_behind = tuple(left)[-_MAX_NAMED:]

    def replace_kernel(self, trace: dict[str, Any] | None = None) -> None:
        """Start an empty kernel in the same sandbox, without waiting for it."""
        self.history, self.left_behind = History(), ()
        self.memory.clear()
        self.kernel.restart(trace)


@dataclass(frozen=True)
class Comparison:
    touched: list[str] | None
    """The existing files that the trial changed or tried to. None if its kernel has ended."""
    clashes: list[tuple[str, "State", "State"]]
    """Each file that two of the trials changed differently, and those two."""


class State:
    def __init__(
        self, slots: Sequence[Slot], policy: Policy, new_kernel: NewKernel, log: CellLog
    ) -> None:
        """`new_kernel` starts a kernel in a new sandbox: a companion, or one for a lost sandbox."""
        self.main = slots[0]
        self.companions = {slot.language: slot for slot in slots[1:]}
        """The kernels for a Python session's SQL and JavaScript cells."""
        self.policy, self.new_kernel, self.log = policy, new_kernel, log
        self.closed = False
        self.why_closed: tuple[type[Closed], str] = (
            Closed,
            "the session is closed; ask the pool for another",
        )
        self.interrupts = 0
        """How often it has been interrupted. A cell that has not been sent yet watches this."""
        self.trace: dict[str, Any] | None = None
        """A tracer's plan, by which each new companion's use of files is recorded."""
        self._forked_as = BRANCH
        self._is_partial = False
        self._trials: list[State] = []
        self._deferred: asyncio.Task[None] | None = None

    @property
    def slots(self) -> list[Slot]:
        return [self.main, *self.companions.values()]

    @property
    def can_fork(self) -> bool:
        """If not, a copy has to run the cells again."""
        return all(slot.kernel.forks for slot in self.slots)

    @property
    def left_behind(self) -> tuple[str, ...]:
        return tuple(name for slot in self.slots for name in slot.left_behind)

    @property
    def is_busy(self) -> bool:
        return any(slot.execution for each in (self, *self._trials) for slot in each.slots)

    async def own_memory(self) -> int:
        """The bytes that discarding this sleeping copy would free."""
        return sum([await slot.kernel.own_memory() for slot in self.slots])

    async def why_not_restorable(self) -> str:
        """What in the present files would refuse a restore of this sleeping copy, if anything."""
        for slot in (slot for slot in self.slots if slot.kernel.forks):
            if problem := (await slot.kernel.ask(CheckFiles())).problem:
                return problem[:500]
        return ""

    # The four operations.

    async def fork(self, how: ForkOptions = BRANCH, *, replay: bool = False) -> "State":
        """A copy in the same sandboxes. If this raises, no copy is left.

        With `replay`, a kernel that cannot fork is copied by running its cells again.
        """
        made = await self.begin_fork(how, replay=replay)
        try:
            await self.finish_fork(made)
        except BaseException:
            made.discard()
            raise
        return made

    async def restore(self, saved: "State", *, keep_log: bool = False) -> None:
        """Become `saved`, an earlier fork. A checkpoint stays usable; any other fork is used up.

        The present kernels are killed only once their replacements exist.
        """
        if (how := saved._forked_as).park and not how.brief:
            await self.settle()
            saved = await saved.fork(how._replace(replacing=True, worth=None))
        async with contextlib.AsyncExitStack() as replays:
            try:
                if saved._forked_as.park:
                    await self._prepare_to_wake(saved, replays)
                await self._take_locks(saved)
                self.check_open()
                self._take_over(saved)
                self.log = self.log if keep_log else saved.log
            finally:
                saved.discard()
            await self._wake()

    async def compare(self, *others: "State") -> Comparison:
        """What this trial has done to files, and where that clashes with `others` of its origin."""
        owned = [(each, kernel) for each in (self, *others) for kernel in each.trial_kernels]
        clashes = await trials.clashes([kernel for _, kernel in owned]) if others else []
        return Comparison(
            await trials.touched([slot.kernel for slot in self.slots]),
            [(path, owned[one][0], owned[other][0]) for path, one, other in clashes],
        )

    def discard(self) -> None:
        """Kill its kernels, and wait for nothing."""
        for slot in self.slots:
            slot.kernel.discard()

    # The steps of those operations.

    async def begin_fork(
        self, how: ForkOptions, *, replay: bool = False, only: Sequence[Slot] = ()
    ) -> "State":
        """Order the copy, for a caller that has work to do before `finish_fork`.

        With `only`, it has just those slots, and restoring it leaves the others as they are.
        """
        slots = only or self.slots
        if not self._forked_as.park:
            for slot in slots:
                await self.ready(slot)
            replaying.check(slots, replay)
        for slot in slots if how.is_spare else ():
            await slot.kernel.supervisor.allow_a_spare()
        for slot in slots:
            _check_room(slot.kernel, how)
        copies = [slot.copy(_begin_copy(slot.kernel, how)) for slot in slots]
        made = State(copies, self.policy, self.new_kernel, self.log if only else self.log.copy())
        made._forked_as, made._is_partial = how, bool(only)
        for slot in copies if how.is_spare else ():
            slot.kernel.mailbox.on_exit = functools.partial(made._end_with, slot.kernel)
        return made

    async def finish_fork(self, made: "State") -> None:
        for slot in made.slots:
            if slot.kernel.forks:
                await self._finish_copy(slot)
            elif made._forked_as.park:
                await replaying.save_files(slot.kernel)
            else:
                await self._finish_copy(slot)
                await replaying.run_in_a_fork(made, slot, made._forked_as.own_files)
        self.check_open()

    @contextlib.asynccontextmanager
    async def trials(
        self, count: int, how: ForkOptions, *, replay: bool
    ) -> AsyncIterator[list["State"]]:
        """Forks that are interrupted and closed with this state, and discarded after the block."""
        made: list[State] = []
        try:
            for _ in range(count):
                made.append(await self.fork(how, replay=replay))
                self._trials.append(made[-1])
            yield made
        finally:
            for each in made:
                self._trials.remove(each)
                each.closed = True
                each.discard()
            await asyncio.shield(asyncio.gather(*(each.close() for each in made)))

    @property
    def trial_kernels(self) -> list[Kernel]:
        """The kernels that have a private copy of the files."""
        return [slot.kernel for slot in self.slots if slot.kernel.trial]

    def _end_with(self, kernel: Kernel) -> None:
        """A spare copy is whole or gone, although each sandbox drops its kernel by itself."""
        for slot in self.slots:
            slot.kernel.mailbox.put(kernel.exited or Exited("dropped"))
        kernel.discard()

    async def _finish_copy(self, slot: Slot) -> None:
        kernel, limit = slot.kernel, max(self.policy.timeout or 0, START_TIMEOUT)
        try:
            async with asyncio.timeout(limit):
                await kernel.settled()
        except TimeoutError:
            raise CannotFork(
                f"the kernel did not fork in {limit:g} s; stop the background task that keeps it "
                "busy"
            ) from None
        self.check_open()
        if exited := kernel.exited:
            said = exited.log.strip().rpartition("\n")[2][:500] if exited.cause is None else ""
            raise CannotFork(f"cannot fork the session: {said or describe(exited)}")
        if kernel.forks:
            slot.note_left_behind()

    async def _prepare_to_wake(self, saved: "State", replays: contextlib.AsyncExitStack) -> None:
        """Give each slot of a sleeping copy a kernel that can take over, or raise CannotFork."""
        for slot in saved.slots:
            if saved._forked_as.brief:
                slot.loss = self.slot(slot.language).loss
            if not slot.kernel.forks:
                user = functools.partial(self.slot, slot.language)
                saver = await replays.enter_async_context(replaying.in_place_of(user, slot.kernel))
                slot.kernel = slot.kernel.beside(ForkOptions(replacing=True))
                await self._finish_copy(slot)
                await replaying.run_again(saved, slot, saver, replaced=user().kernel.id)
            elif exited := slot.kernel.exited:
                raise CannotFork(f"its snapshot is gone, as {describe(exited)}")
            else:
                await self._finish_copy(slot)

    def _take_over(self, saved: "State") -> None:
        self.main.take_over(saved.main)
        if saved._is_partial:
            for language, slot in saved.companions.items():
                self.companions[language].take_over(slot)
        else:
            self.companions, saved.companions = saved.companions, self.companions

    async def _wake(self) -> None:
        woken = [slot for slot in self.slots if slot.kernel.is_asleep]
        for slot in woken:
            slot.kernel.wake()
        for slot in woken:
            try:
                await slot.kernel.started()
            finally:
                self.check_open()
            slot.note_left_behind()

    async def _take_locks(self, saved: "State") -> None:
        """Do it while the present kernels live, so that no other process finds a file unlocked."""
        for slot in (slot for slot in saved.slots if slot.kernel.is_asleep):
            question = TakeLocks(self.slot(slot.language).kernel.id)
            if problem := (await slot.kernel.ask(question)).problem:
                raise CannotFork(f"cannot restore the session: {problem[:500]}")

    # Keeping the kernels working.

    def slot(self, language: Language) -> Slot:
        return self.companions.get(language, self.main)

    async def companion(self, language: Language) -> Slot:
        """The slot for cells in another language, whose kernel starts on first use."""
        if language not in self.companions:
            kernel = await self._kernel_in_new_sandbox(language)
            self.companions[language] = Slot(language, kernel)
        return self.companions[language]

    async def ready(self, slot: Slot | None = None) -> Kernel:
        """The slot's kernel, once it is idle. One that has died is replaced."""
        slot = slot or self.main
        await self.settle()
        if exited := slot.kernel.exited:
            if exited is not slot.reported:
                died = f"The kernel had died before this cell: {describe(exited)}"
                slot.loss = ". ".join(filter(None, (died, removal(exited))))
            slot.replace_kernel()
        await self._started(slot)
        return slot.kernel

    @contextlib.contextmanager
    def executing(self, slot: Slot, code: Code) -> Iterator[Execution]:
        """Send code to a kernel that is ready. If the block raises, the code is stopped."""
        execution = slot.execution = Execution(slot.kernel, code)
        try:
            yield execution
        except BaseException:
            self.defer(execution.abandon())
            raise
        finally:
            slot.execution = None
            if not slot.kernel.forks and Key.VALUE_FILE not in code.metadata:
                slot.history.add_code(code, execution.status)
        if execution.exited:
            self.check_open()

    async def restart(self, trace: dict[str, Any] | None = None) -> None:
        """Start an empty kernel and drop the companions. The files and the log stay."""
        await self.settle()
        with contextlib.suppress(KernelStartError):  # a cancelled rollback is still writing files
            await self.main.kernel.started()
        self.main.loss = None
        if self.main.kernel.forked_python:
            self.main.kernel.supervisor.note_restart()
        self.main.replace_kernel(trace)
        while self.companions:
            self.companions.popitem()[1].kernel.discard()
        await self._started(self.main)

    def interrupt(self, *, insist: bool = False) -> None:
        """With `insist`, a kernel that does not stop is killed."""
        self.interrupts += 1
        for slot in self.slots:
            if slot.execution:
                slot.execution.interrupt(insist=insist or slot.language.interrupt_may_stall)
        for trial in self._trials:
            trial.interrupt(insist=insist)

    def defer(self, work: Coroutine[Any, Any, None]) -> None:
        """Do this work before the next call, even if the current one is cancelled."""
        earlier = self._deferred

        async def later() -> None:
            with contextlib.closing(work):
                if earlier:
                    await earlier
                await work

        self._deferred = asyncio.create_task(later())

    async def settle(self) -> None:
        """Wait for deferred work, such as stopping a cell whose caller was cancelled."""
        self.check_open()
        if self._deferred:
            await asyncio.shield(self._deferred)
            self._deferred = None
            self.check_open()

    async def close(self, patience: float = EXIT_GRACE) -> None:
        """End its kernels, and wait until they are gone. Exit handlers get `patience` seconds."""
        self.closed = True
        await asyncio.gather(
            *(slot.kernel.close(patience) for slot in self.slots),
            *(trial.close(patience) for trial in self._trials),
        )
        if self._deferred:
            await self._deferred

    def check_open(self) -> None:
        if self.closed:
            raise self.why_closed[0](self.why_closed[1])

    async def _started(self, slot: Slot) -> None:
        try:
            if slot.kernel.lost:
                slot.kernel = await self._kernel_in_new_sandbox(slot.language)
            await slot.kernel.started()
        finally:
            self.check_open()

    async def _kernel_in_new_sandbox(self, language: Language) -> Kernel:
        """It is confined as the main kernel is, so that it can change no more files."""
        kernel = await self.new_kernel(language)
        if self.closed:
            await kernel.close()
            self.check_open()
        main = self.main.kernel
        if main.read_only_area or main.trial or main.subfolder or self.trace:
            kernel.read_only_area, kernel.trial = main.read_only_area, main.trial
            kernel.subfolder = main.subfolder
            kernel.restart(self.trace)
        return kernel


def _check_room(source: Kernel, how: ForkOptions) -> None:
    """A rollback or an atomic cell may go one over the limit, as its copy is soon the only one."""
    if how.is_spare and not source.forks:
        raise CannotFork("a kernel that cannot be forked has no spare copies; make a checkpoint")
    if not how.is_spare and source.supervisor.users >= MAX_KERNELS + (how.brief or how.replacing):
        raise CannotFork(
            f"the sandbox is at its limit of {MAX_KERNELS} branches and checkpoints; close some"
        )
    if source.forks and source.exited:
        raise CannotFork(f"the saved state is gone: {describe(source.exited)}")


def _begin_copy(source: Kernel, how: ForkOptions) -> Kernel:
    """A kernel that cannot fork is saved as its history alone, so it needs no process yet."""
    if source.forks:
        return source.fork(how)
    return source.placeholder() if how.park else source.beside(how)
