"""Builds the MCP server."""

import logging
from importlib.metadata import version
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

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


class _Strict(MCPServer):
    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        """The SDK ignores a misspelt argument, and refuses the null that models send for none."""
        for tool in (each for each in await self.list_tools() if each.name == name):
            known = tool.input_schema.get("properties", {})
            for key in (key for key in arguments if key not in known):
                raise ToolError(
                    f"{name} has no argument {key!r:.80}; use {', '.join(known) or 'none'}"
                )
        given = {key: value for key, value in arguments.items() if value is not None}
        return await super().call_tool(name, given, context)


def build(service: Service, usual_timeout: float | None = None) -> MCPServer:
    server = _Strict(
        "kpool", instructions=_INSTRUCTIONS, version=version("kernel-pool"), log_level=None
    )
    tools = Toolbox(server, service)
    cell_tools.register(tools, usual_timeout)
    session_tools.register(tools)
    for name in sorted(plugins.names(plugins.MCP_TOOLS)):
        try:
            plugins.load(plugins.MCP_TOOLS, name, "MCP tool")(tools)
        except Exception as error:  # another package's fault must not cost the agent our tools
            log.warning("kpool: the MCP tools of %r are left out: %s", name, error)
    return server
