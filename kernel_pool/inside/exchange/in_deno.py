"""Writes the cell that has `in_deno.js` answer a parcel. Only a cell can reach `let` variables."""

from __future__ import annotations

import json
from pathlib import Path

from . import parcel

_MODULE = f"(await import({json.dumps(Path(__file__).with_suffix('.js').as_uri())}))"
_SECOND = {
    "get": "null",
    "compare": "null",
    "set": "($_) => {{ {0} = $_ }}",
    "call": "($_) => {0}(...$_)",
}


def code_for(path: str) -> str:
    """The host has checked the names, which are all of a request that becomes code."""
    header = parcel.header_of(path)
    constants = [name for name in header["names"] if name in header.get("constants", ())]
    access = ", ".join(
        f"[{json.dumps(name)}, [() => {name}, {_SECOND[header['op']].format(name)}]]"
        for name in header["names"]
        if name not in constants
    )
    again = "".join(f"const {name} = {_MODULE}.take({json.dumps(name)});" for name in constants)
    return f"await {_MODULE}.serve({json.dumps(path)}, [{access}]);{again}"
