"""Lists the files that a kernel's modules came from, so that the host can tell when they change."""

from __future__ import annotations

import json
import os
import sys


def listed() -> str:
    """As JSON. An installer replaces a whole package, so its topmost files stand for the rest."""
    files = {name: _file_of(module) for name, module in [*sys.modules.items()]}
    fixed = tuple(f"{os.path.dirname(path)}/" for path in (os.__file__, __file__))
    found = set()
    for name, path in files.items():
        if "/site-packages/" in path or "/dist-packages/" in path:
            is_wanted = not files.get(name.rpartition(".")[0])
        else:
            is_wanted = not path.startswith(fixed)
        if path and is_wanted:
            found.add(path)
    return json.dumps(sorted(found))


def _file_of(module: object) -> str:
    try:  # getattr would wake a lazy module
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return ""
    return path if isinstance(path, str) and os.path.isabs(path) else ""
