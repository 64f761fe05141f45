"""The tools for a session's state and its files."""

import base64
import contextlib
import json
from typing import Annotated, Literal

from mcp.server.mcpserver import Context
from mcp.types import (
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    TextContent,
    TextResourceContents,
)
from pydantic import Field

from ..errors import InvalidRequest
from ..formats import notebook_file
from ..formats.text_file import encoding_of, read_text
from ..service.rendering import image_kind
from ..workdir import transfer
from . import naming
from .reports import MAX_IMAGE, MAX_TEXT
from .toolbox import Toolbox

MAX_FILE = 32 << 20
_MAX_NOTEBOOK = 200_000

Name = Annotated[str, Field(description="The name that was given to code_execute.")]
FilePath = Annotated[str, Field(description="Relative to the session's working folder.")]
Replay = Annotated[
    bool, Field(description="For deno, which cannot be copied: run its cells again instead.")
]


def register(tools: Toolbox) -> None:
    _for_state(tools)
    _for_files(tools)


def _for_state(tools: Toolbox) -> None:
    sessions = tools._service.sessions
    reaches_out = tools.reaches_out  # by a replay, which runs the session's cells again

    @tools.tool(read_only=True, idempotent=True)
    async def code_list_sessions(context: Context) -> str:
        """Your open sessions, and the shared ones."""
        client, found = naming.client_of(context), []
        for each in sessions.all():
            if name := naming.short_name(each.live.name, client):
                found.append({"session": name, "language": each.live.language, "busy": each.busy})
        return json.dumps(found)

    @tools.tool(destructive=True)
    async def code_checkpoint(context: Context, session: Name, replay: Replay = False) -> str:
        """Keep a session's variables, but not its files, for code_rollback. Past 16 checkpoints,
        the one least recently used is dropped.
        """
        live = await tools.idle_session(context, session)
        made = await live.checkpoint(replay=replay)
        return f"Checkpoint {made.number} is saved.{_without(made.left_behind)}"

    @tools.tool(destructive=True, open_world=reaches_out)
    async def code_rollback(
        context: Context,
        session: Name,
        checkpoint: Annotated[int | None, Field(description="Default: the latest.")] = None,
    ) -> str:
        """Put a session's variables back as they were at a checkpoint, even after a crash."""
        live = await tools.idle_session(context, session)
        await live.rollback(found := live._context.checkpoints.find(checkpoint))
        return f"It is back at checkpoint {found.number}.{_without(found.left_behind)}"

    @tools.tool(destructive=True, open_world=reaches_out)
    async def code_fork(
        context: Context,
        session: Name,
        name: Annotated[str, Field(description="For the new session.")],
        read_only: Annotated[bool, Field(description="It cannot change files.")] = False,
        replay: Replay = False,
    ) -> str:
        """Copy a session with its variables, to try something apart. The two share their files,
        which a replay may change again.
        """
        parent, new = (
            tools._find(context, session),
            naming.full_name(name, naming.client_of(context)),
        )
        await tools._when_idle(parent)
        made = await sessions.fork(parent, new, read_only=read_only, replay=replay)
        return f"The session {name!r} is a copy of {session!r}.{_without(made.live.left_behind)}"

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
        """Put a file in a session's working folder, opening the session if need be."""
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
        name = naming.full_name(session, naming.client_of(context))
        live = await tools._when_idle(await sessions.open(language or None, name))
        return f"Wrote {len(data):,} bytes to {await live.upload(data, path)}."

    @tools.tool(read_only=True, idempotent=True)
    async def code_read_file(
        context: Context,
        session: Name,
        path: FilePath,
        offset: Annotated[int, Field(ge=0, description="The character to begin at.")] = 0,
    ) -> CallToolResult:
        """Read a file of a session's working folder: as text, as an image, or else as base64."""
        live = await tools.idle_session(context, session)
        async with live._turn():
            kernel = await live._state.ready()
            data = await transfer.download(kernel, path, MAX_FILE, "read it with code_execute")
        if (mime := image_kind(data)) and len(encoded := base64.b64encode(data)) <= MAX_IMAGE:
            image = ImageContent(type="image", data=encoded.decode(), mime_type=mime)
            return CallToolResult(content=[image])
        text, notes = _as_text(data)
        if (left := len(text) - offset - MAX_TEXT) > 0:
            notes.append(f"[{left:,} more characters: call again with offset={offset + MAX_TEXT}]")
        parts = [text[offset : offset + MAX_TEXT] or "[nothing]", *notes]
        return CallToolResult(content=[TextContent(type="text", text=part) for part in parts])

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


def _as_text(data: bytes) -> tuple[str, list[str]]:
    # Without its mark, UTF-16 cannot be told from binary data.
    if encoding_of(data) in ("utf-8", "utf-8-sig", "utf-16"):
        with contextlib.suppress(UnicodeError):
            if "\0" not in (text := read_text(data, keep_ends=True)):
                return text, []
    return base64.b64encode(data).decode(), [f"[{len(data):,} bytes that are not UTF-8, as base64]"]


def _without(left_behind: tuple[str, ...]) -> str:
    return f" These are not carried over: {', '.join(left_behind)}." if left_behind else ""
