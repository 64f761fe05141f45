"""One run of one notebook."""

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
from .progress import Progress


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
    """Its values of the matrix."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    variables: frozenset[str] = frozenset()
    """The names of those that the caller has."""
    copies: Path | None = None
    """For what it saves outside its project, if not the usual folder."""
    language: Language = PYTHON
    declared: requirements.Declared = field(default_factory=requirements.Declared)
    stages: preloads.Stages = ()
    template: asyncio.Task[Any] | None = None
    code_digest: str = ""
    expected_seconds: float = 0
    timed: bool = False
    """`expected_seconds` was measured."""
    denied: list[Flag] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    plots: list[Plot] = field(default_factory=list)
    error: KernelPoolError | None = None
    """Why it could not be read, run or saved."""
    ran: bool = False
    cached: bool = False
    sandbox: str | None = None
    start: float = 0
    """Seconds after the run began."""
    seconds: float = 0
    setup: float = 0
    """The part of that before its first cell."""

    def fresh(self, **changes: Any) -> "Job":
        """A copy that shares no record with this one."""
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
        """Its path in its project, which is the same in every checkout."""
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
