"""One run of one notebook, and the record of how its cells went."""

import asyncio
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import KernelPoolError
from ..formats import requirements
from ..kernels.languages import PYTHON, Language
from ..local_run import Caller, folder_for_copies
from ..policy import Policy
from ..project import settings
from ..sandboxes.denials import Flag
from . import preloads
from .discovery import Target


@dataclass(frozen=True)
class CellRecord:
    cell: int
    status: str
    source: str
    """The first line of the cell's code."""
    start: float
    """Seconds after the notebook's first cell began."""
    seconds: float
    cpu_ms: float
    peak_memory_mb: float


@dataclass(frozen=True)
class Frame:
    """A frame of a failure, masked and cut to size."""

    place: str
    source: str
    variables: dict[str, str]
    more_variables: int
    more_frames: int
    """How many frames are left out between this one and the next."""


@dataclass(frozen=True)
class Problem:
    """A failure or a warning."""

    kind: str
    """A `Result.status`, `output_differs`, or the rule of a finding."""
    message: str
    cell: int | None = None
    """The cell's place among all the cells of the file, from 1."""
    line: int | None = None
    source: str = ""
    """The code on that line, or else the cell's first line."""
    severity: str = "error"
    details: tuple[str, ...] = ()
    """A diff, or the last lines that a failed command printed."""
    traceback: str = ""
    frames: tuple[Frame, ...] = ()
    """What `--show-locals` found."""

    @property
    def place(self) -> str:
        if self.cell is None:
            return ""
        cell = f"cell {self.cell}" if self.cell else "the injected parameters"
        return f"{cell}, line {self.line}" if self.line else cell


@dataclass
class Progress:
    """How a notebook's cells went. It is small, so a run keeps one for every notebook."""

    total: int = 0
    cells: list[CellRecord] = field(default_factory=list)
    failures: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    interrupted: bool = False
    lookups: list[list[str]] = field(default_factory=list)
    """The variables and the paths that the cells looked for and did not find."""
    left_files: bool = False
    """Whether the notebook saved files outside its project."""

    @property
    def peak_memory_mb(self) -> float:
        return max((cell.peak_memory_mb for cell in self.cells), default=0)


@dataclass(frozen=True)
class Plot:
    cell: int
    mime: str
    base64: str


@dataclass(eq=False)
class Job:
    target: Target
    project: Path | None
    policy: Policy
    chosen: settings.Settings
    variant: Mapping[str, str] = field(default_factory=dict)
    """This run's value for each name of the matrix."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    variables: frozenset[str] = frozenset()
    """The names of the caller's environment variables."""
    copies: Path | None = None
    """The folder for files that are saved outside the project, if it is not the usual one."""
    language: Language = PYTHON
    declared: requirements.Declared = field(default_factory=requirements.Declared)
    stages: preloads.Stages = ()
    template: asyncio.Task[Any] | None = None
    code_digest: str = ""
    left_out: tuple[int, ...] = ()
    """The numbers of the cells that `until` and `skip_tags` keep from running."""
    expected_seconds: float = 0
    timed: bool = False
    """Whether `expected_seconds` was measured, and not guessed."""
    denied: list[Flag] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    plots: list[Plot] = field(default_factory=list)
    error: KernelPoolError | None = None
    """Why the notebook could not be read, run or saved."""
    ran: bool = False
    cached: bool = False
    sandbox: str | None = None
    start: float = 0
    """When this job started, in seconds after the whole run began."""
    seconds: float = 0
    setup: float = 0
    """How many of those seconds went by before the first cell."""

    def fresh(self, **changes: Any) -> "Job":
        """A copy of the job with nothing recorded but its notices."""
        progress, notices = Progress(self.progress.total), [*self.notices]
        return replace(self, progress=progress, notices=notices, denied=[], plots=[], **changes)

    @property
    def label(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.variant.items())

    @property
    def name(self) -> str:
        return f"{self.target.shown}[{self.label}]" if self.variant else self.target.shown

    @property
    def caller(self) -> Caller:
        path = self.target.path
        copies = self.copies or folder_for_copies(path, self.label)
        return Caller(self.variables, path.parent, copies, self.parameters)

    @property
    def relative(self) -> str:
        """The notebook's path in its project, which is the same in every checkout."""
        path = self.target.path
        return path.relative_to(self.project or path.parent).as_posix()

    @property
    def status(self) -> str:
        if self.error:
            return "error"
        if self.progress.interrupted:
            return "interrupted"
        if self.progress.failures:
            return "failed"
        return "cached" if self.cached else "passed" if self.ran else "not_run"

    @property
    def has_failed(self) -> bool:
        return self.status in ("failed", "error")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
