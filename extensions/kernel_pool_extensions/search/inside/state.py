"""Remembers what mutable objects hold, so that no candidate sees what another did to them."""

from __future__ import annotations

import collections
import functools
import os
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

_MOST_OBJECTS = 20_000
_PLAIN = {int, float, str, bool, bytes, type(None)}


class State:
    """All that can be reached from the roots through containers and the project's own objects."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        waiting, seen = collections.deque(roots), set()
        while waiting and len(seen) < _MOST_OBJECTS:
            if type(thing := waiting.popleft()) not in _PLAIN and id(thing) not in seen:
                seen.add(id(thing))
                waiting += self._keep(thing)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, thing: Any) -> Iterable[Any]:
        """Returns what it holds."""
        if isinstance(thing, list):
            self._undo.append(functools.partial(thing.__setitem__, slice(None), list(thing)))
            return thing
        if isinstance(thing, (dict, set, collections.deque)):
            fill = thing.extend if isinstance(thing, collections.deque) else thing.update
            self._undo += thing.clear, functools.partial(fill, thing.copy())
            return [*thing, *thing.values()] if isinstance(thing, dict) else thing
        if isinstance(thing, (tuple, frozenset)):
            return thing
        if isinstance(thing, types.ModuleType):
            return self._keep_variables(thing, vars(thing))
        if callable(thing):
            return self._keep_code(thing)
        return [vars(thing)] if is_ours(type(thing)) and hasattr(thing, "__dict__") else []

    def _keep_variables(self, owner: Any, variables: Any) -> list[Any]:
        data = {name: value for name, value in variables.items() if not name.startswith("__")}
        for name, value in data.items():
            if not (callable(value) or hasattr(value, "__get__") or type(value) is type(os)):
                self._undo.append(functools.partial(setattr, owner, name, value))
        return [value for value in data.values() if not isinstance(value, types.ModuleType)]

    def _keep_code(self, thing: Any) -> list[Any]:
        if not is_ours(thing):
            return []
        if isinstance(thing, type):
            return self._keep_variables(thing, vars(thing)) if type(thing) is type else []
        if hasattr(thing, "cache_clear"):
            self._undo.append(thing.cache_clear)
        cells = [cell for cell in getattr(thing, "__closure__", None) or () if _is_full(cell)]
        defaults = getattr(thing, "__defaults__", None), getattr(thing, "__kwdefaults__", None)
        attributes = getattr(thing, "__dict__", {}).values()
        return [*defaults, *(cell.cell_contents for cell in cells), *attributes]


def _is_full(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def is_ours(thing: Any) -> bool:
    """Whether a class or a function was defined in the project."""
    return _is_our_module(getattr(thing, "__module__", None) or "")


@functools.lru_cache(None)
def _is_our_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return file.startswith(os.getcwd() + "/")
