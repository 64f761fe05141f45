"""What became of a notebook's cells. It is small, so a run keeps one for every notebook."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CellRecord:
    cell: int
    status: str
    source: str
    """Its first line."""
    start: float
    """Seconds after the notebook's first cell began."""
    seconds: float
    cpu_ms: float
    peak_memory_mb: float


@dataclass(frozen=True)
class Problem:
    """A failure or a warning."""

    kind: str
    """A `Result.status`, `output_differs`, or the rule of a finding."""
    message: str
    cell: int | None = None
    """Its place among all the cells of the file, from 1."""
    line: int | None = None
    source: str = ""
    """That line, or else the cell's first."""
    severity: str = "error"
    details: tuple[str, ...] = ()
    """A diff, or a command's last words."""
    traceback: str = ""

    @property
    def place(self) -> str:
        if self.cell is None:
            return ""
        cell = f"cell {self.cell}" if self.cell else "the injected parameters"
        return f"{cell}, line {self.line}" if self.line else cell


@dataclass
class Progress:
    total: int = 0
    cells: list[CellRecord] = field(default_factory=list)
    failures: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    interrupted: bool = False
    lookups: list[list[str]] = field(default_factory=list)
    """The variables and the paths that its cells looked for in vain."""
    left_files: bool = False
    """It saved some outside its project."""

    @property
    def peak_memory_mb(self) -> float:
        return max((cell.peak_memory_mb for cell in self.cells), default=0)
