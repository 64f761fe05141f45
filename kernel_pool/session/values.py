"""Moves values to and from a kernel. Nothing that arrives is unpickled or run here."""

import contextlib
import io
import keyword
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import CallFailed, InvalidRequest
from ..inside.exchange import Unfit, parcel, tables
from ..inside.exchange.parcel import Parcel
from ..inside.frames import MIB
from ..kernels.languages import BASH, BUILT_IN, DENO, RESERVED_IN_DENO, SQL
from ..tasks import in_thread
from ..workdir import transfer
from .cell_flow import CellFlow
from .engine import Engine
from .history import Step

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
    """The rich kinds that it reads."""
    has_magic: bool
    """The user has loaded a magic of the name that was asked about."""
    frames: list[str]
    """For `sql`, the names of its tables."""


def check_name(engine: Engine, name: Any, *, callable: bool = False) -> str:
    """A name is all of a request that a kernel may read as code."""
    language = engine.language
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


async def get(engine: Engine, name: str) -> Any:
    name = check_name(engine, name)
    with _explained(f"get {name!r}"):
        return await _unpack(engine, await take(engine, [name], tables.readable()), name)


async def put(engine: Engine, variables: Mapping[str, Any]) -> None:
    named = {check_name(engine, name): value for name, value in variables.items()}
    _check_count(named)
    with _explained(f"set {', '.join(map(repr, [*named][:5]))}"):
        await give(engine, [*named], await _pack(engine, named))


