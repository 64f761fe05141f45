"""Values in a JSON body. Plain data is itself; `inside/exchange/codec.py` has the rest."""

import base64
from collections.abc import Collection, Sequence
from typing import Any

from ..errors import InvalidRequest
from ..inside.exchange import Unfit, tables
from ..inside.exchange.codec import Decoder, Encoder


def readable() -> list[str]:
    return tables.readable()


def pack(value: Any, rich: Collection[str], action: str) -> dict[str, Any]:
    """`rich` has the kinds that the other side can read. Nothing is ever pickled."""
    encoder = Encoder(rich)
    try:
        encoded = encoder.encode(value)
    except Unfit as error:
        raise InvalidRequest(f"cannot {action}: {error}") from None
    return {"value": encoded, "buffers": [base64.b64encode(b).decode() for b in encoder.buffers]}


def unpack(value: Any, buffers: Sequence[str], limit_mb: int, action: str) -> Any:
    try:
        data = [base64.b64decode(buffer) for buffer in buffers]
        return Decoder(data, lambda table: tables.unpack(table, limit_mb << 20)).decode(value)
    except (Unfit, ValueError, ImportError) as error:
        raise InvalidRequest(f"cannot {action}: {error}") from None
