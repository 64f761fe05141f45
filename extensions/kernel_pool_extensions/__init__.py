"""Generation, repair and evolution for kernel-pool. What they propose is judged by running it."""

from typing import TYPE_CHECKING

from kernel_pool.sdk import lazy_exports as _exports

if TYPE_CHECKING:
    from .asking.hook import Ask
    from .changes.modification import Modification, Scope
    from .changes.workspace import NotApplied, Workspace
    from .debugging.api import debug, diagnose
    from .debugging.hook import Debugger
    from .debugging.results import Diagnosis, Repair
    from .delivery.delivering import deliver
    from .delivery.pipeline import run_pipeline
    from .evolution.evolving import evolve
    from .evolution.results import Evolution
    from .evolution.strategies import STRATEGIES
    from .generation import (
        Explanation,
        Generated,
        explain,
        fix,
        from_parts,
        from_spec,
        generate,
        modify,
        translate,
    )
    from .memory import Memory, Refused
    from .model import Model, ModelFailed
    from .repos.repository import Repository
    from .rewriting import adapt, add
    from .synthesis import from_examples
    from .testing import generate_tests
    from .verifier import Verdict

__all__ = [
    "STRATEGIES",
    "Ask",
    "Debugger",
    "Diagnosis",
    "Evolution",
    "Explanation",
    "Generated",
    "Memory",
    "Model",
    "ModelFailed",
    "Modification",
    "NotApplied",
    "Refused",
    "Repair",
    "Repository",
    "Scope",
    "Verdict",
    "Workspace",
    "adapt",
    "add",
    "debug",
    "deliver",
    "diagnose",
    "evolve",
    "explain",
    "fix",
    "from_examples",
    "from_parts",
    "from_spec",
    "generate",
    "generate_tests",
    "modify",
    "run_pipeline",
    "translate",
]

_HOMES = {
    "asking.hook": "Ask",
    "changes.modification": "Modification Scope",
    "changes.workspace": "NotApplied Workspace",
    "debugging.api": "debug diagnose",
    "debugging.hook": "Debugger",
    "debugging.results": "Diagnosis Repair",
    "delivery.delivering": "deliver",
    "delivery.pipeline": "run_pipeline",
    "evolution.evolving": "evolve",
    "evolution.results": "Evolution",
    "evolution.strategies": "STRATEGIES",
    "generation": (
        "Explanation Generated explain fix from_parts from_spec generate modify translate"
    ),
    "memory": "Memory Refused",
    "model": "Model ModelFailed",
    "repos.repository": "Repository",
    "rewriting": "adapt add",
    "synthesis": "from_examples",
    "testing": "generate_tests",
    "verifier": "Verdict",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _exports(__name__, _HOMES, "extensions", ("ruff", "radon", "regex"))
