"""`--share`: runs the cells above a notebook's parameters once, and forks there for each
combination. If a fork would not have all of their state, each combination runs on its own.
"""

import asyncio
import os
import random
from collections import defaultdict
from collections.abc import Sequence

from ..errors import CannotFork
from ..inside.protocol import ForkOptions
from ..kernels.kernel import Kernel
from ..kernels.languages import Language
from ..sandboxes.base import CannotStart
from ..session.run import Context
from ..session.session import AsyncSession
from ..state.log import CellLog
from ..state.state import CHECKPOINT, Slot, State
from ..workdir import trials
from . import clashes
from .conventions import Plan
from .job import Job
from .notebook import Head
from .probes import SHELL
from .progress import Problem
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
        self._clashes = clashes.Clashes()
        self.head: Head | None = None
        self.decided = asyncio.Event()
        """It is clear while the leader is on its way to the parameters."""
        self.decided.set()

    @property
    def is_ready(self) -> bool:
        return self._snapshot is not None

    def claim(self, job: Job) -> None:
        """Call it as the job is taken, before anything is awaited."""
        self._waiting.discard(job)
        if self._waiting and not self._was_led:
            self._leader, self._was_led = job, True
            self.decided.clear()

    async def branch(self, job: Job, plan: Plan) -> Context | None:
        """A fork of the leader at its parameters, if there is one to be had."""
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

    async def begin(self, job: Job, plan: Plan, session: AsyncSession) -> int | None:
        """If it leads, the step before which it is to call `share`."""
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
        return place

    async def share(self, job: Job, plan: Plan, session: AsyncSession, head: Head) -> None:
        """Keep a snapshot of the leader for the others to fork, or give up."""
        context, state = session._context, session._state
        try:
            if context.checkpoints.latest or context.atomic_cells:
                raise CannotFork("they use %checkpoint or %atomic, which does not reach a fork")
            if session.language == "bash" and not await _succeeds(context, _RANDOM_IS_UNUSED):
                raise CannotFork("they use RANDOM, whose state does not reach a fork")
            snapshot = await state.fork(CHECKPOINT)
            self._snapshot = context.for_fork(snapshot)
            if left := snapshot.left_behind:
                raise CannotFork(f"a fork would lose {left[0]}")
            if files := [path for each in snapshot.slots for path in each.kernel.ready.written]:
                raise CannotFork(f"they leave {files[0]} open for writing")
            new = await trials.private(state.main.kernel) - self._private
            if made := [name for name in new if not os.path.basename(name).startswith(_OURS)]:
                raise CannotFork(f"they leave {min(made)} in the sandbox's private folders")
            await self._clashes.begin(state)
        except (CannotFork, clashes.Unwatched) as reason:
            self.give_up(job, str(reason))
            return
        self.head, self._stamp, self._leader = head, plan.stamp, None
        self._sharers.add(job)
        self.decided.set()

    async def check(self, job: Job, session: AsyncSession, secrets: Secrets) -> None:
        """After its last cell, fail a combination whose files clash. It ends the kernel."""
        if job not in self._sharers:
            return
        failures = job.progress.failures
        if any(each.kind == "out_of_memory" for each in failures):
            job.notices.append("had one limit of memory with the other combinations of --share")
        try:
            clash = await self._clashes.add(job.label, session._state)
        except clashes.Unwatched as reason:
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
    """With `cpus`, each combination is due a share of its own."""
    groups = defaultdict(list)
    for job in jobs:
        if job.variant and job.policy.workdir and not job.policy.cpus:
            groups[job.target.source].append(job)
    found = {}
    for group in groups.values():
        found |= dict.fromkeys(group, Sweep(group)) if len(group) > 1 else {}
    return found


async def _watch(context: Context) -> None:
    """Record the files and the seeds of a new session, of its forks, and of their companions."""
    state, plan, new_kernel = context.state, clashes.plan(), context.state.new_kernel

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
