"""Makes sure that tests import the trial's copy of a program, and not an installed one."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import os
import sys
import sysconfig
from typing import Any


def _forget_bytecode(path: str) -> None:
    """Delete cached bytecode, which Python reuses if two versions match in size and time."""
    folder, name = os.path.split(os.path.splitext(path)[0])
    for cached in glob.glob(glob.escape(f"{folder}/__pycache__/{name}") + ".*.pyc"):
        with contextlib.suppress(OSError):
            os.unlink(cached)


def import_name(path: str) -> tuple[str, str]:
    """The folder that must be on the path, and the module's dotted name from there."""
    folder, name = os.path.split(os.path.splitext(path)[0])
    parts = [] if name == "__init__" else [name]
    while os.path.exists(f"{folder}/__init__.py") and folder != "/":
        folder, name = os.path.split(folder)
        parts.insert(0, name)
    return folder, ".".join(parts)


def prefer_this_folder(path: str, test_path: str) -> None:
    """Make the working folder's modules win over installed and loaded ones. Call it in a fork."""
    here, (root, name) = os.getcwd(), import_name(path)
    front = [import_name(test_path)[0], here]
    if os.path.isdir(f"{here}/src") and not os.path.exists(f"{here}/src/__init__.py"):
        front.append(f"{here}/src")
    # A folder that only we put on the path must not hide the standard library.
    library = sysconfig.get_path("stdlib")
    hides = {entry.removesuffix(".py") for entry in os.listdir(library)} & _modules_in(root)
    if hides:
        sys.path.append(root)
    else:
        front.append(root)
    sys.path[:0] = dict.fromkeys(front)
    ours = set().union(*map(_modules_in, front)) - {"__main__", *sys.builtin_module_names}
    for loaded in list(sys.modules):
        if loaded.partition(".")[0] in ours:
            del sys.modules[loaded]
    if not hides:
        sys.meta_path.insert(0, _Redirect(name, path))
    sys.dont_write_bytecode = True
    _forget_bytecode(path)
    _forget_bytecode(test_path)
    importlib.invalidate_caches()


def _modules_in(folder: str) -> set[str]:
    return {
        entry.removesuffix(".py")
        for entry in os.listdir(folder)
        if entry.endswith(".py") or os.path.exists(f"{folder}/{entry}/__init__.py")
    }


class _Redirect:
    """An import finder that overrides those of editable installs, which come before the path."""

    def __init__(self, name: str, path: str) -> None:
        self._name, self._path = name, path

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name:
            return None
        return importlib.util.spec_from_file_location(name, self._path)
