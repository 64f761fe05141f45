"""Tells the tracer what Python does that system calls do not show, or show as more than it is.

Importing lists the notebook's folder, so any new file there would run it again. And every `stat`
returns a file's times, though few programs use them.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import posix
import sys
import time
from collections.abc import Iterator
from importlib import machinery
from types import FrameType
from typing import Any

from ..workdir import imports
from .marks import FIELDS, HINT

_INSTALLED = ("site-packages", "dist-packages", os.path.dirname(os.__file__))
_LONGEST_HINT = 4000  # it travels as a path
_CLOCK_STEP = 0.02  # seconds, in which a folder can change again and keep its time


class _AnyName:
    def __contains__(self, name: object) -> bool:
        return True


class _Finder(machinery.FileFinder):
    """An import finder that depends on the names which it seeks, and not on its folder's list.

    Most names are not there, and it tells the tracer so in one call.
    """

    def __init__(self, path: str, *loaders: Any) -> None:
        super().__init__(path, *loaders)
        self._endings = ["", *machinery.all_suffixes()]
        self._listed: tuple[object, str, set[str]] = None, path, set()

    def find_spec(self, fullname: str, target: Any = None) -> Any:
        name = fullname.rpartition(".")[2]
        with contextlib.suppress(OSError):
            real, stems = self._look()
            paths = [f"{real}/{name}{each}" for each in self._endings]
            hint = "found " + "\n".join(paths)
            if "\n" not in paths[0] and len(os.fsencode(hint)) < _LONGEST_HINT:
                _say(hint)
                if name not in stems:
                    return None
        return super().find_spec(fullname, target)

    def _look(self) -> tuple[str, set[str]]:
        """The folder's real path, which changes with a link, and its names up to their dots."""
        info = posix.stat(self.path)
        if (version := (info.st_ino, info.st_ctime_ns)) != self._listed[0]:
            is_settled = time.time() > info.st_ctime + _CLOCK_STEP
            with _listing_packages():
                stems = {each.partition(".")[0] for each in posix.listdir(self.path)}
            self._listed = version if is_settled else None, os.path.realpath(self.path), stems
        return self._listed[1:]

    def _fill_cache(self) -> None:
        self._path_cache = _AnyName()


class _Loader(machinery.SourceFileLoader):
    def path_stats(self, path: str) -> Any:
        """Use no bytecode, which can outlive a quick edit that keeps the file's size."""
        raise OSError


def _say(hint: str) -> None:
    posix.access(HINT + hint, os.F_OK)  # the runner wraps those of `os`


@contextlib.contextmanager
def _listing_packages() -> Iterator[None]:
    """In this block, only the names of packages' metadata count in a folder that is listed."""
    _say("packages")
    try:
        yield
    finally:
        _say("")


def _is_installed(path: str) -> bool:
    return any(part in path for part in _INSTALLED)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("kpool", "_kpool"))


def _find(path: str) -> _Finder:
    if _is_installed(path) or not os.path.isdir(path):
        raise ImportError
    loaders: Any = (
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_Loader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    return _Finder(path, *loaders)


def _tell_of_reads(field: str) -> None:
    """Tell the tracer when the notebook's own code reads this field of a file's status.

    Libraries read such fields only for caches and copies.
    """
    read = vars(os.stat_result)[field].__get__

    def told(info: os.stat_result) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name in ("getmtime", "getctime", "owner", "group") and caller.f_back:
            caller = caller.f_back
        place = caller.f_code.co_filename
        if not (_is_ours(caller) or place.startswith("<frozen") or _is_installed(place)):
            _say(f"{field} {info.st_dev} {info.st_ino}")
        return read(info)

    setattr(os.stat_result, field, property(told))


def install(hasten: bool) -> None:
    for field in FIELDS:
        _tell_of_reads(field)

    def audit(event: str, _: Any) -> None:
        """Two idioms look for a file, and go on in the same way whether or not it is there."""
        if event in ("os.mkdir", "open"):
            with contextlib.suppress(ValueError):
                caller = sys._getframe(1)
                while _is_ours(caller) and caller.f_back:
                    caller = caller.f_back
                module = caller.f_globals.get("__name__", "").partition(".")[0]
                if event == "open" and (module, caller.f_code.co_name) == ("PIL", "save"):
                    _say("unlook")
                elif module in ("os", "pathlib") and caller.f_locals.get("exist_ok"):
                    _say("either")

    metadata: Any = importlib.metadata
    children = metadata.FastPath.children

    def packages_in(folder: Any) -> Any:
        with _listing_packages():
            return children(folder)

    metadata.FastPath.children = packages_in
    sys.addaudithook(audit)
    sys.path_hooks.insert(0, _find)
    for path in [path for path in sys.path_importer_cache if not _is_installed(path)]:
        del sys.path_importer_cache[path]
    for name, module in [*sys.modules.items()]:  # what the template loaded, before any tracing
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and not (_is_installed(path) or name.startswith("_kpool")):
            posix.access(path, os.F_OK)
    if hasten:
        _hasten_imports()


def _hasten_imports() -> None:
    """Name installed modules to the tracer many at a time, and not by six calls for each."""
    told, batch = set(), bytearray()

    def send() -> None:
        names, batch[:] = bytes(batch), b""
        if names:
            _say(f"found {os.fsdecode(names)}")

    def gather(path: str) -> None:
        if path not in told and "/__pycache__/" not in path:
            told.add(path)
            if len(batch) + len(name := os.fsencode(path)) > _LONGEST_HINT:
                send()
            batch.extend(name + b"\n")

    imports.listeners.append(gather)
    imports.hasten()
    sys.modules["IPython"].get_ipython().events.register("post_execute", send)
