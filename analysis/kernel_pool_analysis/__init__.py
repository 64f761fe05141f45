"""Static and dynamic analysis of cells, notebooks and projects."""

from typing import TYPE_CHECKING

from kernel_pool.sdk import lazy_exports as _exports

if TYPE_CHECKING:
    from .dynamic.growth import profile_growth
    from .dynamic.hook import Profiler
    from .dynamic.models import Growth, Profile, Suite
    from .dynamic.profiling import profile
    from .dynamic.suite import profile_tests
    from .hooks.lint import Lint
    from .hooks.security import Guard, Redact, Security
    from .hooks.types import Types
    from .project.results import Review
    from .project.reviewing import review
    from .project.sandboxed import review_in_sandbox
    from .source import Source
    from .survey import Analysis, analyze
    from .tools.pyright import check_types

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
    "check_types",
    "profile",
    "profile_growth",
    "profile_tests",
    "review",
    "review_in_sandbox",
]

_HOMES = {
    "dynamic.growth": "profile_growth",
    "dynamic.hook": "Profiler",
    "dynamic.models": "Growth Profile Suite",
    "dynamic.profiling": "profile",
    "dynamic.suite": "profile_tests",
    "hooks.lint": "Lint",
    "hooks.security": "Guard Redact Security",
    "hooks.types": "Types",
    "project.results": "Review",
    "project.reviewing": "review",
    "project.sandboxed": "review_in_sandbox",
    "source": "Source",
    "survey": "Analysis analyze",
    "tools.pyright": "check_types",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _exports(__name__, _HOMES, "analysis")
