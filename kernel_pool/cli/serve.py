"""`kpool serve`."""

import argparse

from .. import plugins
from . import servers
from .main import OK

DEFAULT_PORT = 8877


def main(arguments: argparse.Namespace) -> int:
    plugins.require_extra("gateway", "`kpool serve`", *servers.GATEWAY_MODULES)
    port = DEFAULT_PORT if arguments.port is None else arguments.port
    servers.run(arguments, port, timeout=None, over_stdio=False)
    return OK
