"""`Toolbox`, which adds MCP tools, and the names that keep each client's sessions private."""

import asyncio
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import Field

from ..errors import InvalidRequest, KernelPoolError, PoolBusy
from ..pool.pool import AsyncPool
from ..service.methods import Method
from ..service.names import CONNECTION
from ..service.service import Service
from ..service.sessions import Hosted
from ..session.session import AsyncSession

if TYPE_CHECKING:
    from mcp.server import MCPServer
    from mcp.server.mcpserver import Context


_FOR_A_TURN = 3  # seconds that a tool waits for a session's cells to end

Tool = TypeVar("Tool", bound=Callable[..., Awaitable[Any]])

Name = Annotated[str, Field(description="The name that was given to code_execute.")]

MAX_TEXT = 8000  # characters in an answer
SHARED = "shared:"
_NAME = re.compile(rf"({SHARED})?[\w.-]{{1,64}}")


class Toolbox:
    """An entry point of `kernel_pool.mcp_tools` is a function that is called with one of these."""

    def __init__(self, server: "MCPServer", service: Service, usual_timeout: float | None) -> None:
        """`usual_timeout` is for a cell that has no time limit of its own or of its session."""
        self._server, self._service, self._usual_timeout = server, service, usual_timeout

    @property
    def pool(self) -> AsyncPool:
        """The server's pool. Its `policy` has the folders that the server was given."""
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
                    raise ToolError(without_tags(str(error))) from None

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

    def _method(
        self, function: Callable[..., Any], say: Callable[..., str] | None = None, **hints: bool
    ) -> None:
        """Offer a method of `AsyncSession` as `code_NAME`. `service/methods.py` says how.

        `say(result, **arguments)` words the answer, which is otherwise the result as JSON. The
        `hints` are those of `tool`.
        """
        method = Method(function)

        async def tool(context: "Context", session: str, **fields: Any) -> str:
            hosted = self._find(context, session)
            if method.opens_session:
                fields["name"] = full_name(fields["name"], client_of(context))
            if "timeout" in fields:
                fields["timeout"] = self._time_limit(hosted, fields["timeout"])
            live = await self._when_idle(hosted)
            given = await method.receive(live, fields, lambda name: self.session(context, name))
            result = await self._service.sessions.call(hosted, method, given)
            if say:
                return without_tags(say(result, **given.arguments))
            if method.answer_type is None:
                return "Done."
            text = json.dumps(await method.answer(result, given.arguments, ()))
            return text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}\n[cut here]"

        signature = _tool_signature(method)
        tool.__name__, tool.__doc__ = f"code_{method.name}", method.about
        tool.__annotations__ = {
            name: each.annotation for name, each in signature.parameters.items()
        }
        setattr(tool, "__signature__", signature)  # noqa: B010
        self.tool(**hints)(tool)

    def _time_limit(self, hosted: Hosted, timeout: float | None) -> float | None:
        return timeout or hosted.live.policy.timeout or self._usual_timeout

    def _find(self, context: "Context", name: str) -> Hosted:
        return self._service.sessions.find(full_name(name, client_of(context)))

    async def _when_idle(self, hosted: Hosted) -> AsyncSession:
        """Wait briefly for the session's cells to end and return it, or raise PoolBusy."""
        if hosted.jobs:
            await asyncio.wait([job.task for job in hosted.jobs], timeout=_FOR_A_TURN)
        if running := [job for job in hosted.jobs if not job.task.done()]:
            raise PoolBusy(
                "the session is running a cell; wait with code_read_output, or end it with "
                f'code_stop(handle="{running[0].id}")'
            )
        return hosted.use()


def _tool_signature(method: Method) -> inspect.Signature:
    """The parameters from which the MCP SDK makes the schema of a method's tool."""
    from mcp.server.mcpserver import Context

    taking = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    taken = [taking("context", annotation=Context), taking("session", annotation=Name)]
    for each in method.arguments:
        default, about = each.default, each.about
        if method.opens_session and each.name == "name":  # an agent finds a session only by name
            default, about = inspect.Parameter.empty, "For the new session."
        # The MCP SDK reads text as JSON unless its type is plainly `str`.
        json_type = str if each.json_type == str | None else each.json_type
        annotation = Annotated[json_type, Field(description=about)]
        taken.append(taking(each.name, annotation=annotation, default=default))
    return inspect.Signature(taken)


def client_of(context: "Context") -> str | None:
    """A tag for the calling client. None if the protocol does not tell clients apart."""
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
    """The server's name for a client's session. `name` has no `@`, so it is never another's."""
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
    """A session's name as this client spells it. None if the session is another client's."""
    if name and name.startswith(SHARED) and _NAME.fullmatch(name):
        return name
    short, _, owner = (name or "").rpartition("@")
    return short if short and owner == client else None


def without_tags(message: str) -> str:
    """A message of the server, with names as the client spells them."""
    return re.sub(rf"@(stdio|({CONNECTION})?[0-9a-f]{{12}})'", "'", message)


def owner_of(client: str | None) -> str:
    """The owner under which the handles of this client's cells are kept."""
    return f"mcp {client}"
