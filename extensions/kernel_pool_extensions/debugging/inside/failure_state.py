"""Describes the state in which a Python exception was raised. It runs in a throwaway process."""

from __future__ import annotations

import ast
import builtins
import contextlib
import importlib
import importlib.util
import inspect
import itertools
import linecache
import os
import pkgutil
import re
import reprlib
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

_MAX_NAMES = 3000
_ALIASES = {
    "np": "numpy",
    "pd": "pandas",
    "plt": "matplotlib.pyplot",
    "mpl": "matplotlib",
    "sns": "seaborn",
    "pl": "polars",
    "pa": "pyarrow",
    "nx": "networkx",
    "tf": "tensorflow",
    "px": "plotly.express",
    "go": "plotly.graph_objects",
    "sm": "statsmodels.api",
    "sp": "scipy",
    "dt": "datetime",
    "nn": "torch.nn",
    "xr": "xarray",
    "alt": "altair",
    "ET": "xml.etree.ElementTree",
}
_PROVIDERS = (
    "math collections itertools functools datetime pathlib dataclasses typing decimal fractions "
    "statistics heapq bisect random copy time enum abc io contextlib operator string pprint glob "
    "textwrap uuid os.path urllib.parse concurrent.futures json"
).split()
_THIRD_PARTY = (
    "pandas numpy scipy sklearn.model_selection sklearn.metrics sklearn.linear_model "
    "sklearn.preprocessing sklearn.ensemble sklearn.cluster sklearn.pipeline"
).split()
_SIMPLE = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.expr_context, ast.Slice)
_SIMPLE += (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 2000  # the host masks secrets, and then cuts
_brief.maxlist = _brief.maxtuple = _brief.maxdict = _brief.maxset = 8


def of_last_error(file: str | None) -> dict[str, Any]:
    return describe(vars(sys)["last_value"], file)


def describe(error: BaseException, file: str | None = None) -> dict[str, Any]:
    """Return the fields of a `FailureState`. `file` is being debugged, or else the last cell."""
    steps = [step for step in traceback.walk_tb(error.__traceback__) if _is_user_code(step[0])]
    state: dict[str, Any] = {"error": [type(error).__name__, (_or_none(str, error) or "")[:4000]]}
    if isinstance(error, SyntaxError) and error.filename == os.path.abspath(file or ""):
        state["line"] = error.lineno
    if not steps:
        return state
    is_cell, file = file is None, file or _file(steps[0][0])
    own = [step for step in steps if os.path.abspath(_file(step[0])) == os.path.abspath(file)]
    frame, line = (own or steps)[-1]
    if "line" in state and not own:  # it did not compile, and so has no frame
        return state
    state["line"] = line if own else None
    if (frame, line) != steps[-1] or not own:
        deepest, at = steps[-1]
        name = "an earlier cell" if _is_cell(deepest.f_code) else os.path.basename(_file(deepest))
        state["place"] = f"{deepest.f_code.co_name}, at line {at} of {name}"
    scope = {**frame.f_globals, **frame.f_locals}
    values = dict(_evaluated(frame, line, scope))
    state.update(_variables(values, scope), **_alternatives(error, values))
    if is_cell:
        state["definitions"] = _definitions(error, [each for each, _ in steps], file)
    return state


def _variables(values: dict[str, Any], scope: dict[str, Any]) -> dict[str, Any]:
    data = {text: value for text, value in values.items() if not _is_code(value)}
    return {
        "values": {text: _shown(value) for text, value in [*data.items()][:12]},
        "empty": [text for text, value in data.items() if _or_none(len, value) == 0],
        "names": _words(name for name in scope if not name.startswith("_")),
    }


def _alternatives(error: BaseException, values: dict[str, Any]) -> dict[str, list[str]]:
    """List what the code could have meant by the name, key or file that was not found."""
    quoted = re.findall(r"'([\w.]+)'", _or_none(str, error) or "") or [""]
    owners = [*values.values()]
    if isinstance(error, NameError):
        return {"known": dir(builtins), "imports": _words(_imports(quoted[0]))}
    if isinstance(error, AttributeError):
        return _other_members([error.obj] if getattr(error, "name", None) else owners, quoted[-1])
    if isinstance(error, ImportError):
        return _other_imports(error)
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str):
        return {"files": _words(_or_none(os.listdir, os.path.dirname(error.filename) or ".") or ())}
    if isinstance(error, TypeError):
        signatures = (_or_none(inspect.signature, each) for each in owners if callable(each))
        return {"known": _words(name for each in signatures if each for name in each.parameters)}
    return _other_keys(error, owners)


