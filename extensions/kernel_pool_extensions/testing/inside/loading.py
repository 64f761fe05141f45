"""Imports the user's module, and calls its functions with recipes."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from types import CodeType, ModuleType
from typing import Any

from . import recipes

YIELDS = 25
"""How many items are taken from a result that is an iterator."""


def open_paths(order: dict[str, Any]) -> None:
    """Put the project on the path after the standard library, which it must not hide."""
    installed = [at for at, path in enumerate(sys.path) if path.endswith("-packages")]
    standard = [at for at, path in enumerate(sys.path) if path.endswith("lib-dynload")]
    at = standard[0] + 1 if standard else min(installed, default=len(sys.path))
    sys.path[at:at] = order["paths"]
    sys.dont_write_bytecode = True
    recipes.own_folders[:] = [path.rstrip("/") + "/" for path in order["paths"]]


def load(order: dict[str, Any], code: CodeType | None = None, **names: Any) -> ModuleType:
    """Run the module anew, from `code` if that is given, and with `names` among its globals."""
    name, path = order["module"], order["file"]

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            vars(module).update(names)
            exec(code or self.source_to_code(self.get_data(path), path), vars(module))

    class Finder:
        """Finds the module, also when its own package imports it first."""

        @staticmethod
        def find_spec(wanted: str, *_: Any) -> Any:
            if wanted != name:
                return None
            return importlib.util.spec_from_file_location(name, path, loader=Loader(name, path))

    sys.modules.pop(name, None)
    sys.meta_path.insert(0, Finder)  # pyright: ignore[reportArgumentType]
    try:
        return importlib.import_module(name)
    finally:
        sys.meta_path.remove(Finder)  # pyright: ignore[reportArgumentType]


def tree_of(order: dict[str, Any]) -> ast.Module:
    with open(order["file"], "rb") as file:
        return ast.parse(file.read(), order["file"])


class Target:
    """A function, a constructor, or a method or a property, whose object is the input `self`."""

    def __init__(self, module: ModuleType, name: str) -> None:
        self.name = name
        owner, _, self.last = name.rpartition(".")
        self.owner = recipes.named(module.__name__, owner) if owner else None
        declared = inspect.getattr_static(self.owner or module, self.last)
        self.function: Any = getattr(self.owner or module, self.last)
        if not owner or isinstance(declared, (staticmethod, classmethod)):
            self.style = "function"
        elif self.last in ("__init__", "__post_init__", "__new__"):
            self.style, self.function = "constructor", self.owner
        else:
            self.style = "method" if callable(declared) else "property"
        listed = [] if self.style == "property" else _parameters(self.function)
        self.parameters = listed[1:] if self.style == "method" else listed
        self.has_self = self.style in ("method", "property")

    def arranged(self, case: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arrange a case as arguments and keywords. One with a default goes by keyword if
        it can.
        """
        arguments, keywords = [], {}
        is_spread = any(p.kind == p.VAR_POSITIONAL and case.get(p.name) for p in self.parameters)
        for each in self.parameters:
            by_place = each.kind == each.POSITIONAL_ONLY or (
                each.kind == each.POSITIONAL_OR_KEYWORD
                and (is_spread or each.default is each.empty)
            )
            if each.kind == each.VAR_POSITIONAL:
                arguments += case.get(each.name, ())
            elif each.kind == each.VAR_KEYWORD:
                keywords.update(case.get(each.name, {}))
            elif each.name in case and by_place:
                arguments.append(case[each.name])
            elif each.name in case:
                keywords[each.name] = case[each.name]
        return arguments, keywords

    def call(self, receiver: Any, arguments: Any, keywords: Any) -> Any:
        """Call the target. Set `how` to returned, awaited, listed, or begun for a long iterator."""
        self.how = "returned"
        found = getattr(receiver, self.last) if self.has_self else self.function
        result = found if self.style == "property" else found(*arguments, **keywords)
        if inspect.iscoroutine(result):
            import asyncio

            self.how = "awaited"
            return asyncio.run(result)
        if isinstance(result, Iterator) and self.style != "constructor":
            self.how = "listed"
            result = list(islice(result, YIELDS))
            self.how = "listed" if len(result) < YIELDS else "begun"
        return result


def _parameters(function: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def cache_clearers(module: ModuleType) -> list[Callable[[], None]]:
    """The functions that empty the module's caches, since a cached call shows no branches."""
    found = []
    for each in list(vars(module).values()):
        with contextlib.suppress(Exception):
            found += [each.cache_clear] if type(each).__module__ == "functools" else []
    return found
