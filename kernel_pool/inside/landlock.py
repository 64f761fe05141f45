"""Landlock rule sets.

The `landlock` package covers neither ports nor scopes, and is not in the user's environment.
"""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable, Sequence

from .linux import call

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_PATH_RULE, _PORT_RULE = 1, 2

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_BIND_TCP, _CONNECT_TCP = 1, 2
_SIGNALS_AND_ABSTRACT_SOCKETS = 3

READ = _EXECUTE | _READ_FILE | _READ_DIR
WRITE = (1 << 17) - 1
WRITE_UNLISTED = WRITE & ~(_READ_DIR | _RESOLVE_UNIX)

# The first ABI version that has each feature.
TRUNCATION, PORTS, SCOPES, UNIX_SOCKETS = 3, 4, 6, 9


def abi_version() -> int:
    """Landlock's version, or 0 where it is missing or switched off."""
    try:
        return call("syscall", _CREATE, None, 0, 1)
    except OSError:
        return 0


def restrict_files(abi: int, rules: Iterable[Sequence]) -> None:
    """Add a layer that allows only these (path, rights), and no signal to a process outside it."""
    _restrict(file_rules(abi, rules))


def file_rules(abi: int, rules: Iterable[Sequence]) -> int:
    """The descriptor of the rule set that `restrict_files` would apply."""
    handled = _REFER - 1
    for version, right in ((2, _REFER), (3, _TRUNCATE), (5, _IOCTL_DEV), (9, _RESOLVE_UNIX)):
        if abi >= version:
            handled |= right
    return _ruleset(abi, handled, rules, None)


def restrict_kernel(abi: int, ports: Sequence[int] | None, proxy: int | None) -> None:
    """Add a layer that shields the parent. With `ports`, TCP binds those and calls `proxy`."""
    # Every layer denies moves between folders unless it grants them.
    handled = _REFER if abi >= 2 else _EXECUTE
    tcp = None
    if ports is not None and abi >= PORTS:
        tcp = [(_BIND_TCP, port) for port in ports] + ([(_CONNECT_TCP, proxy)] if proxy else [])
    _restrict(_ruleset(abi, handled, [("/", handled)], tcp))


def _restrict(ruleset: int) -> None:
    try:
        call("syscall", _RESTRICT, ruleset, 0)
    finally:
        os.close(ruleset)


def _ruleset(abi: int, handled: int, rules: Iterable[Sequence], ports: Sequence | None) -> int:
    attributes = struct.pack(
        "QQQ",
        handled,
        0 if ports is None else _BIND_TCP | _CONNECT_TCP,
        _SIGNALS_AND_ABSTRACT_SOCKETS if abi >= SCOPES else 0,
    )
    ruleset = call("syscall", _CREATE, attributes, len(attributes), 0)
    try:
        for path, rights in rules:
            try:
                fd = os.open(path, os.O_PATH)
            except (FileNotFoundError, PermissionError):
                continue
            if not stat.S_ISDIR(os.fstat(fd).st_mode):
                rights &= _FILE_RIGHTS
            rule = struct.pack("=Qi", rights & handled, fd)
            call("syscall", _ADD_RULE, ruleset, _PATH_RULE, rule, 0)
            os.close(fd)
        for right, port in ports or ():
            call("syscall", _ADD_RULE, ruleset, _PORT_RULE, struct.pack("QQ", right, port), 0)
    except BaseException:
        os.close(ruleset)
        raise
    return ruleset
