"""The MCP server as a route of the gateway, whose guard has checked the request."""

import contextlib
from collections.abc import AsyncIterator

from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import METHOD_NOT_FOUND
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..service.running import Service
from . import CELL_TIMEOUT, naming, server

_MAX_CLIENTS = 1000


@contextlib.asynccontextmanager
async def mounted(service: Service, max_request: int) -> AsyncIterator[ASGIApp]:
    built = server.build(service, CELL_TIMEOUT)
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
            self._close_private(naming.of_connection(given))

    def _close_private(self, client: str) -> None:
        self._jobs.abandon(naming.owner_of(client))
        for each in self._sessions.all():
            is_kept = each.watched or each.live.pinned
            if (each.live.name or "").endswith(f"@{client}") and not is_kept:
                self._sessions.close(each)


async def _id_of(request: Request) -> object:
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        if isinstance(found := (await request.json()).get("id"), int | str):
            return found
    return None
