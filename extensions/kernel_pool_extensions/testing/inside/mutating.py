"""Changes a case a little: at random, or so as to flip a comparison that it was seen to make."""

from __future__ import annotations

import contextlib
import math
import string
from typing import Any

from .drawing import Drawer, edges
from .recipes import SCALARS
from .shapes import ANY, GIVEN, Path, Shape, narrowed, parts_of, replaced
from .trials import Case

Part = tuple[Path, Shape, Any]

_WRONG = (None, "a", "1", 1, -1, 0, 1.5, 2.0, True, [], [1], ["a"], [[1]], (1, 2), {}, b"a")

_CLASSES = {
    **dict.fromkeys(("isdigit", "isdecimal", "isnumeric"), string.digits),
    **dict.fromkeys(("isalpha", "islower", "isalnum"), string.ascii_lowercase),
    "isupper": string.ascii_uppercase,
    "isspace": " ",
}
_SIZED = (str, bytes, list, tuple)
_NUMBERS = (int, float)


class Mutator:
    def __init__(self, shape: Shape, drawer: Drawer) -> None:
        self._shape, self._drawer, self._chance = shape, drawer, drawer.chance
        self._parts: dict[int, tuple[Case, list[Part]]] = {}

    def parts(self, case: Case) -> list[Part]:
        if id(case) not in self._parts:
            if len(self._parts) > 2000:
                self._parts.clear()
            self._parts[id(case)] = case, list(parts_of(self._shape, case))
        return self._parts[id(case)][1]

    def _part(self, case: Case) -> Part:
        """Choose a part of the case. A small argument is chosen as often as a large one."""
        chance, parts = self._chance, self.parts(case)
        name = chance.choice(list(case))
        own = [each for each in parts if each[0][0] == name]
        return own[0] if chance.random() < 0.2 else chance.choice(own)

    def changed(self, case: Case) -> Case:
        chance = self._chance
        if not case or (self._shape.about and chance.random() < 0.15):
            return self._record(self._shape, case)
        path, shape, value = self._part(case)
        pick = chance.random()
        if pick < 0.12:
            self._drawer.restyle()
            new = self._drawer.value(shape, 1, len(path) - 1)
        elif pick < 0.16:
            new = chance.choice(edges(shape) or [value])
        elif pick < 0.26:
            new = chance.choice([v for _, _, v in self.parts(case) if type(v) is type(value)])
        else:
            new = self.nudged(narrowed(shape, value), value)
        return put(case, path, new)

    def mistyped(self, case: Case) -> Case:
        """The case with an argument of the wrong type, for the branches that refuse one."""
        if not case:
            return case
        path, _, value = self._part(case)
        others: list[Any] = [*_WRONG]
        if type(value) in (list, tuple):
            others += [tuple(value), list(value), value[:-1], value + value[:1]] * 2
        return put(case, path, self._chance.choice(others))

    def nudged(self, shape: Shape, value: Any) -> Any:
        drawer, kind = self._drawer, shape.kind
        if kind in ("int", "float") or shape.about == "decimal":
            with contextlib.suppress(ValueError, OverflowError):
                return type(value)(self._number(float(value) if kind == "str" else value))
        elif kind == "str":
            return drawer.texts.changed(value)
        elif kind == "bytes":
            return self._bytes(value)
        elif kind in ("list", "tuple") and value:
            return type(value)(self._list(shape.parts[0], list(value)))
        elif kind == "dict" and value:
            return self._dict(shape, value)
        elif kind == "record":
            return self._record(shape, value)
        return drawer.value(shape, 2, 1)

    def _number(self, value: Any) -> Any:
        chance = self._chance
        step = chance.choice((1, 1, 1, 2, 3, 5, 10, 50)) * chance.choice((-1, 1))
        choices = [value + step] * 4 + [-value, value * 2, value // 2, value * 10 + step % 10]
        choices += [self._drawer.number(), self._drawer.number(), value + self._drawer.number()]
        if type(value) is float:
            choices += [value / 10, value + step / 10, round(value * chance.random() * 2, 3)]
        else:
            choices += [value ^ 1 << chance.randrange(value.bit_length() + 1), value * value]
        return chance.choice(choices)

    def _bytes(self, value: bytes) -> bytes:
        if self._chance.random() < 0.5:
            return self._drawer.texts.changed(value.decode("latin-1")).encode("latin-1", "replace")
        at = self._chance.randint(0, len(value))
        byte = self._chance.choice((int(self._drawer.number()) % 256, self._chance.randrange(256)))
        return value[:at] + bytes([byte]) + value[at + self._chance.randint(0, 1) :]

    def item(self, shape: Shape, items: Any) -> Any:
        """Make one more item for a list or a dict, which resembles those in it."""
        like = self._chance.choice(list(items)) if items else None
        if items and (shape is ANY or self._chance.random() < 0.5):
            is_copy = self._chance.random() < 0.4
            return like if is_copy else self.nudged(narrowed(shape, like), like)
        return self._drawer.value(shape, 2, 1)

    def _list(self, shape: Shape, items: list[Any]) -> list[Any]:
        chance = self._chance
        at, other, pick = (
            chance.randrange(len(items)),
            chance.randrange(len(items)),
            chance.random(),
        )
        if pick < 0.35:
            items.insert(chance.choice((at, len(items))), self.item(shape, items))
        elif pick < 0.55:
            del items[at]
        elif pick < 0.7:
            items[at], items[other] = items[other], items[at]
        elif pick < 0.76:
            with contextlib.suppress(TypeError):
                return sorted(items, reverse=pick < 0.72)
        elif pick < 0.82:
            end = chance.randint(at + 1, len(items))
            items[at:end] = [self.item(shape, items)] * (end - at)
        elif all(type(row) is list and row for row in items):
            return self._matrix(items)
        else:
            return chance.choice(
                (items[::-1], items * 2, items + items[::-1], [items[at]] * len(items))
            )
        return items

    def _matrix(self, rows: list[list[Any]]) -> list[list[Any]]:
        pick, places = self._chance.randrange(6), range(len(rows))
        if pick == 5:
            filling = self._chance.choice(
                (0 if type(rows[0][0]) is int else rows[0][0], rows[-1][-1])
            )
            return [[filling] * len(row) for row in rows]
        if pick < 2 and all(len(row) == len(rows) for row in rows):
            if pick:
                return [[rows[min(i, j)][max(i, j)] for j in places] for i in places]
            return [
                [
                    rows[i][j] * 0 if i == j and type(rows[i][j]) is int else rows[i][j]
                    for j in places
                ]
                for i in places
            ]
        if pick == 2:
            return [row[:-1] for row in rows[: -self._chance.randint(0, 1) or None]]
        wider = [row + row[:1] for row in rows]
        return wider if pick == 3 else wider + wider[:1]

    def _dict(self, shape: Shape, value: dict[Any, Any]) -> dict[Any, Any]:
        if self._chance.random() < 0.3:
            gone = self._chance.choice(list(value))
            return {key: each for key, each in value.items() if key is not gone}
        key = self.item(shape.parts[0], value)
        if type(key) is str and self._chance.random() < 0.5:
            key = self._drawer.texts.word()
        with contextlib.suppress(TypeError):
            return {**value, key: self.item(shape.parts[1], value.values())}
        return value

    def _record(self, shape: Shape, value: dict[str, Any]) -> dict[str, Any]:
        """Add or remove an optional field."""
        if not shape.about:
            return self._drawer.value(shape, 1)
        name = self._chance.choice(sorted(shape.about))
        new = {**value, name: self._drawer.value(shape.fields[name], 1)}
        return {key: new[key] for key in shape.fields if key in new and not key == name in value}


def put(case: Case, path: Path, new: Any) -> Case:
    """The case with one part replaced, or unchanged if the new value cannot stand there."""
    if path[-1] is GIVEN and type(new) not in (tuple, dict):
        return case
    try:
        return replaced(case, path, new)
    except TypeError:
        return case


class Steerer:
    def __init__(self, mutator: Mutator, drawer: Drawer) -> None:
        self._mutator, self._drawer, self._chance = mutator, drawer, drawer.chance

    def steered(self, case: Case, how: str, a: Any, b: Any) -> Case:
        """Look for one side of the comparison in the case, and put the other side in its place."""
        chance = self._chance
        if how[-2:] == "In" and chance.random() < (0.2 if b else 0.7):
            return self._holding(case, a)
        b = self._wanted(how, a, b)
        sides = [(a, b), (b, a)][:: -1 if chance.random() < 0.25 else 1]
        for old, new in sides:
            if type(new) in _NUMBERS and (how not in ("Eq", "NotEq", "In", "NotIn") or old == new):
                new += chance.choice((-1, 0, 1))
            parts = self._mutator.parts(case)
            found = [(p, each) for p, s, v in parts for each in self._swaps(s, v, old, new)]
            if found and (chance.random() < 0.8 or type(old) is not int):
                return put(case, *chance.choice(found))
        if type(a) is type(b) is int and (found := self._shifts(case, a, b)):
            return put(case, *chance.choice(found))
        return self._mutator.changed(case)

    def _wanted(self, how: str, a: Any, b: Any) -> Any:
        """A value for `a` that would have flipped the comparison."""
        chance = self._chance
        if how in _CLASSES:
            return "".join(chance.choices(_CLASSES[how], k=chance.choice((len(a) or 1, 1))))
        if how in ("startswith", "endswith"):
            affix = chance.choice(b) if type(b) is tuple and b else b
            if type(affix) is not type(a):
                return a
            cut = chance.choice((0, len(affix)))
            return affix + a[cut:] if how == "startswith" else a[: len(a) - cut] + affix
        if how[-2:] == "In":
            b = chance.choice(b) if b else a
        return self._drawer.texts.word() if type(a) is str and a == b else b

    def _holding(self, case: Case, item: Any) -> Case:
        """Put the value that was looked for into one of the case's containers."""
        kinds = (list, dict, type(item)) if type(item) in (str, bytes) else (list, dict)
        holders = [part for part in self._mutator.parts(case) if type(part[2]) in kinds]
        if not holders or type(item) not in (*SCALARS, tuple):
            return self._mutator.changed(case)
        path, shape, value = self._chance.choice(holders)
        if type(value) is dict:
            with contextlib.suppress(TypeError):
                inner = narrowed(shape, value)
                kind = inner.parts[1] if inner.kind == "dict" else inner.fields.get(item, ANY)
                return put(case, path, {**value, item: self._mutator.item(kind, value.values())})
            return case
        at, piece = self._chance.randint(0, len(value)), [item] if type(value) is list else item
        return put(case, path, value[:at] + piece + value[at:])

    def _shifts(self, case: Case, a: int, b: int) -> list[tuple[Path, int]]:
        """Ways to change an integer of the case so that `a`, if computed from it, becomes `b`."""
        found = []
        for path, _, value in self._mutator.parts(case):
            if type(value) is int:
                step = (b - a) << self._chance.choice([0, *self._drawer.constants.sizes[:20]]) % 64
                found += [
                    (path, each)
                    for each in (value + b - a, value - b + a, value ^ a ^ b, value + step)
                ]
        return found

    def _swaps(self, shape: Shape, value: Any, a: Any, b: Any) -> list[Any]:
        """Replacements for `value` that would turn `a` into `b`, if `a` came from that value."""
        kind, found = type(value), []
        is_number = type(a) in _NUMBERS and type(b) in _NUMBERS and math.isfinite(b)
        if (kind is type(a) or (is_number and kind in _NUMBERS)) and value == a:
            found += [kind(b) if is_number or (kind, type(b)) == (tuple, list) else b] * 3
        if kind in _SIZED and type(a) is type(b) is int and 0 <= b <= 1100:
            found += [self._resized(shape, value, b)] * 2 if len(value) == a else []
            found += self._with_fields(value, a, b) if kind is str and 0 < b < 40 else []
        if kind in (str, bytes):
            for old, new in _spellings(kind, a, b):
                found += self._spliced(value, old, new)
        return found

    def _resized(self, shape: Shape, value: Any, length: int) -> Any:
        if type(value) is str:
            return self._drawer.texts.resized(value, length)
        if type(value) is bytes:
            return value.ljust(length, b"a")[:length]
        inner = (*narrowed(shape, value).parts, ANY)[0]
        extra = [self._mutator.item(inner, value) for _ in range(min(length - len(value), 12))]
        return type(value)([*value, *extra * length][:length])

    def _with_fields(self, text: str, count: int, wanted: int) -> list[str]:
        """If the text splits into `count` fields, the same text with the `wanted` number
        of them.
        """
        separator = self._drawer.texts.separator()
        fields = text.split(separator)
        if len(fields) != count:
            return []
        more = [self._chance.choice((*fields, "1", self._drawer.texts.word())) for _ in range(3)]
        return [separator.join([*fields, *more * wanted][:wanted])]

    def _spliced(self, text: Any, old: Any, new: Any) -> list[Any]:
        """Replace part of a text, ignoring case, which the code may have changed before
        comparing.
        """
        folded, wanted = text.lower(), old.lower()
        if wanted not in folded:
            return []
        places = [at for at in range(len(folded) + 1) if folded.startswith(wanted, at)]
        at = self._chance.choice((*places, places[-1]))
        return [text[:at] + new + text[at + len(old) :]]


def _spellings(kind: type, a: Any, b: Any) -> list[tuple[Any, Any]]:
    """The ways in which two compared values might be written in a text, as pairs."""
    if type(a) is type(b) is kind:
        return [(a, b)]
    if kind is str and type(a) is type(b) is list:
        return [(each.join(map(str, a)), each.join(map(str, b))) for each in " ,/.:"]
    if type(a) is not int or type(b) is not int:
        return [(f"{a:g}", str(b))] if kind is str and type(a) is float else []
    if kind is bytes:
        sizes = [size for size in (1, 2, 4) if max(a, b) < 256**size and min(a, b) >= 0]
        orders: Any = ("big", "little")
        return [(a.to_bytes(n, o), b.to_bytes(n, o)) for n in sizes for o in orders]
    found = dict.fromkeys((format(a, how), format(b, how)) for how in ("d", "02", "x"))
    return [*found, (chr(a), chr(b))] if 0 < a < 0xD800 and 0 <= b < 0xD800 else [*found]
