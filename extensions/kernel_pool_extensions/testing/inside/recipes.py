"""An input is a recipe: plain data and `Call`s, from which each call gets new arguments.

A recipe crosses to the host as a form, which is a tree of JSON and never source text.
"""

from __future__ import annotations

import ast
import collections
import dataclasses
import datetime
import enum
import functools
import importlib
import inspect
import sys
from typing import Any

Form = dict[str, Any]

CONSTRUCTORS = {
    "builtins": "bytearray complex frozenset iter range set",
    "collections": "Counter OrderedDict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "ipaddress": "IPv4Address IPv4Network IPv6Address IPv6Network",
    "numpy": "array",
    "pathlib": "Path PurePosixPath",
    "uuid": "UUID",
}
"""All that a test may call to make a value, besides the project's own classes."""
LAMBDAS = {
    0: ("lambda: 1", "lambda: None"),
    1: (
        *("lambda x: x", "lambda x: x * x - 2", "lambda x: 2 * x", "lambda x: -x", "lambda x: 0"),
        *("lambda x: x > 1", "lambda x: x - 1", "lambda x: True", "lambda x: str(x)"),
    ),
    2: ("lambda x, y: x + y", "lambda x, y: x - y", "lambda x, y: x < y", "lambda x, y: y"),
    3: ("lambda x, y, z: x + y + z",),
}
"""All that a test may pass as a function, by the number of arguments."""
SCALARS = (type(None), bool, int, float, str, bytes)
UNMADE = "cannot be given its arguments"
"""Why a call is refused if its recipe fails to build."""
own_folders: list[str] = []
"""The project's folders. A test may name only the classes that are defined in them."""

_FROM_TEXT = "Decimal UUID PurePosixPath IPv4Address IPv4Network IPv6Address IPv6Network".split()


class NoRecipe(Exception):
    """The value cannot be written in a test."""


class Call:
    """A call to make. `given` is its arguments or its keywords, or None to name it uncalled."""

    __slots__ = ("given", "module", "name")

    def __init__(self, module: str, name: str, given: Any = None) -> None:
        self.module, self.name, self.given = module, name, given

    def __repr__(self) -> str:
        return self.name if self.given is None else f"{self.name}{self.given!r}"

    def __eq__(self, other: object) -> bool:
        return type(other) is Call and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def build(recipe: Any) -> Any:
    kind = type(recipe)
    if kind is list or kind is tuple:
        return kind([each if type(each) in SCALARS else build(each) for each in recipe])
    if kind is dict:
        return {build(key): build(value) for key, value in recipe.items()}
    if kind is not Call:
        return recipe
    found, given = named(recipe.module, recipe.name), build(recipe.given)
    if given is None:
        return found
    return found(**given) if type(given) is dict else found(*given)


def named(module: str, name: str) -> Any:
    if module == "lambda":
        return _lambda(name)
    found = sys.modules.get(module) or importlib.import_module(module)
    return functools.reduce(getattr, name.split("."), found)


@functools.cache
def _lambda(text: str) -> Any:
    return eval(text)  # kpool: ignore[S307]


def is_own(kind: type) -> bool:
    """Whether it is a class of the project that a test can import."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    if not path.startswith(tuple(own_folders)) or "site-packages" in path:
        return False
    try:
        return named(kind.__module__, kind.__qualname__) is kind
    except AttributeError:
        return False


def recipe_of(value: Any, depth: int = 0) -> Any:
    """A recipe that builds the value, or raises NoRecipe. For an object it is only a guess."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if depth > 12:
        raise NoRecipe
    inner = functools.partial(recipe_of, depth=depth + 1)
    if kind is list or kind is tuple:
        return kind(map(inner, value))
    if kind is dict or kind is collections.defaultdict:
        return {inner(key): inner(each) for key, each in value.items()}
    if kind is set or kind is frozenset:
        return Call("builtins", kind.__name__, (sorted(map(inner, value), key=repr),))
    if isinstance(value, type) and (value.__module__ == "builtins" or is_own(value)):
        return Call(value.__module__, value.__qualname__)
    if not is_own(kind):
        return _library_call(value, inner)
    if isinstance(value, enum.Enum):
        if value.name in type(value).__members__:
            return Call(kind.__module__, f"{kind.__qualname__}.{value.name}")
        return Call(kind.__module__, kind.__qualname__, (inner(value.value),))
    return Call(kind.__module__, kind.__qualname__, inner(_keywords(value)))


