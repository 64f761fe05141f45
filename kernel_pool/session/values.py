"""Moves values to and from a kernel. Nothing that arrives is unpickled or run here."""

import contextlib
import io
import keyword
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import CallFailed, InvalidRequest
from ..inside import protocol
from ..inside.exchange import Unfit, tables, value_file
from ..inside.exchange.value_file import ValueFile
from ..inside.protocol import MIB, GetValues, Key, PythonFacts, SetValues
from ..kernels.languages import BASH, BUILT_IN, DENO, RESERVED_IN_DENO, SQL, Language
from ..state.state import Slot
from ..tasks import in_thread
from ..workdir import transfer

if TYPE_CHECKING:
    from .run import CellRun, Context

T = TypeVar("T")

MAX_NAMES = 1000
_NAMES = {
    "deno": re.compile(r"(?!\$_$)[\w$]+"),
    "bash": re.compile(r"(?!__kpool)[A-Za-z_][A-Za-z0-9_]*"),
    "sql": re.compile(r"[^\0]+"),
}
_COMMANDS = re.compile(r"(?!__kpool)[\w/][\w./:+-]*")
_RESERVED = {
    # bash would run or evaluate these.
    "bash": "PS0 PS1 PS2 PS4 PROMPT_COMMAND BASH_ENV ENV BASH_ALIASES BASH_CMDS MAILPATH _".split(),
    "deno": RESERVED_IN_DENO,
}


class Absent(Unfit):
    """No variable has that name."""


@dataclass(frozen=True)
class Merge:
    copied: list[str]
    conflicts: list[str]
    """The names that had another value in the receiving session."""


def check_name(language: Language, name: Any, *, callable: bool = False) -> str:
    """Return `name` if it is valid in the language, since a kernel may put it into code."""
    if language not in BUILT_IN:
        raise InvalidRequest(
            f"values cannot travel to the kernel {language.name!r}; use upload and download"
        )
    if not isinstance(name, str):
        raise InvalidRequest(f"a name must be text, not {type(name).__name__}")
    if language.dialect == "python":
        name = unicodedata.normalize("NFKC", name)
    parts = name.split(".") if callable else [name]
    if language is BASH and callable:
        valid = bool(_COMMANDS.fullmatch(name))
    elif pattern := _NAMES.get(language.name):
        reserved = _RESERVED.get(language.name, ())
        valid = all(map(pattern.fullmatch, parts)) and parts[0] not in reserved
        valid &= language is not DENO or all(p.replace("$", "_").isidentifier() for p in parts)
    else:
        valid = all(part.isidentifier() and not keyword.iskeyword(part) for part in parts)
    if not valid or len(name) > 256:
        what = "function" if callable else "variable"
        raise InvalidRequest(
            f"{name[:80]!r} cannot name a {what} in {language.name}; "
            "use letters, digits and underscores, and no reserved word"
        )
    return name


