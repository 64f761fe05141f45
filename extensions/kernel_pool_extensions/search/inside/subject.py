"""The loaded program and its tests, in which an edit can be put in place and undone quickly."""

from __future__ import annotations
import __future__

import ast
import collections
import contextlib
import functools
import gc
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from .finding import Script, Test, is_skip
from .imports import import_name
from .screening import Metered

_MOST_OBJECTS = 20_000
_PLAIN = {int, float, str, bool, bytes, type(None)}

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_FUTURE = __future__.annotations.compiler_flag

Splice = tuple[int, int, str]
NO_EDIT: Splice = (0, 0, "")


class State:
    """The contents of each container and project object that can be reached from the roots.

    Restoring them keeps one candidate from seeing what another has changed.
    """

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
        """Note how to restore one object. Returns the objects that it holds."""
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


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [code, *(found for each in inner for found in codes_in(each))]


class _Unit:
    """An outermost function or method, or a statement outside them, that compiles by itself."""

    def __init__(self, text: str, place: dict[str, Any], functions: list[Any]) -> None:
        self.start, self.end, self.head = place["start"], place["end"], place["head"]
        self.name, self.owner, self.functions = place["name"], place["owner"], functions
        body = text[self.start : self.end]
        # In a class of the same name, `super()` and private names work as they did.
        prefix = f"class {self.owner}:\n" if self.owner else "if 1:\n" * body[0].isspace()
        self._shift, self._metered = len(prefix) - self.start, Metered(f"{prefix}{body}\n")
        self._flags = functions[0].__code__.co_flags & _FUTURE if functions else 0

    def compiled(self, path: str, start: int, end: int, new: str) -> types.CodeType:
        text = self._metered.edited(start + self._shift, end + self._shift, new)
        return compile(text, path, "exec", self._flags, dont_inherit=True)

    def install(self, outer: types.CodeType) -> None:
        for name in filter(None, (self.owner, self.name)):
            outer = next(c for c in outer.co_consts if getattr(c, "co_name", None) == name)
        for function in self.functions:
            function.__code__ = outer


class Swapped:
    """The tests are collected once, and an edit changes only the code of its function."""

    def __init__(self, order: dict[str, Any], tests: list[Test]) -> None:
        self.path, self.text, self.tests = order["path"], order["text"], tests
        self.modules = _modules(self.path) or [importlib.import_module(import_name(self.path)[1])]
        ours = [
            each
            for each in gc.get_objects()
            if type(each) is types.FunctionType and _is_file(each.__code__.co_filename, self.path)
        ]
        self._units = []
        for place in order["units"]:
            functions = [each for each in ours if _key(each.__code__) == _key_of(place)]
            if functions or not place["name"]:
                self._units.append(_Unit(self.text, place, functions))
        self._originals = {
            unit: unit.compiled(self.path, unit.start, unit.start, "") for unit in self._units
        }
        self._undo: list[Callable[[], object]] = []
        self._shared = State([*self.modules, *_used_by_tests(order["test_path"])])
        self._own = [State([test.data]) for test in tests]

    def load(self, tree: ast.Module | None = None) -> None:
        """Put fuel meters in every function, or else give the functions the code of `tree`."""
        if tree is None:
            for unit in filter(lambda each: each.functions, self._units):
                unit.install(self._originals[unit])
            return
        found = {_key(c): c for c in codes_in(compile(tree, self.path, "exec", dont_inherit=True))}
        for function in self.functions:
            function.__code__ = found[_key(function.__code__)]

    @property
    def functions(self) -> list[Any]:
        return [function for unit in self._units for function in unit.functions]

    def apply(self, start: int, end: int, new: str) -> None:
        """Undo the last edit, and apply this one. It may raise anything."""
        while self._undo:
            self._undo.pop()()
        self._shared.restore()
        if (start, end, new) == NO_EDIT:
            return
        unit = next(each for each in self._units if each.start <= start <= each.end)
        code = unit.compiled(self.path, start, end, new)
        if unit.functions:
            self._undo.append(lambda: unit.install(self._originals[unit]))
            unit.install(code)
        if end < unit.head:
            self._define(unit, code)

    def _define(self, unit: _Unit, code: types.CodeType) -> None:
        """Run an edited constant, class attribute or list of defaults again."""
        for module in self.modules:
            made: dict[str, Any] = {}
            exec(code, vars(module), made)
            home = getattr(module, unit.owner) if unit.owner else module
            if unit.owner:
                made = {
                    k: v for k, v in vars(made[unit.owner]).items() if k[:2] != "__" or unit.name
                }
            for function in unit.functions:
                for name in ("__defaults__", "__kwdefaults__"):
                    new = getattr(made[unit.name], "__wrapped__", made[unit.name])
                    self._set(function, name, getattr(new, name))
            for name, value in () if unit.name else made.items():
                self._set(home, name, value)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        old = getattr(owner, name)
        self._undo.append(lambda: setattr(owner, name, old))
        setattr(owner, name, value)

    def run(self, number: int) -> None:
        self._own[number].restore()
        self.tests[number].run()


