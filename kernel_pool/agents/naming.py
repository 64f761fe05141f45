"""Whose call it is, and so which session a name means."""

import hashlib
import re
from typing import TYPE_CHECKING

from ..errors import InvalidRequest
from ..service.names import CONNECTION

if TYPE_CHECKING:
    from mcp.server.mcpserver import Context

SHARED = "shared:"
_NAME = re.compile(rf"({SHARED})?[\w.-]{{1,64}}")


def client_of(context: "Context") -> str | None:
    """A tag for the caller. None if the protocol has not told one client from another."""
    request = context.request_context.request
    if request is None:
        return "stdio"
    if chosen := request.query_params.get("client"):
        return tag(f"chosen {chosen}")
    given = request.headers.get("mcp-session-id")
    return of_connection(given) if given else None


def of_connection(mcp_session: str) -> str:
    return CONNECTION + tag(mcp_session)


def tag(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:12]


def full_name(name: str, client: str | None) -> str:
    """The server's name for it. No client can spell another's, as it may not write `@`."""
    if not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name[:80]!r} cannot name a session; use up to 64 letters, digits, '_', '.' and '-'"
        )
    if name.startswith(SHARED):
        return name
    if client is None:
        raise InvalidRequest(
            "this connection has no identity, so it can have no private session; "
            f"add ?client=NAME to the server's address, or use {SHARED}{name}"
        )
    return f"{name}@{client}"


def short_name(name: str | None, client: str | None) -> str | None:
    """As this client knows it. None if it is not for this client to know."""
    if name and name.startswith(SHARED) and _NAME.fullmatch(name):
        return name
    short, _, owner = (name or "").rpartition("@")
    return short if short and owner == client else None


def without_tags(message: str) -> str:
    """A message of the server, with names as the client spells them."""
    return re.sub(rf"@(stdio|({CONNECTION})?[0-9a-f]{{12}})'", "'", message)


def owner_of(client: str | None) -> str:
    """Of its cells' handles."""
    return f"mcp {client}"
