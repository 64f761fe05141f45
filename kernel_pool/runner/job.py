"""One run of one notebook, and the policy that it gets."""

import asyncio
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import machine, requirements, settings
from ..denials import Flag
from ..errors import KernelPoolError
from ..kernels.languages import PYTHON, Language
from ..policy import Policy
from ..sandboxes.grants import check_paths
from ..sandboxes.variables import THREAD_COUNTS
from . import preloads
from .discovery import Target
from .progress import Progress

CELL_TIMEOUT = 600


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


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def defaults_for(width: int) -> dict[str, Any]:
    """Those of a notebook that shares the machine with `width` - 1 others."""
    memory = max(1, machine.memory_mb() * 3 // 4 // width)
    threads = str(max(1, machine.cores() // width))
    ours = width > 1 and not any(name in os.environ for name in THREAD_COUNTS)
    env = dict.fromkeys(THREAD_COUNTS, threads) if ours else {}
    return {"timeout": CELL_TIMEOUT, "memory_mb": memory, "disk_mb": memory, "env": env}


def policy_for(
    folder: Path,
    project: Path | None,
    chosen: settings.Settings,
    defaults: dict[str, Any],
    read_only: bool,
) -> Policy:
    """It starts in `folder`, or in a private one if there is no project."""
    if "cpus" in chosen.values:
        defaults = {**defaults, "env": {}}
    if project is None:
        check_paths(policy := chosen.policy(**defaults))
        return policy
    read_only |= project in map(Path.resolve, chosen.values.get("read", ()))
    grants = {"read" if read_only else "write": [project], "workdir": folder}
    check_paths(policy := chosen.policy(**defaults, **grants))
    return _pinned(policy, project)


def _pinned(policy: Policy, project: Path) -> Policy:
    """Follow the links in the project now, before a cell can point them elsewhere."""

    def pin(paths: tuple[Path, ...]) -> list[Path]:
        passing = ([up.resolve() for up in path.parents] for path in paths)
        return [p.resolve() if project in ups else p for p, ups in zip(paths, passing, strict=True)]

    read, write = pin(policy.read), pin(policy.write)
    closed = [*read, project / ".git"]

    def adds_nothing(path: Path) -> bool:
        """Then it gets no mount of its own, which is what keeps a cell from replacing it."""
        reopens = any(path.is_relative_to(other) for other in closed)
        return project in write and project in path.parents and not reopens

    write = [path for path in write if not adds_nothing(path)]
    return policy.model_copy(update={"read": tuple(read), "write": tuple(write)})