class Rerun:
    """For tests that run as their file does: the program and the file run anew for each edit."""

    def __init__(self, order: dict[str, Any]) -> None:
        self.path, self.text = order["path"], order["text"]
        self._script, self._metered = Script(order["test_path"]), Metered(self.text)
        self._is_one_file = self.path == order["test_path"]
        self._checks = self._script.compiled(self._script.tree.body)
        self._code = self._checks
        self.modules: list[Any] = []
        self.tests = [Test(self._script.name, self._run_all)]
        self.on_step: Callable[[Test], None] | None = None
        """If set, it is called with each part of the file, which it must run as a test."""
        sys.meta_path.insert(0, self)

    def load(self, tree: ast.Module | None = None) -> None:
        self._tree = tree
        if tree is not None:
            self._code = compile(tree, self.path, "exec", dont_inherit=True)

    @property
    def functions(self) -> list[Any]:
        found = [each for module in self.modules for each in vars(module).values()]
        found += [each for kind in found if isinstance(kind, type) for each in vars(kind).values()]
        plain = (each for each in found if type(each) is types.FunctionType)
        return [each for each in plain if each.__code__.co_filename == self.path]

    def apply(self, start: int, end: int, new: str) -> None:
        text = self._metered.edited(start, end, new)
        self._code = compile(text, self.path, "exec", dont_inherit=True)

    def run(self, number: int) -> None:
        self.tests[number].run()

    def _run_all(self) -> None:
        for module in self.modules:
            name = module.__name__
            while name:  # its packages too, which may have taken names from it
                sys.modules.pop(name, None)
                name = name.rpartition(".")[0]
        self.modules.clear()
        if self.on_step:
            for step in self._script.steps(self._tree if self._is_one_file else None):
                self.on_step(step)
        else:
            self._script.load(self._code if self._is_one_file else self._checks)
        if self._is_one_file:
            self.modules.append(self._script.module)
        for test in self._script.defined():
            (self.on_step or _run_unless_skipped)(test)

    def find_spec(self, name: str, *arguments: Any) -> Any:
        """Act as the finder of the program's module, under whatever name it is imported."""
        if name.rpartition(".")[2] != import_name(self.path)[1].rpartition(".")[2]:
            return None
        for finder in sys.meta_path[1:]:
            if finder is not self and (spec := finder.find_spec(name, *arguments)):
                if _is_file(spec.origin or "", self.path):
                    spec.loader = self  # pyright: ignore[reportAttributeAccessIssue]
                return spec
        return None

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        self.modules.append(module)
        exec(self._code, vars(module))


def _run_unless_skipped(test: Test) -> None:
    try:
        test.run()
    except BaseException as error:
        if not is_skip(error):
            raise


def forget_project() -> None:
    """Unload the project's modules, after a collection that failed half way."""
    here = os.getcwd() + "/"
    for name, module in list(sys.modules.items()):
        if (getattr(module, "__file__", None) or "").startswith(here):
            del sys.modules[name]


def _is_file(name: str, path: str) -> bool:
    return name.endswith(os.path.basename(path)) and os.path.abspath(name) == path


def _modules(path: str) -> list[Any]:
    found = []
    for module in list(sys.modules.values()):
        with contextlib.suppress(Exception):
            found += [module] if _is_file(vars(module).get("__file__") or "", path) else []
    return found


def _key(code: types.CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _key_of(place: dict[str, Any]) -> tuple[str, int]:
    return place["name"], place["line"]


def _used_by_tests(path: str) -> list[Any]:
    """The data at the top of the test file that its functions name."""
    with open(path, "rb") as file:
        functions = (n for n in ast.walk(ast.parse(file.read())) if isinstance(n, _FUNCTIONS))
    bodies = (node for function in functions for each in function.body for node in ast.walk(each))
    names = {node.id for node in bodies if isinstance(node, ast.Name)}
    found = [value for m in _modules(path) for name, value in vars(m).items() if name in names]
    return [value for value in found if not isinstance(value, types.ModuleType)]
