"""Run code on a pool of forked, sandboxed Jupyter kernels."""

from typing import TYPE_CHECKING

from .lazy import exports as _exports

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

_HOMES = {
    "blocking": "Pool execute",
    "checkpoints": "Checkpoint",
    "errors": (
        "CallFailed CannotFork Closed Evicted InvalidRequest KernelPoolError "
        "KernelStartError PapermillExecutionError PoolBusy SandboxUnavailable Unreachable"
    ),
    "facade": "Session",
    "papermill": "execute_notebook",
    "policy": "Policy",
    "pool": "AsyncPool",
    "race": "Race",
    "remote": "connect",
    "result": "Finding Result",
    "session": "AsyncSession",
    "values": "Merge",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _exports(__name__, _HOMES)
