"""`%%sql`, `%%js` and `%%ts` cells of a Python session, which run on companion kernels."""

import contextlib
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import CallFailed, InvalidRequest
from ..inside import protocol
from ..inside.exchange import Unfit
from ..inside.protocol import GetValues, Key, PythonFacts, SetValues
from ..kernels.languages import DENO, IPYKERNEL, PYTHON, SQL
from ..state.state import Slot
from . import atomic, values
from .values import Values

if TYPE_CHECKING:
    from .run import CellRun

_MAGIC = re.compile(r"\s*%%(sql|js|ts)(?=\s|$)([^\n]*)")
_OPTION = re.compile(r"\s*(-i|-o|--input|--output)(?:\s+|=)([^\s,-][^\s,]*(?:\s*,\s*[^\s,]+)*)")
_GONE = "gone"
_ABOUT_THE_INDEX = (
    "the index of {0} is not 0, 1, 2 and so on, so SQL has it as a column, and this cell compares "
    "whole rows. Name the columns to compare, or run `{0} = {0}.reset_index(drop=True)` to drop "
    "the index, or `{0} = {0}.reset_index()` to keep it."
)


@dataclass
class Passed:
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


@dataclass
class Uses:
    """What a cell does with the names of Python's variables."""

    needed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """The names that the cell could reach without spelling them, as through a function."""
    made: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    """The tables whose whole rows the cell compares."""


async def perform(cell: "CellRun", code: str) -> None:
    """Run a cell's code on the kernel that it is for."""
    python = Values(cell.context)
    magic = _MAGIC.match(code) if python.slot.language in (PYTHON, IPYKERNEL) else None
    try:
        look = await python.look(magic[1]) if magic else None
    except (CallFailed, Unfit) as error:
        await _fail(cell, error, None)
        return
    if magic is None or look is None or look.has_magic:
        await atomic.execute(cell, code)
        return
    companion = await cell.state.companion(SQL if magic[1] == "sql" else DENO)
    line = code.count("\n", 0, magic.start(1)) + 1
    async with atomic.undone_on_failure(cell, [python.slot, companion]):
        await cell.execute(f"# %%{magic[1]}")  # so that In[n] stays in step
        if cell.outcome.status == "ok":
            cell.count, cell.outcome.value = cell.log.cells[-1]["execution_count"], None
            body = "\n" * (line - 1) + code[magic.end() :]
            try:
                await _run(cell, companion, body, _parse(magic[1], magic[2]), look)
            except (InvalidRequest, CallFailed, Unfit) as error:
                await _fail(cell, error, line)


async def _run(cell: "CellRun", slot: Slot, body: str, passed: Passed, look: PythonFacts) -> None:
    python, companion = Values(cell.context), Values(cell.context, slot)
    for name in (*passed.inputs, *passed.outputs):
        for each in (python, companion):
            values.check_name(each.slot.language, name)
    await cell.state.ready(slot)  # replacing a dead kernel empties its memory
    shared = Shared(python, companion)
    made = await shared.before(body, passed, look.frames)
    await cell.execute(body, slot, {Key.KEEP_ROWS: bool(passed.outputs)})
    if cell.outcome.state_lost:
        cell.outcome.note(f"That is the {slot.language.name} kernel; Python's state is kept")
    elif cell.outcome.status == "ok":
        if passed.outputs:
            alone = len(passed.outputs) == 1
            wanted = GetValues(passed.outputs, look.rich, as_tables=True, alone=alone)
            await python.give(SetValues(passed.outputs), await companion.take(wanted))
        await shared.after(made, passed.outputs)


