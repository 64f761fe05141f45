"""A shape is the set of recipes that a parameter may be given. This walks recipes by shape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .recipes import Call

Path = tuple[Any, ...]
"""The way to a part of a recipe: indexes and keys, `GIVEN`, and at the end perhaps a `Key`."""
GIVEN = object()


class Key:
    """A step of a path that leads to a dict's key, and not to its value."""

    def __init__(self, key: Any) -> None:
        self.key = key


class Shape:
    """By `kind`:

    any, float, str, bytes
    int      `about` may be the least and the most
    choice   `about` lists the recipes
    union    one of `parts`
    list, tuple   of any length, of `parts[0]`
    row      a tuple with one of each of `parts`
    dict     `parts` are of the keys and of the values
    record   a dict with the keys of `fields`, of which those in `about` may be absent
    call     `about` is the module and the name, and `parts[0]` what it is given
    """

    def __init__(self, kind: str, *parts: Shape, about: Any = None) -> None:
        self.kind, self.parts, self.about = kind, parts, about
        self.fields: dict[str, Shape] = {}


ANY, INT, FLOAT, STR, BYTES = map(Shape, ("any", "int", "float", "str", "bytes"))
NONE, BOOL = Shape("choice", about=[None]), Shape("choice", about=[False, True])
_LOOSE = {
    type(None): NONE,
    bool: BOOL,
    int: INT,
    float: FLOAT,
    str: STR,
    bytes: BYTES,
    list: Shape("list", ANY),
    tuple: Shape("tuple", ANY),
    dict: Shape("dict", ANY, ANY),
}
_TYPES = {"float": (float, int), "str": (str,), "bytes": (bytes,)}


def record(fields: dict[str, Shape], optional: Any = ()) -> Shape:
    made = Shape("record", about=set(optional))
    made.fields = fields
    return made


def call(module: str, name: str, *arguments: Shape) -> Shape:
    return Shape("call", Shape("row", *arguments), about=(module, name))


def shape_like(value: Any) -> Shape:
    """The shape of the values that resemble this one."""
    kind = type(value)
    if kind is tuple and 1 < len(value) < 5:
        return Shape("row", *map(shape_like, value))
    if kind in (list, tuple) and value:
        return Shape(kind.__name__, shape_like(value[0]))
    if kind is dict and value:
        return Shape("dict", *map(shape_like, next(iter(value.items()))))
    return _loose(value)


def _loose(value: Any) -> Shape:
    if type(value) is not Call:
        return _LOOSE[type(value)]
    if value.given is None:
        return Shape("choice", about=[value])
    if type(value.given) is dict:
        given = record({name: shape_like(each) for name, each in value.given.items()})
        return Shape("call", given, about=(value.module, value.name))
    return call(value.module, value.name, *map(shape_like, value.given))


def fits(shape: Shape, value: Any) -> bool:
    """Whether the value has the type that was declared."""
    if shape.kind == "any":
        return True
    if shape.kind == "union":
        return any(fits(part, value) for part in shape.parts)
    return _resembles(shape, value) and all(fits(*pair[1:]) for pair in _inside(shape, value))


def _resembles(shape: Shape, value: Any) -> bool:
    """Whether the value has this shape, without looking inside it."""
    kind, found = shape.kind, type(value)
    if kind == "int":
        return found is int and (not shape.about or shape.about[0] <= value <= shape.about[1])
    if kind in _TYPES:
        return found in _TYPES[kind]
    if kind == "choice":
        return any(type(each) is found and each == value for each in shape.about)
    if kind == "row":
        return found is tuple and len(value) == len(shape.parts)
    if kind == "record":
        return found is dict and shape.fields.keys() - shape.about <= {*value} <= {*shape.fields}
    if kind == "call":
        return found is Call and (value.module, value.name) == shape.about
    return found.__name__ == kind


def narrowed(shape: Shape, value: Any) -> Shape:
    """The shape, never a union, that describes the outermost level of this value."""
    if shape.kind == "union":
        chosen = next((part for part in shape.parts if fits(part, value)), ANY)
        return narrowed(chosen, value)
    return shape if _resembles(shape, value) else _loose(value)


def _inside(shape: Shape, value: Any) -> Iterator[tuple[Any, Shape, Any]]:
    kind = shape.kind
    if kind in ("list", "tuple", "row"):
        for index, each in enumerate(value):
            yield index, shape.parts[index if kind == "row" else 0], each
    elif kind == "dict":
        for key, each in value.items():
            yield Key(key), shape.parts[0], key
            yield key, shape.parts[1], each
    elif kind == "record":
        for key, each in value.items():
            yield key, shape.fields[key], each
    elif kind == "call":
        yield GIVEN, shape.parts[0], value.given


def parts_of(shape: Shape, value: Any, path: Path = ()) -> Iterator[tuple[Path, Shape, Any]]:
    """Everything inside a recipe, with the shape that it should have. Wholes come first."""
    for step, inner, each in _inside(narrowed(shape, value), value):
        yield (*path, step), inner, each
        if type(step) is not Key and type(each) in (list, tuple, dict, Call):
            yield from parts_of(inner, each, (*path, step))


def replaced(value: Any, path: Path, new: Any) -> Any:
    """A copy with the part at `path` replaced. Raises TypeError if a key becomes unhashable."""
    if not path:
        return new
    step = path[0]
    if step is GIVEN:
        return Call(value.module, value.name, replaced(value.given, path[1:], new))
    if type(step) is Key:
        return {new if key is step.key else key: each for key, each in value.items()}
    inner = replaced(value[step], path[1:], new)
    if type(value) is dict:
        return {**value, step: inner}
    return type(value)([*value[:step], inner, *value[step + 1 :]])
