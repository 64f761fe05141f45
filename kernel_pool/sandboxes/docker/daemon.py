"""A connection to a Docker engine, and what that engine can do. Every call blocks."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...inside import owner
from ..base import CannotStart
from . import janitor

OWNER_LABEL = "kpool.owner"
_CONTROLLERS = {"memory": "MemoryLimit", "pids": "PidsLimit", "cpu": "CpuCfsQuota"}


@dataclass(frozen=True)
class Abilities:
    shares_files: bool
    """The engine can mount this machine's folders."""
    is_this_machine: bool
    """The engine's containers can also run this machine's programs."""
    security: frozenset[str]
    """The engine's security options, such as seccomp, rootless, selinux and userns."""
    controllers: frozenset[str]
    cores: int
    runtimes: tuple[str, ...]
    default_runtime: str


def connect(timeout: int = 60) -> Any:
    """The SDK's low-level client, for DOCKER_HOST or else the current context."""
    with explained("cannot reach the Docker engine"):
        with janitor.client("1.41", timeout) as first:
            version = first.version(api_version=False)["ApiVersion"]
        return janitor.client(version, timeout)


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn the SDK's errors into CannotStart, without the layers of its HTTP client."""
    from docker.errors import APIError, DockerException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (DockerException, HTTPError, OSError) as error:
        cause: BaseException = error
        while not isinstance(cause, APIError) and (deeper := cause.__cause__ or cause.__context__):
            cause = deeper
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_code.co_name == "connect" and (sock := frame.f_locals.get("sock")):
                sock.close()  # the SDK leaves one open that could not connect
        reason = getattr(cause, "explanation", None) or getattr(cause, "strerror", None) or cause
        raise CannotStart(f"{action}: {str(reason)[:500]}") from None


def remove(api: Any, container: str) -> None:
    """Remove a container, and return once it is gone, even if someone else removes it."""
    from docker.errors import APIError

    with contextlib.suppress(CannotStart), explained("cannot remove a container"):
        try:
            api.remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            # The engine is at it. One that has just finished never ends a wait, so ask instead.
            for _ in range(500):
                api.inspect_container(container)
                time.sleep(0.02)


class Daemon:
    """An engine, and the containers labelled with `name`. A janitor removes them if we die."""

    def __init__(self) -> None:
        self.name = owner.new_name()
        self.api = connect()
        try:
            with explained("the Docker engine does not answer"):
                self.abilities = _abilities(self.api)
                for found in self.api.containers(all=True, filters={"label": OWNER_LABEL}):
                    if owner.is_left_over(found["Labels"][OWNER_LABEL]):
                        remove(self.api, found["Id"])
                self._janitor = _start_janitor(self.name, self.api.api_version)
        except BaseException:
            self.api.close()
            raise

    def close(self) -> None:
        with contextlib.suppress(CannotStart), explained("cannot list the containers"):
            ours = {"label": f"{OWNER_LABEL}={self.name}"}  # one whose making was never answered
            for found in self.api.containers(all=True, filters=ours):
                remove(self.api, found["Id"])
        self._janitor.kill()
        self._janitor.communicate()
        self.api.close()


def _abilities(api: Any) -> Abilities:
    info = api.info()
    if info["OSType"] != "linux":
        raise CannotStart("the Docker engine runs Windows containers; switch it to Linux ones")
    nearby = api.base_url in ("http+docker://localhost", "http+docker://localnpipe")
    desktop = sys.platform != "linux" or "Docker Desktop" in info["OperatingSystem"]
    # From inside a container, a mounted socket leads to an engine with other files.
    same = nearby and not desktop and info["Name"] == socket.gethostname()
    options = [option for option in info["SecurityOptions"] or () if "unconfined" not in option]
    return Abilities(
        shares_files=same or (nearby and desktop),
        is_this_machine=same,
        security=frozenset(option.split(",")[0].removeprefix("name=") for option in options),
        controllers=frozenset(name for name, key in _CONTROLLERS.items() if info.get(key)),
        cores=info["NCPU"],
        runtimes=tuple(info.get("Runtimes") or ()),
        default_runtime=info.get("DefaultRuntime") or "runc",
    )


def _start_janitor(name: str, version: str) -> subprocess.Popen[bytes]:
    # Only the SDK's own folder is added to its path: a cell may write to the others on ours.
    packages = os.path.dirname(sys.modules["docker"].__path__[0])
    arguments = [f"{OWNER_LABEL}={name}", str(os.getpid()), packages, version]
    return subprocess.Popen(
        [sys.executable, "-I", janitor.__file__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the host to handle
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
