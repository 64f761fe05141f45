"""What dynamic analysis gives back. A place is a `file` or a `cell`, and a `line` in it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

from kernel_pool import CellError, Finding, SandboxInfo, Status, Usage


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class _Placed(_Model):
    file: str | None = None
    """The path, relative to the project."""
    cell: int | None = None


class FunctionTime(_Placed):
    name: str
    line: int
    calls: int
    own_ms: float
    """The time in its own lines, and in the libraries that they call."""
    total_ms: float
    """The time including the user's other functions that it calls."""


class LineTime(_Placed):
    line: int
    source: str
    hits: int
    own_ms: float


class Allocation(_Placed):
    line: int
    source: str
    size_mb: float


class Memory(_Model):
    peak_mb: float
    """The most that the code had allocated at once, through Python or NumPy."""
    lines: list[Allocation]
    """The lines that had allocated that peak, the largest first."""


class _Counted(_Model):
    statements: int
    covered_statements: int
    branches: int
    covered_branches: int

    @computed_field
    @property
    def percent(self) -> float:
        """The share of statements and branches together. It is 100 only if none is missing."""
        total = self.statements + self.branches
        covered = self.covered_statements + self.covered_branches
        return 100.0 if covered == total else min(99.9, round(100 * covered / total, 1))


class FileCoverage(_Counted, _Placed):
    missing_lines: list[int]
    missing_branches: list[tuple[int, int]]
    """Pairs of a line and the next. A negative number is the exit of the function on that line."""


class Coverage(_Counted):
    files: list[FileCoverage]


class Report(_Model):
    """The base of all reports. The members that it shares with `Result` mean the same."""

    status: Status
    message: str = ""
    error: CellError | None = None
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    usage: Usage = Usage()
    findings: list[Finding] = []
    sandbox: SandboxInfo
    notes: list[str] = []
    """What was not measured or is less exact, and why."""

    @computed_field
    @property
    def ok(self) -> bool:
        return self.status == "ok"


class Profile(Report):
    language: str
    runs: int = 1
    functions: list[FunctionTime] = []
    lines: list[LineTime] = []
    memory: Memory | None = None
    coverage: Coverage | None = None


class Point(_Model):
    size: int
    cpu_ms: float
    wall_ms: float


class Growth(Report):
    points: list[Point] = []
    clock: Literal["cpu", "wall"] = "cpu"
    """Which times were fitted: wall-clock times if the call mostly waits."""
    complexity: str | None = None
    """The class, such as `O(n log n)`. None if the times cannot tell; `notes` then says why."""
    alternatives: list[str] = []
    """The other classes that fit about as well."""
    exponent: float | None = None
    """The k of the best `n ** k`."""


class FailedTest(_Model):
    name: str
    outcome: Literal["failed", "error"]
    message: str


class Suite(Report):
    """The report on a test suite. It is ok if a test passed and none failed."""

    runner: Literal["pytest", "unittest"] | None = None
    passed: int = 0
    failed: int = 0
    errors: int = 0
    skipped: int = 0
    failures: list[FailedTest] = []
    coverage: Coverage | None = None

    @computed_field
    @property
    def pass_rate(self) -> float | None:
        """The share of the unskipped tests that passed, from 0 to 1. None if there are none."""
        ran = self.passed + self.failed + self.errors
        return self.passed / ran if ran else None
