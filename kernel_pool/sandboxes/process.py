"""The `process` sandbox: Landlock and seccomp. It needs no install and no privilege."""

from ..inside import landlock
from . import git_tokens, seccomp
from .base import CannotStart, Plan, new_host_folder, with_private_folders
from .grants import Grants

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
# Landlock lets a program see that a file exists and then refuses to open it, which some programs
# take for a fault: DuckDB with the cgroup's limits, `mimetypes` with Apache's list, git with its
# settings.
_READABLE = (
    *("/proc", "/sys/fs/cgroup", "/etc/passwd", "/etc/group", "/etc/hosts"),
    *("/etc/apache2/mime.types", "/etc/httpd/conf/mime.types"),
)
_VARIABLES = {"GIT_CONFIG_NOSYSTEM": "1"}


class Process:
    name = "process"
    remedy = "use Linux 5.13 or later, with landlock in its lsm= list"

    def plan(self, grants: Grants, command: list[str]) -> Plan:
        abi = landlock.abi_version()
        if not abi:
            raise CannotStart("this kernel has no Landlock")
        if grants.proxy and abi < landlock.PORTS:
            raise CannotStart("--allow-host needs Landlock's rules for ports, from Linux 6.7")
        if grants.cleaned:
            raise CannotStart(git_tokens.cannot_hide(grants.cleaned[0][0]))
        rules = [
            (path, landlock.WRITE if write else landlock.READ) for path, write in grants.mounts
        ]
        rules += [(path, landlock.READ) for path in _READABLE]
        rules += [(path, landlock.WRITE) for path in _DEVICES]
        rules.append(("/dev/shm", landlock.WRITE_UNLISTED))  # multiprocessing's locks live there

        denied = seccomp.ALWAYS + seccomp.NAMESPACES + seccomp.HOST_OBJECTS
        if not grants.network:
            denied += seccomp.ALL_BUT_TCP if grants.loopback else seccomp.NETWORK
        if abi < landlock.UNIX_SOCKETS:
            denied += seccomp.UNIX_SOCKETS
        if abi < landlock.TRUNCATION:
            denied += seccomp.TRUNCATE
        no_ports = grants.loopback and not grants.network and abi < landlock.PORTS

        folder = new_host_folder()
        return Plan(
            command,
            _VARIABLES | with_private_folders(grants, f"{folder}/template"),
            {
                "by": "landlock",
                "folder": folder,
                "abi": abi,
                "network": grants.network,
                "rules": [*rules, (f"{folder}/template", landlock.READ)],
                "seccomp": seccomp.program(seccomp.CONNECT).hex() if no_ports else None,
            },
            folder,
            confinement={
                "abi": abi,
                "rules": [*rules, (folder, landlock.WRITE)],
                "seccomp": seccomp.program(denied).hex(),
            },
        )

    def unenforced(self, grants: Grants) -> list[str]:
        abi = landlock.abi_version()
        writable = tuple(f"{path.rstrip('/')}/" for path, write in grants.mounts if write)
        gaps = {
            "file_metadata": True,
            "process_list": True,
            "shared_memory": True,
            "read_only_inside_writable": any(
                path.startswith(writable) for path, write in grants.mounts if not write
            ),
            "listening_ports": grants.loopback and not grants.network,
            "proxy_port": grants.proxy,
            "signals": abi < landlock.SCOPES,
            "truncation": abi < landlock.TRUNCATION,
        }
        return [name for name, is_open in gaps.items() if is_open]