def _keywords(value: Any) -> dict[str, Any]:
    try:
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value) if field.init]
        else:
            names = list(inspect.signature(type(value)).parameters)
        return {name: getattr(value, name) for name in names}
    except (AttributeError, TypeError, ValueError):
        raise NoRecipe from None


def _library_call(value: Any, inner: Any) -> Call:
    module, name = type(value).__module__.partition(".")[0], type(value).__name__
    if (module, name) == ("numpy", "ndarray"):
        return Call(module, "array", (inner(value.tolist()),))
    if (module, name) == ("pathlib", "PosixPath"):
        return Call(module, "Path", (str(value),))
    if name not in CONSTRUCTORS.get(module, "").split():
        raise NoRecipe
    if module == "datetime":
        return Call(module, name, inner(_calendar_arguments(value)))
    if name in _FROM_TEXT:
        return Call(module, name, (str(value),))
    arguments = {
        "bytearray": lambda: (bytes(value),),
        "complex": lambda: (value.real, value.imag),
        "range": lambda: (value.start, value.stop, value.step),
        "deque": lambda: (list(value),),
        "Fraction": lambda: (value.numerator, value.denominator),
    }
    return Call(module, name, inner(arguments.get(name, lambda: (dict(value),))()))


def _calendar_arguments(value: Any) -> Any:
    if isinstance(value, datetime.timezone):
        return (value.utcoffset(None),)
    if isinstance(value, datetime.timedelta):
        parts = {name: getattr(value, name) for name in ("days", "seconds", "microseconds")}
        return {name: part for name, part in parts.items() if part}
    names = "year month day hour minute second microsecond tzinfo".split()
    found = [getattr(value, name) for name in names if hasattr(value, name)]
    while not found[-1] and len(found) > 1:
        found.pop()
    return tuple(found)


def form(kind: str, text: str = "", parts: Any = ()) -> Form:
    return {"kind": kind, "text": text, "parts": list(parts)}


def form_of(recipe: Any) -> Form:
    kind = type(recipe)
    if kind in SCALARS:
        return form("float" if kind is float else "literal", ascii(recipe))
    if kind is dict:
        return form("dict", "", [form_of(each) for pair in recipe.items() for each in pair])
    if kind is not Call:
        return form(kind.__name__, "", map(form_of, recipe))
    if recipe.module == "lambda":
        return form("lambda", recipe.name)
    place, given = f"{recipe.module}:{recipe.name}", recipe.given
    if given is None:
        return form("name", place)
    if type(given) is dict:
        return form("call", place, [keyword(key, form_of(each)) for key, each in given.items()])
    return form("call", place, map(form_of, given))


def keyword(name: str, value: Form) -> Form:
    return form("keyword", name, [value])


def from_form(given: Form) -> Any:
    """The inverse of `form_of`. A keyword argument comes back as a pair."""
    kind, text, parts = given["kind"], given["text"], [*map(from_form, given["parts"])]
    module, _, name = text.partition(":")
    has_keywords = bool(parts) and given["parts"][0]["kind"] == "keyword"
    return {
        "literal": lambda: ast.literal_eval(text),
        "float": lambda: float(text),
        "list": lambda: parts,
        "tuple": lambda: tuple(parts),
        "dict": lambda: dict(zip(parts[::2], parts[1::2])),
        "keyword": lambda: (text, parts[0]),
        "lambda": lambda: Call("lambda", text),
        "name": lambda: Call(module, name),
        "call": lambda: Call(module, name, dict(parts) if has_keywords else tuple(parts)),
    }[kind]()
