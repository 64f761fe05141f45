"""Keeps Python's habits from making a traced notebook depend on more than it uses.

Importing lists the notebook's folder, so any new file there would run it again. The runner sends
this file's text to the kernel, so it imports nothing of ours. If any of it has no effect, the cost
is only a needless run.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import sys
from importlib import machinery
from typing import Any

_INSTALLED = ("site-packages", "dist-packages", os.path.dirname(os.__file__))


class _AnyName:
    def __contains__(self, name: object) -> bool:
        return True


class _Finder(machinery.FileFinder):
    """It tries each name, where its parent would list the folder."""

    def _fill_cache(self) -> None:
        self._path_cache = _AnyName()


class _Loader(machinery.SourceFileLoader):
    def path_stats(self, path: str) -> Any:
        """So no bytecode is used, which can outlive a quick edit that keeps the size."""
        raise OSError


def _is_installed(path: str) -> bool:
    return any(part in path for part in _INSTALLED)


def _find(path: str) -> _Finder:
    if _is_installed(path) or not os.path.isdir(path):
        raise ImportError
    loaders: Any = (
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_Loader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    return _Finder(path, *loaders)


def install(hint: str) -> None:
    def say(word: str) -> None:
        os.access(hint + word, os.F_OK)

    def audit(event: str, _: Any) -> None:
        """Two idioms look for a file, and go on in the same way whether or not it is there."""
        if event in ("os.mkdir", "open"):
            with contextlib.suppress(ValueError):
                caller = sys._getframe(1)
                module = caller.f_globals.get("__name__", "").partition(".")[0]
                if event == "open" and (module, caller.f_code.co_name) == ("PIL", "save"):
                    say("unlook")
                elif module in ("os", "pathlib") and caller.f_locals.get("exist_ok"):
                    say("either")

    metadata: Any = importlib.metadata
    children = metadata.FastPath.children

    def packages_in(folder: Any) -> Any:
        say("packages")
        try:
            return children(folder)
        finally:
            say("")

    metadata.FastPath.children = packages_in
    sys.addaudithook(audit)
    sys.path_hooks.insert(0, _find)
    for path in [path for path in sys.path_importer_cache if not _is_installed(path)]:
        del sys.path_importer_cache[path]
    for module in list(sys.modules.values()):  # what the template loaded, before any tracing
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not _is_installed(path):
            os.access(path, os.F_OK)
