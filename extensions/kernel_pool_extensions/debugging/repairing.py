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
from .narrowing import Changes
from .proposals import Proposal, logic
from .stages import Cell, Report, Script, Showing

_MOST_STEPS, _MOST_SIMPLE = 12, 60
_LEAST_SECONDS = 3
_TO_CONFIRM = 4  # seconds that the search leaves for the verifier


@dataclass(frozen=True)
class Attempt:
    code: str
    failure: Failure | None
    verdict: Verdict = field(default_factory=Verdict)
    steps: tuple[str, ...] = ()
    """What was changed."""


class Repairer:
    def __init__(
        self, stage: Cell, code: str, deadline: float, model: Model | None, report: Report = None
    ) -> None:
        self.stage, self.original, self.tried = stage, code, 0
        self.nearest: Attempt | None = None
        """The candidate that got furthest without being a fix."""
        self.notes: list[str] = []
        self._deadline, self._model, self._report = deadline, model, report
        self._verifier = Verifier(None)
        self._seen = {code}

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    async def repair(self, failure: Failure) -> Attempt | None:
        start = Attempt(self.original, failure)
        if found := await self._step_by_step(start):
            return found
        if self.nearest and self.nearest.verdict.ok:  # nothing can be run here
            return None
        start = self.nearest or start
        assert start.failure
        # In a function that calls itself, emptiness is more often a symptom than the fault.
        ways = [self._by_guards, self._by_search][:: -1 if start.failure.recurs else 1]
        for way in ways:
            if found := await way(start, start.failure):
                return found
        if self._model:
            return await consult(self, self._model, start)
        return None

    async def judge(self, proposal: Proposal, after: Attempt) -> Attempt:
        shown: list[Showing] = []

        async def run(code: str) -> list[Evidence]:
            shown.append(await self.stage.attempt(code, self.patience()))
            return shown[0].evidence

        self.tried += 1
        self._seen.add(proposal.code)
        verdict = await self._verifier.verify(
            proposal.code, self.stage.language, original=self.original, run=run, repair=True
        )
        failure = shown[0].failure if shown else None
        return Attempt(proposal.code, failure, verdict, (*after.steps, proposal.why))

    def patience(self) -> float:
        """For one run, so that a candidate that hangs leaves time for others."""
        return min(max(self.left / 3, _LEAST_SECONDS), self.stage.session.policy.timeout or 1e9)

    async def _step_by_step(self, start: Attempt) -> Attempt | None:
        """A change that only brings another error is followed up, since faults come in numbers."""
        assert start.failure
        for proposal in await in_thread(list, proposals.propose(start.code, start.failure)):
            if self.left <= 0 or self.tried >= _MOST_SIMPLE:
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
            if len(attempt.steps) < _MOST_STEPS and (found := await self._step_by_step(attempt)):
                return found
        return None

    async def _by_guards(self, start: Attempt, failure: Failure) -> Attempt | None:
        is_followed = len(start.steps) >= _MOST_STEPS
        for proposal in logic.guards(start.code, failure):
            if self.left <= 0:
                break
            if (attempt := await self.judge(proposal, start)).verdict.ran:
                return attempt
            is_elsewhere = attempt.failure and attempt.failure.line and attempt.failure != failure
            if is_elsewhere and (found := await self._step_by_step(attempt)):
                return found
            if is_elsewhere and attempt.failure and not is_followed:  # with its likeliest result
                is_followed = True
                if found := await self._by_guards(attempt, attempt.failure):
                    return found
        return None

    async def _by_search(self, start: Attempt, failure: Failure) -> Attempt | None:
        if failure.is_syntax or (seconds := self.left - _TO_CONFIRM) < 1:
            return None
        found = self.stage.search(start.code, seconds, self._report)
        try:
            async with contextlib.aclosing(found):
                async for proposal in found:
                    if (attempt := await self.judge(proposal, start)).verdict.ran:
                        return attempt
                    if self.left <= 0:
                        break
        except KernelPoolError as error:
            if self.stage.session.closed:
                raise
            self.notes.append(f"the search for a fault of logic broke off: {error}")
        return None


_MOST_NARROWED, _OF_THE_TESTS = 8, 6000
_SYSTEM = (
    "You repair failing code with the smallest change that removes the cause. Do not catch or "
    "silence the error, remove work, or change a test or an assertion. Keep the comments. "
    "Reply with the whole corrected code in one fenced block."
)


async def consult(repairer: Repairer, model: Model, start: Attempt) -> Attempt | None:
    """The model sees no secret. Of a live session it sees no value, but for those in an error."""
    assert start.failure
    stage = repairer.stage
    secrets, language = secrets_of(stage.session), stage.language
    diagnosis = diagnosis_of(start.code, start.failure, secrets)
    if not isinstance(stage, Script):
        diagnosis = diagnosis.model_copy(update={"values": {}})
    question = f"This code fails:\n{fenced(start.code, language)}\n{diagnosis}"
    if tests := mask(stage.tests, secrets)[:_OF_THE_TESTS]:
        question += f"\nIt must pass these tests:\n{fenced(tests, language)}"
    accepted: list[tuple[Changes, Attempt]] = []

    async def objection(reply: Reply) -> str | None:
        if (code := reply.code(language)) is None:
            return reply.why_no_code
        changes = Changes(start.code, code, language)
        proposal = Proposal(changes.applied(changes.all), f"as {model.name} proposed")
        if not (attempt := await repairer.judge(proposal, start)).verdict.ran:
            return attempt.verdict.feedback
        accepted.append((changes, attempt))
        return None

    try:
        await model.chat(_SYSTEM, secrets=secrets).ask_until_accepted(question, objection)
    except ModelFailed as error:
        repairer.notes.append(str(error))
        return None
    if not accepted:
        repairer.notes.append(f"{model.name} proposed nothing that passed, in {ROUNDS} replies")
        return None
    return await _narrowed(repairer, start, *accepted[0])


async def _narrowed(repairer: Repairer, start: Attempt, changes: Changes, best: Attempt) -> Attempt:
    """Without each change that the fix can do without."""
    kept = changes.all
    for change in changes.all[:_MOST_NARROWED]:
        if fewer := [each for each in kept if each is not change]:
            attempt = await repairer.judge(Proposal(changes.applied(fewer), best.steps[-1]), start)
            if attempt.verdict.ran:
                kept, best = fewer, attempt
    return best
