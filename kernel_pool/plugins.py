"""Loads what installed packages offer through entry points."""

import contextlib
import functools
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from .errors import InvalidRequest, did_you_mean

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint

COMMANDS = "kernel_pool.commands"
HOOKS = "kernel_pool.hooks"
MAGICS = "kernel_pool.magics"
SANDBOXES = "kernel_pool.sandboxes"
MCP_TOOLS = "kernel_pool.mcp_tools"


def names(group: str) -> set[str]:
    """The names of the entry points that installed packages offer in this group."""
    return set(_offered(group))


def load(group: str, name: str, noun: str) -> Any:
    """Import what an entry point names, or raise InvalidRequest, which calls it a `noun`.

    An entry point written `module:name [extra]` needs that extra of its distribution.
    """
    offered = _offered(group)
    if name not in offered:
        known = ", ".join(sorted(offered)) or "none"
        raise InvalidRequest(
            f"unknown {noun} {name!r}{did_you_mean(name, offered)}; "
            f"install the package that has it (installed {noun}s: {known})"
        )
    point = offered[name]
    try:
        return point.load()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and point.extras and point.dist:
            command = install_command(",".join(point.extras), point.dist)
            remedy = f"needs {error.name}; install it: {command}"
        else:
            remedy = f"cannot be loaded ({type(error).__name__}: {error}); reinstall its package"
        raise InvalidRequest(f"the {noun} {name!r} {remedy}") from None


def load_all(group: str, noun: str) -> dict[str, Any]:
    """Import each entry point of a group, in the order of their names.

    One that cannot be loaded has the InvalidRequest that says why, which calls it a `noun`.
    """
    found = {}
    for name in sorted(names(group)):
        try:
            found[name] = load(group, name, noun)
        except InvalidRequest as error:
            found[name] = error
    return found


def installed_stamp() -> str:
    """A text that changes when a package is installed or removed, or `sys.path` is changed."""
    stamps = []
    for folder in sys.path:
        with contextlib.suppress(OSError):
            stamps.append((folder, os.stat(folder or ".").st_mtime_ns))
    return repr(stamps)


def _offered(group: str) -> dict[str, "EntryPoint"]:
    return _entry_points(installed_stamp()).get(group, {})


@functools.lru_cache(1)
def _entry_points(stamp: str) -> dict[str, dict[str, "EntryPoint"]]:
    """The entry points of all packages, by group and name. They are read once for each stamp."""
    from importlib.metadata import distributions

    found: dict[str, dict[str, EntryPoint]] = {}
    for distribution in distributions():
        with contextlib.suppress(OSError, ValueError, TypeError):  # one damaged file hides no other
            for point in distribution.entry_points:
                found.setdefault(point.group, {}).setdefault(point.name, point)
    return found


def install_command(extra: str, distribution: "str | Distribution" = "kernel-pool") -> str:
    """The pip command that adds an extra, from wherever its distribution was installed."""
    import json
    import shlex
    from importlib.metadata import Distribution

    if isinstance(distribution, str):
        distribution = Distribution.from_name(distribution)
    requirement = f"{distribution.name}[{extra}]"
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin:
        system = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
        requirement += f" @ {system}{origin['url']}"
    return f"pip install {shlex.quote(requirement)}"


def require_extra(extra: str, what: str, *modules: str, distribution: str = "kernel-pool") -> None:
    """Raise InvalidRequest if `what` lacks one of these modules, and say how to add the extra."""
    from importlib.util import find_spec

    for module in (name for name in modules if find_spec(name) is None):
        command = install_command(extra, distribution)
        raise InvalidRequest(f"{what} needs {module}; install it: {command}")


def command_for_own_extra(module: str) -> str | None:
    """The command for the extra of kernel-pool that brings this module, if one does."""
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        ours = distribution("kernel-pool")
    except PackageNotFoundError:
        return None
    for requirement in ours.requires or ():
        if found := re.match(rf"{re.escape(module)}(?![\w.-]).*extra == .(\w+)", requirement):
            return install_command(found[1], ours)
    return None
