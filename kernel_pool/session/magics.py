"""`%checkpoint`, `%undo` and `%atomic`, on the first lines of a cell or on its last, and the way to
the hooks behind `%fix` and `%%ask`.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from ..errors import CannotFork, InvalidRequest
from ..hooks import Cell, Reject
from ..kernels import events
from ..tasks import in_thread
from . import branches, polyglot
from .cell_flow import CellFlow
from .checkpoints import Checkpoint, Checkpoints
from .engine import Engine
from .hook_chain import load_hooks

_ANY = re.compile(r"^[ \t]*%(checkpoint|undo|atomic)(?=\s|$)", re.MULTILINE)
_LINE = re.compile(r"%(checkpoint|undo|atomic)(\s[^#]*)?(#.*)?")
_NAME = re.compile(r"[^\W\d][\w.-]{0,63}")
_COMMENTS = {"python": "#", "bash": "#", "deno": "//", "sql": "--"}
_OF_A_HOOK = re.compile(r"\s*%(fix|%?ask)(?=\s|$)")


def hook_for(code: str) -> str | None:
    """The name of the hook that answers this cell's magic."""
    found = _OF_A_HOOK.match(code)
    return found and ("debug" if found[1] == "fix" else "ask")


async def with_hook(name: str, hooks: Sequence[Any]) -> list[Any]:
    """That hook first: the session's own if it has one, and else one that is loaded now."""
    own = [hook for hook in hooks if getattr(hook, "name", None) == name]
    try:
        first = own or await in_thread(load_hooks, name)
    except InvalidRequest as error:
        first = [_Missing(str(error))]
    return [*first, *(hook for hook in hooks if hook not in own)]


@dataclasses.dataclass
class _Missing:
    why: str

    async def before_cell(self, cell: Cell) -> Reject:
        return Reject(self.why)


class Magics:
    """Those of one session. They leave its notebook alone, which then runs again the same way."""

    def __init__(self, engine: Engine, checkpoints: Checkpoints) -> None:
        self._engine, self._checkpoints = engine, checkpoints
        self._atomic = self._replay = False

    async def perform(self, cell: CellFlow) -> None:
        """Run any cell of the session."""
        code = cell.chain.cell.code
        if "%" not in code or not _ANY.search(code):
            await self._run(cell, code)
            return
        comment = _COMMENTS.get(self._engine.language.dialect, "")
        first, rest, last = _split(code, comment)
        for number, line in first:
            if not await self._obey(cell, number, line):
                return
        # A cell of magics alone still has a number.
        await self._run(cell, rest if rest.strip() else comment and f"{comment} {first[0][1]}")
        error = cell.outcome.fields.get("error")
        if error and (stray := _ANY.search(rest)) and f"`%{stray[1]}` not found" in error.message:
            cell.outcome.note(f"%{stray[1]} works only at the top of a cell, or on its last line")
        if last and cell.outcome.fields["status"] == "ok":
            await self._obey(cell, *last)

    async def _run(self, cell: CellFlow, code: str) -> None:
        request = cell.request
        if self._atomic and not (request.silent or request.atomic):
            cell.request = dataclasses.replace(request, atomic=True, replay=self._replay)
            try:
                await polyglot.perform(self._engine, cell, code)
            except CannotFork as error:
                await cell.fail("UsageError", f"{_for_cells(error)}; or run %atomic off")
        else:
            await polyglot.perform(self._engine, cell, code)
        if cell.outcome.fields.get("state_lost") and (latest := self._checkpoints.latest):
            cell.outcome.note(f"%undo goes back to checkpoint {latest._name}")

    async def _obey(self, cell: CellFlow, number: int, line: str) -> bool:
        magic, *words = line[1:].partition("#")[0].split()
        replay = "--replay" in words
        word = " ".join(word for word in words if word != "--replay")
        try:
            if magic == "checkpoint":
                said = await self._checkpoint(cell, word, replay)
            elif magic == "undo":
                said = await self._undo(word)
            else:
                said = self._set_atomic(word, replay)
        except (InvalidRequest, CannotFork) as error:
            await cell.fail("UsageError", f"%{magic}: {_for_cells(error)}", number)
            return False
        if not cell.request.silent:
            output = {"output_type": "stream", "name": "stdout", "text": f"{said}\n"}
            await cell.emit(events.message_of(output))
        return True

    async def _checkpoint(self, cell: CellFlow, name: str, replay: bool) -> str:
        if name and not _NAME.fullmatch(name):
            raise InvalidRequest(f"{name[:80]!r} cannot name a checkpoint; use one word, or none")
        made = await self._checkpoints.add(self._engine, cell.transcript, replay, name)
        said = f"Checkpoint {made._name} is saved; %undo goes back to it."
        return _with_missing(said, "It does not hold", made)

    async def _undo(self, name: str) -> str:
        await self._checkpoints.roll_back(self._engine, found := self._checkpoints.find(name))
        said = f"The variables are as they were at checkpoint {found._name}. Files are not."
        return _with_missing(said, "These did not survive", found)

    def _set_atomic(self, word: str, replay: bool) -> str:
        if word not in ("on", "off", ""):
            raise InvalidRequest(f"it cannot use {word[:80]!r}; write on or off")
        if word == "on":
            branches.check([self._engine], replay)
        if word:
            self._atomic, self._replay = word == "on", replay
        if self._atomic:
            return "Atomic cells are on: one that fails leaves the variables as they were."
        return "Atomic cells are off."


def _split(code: str, comment: str) -> tuple[list[tuple[int, str]], str, tuple[int, str] | None]:
    """The magics at the top and at the end, with their line numbers, and the code between."""
    lines, first, last = code.split("\n"), [], None
    for index, line in enumerate(map(str.strip, lines)):
        if _LINE.fullmatch(line):
            first.append((index + 1, line))
            lines[index] = ""
        elif line and not (comment and line.startswith(comment)):
            break
    rest = "\n".join(lines)
    above, _, line = rest.rstrip().rpartition("\n")
    if _LINE.fullmatch(line) and not rest.lstrip().startswith("%%"):
        rest, last = above, (above.count("\n") + 2, line)
    return first, rest, last


def _for_cells(error: Exception) -> str:
    return str(error).replace("pass replay=True", "add --replay")


def _with_missing(said: str, lead: str, checkpoint: Checkpoint) -> str:
    missing = ", ".join(checkpoint.left_behind)
    return f"{said} {lead}: {missing}." if missing else said
