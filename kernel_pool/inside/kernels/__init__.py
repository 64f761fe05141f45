"""The kernels that a template can hold."""

from __future__ import annotations

import abc
import importlib
from typing import Any

from ..isolation import Isolation
from .connection import Connection


class Kernel(abc.ABC):
    starts_children = False
    """Its cells run in a child process, which it has started by the time that it is ready."""

    def preload(self, module: str) -> None:
        """Called in the template: import a module as a cell would."""
        importlib.import_module(module)

    def rehearse_failure(self) -> None:  # noqa: B027
        """Called in a template that will last: do once what each fork's first error would."""

    def rehearse_completion(self) -> None:  # noqa: B027
        """As `rehearse_failure`, for the first completion, which has no cache in a private home."""

    @abc.abstractmethod
    def serve(self, connection: Connection, isolation: Isolation) -> None:
        """Called in a fork: confine it, say that it is ready, and answer requests to the end."""


class UntestedVersion(Exception):
    """The installed ipykernel is not one that our single-threaded kernel was tested on."""


def build(plan: dict[str, Any]) -> Kernel:
    """Import and construct the kernel that `plan["module"]` names. It starts no thread."""
    return importlib.import_module(f".{plan['module']}", __name__).build(plan)
