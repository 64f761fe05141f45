"""Makes inputs of a given shape: ordinary values, edge cases and random values."""

from __future__ import annotations

import contextlib
import math
import random
from typing import Any

from .harvest import Constants
from .recipes import Call
from .shapes import ANY, BOOL, FLOAT, INT, NONE, STR, Shape
from .texts import Texts

_NUMBERS = (3, 1, 4, 2, 7, 5, 12, 6, 9, 10)
_WORDS = ("abc", "hello", "b", "hello world", "42")
_ANYTHING = (
    *(INT, INT, INT, INT, STR, STR, FLOAT, Shape("list", INT), Shape("list", INT)),
    *(Shape("row", INT, INT), Shape("list", STR), Shape("dict", STR, INT)),
    *(Shape("dict", STR, ANY), Shape("list", Shape("dict", STR, STR)), BOOL),
)
_EDGES = {
    "int": (0, 1, -1),
    "float": (0.0, -1.0, math.inf, math.nan),
    "str": ("", " ", "é"),
    "bytes": (b"", b"\xff"),
    "any": (0, "", [], None),
}
_STYLES = ("index", "index", "bit", "sparse", "small", "small", "mixed", "mixed", "mixed")
_DEEP = 6


def ordinary(shape: Shape, turn: int, depth: int = 0) -> Any:
    """A plain value of middling size. Each `turn` gives another."""
    kind, number = shape.kind, _NUMBERS[turn % len(_NUMBERS)]

    def inner(part: Shape, step: int = 0) -> Any:
        return ordinary(part, turn + step, depth + 1)

    count = 0 if depth > 4 else 3
    if depth > 3 * _DEEP:
        return None
    if kind == "union":
        return ordinary(shape.parts[-1 if depth > 3 else 0], turn, depth + (depth > 3))
    if kind in ("list", "tuple"):
        items = [inner(shape.parts[0], step) for step in range(count)]
        return items if kind == "list" else tuple(items)
    word = "2.50" if shape.about == "decimal" else _WORDS[turn % len(_WORDS)]
    return {
        "any": lambda: number,
        "int": lambda: 2024 if shape.about == (1, 9999) else number,
        "float": lambda: number + 0.5,
        "str": lambda: word,
        "bytes": lambda: word.encode(),
        "choice": lambda: shape.about[turn % len(shape.about)],
        "row": lambda: tuple(inner(part, at) for at, part in enumerate(shape.parts)),
        "dict": lambda: dict_of([[inner(p, at) for p in shape.parts] for at in range(count)][:2]),
        "record": lambda: {
            name: inner(part, at)
            for at, (name, part) in enumerate(shape.fields.items())
            if name not in shape.about
        },
        "call": lambda: call_of(shape, inner(shape.parts[0])),
    }[kind]()


def edges(shape: Shape, depth: int = 0) -> list[Any]:
    kind = shape.kind
    if depth > 3:
        return []
    if kind == "union":
        return [edge for part in dict.fromkeys(shape.parts) for edge in edges(part, depth + 1)[:3]]
    if kind == "choice":
        return shape.about[:12]
    if kind in ("list", "tuple"):
        made = [[], [ordinary(shape.parts[0], 1)], [ordinary(shape.parts[0], 1)] * 2]
        return made if kind == "list" else [*map(tuple, made)]
    if kind == "call":
        return [call_of(shape, given) for given in edges(shape.parts[0], depth + 1)]
    if kind == "row" and len(shape.parts) == 1:
        return [(edge,) for edge in edges(shape.parts[0], depth)]
    return [{}] if kind == "dict" else list(_EDGES.get(kind, ()))


def call_of(shape: Shape, given: Any) -> Call:
    return Call(shape.about[0], shape.about[1], given)


def dict_of(pairs: Any) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        with contextlib.suppress(TypeError):
            found[key] = value
    return found


