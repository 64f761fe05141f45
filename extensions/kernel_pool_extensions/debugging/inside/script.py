"""Runs source text in the kernel as if it were the script at a path."""

from __future__ import annotations

import linecache
import os
import sys
import types


def run(path: str, text: str) -> None:
    path = os.path.abspath(path)
    linecache.cache[path] = len(text), None, [f"{line}\n" for line in text.split("\n")], path
    root, packages = os.path.dirname(path), []
    while os.path.exists(f"{root}/__init__.py") and root != "/":
        root, name = os.path.split(root)
        packages.insert(0, name)
    sys.path[:0], sys.argv = [os.path.dirname(path), root], [path]
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__, module.__package__ = path, ".".join(packages) or None
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
