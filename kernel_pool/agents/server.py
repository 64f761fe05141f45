"""Builds the MCP server, and serves it on the standard streams or as a route of the gateway."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import METHOD_NOT_FOUND
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import plugins
from ..service.service import Service
from ..tasks import in_thread
from . import CELL_TIMEOUT
from .toolbox import Toolbox, of_connection, owner_of
from .tools import register

log = logging.getLogger("kernel_pool")

_INSTRUCTIONS = (
    "Runs Python, JavaScript or TypeScript (deno), bash and SQL (DuckDB) in sandboxes. Give "
    "code_execute a session name to keep variables and files between calls. Before a risky step, "
    "use atomic, code_checkpoint or code_fork. A Python cell that begins with %%sql or %%js runs "
    "in that language, and takes -i NAME and -o NAME to pass values."
)

_MAX_CLIENTS = 1000


class _Strict(MCPServer):
    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        """Refuse a misspelt argument, and take null for "not given". The MCP SDK does neither."""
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
    tools = Toolbox(server, service, usual_timeout)
    register(tools)
    for name in sorted(plugins.names(plugins.MCP_TOOLS)):
        try:
            plugins.load(plugins.MCP_TOOLS, name, "MCP tool")(tools)
        except Exception as error:  # another package's fault must not cost the agent our tools
            log.warning("kpool: the MCP tools of %r are left out: %s", name, error)
    return server


async def serve_stdio(service: Service) -> None:
    """Serve one client on the standard streams, until it closes its end."""
    lowlevel = build(service)._lowlevel_server
    async with stdio_server(stdin=_lines()) as (reading, writing):
        await lowlevel.run(reading, writing, lowlevel.create_initialization_options())


def _lines() -> Any:
    """The lines of standard input. The MCP SDK's own reader cannot be cancelled at a signal."""
    source = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115  (a thread may be left reading it)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)  # no hook or child may take the client's messages

    async def lines() -> Any:
        pending = bytearray()
        while chunk := await in_thread(source.read, 1 << 20):
            pending += chunk
            if b"\n" in chunk:
                *whole, pending = pending.split(b"\n")
                for line in filter(bytearray.strip, whole):
                    yield line.decode(errors="replace")
        source.close()

    return lines()


@contextlib.asynccontextmanager
async def mounted(service: Service, max_request: int) -> AsyncIterator[ASGIApp]:
    built = build(service, CELL_TIMEOUT)
    built.streamable_http_app(
        max_request_body_size=max_request,
        session_idle_timeout=service.sessions.idle_timeout
        and 2 * service.sessions.idle_timeout + 60,
        max_sessions=_MAX_CLIENTS,
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )
    async with built.session_manager.run():
        yield _Route(service, built.session_manager.handle_request)


class _Route:
    """The gateway's `/mcp`. The gateway's guard has checked each request."""

    def __init__(self, service: Service, handle: ASGIApp) -> None:
        self._sessions, self._jobs, self._handle = service.sessions, service.jobs, handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        chosen = request.query_params.get("client")
        # The protocol of 2026 does not tell clients apart. On this answer a client falls back to
        # the handshake, which does.
        if request.headers.get("mcp-method") == "server/discover" and not chosen:
            error = {"code": METHOD_NOT_FOUND, "message": "initialize, or add ?client=NAME"}
            answer = {"jsonrpc": "2.0", "id": await _id_of(request), "error": error}
            await JSONResponse(answer, 404)(scope, receive, send)
            return
        await self._handle(scope, receive, send)
        if request.method == "DELETE" and (given := request.headers.get("mcp-session-id")):
            self._close_private(of_connection(given))

    def _close_private(self, client: str) -> None:
        self._jobs.abandon(owner_of(client))
        for each in self._sessions.all():
            is_kept = each.watched or each.live.pinned
            if (each.live.name or "").endswith(f"@{client}") and not is_kept:
                self._sessions.close(each)


async def _id_of(request: Request) -> object:
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        if isinstance(found := (await request.json()).get("id"), int | str):
            return found
    return None
