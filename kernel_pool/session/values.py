"""Moves values to and from a kernel. Nothing that arrives is unpickled or run here."""

import contextlib
import io
import keyword
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import CallFailed, InvalidRequest
from ..inside.exchange import Unfit, parcel, tables
from ..inside.exchange.parcel import Parcel
from ..inside.protocol import MIB, Key
from ..kernels.languages import BASH, BUILT_IN, DENO, RESERVED_IN_DENO, SQL, Language
from ..state.state import Slot
from ..tasks import in_thread
from ..workdir import transfer

if TYPE_CHECKING:
    from .run import CellRun, Context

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


@dataclass(frozen=True)
class Look:
    """What a Python kernel says of itself."""

    rich: list[str]
    """The formats for arrays and tables that it can read."""
    has_magic: bool
    """The user has loaded a magic of the name that was asked about."""
    frames: list[str]
    """For `sql`, the names of its tables."""


def check_name(language: Language, name: Any, *, callable: bool = False) -> str:
    """Refuse what is not a name, since a kernel may put the name into code."""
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
            return await self._unpack(await self.take([name], tables.readable()), name)

    async def set(self, variables: Mapping[str, Any]) -> None:
        named = {check_name(self.slot.language, name): each for name, each in variables.items()}
        _check_count(named)
        with _explained(f"set {', '.join(map(repr, [*named][:5]))}"):
            await self.give([*named], await self._pack(named))

    async def call(
        self, cell: "CellRun", name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """Call a function as this cell, which then holds its output and any failure."""
        with _explained(f"call {name!r}"):
            packed = await self._pack({"arguments": [*arguments], "keywords": dict(keywords)})
            header = {"op": "call", "names": [name], "rich": tables.readable()}
            reply = await self._exchange(packed._replace(header=header), cell)
            return reply and await self._unpack(reply, "result")

    async def merge(self, source: "Values", names: list[str], overwrite: bool) -> Merge:
        _check_count(names)
        rich = await self.readable() + ["pickle"] * self._trusts(source)
        theirs, conflicts = {}, []
        for name in names:
            with _explained(f"merge {name!r}"):
                theirs[name] = await source.take([check_name(source.slot.language, name)], rich)
            try:
                if (await self.take([name], rich))[1:] != theirs[name][1:]:
                    conflicts.append(name)
            except Absent:
                pass
            except Unfit:
                conflicts.append(name)
        if copied := [name for name in names if overwrite or name not in conflicts]:
            together = parcel.combine({name: theirs[name] for name in copied})
            with _explained("merge"):
                await self.give(copied, together, **together.header, unpickle="pickle" in rich)
        return Merge(copied, conflicts)

    async def readable(self) -> list[str]:
        """The formats for arrays and tables that the kernel can read."""
        if self.slot.language.dialect == "python":
            return (await self.look("")).rich
        return ["parquet"] if self.slot.language is SQL else []

    async def look(self, magic: str) -> Look:
        header = await self.inquire("look", magic=magic)
        rich = [kind for kind in ("array", "parquet") if kind in texts(header, "rich")]
        return Look(rich, header.get("has_magic") is True, texts(header, "frames"))

    async def inquire(
        self, op: str, values: Mapping[str, Any] | None = None, **header: Any
    ) -> dict[str, Any]:
        """The header of the kernel's reply, which is untrusted."""
        request = parcel.pack(values or {}, ())._replace(header={"op": op, **header})
        return (await self._ask(request)).header

    async def take(self, names: list[str], rich: list[str], **header: Any) -> Parcel:
        return await self._ask(Parcel({"op": "get", "names": names, "rich": rich, **header}))

    async def give(self, names: list[str], values: Parcel, **header: Any) -> None:
        """The kernel sets these names and no others, whatever `values` holds."""
        await self._ask(values._replace(header={"op": "set", "names": names, **header}))

    def _trusts(self, source: "Values") -> bool:
        """Whether the source could run code here anyway, so that a pickle from it is no harm."""
        ours, theirs = self.slot.kernel, source.slot.kernel
        is_held = theirs.read_only_area and not ours.read_only_area
        return ours.supervisor is theirs.supervisor and ours.forked_python and not is_held

    async def _ask(self, request: Parcel) -> Parcel:
        cell = self._context.internal_cell(self._policy.timeout)
        if (reply := await self._exchange(request, cell)) is None:
            result = cell.result()
            raise CallFailed(f"a value could not be moved: {result.message}", result)
        return reply

    async def _exchange(self, request: Parcel, cell: "CellRun") -> Parcel | None:
        """The kernel's reply, or None if the cell failed."""
        sent, reply = [request], await self._send(request, cell)
        if reply and (again := _second_request(reply, request)):
            sent.append(again)
            reply = await self._send(again, cell)
        outcome, slot = cell.outcome, self.slot
        if reply and (problem := reply.header.get("problem")):
            text = ". ".join(filter(None, (str(problem)[:1000], slot.loss)))
            raise Absent(text) if reply.header.get("missing") else Unfit(text)
        if request.header["op"] in ("set", "call") and not (
            outcome.state_lost or slot.kernel.forks
        ):
            status = outcome.status if outcome.status in ("ok", "error") else "stopped"
            slot.history.add_values(sent, cell.request.timeout, status)
        return reply

    async def _send(self, request: Parcel, cell: "CellRun") -> Parcel | None:
        kernel, data = await cell.state.ready(self.slot), io.BytesIO()
        try:
            path = await transfer.send(kernel, "", io.BytesIO(request.dump()))
            await cell.execute("", self.slot, {Key.VALUE_FILE: path})
            if cell.outcome.status != "ok" or cell.outcome.state_lost:
                return None
            await transfer.fetch(kernel, "", data, self._policy.disk_mb * MIB)
        except OSError as error:
            cell.state.check_open()
            full = "; raise disk_mb" if "space" in (error.strerror or "") else ""
            raise Unfit(f"{error.strerror}{full}") from None
        return parcel.load(data.getvalue())

    async def _pack(self, values: Mapping[str, Any]) -> Parcel:
        loaded = any(name in sys.modules for name in ("numpy", "pyarrow", "polars"))
        return await in_thread(parcel.pack, values, await self.readable() if loaded else [])

    async def _unpack(self, reply: Parcel, name: str) -> Any:
        limit = self._policy.memory_mb * MIB
        found = await in_thread(reply.unpack, lambda table: tables.unpack(table, limit))
        if name not in found:
            raise Unfit("it arrived malformed")
        return found[name]


def texts(header: dict[str, Any], key: str) -> list[str]:
    """The list of texts under this key of an untrusted header."""
    told = header.get(key)
    return [each for each in told if isinstance(each, str)] if isinstance(told, list) else []


def _second_request(reply: Parcel, request: Parcel) -> Parcel | None:
    """A Python function's result may need awaiting, and a JavaScript constant declaring."""
    if not isinstance(wanted := reply.header.get("again"), dict):
        return None
    if wanted.get("op") == "await":
        return Parcel({"op": "await"})
    constants = wanted["constants"] if isinstance(wanted.get("constants"), list) else []
    names = [name for name in request.header.get("names", ()) if name in constants]
    return request._replace(header={**request.header, "constants": names})


def _check_count(names: Collection[str]) -> None:
    if len(names) > MAX_NAMES:
        raise InvalidRequest(f"{len(names):,} names are over {MAX_NAMES:,}; put them in a dict")


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Unfit as error:
        raise InvalidRequest(f"cannot {action}: {error}") from None
