"""How a method of `AsyncSession` is called from another process: by HTTP, `kp.connect` or MCP.

Each of them reads the method's signature and docstring through `Method`. An argument is a JSON
field of the same name, and its annotation says how it travels:

    bool, int, float, str, Literal   as itself; so do lists, mappings and unions of these
    StrPath, if named `path`         as text: a path in the sandbox
    Any                              as a value: see `pack`. So do *args and **kwargs
    AsyncSession                     as its id or name
    Checkpoint                       as its number; if that is left out, the latest
    a parameter named `timeout`      as seconds, which may not exceed the session's limit

A result travels in the same way, and may also be a dataclass or a pydantic model. A method that
returns a session takes `name` and `timeout`; the client does the waiting. Anything else, such as a
path on the host, a policy or a callback, is refused when the method is offered, and needs own code.
"""

import base64
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model

from ..errors import InvalidRequest, KernelPoolError
from ..inside.exchange import Unfit, tables
from ..inside.exchange.codec import Decoder, Encoder
from ..policy import Policy
from ..session.control import Control
from ..session.run import time_limit
from ..session.session import AsyncSession
from ..state.checkpoints import Checkpoint
from ..tasks import in_thread
from ..workdir.transfer import StrPath, checked_name
from .refusals import within_limit

Timeout = Annotated[float, Field(gt=0)] | None
Kind = Literal["plain", "path", "value", "session", "checkpoint", "timeout"]

# Every other method is at POST /api/sessions/S/NAME.
_ROUTES = {
    "get": ("GET", "values/{name:path}"),
    "set": ("PUT", "values/{name:path}"),
    "checkpoint": ("POST", "checkpoints"),
}
_KINDS: dict[Any, Kind] = {Any: "value", AsyncSession: "session", Checkpoint: "checkpoint"}
_JSON_TYPES = {
    "value": Any,
    "path": str,
    "session": str,
    "checkpoint": int | None,
    "timeout": Timeout,
}
_NOTES = {"session": "A session's name or id.", "checkpoint": "Its number. Default: the latest."}


class Body(BaseModel):
    """A JSON object that may have no other fields."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Value(Body):
    value: Any
    """Plain data as itself, and other kinds as objects with a `$`."""
    buffers: list[str] = []
    """The binary parts of arrays and tables, in base64."""


class CheckpointInfo(Body):
    number: int
    left_behind: list[str]


@dataclass(frozen=True)
class Argument:
    """One parameter of a method, as it travels."""

    name: str
    kind: Kind
    json_type: Any
    default: Any
    """`inspect.Parameter.empty` if it must be given."""
    about: str | None
    """The sentences of the method's docstring that name the parameter."""