async def prepare_call(
    engine: Engine, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Parcel:
    with _explained(f"call {name!r}"):
        packed = await _pack(engine, {"arguments": [*arguments], "keywords": dict(keywords)})
    return packed._replace(header={"op": "call", "names": [name], "rich": tables.readable()})


async def call(engine: Engine, request: Parcel, cell: CellFlow) -> Any:
    """If the function fails, that is in `cell`."""
    with _explained(f"call {request.header['names'][0]!r}"):
        reply = await exchange(engine, request, cell)
        return reply and await _unpack(engine, reply, "result")


async def merge(target: Engine, source: Engine, names: list[str], overwrite: bool) -> Merge:
    _check_count(names)
    rich = await readable_by(target) + ["pickle"] * _trusts(target, source)
    theirs, conflicts = {}, []
    for name in names:
        with _explained(f"merge {name!r}"):
            theirs[name] = await take(source, [check_name(source, name)], rich)
        try:
            if (await take(target, [name], rich))[1:] != theirs[name][1:]:
                conflicts.append(name)
        except Absent:
            pass
        except Unfit:
            conflicts.append(name)
    if copied := [name for name in names if overwrite or name not in conflicts]:
        together = parcel.combine({name: theirs[name] for name in copied})
        with _explained("merge"):
            await give(target, copied, together, **together.header, unpickle="pickle" in rich)
    return Merge(copied, conflicts)


def _trusts(target: Engine, source: Engine) -> bool:
    """Whether the source could run code in the target anyway, so that a pickle is no harm."""
    ours, theirs = target.kernel, source.kernel
    is_held = "read_only" in theirs.confinement and "read_only" not in ours.confinement
    return ours.supervisor is theirs.supervisor and ours.forked_python and not is_held


async def readable_by(engine: Engine) -> list[str]:
    if engine.language.dialect == "python":
        return (await look(engine, "")).rich
    return ["parquet"] if engine.language is SQL else []


async def look(engine: Engine, magic: str) -> Look:
    header = await inquire(engine, "look", magic=magic)
    rich = [kind for kind in ("array", "parquet") if kind in texts(header, "rich")]
    return Look(rich, header.get("has_magic") is True, texts(header, "frames"))


async def inquire(
    engine: Engine, op: str, values: Mapping[str, Any] | None = None, **header: Any
) -> dict[str, Any]:
    """The header of a kernel's reply, which is untrusted. Raises Unfit."""
    request = parcel.pack(values or {}, ())._replace(header={"op": op, **header})
    return (await _ask(engine, request)).header


def texts(header: dict[str, Any], key: str) -> list[str]:
    told = header.get(key)
    return [each for each in told if isinstance(each, str)] if isinstance(told, list) else []


async def take(engine: Engine, names: list[str], rich: list[str], **header: Any) -> Parcel:
    """Raises Unfit."""
    return await _ask(engine, Parcel({"op": "get", "names": names, "rich": rich, **header}))


async def give(engine: Engine, names: list[str], values: Parcel, **header: Any) -> None:
    """The kernel sets these names and no others, whatever `values` holds. Raises Unfit."""
    await _ask(engine, values._replace(header={"op": "set", "names": names, **header}))


async def exchange(engine: Engine, request: Parcel, cell: CellFlow) -> Parcel | None:
    """The kernel's reply, or None if the cell failed."""
    reply = await _send(engine, request, cell)
    if reply and (again := _again(reply, request)):
        reply = await _send(engine, again, cell)
    fields = cell.outcome.fields
    changes = request.header["op"] in ("set", "call") and not fields.get("state_lost")
    if changes and not engine.kernel.forks and not (reply and "problem" in reply.header):
        status = fields["status"] if fields["status"] in ("ok", "error") else "stopped"
        engine.history.add(Step(request, None, cell.request.timeout, status))
    if reply and (problem := reply.header.get("problem")):
        text = ". ".join(filter(None, (str(problem)[:1000], engine.loss)))
        raise Absent(text) if reply.header.get("missing") else Unfit(text)
    return reply


async def _send(engine: Engine, request: Parcel, cell: CellFlow) -> Parcel | None:
    kernel, data = await engine.ready(), io.BytesIO()
    try:
        path = await transfer.send(kernel, "", io.BytesIO(request.dump()))
        await engine.execute(cell, "", kpool_parcel=path)
        if cell.outcome.fields["status"] != "ok" or cell.outcome.fields.get("state_lost"):
            return None
        await transfer.fetch(kernel, "", data, engine.policy.disk_mb * MIB)
    except OSError as error:
        engine.check_open()
        full = "; raise disk_mb" if "space" in (error.strerror or "") else ""
        raise Unfit(f"{error.strerror}{full}") from None
    return parcel.load(data.getvalue())


def _again(reply: Parcel, request: Parcel) -> Parcel | None:
    """A Python function's result may need awaiting, and a JavaScript constant declaring."""
    if not isinstance(wanted := reply.header.get("again"), dict):
        return None
    if wanted.get("op") == "await":
        return Parcel({"op": "await"})
    constants = wanted["constants"] if isinstance(wanted.get("constants"), list) else []
    names = [name for name in request.header.get("names", ()) if name in constants]
    return request._replace(header={**request.header, "constants": names})


async def _ask(engine: Engine, request: Parcel) -> Parcel:
    cell = engine.aside("", engine.policy.timeout)
    if (reply := await exchange(engine, request, cell)) is None:
        result = cell.result(engine.kernel.sandbox)
        raise CallFailed(f"a value could not be moved: {result.message}", result)
    return reply


async def _pack(engine: Engine, values: Mapping[str, Any]) -> Parcel:
    loaded = any(name in sys.modules for name in ("numpy", "pyarrow", "polars"))
    return await in_thread(parcel.pack, values, await readable_by(engine) if loaded else [])


async def _unpack(engine: Engine, reply: Parcel, name: str) -> Any:
    limit = engine.policy.memory_mb * MIB
    found = await in_thread(reply.unpack, lambda table: tables.unpack(table, limit))
    if name not in found:
        raise Unfit("it arrived malformed")
    return found[name]


def _check_count(names: Collection[str]) -> None:
    if len(names) > MAX_NAMES:
        raise InvalidRequest(f"{len(names):,} names are over {MAX_NAMES:,}; put them in a dict")


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Unfit as error:
        raise InvalidRequest(f"cannot {action}: {error}") from None
