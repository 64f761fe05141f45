"""A request about values, or its reply. It travels as a file, which the reply replaces.

It is laid out as a frame's payload: a header, an object of encoded values, and their buffers.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .. import protocol
from . import Unfit, tables
from .codec import Decoder, Encoder

MAX_JSON = 64 * protocol.MIB
_MAX_HEADER = protocol.MIB
_MAX_BUFFERS = 9000  # `protocol.split` takes 10,000 parts


class Parcel(NamedTuple):
    header: dict[str, Any]
    values: bytes = b"{}"
    buffers: tuple[bytes, ...] = ()

    def dump(self) -> bytes:
        return protocol.join(json.dumps(self.header).encode(), [self.values, *self.buffers])

    def unpack(
        self,
        table: Callable[[tables.Parquet | tables.Rows], Any],
        unpickler: Callable[[bytes], Any] | None = None,
    ) -> dict[str, Any]:
        decoded, starts = {}, self.header.get("starts")
        for name, each in _object(self.values, MAX_JSON).items():
            start = starts.get(name) if isinstance(starts, dict) else 0
            buffers = self.buffers[start if type(start) is int else 0 :]
            decoded[name] = Decoder(buffers, table, unpickler).decode(each)
        return decoded


def pack(
    values: Mapping[str, Any], rich: Collection[str], pickler: Callable[[Any], bytes] | None = None
) -> Parcel:
    encoder, encoded = Encoder(rich, pickler), {}
    for name, value in values.items():
        try:
            encoded[name] = encoder.encode(value)
        except Unfit as error:
            raise Unfit(f"{name}: {error}" if len(values) > 1 else str(error)) from None
    text = json.dumps(encoded, separators=(",", ":")).encode()
    if len(text) > MAX_JSON or len(encoder.buffers) > _MAX_BUFFERS:
        raise Unfit(_too_large(MAX_JSON))
    return Parcel({}, text, tuple(encoder.buffers))


def combine(parcels: Mapping[str, Parcel]) -> Parcel:
    """Of parcels that each hold the value of one name. None is parsed."""
    starts, buffers = {}, []
    for name, each in parcels.items():
        starts[name] = len(buffers)
        buffers += each.buffers
    values = b",".join(each.values[1:-1] for each in parcels.values())
    return Parcel({"starts": starts}, b"{%s}" % values, tuple(buffers))


def load(data: bytes) -> Parcel:
    try:
        header, (values, *buffers) = protocol.split(data)
    except ValueError:
        raise Unfit("it arrived malformed") from None
    return Parcel(_object(header, _MAX_HEADER), values, tuple(buffers))


def header_of(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        return _object(file.read(int.from_bytes(file.read(4), "big")), _MAX_HEADER)


def _object(text: bytes, limit: int) -> dict[str, Any]:
    if len(text) > limit:
        raise Unfit(_too_large(limit))
    try:
        if type(found := json.loads(text)) is dict:
            return found
    except (ValueError, RecursionError):
        pass
    raise Unfit("it arrived malformed")


def _too_large(limit: int) -> str:
    return f"it is over {limit >> 20} MB as JSON; use a table, an array or a file"
