"""Runs the cells above a notebook's parameters once, and forks there for each combination.

Forks share one sandbox, and separate runs do not. Where that could show, each runs on its own.
"""

import asyncio
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from .. import branches
from ..checkpoints import left_behind
from ..engine import Engine
from ..errors import CannotFork
from ..session import AsyncSession
from ..tasks import in_thread
from ..transcript import Transcript
from .conventions import Plan
from .job import Job
from .notebook import Head
from .written import Written

_MAX_LEADERS = 2  # a second run often makes nothing, as with makedirs(exist_ok=True)
_OF_THE_SANDBOX = re.compile(
    r"/tmp\b|/dev/shm|gettempdir|TMPDIR|expanduser|Path\.home|\bHOME\b|~/|\batexit\b|\btrap .*EXIT"
)
_BELOW = re.compile(r"pip +(un)?install|localhost|127\.0\.0\.1")
_MAGICS = re.compile(r"%(checkpoint|atomic)\b")
_ABOVE = re.compile(r"\b(os\.remove|unlink|rmtree|rmdir|rm)\b")  # what a combination may have made
_DRAWS = {
    "python": re.compile(r"(Random|RandomState)\(\s*(None)?\s*\)"),
    "bash": re.compile(r"RANDOM="),
    "sql": re.compile(r"random\(|uuid\w*\(|\b(using sample|tablesample)\b", re.IGNORECASE),
}
_CHANCE = re.compile(r"(?i)\brand(om|n|int|perm)?\b|shuffle|\bsample\(|train_test_split|_rng\(")
_SEEDED = re.compile(r"(?i)seed|random_state|(_rng|Random\w*)\(\s*\w|RANDOM=")
_OURS = ("cell", "joblib_", "pymp-")  # in the temporary folder, and harmless


class Sweep:
    """The combinations of one notebook. The first to run leads, and the rest wait for its fork."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._waiting = set(jobs)
        self._forking = 0
        self._leader: Job | None = None
        self._leaders_left = _MAX_LEADERS
        self._snapshot: Engine | None = None
        self._transcript = Transcript(None)
        self._stamp: object = None
        self._written: Written | None = None
        self._began = 0
        self._private: set[str] = set()
        self.head: Head | None = None
        self.decided = asyncio.Event()
        """It is clear while a leader is on its way to the parameters."""
        self.decided.set()

    @property
    def is_ready(self) -> bool:
        return self._snapshot is not None

    def claim(self, job: Job) -> None:
        """Call it as the job is taken, before anything is awaited."""
        self._waiting.discard(job)
        if not self._snapshot and self._waiting and self._leaders_left and not self._leader:
            self._leader, self._leaders_left = job, self._leaders_left - 1
            self._began = time.time_ns()
            self.decided.clear()

    async def branch(self, job: Job, plan: Plan) -> tuple[Engine, Transcript] | None:
        """A fork of the leader at its parameters, if that is as good as a run of its own."""
        if not (snapshot := self._snapshot):
            return None
        self._forking += 1
        try:
            if plan.stamp != self._stamp:
                raise CannotFork("it was edited")
            if self._written and (changed := await in_thread(self._written.changed)):
                raise CannotFork(f"they made {changed}, which has changed since")
            return await branches.copy(snapshot, reseed="unseeded"), self._transcript.copy()
        except CannotFork as reason:
            if self._snapshot is snapshot:
                self._drop()
                self.claim(job)
                _tell(job, str(reason))
            return None
        finally:
            self._forking -= 1
            if not (self._waiting or self._forking):
                self._drop()

    async def begin(self, job: Job, plan: Plan, session: AsyncSession) -> int | None:
        """If it leads, the step before which it is to call `share`."""
        if job is not self._leader:
            return None
        place = _place(plan)
        above = [step.cell["metadata"].get("tags", ()) for step in plan.steps[:place]]
        if all("parameters" in tags for tags in above) or not session._engine.kernel.forks:
            self.give_up(job)
        elif reason := _why_apart(job, plan, place):
            self.give_up(job, reason)
        else:
            self._private = await _private(session._engine)
            return place
        return None

    async def share(
        self,
        job: Job,
        plan: Plan,
        session: AsyncSession,
        by_the_host: Collection[Path | int],
        head: Head,
    ) -> None:
        """Keep a snapshot of the leader for the others to fork, or give up."""
        engine = session._engine
        try:
            self._snapshot = snapshot = await branches.copy_live(engine, False, park=True)
            if left := left_behind(snapshot):
                raise CannotFork(f"a fork would lose {left[0]}")
            if files := [path for each in snapshot.family for path in each.kernel.ready.written]:
                raise CannotFork(f"they leave {files[0]} open for writing")
            new = await _private(engine) - self._private
            if made := [name for name in new if not os.path.basename(name).startswith(_OURS)]:
                raise CannotFork(f"they leave {min(made)} in the sandbox's private folders")
            self._written = await in_thread(Written, job.policy, self._began, [*by_the_host])
        except CannotFork as reason:
            self.give_up(job, str(reason))
            return
        self.head, self._stamp, self._transcript = head, plan.stamp, session._transcript.copy()
        self._leader = None
        self.decided.set()

    def end(self, job: Job) -> None:
        if job is self._leader:  # it never reached its parameters
            self.give_up(job)

    def give_up(self, job: Job | None = None, reason: str = "") -> None:
        if job and reason:
            _tell(job, reason)
        self._drop()
        self._leader, self._leaders_left = None, 0
        self.decided.set()

    def _drop(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            branches.discard(snapshot)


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


def why_again(job: Job) -> str:
    """For a fork whose failure may be due to the others."""
    for failure in job.progress.failures:
        if failure.kind == "out_of_memory":
            return "the forks ran out of memory together"
        if failure.message.startswith("FileExistsError"):
            return "a fork found a file that another may have made"
    return ""


def draws_unseeded(plan: Plan) -> bool:
    """By the text of the cells that would be shared."""
    text = "\n".join(step.source for step in plan.steps[: _place(plan)])
    return bool(_CHANCE.search(text) and not _SEEDED.search(text))


def _place(plan: Plan) -> int:
    """Of the injected parameters."""
    return next((n for n, step in enumerate(plan.steps) if step.number == 0), 0)


def _why_apart(job: Job, plan: Plan, place: int) -> str:
    sources = [f"{step.source}\n{step.afterwards}" for step in plan.steps]
    text = "\n".join(sources)
    for path in filter(None, (job.policy.workdir, *job.policy.write, *job.policy.read)):
        text = text.replace(str(path), "")
    if found := _OF_THE_SANDBOX.search(text) or _BELOW.search("\n".join(sources[place:])):
        return f"it mentions {found[0]!r}, which forks would share"
    if found := _MAGICS.search("\n".join(sources[:place])):
        return f"they use {found[0]}, which does not reach a fork"
    if found := _ABOVE.search("\n".join(sources[:place])):
        return f"they mention {found[0]!r}, and may have to clean up before each combination"
    dialect = job.language.dialect
    if found := _DRAWS[dialect].search("\n".join(sources[: None if dialect == "sql" else place])):
        return f"it mentions {found[0]!r}, and forks would not draw the numbers that runs do"
    return ""


async def _private(engine: Engine) -> set[str]:
    return set(
        (await engine.kernel.ask({"op": "private"})).data.decode(errors="replace").split("\0")
    )


def _tell(job: Job, reason: str) -> None:
    job.notices.append(f"does not share the cells above its parameters, as {reason[:300]}")
