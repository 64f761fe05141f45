"""`--share`: runs the cells above a notebook's parameters once, and forks for each combination.

If a fork would not have all the state of those cells, each combination runs on its own.
"""

import asyncio
import os
import posixpath
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import CannotFork
from ..inside.protocol import ForkOptions, ListAccesses
from ..inside.tracing import marks
from ..kernels.kernel import Kernel
from ..kernels.languages import Language
from ..kernels.link import Supervisor
from ..sandboxes import tracing
from ..sandboxes.base import CannotStart
from ..session.run import Context
from ..session.session import AsyncSession
from ..state.log import CellLog
from ..state.state import Slot, State
from ..workdir import trials
from .cache.states import Accesses, Doubt
from .conventions import Plan
from .job import Job, Problem
from .notebook import SHELL, AfterCell, Head
from .secrets import Secrets

_OURS = ("cell", "joblib_", "pymp-")  # in the temporary folder, and harmless
_REMEDY = (
    "give each combination files of its own, named below the parameters cell, or leave out --share"
)

# Code for each language, by which only seeded generators draw the same numbers in every fork.
_WATCH_SEEDS = {
    "python": f"{SHELL}.kernel.watch_seeds()",
    "sql": "CREATE TEMP SEQUENCE kpool_seeds; CREATE TEMP MACRO setseed(seed) AS "
    "CASE WHEN nextval('temp.main.kpool_seeds') > 0 THEN system.main.setseed(seed) END",
}
_RENEW_UNSEEDED = {
    "python": f"{SHELL}.kernel.unseeded.renew()",
    "sql": "SELECT system.main.setseed({seed}) FROM duckdb_sequences() "
    "WHERE sequence_name = 'kpool_seeds' AND last_value IS NULL",
}
# A fork has a new shell, and bash does not tell its generator's state. RANDOM has a value in the
# list of variables only once it has been seeded or drawn from.
_RANDOM_IS_UNUSED = r"[[ $(builtin declare -p) != *$'\ndeclare -i RANDOM='* ]]"


