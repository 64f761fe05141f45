"""Keeps a held kernel from changing its sandbox's files, or from the network, for good."""

from __future__ import annotations

import errno
import os

from .. import landlock
from ..workdir.private import PrivateFolders
from . import Refused, calls
from .held import Held

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/ptmx", "/dev/pts")
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)  # as `chattr` does


async def forbid_writes(process: Held, private: PrivateFolders, area: str) -> None:
    """Let it write only in `area`. Its threads must not have started, so that they inherit this."""
    if not (abi := landlock.abi_version()):
        raise Refused(
            "a read-only branch needs Landlock, which this sandbox's kernel lacks; "
            "use Linux 5.13 or later without gVisor, or fork without read_only"
        )
    denied = calls.failing(errno.EROFS)
    labels = (name for name, (*_, uses) in calls.CALLS.items() if uses and uses[0].kind == "label")
    rules = [calls.Rule(name, denied) for name in labels]
    rules += [calls.Rule("ioctl", denied, 1, equals=request) for request in _SET_FILE_FLAGS]
    if abi < landlock.TRUNCATION:
        rules.append(calls.Rule("truncate", denied))
        for name, flags in calls.OPEN_FLAGS.items():
            rules.append(calls.Rule(name, denied, flags, os.O_ACCMODE | os.O_TRUNC, os.O_TRUNC))
    await process.load_filter(calls.program(rules))
    writable = ((path, landlock.WRITE) for path in (area, *_DEVICES))
    with private.enter():
        os.makedirs(f"{area}/tmp", 0o700, exist_ok=True)
        ruleset = landlock.file_rules(abi, [("/", landlock.READ), *writable])
    await process.restrict_files(ruleset)


async def forbid_connections(process: Held) -> None:
    rule = calls.Rule("connect", calls.failing(errno.ENETUNREACH))
    await process.load_filter(calls.program([rule]))
