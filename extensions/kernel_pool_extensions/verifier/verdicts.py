"""What was checked, and how each check came out."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, computed_field

from kernel_pool import Finding
from kernel_pool.sdk import mask

BEHAVIOUR = ("examples", "tests", "stdout", "equivalence", "fitness", "held-out")
"""The kinds of evidence that compare what code does with what it should do."""


class Evidence(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: str
    passed: bool | None
    """None if the check could not be made."""
    detail: str = ""
    """What was found. It is stored, printed and sent to models, so secrets in it are masked."""

    def __init__(self, kind: str, passed: bool | None, detail: str = "") -> None:
        super().__init__(kind=kind, passed=passed, detail=mask(detail))


class Verdict(BaseModel):
    model_config = ConfigDict(frozen=True)

    evidence: list[Evidence] = []
    findings: list[Finding] = []

    @classmethod
    def unverified(cls, why: str) -> Self:
        return cls(evidence=[Evidence("runs", None, why)])

    def plus(self, *evidence: Evidence) -> Self:
        return self.model_copy(update={"evidence": [*self.evidence, *evidence]})

    @computed_field
    @property
    def ok(self) -> bool:
        """No check failed."""
        return all(each.passed is not False for each in self.evidence)

    @computed_field
    @property
    def verified(self) -> bool:
        """No check failed, and one of them compared its behaviour with what was wanted."""
        return self.ok and any(each.passed and each.kind in BEHAVIOUR for each in self.evidence)

    @computed_field
    @property
    def summary(self) -> str:
        if not self.ok:
            return "Refused: " + next(
                e.detail or e.kind for e in self.evidence if e.passed is False
            )
        left = [*dict.fromkeys(each.detail for each in self.evidence if each.passed is None)]
        if self.verified:
            shown = [e.detail or e.kind for e in self.evidence if e.passed and e.kind in BEHAVIOUR]
            return "Verified: " + "; ".join([*shown, *left])
        if runs := [each for each in self.evidence if each.passed and each.kind == "runs"]:
            said = f"{runs[-1].detail or 'it runs'}, but nothing checked its results"
            return "Not verified: " + "; ".join([said, *left])
        return "Not verified: " + ("; ".join(left) or "it was not run")

    @property
    def feedback(self) -> str:
        """Every failure, for whoever is to try again."""
        return "\n".join(f"- {e.kind}: {e.detail}" for e in self.evidence if e.passed is False)

    @property
    def ran(self) -> bool:
        """No check failed, and the code was run to its end."""
        kinds = ("runs", *BEHAVIOUR)
        return self.ok and any(each.passed and each.kind in kinds for each in self.evidence)


@dataclass(frozen=True)
class Observed:
    """The value that one call returned, or why it failed."""

    value: Any = None
    error: str | None = None
