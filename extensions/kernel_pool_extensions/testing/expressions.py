"""Turns forms into Python. It is the only way that anything of the sandbox's enters a test file.

What it writes is literals, a fixed list of constructors and lambdas, and the project's own classes.
"""

import ast
import builtins
import math
import warnings
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import parse_python

from .answers import Form
from .inside.recipes import CONSTRUCTORS, LAMBDAS
from .subject import Subject, is_name, read_source

_CLASS_MAKERS = ("namedtuple", "NamedTuple", "Enum", "IntEnum", "Flag", "make_dataclass")
_OURS = "pytest math asyncio itertools re sys types importlib result raised capsys instance SOURCE"
_RESERVED = {*dir(builtins), *_OURS.split()}
# pytest would take these for its own.
_COLLECTED = ("test", "Test", "setup", "teardown", "setUp", "tearDown", "pytest", "argument")


class Unwritable(Exception):
    """A form is not one that a test may hold."""


class Names:
    """What a file imports, and what it calls each thing."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._classes: dict[str, set[str]] = {}
        self.imports: dict[tuple[str, str], str] = {}

    def local(self, module: str, name: str) -> str:
        """Of a name that the caller vouches for."""
        top, dot, rest = name.partition(".")
        if module == "builtins":
            return name
        if module == "numpy":
            return f"numpy.{name}"
        if (module, top) not in self.imports:
            chosen = f"the_{top}" if top.startswith(_COLLECTED) else top
            while chosen in _RESERVED or chosen in self.imports.values():
                chosen += "_"
            self.imports[module, top] = chosen
        return self.imports[module, top] + dot + rest

    def checked(self, place: str, *, is_called: bool) -> str:
        module, _, name = place.partition(":")
        parts = name.split(".")
        if not all(is_name(part) and "__" not in part for part in parts):
            raise Unwritable
        if name in CONSTRUCTORS.get(module, "").split():
            return self.local(module, name)
        if module == "builtins":
            is_allowed = not is_called and isinstance(getattr(builtins, name, None), type)
        else:
            # The last part of what is not called may be a member of an enum.
            classes = parts if is_called else parts[:-1] or parts
            is_allowed = {*classes} <= self._classes_of(module)
        if not is_allowed:
            raise Unwritable
        return self.local(module, name)

    def _classes_of(self, module: str) -> set[str]:
        """By the text of the project's file, and not by the sandbox's word."""
        if module not in self._classes:
            try:
                nodes = list(ast.walk(parse_python(self._text_of(module))))
            except (SyntaxError, OSError, InvalidRequest):
                nodes = []
            self._classes[module] = {name for node in nodes for name in _class_made_by(node)}
        return self._classes[module]

    def _text_of(self, module: str) -> str:
        if module == self._subject.module:
            return self._subject.text
        if not all(map(is_name, parts := module.split("."))):
            return ""
        stems = [Path(folder, *parts) for folder in self._subject.folders]
        paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
        return next((read_source(path) for path in paths if path.is_file()), "")


def _class_made_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
        is_class = ast.unparse(node.value.func).rpartition(".")[2] in _CLASS_MAKERS
        return [each.id for each in node.targets if is_class and isinstance(each, ast.Name)]
    return []


def literal(form: Form) -> object:
    """None, a truth value, a whole number, a string or bytes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = ast.literal_eval(form.text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Unwritable from None
    if form.kind != "literal" or not isinstance(value, None | int | str | bytes):
        raise Unwritable
    return value


def number(form: Form) -> float:
    try:
        return float(form.text)
    except ValueError:
        raise Unwritable from None


def identifier(text: str) -> str:
    if not is_name(text) or text.startswith("__"):
        raise Unwritable
    return text


def enclosed(kind: str, parts: list[str]) -> str:
    if kind == "dict":
        pairs = zip(parts[::2], parts[1::2], strict=False)
        return "{" + ", ".join(f"{key}: {value}" for key, value in pairs) + "}"
    if kind == "tuple":
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    return f"[{', '.join(parts)}]"


def expression(form: Form, names: Names) -> str:
    """Raises Unwritable."""
    match form.kind:
        case "literal":
            return repr(literal(form))
        case "float":
            value = number(form)
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        case "list" | "tuple" | "dict":
            return enclosed(form.kind, [expression(each, names) for each in form.parts])
        case "lambda" if any(form.text in texts for texts in LAMBDAS.values()):
            return form.text
        case "name":
            return names.checked(form.text, is_called=False)
        case "call":
            return _call(form, names)
        case _:
            raise Unwritable


def _call(form: Form, names: Names) -> str:
    given = [
        f"{identifier(each.text)}={expression(each.parts[0], names)}"
        if each.kind == "keyword" and each.parts
        else expression(each, names)
        for each in form.parts
    ]
    if len({each.kind == "keyword" for each in form.parts}) > 1:
        raise Unwritable
    if form.text == "builtins:set" and [each.kind for each in form.parts] == ["list"]:
        return f"{{{given[0][1:-1]}}}" if form.parts[0].parts else "set()"
    return f"{names.checked(form.text, is_called=True)}({', '.join(given)})"
