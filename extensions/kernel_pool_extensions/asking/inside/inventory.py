"""Lists a Python session's variables. It runs in a throwaway fork."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import inspect
import itertools
import pickle
import reprlib
import types
from collections.abc import Mapping
from typing import Any

_COLUMNS, _ROWS = 60, 3


def variables() -> dict[str, Any]:
    shell = __import__("IPython").get_ipython()
    ours, absent = shell.user_ns_hidden, object()
    return {
        name: value
        for name, value in shell.user_ns.items()
        if ours.get(name, absent) is not value
        if not (name.startswith("__") or (name.strip("_i0123456789") == "" and name[0] == "_"))
    }


def schemas(with_values: bool) -> dict[str, str]:
    found = {}
    for name, value in variables().items():
        found[name] = type(value).__name__
        with contextlib.suppress(Exception):
            found[name] = _schema(value)
            if with_values and not _is_code(value):
                found[name] += f" = {_sample(value)}"
    return found


def fingerprints(code: str) -> dict[str, str | None]:
    """Hash each variable. One that cannot be hashed gets None if `code` may reach it."""
    everything = variables()
    found = {name: _fingerprint(value) for name, value in everything.items()}
    reached = _reachable_names(code, everything)
    return {
        name: fingerprint or (None if name in reached else str(id(everything[name])))
        for name, fingerprint in found.items()
    }


def _schema(value: Any) -> str:
    kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    kind = kind.removeprefix("builtins.").removeprefix("__main__.")
    if inspect.ismodule(value):
        return f"the module {value.__name__}"
    if _is_code(value):
        return f"{kind}({', '.join(inspect.signature(value).parameters)})"
    if hasattr(value, "columns") and hasattr(value, "dtypes"):
        columns = itertools.islice(zip(value.columns, value.dtypes), _COLUMNS)
        return f"{kind} of {len(value)} rows: " + ", ".join(f"{n!r} {t}" for n, t in columns)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{kind} of {value.dtype}, shape {tuple(value.shape)}"
    if isinstance(value, Mapping) and value:  # its keys may well be data
        key, item = next(iter(value.items()))
        return f"{kind} of {len(value)} {type(key).__name__}: {type(item).__name__}"
    if isinstance(value, (list, tuple, set)) and value:
        return f"{kind} of {len(value)} {_item_schema([*itertools.islice(value, 20)])}"
    return kind


def _item_schema(items: list[Any]) -> str:
    """Name the items' type. For dicts that all have the same keys, list those as columns."""
    first = items[0]
    if len(items) > 1 and all(
        isinstance(each, dict) and each.keys() == first.keys() for each in items
    ):
        fields = itertools.islice(first.items(), _COLUMNS)
        return "dict: " + ", ".join(f"{name!r} {type(item).__name__}" for name, item in fields)
    return type(first).__name__


def _sample(value: Any) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 2000  # the host masks secrets, and then cuts
    if hasattr(value, "to_dict") and hasattr(value, "columns"):
        value = value.head(_ROWS).to_dict("records")
    return short.repr(value)


def _is_code(value: Any) -> bool:
    return inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value)


def _fingerprint(value: Any) -> str | None:
    if inspect.ismodule(value):
        return str(id(value))
    digest = hashlib.blake2b()
    pickler = _Pickler(types.SimpleNamespace(write=digest.update), 5)  # type: ignore
    try:
        pickler.dump(value)
        if getattr(value, "__module__", "") == "__main__" and _is_code(value):
            pickler.dump({k: v for k, v in vars(value).items() if not hasattr(v, "__get__")})
    except Exception:
        return None
    return f"{id(value)} {digest.hexdigest()[:24]}"


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> str | None:
        """Stand for a function, a module or a class by its id, as it may not be picklable."""
        is_plain = isinstance(obj, (types.FunctionType, types.ModuleType, type))
        return str(id(obj)) if is_plain else None


def _reachable_names(code: str, everything: dict[str, Any]) -> set[str]:
    """The names in the code, and in the session's functions and classes that it may call."""
    try:
        names = [node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    except SyntaxError:  # it has magics
        return {*everything}
    for name in names:  # the list grows during the loop
        value = everything.get(name)
        kinds = value.__mro__ if inspect.isclass(value) else type(value).__mro__
        for each in [value, *(member for kind in kinds for member in vars(kind).values())]:
            each = getattr(each, "fget", None) or inspect.getattr_static(each, "__wrapped__", each)
            if inspect.isfunction(each) and each.__module__ == "__main__":
                names += {*_names_in(each.__code__)}.difference(names)
    return {*everything} if {"globals", "vars", "locals", "get_ipython"} & {*names} else {*names}


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for each in code.co_consts if inspect.iscode(each) for name in _names_in(each))
    return [*code.co_names, *inner]