class Sweep:
    """The combinations of one notebook. The first to run leads, and the rest wait for its fork."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._waiting = set(jobs)
        self._forking = 0
        self._leader: Job | None = None
        self._was_led = False
        self._snapshot: Context | None = None
        self._stamp: object = None
        self._private: set[str] = set()
        self._sharers: set[Job] = set()
        self._clashes = Clashes()
        self.head: Head | None = None
        self.decided = asyncio.Event()
        """This is set except while the leader is running the cells above the parameters."""
        self.decided.set()

    @property
    def is_ready(self) -> bool:
        return self._snapshot is not None

    def claim(self, job: Job) -> None:
        """Make the job the leader if there is none yet. Call this before anything is awaited."""
        self._waiting.discard(job)
        if self._waiting and not self._was_led:
            self._leader, self._was_led = job, True
            self.decided.clear()

    async def branch(self, job: Job, plan: Plan) -> Context | None:
        """A fork of the leader's snapshot, or None if there is none or it cannot be used."""
        if not (snapshot := self._snapshot):
            return None
        self._forking += 1
        try:
            if plan.stamp != self._stamp:
                raise CannotFork("it was edited")
            fork = await _fork(snapshot)
        except CannotFork as reason:
            if self._snapshot:
                self.give_up(job, str(reason))
            return None
        finally:
            self._forking -= 1
            if not (self._waiting or self._forking):
                self._drop()
        self._sharers.add(job)
        return fork

    async def begin(self, job: Job, plan: Plan, session: AsyncSession) -> AfterCell | None:
        """If the job leads, trace it, and return what it must call after each cell."""
        if job is not self._leader:
            return None
        place = next((n for n, step in enumerate(plan.steps) if step.number == 0), 0)
        above = [step.cell["metadata"].get("tags", ()) for step in plan.steps[:place]]
        if all("parameters" in tags for tags in above) or not session._state.main.kernel.forks:
            self.give_up(job)
            return None
        try:
            await _watch(session._context)
        except (CannotStart, CannotFork) as reason:
            self.give_up(job, str(reason))
            return None
        self._private = await trials.private(session._state.main.kernel)

        async def after_cell(head: Head) -> None:
            if len(head.cells) == place:
                await self._share(job, plan, session, head)

        return after_cell

    async def _share(self, job: Job, plan: Plan, session: AsyncSession, head: Head) -> None:
        """Keep a snapshot of the leader for the others to fork, or give up."""
        context, state = session._context, session._state
        try:
            await check_forkable(session)
            snapshot = await state.fork(ForkOptions(park=True))
            self._snapshot = context.for_fork(snapshot)
            if left := snapshot.left_behind:
                raise CannotFork(f"a fork would lose {left[0]}")
            if files := [path for each in snapshot.slots for path in each.kernel.ready.written]:
                raise CannotFork(f"they leave {files[0]} open for writing")
            new = await trials.private(state.main.kernel) - self._private
            if made := [name for name in new if not os.path.basename(name).startswith(_OURS)]:
                raise CannotFork(f"they leave {min(made)} in the sandbox's private folders")
            await self._clashes.begin(state)
        except (CannotFork, Doubt) as reason:
            self.give_up(job, str(reason))
            return
        self.head, self._stamp, self._leader = head, plan.stamp, None
        self._sharers.add(job)
        self.decided.set()

    async def check(self, job: Job, session: AsyncSession, secrets: Secrets) -> None:
        """After its last cell, fail a combination whose files clash. That ends its kernel."""
        if job not in self._sharers:
            return
        failures = job.progress.failures
        if any(each.kind == "out_of_memory" for each in failures):
            job.notices.append("had one limit of memory with the other combinations of --share")
        try:
            clash = await self._clashes.add(job.label, session._state)
        except Doubt as reason:
            message = f"its files may clash with another combination's, as {reason}"
            failures += [] if failures else [Problem("clash", f"{message}; leave out --share")]
            return
        if clash:
            failures.append(Problem("clash", secrets.mask(f"{clash}; {_REMEDY}")))

    def end(self, job: Job) -> None:
        if job is self._leader:  # it never reached its parameters
            self.give_up(job)

    def give_up(self, job: Job | None = None, reason: str = "") -> None:
        if job and reason:
            job.notices.append(f"does not share the cells above its parameters, as {reason[:300]}")
        self._drop()
        self._leader = None
        self.decided.set()

    def _drop(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.state.discard()


def find(jobs: Sequence[Job]) -> dict[Job, Sweep]:
    """The sweep of each job that can share. With `cpus` none can, as each is due its own share."""
    groups = defaultdict(list)
    for job in jobs:
        if job.variant and job.policy.workdir and not job.policy.cpus:
            groups[job.target.source].append(job)
    found = {}
    for group in groups.values():
        found |= dict.fromkeys(group, Sweep(group)) if len(group) > 1 else {}
    return found


async def check_forkable(session: AsyncSession) -> None:
    """Raise CannotFork if a notebook's cells have left something that a fork would not have."""
    context = session._context
    if context.checkpoints.latest or context.atomic_cells:
        raise CannotFork("the cells use %checkpoint or %atomic, which does not reach a fork")
    if session.language == "bash" and not await _succeeds(context, _RANDOM_IS_UNUSED):
        raise CannotFork("the cells use RANDOM, whose state does not reach a fork")


async def _watch(context: Context) -> None:
    """Record the files and the seeds of a new session, of its forks, and of their companions."""
    state, plan, new_kernel = context.state, _tracer_plan(), context.state.new_kernel

    async def watch_seeds(watched: Context) -> None:
        if not await _succeeds(watched, _WATCH_SEEDS.get(watched.state.main.language.name)):
            raise CannotFork("its random generators cannot be watched")

    async def new_watched_kernel(language: Language) -> Kernel:
        (kernel := await new_kernel(language)).restart(plan)
        alone = State([Slot(language, kernel)], state.policy, new_kernel, CellLog(None))
        try:
            await watch_seeds(context.for_fork(alone))
        except BaseException:
            alone.discard()
            raise
        return kernel

    await state.restart(trace=plan)
    await watch_seeds(context)
    state.new_kernel = new_watched_kernel


async def _fork(saved: Context) -> Context:
    fork = saved.for_fork(await saved.state.fork(ForkOptions(own_record=True)))
    try:
        for slot in fork.state.slots:
            code = _RENEW_UNSEEDED.get(slot.language.name, "")
            seed = random.SystemRandom().uniform(-1, 1)
            if not await _succeeds(fork, code.format(seed=seed), slot):
                raise CannotFork("its random generators could not be given new seeds")
    except BaseException:
        fork.state.discard()
        raise
    return fork


async def _succeeds(context: Context, code: str | None, slot: Slot | None = None) -> bool:
    return not code or (await context.run_internal(code, slot=slot)).status == "ok"


@dataclass
class _Used:
    """The real paths that a combination used. Only `made` and `listed` hold folders."""

    written: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    made: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)


