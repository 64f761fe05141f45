"""Turns grants and limits into the engine's description of a container. It starts nothing."""

import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ... import machine
from ...errors import InvalidRequest, did_you_mean
from ...formats import safe_files
from ...inside.protocol import MIB, SPARE_TASKS
from .. import seccomp
from ..base import CannotStart
from ..grants import Grants, host_path
from ..limits import Limits
from .daemon import OWNER_LABEL, Abilities

NOBODY = (65534, 65534)
_FROM_THE_ENGINE = ("/etc/hosts", "/etc/resolv.conf", "/sys/devices/system/cpu")
_PLAIN_RUNTIMES = ("runc", "crun", "io.containerd.runc.v2")
_TASKS_TO_START = 16  # runc's own threads count, until it runs the command
# The user must own it, since runc gives it the mode of the folder that it covers.
_TMPFS = "rw,exec,nosuid,nodev,uid={},gid={},size={size},nr_inodes={inodes}"


@dataclass(frozen=True)
class Design:
    config: dict[str, Any]
    """The container's settings, without the image, the labels, the command and its variables."""
    user: tuple[int, int]
    links: tuple[tuple[str, str], ...]
    """Symbolic links to build into the image, if the image is made for these grants."""
    isolation: dict[str, Any]
    """How the container narrows itself. `inside/isolation.py` reads it."""
    hard: frozenset[str]
    unenforced: list[str]

    def container(
        self, image: dict[str, Any], owner: str, command: list[str], env: dict[str, str]
    ) -> dict[str, Any]:
        """The request that creates a container. `image` is as the engine describes it."""
        host = self.config["HostConfig"]
        taken = {*host["Tmpfs"], *(mount["Target"] for mount in host["Mounts"])}
        # A volume that the image declares would be a writable folder with no limit.
        volumes = {*((image["Config"] or {}).get("Volumes") or ())} - taken
        return {
            **self.config,
            "Image": image["Id"],
            "Labels": {OWNER_LABEL: owner},
            "Entrypoint": command,
            "Cmd": [],
            "Env": [f"{name}={value}" for name, value in env.items()],
            "HostConfig": {**host, "Tmpfs": {**dict.fromkeys(volumes, "ro"), **host["Tmpfs"]}},
        }


