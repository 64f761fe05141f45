"""The built-in MCP tools: for cells, for the state of a session, and for its files."""

import base64
import contextlib
import functools
import json
import time
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Context
from mcp.types import (
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    TextContent,
    TextResourceContents,
)
from pydantic import Field, ValidationError

from ..errors import InvalidRequest
from ..formats import notebook_file
from ..formats.output_text import image_kind
from ..formats.text_file import encoding_of, read_text
from ..kernels.languages import BUILT_IN, IPYKERNEL
from ..policy import Policy
from ..pool.pool import check_same
from ..service.refusals import Forbidden
from ..service.service import Job
from ..service.sessions import Hosted, add_packages
from ..session.control import Control
from ..session.run import Request, check_cell
from ..session.session import AsyncSession
from ..state.checkpoints import Checkpoint
from ..workdir.transfer import FileInfo
from . import notebooks
from .reports import MAX_IMAGE, Reader
from .toolbox import MAX_TEXT, SHARED, Name, Toolbox, client_of, full_name, owner_of, short_name

WAIT = 30

# The SDK reads text as JSON unless its type is plainly `str`, so "" stands for "not given".
Handle = Annotated[str, Field(description="From the answer of code_execute.")]
Wait = Annotated[float, Field(ge=0, description=f"Seconds to wait for its end, up to {WAIT}.")]
_SESSION = (
    "A name. Variables and files last between calls that give the same one. It is private to you "
    f"unless it begins with '{SHARED}'. Without it, nothing is kept."
)

MAX_FILE = 32 << 20
_MAX_NOTEBOOK = 200_000

FilePath = Annotated[str, Field(description="Absolute, or from the session's working folder.")]


def register(tools: Toolbox) -> None:
    _for_cells(tools)
    _for_state(tools)
    _for_files(tools)


def _for_cells(tools: Toolbox) -> None:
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
        await add_packages(sessions, hosted, asked)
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
        name = full_name(session, client_of(context)) if session else None
        hosted = await session_for(name, language or None, packages)
        limit = tools._time_limit(hosted, timeout)
        request = Request(limit, stdin, None, atomic=atomic)
        job = jobs.start(hosted, code, request, once=name is None, owner=_owner(context))
        return await _first_news(job, wait)

    @tools.tool(destructive=True, open_world=reaches_out)
    async def code_run_notebook(
        context: Context,
        session: Annotated[str, Field(description="A name. Give the same one each time.")],
        path: Annotated[
            str, Field(description="An .ipynb or jupytext file in the session's working folder.")
        ],
        until: Annotated[str, Field(description="The last cell's number, id or tag.")] = "",
        parameters: Annotated[
            dict[str, Any], Field(description="Values for the cell tagged `parameters`.")
        ] = {},  # noqa: B006
        output: Annotated[str, Field(description="Where to save it with its outputs.")] = "",
        language: Annotated[str, Field(description="If the session is new. Default: python.")] = "",
        wait: Wait = WAIT,
    ) -> CallToolResult:
        """Run a notebook, and get the result of a clean run from the top. After you edit it or its
        data, call this again: only the cells from the first affected one on are run, and their
        outputs returned. It replaces the session's variables, which code_execute can then inspect.
        """
        hosted = await sessions.open(language or None, full_name(session, client_of(context)))
        await tools._when_idle(hosted)
        call = notebooks.Call(path, until or None, parameters, output)
        work = functools.partial(call.run, hosted.live, tools._time_limit(hosted, None))
        return await _first_news(jobs.begin(hosted, work, once=False, owner=_owner(context)), wait)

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


async def _first_news(job: Job, wait: float) -> CallToolResult:
    job.reader = reader = Reader(job)
    try:
        await job.wait(min(wait, WAIT))
    except BaseException:  # the call was cancelled, so nobody will get the handle
        job.stop()
        raise
    return reader.news()


def _owner(context: Context) -> str:
    return owner_of(client_of(context))


def _for_state(tools: Toolbox) -> None:
    sessions = tools._service.sessions
    reaches_out = tools.reaches_out  # by a replay, which runs the session's cells again

    @tools.tool(read_only=True, idempotent=True)
    async def code_list_sessions(context: Context) -> str:
        """Your open sessions, and the shared ones."""
        client, found = client_of(context), []
        for each in sessions.all():
            if name := short_name(each.live.name, client):
                found.append({"session": name, "language": each.live.language, "busy": each.busy})
        return json.dumps(found)

    tools._method(AsyncSession.checkpoint, _say_saved, destructive=True)
    tools._method(AsyncSession.rollback, _say_restored, destructive=True, open_world=reaches_out)
    if sessions.pool._registry.undo:
        tools._method(AsyncSession.undo, lambda done, **_: done.message, destructive=True)
    tools._method(AsyncSession.fork, _say_forked, destructive=True, open_world=reaches_out)

    @tools.tool(destructive=True, idempotent=True)
    async def code_close(context: Context, session: Name) -> str:
        """End a session. Its variables and its private files are lost."""
        await sessions.close(tools._find(context, session))
        return f"The session {session!r} is closed."


