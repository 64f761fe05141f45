"""The magics that kpool answers on the host, whatever the kernel's language.

`BUILT_IN` lists those that act on the state. `%%sql`, `%%js` and `%%ts` are in `polyglot.py`. Other
packages add theirs, such as `%fix`, by naming a hook in the entry-point group `kernel_pool.magics`.
"""

import contextlib
import dataclasses
import inspect
import re
import runpy
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import plugins
from ..errors import CallFailed, CannotFork, InvalidRequest
from ..hooks import Cell, Reject
from ..inside.exchange import Unfit
from ..kernels.languages import IPYKERNEL, PYTHON
from ..sandboxes.grants import INSIDE
from ..state import replay as replaying
from ..state.undo import MAX_UNDO
from ..tasks import in_thread
from . import polyglot, undoing
from .hook_chain import load_hooks
from .values import Values

if TYPE_CHECKING:
    from .run import CellRun, Context

_NAME = re.compile(r"[^\W\d][\w.-]{0,63}")
_COMMENTS = {"python": "#", "bash": "#", "deno": "//", "sql": "--"}
_LEADING = re.compile(r"\s*%%?(\w+)(?=\s|$)")
_ASKS_FOR_HELP = re.compile(r"\s*(?:\?\??%%?(\w+)|%%?(\w+)\?\??)\s*")
_NO_IDS = (
    "Rewinding stays off: it knows a cell by its id, and this client sends none. JupyterLab, "
    "Notebook 7 and VS Code do. Here, run %undo before you run a cell again."
)


@dataclasses.dataclass(frozen=True)
class AtomicCells:
    replay: bool


async def _checkpoint(cell: "CellRun", name: str, replay: bool) -> str:
    context = cell.context
    if name and not _NAME.fullmatch(name):
        raise InvalidRequest(f"{name[:80]!r} cannot name a checkpoint; use one word, or none")
    made = await context.checkpoints.add(context.state, replay, name)
    context.undo.is_on |= context.as_notebook  # to tell whether a count of cells leads to it
    context.undo.note_checkpoint(made)
    said = f"Checkpoint {made._name} is saved; %undo {made._key} goes back to it."
    missing = ", ".join(made.left_behind)
    return f"{said} It does not hold: {missing}." if missing else said


async def _checkpoints(cell: "CellRun", option: str, replay: bool) -> str:
    history = cell.context.undo
    if not option:
        return await undoing.table(cell.context)
    found = re.fullmatch(r"--keep[ =]([0-9]{1,2})", option)
    if not found or int(found[1]) > MAX_UNDO:
        raise InvalidRequest(f"cannot use {option[:80]!r}; write --keep N, from 0 to {MAX_UNDO}")
    if cell.context.as_notebook:
        return "A notebook's run keeps only the states that %checkpoint saves."
    history.rewinds &= int(found[1]) > 0
    history.keep(int(found[1]))
    return f"%undo can go back {history.limit} cells." if history.limit else "%undo is off."


async def _undo(cell: "CellRun", word: str, replay: bool) -> str:
    """The log stays, so that the session's notebook runs again the same way."""
    context = cell.context
    counts_cells = context.undo.is_on or context.as_notebook
    if counts_cells and re.fullmatch(r"(-?[0-9]{1,9})?", word):
        if (count := int(word or 1)) < 1:
            raise InvalidRequest(f"cannot go back {word} cells; write a number from 1 up")
        if not cell.logged:
            raise InvalidRequest("code that runs outside a cell cannot undo cells; use a cell")
        undone = await undoing.undo(context, count, keep_log=True)
        cell.step = None
        return undone.message
    if counts_cells and not context.checkpoints.latest:
        raise InvalidRequest(
            f"{word[:80]!r} is not a number of cells, and the session has no checkpoint; "
            "write %undo, or a count such as %undo 3"
        )
    if not context.checkpoints.latest:
        raise InvalidRequest("there is no checkpoint to go back to; run %checkpoint first")
    found = context.checkpoints.find(word)
    said = f"The variables are as they were at checkpoint {found._name}. Project files are not."
    return "\n".join([said, *await undoing.roll_back(context, found, cell)])


async def _rewind(cell: "CellRun", word: str, replay: bool) -> str:
    history = cell.context.undo
    if word not in ("on", "off", ""):
        raise InvalidRequest(f"unknown argument {word[:80]!r}; write on or off")
    if word == "on":
        if cell.context.as_notebook:
            return "Each cell of this run runs once, so there is nothing to rewind."
        if not cell.id:
            return _NO_IDS
        if not cell.state.can_fork:
            raise InvalidRequest("this session cannot be forked; restart it to run cells afresh")
        if not history.limit:
            raise InvalidRequest("no states are being kept; run %checkpoints --keep 10 first")
    history.rewinds = word == "on" if word else history.rewinds
    if history.rewinds:
        return (
            "Rewinding is on: a cell that is run again starts from the state before its last run."
        )
    return "Rewinding is off."


