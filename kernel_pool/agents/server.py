"""Builds the MCP server."""

import logging
from importlib.metadata import version

from mcp.server import MCPServer

from .. import plugins
from ..service.running import Service
from . import cell_tools, session_tools
from .toolbox import Toolbox

log = logging.getLogger("kernel_pool")

_INSTRUCTIONS = (
    "Runs Python, JavaScript or TypeScript (deno), bash and SQL (DuckDB) in sandboxes. Give "
    "code_execute a session name to keep variables and files between calls. Before a risky step, "
    "use atomic, code_checkpoint or code_fork. A Python cell that begins with %%sql or %%js runs "
    "in that language, and takes -i NAME and -o NAME to pass values."
)


def build(service: Service) -> MCPServer:
    server = MCPServer(
        "kpool", instructions=_INSTRUCTIONS, version=version("kernel-pool"), log_level=None
    )
    tools = Toolbox(server, service)
    cell_tools.register(tools)
    session_tools.register(tools)
    for name in sorted(plugins.names(plugins.MCP_TOOLS)):
        try:
            plugins.load(plugins.MCP_TOOLS, name, "MCP tool")(tools)
        except Exception as error:  # another package's fault must not cost the agent our tools
            log.warning("kpool: the MCP tools of %r are left out: %s", name, error)
    return server
