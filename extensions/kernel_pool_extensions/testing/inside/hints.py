"""Reads shapes from annotations, and guesses them where there are none."""

from __future__ import annotations

import ast
import collections.abc
import contextlib
import enum
import inspect
import sys
import typing
from typing import Any

from .recipes import LAMBDAS, Call, NoRecipe, is_own, recipe_of
from .shapes import ANY, BOOL, BYTES, FLOAT, INT, NONE, STR, Shape, call, record, shape_like


class NoShape(Exception):
    """No value of this type can be written in a test. The message names the type."""


def _between(*limits: tuple[int, int]) -> list[Shape]:
    return [Shape("int", about=each) for each in limits]


def _texts(module: str, name: str, *texts: str) -> Shape:
    return Shape("choice", about=[Call(module, name, (text,)) for text in texts])


_DAY, _TIME = _between((1, 9999), (1, 12), (1, 31)), _between((0, 23), (0, 59), (0, 59))
_UTC = Call("datetime", "timezone", (Call("datetime", "timedelta", (0,)),))
_PATHS = ("a.txt", "docs/guide.md", "/srv/a/b.tar.gz", ".", "../x")
_VECTOR = Shape("union", Shape("list", FLOAT), Shape("list", INT))
_KNOWN = {
    "int": INT,
    "float": FLOAT,
    "str": STR,
    "bytes": BYTES,
    "bool": BOOL,
    "NoneType": NONE,
    **dict.fromkeys(("object", "Any", "Hashable"), ANY),
    **dict.fromkeys(("Number", "Real", "SupportsFloat"), FLOAT),
    **dict.fromkeys(("Integral", "SupportsInt", "SupportsIndex"), INT),
    **dict.fromkeys(("Path", "PathLike"), _texts("pathlib", "Path", *_PATHS)),
    **dict.fromkeys(("PurePath", "PurePosixPath"), _texts("pathlib", "PurePosixPath", *_PATHS)),
    "bytearray": call("builtins", "bytearray", BYTES),
    "complex": call("builtins", "complex", FLOAT, FLOAT),
    "range": call("builtins", "range", INT, INT),
    "type": Shape("choice", about=[Call("builtins", name) for name in ("int", "str", "list")]),
    "date": call("datetime", "date", *_DAY),
    "time": call("datetime", "time", *_TIME),
    "datetime": Shape(
        "union",
        call("datetime", "datetime", *_DAY, *_TIME),
        call("datetime", "datetime", *_DAY, *_TIME, INT, Shape("choice", about=[_UTC])),
    ),
    "timedelta": call("datetime", "timedelta", INT, INT),
    "Decimal": call("decimal", "Decimal", Shape("str", about="decimal")),
    "Fraction": call("fractions", "Fraction", INT, INT),
    "UUID": _texts("uuid", "UUID", "0" * 32, "12345678-1234-4234-8234-123456789abc"),
    "IPv4Address": call("ipaddress", "IPv4Address", *_between((0, 2**32 - 1))),
    "ndarray": call("numpy", "array", Shape("union", _VECTOR, Shape("list", _VECTOR))),
}
_LISTS = "list Sequence MutableSequence Iterable Collection Container Reversible Sized".split()
_WRAPPED = {
    **dict.fromkeys(("set", "Set", "MutableSet"), ("builtins", "set")),
    **dict.fromkeys(("Iterator", "Generator"), ("builtins", "iter")),
    "frozenset": ("builtins", "frozenset"),
    "deque": ("collections", "deque"),
}
_DICTS = ("dict", "Mapping", "MutableMapping", "defaultdict")
_QUALIFIERS = ("Annotated", "Final", "ClassVar", "Required", "NotRequired", "ReadOnly")
_classes: dict[Any, Shape] = {}


def shape_of(hint: Any, names: dict[str, Any], depth: int = 0) -> Shape:
    """The shape of an annotation, whose quoted parts are read in the globals `names`.

    Raises NoShape if no value of that type can be written in a test.
    """
    hint = _unwrapped(hint, names)
    if depth > 5 or hint is Any or isinstance(hint, str):
        return ANY

    def inner(each: Any) -> Shape:
        return shape_of(each, names, depth + 1)

    origin, given = typing.get_origin(hint) or hint, typing.get_args(hint)
    name = getattr(origin, "__name__", None) or getattr(origin, "_name", "")
    if isinstance(hint, typing.TypeVar):
        return _union(hint.__constraints__ or [hint.__bound__ or Any], inner)
    if name in _QUALIFIERS or hasattr(hint, "__metadata__"):
        return inner(given[0]) if given else ANY
    if name in ("Union", "UnionType"):
        return _union(given, inner)
    if name == "Literal":
        return Shape("choice", about=[recipe_of(each) for each in given])
    if _is_typed_dict(origin) or (isinstance(origin, type) and is_own(origin)):
        return shape_of_class(origin)
    return _KNOWN.get(name) or _container(name, given, inner)


def _unwrapped(hint: Any, names: dict[str, Any]) -> Any:
    for _ in range(5):
        for attribute in ("__forward_arg__", "__supertype__", "__value__"):
            hint = getattr(hint, attribute, hint)
        if isinstance(hint, str):
            # What is imported only for type checkers is often from these two.
            with contextlib.suppress(Exception):
                known = {**vars(typing), **vars(collections.abc), **names}
                hint = _evaluated(ast.parse(hint.strip(), mode="eval").body, known)
    return type(None) if hint is None else hint


