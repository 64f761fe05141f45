"""What a new process does with an order. Its answer goes to a file."""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import sys
import time
import traceback
import warnings
from typing import Any

from . import loading


def main(order: dict[str, Any]) -> None:
    began, sys.path[:] = time.monotonic(), order["sys_path"]
    warnings.simplefilter("ignore")
    faulthandler.disable()
    loading.open_paths(order)
    answer = _answer(order, began)
    with open(order["answer"], "w", encoding="ascii") as file:
        json.dump(answer, file)
    os._exit(0)  # without waiting for threads that the module started


def _answer(order: dict[str, Any], began: float) -> dict[str, Any]:
    if order["stage"] == "observe":
        from .observing import observe

        return observe(order)
    if order["stage"] == "measure":
        from .measuring import measure

        return measure(order)
    if lacking := [name for name in ("pytest", "coverage") if not importlib.util.find_spec(name)]:
        return {"cannot_start": True, "lacking": lacking}
    from .campaign import Campaign
    from .trials import Bench

    try:
        bench = Bench(order)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"line {each.lineno}: " for each in frames if each.filename == order["file"]]
        said = f"{''.join(lines[-1:])}{type(error).__name__}: {error}"
        return {"cannot_start": True, "import_error": said[:500]}
    return Campaign(order, bench, began).run()
