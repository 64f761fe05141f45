"""Run a review in a sandbox.

pyright and ruff follow a project's settings wherever they lead, and quote what they find there.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from kernel_pool import AsyncPool, InvalidRequest, KernelPoolError, Policy
from kernel_pool.sdk.project import inspect_python

from .results import Review

_SECONDS, _MEMORY_MB, _OUTPUT_MB = 600, 4096, 256


async def review_in_sandbox(
    paths: Sequence[str], folders: Sequence[Path], like: Policy, *, python: str | None = None
) -> Review:
    """Run `review` in the kind of sandbox that `like` names, where it can only read `folders`.

    It starts in the first folder. `python` is the environment whose packages the code imports.
    """
    start = folders[0] if folders[0].is_dir() else folders[0].parent
    if python:
        environment = inspect_python(python)
        folders = [*folders, *environment.installed, *environment.editable]
    policy = Policy.model_validate(
        {
            "read": folders,
            "sandbox": like.sandbox,
            "oci_runtime": like.oci_runtime,
            "python": sys.executable,
            "timeout": _SECONDS,
            "memory_mb": max(_MEMORY_MB, like.memory_mb),
            "output_mb": _OUTPUT_MB,
        }
    )
    code = (
        "import os, sys\n"
        "sys.path[:] = filter(None, sys.path)\n"  # or modules would be taken from the project
        f"os.chdir({str(start)!r})\n"
        f"from {__name__} import _as_json\n"
        f"print(_as_json({[*map(str, paths)]!r}, {python and str(python)!r}))"
    )
    async with AsyncPool(policy, warm=0) as pool, pool.session() as session:
        result = await session.run(code)
    if not result.ok:
        raise KernelPoolError(f"the review failed: {result.message}")
    try:
        answer = json.loads(result.stdout)
        review = None if isinstance(answer, str) else Review.model_validate(answer)
    except ValueError:
        raise KernelPoolError("the review's answer cannot be read; review fewer files") from None
    if review is None:
        raise InvalidRequest(answer)
    return review


def _as_json(paths: list[str], python: str | None) -> str:
    """The review, or the text of its refusal. This runs in the sandbox."""
    from .reviewing import review

    try:
        return json.dumps(review(paths, python=python).model_dump())
    except InvalidRequest as error:
        return json.dumps(str(error))