class Shared:
    """Keeps a companion's copies as current as the Python variables that they were made from.

    A copy that the companion has not changed is made again when Python's value has changed. One
    that it has changed or made itself is its own. If both have changed, neither is chosen.

    The companion knows what it has changed. What is known here is kept in its `memory`, and so
    forks, rolls back and restarts with it.
    """

    def __init__(self, python: Values, companion: Values) -> None:
        self._python, self._companion = python, companion
        self._is_sql = companion.slot.language is SQL
        self._memory = companion.slot.memory

    @property
    def _followed(self) -> frozenset[str]:
        """The names that some cell has passed with `-i`."""
        return self._memory.get("followed", frozenset())

    @property
    def _seen(self) -> dict[str, str]:
        """Each Python variable's digest when the companion last copied, returned or shadowed it."""
        return self._memory.get("seen", {})

    def _see(self, digests: dict[str, str]) -> None:
        self._memory["seen"] = self._seen | digests

    async def before(self, code: str, passed: Passed, frames: list[str]) -> dict[str, str]:
        """Update the companion's copies. Returns the digests of the names that the cell rebinds."""
        self._memory["followed"] = self._followed.union(passed.inputs)
        uses = await self._uses(code, passed, frames)
        returned = [name for name in passed.outputs if name in self._seen]  # never an old copy
        asked = [*dict.fromkeys((*passed.inputs, *uses.needed, *uses.kept, *uses.made, *returned))]
        digests, numbered = await self._digests(asked)
        if compared := [name for name in uses.compared if name in numbered]:
            raise InvalidRequest(_ABOUT_THE_INDEX.format(compared[0]))
        current = {
            name: digest
            for name in asked
            if name not in passed.inputs
            and (digest := self._digest_to_compare(name, digests, frames, uses)) is not None
        }
        await self._give([*passed.inputs, *await self._wanted(current, uses)], digests)
        return {name: digests[name] for name in uses.made if name in digests}

    async def _wanted(self, current: dict[str, str], uses: Uses) -> list[str]:
        """The names that need a new copy. The companion drops the old ones as it answers."""
        states, wanted = await self._states(current), []
        for name, digest in current.items():
            state, is_needed = states.get(name), name in uses.needed
            if digest == _GONE:
                continue
            if state == "own" and is_needed and digest != self._seen.get(name):
                raise InvalidRequest(self._conflict(name))
            if state == "missing" and (is_needed or name in uses.kept):
                wanted.append(name)
            elif state != "own" and name in uses.made:
                self._see({name: digest})  # even if the cell fails further down
        return wanted

    def _digest_to_compare(
        self, name: str, digests: dict[str, str], frames: list[str], uses: Uses
    ) -> str | None:
        """The digest to compare a companion's copy with, `_GONE` to drop it, or None to leave it.

        An automatic copy of a DataFrame goes with it. A copy passed by `-i` outlives a `del`.
        """
        if name not in self._followed:
            return digests.get(name, _GONE) if name in frames else _GONE
        return digests.get(name) if name in uses.needed else digests.get(name) or None

    async def after(self, made: dict[str, str], outputs: list[str]) -> None:
        names = [name for name in outputs if self._is_sql or name in self._followed]
        states = await self._states(dict.fromkeys(names, _GONE))  # Python's values are new
        own = [name for name in names if states.get(name) == "own"]
        self._see(made | (await self._digests(own))[0])

    async def _uses(self, code: str, passed: Passed, frames: list[str]) -> Uses:
        # The words only decide whether a problem stops this cell. Every copy is kept current.
        words = {*re.findall(r"[\w$]+", code), *passed.outputs}
        if not self._is_sql:
            followed = sorted(self._followed)
            return Uses([name for name in followed if name in words], followed)
        known = [*dict.fromkeys((*self._valid(frames), *sorted(self._followed), *self._seen))]
        if not known:
            return Uses()
        told = await self._companion.inquire(protocol.SurveySql(), protocol.SqlUses, {"code": code})
        reads, made, compared, variables = (_matching(names, known, frames) for names in told)
        kept = [name for name in variables if name not in made]
        return Uses([*reads, *(name for name in kept if name in words)], kept, made, compared)

    def _valid(self, names: list[str]) -> list[str]:
        valid = []
        for name in names:
            with contextlib.suppress(InvalidRequest):
                valid.append(values.check_name(self._python.slot.language, name))
        return valid

    async def _digests(self, names: list[str]) -> tuple[dict[str, str], list[str]]:
        if not names:
            return {}, []
        told = await self._python.inquire(protocol.DigestValues(names), protocol.Digests)
        return {name: told.digests[name] for name in names if name in told.digests}, told.numbered

    async def _states(self, current: dict[str, str]) -> dict[str, str]:
        if not current:
            return {}
        told = await self._companion.inquire(protocol.CompareCopies(current), protocol.CopyStates)
        return told.states

    async def _give(self, names: list[str], digests: dict[str, str]) -> None:
        if not names:
            return
        origins = {name: digests.get(name, "") for name in names}
        borrowed = [name for name in names if name not in self._followed]
        try:
            taken = await self._python.take(GetValues(names, await self._companion.readable()))
            await self._companion.give(SetValues(names, origins=origins, borrowed=borrowed), taken)
        except values.Absent:
            raise
        except Unfit as error:
            raise Unfit(f"cannot copy {', '.join(names[:5])} from Python: {error}") from None
        self._see(origins)

    def _conflict(self, name: str) -> str:
        theirs = "SQL" if self._is_sql else "JavaScript"
        qualified = f"write main.{name} or temp.{name}, wherever it is, or " * self._is_sql
        return (
            f"{theirs} has made or changed {name}, and Python's {name} has changed since. To "
            f"replace {theirs}'s with Python's, add -i {name}. To use {theirs}'s, {qualified}"
            f"run `del {name}` in Python."
        )


def _matching(told: list[str], known: list[str], frames: list[str]) -> list[str]:
    """The Python names for names in SQL, which ignores case. An exact match comes first."""
    found: dict[str, str] = {}
    for name in told:
        alike = [each for each in known if each.lower() == name.lower()]
        alike = [each for each in alike if each in frames] or alike
        alike = [name] if name in alike else alike
        if alike and (len(alike) > 1 or found.setdefault(name.lower(), alike[0]) != alike[0]):
            both = sorted({*alike, found.get(name.lower(), alike[0])})
            raise InvalidRequest(f"SQL cannot tell {both[0]} and {both[1]} apart; rename one")
    return [*found.values()]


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


async def _fail(cell: "CellRun", error: Exception, line: int | None) -> None:
    if isinstance(error, CallFailed):
        cell.outcome.state_lost = error.result.state_lost
        if error.result.status != "error":
            cell.outcome.fail(error.result.status, str(error))
            return
    await cell.fail("UsageError", str(error), line)
