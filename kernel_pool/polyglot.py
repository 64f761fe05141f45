"""`%%sql`, `%%js` and `%%ts` cells of a Python session, which run on companion kernels."""

import re
from dataclasses import dataclass, field

from . import atomic, values
from .cell_flow import CellFlow
from .engine import Engine
from .errors import CallFailed, InvalidRequest
from .inside.exchange import Unfit
from .kernels.languages import DENO, IPYKERNEL, PYTHON, SQL

_MAGIC = re.compile(r"\s*%%(sql|js|ts)(?=\s|$)([^\n]*)")
_OPTION = re.compile(r"\s*(-i|-o|--input|--output)(?:\s+|=)([^\s,-][^\s,]*(?:\s*,\s*[^\s,]+)*)")


@dataclass
class Passed:
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


async def perform(engine: Engine, cell: CellFlow, code: str) -> None:
    """Run the code of any cell of a session, on the kernel that it is for."""
    magic = _MAGIC.match(code) if engine.language in (PYTHON, IPYKERNEL) else None
    try:
        rich, is_theirs = await values.look(engine, magic[1]) if magic else ([], True)
    except (CallFailed, Unfit) as error:
        await _fail(cell, error, None)
        return
    if magic is None or is_theirs:
        await atomic.run(cell, [engine], lambda: engine.execute(cell, code))
        return
    companion = await engine.companion(SQL if magic[1] == "sql" else DENO)
    line = code.count("\n", 0, magic.start(1)) + 1

    async def work() -> None:
        await engine.execute(cell, f"# %%{magic[1]}")  # so that In[n] stays in step
        if cell.outcome.fields["status"] == "ok":
            cell.count = cell.transcript.cells[-1]["execution_count"]
            cell.outcome.fields.pop("value", None)
            body = "\n" * (line - 1) + code[magic.end() :]
            try:
                await _run(engine, companion, cell, body, _parse(magic[1], magic[2]), rich)
            except (InvalidRequest, CallFailed, Unfit) as error:
                await _fail(cell, error, line)

    await atomic.run(cell, [engine, companion], work)


async def _run(
    engine: Engine, companion: Engine, cell: CellFlow, body: str, passed: Passed, rich: list[str]
) -> None:
    for name in (*passed.inputs, *passed.outputs):
        for each in (engine, companion):
            values.check_name(each, name)
    if passed.inputs:
        taken = await values.take(engine, passed.inputs, await values.readable_by(companion))
        await values.give(companion, passed.inputs, taken)
    await companion.execute(cell, body, kpool_keep=bool(passed.outputs))
    engine.times, engine.denied = companion.times, engine.denied | companion.denied
    if cell.outcome.fields.get("state_lost"):
        cell.outcome.note(f"That is the {companion.language.name} kernel; Python's state is kept")
    elif passed.outputs and cell.outcome.fields["status"] == "ok":
        alone = len(passed.outputs) == 1
        taken = await values.take(companion, passed.outputs, rich, as_tables=True, alone=alone)
        await values.give(engine, passed.outputs, taken)


def _parse(magic: str, line: str) -> Passed:
    passed, position = Passed(), 0
    while found := _OPTION.match(line, position):
        names = passed.inputs if found[1].lstrip("-")[0] == "i" else passed.outputs
        names += [name for part in found[2].split(",") if (name := part.strip()) not in names]
        position = found.end()
    if rest := line[position:].strip():
        remedy = "; for another %%sql, load its extension first" if magic == "sql" else ""
        raise InvalidRequest(
            f"%%{magic} takes only -i NAME and -o NAME, and the code goes below it, so it cannot "
            f"use {rest[:60]!r}{remedy}"
        )
    return passed


async def _fail(cell: CellFlow, error: Exception, line: int | None) -> None:
    if isinstance(error, CallFailed):
        cell.outcome.fields["state_lost"] = error.result.state_lost
        if error.result.status != "error":
            cell.outcome.fail(error.result.status, str(error))
            return
    await cell.fail("UsageError", str(error), line)
