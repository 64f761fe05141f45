"""What a `kpool` command from another package needs: flags, settings, input and output.

Anything slow loads on first use, since `kpool --help` imports the module of every command.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cli import flags
from ..lazy import exports

if TYPE_CHECKING:
    from ..cli.console import print_outcome, print_output, print_text, read_code
    from .project import Place

__all__ = [
    "add_pool_flags",
    "pool_options",
    "print_outcome",
    "print_output",
    "print_text",
    "read_code",
]

_HOMES = {"..cli.console": "print_outcome print_output print_text read_code"}

if not TYPE_CHECKING:
    __getattr__, __dir__ = exports(__name__, _HOMES)


def add_pool_flags(
    parser: argparse.ArgumentParser,
    *,
    project: bool = False,
    writes: bool = True,
    verbose: bool = False,
    audit: bool = False,
) -> None:
    """Add the policy flags, which `pool_options` reads, to a command.

    `project` adds `--read-only`, and `writes=False` leaves out `--write`. `verbose` adds
    `--verbose`, and `audit` adds both that and `--audit`.
    """
    if verbose or audit:
        flags.add_monitoring_flags(parser, audit)
    flags.add_policy_flags(parser, project, writes)


def pool_options(
    arguments: argparse.Namespace,
    place: "Place | None" = None,
    *,
    width: int | None = None,
    **defaults: Any,
) -> dict[str, Any]:
    """The `policy`, `hooks` and `audit` for a `Pool`, from a command's flags and the settings.

    The project is that of `place`, or else of the current folder. With a `width`, the limits start
    from `default_policy(width)`. The flags and the settings override those, and the `defaults` for
    fields of `Policy`. A command that has `--read-only` gets `place` granted, as `kpool run` does.
    """
    from ..project import projects, settings

    root = place.root if place else settings.find_project(Path.cwd())
    chosen = settings.load_settings(arguments, root)
    defaults = (projects.defaults_for(width) if width else {}) | defaults
    if place and "read_only" in arguments:
        policy = projects.policy_for(place.folder, root, chosen, defaults, arguments.read_only)
    else:
        policy = chosen.policy(**defaults)
    return {"policy": policy, "hooks": chosen.hooks, "audit": getattr(arguments, "audit", None)}
