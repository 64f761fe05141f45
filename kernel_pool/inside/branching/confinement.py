"""Keeps a kernel from changing its sandbox's files: for good, or until it has won a race."""

from __future__ import annotations

import errno
import os
import socket
import sys
import tempfile

from .. import landlock, linux
from ..protocol import Setup
from ..workdir.trial import Trial
from . import Refused, calls, mappings
from .descriptors import Descriptor
from .mappings import Mapping

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/ptmx", "/dev/pts")
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)  # as `chattr` does

_read_only = False  # each fork inherits that, and Landlock stacks only 16 layers


def confine_new(setup: Setup, channel: socket.socket) -> Trial | None:
    """Confine a kernel that has inherited nothing, or exit with the reason."""
    try:
        return confine(setup, channel, [], [])
    except (Refused, OSError) as error:
        os.write(2, str(error).encode(errors="replace"))
        os._exit(1)


def confine(
    setup: Setup, channel: socket.socket, files: list[Descriptor], shared: list[Mapping]
) -> Trial | None:
    """`files` and `shared` are what this process has inherited. It must have one thread."""
    if setup.options.read_only and not _read_only:
        _forbid_writes(setup.area, files, shared)
    return Trial(setup, channel, files, shared) if setup.options.trial else None


def _forbid_writes(area: str, files: list[Descriptor], shared: list[Mapping]) -> None:
    global _read_only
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
    program = calls.program(rules)
    for each in files:
        if each.writes:
            each.protect()
    mappings.make_private(shared)
    os.makedirs(f"{area}/tmp", 0o700, exist_ok=True)
    os.environ["TMPDIR"], tempfile.tempdir = f"{area}/tmp", None
    sys.dont_write_bytecode = True
    linux.forbid_new_privileges()
    writable = ((path, landlock.WRITE) for path in (area, *_DEVICES))
    landlock.restrict_files(abi, [("/", landlock.READ), *writable])
    linux.load_seccomp(program)
    _read_only = True
