"""Takes what a front end would show outside a cell's outputs past the `on_output` hooks."""

import contextlib
from typing import Any

from ..hook_chain import HookChain
from ..hooks import Cell
from ..kernels import events
from ..result import Output
from ..session import AsyncSession


async def output(session: AsyncSession, raw: Output) -> Output | None:
    """None if a required hook has broken."""
    cell = Cell("", session.language, len(session._transcript.cells), session.id)
    chain = HookChain(session._hooks, cell, contextlib.nullcontext)
    passed = await chain.on_output(raw)
    if passed and passed["output_type"] == "stream":  # nothing says that more will come
        held = "".join(each.get("text", "") for each in await chain.flush_output())
        return {**passed, "text": passed["text"] + held}
    return passed


async def bundle(session: AsyncSession, data: Any) -> dict[str, Any]:
    """Data by MIME type, as in a help page."""
    try:
        raw = events.checked_output({"output_type": "display_data", "data": data})
    except ValueError:
        return {}
    return (await output(session, raw) or {}).get("data", {})


async def text(session: AsyncSession, words: Any) -> str:
    return (await bundle(session, {"text/plain": words})).get("text/plain", "")
