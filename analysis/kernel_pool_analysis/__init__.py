"""Static and dynamic analysis of cells, notebooks and projects."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .dynamic.growth import profile_growth
    from .dynamic.hook import Profiler
    from .dynamic.models import Growth, Profile, Suite
    from .dynamic.profiling import profile
    from .dynamic.suite import profile_tests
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
    "Growth",
    "Guard",
    "Lint",
    "Profile",
    "Profiler",
    "Redact",
    "Review",
    "Security",
    "Source",
    "Suite",
    "Types",
    "analyze",
    "profile",
    "profile_growth",
    "profile_tests",
    "review",
]

# Loaded on first use, so that `kpool --help` and each hook pay only for what they need.
_MODULES = {
    "Analysis": "snippets",
    "Growth": "dynamic.models",
    "Guard": "hooks.security",
    "Lint": "hooks.lint",
    "Profile": "dynamic.models",
    "Profiler": "dynamic.hook",
    "Redact": "hooks.redact",
    "Review": "project.results",
    "Security": "hooks.security",
    "Source": "source",
    "Suite": "dynamic.models",
    "Types": "hooks.types",
    "analyze": "snippets",
    "profile": "dynamic.profiling",
    "profile_growth": "dynamic.growth",
    "profile_tests": "dynamic.suite",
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
