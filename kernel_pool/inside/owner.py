"""Names things after the process that owns them, so that a later one can tell what is left over."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
import zlib

from . import processes
from .workdir import folders

_NAME = re.compile(r"kpool-([0-9a-f]{8})-(\d+)-(\d+)(-|$)")


def tag() -> str:
    """A name for this process that no other has had, on any machine."""
    return f"kpool-{_place()}-{os.getpid()}-{_birth(os.getpid())}"


def new_name() -> str:
    """An unguessable name that begins with the tag."""
    return f"{tag()}-{os.urandom(5).hex()}"


def is_left_over(name: str) -> bool:
    """Whether the process that made this name is dead. One that ran elsewhere may be alive."""
    found = _NAME.match(name)
    return bool(found and found[1] == _place() and _birth(int(found[2])) != found[3])


def is_running(name: str) -> bool:
    """Whether the process that made this name is known to be alive."""
    found = _NAME.match(name)
    return bool(found and found[1] == _place() and _birth(int(found[2])) == found[3])


def remove_left_over_folders(parent: str) -> None:
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            is_folder = is_left_over(entry.name) and entry.is_dir(follow_symlinks=False)
            if is_folder and entry.stat(follow_symlinks=False).st_uid == os.getuid():
                folders.remove(entry.path)


def remove_cgroups(parent: str, prefix: str | None) -> None:
    """Remove the empty cgroups that are left over, or whose names begin with `prefix`."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            if (prefix and name.startswith(prefix)) or is_left_over(name):
                with contextlib.suppress(OSError):
                    os.rmdir(f"{parent}/{name}")


def _place() -> str:
    """A hash of this machine, user and pid namespace, within which process ids are unique."""
    place: list[object] = [socket.gethostname(), os.path.expanduser("~")]
    if sys.platform == "linux":
        place[1:] = os.getuid(), os.stat("/proc/self/ns/pid").st_ino
    return f"{zlib.crc32(repr(place).encode()):08x}"


def _birth(pid: int) -> str | None:
    """A process's start time, which tells it from a later one with its id. None if it is gone."""
    if sys.platform == "linux":
        fields = processes.stat_fields(pid)
        return fields[19].decode() if fields and fields[0] != b"Z" else None
    import psutil  # its times of birth move with the clock, so they are not used

    return "0" if psutil.pid_exists(pid) else None
