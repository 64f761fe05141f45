"""Fans work out on Dask. Each worker has its own copy of the project, and its own pool."""

from .. import plugins
from ..errors import KernelPoolError


class WorkerLost(KernelPoolError):
    """Every worker that took a task died before it answered."""


def require() -> None:
    plugins.require_extra("dask", "--scheduler", "distributed")
