"""Turns a denial into a line for the user's settings, since a notebook has no command line."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidRequest
from ..policy import Policy
from ..project import settings
from ..result import Result
from ..sandboxes.denials import Flag

_BY_FLAG = {f"--{flag}": name for name, flag in settings.FLAGS.items()}
_NAMED = re.compile(r"\((memory_mb|disk_mb|processes|timeout)=\)")


def for_result(
    result: Result, denied: tuple[Flag, ...], policy: Policy, flags: Mapping[str, Any]
) -> str:
    """`flags` are the kernelspec's own, which no setting overrides."""
    wanted: dict[str, Any] = {}
    for flag, *values in denied:
        name = _BY_FLAG[flag]
        if name in ("read", "write") and not os.path.exists(values[0]):
            continue  # with such a line, no kernel would start
        wanted[name] = [*wanted.get(name, ()), *values] if values else True
    if not wanted and not result.ok and (named := _NAMED.search(result.message)):
        name = named[1]
        if limit := getattr(policy, name):
            wanted[name] = round(2 * limit) or 1
            if name in flags:
                flag = f"--{settings.FLAGS[name]} {wanted[name]}"
                return f"This kernel has its own limit: run `kpool install` again with {flag}."
    if not wanted:
        return ""
    present: dict[str, Any] = {}
    with contextlib.suppress(InvalidRequest):
        present = settings.from_user_file()
    lines = "".join(f"\n    {_line(name, value, present)}" for name, value in wanted.items())
    replacing = ", in place of what it has for that" if present.keys() & wanted else ""
    if "env" in wanted:
        lines += f"\nOr, if it is to be absent:\n    {_line('unset', wanted['env'], present)}"
    return f"Put this in {settings.user_file()}{replacing}, and restart the kernel:{lines}"


def _line(name: str, value: Any, present: Mapping[str, Any]) -> str:
    if name == "env":  # a value there may be a secret, and must not land in the notebook
        kept = present.get(name, {}).items()
        value = [*(key if text is None else f"{key}=..." for key, text in kept), *value]
    elif isinstance(value, list):
        value = [*map(str, present.get(name, ())), *value]
    value = [*dict.fromkeys(value)] if isinstance(value, list) else value
    return f"{name} = {json.dumps(value, ensure_ascii=False)}"
