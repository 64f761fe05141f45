"""What the MCP tools are made with, ours and those that other packages add."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from ..errors import KernelPoolError
from ..pool import AsyncPool
from ..service.hosted import Hosted
from ..service.running import Service
from ..session import AsyncSession
from . import naming

Tool = TypeVar("Tool", bound=Callable[..., Awaitable[Any]])


class Toolbox:
    """An entry point of `kernel_pool.mcp_tools` is a function that is called with one of these."""

    def __init__(self, server: MCPServer, service: Service) -> None:
        self._server, self._service = server, service

    @property
    def pool(self) -> AsyncPool:
        """Its `policy` has the folders that the server was given."""
        return self._service.sessions.pool

    def tool(
        self,
        *,
        read_only: bool = False,
        destructive: bool = False,
        idempotent: bool = False,
        open_world: bool = False,
    ) -> Callable[[Tool], Tool]:
        """Offer an async function under its own name. The agent reads a `KernelPoolError`."""
        hints = ToolAnnotations(
            read_only_hint=read_only,
            destructive_hint=destructive,
            idempotent_hint=idempotent,
            open_world_hint=open_world,
        )

        def offer(function: Tool) -> Tool:
            @functools.wraps(function)
            async def told(*arguments: Any, **keywords: Any) -> Any:
                try:
                    return await function(*arguments, **keywords)
                except KernelPoolError as error:  # the SDK hides the text of other errors
                    raise ToolError(str(error)) from None

            about = " ".join((inspect.getdoc(function) or "").split())
            self._server.add_tool(
                told, description=about, annotations=hints, structured_output=False
            )
            return function

        return offer

    def session(self, context: Context, name: str) -> AsyncSession:
        """The calling client's open session of that name."""
        return self._find(context, name).use()

    def _find(self, context: Context, name: str) -> Hosted:
        return self._service.sessions.find(naming.full_name(name, naming.client_of(context)), name)
