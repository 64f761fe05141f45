"""Static and dynamic analysis of cells, notebooks and projects."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .hooks.lint import Lint
    from .hooks.redact import Redact
    from .hooks.security import Guard, Security
    from .hooks.types import Types
    from .project.results import Review
    from .project.reviewing import review
    from .snippets import Analysis, analyze
    from .source import Source

__all__ = [
    "Analysis",
    "Guard",
    "Lint",
    "Redact",
    "Review",
    "Security",
    "Source",
    "Types",
    "analyze",
    "review",
]

# Loaded on first use, so that `kpool --help` and each hook pay only for what they need.
_MODULES = {
    "Analysis": "snippets",
    "Guard": "hooks.security",
    "Lint": "hooks.lint",
    "Redact": "hooks.redact",
    "Review": "project.results",
    "Security": "hooks.security",
    "Source": "source",
    "Types": "hooks.types",
    "analyze": "snippets",
    "review": "project.reviewing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            module = importlib.import_module(f".{_MODULES[name]}", __name__)
        except ModuleNotFoundError as error:
            from kernel_pool.plugins import require_extra

            require_extra("analysis", name, str(error.name))
            raise
        return getattr(module, name)
