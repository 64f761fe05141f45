"""An order about values, or its reply. It travels as a file, which the reply replaces.

It is laid out as a frame's payload: a header, an object of encoded values, and their buffers.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .. import protocol
from ..protocol import SetValues
from . import Unfit, tables
from .codec import Decoder, Encoder

MAX_JSON = 64 * protocol.MIB
_MAX_HEADER = protocol.MIB
_MAX_BUFFERS = 9000  # `protocol.split` takes 10,000 parts


class ValueFile(NamedTuple):
    header: protocol.ValueOrder | protocol.ValueReply
    values: bytes = b"{}"
    buffers: tuple[bytes, ...] = ()

    def dump(self) -> bytes:
        header = json.dumps(protocol.value_header(self.header)).encode()
        return protocol.join(header, [self.values, *self.buffers])

    def unpack(
        self,
        table: Callable[[tables.Parquet | tables.Rows], Any],
        unpickler: Callable[[bytes], Any] | None = None,
    ) -> dict[str, Any]:
        decoded, starts = {}, self.header.starts if isinstance(self.header, SetValues) else {}
        for name, each in _object(self.values, MAX_JSON).items():
            buffers = self.buffers[starts.get(name, 0) :]
            decoded[name] = Decoder(buffers, table, unpickler).decode(each)
        return decoded


def pack(
    values: Mapping[str, Any], rich: Collection[str], pickler: Callable[[Any], bytes] | None = None
) -> ValueFile:
    encoder, encoded = Encoder(rich, pickler), {}
    for name, value in values.items():
        try:
            encoded[name] = encoder.encode(value)
        except Unfit as error:
            raise Unfit(f"{name}: {error}" if len(values) > 1 else str(error)) from None
    text = json.dumps(encoded, separators=(",", ":")).encode()
    if len(text) > MAX_JSON or len(encoder.buffers) > _MAX_BUFFERS:
        raise Unfit(_too_large(MAX_JSON))
    return ValueFile(protocol.Done(), text, tuple(encoder.buffers))


def combine(files: Mapping[str, ValueFile], unpickle: bool) -> ValueFile:
    """An order to set the values of files that each hold one name. No value is parsed."""
    starts, buffers = {}, []
    for name, each in files.items():
        starts[name] = len(buffers)
        buffers += each.buffers
    values = b",".join(each.values[1:-1] for each in files.values())
    return ValueFile(SetValues([*files], starts, unpickle), b"{%s}" % values, tuple(buffers))


def load_reply(data: bytes) -> ValueFile:
    """Parse a kernel's reply on the host. The data is untrusted."""
    try:
        header, (values, *buffers) = protocol.split(data)
        reply = protocol.parse_value_reply(_object(header, _MAX_HEADER))
    except ValueError:
        raise Unfit("the kernel's reply is malformed") from None
    return ValueFile(reply, values, tuple(buffers))


def load_order(path: str) -> ValueFile:
    with open(path, "rb") as file:
        header, (values, *buffers) = protocol.split(file.read())
    return ValueFile(protocol.value_order(json.loads(header)), values, tuple(buffers))


def order_in(path: str) -> protocol.ValueOrder:
    """Read the order in a value file, without its values."""
    with open(path, "rb") as file:
        return protocol.value_order(json.loads(file.read(int.from_bytes(file.read(4), "big"))))


def _object(text: bytes, limit: int) -> dict[str, Any]:
    if len(text) > limit:
        raise Unfit(_too_large(limit))
    try:
        if type(found := json.loads(text)) is dict:
            return found
    except (ValueError, RecursionError):
        pass
    raise Unfit("the value file is malformed")


def _too_large(limit: int) -> str:
    return f"it is over {limit >> 20} MB as JSON; use a table, an array or a file"
