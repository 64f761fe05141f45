"""What test generation gives back."""

from pydantic import BaseModel, ConfigDict, computed_field

from ..verifier import Verdict


class MeasuredCoverage(BaseModel):
    """Of the bodies of the functions that were asked for, those left out included."""

    model_config = ConfigDict(frozen=True)

    branches: int
    covered_branches: int
    lines: int
    covered_lines: int
    missing_branches: list[tuple[int, int]]
    """From a line to another. A negative one is the way out of the function that begins there."""
    missing_lines: list[int]

    @computed_field
    @property
    def share(self) -> float:
        """Of the branches, from 0 to 1. Of the lines, if there are no branches."""
        if self.branches:
            return self.covered_branches / self.branches
        return self.covered_lines / self.lines if self.lines else 1.0


class GeneratedTests(BaseModel):
    model_config = ConfigDict(frozen=True)

    code: str
    """A pytest file, or nothing if no function could be tested."""
    coverage: MeasuredCoverage
    verdict: Verdict
    tests: dict[str, int]
    """How many tests each function has."""
    left_out: dict[str, str]
    """Why each of the other functions has none."""
    notes: list[str]
    """Cases that were dropped or weakened, and tools that were missing."""
    finished: bool
    """The search ended before its time did, so the same seed gives the same file."""
