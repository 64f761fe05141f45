"""Runs a review in a sandbox, since pyright and ruff follow a project's settings wherever they
lead, and quote what they find.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from kernel_pool.errors import KernelPoolError
from kernel_pool.policy import Policy
from kernel_pool.pool.pool import AsyncPool

_SECONDS, _MEMORY_MB = 600, 4096


async def call(
    like: Policy, folders: Sequence[Path], start: Path, function: Callable[..., str], *plain: object
) -> str:
    """On kpool's own interpreter, in the same kind of sandbox as `like`, with `folders` to read."""
    limits = {"timeout": _SECONDS, "memory_mb": max(_MEMORY_MB, like.memory_mb)}
    kind = {"sandbox": like.sandbox, "oci_runtime": like.oci_runtime, "python": sys.executable}
    policy = Policy.model_validate({"read": folders, **kind, **limits})
    code = (
        "import os, sys\n"
        "sys.path[:] = filter(None, sys.path)\n"  # or modules would be taken from the project
        f"os.chdir({str(start)!r})\n"
        f"from {function.__module__} import {function.__name__} as function\n"
        f"print(function(*{plain!r}), end='')"
    )
    async with AsyncPool(policy, warm=0) as pool, pool.session() as session:
        result = await session.run(code)
    if not result.ok:
        raise KernelPoolError(f"the review failed: {result.message}")
    return result.stdout
