"""Writes the cell that has `in_deno.js` answer a value file. Only a cell can reach a `let`."""

from __future__ import annotations

import json
from pathlib import Path

from ..protocol import CallFunction, CompareCopies, GetValues, SetValues
from . import value_file

_MODULE = f"(await import({json.dumps(Path(__file__).with_suffix('.js').as_uri())}))"


def code_for(path: str) -> str:
    """The cell for the order at `path`. Only names, which the host has checked, become code."""
    order, second, constants = value_file.order_in(path), "null", []
    if isinstance(order, SetValues):
        constants = [name for name in order.names if name in order.constants]
        names = [name for name in order.names if name not in constants]
        second = "($_) => {{ {0} = $_ }}"
    elif isinstance(order, CallFunction):
        names, second = [order.name], "($_) => {0}(...$_)"
    else:
        assert isinstance(order, (GetValues, CompareCopies))
        names = order.names if isinstance(order, GetValues) else order.current
    access = ", ".join(
        f"[{json.dumps(name)}, [() => {name}, {second.format(name)}]]" for name in names
    )
    again = "".join(f"const {name} = {_MODULE}.take({json.dumps(name)});" for name in constants)
    return f"await {_MODULE}.serve({json.dumps(path)}, [{access}]);{again}"
