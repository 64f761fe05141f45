"""Python values as JSON data, in the form in which they travel to and from a sandbox."""

from typing import Any

from ..errors import InvalidRequest
from ..inside.exchange import Unfit
from ..inside.exchange.codec import Decoder, Encoder


def encode_value(value: Any) -> Any:
    """Turn a value into JSON data that keeps tuples, sets, bytes, dates and decimals.

    A table becomes its rows, and an array a list. Any other object raises InvalidRequest.
    """
    try:
        return Encoder(rich=()).encode(value)
    except Unfit as error:
        raise InvalidRequest(str(error)) from None


def decode_value(data: Any) -> Any:
    """Read what `encode_value` made, without running any code. A table comes as a list of dicts.

    Raises InvalidRequest if the data is malformed.
    """
    try:
        return Decoder([], _records).decode(data)
    except Unfit as error:
        raise InvalidRequest(str(error)) from None


def _records(table: Any) -> list[dict[str, Any]]:
    return table.records()