class Method:
    """Turns a call into JSON and back, and its result too. It does no I/O."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        self.verb, self.path = _ROUTES.get(self.name, ("POST", self.name))
        doc, hints = inspect.getdoc(function) or "", typing.get_type_hints(function)
        self.about = " ".join(doc.partition("\n\n")[0].split())
        self.returns = hints["return"]
        self.opens_session = self.returns is AsyncSession
        parameters = [*inspect.signature(function).parameters.values()][1:]
        self.signature = inspect.Signature(parameters)
        sent = (each for each in parameters if not (self.opens_session and each.name == "timeout"))
        try:
            self.arguments = [_argument(each, hints[each.name], doc) for each in sent]
            self.answer_type = _answer_type(self.returns)
        except TypeError as error:
            raise TypeError(f"{self.name} needs its own code in each front end: {error}") from None
        self.in_path = [each.name for each in self.arguments if f"{{{each.name}:" in self.path]
        self._values = [each.name for each in self.arguments if each.kind == "value"]

    def body_model(self) -> type[Body] | None:
        """The model of the request's body, if it has one."""
        fields: dict[str, Any] = {}
        for each in (each for each in self.arguments if each.name not in self.in_path):
            default = ... if each.default is inspect.Parameter.empty else each.default
            fields[each.name] = each.json_type, Field(default, description=each.about)
        if self._values:
            fields["buffers"] = list[str], Value.model_fields["buffers"]
        name = f"{self.name.title().replace('_', '')}Arguments"
        return create_model(name, __base__=Body, **fields) if fields else None

    # The client's side.

    def request(
        self, session: Any, given: Mapping[str, Any], rich: Collection[str]
    ) -> tuple[str, dict[str, Any] | None]:
        """The path below a remote session's, and the body. The server can read the `rich` kinds."""
        passed = (each for each in self.arguments if each.name in given)
        body = {each.name: self._sent(each, given[each.name], session) for each in passed}
        if values := {name: body[name] for name in self._values if name in body}:
            body |= pack(values, rich, self._action(given))
        path = self.path
        for name in self.in_path:
            path = path.replace(f"{{{name}:path}}", _quoted(body.pop(name)))
        return path, body or None

    def result(self, answer: Any, policy: Policy) -> Any:
        """Decode the server's answer. A checkpoint comes as a `CheckpointInfo`."""
        if self.returns is Any:
            return unpack(answer, ["value"], policy, self.name)["value"]
        try:
            return self._adapter.validate_python(answer)
        except ValidationError as error:
            raise KernelPoolError(
                f"the server's {self.name} returned {answer!r:.80}, which does not match its "
                f"annotation, {inspect.formatannotation(self.returns)}; correct the method, or "
                "install the same kernel-pool here and on the server"
            ) from error

    def _sent(self, argument: Argument, value: Any, session: Any) -> Any:
        name, parameter = argument.name, self.signature.parameters[argument.name]
        if argument.kind == "timeout":
            return timeout_to_send(value, session.policy)
        if argument.kind == "session":
            if not isinstance(value, type(session)):
                raise InvalidRequest(f"{self.name}: {name} must be another session of this pool")
            return value.id
        if argument.kind == "checkpoint":
            if getattr(value, "_session_id", None) != session.id:
                raise InvalidRequest(
                    f"{value!r:.80} is not a checkpoint of this session; use its checkpoint()"
                )
            return value.number
        if argument.kind == "path":
            return checked_name(value)
        if parameter.kind is parameter.VAR_POSITIONAL:
            return [*value]
        if typing.get_origin(argument.json_type) is list and isinstance(value, Iterable):
            return [value] if isinstance(value, str) else [*value]
        return bool(value) if argument.json_type is bool else value

    # The server's side.

    async def receive(
        self, session: AsyncSession, fields: Mapping[str, Any], find: Callable[[str], AsyncSession]
    ) -> inspect.BoundArguments:
        """Decode the arguments from validated JSON `fields`. `find` looks up a client's session."""
        given = {each.name: fields[each.name] for each in self.arguments}
        for each in self.arguments:
            if each.kind == "timeout":
                given[each.name] = within_limit(session.policy, given[each.name])
            elif each.kind == "session":
                given[each.name] = find(given[each.name])
            elif each.kind == "checkpoint":
                given[each.name] = Control(session).find_checkpoint(given[each.name])
        if self._values:
            action = self._action(given)
            given |= await in_thread(unpack, fields, self._values, session.policy, action)
            for name in self._values:
                _check_starred(self.signature.parameters[name], given[name], action)
        return inspect.BoundArguments(self.signature, given)  # pyright: ignore[reportArgumentType]

    async def answer(self, result: Any, given: Mapping[str, Any], rich: Collection[str]) -> Any:
        """The result as JSON. The client can read the `rich` kinds."""
        if self.returns is Any:
            return await in_thread(pack, {"value": result}, rich, self._action(given))
        if self.returns is Checkpoint:
            result = CheckpointInfo(number=result.number, left_behind=[*result.left_behind])
        return self._adapter.dump_python(result, mode="json")

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.answer_type)

    def _action(self, given: Mapping[str, Any]) -> str:
        """The call as an error names it, such as `set 'x'`."""
        return f"{self.name} {given['name']!r}" if "name" in given else self.name