async def _atomic(cell: "CellRun", word: str, replay: bool) -> str:
    context = cell.context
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


BUILT_IN: dict[str, Callable[["CellRun", str, bool], Awaitable[str]]] = {
    "checkpoint": _checkpoint,
    "checkpoints": _checkpoints,
    "undo": _undo,
    "rewind": _rewind,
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


def names() -> list[str]:
    """The magics that every language has, as they are typed."""
    return [f"%{name}" for name in sorted({*BUILT_IN, *plugins.names(plugins.MAGICS)})]


async def prepare_undo(cell: "CellRun") -> bool:
    """Save the state before a cell, and rewind if that is on. Returns whether the cell may run.

    A cell of built-in magics alone is no step to undo, nor is one that asks for a magic's help.
    """
    history = cell.context.undo
    if not cell.logged:
        if not cell.request.internal and len(cell.context.running) == 1:
            history.note_change("code that ran outside a cell")
        return True
    if deleted := cell.deleted_ids:
        history.note_deleted({each for each in deleted if isinstance(each, str)})
    has_magic = "%" in cell.code
    if has_magic and _ASKS_FOR_HELP.fullmatch(cell.code):
        return True
    first, rest, _ = _split(cell.code, _comment(cell)) if has_magic else ([], "", None)
    leading = [_words(line) for _, line in first]
    if leading and (not _has_code(rest, _comment(cell)) or any(w[0] == "undo" for w in leading)):
        return True
    switches = (
        words[1:] == ["on"] for words in leading[::-1] if words[0] == "rewind" and words[1:]
    )
    try:
        await undoing.begin_step(cell, rewind=next(switches, history.rewinds))
    except (InvalidRequest, CannotFork) as error:
        await cell.fail("UsageError", f"%rewind: {error}")
        return False
    return True


async def perform(cell: "CellRun") -> None:
    """Run a cell that may have built-in magics on its first lines or on its last."""
    if await _answer_for_help(cell):
        return
    if not _ANY.search(cell.code):
        await _run(cell, cell.code)
        return
    comment = _comment(cell)
    first, rest, last = _split(cell.code, comment)
    for number, line in first:
        if not await _obey(cell, number, line):
            return
    if _has_code(rest, comment):
        await undoing.begin_step(cell)
        cell.context.undo.note_code(cell.step)
    # A cell of magics alone still has a number.
    await _run(cell, rest if rest.strip() else comment and f"{comment} {first[0][1]}")
    if last and cell.outcome.status == "ok":
        await _obey(cell, *last)


async def _answer_for_help(cell: "CellRun") -> bool:
    """Answer `%name?` where IPython cannot: for a package's magic, and in other languages."""
    name = (asked := _ASKS_FOR_HELP.fullmatch(cell.code)) and (asked[1] or asked[2])
    if name in BUILT_IN and cell.state.main.language not in (PYTHON, IPYKERNEL):
        # Its package imports what only Linux has.
        texts = runpy.run_path(str(INSIDE / "kernels" / "own_magics.py"))["HELP"]
        await cell.say(texts[f"%{name}"])
        return True
    if not name or name not in plugins.names(plugins.MAGICS):
        return False
    if await _is_the_users(cell.context, name):
        return False
    try:
        kind = await in_thread(plugins.load, plugins.MAGICS, name, "magic")
        await cell.say(inspect.getdoc(kind) or f"%{name} has no help.")
    except InvalidRequest as error:
        await cell.fail("UsageError", str(error))
    return True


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
    magic, *words = _words(line)
    argument = " ".join(word for word in words if word != "--replay")
    try:
        said = await BUILT_IN[magic](cell, argument, "--replay" in words)
    except (InvalidRequest, CannotFork) as error:
        await cell.fail("UsageError", f"%{magic}: {_for_cells(error)}", number)
        return False
    await cell.say(said)
    return True


def _words(line: str) -> list[str]:
    return line[1:].partition("#")[0].split()


def _comment(cell: "CellRun") -> str:
    return _COMMENTS.get(cell.state.main.language.dialect, "")


def _has_code(text: str, comment: str) -> bool:
    lines = filter(None, map(str.strip, text.split("\n")))
    return any(not (comment and line.startswith(comment)) for line in lines)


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
