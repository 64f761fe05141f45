"""What a run of notebooks is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..kernels.languages import Language
from ..project import settings
from .comparison import Sanitizer
from .secrets import Secrets

if TYPE_CHECKING:
    from .coverage_data import Arcs
    from .post_mortem import Terminal


@dataclass(frozen=True)
class Rules:
    """What makes a notebook pass."""

    allow_errors: bool = False
    expect_saved_errors: bool = False
    strict: bool = False
    check_outputs: bool = False
    sanitizers: Sequence[Sanitizer] = ()
    notebook_timeout: float | None = None
    may_exit: bool = False
    """Whether `sys.exit(0)` ends a notebook early without failing it, as under papermill."""


@dataclass(frozen=True)
class Options:
    flags: Mapping[str, Any] = field(default_factory=dict)
    """The policy flags that were given, by the names of their settings."""
    rules: Rules = Rules()
    language: Language | None = None
    """The language to use in place of the one that each notebook names."""
    read_only: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)
    matrix: Mapping[str, Sequence[str]] = field(default_factory=dict)
    until: int | str | None = None
    """The last cell to run: its number among all the cells of the file, its id, or its tag."""
    skip_tags: Sequence[str] = ()
    share: bool = False
    """The combinations of the matrix share the cells above their parameters."""
    secrets: Secrets = field(default_factory=Secrets)
    jobs: int | None = None
    shard: tuple[int, int] = (1, 1)
    fail_fast: bool = False
    cache: Path | None = None
    audit: str | None = None
    keep_plots: bool = False
    coverage: "Arcs | None" = None
    show_locals: bool = False
    debugger: "Terminal | None" = None
    """Where to debug a failure. It needs `jobs` to be 1."""
    flags_only: bool = False
    """Whether to use the flags alone, as if there were no variables and no files of settings."""

    def chosen(self, project: Path | None) -> settings.Settings:
        if self.flags_only:
            return settings.Settings(dict(self.flags), [])
        return settings.load(self.flags, project)
