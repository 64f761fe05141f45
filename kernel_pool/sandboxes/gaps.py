"""Every name that `unenforced` can hold: what it weakens, and what closes it on this host."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from . import choice


class Gap(NamedTuple):
    weakens: str
    meaning: str


GAPS = {
    "files": Gap("Files", "a cell can read and write all that you can"),
    "file_metadata": Gap("Files", "a cell can see that a file exists, and change its mode"),
    "read_only_inside_writable": Gap("Files", "a cell can change .git in a writable folder"),
    "truncation": Gap("Files", "a cell can empty a file that it can read"),
    "moved_folders": Gap("Files", "this branch has its private folders at another path"),
    "network": Gap("Network", "the network is open"),
    "listening_ports": Gap("Network", "some kernels can listen on a port of the host"),
    "proxy_port": Gap("Network", "with --allow-host, one port is open on every address"),
    "shared_memory": Gap("Other processes", "/dev/shm is the host's"),
    "process_list": Gap("Other processes", "a cell can list the host's processes"),
    "signals": Gap("Other processes", "a cell can signal your other processes"),
    "host_processes": Gap("Other processes", "a cell can see, read and signal your processes"),
    "privileges": Gap("Privileges", "a cell has all of yours"),
    "namespaces": Gap("Privileges", "a cell can make namespaces"),
    "root_user": Gap("Privileges", "to use files that only root may, the container runs as root"),
    "hard_memory_limit": Gap("Memory limit", "memory is sampled, so it can pass its limit briefly"),
    "hard_cpu_limit": Gap("CPU limit", "CPU time is held only on average, by pausing the cell"),
    "hard_process_limit": Gap("Process limit", "processes are counted only from time to time"),
    "hard_disk_limit": Gap("Disk limit", "the private folders are measured from time to time"),
}

_APPARMOR = (
    "AppArmor keeps bwrap from making user namespaces, as on Ubuntu 24.04. Allow it with:\n"
    "echo 'abi <abi/4.0>, profile bwrap {bwrap} flags=(unconfined) {{ userns, }}' "
    "| sudo tee /etc/apparmor.d/bwrap\n"
    "sudo apparmor_parser --replace /etc/apparmor.d/bwrap"
)
_IN_A_CONTAINER = (
    "This is a container, whose defaults forbid namespaces. Use the process sandbox, or start "
    "it as an ordinary user with:\n"
    "docker run --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined ..."
)
_INSTALLERS = {  # each with its name for libseccomp
    "apt-get install": "libseccomp2",
    "dnf install": "libseccomp",
    "pacman -S": "libseccomp",
    "zypper install": "libseccomp2",
    "apk add": "libseccomp",
}
_SWITCHES = {
    "kernel.unprivileged_userns_clone": "1",
    "user.max_user_namespaces": "15000",
}


def to_start(sandbox: str, reason: str) -> str:
    """What to do about a sandbox that did not start. Each command has a line of its own."""
    if sandbox == "docker":
        return _for_docker(reason)
    known = (command for command in _INSTALLERS if shutil.which(command.split()[0]))
    installer = next(known, "apt-get install")
    if "libseccomp" in reason:
        return f"Install it:\nsudo {installer} {_INSTALLERS[installer]}"
    if sandbox == "bubblewrap":
        if (bwrap := shutil.which("bwrap")) is None:
            return f"Install it:\nsudo {installer} bubblewrap"
        if _in_a_container():
            return _IN_A_CONTAINER
        if _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
            return _APPARMOR.format(bwrap=os.path.realpath(bwrap))
        for name, value in _SWITCHES.items():
            if _sysctl(name) == "0":
                return f"User namespaces are off. Allow them with:\nsudo sysctl {name}={value}"
    remedy = choice.remedy(sandbox)
    return f"{remedy[:1].upper()}{remedy[1:]}."


def to_close(gap: str, sandbox: str) -> str:
    if gap == "root_user":
        return "Run kpool as an ordinary user, or grant only files that one owns."
    if gap == "namespaces":
        return "The runtime ignores the engine's seccomp profile. Give runsc --oci-seccomp."
    if not gap.startswith("hard_") or gap == "hard_disk_limit":
        return "Use the bubblewrap or docker sandbox."
    if sandbox == "docker":
        return "Give the engine that cgroup controller. Under gVisor and Kata it stays as it is."
    if _in_a_container():
        return "This container has no cgroup to give. Limit it too: docker run --memory --cpus ..."
    if os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        return (
            "Give kpool a cgroup of its own, or use the docker sandbox:\n"
            "systemd-run --user --scope --property Delegate=yes kpool ..."
        )
    return "Version 1 of cgroups needs root. Run as root, or use the docker sandbox."


def _for_docker(reason: str) -> str:
    if "kpool image build" in reason:
        return "Build the image:\nkpool image build"
    if "Permission denied" in reason and "reach" in reason:
        return 'Join its group, and log in again:\nsudo usermod --append --groups docker "$USER"'
    if "reach" not in reason:
        return "Correct what the engine says above."
    if sys.platform == "darwin":
        return "Install Docker Desktop, OrbStack or Colima, start it, and run:\nkpool image build"
    if sys.platform == "win32":
        return "Install Docker Desktop, start it, and run:\nkpool image build"
    return "Install Docker and start it, or set DOCKER_HOST:\nsudo systemctl start docker"


def _in_a_container() -> bool:
    return any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))


def _sysctl(name: str) -> str | None:
    try:
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    except OSError:
        return None
