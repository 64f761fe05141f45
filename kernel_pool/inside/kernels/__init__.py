"""The kernels that a template can hold."""

from __future__ import annotations

import importlib
from typing import Any, Protocol

from ..isolation import Isolation
from .connection import Connection

__all__ = ["Connection", "Kernel", "UntestedVersion", "build"]


class Kernel(Protocol):
    starts_children: bool
    """Other processes are part of it by the time that it is ready."""

    def serve(self, connection: Connection, isolation: Isolation) -> None:
        """Called in a fork: confine it, say that it is ready, and answer requests to the end."""


class UntestedVersion(Exception):
    """The installed ipykernel is not one that our single-threaded kernel was tested on."""


def build(plan: dict[str, Any]) -> Kernel:
    """Import and construct the kernel that `plan["module"]` names. It starts no thread."""
    return importlib.import_module(f".{plan['module']}", __name__).build(plan)
