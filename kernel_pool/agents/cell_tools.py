"""The tools that run code."""

import json
from typing import Annotated

from mcp.server.mcpserver import Context
from mcp.types import CallToolResult
from pydantic import Field, ValidationError

from ..errors import InvalidRequest
from ..kernels.languages import BUILT_IN, IPYKERNEL
from ..policy import Policy
from ..pool.pool import check_same
from ..service import adding
from ..service.hosted import Hosted
from ..service.jobs import Job
from ..service.refusals import Forbidden
from ..session.run import Request, check_cell
from . import naming
from .reports import Reader
from .toolbox import Toolbox

WAIT = 30

# The SDK reads text as JSON unless its type is plainly `str`, so "" stands for "not given".
Handle = Annotated[str, Field(description="From the answer of code_execute.")]
Wait = Annotated[float, Field(ge=0, description=f"Seconds to wait for its end, up to {WAIT}.")]
_SESSION = (
    "A name. Variables and files last between calls that give the same one. It is private to you "
    f"unless it begins with '{naming.SHARED}'. Without it, nothing is kept."
)


def register(tools: Toolbox, usual_timeout: float | None) -> None:
    """`usual_timeout` is for a cell that has none of its own or of its session."""
    sessions, jobs = tools._service.sessions, tools._service.jobs
    policy = sessions.pool.policy
    reaches_out = tools.reaches_out

    def find(context: Context, handle: str) -> Job:
        return jobs.find(_owner(context), handle)

    async def session_for(name: str | None, language: str | None, packages: list[str]) -> Hosted:
        if not packages:
            return await sessions.open(language, name)
        if not sessions.allow_packages:
            raise Forbidden("this server adds no packages; its owner can use --allow-packages")
        hosted = sessions.get(name) if name else None
        have = hosted.live.policy.packages if hosted else policy.packages
        try:
            asked = Policy(packages=tuple(dict.fromkeys([*have, *packages])))
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InvalidRequest(f"packages: {problem}") from None
        if hosted is None:
            return await sessions.open(language, name, asked)
        check_same(hosted.live, language, None)
        await adding.add_packages(sessions, hosted, asked)
        return hosted

    @tools.tool(destructive=True, open_world=reaches_out or sessions.allow_packages)
    async def code_execute(
        context: Context,
        code: str,
        language: Annotated[
            str, Field(description="python, deno, bash or sql. Default: the session's, or python.")
        ] = "",
        session: Annotated[str, Field(description=_SESSION)] = "",
        stdin: Annotated[str, Field(description="All that the code can read as input.")] = "",
        atomic: Annotated[bool, Field(description="If it fails, put the variables back.")] = False,
        packages: Annotated[
            list[str], Field(description="To install first, if the server allows that.")
        ] = [],  # noqa: B006
        timeout: Annotated[
            float | None, Field(gt=0, description="Seconds, after which it is stopped.")
        ] = None,
        wait: Wait = WAIT,
    ) -> CallToolResult:
        """Run code in a sandbox, as a notebook's cell. It returns what was printed, the last
        expression, and plots as images. Long output is cut, and says how to read the rest. A cell
        that is still running after `wait` seconds goes on, and returns a handle.
        """
        check_cell(code, stdin)
        name = naming.full_name(session, naming.client_of(context)) if session else None
        hosted = await session_for(name, language or None, packages)
        limit = timeout or hosted.live.policy.timeout or usual_timeout
        request = Request(limit, stdin, None, atomic=atomic)
        job = jobs.start(hosted, code, request, once=name is None, owner=_owner(context))
        job.reader = reader = Reader(job)
        try:
            await job.wait(min(wait, WAIT))
        except BaseException:  # the call was cancelled, so nobody will get the handle
            job.stop()
            raise
        return reader.news()

    @tools.tool(read_only=True)
    async def code_read_output(
        context: Context,
        handle: Handle,
        offset: Annotated[
            int | None, Field(ge=0, description="Read from this character on, without waiting.")
        ] = None,
        wait: Wait = WAIT,
    ) -> CallToolResult:
        """Wait for a running cell and get its new output, or read output that was left out."""
        job = find(context, handle)
        if offset is not None:
            return job.reader.part(offset)
        await job.wait(min(wait, WAIT))
        return job.reader.news()

    @tools.tool(destructive=True, idempotent=True)
    async def code_stop(context: Context, handle: Handle) -> CallToolResult:
        """Stop a running cell. The session keeps its state, unless the cell has to be killed."""
        job = find(context, handle)
        job.stop()
        await job.wait(WAIT)
        return job.reader.news().model_copy(update={"is_error": False})

    @tools.tool(read_only=True, idempotent=True)
    async def code_list_languages() -> str:
        """The languages that code_execute runs, and what the code can reach."""
        offered = (each for each in BUILT_IN if each is not IPYKERNEL)
        about = {
            "languages": [
                {"name": each.name, "aliases": each.aliases, "description": each.description}
                for each in offered
            ],
            "network": policy.network or [*policy.allow_hosts] or reaches_out,
            "working_folder": str(policy.workdir or "private to each session"),
            "readable": [*map(str, policy.read)],
            "writable": [*map(str, policy.write)],
            "memory_mb": policy.memory_mb,
            "timeout": policy.timeout,
            "may_add_packages": sessions.allow_packages,
        }
        return json.dumps(about)


def _owner(context: Context) -> str:
    return naming.owner_of(naming.client_of(context))