class Drawer:
    """Draws random values. All the values of one case share a size and a style.

    So matrices are often square, lists match in length, and a graph's edges lead to its nodes.
    """

    def __init__(self, chance: random.Random, constants: Constants, results: list[str]) -> None:
        self.chance, self.constants = chance, constants
        self.texts = Texts(chance, constants, results)
        self.restyle()

    def restyle(self) -> None:
        chance = self.chance
        self._size = chance.choice((1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8, 12))
        if self.constants.sizes and chance.random() < 0.2:
            self._size = min(chance.choice(self.constants.sizes) + chance.randint(0, 1), 70)
        self._width = chance.choice((self._size, self._size, self._size, self._size + 1, 2, 3))
        self._is_regular = chance.random() < 0.65
        self._numbers = chance.choice(_STYLES)
        self._words = chance.choice(("name", "same", "mixed", "mixed", "mixed"))
        self._anything = chance.choice(_ANYTHING)
        self._drawn: list[str] = []
        self._left = 250

    def value(self, shape: Shape, depth: int = 0, level: int = 0) -> Any:
        """Draw a value. `depth` counts all the containers around it, and `level` only the lists."""
        chance, kind = self.chance, shape.kind
        self._left -= 1
        scalars = {"int": self._int, "float": self._float, "str": self._str, "bytes": self._bytes}
        if kind in scalars:
            return scalars[kind](shape, level)
        if kind == "choice":
            return chance.choice(shape.about)
        if kind == "any":
            is_usual = level < 2 and chance.random() < 0.9
            other = chance.choice(_ANYTHING if level < 4 else (INT, STR))
            return self.value(self._anything if is_usual else other, depth + 1, level)
        is_spent = depth > _DEEP or self._left < 0
        if kind == "union" and not is_spent:
            part = chance.choice(shape.parts)
            return self.value(chance.choice(shape.parts) if part is NONE else part, depth, level)
        return ordinary(shape, 0, 5) if is_spent else self._whole(shape, depth + 1, level)

    def _whole(self, shape: Shape, depth: int, level: int) -> Any:
        chance, kind = self.chance, shape.kind
        if kind == "row":
            return tuple(self.value(part, depth, level) for part in shape.parts)
        if kind == "call":
            return call_of(shape, self.value(shape.parts[0], depth - 1, level))
        if kind == "record":
            return {
                name: self.value(part, depth, level)
                for name, part in shape.fields.items()
                if name not in shape.about or chance.random() < 0.5
            }
        count = min(self._width, 12) if level else self._size
        if not self._is_regular:
            count = chance.randint(0, count)
        if kind == "dict":
            keys = [self._key(shape.parts[0], at, depth) for at in range(count)]
            return dict_of((key, self.value(shape.parts[1], depth, level + 1)) for key in keys)
        items = [self.value(shape.parts[0], depth, level + 1) for _ in range(count)]
        if shape.parts[0].kind == "int" and chance.random() < 0.1:
            items = chance.sample(range(first := chance.randint(0, 1), first + count), count)
        if chance.random() < 0.15:
            with contextlib.suppress(TypeError):
                items = sorted(items)
        return items if kind == "list" else tuple(items)

    def _key(self, shape: Shape, at: int, depth: int) -> Any:
        kind = self._anything.kind if shape.kind == "any" else shape.kind
        if kind == "int" and self._numbers in ("index", "bit"):
            return at
        if kind == "str" and self._words == "name":
            return chr(ord("a") + at % 26)
        if shape.kind in ("any", "str") and self.constants.texts and self.chance.random() < 0.6:
            return self.chance.choice(self.constants.texts)
        return self.value(STR if shape.kind == "any" and kind != "int" else shape, depth, 1)

    def _int(self, shape: Shape, level: int) -> int:
        chance = self.chance
        if shape.about:
            least, most = (1895, 2105) if shape.about == (1, 9999) else shape.about
            return chance.choice((least, most, *[chance.randint(least, most)] * 4))
        if self._numbers == "index":
            return chance.randrange(self._size) if level or chance.random() < 0.7 else self._size
        if self._numbers == "sparse" and level:
            return chance.randint(1, 9) if chance.random() < 0.1 else 0
        if self._numbers == "bit" and level:
            return chance.randint(0, 1)
        return chance.randint(0, 9) if self._numbers == "small" else int(self.number())

    def number(self) -> Any:
        chance, known = self.chance, self.constants.numbers
        if known and chance.random() < 0.4:
            near = chance.choice(known)
            return chance.choice(
                (near, near, near + 1, near - 1, -near, near * chance.randint(2, 5))
            )
        most = chance.choice(
            (3, 10, 10, 10, 30, 30, 100, 100, 1000, 10_000, 10 ** chance.randint(5, 12))
        )
        return chance.randint(0, most) * (-1 if chance.random() < 0.2 else 1)

    def _float(self, shape: Shape, level: int) -> float:
        chance = self.chance
        pick = chance.random()
        if pick < 0.015:
            return chance.choice((math.inf, -math.inf, math.nan, 1e-12, 1e300))
        if self._numbers != "mixed":
            return float(self._int(INT, level))
        return float(self.number()) if pick < 0.5 else round(self.number() * chance.random(), 2)

    def _str(self, shape: Shape, level: int) -> str:
        chance = self.chance
        if shape.about == "decimal":
            return str(self._float(shape, level))
        if self._words == "name":
            return chr(ord("a") + chance.randrange(self._size) % 26)
        if self._words == "same" and self._drawn:
            like = chance.choice(self._drawn)
            return chance.choice((like, like[::-1], like[1:3], self.texts.changed(like)))
        self._drawn.append(
            self.texts.word() if level and chance.random() < 0.6 else self.texts.fresh()
        )
        return self._drawn[-1]

    def _bytes(self, shape: Shape, level: int) -> bytes:
        if self.chance.random() < 0.4:
            return bytes(int(self.number()) % 256 for _ in range(self._size))
        return self.texts.fresh().encode("latin-1", "replace")
