"""Loads what installed packages offer through entry points."""

import json
import re
import shlex
from typing import TYPE_CHECKING, Any

from .errors import InvalidRequest, did_you_mean

if TYPE_CHECKING:
    from importlib.metadata import Distribution

COMMANDS = "kernel_pool.commands"
HOOKS = "kernel_pool.hooks"
SANDBOXES = "kernel_pool.sandboxes"
MCP_TOOLS = "kernel_pool.mcp_tools"


def names(group: str) -> set[str]:
    from importlib.metadata import entry_points

    return entry_points(group=group).names


def load(group: str, name: str, noun: str) -> Any:
    """An entry point written `module:name [extra]` needs that extra of its distribution."""
    from importlib.metadata import entry_points

    offered = entry_points(group=group)
    if name not in offered.names:
        known = ", ".join(sorted(offered.names)) or "none"
        raise InvalidRequest(
            f"unknown {noun} {name!r}{did_you_mean(name, offered.names)}; "
            f"install the package that has it (installed {noun}s: {known})"
        )
    entry = offered[name]
    try:
        return entry.load()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and entry.extras and entry.dist:
            remedy = f"needs {error.name}; install it: {install_command(entry.dist, entry.extras)}"
        else:
            remedy = f"cannot be loaded ({type(error).__name__}: {error}); reinstall its package"
        raise InvalidRequest(f"the {noun} {name!r} {remedy}") from None


def install_command(distribution: "Distribution", extras: list[str]) -> str:
    """The command that adds extras, from wherever the distribution itself was installed."""
    requirement = f"{distribution.name}[{','.join(extras)}]"
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin:
        system = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
        requirement += f" @ {system}{origin['url']}"
    return f"pip install {shlex.quote(requirement)}"


def require_extra(extra: str, what: str, *modules: str) -> None:
    from importlib.metadata import distribution
    from importlib.util import find_spec

    for module in (name for name in modules if find_spec(name) is None):
        command = install_command(distribution("kernel-pool"), [extra])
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
            return install_command(ours, [found[1]])
    return None
