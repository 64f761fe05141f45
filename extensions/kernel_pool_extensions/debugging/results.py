"""The results of `debug` and `diagnose`."""

from pydantic import BaseModel, ConfigDict

from ..verifier import Verdict


class Diagnosis(BaseModel):
    model_config = ConfigDict(frozen=True)

    language: str
    kind: str
    """The error's name, or `timeout`, `out_of_memory` or `crashed`."""
    message: str
    line: int | None = None
    source: str = ""
    """The text of the failing line."""
    file: str | None = None
    cell: int | None = None
    test: str | None = None
    """The first test that fails."""
    values: dict[str, str] = {}
    """The values of the expressions on the failing line. In SQL, the tables' columns."""
    cause: str
    """The likely cause. Unlike a repair, it is not verified."""

    def __str__(self) -> str:
        places = (self.file, self.cell and f"cell {self.cell}", self.line and f"line {self.line}")
        where = ", ".join(each for each in places if each)
        first = self.message.strip().partition("\n")[0][:300]
        lines = [self.kind + f" at {where}" * bool(where) + f": {first}" * bool(first)]
        lines += [f"    {self.source}"] * bool(self.source)
        lines += [f"  {name} = {value}" for name, value in self.values.items()]
        lines += [f"  in the test {self.test}"] * bool(self.test)
        return "\n".join([*lines, f"Likely cause: {self.cause}"])


class Repair(BaseModel):
    model_config = ConfigDict(frozen=True)

    fixed: bool
    """Whether the changed code ran to its end, and passed the tests if there are any."""
    code: str
    """The whole repaired code, or the original if it is not `fixed`."""
    diff: str = ""
    diagnosis: Diagnosis | None
    """Why the code fails. None if nothing fails."""
    verdict: Verdict
    message: str
    """What was changed, or why nothing was."""
    suggestion: str = ""
    """If nothing is fixed, the diff of a change that got further or could not be tried."""
    tried: int = 0
    """The number of candidates that the verifier judged."""

    def __str__(self) -> str:
        parts = [str(self.diagnosis or ""), self.message, self.diff.rstrip("\n")]
        parts += [self.verdict.summary] * self.fixed
        if self.suggestion:
            parts += ["This may help, but it is not verified:", self.suggestion.rstrip("\n")]
        return "\n".join(filter(None, parts))
