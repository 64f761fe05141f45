"""What a `kpool` command from another package needs: flags, settings, input and output.

Each name loads on first use, since `kpool --help` imports the module of every command.
"""

from typing import TYPE_CHECKING

from ..lazy import exports as _exports

if TYPE_CHECKING:
    from ..cli.console import print_json, print_outcome, print_output, print_text, read_code
    from ..cli.flags import add_monitoring_flags, add_policy_flags
    from ..project.settings import Settings, load_settings

__all__ = [
    "Settings",
    "add_monitoring_flags",
    "add_policy_flags",
    "load_settings",
    "print_json",
    "print_outcome",
    "print_output",
    "print_text",
    "read_code",
]

_HOMES = {
    "..cli.console": "print_json print_outcome print_output print_text read_code",
    "..cli.flags": "add_monitoring_flags add_policy_flags",
    "..project.settings": "Settings load_settings",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _exports(__name__, _HOMES)
