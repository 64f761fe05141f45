"""Run code on a pool of forked, sandboxed Jupyter kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .blocking import Pool, execute
    from .checkpoints import Checkpoint
    from .errors import (
        CallFailed,
        CannotFork,
        Closed,
        Evicted,
        InvalidRequest,
        KernelPoolError,
        KernelStartError,
        PapermillExecutionError,
        PoolBusy,
        SandboxUnavailable,
        Unreachable,
    )
    from .facade import Session
    from .papermill import execute_notebook
    from .policy import Policy
    from .pool import AsyncPool
    from .race import Race
    from .remote import connect
    from .result import Finding, Result
    from .session import AsyncSession
    from .values import Merge

__all__ = [
    "AsyncPool",
    "AsyncSession",
    "CallFailed",
    "CannotFork",
    "Checkpoint",
    "Closed",
    "Evicted",
    "Finding",
    "InvalidRequest",
    "KernelPoolError",
    "KernelStartError",
    "Merge",
    "PapermillExecutionError",
    "Policy",
    "Pool",
    "PoolBusy",
    "Race",
    "Result",
    "SandboxUnavailable",
    "Session",
    "Unreachable",
    "connect",
    "execute",
    "execute_notebook",
]

# Loaded on first use, so that `kpool --help` does not pay for asyncio and pydantic.
_MODULES = {
    "AsyncPool": "pool",
    "AsyncSession": "session",
    "Checkpoint": "checkpoints",
    "Finding": "result",
    "Merge": "values",
    "Policy": "policy",
    "Pool": "blocking",
    "Race": "race",
    "Result": "result",
    "Session": "facade",
    "connect": "remote",
    "execute": "blocking",
    "execute_notebook": "papermill",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f".{_MODULES.get(name, 'errors')}", __name__)
        globals()[name] = getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
