"""What a session may use and reach."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from .formats import hosts, requirements


def _not_empty(value: Any) -> Any:
    if isinstance(value, str) and (not value or "\0" in value):
        raise ValueError("a path cannot be empty or hold a NUL")
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _one_word(text: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@+-]{0,500}", text := text.strip(), re.ASCII):
        raise ValueError("should be a name, with no space")
    return text


def _variable_name(name: str) -> str:
    if not name or "=" in name or "\0" in name:
        raise ValueError("should be a variable's name, with no = or value")
    if name in ("HOME", "TMPDIR", "PATH", "USER"):
        raise ValueError(f"{name} cannot be unset, since every session needs it")
    return name


_Path = Annotated[
    Path,
    BeforeValidator(_not_empty),
    AfterValidator(lambda path: Path(os.path.abspath(os.path.expanduser(path)))),
]
_Host = Annotated[str, AfterValidator(lambda text: hosts.join(*hosts.split(text)))]
_Package = Annotated[str, AfterValidator(requirements.checked)]
_Name = Annotated[str, AfterValidator(_one_word)]
_Variable = Annotated[str, AfterValidator(_variable_name)]
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
_Count = Annotated[int, Field(gt=0, le=1 << 40), BeforeValidator(_not_boolean)]


class Policy(BaseModel):
    """Limits and grants. By default a session has no host files, network or variables.

    Relative paths are taken from the current folder when the policy is made.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    sandbox: Annotated[_Name, AfterValidator(str.lower)] = "auto"
    """auto, bubblewrap, process, docker, none, or one that a package has registered."""
    timeout: _Amount | None = 30
    """Seconds for each cell, or None for no limit."""
    memory_mb: _Count = 2048
    cpus: Annotated[_Amount, Field(le=65536)] | None = None
    """CPU time, in cores. It also sizes the thread pools of BLAS, OpenMP and DuckDB."""
    processes: _Count = 512
    """Processes and threads at once."""
    disk_mb: _Count = 1024
    """The size of the private folders."""
    output_mb: Annotated[_Amount, Field(ge=0.01, le=256)] = 16
    """Output kept for each cell. Past it, the head and the tail are kept."""
    network: bool = False
    allow_hosts: Annotated[tuple[_Host, ...], Field(max_length=1000)] = ()
    """HOST, HOST:PORT or *.DOMAIN, to be reached through a proxy while the network is closed."""
    read: tuple[_Path, ...] = ()
    write: tuple[_Path, ...] = ()
    workdir: _Path | None = None
    """A host folder to start in, instead of a private one. Writable unless `read` covers it."""
    env: dict[str, str | None] = Field(default_factory=dict, repr=False)
    """Variables to set. None, or a bare name in a list, takes the host's value."""
    unset: Annotated[tuple[_Variable, ...], Field(max_length=1000)] = ()
    """Variables to withhold on purpose, so that a notebook which looks for them does not fail."""
    python: str | None = None
    """An interpreter or an environment's folder. The default is the running interpreter."""
    packages: Annotated[tuple[_Package, ...], Field(max_length=1000)] = ()
    """Requirements to add to that environment, and `npm:` or `jsr:` imports for Deno."""
    image: _Name | None = None
    """A Docker image to run in, instead of the host's environment."""
    oci_runtime: _Name | None = None
    """The runtime of the Docker engine, such as gVisor's `runsc`."""

    _links: tuple[Path, ...] = ()
    """In a notebook's policy, the symbolic links in its grants that may lead out of them."""

    @property
    def in_image(self) -> bool:
        """Whether kernels run in a Docker image, without the host's Python and tools."""
        return bool(self.image) or sys.platform != "linux"

    def _with_declared(self, declared: requirements.Declared) -> Self:
        """This policy with the packages that the code declares. With the network open, Deno fetches
        its own.
        """
        added = (p for p in declared.packages if not (self.network and requirements.for_deno(p)))
        return self.model_copy(update={"packages": tuple(dict.fromkeys([*self.packages, *added]))})

    @field_validator("read", "write", "allow_hosts", "packages", "unset", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | os.PathLike) else value

    @field_validator("env", mode="before")
    @classmethod
    def _from_assignments(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [value]
        if isinstance(value, Mapping) or not isinstance(value, list | tuple | set):
            return value
        parts = (str(item).partition("=") for item in value)
        return {name: text if equals else None for name, equals, text in parts}

    @field_validator("env")
    @classmethod
    def _check_names(cls, env: dict[str, str | None]) -> dict[str, str | None]:
        for name, value in env.items():
            if not name or "=" in name or "\0" in name + (value or ""):
                raise ValueError(f"{name!r} cannot be set; write NAME or NAME=VALUE")
            if name in ("HOME", "TMPDIR"):
                raise ValueError(f"{name} is private to each session; grant folders with write")
        return env

    @field_validator("unset")
    @classmethod
    def _not_also_set(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if both := [name for name in names if name in info.data.get("env", ())]:
            raise ValueError(f"{both[0]} is also given with --env; leave out one of the two")
        return names

    @field_validator("python", mode="before")
    @classmethod
    def _locate(cls, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike):
            return value
        name = os.path.expanduser(_not_empty(os.fspath(value)))
        return os.path.abspath(name) if os.sep in name or os.path.isdir(name) else name