def design(
    grants: Grants, limits: Limits, runtime: str | None, engine: Abilities, own_root: bool
) -> Design:
    """With `own_root`, the image is made for these grants, and holds nothing else."""
    _check(grants, runtime, engine)
    # gVisor and Kata run a kernel of their own, whose memory and threads the cgroup counts too.
    # gVisor takes about eleven of the host's tasks for each process.
    layered = (runtime or engine.default_runtime) not in _PLAIN_RUNTIMES
    memory = limits.memory * 5 // 4 + 256 * MIB if layered else limits.memory
    tasks = 16 * (limits.tasks + SPARE_TASKS) + 512 if layered else limits.tasks + 1
    hard = {*engine.controllers, "disk"} - (
        {"pids"} if layered or tasks < _TASKS_TO_START else set()
    )

    scratch = "/run/kpool" if grants.covers("/tmp") else "/tmp"
    in_image = [link for link in grants.links if own_root and not link[0].startswith("/tmp/")]
    mounts = dict(_mounts(grants, [link for link in grants.links if link not in in_image]))
    user = _user(grants, engine)
    tmpfs = _TMPFS.format(*user, size=limits.disk, inodes=limits.disk // 4096 + 4096)
    host: dict[str, Any] = {
        "AutoRemove": True,
        "Init": False,  # as process 1, the supervisor is deaf to a cell's signals
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "NetworkMode": _network(grants, engine, layered),
        "IpcMode": "private",
        "ShmSize": limits.disk,
        "Tmpfs": {scratch: tmpfs},
        "Mounts": [
            {"Type": "bind", "Source": source, "Target": target, "ReadOnly": not writable}
            for target, (source, writable) in mounts.items()
        ],
        "ExtraHosts": ["kpool:127.0.0.1"],
        "LogConfig": {"Type": "none"},  # or the engine would write the link to its disk
        "Runtime": runtime or "",
        **_resources(engine, memory, tasks, limits.cpus),
        **_security(engine, user, has_mounts=bool(mounts)),
    }
    config = {
        "HostConfig": host,
        "User": "{}:{}".format(*user),
        "Hostname": "kpool",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout"), True),
    }
    isolation = {
        "folder": f"{scratch}/.kpool",
        "tmpfs": [scratch, *([] if grants.covers("/dev/shm") else ["/dev/shm"])],
        "seccomp": _own_filter() if engine.is_this_machine else None,
    }
    gaps = ["root_user"] if user[0] == 0 and "rootless" not in engine.security else []
    return Design(config, user, tuple(in_image), isolation, frozenset(hard), gaps)


def _resources(engine: Abilities, memory: int, tasks: int, cpus: float | None) -> dict[str, int]:
    """The limits that the engine can enforce, within the ranges that it accepts."""
    found = {}
    if "memory" in engine.controllers:
        found.update(Memory=max(memory, 6 * MIB), MemorySwap=max(memory, 6 * MIB))
    if "pids" in engine.controllers:
        found["PidsLimit"] = min(max(tasks, _TASKS_TO_START), 1 << 22)
    if "cpu" in engine.controllers and cpus:
        found["NanoCpus"] = round(min(max(cpus, 0.01), engine.cores) * 1e9)
    return found


def _security(engine: Abilities, user: tuple[int, int], has_mounts: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"SecurityOpt": (options := ["no-new-privileges"])}
    if has_mounts and "selinux" in engine.security:
        options.append("label=disable")  # the other way is to relabel the user's files
    if has_mounts and "userns" in engine.security:
        found["UsernsMode"] = "host"
    if engine.is_this_machine and user[0] == os.getuid() != 0:
        found["GroupAdd"] = [str(group) for group in os.getgroups()]
    if "seccomp" not in engine.security:
        options.append(f"seccomp={seccomp.profile(seccomp.CONTAINER)}")
    return found


def _check(grants: Grants, runtime: str | None, engine: Abilities) -> None:
    if runtime and runtime not in engine.runtimes and not runtime.startswith("io.containerd."):
        raise CannotStart(
            f"the engine has no runtime {runtime!r}{did_you_mean(runtime, engine.runtimes)}; "
            "install it, and add it to the runtimes in the engine's daemon.json"
        )
    if grants.mounts and not engine.shares_files:
        raise InvalidRequest(
            f"the Docker engine is on another machine, so it cannot mount {grants.mounts[0][0]}; "
            "use upload and download, or an engine on this machine"
        )


def _network(grants: Grants, engine: Abilities, layered: bool) -> str:
    if not grants.network:
        return "none"
    return "host" if engine.is_this_machine and not layered else "default"


def _own_filter() -> str | None:
    """Our own seccomp filter. It narrows the engine's profile, and gVisor applies no other."""
    try:
        return seccomp.program(seccomp.CONTAINER).hex()
    except CannotStart:
        return None


def _mounts(grants: Grants, links: list[tuple[str, str]]) -> Iterator[tuple[str, tuple[str, bool]]]:
    """Each mount as (target, (source, writable)). A link is replaced by a mount of its target."""
    mounts = [mount for mount in grants.mounts if mount[0] not in _FROM_THE_ENGINE]
    # Before Docker 25, a read-only mount leaves those below it writable.
    mounts += [(path, False) for path in _mount_points() if grants.access(path) is False]
    yield from ((path, (host_path(path), writable)) for path, writable in mounts)
    yield from ((path, (_saved(content), False)) for path, content in grants.cleaned)
    for link, _ in links:
        real = os.path.realpath(link)
        if (writable := grants.access(real)) is not None:
            yield link, (real, writable)
        for path, writable in mounts:
            if path.startswith(f"{real}/"):
                yield link + path.removeprefix(real), (path, writable)


def _saved(content: bytes) -> str:
    """A host file with this content, for the engine to mount."""
    path = machine.cache_folder() / "git" / hashlib.sha256(content).hexdigest()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists():
            safe_files.replace(path.resolve(), content, 0o644)
    except OSError as error:
        raise CannotStart(f"cannot write {path}: {error.strerror}; set XDG_CACHE_HOME") from None
    return str(path)


def _mount_points() -> list[str]:
    if sys.platform != "linux":
        return []
    lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    points = (re.sub(r"\\(\d{3})", lambda n: chr(int(n[1], 8)), line.split()[4]) for line in lines)
    return [
        path
        for path in points
        if path not in _FROM_THE_ENGINE and PurePosixPath(path).parts[1:2] != ("sys",)
    ]


def _user(grants: Grants, engine: Abilities) -> tuple[int, int]:
    """The user that the container runs as: whoever runs kpool. For root it is an ordinary user who
    can use all the grants, if there is one.
    """
    if sys.platform == "win32":
        return NOBODY
    if "rootless" in engine.security:  # whose root is the ordinary user that runs it
        return (0, 0) if grants.mounts else NOBODY
    if os.getuid():
        return os.getuid(), os.getgid()
    files = [(os.stat(path), writable) for path, writable in grants.mounts]
    owners = [(info.st_uid, info.st_gid) for info, writable in files if writable and info.st_uid]
    for user in (*owners[:1], NOBODY):
        if all(_may_use(user[0], info, writable) for info, writable in files):
            return user
    return 0, 0


def _may_use(uid: int, info: os.stat_result, writable: bool) -> bool:
    needed = 4 | (2 if writable else 0) | (1 if stat.S_ISDIR(info.st_mode) else 0)
    return (info.st_mode >> (6 if info.st_uid == uid else 0)) & needed == needed
