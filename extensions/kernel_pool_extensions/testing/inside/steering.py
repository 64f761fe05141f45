"""Changes a case so as to turn a comparison that it was seen to make."""

from __future__ import annotations

import contextlib
import math
import string
from typing import Any

from .drawing import Drawer
from .mutating import Mutator, put
from .recipes import SCALARS
from .shapes import ANY, Path, Shape, narrowed
from .trials import Case

_CLASSES = {
    **dict.fromkeys(("isdigit", "isdecimal", "isnumeric"), string.digits),
    **dict.fromkeys(("isalpha", "islower", "isalnum"), string.ascii_lowercase),
    "isupper": string.ascii_uppercase,
    "isspace": " ",
}
_SIZED = (str, bytes, list, tuple)
_NUMBERS = (int, float)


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
        """What `a` should have been."""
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
        """Put what was sought in something of the case."""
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
        """For an `a` that is a sum, a remainder or some bits of one of the case's numbers."""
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
        """What this part could become, if `a` came from it."""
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
        """If it splits into `count` fields, the same with as many as are `wanted`."""
        separator = self._drawer.texts.separator()
        fields = text.split(separator)
        if len(fields) != count:
            return []
        more = [self._chance.choice((*fields, "1", self._drawer.texts.word())) for _ in range(3)]
        return [separator.join([*fields, *more * wanted][:wanted])]

    def _spliced(self, text: Any, old: Any, new: Any) -> list[Any]:
        """The code may have changed the text's case before it compared."""
        folded, wanted = text.lower(), old.lower()
        if wanted not in folded:
            return []
        places = [at for at in range(len(folded) + 1) if folded.startswith(wanted, at)]
        at = self._chance.choice((*places, places[-1]))
        return [text[:at] + new + text[at + len(old) :]]


def _spellings(kind: type, a: Any, b: Any) -> list[tuple[Any, Any]]:
    """How two compared values might stand in a text."""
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
