"""Loads what installed packages offer through entry points."""

import contextlib
import functools
import os
import re
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InvalidRequest, did_you_mean

if TYPE_CHECKING:
    from importlib.metadata import Distribution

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
    value, folder = offered[name]
    target, _, extras = value.replace(" ", "").rstrip("]").partition("[")
    module, _, member = target.partition(":")
    try:
        return functools.reduce(getattr, filter(None, member.split(".")), import_module(module))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and extras:
            from importlib.metadata import Distribution

            command = install_command(extras, Distribution.at(folder))
            remedy = f"needs {error.name}; install it: {command}"
        else:
            remedy = f"cannot be loaded ({type(error).__name__}: {error}); reinstall its package"
        raise InvalidRequest(f"the {noun} {name!r} {remedy}") from None


def _offered(group: str) -> dict[str, tuple[str, str]]:
    """Each one's value, and its distribution's folder. `importlib.metadata` would take longer over
    this than all the rest of `kpool --help`.
    """
    found: dict[str, tuple[str, str]] = {}
    section = re.compile(rf"^\[{re.escape(group)}\]\s*$(.*?)(?=^\[|\Z)", re.MULTILINE | re.DOTALL)
    for place in sys.path:
        with contextlib.suppress(OSError):
            for folder, text in _entry_files(place or ".", os.stat(place or ".").st_mtime_ns):
                lines = "".join(section.findall(text)) if group in text else ""
                for name, value in re.findall(r"(?m)^ *([^#=\s]+) *= *(.*\S)", lines):
                    found.setdefault(name, (value, folder))
    return found


@functools.lru_cache(64)
def _entry_files(place: str, changed: int) -> list[tuple[str, str]]:
    found = []
    for name in (e for e in sorted(os.listdir(place)) if e.endswith((".dist-info", ".egg-info"))):
        folder = os.path.join(place, name)
        with contextlib.suppress(OSError), open(f"{folder}/entry_points.txt", "rb") as file:
            found.append((folder, file.read().decode(errors="replace")))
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
