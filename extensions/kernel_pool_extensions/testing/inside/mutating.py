"""Changes a case a little: at random, or so as to turn a comparison that it was seen to make."""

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
    **{"isupper": string.ascii_uppercase, "isspace": " "},
}
_SIZED = (str, bytes, list, tuple)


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
        """A small argument is chosen as often as a large one."""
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
            new = self._nudged(narrowed(shape, value), value)
        return _put(case, path, new)

    def mistyped(self, case: Case) -> Case:
        """For the branches that refuse an argument of the wrong type."""
        if not case:
            return case
        path, _, value = self._part(case)
        others: list[Any] = [*_WRONG]
        if type(value) in (list, tuple):
            others += [tuple(value), list(value), value[:-1], value + value[:1]] * 2
        return _put(case, path, self._chance.choice(others))

    def _nudged(self, shape: Shape, value: Any) -> Any:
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

    def _item(self, shape: Shape, items: Any) -> Any:
        """One more for a list or a dict, which resembles those in it."""
        like = self._chance.choice(list(items)) if items else None
        if items and (shape is ANY or self._chance.random() < 0.5):
            is_copy = self._chance.random() < 0.4
            return like if is_copy else self._nudged(narrowed(shape, like), like)
        return self._drawer.value(shape, 2, 1)

    def _list(self, shape: Shape, items: list[Any]) -> list[Any]:
        chance = self._chance
        at, other, pick = (
            chance.randrange(len(items)),
            chance.randrange(len(items)),
            chance.random(),
        )
        if pick < 0.35:
            items.insert(chance.choice((at, len(items))), self._item(shape, items))
        elif pick < 0.55:
            del items[at]
        elif pick < 0.7:
            items[at], items[other] = items[other], items[at]
        elif pick < 0.8:
            with contextlib.suppress(TypeError):
                return sorted(items, reverse=pick < 0.73)
        elif all(type(row) is list and row for row in items):
            return self._matrix(items)
        else:
            return chance.choice(
                (items[::-1], items * 2, items + items[::-1], [items[at]] * len(items))
            )
        return items

    def _matrix(self, rows: list[list[Any]]) -> list[list[Any]]:
        pick, places = self._chance.randrange(5), range(len(rows))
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
        key = self._item(shape.parts[0], value)
        if type(key) is str and self._chance.random() < 0.5:
            key = self._drawer.texts.word()
        with contextlib.suppress(TypeError):
            return {**value, key: self._item(shape.parts[1], value.values())}
        return value

    def _record(self, shape: Shape, value: dict[str, Any]) -> dict[str, Any]:
        """An optional field comes or goes."""
        if not shape.about:
            return self._drawer.value(shape, 1)
        name = self._chance.choice(sorted(shape.about))
        new = {**value, name: self._drawer.value(shape.fields[name], 1)}
        return {key: new[key] for key in shape.fields if key in new and not key == name in value}

    def steered(self, case: Case, how: str, a: Any, b: Any) -> Case:
        """Look for one side of a comparison in the case, and put the other side in its place."""
        chance = self._chance
        if how in ("In", "NotIn"):
            if chance.random() < 0.4 or not b:
                return self._holding(case, a, b)
            b = chance.choice(b)
        elif how in _CLASSES:
            b = "".join(chance.choices(_CLASSES[how], k=len(a) or 1))
        elif how in ("startswith", "endswith"):
            affix, kept = chance.choice(b) if type(b) is tuple and b else b, chance.random() < 0.5
            if type(affix) is type(a) and how == "startswith":
                b = affix + (a if kept else a[len(affix) :])
            elif type(affix) is type(a):
                b = (a if kept else a[: -len(affix)]) + affix
        elif chance.random() < 0.3:
            a, b = b, a
        if type(b) in (int, float) and (how != "Eq" or chance.random() < 0.2):
            b += chance.choice((-1, 0, 1))
        found = [(p, new) for p, s, v in self.parts(case) for new in self._swaps(s, v, a, b)]
        return _put(case, *chance.choice(found)) if found else self.changed(case)

    def _holding(self, case: Case, item: Any, held: Any) -> Case:
        """Put what was sought in something of the case."""
        chance = self._chance
        holders = [part for part in self.parts(case) if type(part[2]) in (list, dict, type(item))]
        if not holders or type(item) not in (*SCALARS, tuple):
            return self.changed(case)
        path, shape, value = chance.choice(holders)
        if type(value) is dict:
            inner = narrowed(shape, value)
            kind = inner.parts[1] if inner.kind == "dict" else inner.fields.get(item, ANY)
            with contextlib.suppress(TypeError):
                return _put(case, path, {**value, item: self._drawer.value(kind, 2, 1)})
        if type(value) not in (str, bytes, list):
            return self.changed(case)
        at, piece = chance.randint(0, len(value)), [item] if type(value) is list else item
        return _put(case, path, value[:at] + piece + value[at:])

    def _swaps(self, shape: Shape, value: Any, a: Any, b: Any) -> list[Any]:
        """What this part could become, if `a` came from it."""
        kind, found = type(value), []
        is_number = type(a) in (int, float) and type(b) in (int, float) and math.isfinite(b)
        if (kind is type(a) or (is_number and kind in (int, float))) and value == a:
            found += [kind(b) if is_number else b] * 3
        if kind in _SIZED and type(a) is type(b) is int and len(value) == a and 0 <= b <= 1100:
            found += [self._resized(shape, value, b)] * 2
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
        extra = [self._item(inner, value) for _ in range(length - len(value))]
        return type(value)([*value, *extra][:length])

    def _spliced(self, text: Any, old: Any, new: Any) -> list[Any]:
        """The code may have changed the text's case before it compared."""
        folded, wanted = text.lower(), old.lower()
        places = [at for at in range(min(len(text), 200) + 1) if folded.startswith(wanted, at)]
        if not places:
            return []
        at = self._chance.choice(places)
        return [text[:at] + new + text[at + len(old) :]]


def _spellings(kind: type, a: Any, b: Any) -> list[tuple[Any, Any]]:
    """How two compared values might stand in a text."""
    if type(a) is type(b) is kind:
        return [(a, b)]
    if type(a) is not int or type(b) is not int:
        return [(str(a), str(b))] if kind is str and type(a) is float else []
    if kind is bytes:
        sizes = [size for size in (1, 2, 4) if max(a, b) < 256**size and min(a, b) >= 0]
        orders: Any = ("big", "little")
        return [(a.to_bytes(n, o), b.to_bytes(n, o)) for n in sizes for o in orders]
    found = [(str(a), str(b)), (f"{a:02}", f"{b:02}")]
    return [*found, (chr(a), chr(b))] if 0 < a < 0xD800 and 0 <= b < 0xD800 else found


def _put(case: Case, path: Path, new: Any) -> Case:
    """What cannot stand there changes nothing."""
    if path[-1] is GIVEN and type(new) not in (tuple, dict):
        return case
    try:
        return replaced(case, path, new)
    except TypeError:
        return case
