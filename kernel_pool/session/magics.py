"""The magics that kpool answers on the host, whatever the kernel's language.

`BUILT_IN` lists those that act on the state. `%%sql`, `%%js` and `%%ts` are in `polyglot.py`. Other
packages add theirs, such as `%fix`, by naming a hook in the entry-point group `kernel_pool.magics`.
"""

import contextlib
import dataclasses
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import plugins
from ..errors import CallFailed, CannotFork, InvalidRequest
from ..hooks import Cell, Reject
from ..inside.exchange import Unfit
from ..kernels.languages import IPYKERNEL, PYTHON
from ..state import replay as replaying
from ..state.checkpoints import Checkpoint
from ..tasks import in_thread
from . import polyglot
from .hook_chain import load_hooks
from .values import Values

if TYPE_CHECKING:
    from .run import CellRun, Context

_NAME = re.compile(r"[^\W\d][\w.-]{0,63}")
_COMMENTS = {"python": "#", "bash": "#", "deno": "//", "sql": "--"}
_LEADING = re.compile(r"\s*%%?(\w+)(?=\s|$)")


@dataclasses.dataclass(frozen=True)
class AtomicCells:
    replay: bool


async def _checkpoint(context: "Context", name: str, replay: bool) -> str:
    if name and not _NAME.fullmatch(name):
        raise InvalidRequest(f"{name[:80]!r} cannot name a checkpoint; use one word, or none")
    made = await context.checkpoints.add(context.state, replay, name)
    said = f"Checkpoint {made._name} is saved; %undo goes back to it."
    return _with_missing(said, "It does not hold", made)


async def _undo(context: "Context", name: str, replay: bool) -> str:
    """Roll back to a checkpoint. The log stays, so that the session's notebook replays the same."""
    if not context.checkpoints.latest:
        raise InvalidRequest("there is no checkpoint to go back to; run %checkpoint first")
    found = context.checkpoints.find(name)
    await context.checkpoints.roll_back(context.state, found, keep_log=True)
    said = f"The variables are as they were at checkpoint {found._name}. Project files are not."
    return _with_missing(said, "These did not survive", found)


async def _atomic(context: "Context", word: str, replay: bool) -> str:
    if word == "on":
        replaying.check([context.state.main], replay)
        context.atomic_cells = AtomicCells(replay)
    elif word == "off":
        context.atomic_cells = None
    elif word:
        raise InvalidRequest(f"unknown argument {word[:80]!r}; write on or off")
    if context.atomic_cells:
        return "Atomic cells are on: one that fails leaves the variables as they were."
    return "Atomic cells are off."


BUILT_IN: dict[str, Callable[["Context", str, bool], Awaitable[str]]] = {
    "checkpoint": _checkpoint,
    "undo": _undo,
    "atomic": _atomic,
}
"""Each function takes its line's argument and whether it had `--replay`, and returns a message."""

_ANY = re.compile(rf"^[ \t]*%({'|'.join(BUILT_IN)})(?=\s|$)", re.MULTILINE)
_LINE = re.compile(rf"%({'|'.join(BUILT_IN)})(\s[^#]*)?(#.*)?")


def answered_by_a_hook(code: str) -> str | None:
    """The name of the magic that the code begins with, if a package has a hook for it."""
    found = _LEADING.match(code)
    return found[1] if found and found[1] in plugins.names(plugins.MAGICS) else None


async def with_answering_hook(
    context: "Context", code: str, hooks: Sequence[Any]
) -> tuple[str | None, Sequence[Any]]:
    """The cell's magic if a hook answers it, and the hooks for the cell.

    That hook comes first, so that the others see the code that it may put in the magic's place.
    It is the session's own if it has one of that class.
    """
    if not (magic := answered_by_a_hook(code)) or await _is_the_users(context, magic):
        return None, hooks
    try:
        kind = await in_thread(plugins.load, plugins.MAGICS, magic, "magic")
        first = [hook for hook in hooks if isinstance(hook, kind)] or load_hooks([kind])
    except InvalidRequest as error:
        first = [_Missing(str(error))]
    return magic, [*first, *(hook for hook in hooks if hook not in first)]


async def _is_the_users(context: "Context", magic: str) -> bool:
    """Whether the user has loaded an IPython magic of the same name, which then comes first."""
    if context.state.main.language in (PYTHON, IPYKERNEL):
        with contextlib.suppress(CallFailed, Unfit):
            return (await Values(context).look(magic)).has_magic
    return False


@dataclasses.dataclass
class _Missing:
    why: str

    async def before_cell(self, cell: Cell) -> Reject:
        return Reject(self.why)


async def perform(cell: "CellRun") -> None:
    """Run a cell that may have built-in magics on its first lines or on its last."""
    if not _ANY.search(cell.code):
        await _run(cell, cell.code)
        return
    comment = _COMMENTS.get(cell.state.main.language.dialect, "")
    first, rest, last = _split(cell.code, comment)
    for number, line in first:
        if not await _obey(cell, number, line):
            return
    # A cell of magics alone still has a number.
    await _run(cell, rest if rest.strip() else comment and f"{comment} {first[0][1]}")
    error = cell.outcome.error
    if error and (stray := _ANY.search(rest)) and f"`%{stray[1]}` not found" in error.message:
        cell.outcome.note(f"%{stray[1]} works only at the top of a cell, or on its last line")
    if last and cell.outcome.status == "ok":
        await _obey(cell, *last)


async def _run(cell: "CellRun", code: str) -> None:
    request, every_cell = cell.request, cell.context.atomic_cells
    if not (every_cell and cell.logged) or request.atomic:
        await polyglot.perform(cell, code)
        return
    cell.request = dataclasses.replace(request, atomic=True, replay=every_cell.replay)
    try:
        await polyglot.perform(cell, code)
    except CannotFork as error:
        await cell.fail("UsageError", f"{_for_cells(error)}; or run %atomic off")


async def _obey(cell: "CellRun", number: int, line: str) -> bool:
    """Run one magic's line. Returns whether it succeeded."""
    magic, *words = line[1:].partition("#")[0].split()
    argument = " ".join(word for word in words if word != "--replay")
    try:
        said = await BUILT_IN[magic](cell.context, argument, "--replay" in words)
    except (InvalidRequest, CannotFork) as error:
        await cell.fail("UsageError", f"%{magic}: {_for_cells(error)}", number)
        return False
    if not cell.request.silent:
        await cell.show({"output_type": "stream", "name": "stdout", "text": f"{said}\n"})
    return True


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
