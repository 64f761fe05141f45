"""Asks a model for repairs, and shows it why each one failed."""

from typing import TYPE_CHECKING

from kernel_pool.sdk import mask, secrets_of

from ..model import Model, ModelFailed, fenced
from .causes import diagnosis_of
from .narrowing import Changes
from .proposals import Proposal
from .stages import Script

if TYPE_CHECKING:
    from .repairing import Attempt, Repairer

_ROUNDS, _MOST_NARROWED, _OF_THE_TESTS = 3, 8, 6000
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
    chat, why = model.chat(_SYSTEM, secrets=secrets), f"as {model.name} proposed"
    for _ in range(_ROUNDS):
        try:
            reply = await chat.ask(question)
        except ModelFailed as error:
            repairer.notes.append(str(error))
            return None
        if (code := reply.code(language)) is None:
            problem = "was cut off" if reply.cut_off else "had no code"
            question = f"That reply {problem}. Send only the corrected code, in one fenced block."
            continue
        changes = Changes(start.code, code, language)
        attempt = await repairer.judge(Proposal(changes.applied(changes.all), why), start)
        if attempt.verdict.ran:
            return await _narrowed(repairer, changes, start, attempt)
        feedback = mask(attempt.verdict.feedback, secrets)
        question = f"That was refused:\n{feedback}\nSend the whole code again, corrected."
    repairer.notes.append(f"{model.name} proposed nothing that passed, in {_ROUNDS} replies")
    return None


async def _narrowed(
    repairer: "Repairer", changes: Changes, start: "Attempt", best: "Attempt"
) -> "Attempt":
    """Without each change that the fix can do without."""
    kept = changes.all
    for change in changes.all[:_MOST_NARROWED]:
        if fewer := [each for each in kept if each is not change]:
            attempt = await repairer.judge(Proposal(changes.applied(fewer), best.steps[-1]), start)
            if attempt.verdict.ran:
                kept, best = fewer, attempt
    return best