def _evaluated(node: ast.expr, names: dict[str, Any]) -> Any:
    """Evaluate an annotation. The sides of `X | Y` are read apart, since one may be unknown."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return typing.Union[ast.unparse(node.left), ast.unparse(node.right)]  # pyright: ignore
    return eval(ast.unparse(node), names)  # kpool: ignore[S307]


def _union(hints: Any, inner: Any) -> Shape:
    shapes, refusal = [], NoShape()
    for hint in hints:
        try:
            shapes.append(inner(hint))
        except NoShape as error:
            refusal = error
    if not shapes:
        raise refusal
    return Shape("union", *sorted(shapes, key=lambda each: each is NONE))


def _container(name: str, given: tuple[Any, ...], inner: Any) -> Shape:
    first, second, *_ = (*given, Any, Any)
    if name == "Callable":
        count = len(first) if isinstance(first, list) else 1
        return functions(count)
    if name == "tuple":
        is_open = not given or second is Ellipsis
        return Shape("tuple", inner(first)) if is_open else Shape("row", *map(inner, given))
    if name in _LISTS:
        return Shape("list", inner(first))
    if name in _WRAPPED:
        return call(*_WRAPPED[name], Shape("list", inner(first)))
    if name in _DICTS:
        return Shape("dict", inner(first), inner(second))
    if name in ("Counter", "OrderedDict"):
        values = INT if name == "Counter" else inner(second)
        return call("collections", name, Shape("dict", inner(first), values))
    raise NoShape(name)


def functions(count: int) -> Shape:
    return Shape("choice", about=[Call("lambda", text) for text in LAMBDAS[min(count, 3)]])


def _is_typed_dict(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__optional_keys__")


def shape_of_class(kind: Any) -> Shape:
    if kind in _classes:
        return _classes[kind]
    module, name = kind.__module__, kind.__qualname__
    if issubclass(kind, enum.Enum) and kind.__members__:
        return Shape("choice", about=[Call(module, f"{name}.{each}") for each in kind.__members__])
    if getattr(kind, "_is_protocol", False):
        return ANY
    # It is known before its fields are, since they may be of this class.
    made = _classes[kind] = Shape("union")
    try:
        made.parts = _ways_to_make(kind, vars(sys.modules[module]))
    except NoShape:
        made.parts = (NONE,)
        del _classes[kind]
        raise
    return made


def _ways_to_make(kind: Any, names: dict[str, Any]) -> tuple[Shape, ...]:
    if _is_typed_dict(kind):
        hints = kind.__annotations__
        optional = [k for k in hints if k in kind.__optional_keys__ or "NotReq" in str(hints[k])]
        return (record({key: shape_of(hint, names) for key, hint in hints.items()}, optional),)
    ways = []
    if not inspect.isabstract(kind):
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            listed = inspect.signature(kind).parameters.values()
            named = [each for each in listed if each.kind in (1, 3)]  # that can be keywords
            given = shape_of_parameters(named, names, None)
            ways.append(Shape("call", given, about=(kind.__module__, kind.__qualname__)))
    for child in filter(is_own, type.__subclasses__(kind)):
        with contextlib.suppress(NoShape):
            ways.append(shape_of_class(child))
    if not ways:
        raise NoShape(kind.__name__)
    return tuple(ways)


def shape_of_parameters(
    parameters: list[inspect.Parameter], names: dict[str, Any], body: ast.AST | None
) -> Shape:
    """The parameters as a record. One with a default is optional, and left out if it has
    no shape.
    """
    fields, optional = {}, []
    for each in parameters:
        is_many = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        is_optional = is_many or each.default is not each.empty
        try:
            shape = ANY if each.annotation is each.empty else shape_of(each.annotation, names)
        except NoShape:
            if is_optional:
                continue
            raise
        if is_many:
            is_tuple = each.kind == each.VAR_POSITIONAL
            shape = Shape("tuple", shape) if is_tuple else Shape("dict", STR, shape)
        fields[each.name] = _guessed(each, body) if shape is ANY else shape
        optional += [each.name] * is_optional
    return record(fields, optional)


def _guessed(parameter: inspect.Parameter, body: ast.AST | None) -> Shape:
    """A shape for a parameter with no annotation, which favours what its default and uses
    suggest.
    """
    found = []
    if parameter.default is not None:
        with contextlib.suppress(NoRecipe):
            found += [] if parameter.default is parameter.empty else [recipe_of(parameter.default)]
    guesses = [*map(shape_like, found)] * 3
    for node in ast.walk(body) if body else ():
        guesses += _suggested_by(node, parameter.name)
    return Shape("union", *guesses[:12], ANY) if guesses else ANY


def _suggested_by(node: ast.AST, name: str) -> list[Shape]:
    def is_it(*nodes: Any) -> bool:
        return any(isinstance(each, ast.Name) and each.id == name for each in nodes)

    if isinstance(node, ast.Attribute) and is_it(node.value):
        kinds = [kind for kind in (str, list, dict) if hasattr(kind, node.attr)]
        return [shape_like(kind()) for kind in kinds] * 3
    if isinstance(node, ast.Subscript) and is_it(getattr(node.value, "value", None)):
        return [Shape("list", Shape("list", INT))] * 3
    if isinstance(node, ast.Call) and is_it(node.func):
        return [functions(len(node.args))] * 6
    if isinstance(node, ast.Call) and is_it(*node.args):
        called = getattr(node.func, "id", "")
        return {"len": [Shape("list", ANY), STR], "range": [INT] * 3}.get(called, [])
    if isinstance(node, ast.Subscript) and is_it(node.value):
        is_keyed = type(getattr(node.slice, "value", None)) is str
        return [Shape("dict", STR, ANY)] if is_keyed else [Shape("list", ANY), STR]
    if is_it(getattr(node, "iter", None)):
        return [Shape("list", ANY), STR]
    return [INT] if isinstance(node, ast.BinOp) and is_it(node.left, node.right) else []