def _tracer_plan() -> dict[str, Any]:
    """The order for a kernel's tracer to watch every file. Raises CannotStart."""
    return tracing.plan() | {"within": ["/"], "without": ["/proc", "/sys"]}


class Clashes:
    """Finds a file that one fork of a sweep wrote and another used. Its methods raise Doubt.

    A name that the shared cells chose is the same in every fork, and so are the private folders,
    where separate runs might each have had their own.
    """

    def __init__(self) -> None:
        self._shared: list[Supervisor] = []
        self._new_folders: set[str] = set()
        self._writers: dict[str, str] = {}  # each path's first, by its label
        self._readers: dict[str, str] = {}
        self._fillers: dict[str, str] = {}  # of the new folders
        self._listers: dict[str, str] = {}

    async def begin(self, leader: State) -> None:
        """Start the record once the shared cells have run. What they used is no clash."""
        self._shared = [each.kernel.supervisor for each in leader.slots]
        self._new_folders = (await self._used(leader, so_far=True)).made

    async def add(self, label: str, state: State) -> str | None:
        """End a combination's kernels, and say how it clashes with an earlier one."""
        used = await self._used(state)
        filled = {*map(posixpath.dirname, used.written | used.made)} & self._new_folders
        listed = used.listed & self._new_folders
        checks = (
            (used.written, self._writers, "it wrote {0}, and so did the combination {1}"),
            (used.written, self._readers, "it wrote {0}, which the combination {1} looked for"),
            (used.read, self._writers, "it looked for {0}, which the combination {1} wrote"),
            (filled, self._listers, "it wrote in {0}, which the combination {1} listed"),
            (listed, self._fillers, "it listed {0}, in which the combination {1} wrote"),
        )
        found = None
        for paths, others, words in checks:
            if not found and (both := paths & others.keys()):
                found = words.format(min(both), others[min(both)])
        for paths, users in (
            (used.written, self._writers),
            (used.read, self._readers),
            (filled, self._fillers),
            (listed, self._listers),
        ):
            users |= dict.fromkeys(paths - users.keys(), label)
        return found

    async def _used(self, state: State, so_far: bool = False) -> _Used:
        used = _Used()
        for kernel in (each.kernel for each in state.slots):
            report = Accesses.parse((await kernel.ask(ListAccesses(so_far))).data)
            granted = tuple(f"{path}/" for path, _ in kernel.supervisor.grants.mounts)
            is_shared = kernel.supervisor in self._shared
            for path, (before, seen, written, listings) in report.paths.items():
                is_granted = path.startswith(granted)
                if _is_a_device(path) or not (is_granted or (is_shared and not _is_a_cache(path))):
                    continue
                if path in report.folders:
                    used.made.update([path] * written)
                    used.listed.update([path] * bool(listings))
                elif written and not (is_granted and _is_unchanged(path, before)):
                    used.written.add(path)
                elif seen or written:
                    used.read.add(path)
        return used


def _is_unchanged(path: str, before: list[int] | None) -> bool:
    """Whether a file that was opened to write is as it was. SQLite opens so even to read."""
    return before is not None and "\0" not in path and marks.mark_of(marks.status(path)) == before


def _is_a_device(path: str) -> bool:
    return path.startswith("/dev/") and not path.startswith("/dev/shm/")


def _is_a_cache(path: str) -> bool:
    """Whether the path is a cache or a setting in the private home, which local runs share too.

    What `%pip install` adds there does not count, since that is meant for one run.
    """
    return "/home/." in path and "/home/.kpool/packages/" not in path
