"""`kpool mcp`."""

import argparse

from .. import plugins
from ..agents import CELL_TIMEOUT
from ..errors import InvalidRequest
from . import servers
from .main import OK


def main(arguments: argparse.Namespace) -> int:
    plugins.require_extra("mcp", "`kpool mcp`", "mcp")
    if arguments.port is not None:
        plugins.require_extra("gateway", "`kpool mcp --port`", *servers.GATEWAY_MODULES)
    elif arguments.token is not None or arguments.origin:
        raise InvalidRequest("--token and --origin are for the gateway; add --port")
    servers.run(arguments, arguments.port, timeout=CELL_TIMEOUT, over_stdio=True)
    return OK
