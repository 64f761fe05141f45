"""`kpool uninstall`."""

import argparse
import sys

from ..formats.terminal import one_line
from ..jupyter import specs
from .install import prefix_of
from .main import OK


def main(arguments: argparse.Namespace) -> int:
    """With no place named, it looks in the user's folder and in this environment."""
    named = prefix_of(arguments)
    prefixes = [named] if named else [None, sys.prefix]
    removed = [place for prefix in prefixes for place in specs.uninstall(arguments.name, prefix)]
    for place in removed:
        print(one_line(f"Removed {place}"))
    if not removed:
        places = " or ".join(str(specs.folder(prefix)) for prefix in prefixes)
        print(one_line(f"No such kernels are in {places}"))
    if others := [name for prefix in prefixes for name in specs.installed(prefix)]:
        print(one_line(f"Still installed: {', '.join(others)}"))
    return OK
