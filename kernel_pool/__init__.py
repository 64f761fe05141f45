"""Run code on a pool of forked, sandboxed Jupyter kernels."""

from typing import TYPE_CHECKING

from .lazy import exports as _exports

if TYPE_CHECKING:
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
    from .formats.html_tables import Table
    from .papermill import execute_notebook
    from .policy import Policy
    from .pool.blocking import Pool, execute
    from .pool.pool import AsyncPool
    from .remote import connect
    from .result import CellError, Finding, Image, Output, Result, SandboxInfo, Status, Usage
    from .runner.in_session import Run
    from .session.blocking import Session
    from .session.race import Race
    from .session.session import AsyncSession
    from .session.undoing import Undone
    from .session.values import Merge
    from .state.checkpoints import Checkpoint
    from .workdir.transfer import FileInfo

__all__ = [
    "AsyncPool",
    "AsyncSession",
    "CallFailed",
    "CannotFork",
    "CellError",
    "Checkpoint",
    "Closed",
    "Evicted",
    "FileInfo",
    "Finding",
    "Image",
    "InvalidRequest",
    "KernelPoolError",
    "KernelStartError",
    "Merge",
    "Output",
    "PapermillExecutionError",
    "Policy",
    "Pool",
    "PoolBusy",
    "Race",
    "Result",
    "Run",
    "SandboxInfo",
    "SandboxUnavailable",
    "Session",
    "Status",
    "Table",
    "Undone",
    "Unreachable",
    "Usage",
    "connect",
    "execute",
    "execute_notebook",
]

_HOMES = {
    "pool.blocking": "Pool execute",
    "state.checkpoints": "Checkpoint",
    "errors": (
        "CallFailed CannotFork Closed Evicted InvalidRequest KernelPoolError "
        "KernelStartError PapermillExecutionError PoolBusy SandboxUnavailable Unreachable"
    ),
    "session.blocking": "Session",
    "formats.html_tables": "Table",
    "papermill": "execute_notebook",
    "policy": "Policy",
    "pool.pool": "AsyncPool",
    "session.race": "Race",
    "remote": "connect",
    "runner.in_session": "Run",
    "result": "CellError Finding Image Output Result SandboxInfo Status Usage",
    "session.session": "AsyncSession",
    "session.undoing": "Undone",
    "session.values": "Merge",
    "workdir.transfer": "FileInfo",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _exports(__name__, _HOMES)
