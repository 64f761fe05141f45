"""The interface of a sandbox."""

import os
import tempfile
from dataclasses import dataclass, field
from typing import Any, Protocol

from .grants import Grants


class CannotStart(Exception):
    """This sandbox does not work here. The text says why."""


@dataclass(frozen=True)
class Plan:
    """How the keeper starts a template, and how each fork of it narrows its sandbox."""

    argv: list[str]
    env: dict[str, str]
    isolation: dict[str, Any]
    """Read by `inside/isolation.py`."""
    folder: str | None = None
    """A host folder that the keeper makes, and removes at the end."""
    files: list[bytes] = field(default_factory=list)
    """Given to the command as descriptors, from `keeper.FIRST_FILE_FD` on."""
    confinement: dict[str, Any] | None = None
    """Landlock rules and a seccomp filter for the keeper to apply first."""


class Sandbox(Protocol):
    name: str
    remedy: str
    """What to do on a host where it does not start."""

    def plan(self, grants: Grants, command: list[str]) -> Plan:
        """Starts nothing. Raises CannotStart if a part is plainly missing."""
        ...

    def unenforced(self, grants: Grants) -> list[str]:
        """The names of the guarantees that it cannot give here."""
        ...


def new_host_folder() -> str:
    """An unguessable name for the folder that holds the private folders of all sessions."""
    return os.path.join(os.path.realpath(tempfile.gettempdir()), f"kpool-{os.urandom(5).hex()}")


def with_private_folders(grants: Grants, root: str) -> dict[str, str]:
    return {**dict(grants.env), "HOME": f"{root}/home", "TMPDIR": f"{root}/tmp"}
