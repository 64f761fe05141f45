"""Changes a case a little, at random."""

from __future__ import annotations

import contextlib
from typing import Any

from .drawing import Drawer, edges
from .shapes import ANY, GIVEN, Path, Shape, narrowed, parts_of, replaced
from .trials import Case

Part = tuple[Path, Shape, Any]

_WRONG = (None, "a", "1", 1, -1, 0, 1.5, 2.0, True, [], [1], ["a"], [[1]], (1, 2), {}, b"a")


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
            new = self.nudged(narrowed(shape, value), value)
        return put(case, path, new)

    def mistyped(self, case: Case) -> Case:
        """For the branches that refuse an argument of the wrong type."""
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
        """One more for a list or a dict, which resembles those in it."""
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
        """An optional field comes or goes."""
        if not shape.about:
            return self._drawer.value(shape, 1)
        name = self._chance.choice(sorted(shape.about))
        new = {**value, name: self._drawer.value(shape.fields[name], 1)}
        return {key: new[key] for key in shape.fields if key in new and not key == name in value}


def put(case: Case, path: Path, new: Any) -> Case:
    """What cannot stand there changes nothing."""
    if path[-1] is GIVEN and type(new) not in (tuple, dict):
        return case
    try:
        return replaced(case, path, new)
    except TypeError:
        return case
