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
    """None unless every check that was made has passed."""
    language: str
    source: str | None = None
    verdict: Verdict
    diff: str | None = None
    """From the original, for a change."""
    refused: list[Attempt] = []
    parts: dict[str, "Generated"] = {}
    """Of a graph, in the order in which they were built."""

    @computed_field
    @property
    def ok(self) -> bool:
        """There is code. Whether it was seen to do what was asked is `verdict.verified`."""
        return self.code is not None

    @classmethod
    def _of(cls, attempts: Sequence[Attempt], language: str, otherwise: str = "") -> Self:
        """The last attempt if it passed. `otherwise` says why no more were made."""
        if attempts and (last := attempts[-1]).verdict.ok:
            return cls(**dict(last), language=language, refused=list(attempts[:-1]))
        verdict = attempts[-1].verdict if attempts else Verdict()
        if otherwise:
            verdict = verdict.plus(Evidence("proposal", False, otherwise))
        return cls(code=None, language=language, verdict=verdict, refused=list(attempts))


class Explanation(_Model):
    language: str
    purpose: str
    """From the code's own documentation if it has any, else from what it defines."""
    behavior: list[str]
    patterns: list[str]
    prose: str | None = None
    """What a model wrote. Nothing has checked it."""
    verdict: Verdict


def refusal(kind: str, why: str) -> Verdict:
    return Verdict(evidence=[Evidence(kind, False, why)])


def attributed(verdict: Verdict, whose: str, *, counts: bool) -> list[Evidence]:
    """The evidence, saying whose examples were run. Unless it `counts`, it verifies nothing."""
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
