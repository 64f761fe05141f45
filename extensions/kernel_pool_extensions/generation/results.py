"""What generation gives back."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict, computed_field

from ..verifier import Evidence, Verdict
from ..verifier.verdicts import BEHAVIOUR


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Attempt(_Model):
    """One proposal, and what the verifier made of it."""

    source: str
    """`template:NAME`, `memory:ID`, `model:NAME`, `search`, `analysis` or `parts`."""
    code: str
    verdict: Verdict = Verdict()


class Generated(_Model):
    code: str | None
    """The generated code. None unless every check that was made has passed."""
    language: str
    source: str | None = None
    verdict: Verdict
    diff: str | None = None
    """For a change to code, the diff from the original."""
    refused: list[Attempt] = []
    parts: dict[str, "Generated"] = {}
    """For `from_parts`, the result of each part, in the order in which they were built."""

    @computed_field
    @property
    def ok(self) -> bool:
        """Whether there is code. `verdict.verified` says whether it does what was asked."""
        return self.code is not None

    @classmethod
    def _from_attempts(
        cls, attempts: Sequence[Attempt], language: str, otherwise: str = ""
    ) -> Self:
        """Make a result of the last attempt. `otherwise` says why no more were made."""
        if attempts and (last := attempts[-1]).verdict.ok:
            return cls(**dict(last), language=language, refused=list(attempts[:-1]))
        verdict = attempts[-1].verdict if attempts else Verdict()
        if otherwise:
            verdict = verdict.plus(Evidence("proposal", False, otherwise))
        return cls(code=None, language=language, verdict=verdict, refused=list(attempts))


class Explanation(_Model):
    language: str
    purpose: str
    """What the code is for: from its documentation, or else from what it defines."""
    behavior: list[str]
    patterns: list[str]
    prose: str | None = None
    """What a model wrote. Nothing has checked it."""
    verdict: Verdict


def refusal(kind: str, why: str) -> Verdict:
    return Verdict(evidence=[Evidence(kind, False, why)])


def attributed(verdict: Verdict, whose: str, *, counts: bool) -> list[Evidence]:
    """Label the evidence with whose examples were run. It verifies the code only if it `counts`."""
    return [
        Evidence(
            each.kind if counts else f"own-{each.kind}",
            each.passed,
            f"{each.detail} ({whose})" if each.kind in BEHAVIOUR else each.detail,
        )
        if each.kind in ("runs", *BEHAVIOUR)
        else each
        for each in verdict.evidence
    ]
