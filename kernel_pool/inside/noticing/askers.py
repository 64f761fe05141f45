"""Tells from the stack whether it is the project's code that asks for something, or a library."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + "/"
_INSTALLED = (_OURS, os.path.dirname(os.__file__) + "/", f"{sys.prefix}/bin/")
# These do just what their caller asks, with names that they derive from its arguments.
_ON_BEHALF = {"os", "posixpath", "genericpath", "pathlib", "glob", "shutil", "configparser"}
_ON_BEHALF |= {"collections", "_collections_abc", "string"}
# To these it is all the same whether the thing is there.
_INDIFFERENT = {"makedirs", "mkdir", "realpath", "_joinrealpath", "resolve", "rmtree", "which"}
_INDIFFERENT |= {"_rmtree_safe_fd_step", "expanduser", "get_terminal_size", "setitem"}


class Askers:
    def __init__(self, project: tuple[str, ...]) -> None:
        self._project = project

    def is_own(self, frame: FrameType | None) -> bool:
        """Whether the frame runs a cell, or a module of the project."""
        return frame is not None and self.is_own_module(frame.f_globals)

    def is_own_module(self, names: dict[str, Any]) -> bool:
        if (name := str(names.get("__name__"))).startswith("kernel_pool"):  # even in its checkout
            return False
        is_main = name == "__main__"
        if not isinstance(file := names.get("__file__"), str):
            return is_main
        is_near = is_main or file[:1] != "/" or file.startswith(self._project)
        return is_near and "-packages/" not in file and not file.startswith(_INSTALLED)

    def caller(self) -> FrameType | None:
        """The nearest frame that is neither ours nor one that acts on behalf of its caller."""
        for frame in frames():
            if frame.f_code.co_name in _INDIFFERENT and not self.is_own(frame):
                return None
            module = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_ours = frame.f_code.co_filename.startswith(_OURS)
            if not is_ours and (module not in _ON_BEHALF or self.is_own(frame)):
                return frame
        return None

    def project_asks(self, is_it: Callable[[Any], bool]) -> bool:
        """Whether the project's code made this lookup: directly, or by passing a library an
        argument for which `is_it` is true.
        """
        frame, called = self.caller(), None
        while frame and not self.is_own(frame):
            frame, called = frame.f_back, frame
        return frame is not None and (called is None or any(map(is_it, _arguments(called))))


def frames() -> Iterator[FrameType]:
    frame = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _arguments(frame: FrameType) -> Iterator[Any]:
    code, values = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount + bin(code.co_flags & 12).count("1")
    value: Any
    for value in map(values.get, code.co_varnames[:count]):
        yield value
        if type(value) in (tuple, list, dict) and len(value) < 100:
            yield from value.values() if type(value) is dict else value
