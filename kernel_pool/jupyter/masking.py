"""Takes what a front end would show outside a cell's outputs past the `on_output` hooks."""

import contextlib
from typing import Any

from ..hooks import Cell
from ..kernels import outputs
from ..session.hook_chain import HookChain
from ..session.session import AsyncSession


def chain(session: AsyncSession) -> HookChain:
    """The session's hooks, for output that belongs to no running cell."""
    cell = Cell("", session.language, len(session._state.log.cells), session.id)
    return HookChain(session._hooks, cell, contextlib.nullcontext)


async def bundle(session: AsyncSession, data: Any) -> dict[str, Any]:
    """Data by MIME type, as in a help page."""
    try:
        raw = outputs.checked_output({"output_type": "display_data", "data": data})
    except ValueError:
        return {}
    return (await chain(session).on_output(raw) or {}).get("data", {})


async def text(session: AsyncSession, words: Any) -> str:
    return (await bundle(session, {"text/plain": words})).get("text/plain", "")
