"""Decides whether code can be run a second time with no effect outside its sandbox."""

import contextlib
import os
from pathlib import Path

from kernel_pool import Policy

_MAX_ENTRIES = 200_000
_CLOSED = (".git", "__pycache__")
_TICK_NS = 10_000_000  # files are stamped by a coarse clock


def unseen_effects(policy: Policy) -> str | None:
    """Why a run could have effects that nobody can look for afterwards."""
    if policy.sandbox == "none":
        return "there is no sandbox"
    return "it may use the network" if policy.network or policy.allow_hosts else None


def changes(policy: Policy, since_ns: int, audit: str | None) -> str | None:
    """What has changed in the places that it may write. Our own output does not count."""
    ours = set()
    for file in filter(None, (1, 2, audit)):
        with contextlib.suppress(OSError):
            ours.add(os.stat(file)[1:3])
    pending = [*policy.write]
    if (folder := policy.workdir) and not any(map(folder.is_relative_to, policy.read)):
        pending.append(folder)
    pending = [str(path.resolve()) for path in pending]
    seen, folders = set(), []
    while pending:
        if (path := pending.pop()) in seen:
            continue
        seen.add(path)
        if len(seen) > _MAX_ENTRIES:
            return "it may write to more files than can be checked"
        with contextlib.suppress(OSError):
            info = os.lstat(path)
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            if info.st_ctime_ns >= since_ns - _TICK_NS and info[1:3] not in ours:
                if not is_folder:
                    return f"it changed {Path(path).name}"
                folders.append(path)
            if is_folder:
                pending += [f"{path}/{name}" for name in os.listdir(path) if name not in _CLOSED]
    return f"it changed the folder {Path(folders[0]).name}" if folders else None