def _other_keys(error: BaseException, owners: list[Any]) -> dict[str, list[str]]:
    # A table that a call has just made is known only to the library's own frames.
    owners += [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return {"keys": _words(key for each in owners[:60] for key in _or_none(_keys, each) or ())}


def _other_members(owners: list[Any], wanted: str) -> dict[str, list[str]]:
    parts = (f"{each.__name__}.{wanted}" for each in owners if inspect.ismodule(each))
    imports = [f"import {name}" for name in parts if _or_none(importlib.util.find_spec, name)]
    members = (name for each in owners for name in _or_none(dir, each) or ())
    return {"members": _words(members), "imports": imports}


def _other_imports(error: ImportError) -> dict[str, list[str]]:
    if not isinstance(error, ModuleNotFoundError):
        return {"members": _words(dir(sys.modules.get(error.name or "")))}
    parent = sys.modules.get((error.name or "").rpartition(".")[0])
    found = (each.name for each in pkgutil.iter_modules(getattr(parent, "__path__", None)))
    return {"known": _words([*found, *sys.builtin_module_names])}


def _keys(value: Any) -> list[Any]:
    if type(value).__name__ == "Series":
        value = value.index
    elif not isinstance(value, Mapping):
        value = getattr(value, "columns", ())
    return [*itertools.islice(value, _MAX_NAMES)]


def _imports(name: str) -> Iterator[str]:
    if name in _ALIASES:
        yield f"import {_ALIASES[name]} as {name}"
    if _or_none(importlib.util.find_spec, name):
        yield f"import {name}"
    for folder in dict.fromkeys(os.path.abspath(each) for each in (sys.path[0], ".")):
        for entry in sorted(_or_none(os.listdir, folder) or ())[:300]:
            is_module = entry.endswith(".py") and entry[:-3].isidentifier()
            lines = linecache.getlines(f"{folder}/{entry}") if is_module else ()
            if any(re.match(rf"(def|class) {re.escape(name)}\b", line) for line in lines):
                yield f"from {entry[:-3]} import {name}"
    loaded = [each for each in _THIRD_PARTY if each.partition(".")[0] in sys.modules]
    for provider in (*_PROVIDERS, *loaded):
        module = _or_none(importlib.import_module, provider)
        if name in getattr(module, "__all__", dir(module)):
            yield f"from {provider} import {name}"


def _evaluated(frame: FrameType, line: int, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Evaluate the names, attributes and items on the line, but none of its calls."""
    source = "".join(linecache.getlines(_file(frame)))
    nodes = [*ast.walk(_or_none(ast.parse, source) or ast.Pass())]
    around = [each for each in nodes if isinstance(each, ast.expr) and _spans(each, line)]
    inner = {id(node): node for each in around for node in ast.walk(each)}.values()
    for node in sorted(inner, key=lambda n: (getattr(n, "lineno", 0), getattr(n, "col_offset", 0))):
        if isinstance(node, _SIMPLE[:3]) and all(isinstance(n, _SIMPLE) for n in ast.walk(node)):
            text = ast.unparse(node)
            with contextlib.suppress(Exception):
                if len(text) < 100:
                    yield text, eval(text, scope)  # kpool: ignore[S307]


def _definitions(error: BaseException, frames: list[FrameType], file: str) -> list[str]:
    """The source of the functions from earlier cells that are in the traceback.

    After a failed assertion, it includes the functions that the assertion may have called.
    """
    codes: list[Any] = [frame.f_code for frame in frames]
    if isinstance(error, AssertionError):
        for code in codes:  # the list grows during the loop
            for name in _names_in(code):
                found = frames[0].f_globals.get(name)
                found = inspect.isfunction(found) and inspect.unwrap(found).__code__
                codes += [found] if found and _is_cell(found) and found not in codes else []
    texts = []
    for code in (each for each in codes if each.co_filename != file and _is_cell(each)):
        lines = linecache.getlines(code.co_filename)
        for node in getattr(_or_none(ast.parse, "".join(lines)), "body", ()):
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            if hasattr(node, "decorator_list") and first <= code.co_firstlineno <= node.end_lineno:
                texts.append("".join(lines[first - 1 : node.end_lineno]).rstrip("\n"))
    return [*dict.fromkeys(texts)][:20]


def _names_in(code: Any) -> list[str]:
    inner = (name for each in code.co_consts if inspect.iscode(each) for name in _names_in(each))
    return [*code.co_names, *inner]


def _spans(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _file(frame: FrameType) -> str:
    return frame.f_code.co_filename


def _is_cell(code: Any) -> bool:
    return bool(re.search(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input", code.co_filename))


def _is_user_code(frame: FrameType) -> bool:
    name = _file(frame)
    if _is_cell(frame.f_code):
        return True
    library = (sysconfig.get_path("stdlib"), "<")
    return not (name.startswith(library) or re.search(r"-packages/|/kernel_pool/inside/", name))


def _is_code(value: Any) -> bool:
    return inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value)


def _shown(value: Any) -> str:
    kind, shape = type(value).__name__, _or_none(getattr, value, "shape")
    if isinstance(shape, tuple) and shape:
        columns = _or_none(getattr, value, "columns")
        listed = "" if columns is None else f", columns {[*map(str, columns)][:12]}"
        return f"{kind} of shape {shape}{listed}"
    return _or_none(_brief.repr, value) or kind


def _words(found: Iterable[Any]) -> list[str]:
    texts = (each for each in found if isinstance(each, str) and len(each) < 200)
    return [*dict.fromkeys(texts)][:_MAX_NAMES]


def _or_none(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:
        return None
