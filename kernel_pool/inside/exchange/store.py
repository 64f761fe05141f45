"""Answers the order in a value file from a kernel's variables."""

from __future__ import annotations

import abc
import base64
import datetime as dt
import difflib
import json
from collections.abc import Callable, Iterable
from typing import Any

from ..protocol import CallFunction, Done, GetValues, Problem, SetValues
from . import Unfit, tables, value_file
from .value_file import ValueFile


class Missing(Unfit):
    def __init__(self, what: str, name: str, known: Iterable[str] = ()) -> None:
        near = difflib.get_close_matches(name, list(known), n=1)
        hint = f" (did you mean {near[0]!r}?)" if near else ""
        super().__init__(f"the session has no {what} named {name!r}{hint}")


class Store(abc.ABC):
    wanted: GetValues
    """The order that `get` or `call` is answering."""
    given: SetValues
    """The order that `set` is answering."""
    path: str
    """The order's file, which is free for scratch until the reply replaces it."""
    pickler: Callable[[Any], bytes] | None = None
    unpickler: Callable[[bytes], Any] | None = None

    @abc.abstractmethod
    def get(self, name: str) -> Any: ...

    @abc.abstractmethod
    def set(self, values: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def call(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any: ...

    def table(self, table: tables.Parquet | tables.Rows) -> Any:
        return table

    def serve(self, path: str) -> None:
        """Answer the file's order. What a called function raises is the cell's error.

        Any other problem is in the reply.
        """
        self.path, request = path, value_file.load_order(path)
        self.reply(path, lambda: self.answer(request))

    def reply(self, path: str, make: Callable[[], ValueFile]) -> None:
        try:
            reply = make()
        except Unfit as error:
            reply = ValueFile(Problem(str(error), isinstance(error, Missing)))
        with open(path, "wb") as file:
            file.write(reply.dump())

    def answer(self, request: ValueFile) -> ValueFile:
        order = request.header
        if isinstance(order, GetValues):
            self.wanted = order
            return self.pack({name: self.get(name) for name in order.names})
        if isinstance(order, CallFunction):
            self.wanted, values = GetValues([], order.rich), request.unpack(self.table)
            result = self.call(order.name, values["arguments"], values["keywords"])
            return result if isinstance(result, ValueFile) else self.pack({"result": result})
        assert isinstance(order, SetValues)
        self.given = order
        values = request.unpack(self.table, self.unpickler if order.unpickle else None)
        if not values.keys() >= {*order.names}:
            raise Unfit("the host's order is malformed")
        self.set({name: values[name] for name in order.names})
        return ValueFile(Done())

    def pack(self, values: dict[str, Any]) -> ValueFile:
        return value_file.pack(values, self.wanted.rich, self.pickler)


def text_of(value: Any) -> str:
    """A value as text, for a language whose only type is text.

    Bytes are in base64, dates in ISO 8601, and what is nested is JSON.
    """
    plain = _plain(value)
    if plain is None or isinstance(plain, str):
        return plain or ""
    return json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, tables.Rows):
        return _plain(value.records())
    if isinstance(value, dict):
        return {text_of(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, (dt.date, dt.time)):
        return value.isoformat()
    return value.total_seconds() if isinstance(value, dt.timedelta) else str(value)
