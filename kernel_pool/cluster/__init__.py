"""Fans work out on Dask. Each worker has its own copy of the project, and its own pool."""

from .. import plugins


def require() -> None:
    plugins.require_extra("dask", "--scheduler", "distributed")
