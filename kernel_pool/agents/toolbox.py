"""What the MCP tools are made with, ours and those that other packages add."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import KernelPoolError, PoolBusy
from ..pool.pool import AsyncPool
from ..service.hosted import Hosted
from ..service.running import Service
from ..session.session import AsyncSession
from . import naming

if TYPE_CHECKING:  # `kernel_pool.sdk` offers this module also where mcp is not installed
    from mcp.server import MCPServer
    from mcp.server.mcpserver import Context

_FOR_A_TURN = 3  # seconds that a tool waits for a session's cells to end

Tool = TypeVar("Tool", bound=Callable[..., Awaitable[Any]])


class Toolbox:
    """An entry point of `kernel_pool.mcp_tools` is a function that is called with one of these."""

    def __init__(self, server: "MCPServer", service: Service) -> None:
        self._server, self._service = server, service

    @property
    def pool(self) -> AsyncPool:
        """Its `policy` has the folders that the server was given."""
        return self._service.sessions.pool

    @property
    def reaches_out(self) -> bool:
        """Whether code can reach a network."""
        policy = self.pool.policy
        return policy.network or bool(policy.allow_hosts) or policy.sandbox == "none"

    def tool(
        self,
        *,
        read_only: bool = False,
        destructive: bool = False,
        idempotent: bool = False,
        open_world: bool = False,
    ) -> Callable[[Tool], Tool]:
        """Offer an async function under its own name. The agent reads a `KernelPoolError`."""
        from mcp.server.mcpserver.exceptions import ToolError
        from mcp.types import ToolAnnotations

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
                    raise ToolError(naming.without_tags(str(error))) from None

            about = " ".join((inspect.getdoc(function) or "").split())
            self._server.add_tool(
                told, description=about, annotations=hints, structured_output=False
            )
            return function

        return offer

    def session(self, context: "Context", name: str) -> AsyncSession:
        """The calling client's open session of that name."""
        return self._find(context, name).use()

    async def idle_session(self, context: "Context", name: str) -> AsyncSession:
        """As `session`, but raise `PoolBusy` if a running cell does not end within seconds."""
        return await self._when_idle(self._find(context, name))

    def _find(self, context: "Context", name: str) -> Hosted:
        return self._service.sessions.find(naming.full_name(name, naming.client_of(context)))

    async def _when_idle(self, hosted: Hosted) -> AsyncSession:
        """A call that waited for a long cell would outlast its client's patience."""
        if hosted.jobs:
            await asyncio.wait([job.task for job in hosted.jobs], timeout=_FOR_A_TURN)
        if running := [job for job in hosted.jobs if not job.task.done()]:
            raise PoolBusy(
                "the session is running a cell; wait with code_read_output, or end it with "
                f'code_stop(handle="{running[0].id}")'
            )
        return hosted.use()
