"""What the host asks of a keeper. Hosts of every system import this, so it needs no Linux."""

from __future__ import annotations

from typing import Any, NamedTuple

CONTROL_FD = 3  # where a template finds its socket to the host
FIRST_FILE_FD = 100  # where a sandbox's command finds its files, one after another


class Job(NamedTuple):
    """The one line that the host sends. It never enters a sandbox, so it is not in `protocol`."""

    host: int
    """The host's process id."""
    control: int
    """The descriptor of the socket between the command and the host."""
    on_standard_streams: bool
    """The command gets `control` as its input and output, and not as CONTROL_FD."""
    argv: list[str]
    env: dict[str, str]
    folder: str | None
    files: list[str]
    """The contents, in hexadecimal, of the files that the command gets as open descriptors."""
    confinement: dict[str, Any] | None
    name: str
    """The prefix of the names of the sandbox's cgroups."""
    join_files: list[str]
    """The files that the command writes to in order to join its cgroup."""
    cgroups: list[str]
    temporary: list[str]
    """The folders to search for dead hosts' leftover files, as `cgroups` is for their cgroups."""
