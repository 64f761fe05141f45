"""The MCP tool `code_debug`."""

import time
from typing import TYPE_CHECKING, Annotated

from mcp.server.mcpserver import Context
from pydantic import Field

from kernel_pool import InvalidRequest, sdk
from kernel_pool.sdk import check_cell, require_extra

if TYPE_CHECKING:
    from kernel_pool.sdk import Toolbox

    from .debugging.results import Repair

_MAX_TEXT = 16_000


def register(tools: "Toolbox") -> None:
    # It asks no model: the agent is one.
    @tools.tool(read_only=not tools.reaches_out, open_world=tools.reaches_out)
    async def code_debug(
        context: Context,
        code: Annotated[str, Field(description="Default: the session's last failed cell.")] = "",
        language: Annotated[str, Field(description="python, deno, bash or sql.")] = "",
        session: Annotated[str, Field(description="Try the code on forks of this session.")] = "",
        tests: Annotated[str, Field(description="Assertions or tests to run after it.")] = "",
        traceback: Annotated[str, Field(description="An error to explain, with no run.")] = "",
        budget: Annotated[float, Field(gt=0, le=300, description="Seconds to search.")] = 25,
    ) -> str:
        """Find out why code fails: the error, its line, the values there and the likely cause. It
        also looks for a small repair, runs that to verify it, and returns it as a diff. With tests
        it finds faults of logic too. It changes no session and no file.
        """
        require_extra("extensions", "code_debug", "ruff", "radon", "regex")
        from .debugging import api, cells, programs
        from .verifier import Verifier, dialect_of

        check_cell(code)
        if traceback:
            return str(api.diagnose(traceback, code))
        if not session:
            if not code.strip():
                raise InvalidRequest("give the code, a traceback, or a session whose cell failed")
            job = programs.Job(Verifier(tools.pool), budget, None, None, time.monotonic())
            dialect = dialect_of(language or "python")
            return _as_text(await programs.debug_text(job, code, dialect, tests or None), tools)
        live, result = await tools.idle_session(context, session), None
        if not code.strip():
            if (failure := sdk.Details(live).last_failure) is None:
                raise InvalidRequest("no cell of that session has failed; give the code")
            code, result = failure
        if tests:
            code, result = f"{code.rstrip()}\n{tests}", None
        return _as_text((await cells.debug_cell(live, code, result, budget, None)).repair, tools)


def _as_text(repair: "Repair", tools: "Toolbox") -> str:
    from kernel_pool.sdk import mask, secrets_of

    text = mask(str(repair), secrets_of(tools.pool))
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}\n[cut here]"
