"""The search for a repair: quick proposals first, then edits of logic, then a model."""

import contextlib
import time
from dataclasses import dataclass, field

from kernel_pool import KernelPoolError
from kernel_pool.sdk import in_thread, mask, secrets_of

from ..model import ROUNDS, Model, ModelFailed, Reply, fenced
from ..verifier import Evidence, Verdict, Verifier
from . import proposals
from .diagnosing import diagnosis_of
from .failures import Failure
from .line_changes import Changes
from .proposals import Proposal, logic
from .runners import CellRunner, OnProgress, Outcome, ScriptRunner

_MAX_STEPS, _MAX_SIMPLE = 12, 60
_LEAST_SECONDS = 3
_VERIFIER_SECONDS = 4  # the search ends this much before the deadline
_MAX_NARROWED, _MAX_TEST_CHARACTERS = 8, 6000
_SYSTEM = (
    "You repair failing code with the smallest change that removes the cause. Do not catch or "
    "silence the error, remove work, or change a test or an assertion. Keep the comments. "
    "Reply with the whole corrected code in one fenced block."
)


@dataclass(frozen=True)
class Attempt:
    code: str
    failure: Failure | None
    verdict: Verdict = field(default_factory=Verdict)
    steps: tuple[str, ...] = ()
    """A description of each change that led to this code."""


class Repairer:
    """Tries repairs of one piece of code until one passes, or the deadline comes."""

    def __init__(
        self,
        runner: CellRunner,
        code: str,
        deadline: float,
        model: Model | None,
        on_progress: OnProgress = None,
    ) -> None:
        self.runner, self.original, self.tried = runner, code, 0
        self.nearest: Attempt | None = None
        """The candidate that got furthest without being a fix."""
        self.notes: list[str] = []
        self._deadline, self._model, self._on_progress = deadline, model, on_progress
        self._verifier = Verifier(None)
        self._seen = {code}

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    async def repair(self, failure: Failure) -> Attempt | None:
        start = Attempt(self.original, failure)
        if found := await self._step_by_step(start):
            return found
        if self.nearest and self.nearest.verdict.ok:  # this session cannot try any code
            return None
        start = self.nearest or start
        assert start.failure
        # In a function that calls itself, emptiness is more often a symptom than the fault.
        ways = [self._by_guards, self._by_search][:: -1 if start.failure.is_recursive else 1]
        for way in ways:
            if found := await way(start, start.failure):
                return found
        if self._model:
            return await self._by_model(self._model, start)
        return None

    async def judge(self, proposal: Proposal, after: Attempt) -> Attempt:
        shown: list[Outcome] = []

        async def run(code: str) -> list[Evidence]:
            shown.append(await self.runner.attempt(code, self.run_timeout()))
            return shown[0].evidence

        self.tried += 1
        self._seen.add(proposal.code)
        verdict = await self._verifier.verify(
            proposal.code, self.runner.language, original=self.original, run=run, repair=True
        )
        failure = shown[0].failure if shown else None
        return Attempt(proposal.code, failure, verdict, (*after.steps, proposal.why))

    def run_timeout(self) -> float:
        """The time limit for one run, so that a candidate that hangs leaves time for others."""
        return min(max(self.left / 3, _LEAST_SECONDS), self.runner.session.policy.timeout or 1e9)

    async def _step_by_step(self, start: Attempt) -> Attempt | None:
        """Try the quick proposals. If one leads to another error, go on to repair that too."""
        assert start.failure
        for proposal in await in_thread(list, proposals.propose(start.code, start.failure)):
            if self.left <= 0 or self.tried >= _MAX_SIMPLE:
                break
            if proposal.code in self._seen:
                continue
            if (attempt := await self.judge(proposal, start)).verdict.ran:
                return attempt
            is_further = attempt.failure and attempt.failure != start.failure
            if not (is_further or attempt.verdict.ok):
                continue
            if self.nearest in (None, start):
                self.nearest = attempt
            if attempt.verdict.ok:
                self.notes += [e.detail for e in attempt.verdict.evidence[-1:] if e.passed is None]
                break
            if len(attempt.steps) < _MAX_STEPS and (found := await self._step_by_step(attempt)):
                return found
        return None

    async def _by_guards(self, start: Attempt, failure: Failure) -> Attempt | None:
        is_followed = len(start.steps) >= _MAX_STEPS
        for proposal in logic.guards(start.code, failure):
            if self.left <= 0:
                break
            if (attempt := await self.judge(proposal, start)).verdict.ran:
                return attempt
            is_elsewhere = attempt.failure and attempt.failure.line and attempt.failure != failure
            if is_elsewhere and (found := await self._step_by_step(attempt)):
                return found
            if is_elsewhere and attempt.failure and not is_followed:
                is_followed = True  # only the likeliest guard gets a second one added
                if found := await self._by_guards(attempt, attempt.failure):
                    return found
        return None

    async def _by_search(self, start: Attempt, failure: Failure) -> Attempt | None:
        if failure.is_syntax or (seconds := self.left - _VERIFIER_SECONDS) < 1:
            return None
        found = self.runner.search(start.code, seconds, self._on_progress)
        try:
            async with contextlib.aclosing(found):
                async for proposal in found:
                    if (attempt := await self.judge(proposal, start)).verdict.ran:
                        return attempt
                    if self.left <= 0:
                        break
        except KernelPoolError as error:
            if self.runner.session.closed:
                raise
            self.notes.append(f"the search for an error of logic failed: {error}")
        return None

    async def _by_model(self, model: Model, start: Attempt) -> Attempt | None:
        """Ask a model for a repair. It sees no secret, and of a live session only the error."""
        assert start.failure
        runner = self.runner
        secrets, language = secrets_of(runner.session), runner.language
        diagnosis = diagnosis_of(start.code, start.failure, secrets)
        if not isinstance(runner, ScriptRunner):
            diagnosis = diagnosis.model_copy(update={"values": {}})
        question = f"This code fails:\n{fenced(start.code, language)}\n{diagnosis}"
        if tests := mask(runner.tests, secrets)[:_MAX_TEST_CHARACTERS]:
            question += f"\nIt must pass these tests:\n{fenced(tests, language)}"
        accepted: list[tuple[Changes, Attempt]] = []

        async def objection(reply: Reply) -> str | None:
            if (code := reply.code(language)) is None:
                return reply.why_no_code
            changes = Changes(start.code, code, language)
            proposal = Proposal(changes.applied(changes.all), f"as {model.name} proposed")
            if not (attempt := await self.judge(proposal, start)).verdict.ran:
                return attempt.verdict.feedback
            accepted.append((changes, attempt))
            return None

        try:
            await model.chat(_SYSTEM, secrets=secrets).ask_until_accepted(question, objection)
        except ModelFailed as error:
            self.notes.append(str(error))
            return None
        if not accepted:
            self.notes.append(f"{model.name} proposed nothing that passed, in {ROUNDS} replies")
            return None
        return await self._without_needless_changes(start, *accepted[0])

    async def _without_needless_changes(
        self, start: Attempt, changes: Changes, best: Attempt
    ) -> Attempt:
        """Drop each of a model's changes that the repair works without."""
        kept = changes.all
        for change in changes.all[:_MAX_NARROWED]:
            if fewer := [each for each in kept if each is not change]:
                attempt = await self.judge(Proposal(changes.applied(fewer), best.steps[-1]), start)
                if attempt.verdict.ran:
                    kept, best = fewer, attempt
        return best