class Values:
    """Moves values to and from one kernel of a session. The caller must hold the session's turn.

    `get`, `set`, `call` and `merge` raise InvalidRequest for a value that cannot travel. The steps
    below them raise Unfit.
    """

    def __init__(self, context: "Context", slot: Slot | None = None) -> None:
        self._context, self._policy = context, context.state.policy
        self.slot = slot or context.state.main

    async def get(self, name: str) -> Any:
        name = check_name(self.slot.language, name)
        with _explained(f"get {name!r}"):
            return await self._unpack(await self.take(GetValues([name], tables.readable())), name)

    async def set(self, variables: Mapping[str, Any]) -> None:
        named = {check_name(self.slot.language, name): each for name, each in variables.items()}
        _check_count(named)
        with _explained(f"set {', '.join(map(repr, [*named][:5]))}"):
            await self.give(SetValues([*named]), await self._pack(named))

    async def call(
        self, cell: "CellRun", name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """Call a function as this cell, which then holds its output and any failure."""
        with _explained(f"call {name!r}"):
            packed = await self._pack({"arguments": [*arguments], "keywords": dict(keywords)})
            header = protocol.CallFunction(name, tables.readable())
            reply = await self._exchange(packed._replace(header=header), cell)
            return reply and await self._unpack(reply, "result")

    async def merge(self, source: "Values", names: list[str], overwrite: bool) -> Merge:
        _check_count(names)
        rich = await self.readable() + ["pickle"] * self._trusts(source)
        theirs, conflicts = {}, []
        for name in names:
            with _explained(f"merge {name!r}"):
                checked = check_name(source.slot.language, name)
                theirs[name] = await source.take(GetValues([checked], rich))
            try:
                if (await self.take(GetValues([name], rich)))[1:] != theirs[name][1:]:
                    conflicts.append(name)
            except Absent:
                pass
            except Unfit:
                conflicts.append(name)
        if copied := [name for name in names if overwrite or name not in conflicts]:
            order = value_file.combine({name: theirs[name] for name in copied}, "pickle" in rich)
            with _explained("merge"):
                await self._ask(order)
        return Merge(copied, conflicts)

    async def readable(self) -> list[str]:
        """The formats for arrays and tables that the kernel can read."""
        if self.slot.language.dialect == "python":
            return [*(await self.look("")).rich]
        return ["parquet"] if self.slot.language is SQL else []

    async def look(self, magic: str) -> PythonFacts:
        facts = await self.inquire(protocol.DescribePython(magic), PythonFacts)
        return facts._replace(rich=[kind for kind in ("array", "parquet") if kind in facts.rich])

    async def inquire(
        self, order: protocol.ValueOrder, kind: type[T], values: Mapping[str, Any] | None = None
    ) -> T:
        """The header of the kernel's reply, which must be of this kind."""
        reply = await self._ask(value_file.pack(values or {}, ())._replace(header=order))
        if not isinstance(reply.header, kind):
            raise Unfit(f"the kernel's reply is malformed: it should be a {kind.__name__}")
        return reply.header

    async def take(self, order: GetValues) -> ValueFile:
        return await self._ask(ValueFile(order))

    async def give(self, order: SetValues, values: ValueFile) -> None:
        await self._ask(values._replace(header=order))

    def _trusts(self, source: "Values") -> bool:
        """Whether `source` could run code in this kernel anyway, so that its pickles are safe."""
        ours, theirs = self.slot.kernel, source.slot.kernel
        is_held = theirs.read_only_area and not ours.read_only_area
        return ours.supervisor is theirs.supervisor and ours.forked_python and not is_held

    async def _ask(self, request: ValueFile) -> ValueFile:
        cell = self._context.internal_cell(self._policy.timeout)
        if (reply := await self._exchange(request, cell)) is None:
            result = cell.result()
            raise CallFailed(f"a value could not be moved: {result.message}", result)
        return reply

    async def _exchange(self, request: ValueFile, cell: "CellRun") -> ValueFile | None:
        """The kernel's reply, or None if the cell failed."""
        sent, reply = [request], await self._send(request, cell)
        if reply and (again := _second_request(reply, request)):
            sent.append(again)
            reply = await self._send(again, cell)
        outcome, slot = cell.outcome, self.slot
        if reply and isinstance(problem := reply.header, protocol.Problem):
            text = ". ".join(filter(None, (problem.text, slot.loss)))
            raise Absent(text) if problem.missing else Unfit(text)
        changes_state = isinstance(request.header, SetValues | protocol.CallFunction)
        if changes_state and not (outcome.state_lost or slot.kernel.forks):
            status = outcome.status if outcome.status in ("ok", "error") else "stopped"
            slot.history.add_values(sent, cell.request.timeout, status)
        return reply

    async def _send(self, request: ValueFile, cell: "CellRun") -> ValueFile | None:
        kernel, data = await cell.state.ready(self.slot), io.BytesIO()
        try:
            path = await transfer.send(kernel, io.BytesIO(request.dump()))
            await cell.execute("", self.slot, {Key.VALUE_FILE: path})
            if cell.outcome.status != "ok" or cell.outcome.state_lost:
                return None
            await transfer.fetch(kernel, "", data, self._policy.disk_mb * MIB)
        except OSError as error:
            cell.state.check_open()
            full = "; raise disk_mb" if "space" in (error.strerror or "") else ""
            raise Unfit(f"{error.strerror}{full}") from None
        return value_file.load_reply(data.getvalue())

    async def _pack(self, values: Mapping[str, Any]) -> ValueFile:
        loaded = any(name in sys.modules for name in ("numpy", "pyarrow", "polars"))
        return await in_thread(value_file.pack, values, await self.readable() if loaded else [])

    async def _unpack(self, reply: ValueFile, name: str) -> Any:
        limit = self._policy.memory_mb * MIB
        found = await in_thread(reply.unpack, lambda table: tables.unpack(table, limit))
        if name not in found:
            raise Unfit(f"the kernel's reply is malformed: it has no value for {name!r}")
        return found[name]


def _second_request(reply: ValueFile, request: ValueFile) -> ValueFile | None:
    """The follow-up that a reply asks for: to await a result, or to declare Deno's constants."""
    wanted, order = reply.header, request.header
    if isinstance(wanted, protocol.MustAwait):
        return ValueFile(protocol.AwaitResult())
    if isinstance(wanted, protocol.MustDeclare) and isinstance(order, SetValues):
        constants = [name for name in order.names if name in wanted.constants]
        return request._replace(header=order._replace(constants=constants))
    return None


def _check_count(names: Collection[str]) -> None:
    if len(names) > MAX_NAMES:
        raise InvalidRequest(
            f"{len(names):,} variables are over the limit of {MAX_NAMES:,}; put them in a dict"
        )


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Unfit as error:
        raise InvalidRequest(f"cannot {action}: {error}") from None