def _argument(parameter: inspect.Parameter, hint: Any, doc: str) -> Argument:
    name, default = parameter.name, parameter.default
    kind = "timeout" if name == "timeout" else _KINDS.get(hint, "plain")
    if name == "path" and hint == StrPath:
        kind = "path"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        if kind != "value":
            raise TypeError(f"the starred parameter {name} is not annotated with Any")
        default = [] if parameter.kind is parameter.VAR_POSITIONAL else {}
    json_type = _JSON_TYPES.get(kind) or _json_type(hint)
    sentences = re.split(r"(?<=\.) ", " ".join(doc.split()))
    about = _NOTES.get(kind) or " ".join(each for each in sentences if f"`{name}`" in each)
    return Argument(name, kind, json_type, None if kind == "checkpoint" else default, about or None)


def _json_type(hint: Any) -> Any:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if hint in (bool, int, float, str, NoneType) or origin is Literal:
        return hint
    if origin in (UnionType, typing.Union):
        return functools.reduce(lambda one, other: one | other, map(_json_type, inner))
    if origin in (list, Sequence, Iterable):
        return list[_json_type(inner[0])]
    if origin in (dict, Mapping):
        return dict[str, _json_type(inner[1])]
    raise TypeError(f"{hint} cannot travel as JSON")


def _answer_type(hint: Any) -> Any:
    """A result's JSON type. None for no result, or a session, which each front end describes."""
    if hint in (*_KINDS, NoneType):
        return {Any: Value, Checkpoint: CheckpointInfo}.get(hint)
    item = typing.get_args(hint)[0] if typing.get_origin(hint) is list else hint
    is_record = is_dataclass(item) or (inspect.isclass(item) and issubclass(item, BaseModel))
    return hint if is_record else _json_type(hint)


def _check_starred(parameter: inspect.Parameter, value: Any, action: str) -> None:
    if parameter.kind is parameter.VAR_POSITIONAL and not isinstance(value, list):
        raise InvalidRequest(f"cannot {action}: {parameter.name} must be a list")
    is_object = isinstance(value, dict) and all(isinstance(key, str) for key in value)
    if parameter.kind is parameter.VAR_KEYWORD and not is_object:
        raise InvalidRequest(f"cannot {action}: {parameter.name} must be an object")


def _quoted(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidRequest(f"a name must be text, not {type(name).__name__}")
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def timeout_to_send(timeout: float | None, policy: Policy) -> float | None:
    """The timeout as a JSON number. For infinity it is one that a session with a limit refuses."""
    return time_limit(timeout, policy) or (policy.timeout and sys.float_info.max)


def readable() -> list[str]:
    """The formats for arrays and tables that this process has the packages to read."""
    return tables.readable()


def pack(values: Mapping[str, Any], rich: Collection[str], action: str) -> dict[str, Any]:
    """Each value as a JSON field, and their binary parts in `buffers`. Nothing is ever pickled.

    Plain data is itself, and `inside/exchange/codec.py` has the rest. The other side can read the
    `rich` kinds. `action` is for the error.
    """
    encoder = Encoder(rich)
    try:
        fields = {name: encoder.encode(value) for name, value in values.items()}
    except Unfit as error:
        raise InvalidRequest(f"cannot {action}: {error}") from None
    return {**fields, "buffers": [base64.b64encode(each).decode() for each in encoder.buffers]}


def unpack(
    fields: Mapping[str, Any], names: Iterable[str], policy: Policy, action: str
) -> dict[str, Any]:
    """Decode the named fields that `pack` made. A table must fit the policy's memory limit."""
    try:
        data = [base64.b64decode(each) for each in fields.get("buffers", ())]
        decoder = Decoder(data, lambda table: tables.unpack(table, policy.memory_mb << 20))
        return {name: decoder.decode(fields[name]) for name in names}
    except (Unfit, ValueError, ImportError) as error:
        raise InvalidRequest(f"cannot {action}: {error}") from None
