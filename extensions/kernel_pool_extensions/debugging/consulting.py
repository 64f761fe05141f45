"""Asks a model for repairs, and shows it why each one failed."""

from typing import TYPE_CHECKING

from kernel_pool.sdk import mask, secrets_of

from ..model import ROUNDS, Model, ModelFailed, Reply, fenced
from .causes import diagnosis_of
from .narrowing import Changes
from .proposals import Proposal
from .stages import Script

if TYPE_CHECKING:
    from .repairing import Attempt, Repairer

_MOST_NARROWED, _OF_THE_TESTS = 8, 6000
_SYSTEM = (
    "You repair failing code with the smallest change that removes the cause. Do not catch or "
    "silence the error, remove work, or change a test or an assertion. Keep the comments. "
    "Reply with the whole corrected code in one fenced block."
)


async def consult(repairer: "Repairer", model: Model, start: "Attempt") -> "Attempt | None":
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


async def _narrowed(
    repairer: "Repairer", start: "Attempt", changes: Changes, best: "Attempt"
) -> "Attempt":
    """Without each change that the fix can do without."""
    kept = changes.all
    for change in changes.all[:_MOST_NARROWED]:
        if fewer := [each for each in kept if each is not change]:
            attempt = await repairer.judge(Proposal(changes.applied(fewer), best.steps[-1]), start)
            if attempt.verdict.ran:
                kept, best = fewer, attempt
    return best
