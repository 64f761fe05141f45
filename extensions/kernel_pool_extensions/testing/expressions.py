"""Turns forms, the sandbox's JSON descriptions of values, into expressions and assertions.

Nothing else from the sandbox enters a test file. It writes only literals, a fixed list of
constructors and lambdas, and the project's own classes.
"""

import ast
import builtins
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import parse_python

from ..texts import read_source
from .inside.recipes import CONSTRUCTORS, LAMBDAS
from .stages import Form
from .subject import Subject, is_name

_CLASS_MAKERS = ("namedtuple", "NamedTuple", "Enum", "IntEnum", "Flag", "make_dataclass")
_OURS = "pytest math asyncio itertools re sys types importlib result raised capsys instance SOURCE"
_RESERVED = {*dir(builtins), *_OURS.split()}
# pytest would take these for its own.
_COLLECTED = ("test", "Test", "setup", "teardown", "setUp", "tearDown", "pytest", "argument")

_OPAQUE = ("object", "large", "huge", "array")
_MAX_LINES = 10
_COMPLEX = "builtins:complex"


class Unwritable(Exception):
    """A form describes a value that a test file may not contain."""


class Names:
    """What a file imports, and what it calls each thing."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._classes: dict[str, set[str]] = {}
        self.imports: dict[tuple[str, str], str] = {}

    def local(self, module: str, name: str) -> str:
        """What the file calls a module's member. The caller must have checked the name."""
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
        """The classes that a module defines, by the project's file, as the sandbox is untrusted."""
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
    """The source of None, a truth value, a whole number, a string or bytes."""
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
    """The source of an expression that builds this value. Raises Unwritable."""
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


def of_value(subject: str, form: Form, names: Names) -> list[str]:
    """Conditions which say that the expression `subject` has this value."""
    return _conditions(subject, form, names)[:_MAX_LINES]


def of_varying(subject: str, forms: Sequence[Form], names: Names) -> tuple[list[str], str] | None:
    """Conditions that all these values meet, and what they check: "items" or "type". Or None."""
    first = forms[0]
    if first.kind in ("list", "tuple") and _is_plain(first) and not _has_floats(first):
        orders = {(each.kind, *sorted(map(repr, each.parts))) for each in forms}
        if len(orders) == 1:
            items = sorted(expression(each, names) for each in first.parts)
            wanted = f"sorted({enclosed('list', items)}, key=repr)"
            return [f"sorted({subject}, key=repr) == {wanted}"], "items"
    if len({_type_name(each) for each in forms}) == 1:
        return of_type(subject, first), "type"
    return None


def of_type(subject: str, form: Form) -> list[str]:
    name = _type_name(form)
    if name == "NoneType":
        return [f"{subject} is None"]
    if form.kind in ("literal", "float", "list", "tuple", "dict"):
        return [f"isinstance({subject}, {name})"]
    return [f"type({subject}).__name__ == {name!r}"]


def _type_name(form: Form) -> str:
    if form.kind == "literal":
        return type(literal(form)).__name__
    if form.kind == "name":
        parts = form.text.partition(":")[2].split(".")
        return parts[-2] if parts[1:] else "type"
    if form.kind == "call":
        return form.text.partition(":")[2].rpartition(".")[2]
    return "ndarray" if form.kind == "array" else form.text if form.kind in _OPAQUE else form.kind


def _conditions(subject: str, form: Form, names: Names) -> list[str]:
    if form.kind == "literal" and isinstance(literal(form), bool | None):
        return [f"{subject} is {literal(form)}"]
    if form.kind == "float" and math.isnan(number(form)):
        return [f"math.isnan({subject})"]
    if _is_plain(form):
        return [f"{subject} == {_expected(form, names)}"]
    if form.kind in _OPAQUE:
        return _of_opaque(subject, form, names)
    if form.kind == "dict":
        pairs = zip(form.parts[::2], form.parts[1::2], strict=False)
        items = [(expression(key, names), each) for key, each in pairs if _is_key(key)]
    else:
        items = list(enumerate(form.parts))
    inner = [c for key, each in items[:4] for c in _conditions(f"{subject}[{key}]", each, names)]
    return [f"len({subject}) == {len(form.parts) // (1 + (form.kind == 'dict'))}", *inner]


def _of_opaque(subject: str, form: Form, names: Names) -> list[str]:
    match form.kind, form.parts:
        case "array", [inner]:
            return _conditions(f"{subject}.tolist()", inner, names)
        case "huge", [bits, last]:
            return [
                f"{subject}.bit_length() == {literal(bits)!r}",
                f"{subject} % 10**9 == {literal(last)!r}",
            ]
        case "large", [size]:
            return [f"len({subject}) == {literal(size)!r}"]
        case "large", [size, head]:
            count = len(head.parts) if head.kind != "literal" else 40
            start = _conditions(f"{subject}[:{count}]", head, names) if count else []
            return [f"len({subject}) == {literal(size)!r}", *start]
        case "object", parts if all(each.kind == "keyword" and each.parts for each in parts):
            found = of_type(subject, form)
            for each in parts:
                found += _conditions(f"{subject}.{identifier(each.text)}", each.parts[0], names)
            return found
        case _:
            raise Unwritable


def _is_plain(form: Form) -> bool:
    """Whether one comparison can check the whole value."""
    if form.kind == "dict" and not all(map(_is_key, form.parts[::2])):
        return False
    return form.kind not in _OPAQUE and all(map(_is_plain, form.parts))


def _is_key(form: Form) -> bool:
    is_nan = form.kind == "float" and math.isnan(number(form))
    return form.kind not in _OPAQUE and not is_nan and all(map(_is_key, form.parts))


def _has_floats(form: Form) -> bool:
    return form.kind == "float" or any(map(_has_floats, form.parts))


def _expected(form: Form, names: Names) -> str:
    """The expected value. `approx` takes a number or a flat list, so the rest is built
    around it.
    """
    is_flat = form.kind in ("list", "tuple") and {each.kind for each in form.parts} == {"float"}
    if form.kind == "float" or is_flat or form.text == _COMPLEX:
        values = [number(each) for each in form.parts or [form]]
        options = ", nan_ok=True" * any(map(math.isnan, values))
        # The default tolerance would take any tiny number for any other.
        options += ", abs=0, rel=1e-6" * all(0 < abs(each) < 1e-20 for each in values)
        return f"pytest.approx({expression(form, names)}{options})"
    if form.kind in ("list", "tuple", "dict"):
        parts = [
            expression(each, names)
            if form.kind == "dict" and not at % 2
            else _expected(each, names)
            for at, each in enumerate(form.parts)
        ]
        return enclosed(form.kind, parts)
    return expression(form, names)