def _for_files(tools: Toolbox) -> None:
    sessions = tools._service.sessions

    @tools.tool(destructive=True, idempotent=True)
    async def code_write_file(
        context: Context,
        session: Name,
        path: FilePath,
        content: str,
        encoding: Literal["text", "base64"] = "text",
        language: Annotated[str, Field(description="If the session is new. Default: python.")] = "",
    ) -> str:
        """Put a file in a session, opening the session if need be."""
        try:
            data = (
                content.encode(errors="replace")
                if encoding == "text"
                else base64.b64decode("".join(content.split()), validate=True)
            )
        except ValueError:
            raise InvalidRequest(
                "content is not base64; correct it, or use encoding=text"
            ) from None
        name = full_name(session, client_of(context))
        live = await tools._when_idle(await sessions.open(language or None, name))
        return f"Wrote {len(data):,} bytes to {await live.upload(data, path)}."

    @tools.tool(read_only=True, idempotent=True)
    async def code_read_file(
        context: Context,
        session: Name,
        path: FilePath,
        offset: Annotated[int, Field(ge=0, description="The character to begin at.")] = 0,
    ) -> CallToolResult:
        """Read a file of a session: as text, as an image, or else as base64."""
        control = Control(await tools.idle_session(context, session))
        data = await control.download(path, MAX_FILE, "read it with code_execute")
        if (mime := image_kind(data)) and len(encoded := base64.b64encode(data)) <= MAX_IMAGE:
            image = ImageContent(type="image", data=encoded.decode(), mime_type=mime)
            return CallToolResult(content=[image])
        text, notes = _as_text(data)
        if (left := len(text) - offset - MAX_TEXT) > 0:
            notes.append(f"[{left:,} more characters: call again with offset={offset + MAX_TEXT}]")
        parts = [text[offset : offset + MAX_TEXT] or "[nothing]", *notes]
        return CallToolResult(content=[TextContent(type="text", text=part) for part in parts])

    @tools.tool(read_only=True, idempotent=True)
    async def code_list_files(
        context: Context,
        session: Name,
        path: FilePath = ".",
        offset: Annotated[int, Field(ge=0, description="The entry to begin at.")] = 0,
    ) -> str:
        """List a folder of a session, with each file's bytes and its time in UTC."""
        found = await (await tools.idle_session(context, session)).list_files(path)
        lines, size = [], 0
        for entry in found[offset:]:
            if (size := size + len(line := _listed(entry)) + 1) > MAX_TEXT and lines:
                end = offset + len(lines)
                lines.append(f"[{len(found) - end:,} more: call again with offset={end}]")
                break
            lines.append(line)
        return "\n".join(lines) or "[nothing]"

    tools._method(
        AsyncSession.remove, lambda _, path: f"Removed {path}.", destructive=True, idempotent=True
    )

    @tools.tool(destructive=True, idempotent=True)
    async def code_export_notebook(
        context: Context,
        session: Name,
        path: Annotated[str, Field(description="Save it in the working folder instead.")] = "",
    ) -> CallToolResult:
        """A session's cells with their outputs, as a Jupyter notebook."""
        live = tools.session(context, session)
        notebook = await live.to_notebook()
        data, count = notebook_file.serialize(notebook), len(notebook["cells"])
        if path:
            await tools.idle_session(context, session)
            said = f"Saved {count} cells as {await live.upload(data, path)}."
            return CallToolResult(content=[TextContent(type="text", text=said)])
        if len(data) > _MAX_NOTEBOOK:
            raise InvalidRequest(f"the notebook has {len(data):,} bytes; give a path to save it at")
        uri, mime = f"kpool://sessions/{live.id}.ipynb", "application/x-ipynb+json"
        resource = TextResourceContents(uri=uri, mime_type=mime, text=data.decode())
        return CallToolResult(content=[EmbeddedResource(type="resource", resource=resource)])


def _listed(entry: FileInfo) -> str:
    """One line. A name that could pass for more is quoted."""
    name, target = (e if e.isprintable() else ascii(e) for e in (entry.name, entry.target or ""))
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(min(max(entry.modified, 0), 1e11)))
    ending = {"folder": "/", "link": f" -> {target}", "other": " (special)"}.get(entry.kind, "")
    return f"{entry.size:>12} {when} {name}{ending}"


def _as_text(data: bytes) -> tuple[str, list[str]]:
    # Without its mark, UTF-16 cannot be told from binary data.
    if encoding_of(data) in ("utf-8", "utf-8-sig", "utf-16"):
        with contextlib.suppress(UnicodeError):
            if "\0" not in (text := read_text(data, keep_ends=True)):
                return text, []
    return base64.b64encode(data).decode(), [f"[{len(data):,} bytes that are not UTF-8, as base64]"]


def _say_saved(made: Checkpoint, **_: object) -> str:
    return f"Checkpoint {made.number} is saved.{_without(made.left_behind)}"


def _say_restored(_: None, checkpoint: Checkpoint) -> str:
    return f"It is back at checkpoint {checkpoint.number}.{_without(checkpoint.left_behind)}"


def _say_forked(made: Hosted, **_: object) -> str:
    fork, origin = made.live, made.live.parent and made.live.parent.name
    return f"The session {fork.name!r} is a copy of {origin!r}.{_without(fork.left_behind)}"


def _without(left_behind: tuple[str, ...]) -> str:
    return f" These are not carried over: {', '.join(left_behind)}." if left_behind else ""
