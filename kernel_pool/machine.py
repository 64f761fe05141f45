"""How much of this machine a run may use, and where kpool keeps its files on it."""

import contextlib
import math
import os
import sys
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    """The folder for what kpool can make again, such as installed packages."""
    return _real(_user_folder("cache", ".cache", os.environ.get("XDG_CACHE_HOME")))


def data_folder() -> Path:
    """The folder for what kpool keeps for the user, such as saved files and snippets."""
    named = os.environ.get("XDG_DATA_HOME", "")
    return _real(_user_folder("data", ".local/share", named if os.path.isabs(named) else None))


def config_folder() -> Path:
    """The folder of the user's own settings."""
    return _user_folder("config", ".config", os.environ.get("XDG_CONFIG_HOME"))


def _user_folder(kind: str, as_on_linux: str, named: str | None) -> Path:
    """kpool's folder below `named`, else at the Linux path if that exists, else the native one."""
    folder = Path(named or Path.home() / as_on_linux, "kpool")
    if named or os.path.lexists(folder):
        return folder
    from platformdirs import PlatformDirs

    return Path(getattr(PlatformDirs("kpool", appauthor=False), f"user_{kind}_dir"))


def _real(folder: Path) -> Path:
    return folder.parent.resolve() / folder.name


def cores() -> int:
    """How many cores this process may use, given its affinity and its container's quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def memory_mb() -> int:
    """The memory of this machine, or its container's limit if that is lower."""
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total >> 20
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            size = min(size, int((_CGROUP / name).read_text()))
    return size >> 20
