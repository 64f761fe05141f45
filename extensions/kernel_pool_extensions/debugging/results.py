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
    """The text of that line."""
    file: str | None = None
    cell: int | None = None
    test: str | None = None
    """The first test that fails."""
    values: dict[str, str] = {}
    """Of the expressions on the line, as they were when it failed. In SQL, the tables' columns."""
    cause: str
    """The likely one. Unlike a repair, it is not verified."""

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
    """The changed code ran to its end, and passed the tests if there are any."""
    code: str
    """The whole of it. It is unchanged unless it is `fixed`."""
    diff: str = ""
    diagnosis: Diagnosis | None
    """None if nothing fails."""
    verdict: Verdict
    message: str
    """What was changed, or why nothing was."""
    suggestion: str = ""
    """With no fix, the diff of a change that got further, or that could not be tried."""
    tried: int = 0
    """The candidates that the verifier judged."""

    def __str__(self) -> str:
        parts = [str(self.diagnosis or ""), self.message, self.diff.rstrip("\n")]
        parts += [self.verdict.summary] * self.fixed
        if self.suggestion:
            parts += ["This may help, but it is not verified:", self.suggestion.rstrip("\n")]
        return "\n".join(filter(None, parts))
