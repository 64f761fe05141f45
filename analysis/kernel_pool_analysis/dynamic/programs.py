"""The host's side of `inside/program.py`."""

from typing import Any

from kernel_pool import AsyncSession, Result, sdk
from kernel_pool.runner.probes import NoAnswer, tell

from . import probe
from .probe import Trace
from .subject import Show

_MODULES = (*probe.TRACING, "testing", "program")
_UNSAVED = "the program ended before it could save them"


async def run_program(
    session: AsyncSession, code: str, order: dict[str, Any], stdin: str | None, show: Show | None
) -> tuple[Result, Trace | NoAnswer]:
    """It is one cell, with a cell's limits. Hooks and the audit see `code`, a script's source."""
    await probe.install(session, ("program",), "Program(shell)")
    modules = [*map(probe.text_of, _MODULES)]

    async def launcher(lent: AsyncSession, source: str) -> str:
        whole = {**order, "modules": modules, "source": source}
        await tell(lent, f"{probe.PROBE}.order = {whole!r}")
        return f"{probe.PROBE}.run()"

    result = await sdk.run_through(session, code, launcher, stdin=stdin, on_output=show)
    if result.status == "rejected" or result.state_lost:
        return result, NoAnswer("its kernel was killed" if result.state_lost else "it did not run")
    try:
        trace = await probe.trace(session)
    except NoAnswer as error:
        return _as_it_ended(result, Trace()), error
    return _as_it_ended(result, trace), NoAnswer(_UNSAVED) if trace.units is None else trace


def _as_it_ended(result: Result, trace: Trace) -> Result:
    """The kernel knows only of the line of ours that started the program."""
    line = trace.error and trace.error.line
    changes: dict[str, Any] = {
        "error": result.error and result.error.model_copy(update={"line": line}),
        "message": result.message.removesuffix(". Its state is kept"),
    }
    if result.status == "error" and (status := trace.status):
        changes["exit_code"] = status if status > 0 else 128 - status
        if status < 0:
            changes |= {"status": "crashed", "error": None}
            changes["message"] = f"the program was ended by signal {-status}"
    return result.model_copy(update=changes)
