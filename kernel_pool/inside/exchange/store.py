"""Answers a parcel from a kernel's variables."""

from __future__ import annotations

import abc
import difflib
from collections.abc import Callable, Iterable
from typing import Any

from . import Unfit, parcel, tables
from .parcel import Parcel


class Missing(Unfit):
    def __init__(self, what: str, name: str, known: Iterable[str] = ()) -> None:
        near = difflib.get_close_matches(name, list(known), n=1)
        hint = f" (did you mean {near[0]!r}?)" if near else ""
        super().__init__(f"the session has no {what} named {name!r}{hint}")


class Store(abc.ABC):
    header: dict[str, Any]
    """That of the request which is being answered."""
    path: str
    """That request's file, which is free for scratch until the reply replaces it."""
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
        """What a called function raises is the cell's error. Any other problem is in the reply."""
        with open(path, "rb") as file:
            request = parcel.load(file.read())
        self.header, self.path = request.header, path
        self.reply(path, lambda: self.answer(request))

    def reply(self, path: str, make: Callable[[], Parcel]) -> None:
        try:
            reply = make()
        except Unfit as error:
            reply = Parcel({"problem": str(error), "missing": isinstance(error, Missing)})
        with open(path, "wb") as file:
            file.write(reply.dump())

    def answer(self, request: Parcel) -> Parcel:
        header = request.header
        values = request.unpack(self.table, self.unpickler if header.get("unpickle") else None)
        if header["op"] == "set":
            if not values.keys() >= {*header["names"]}:
                raise Unfit("it arrived malformed")
            self.set({name: values[name] for name in header["names"]})
            return Parcel({})
        if header["op"] == "get":
            return self.pack({name: self.get(name) for name in header["names"]})
        result = self.call(header["names"][0], values["arguments"], values["keywords"])
        return result if isinstance(result, Parcel) else self.pack({"result": result})

    def pack(self, values: dict[str, Any]) -> Parcel:
        return parcel.pack(values, self.header["rich"], self.pickler)
