"""The `bubblewrap` sandbox: a rootless container for the template, and one in it per session."""

import os
import shutil
from pathlib import PurePath

from ..inside.job import FIRST_FILE_FD
from . import seccomp
from .base import CannotStart, Plan, linux_version, with_private_folders
from .grants import Grants

_ROOT = "/run/kpool"
_SCRATCH = {"tmp": "/tmp", "shm": "/dev/shm"}
_HOSTS = b"127.0.0.1 localhost kpool\n::1 localhost\n"


class Bubblewrap:
    name = "bubblewrap"
    remedy = (
        "install the bubblewrap package and allow it user namespaces "
        "(on Ubuntu 24.04, with an AppArmor profile for bwrap)"
    )

    def plan(self, grants: Grants, command: list[str]) -> Plan:
        program = shutil.which("bwrap")
        if program is None:
            raise CannotStart("bwrap is not on PATH")
        # Root takes another id inside: mapping id 0 again, for a session, would need a capability.
        uid, gid = os.getuid() or 1000, os.getgid() or 1000
        user = dict(grants.env)["USER"]
        generated = {
            "/etc/passwd": f"{user}:x:{uid}:{gid}::{_ROOT}/home:/bin/sh\n".encode(),
            "/etc/group": f"{user}:x:{gid}:\n".encode(),
            "/etc/hosts": _HOSTS,
        }
        generated = {path: text for path, text in generated.items() if not grants.covers(path)}
        generated.update(grants.cleaned)

        options = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        options += ["--unshare-cgroup-try", "--die-with-parent", "--cap-drop", "ALL"]
        options += [] if grants.network else ["--unshare-net"]
        options += ["--uid", str(uid), "--gid", str(gid), "--hostname", "kpool"]
        options += ["--seccomp", str(FIRST_FILE_FD + 1), *_mounts(grants)]
        for fd, path in enumerate(generated, FIRST_FILE_FD + 2):
            options += ["--ro-bind-data", str(fd), path]
        for path in ("/", "/dev", "/run"):
            options += [] if path in dict(grants.mounts) else ["--remount-ro", path]
        # Not in bwrap's own environment, where they could load code outside the sandbox.
        for name, value in with_private_folders(grants, _ROOT).items():
            options += ["--setenv", name, value]

        files = [
            b"".join(os.fsencode(option) + b"\0" for option in options),
            seccomp.program(seccomp.ALWAYS),
            *generated.values(),
        ]
        argv = [program, "--args", str(FIRST_FILE_FD), "--", *command]
        # From Linux 5.14 on, RLIMIT_NPROC counts within a user namespace. It never binds root.
        hard = {"disk", "nproc"} if os.getuid() and linux_version() >= (5, 14) else {"disk"}
        return Plan(argv, {}, _session_isolation(grants), files=files, hard=frozenset(hard))

    def unenforced(self, grants: Grants) -> list[str]:
        return []


def _mounts(grants: Grants) -> list[str]:
    steps = [
        ("/tmp", ["--tmpfs", "/tmp"]),
        ("/run", ["--tmpfs", "/run"]),
        ("/dev", ["--dev", "/dev"]),
        # The template's own. joblib, as it loads, gives up processes for good if it has none.
        ("/dev/shm", ["--tmpfs", "/dev/shm"]),
        ("/proc", ["--proc", "/proc"]),
    ]
    for path, writable in grants.mounts:
        steps.append((path, ["--bind" if writable else "--ro-bind", path, path]))
    steps += [(path, ["--symlink", target, path]) for path, target in grants.links]
    # A session may mount its own /proc only if a whole one is mounted somewhere. This one is buried
    # out of reach, and read-only so that theirs must be too: root could write to /proc/sys.
    steps.append((_ROOT, ["--ro-bind", "/proc", f"{_ROOT}/proc", "--tmpfs", _ROOT]))
    steps.sort(key=lambda step: len(PurePath(step[0]).parts))
    return [option for _, options in steps for option in options]


def _session_isolation(grants: Grants) -> dict[str, object]:
    mounted = dict(grants.mounts)
    scratch = {name: path for name, path in _SCRATCH.items() if path not in mounted}
    below = tuple(f"{path}/" for path in scratch.values())
    covered = [path for path in mounted if path.startswith(below)]
    return {
        "by": "namespaces",
        "folder": _ROOT,
        "network": grants.network,
        "scratch": scratch,
        "covered_mounts": [
            path for path in covered if not any(path.startswith(f"{up}/") for up in covered)
        ],
        "covered_links": [link for link in grants.links if link[0].startswith(below)],
        "seccomp": seccomp.program(seccomp.ALL_BUT_JOINING_MOUNTS).hex(),
    }
