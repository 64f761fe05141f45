"""What a sandbox must provide, and the private folders that the built-in ones share."""

import os
import re
import tempfile
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from ..inside import owner
from .grants import Grants


class CannotStart(Exception):
    """This sandbox does not work here. The text says why."""


@runtime_checkable
class Sandbox(Protocol):
    """What a package registers in the entry-point group `kernel_pool.sandboxes`."""

    remedy: str
    """What to do on a host where it does not start."""

    def command(self, grants: Grants, command: list[str]) -> list[str]:
        """A command line that runs `command` in a new sandbox, for one session.

        The sandbox has what is granted, /proc, /dev, a writable /tmp, a loopback if
        `grants.loopback`, and the same standard streams. It may raise CannotStart.
        """
        ...

    def unenforced(self, grants: Grants) -> list[str]:
        """The names of the guarantees that it cannot give here."""
        ...


@dataclass(frozen=True)
class Plan:
    """How the keeper starts a template, and how each fork of it narrows its sandbox."""

    argv: list[str]
    env: dict[str, str]
    isolation: dict[str, Any]
    """How each fork narrows its sandbox. `inside/isolation.py` reads it."""
    folder: str | None = None
    """A host folder that the keeper makes, and removes at the end."""
    files: list[bytes] = field(default_factory=list)
    """Contents that the command gets as open descriptors, numbered from `FIRST_FILE_FD`."""
    confinement: dict[str, Any] | None = None
    """Landlock rules and a seccomp filter for the keeper to apply first."""
    hard: frozenset[str] = frozenset()
    """The limits that the sandbox enforces without a cgroup: "disk", and "nproc" for processes."""


class ForkingSandbox(Protocol):
    """A sandbox that holds a template kernel, of which each session is a fork."""

    name: str
    remedy: str

    def plan(self, grants: Grants, command: list[str]) -> Plan:
        """Work out how to start the sandbox. Raises CannotStart if the host lacks a part."""
        ...

    def unenforced(self, grants: Grants) -> list[str]: ...


def linux_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def temporary_folder() -> str:
    return os.path.realpath(tempfile.gettempdir())


def new_host_folder() -> str:
    """An unguessable name for the folder that holds the private folders of all sessions."""
    return os.path.join(temporary_folder(), owner.new_name())


def with_private_folders(grants: Grants, root: str) -> dict[str, str]:
    return {**dict(grants.env), "HOME": f"{root}/home", "TMPDIR": f"{root}/tmp"}


class Unconfined:
    """The `none` sandbox, for trusted code. It is used only when named."""

    name = "none"
    remedy = "check that the interpreter starts"

    def plan(self, grants: Grants, command: list[str]) -> Plan:
        folder = new_host_folder()
        env = with_private_folders(grants, f"{folder}/template")
        return Plan(command, env, {"by": "folders", "folder": folder}, folder)

    def unenforced(self, grants: Grants) -> list[str]:
        network = [] if grants.network else ["network"]
        return ["files", *network, "host_processes", "privileges"]
