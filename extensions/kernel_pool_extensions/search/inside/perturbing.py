"""Makes inputs that are like those of the tests, but are not the same."""

from __future__ import annotations

import contextlib
import copy
import random
from typing import Any

from .state import is_ours

Call = tuple[str, list[Any]]
"""A function's qualified name, and its arguments."""


def variations(calls: list[Call], count: int) -> list[Call]:
    """The same for the same calls. What all the calls share, such as sorted input, is kept."""
    rng, found = random.Random(0), []
    calls = [call for call in calls if call[1]]
    for turn in range(count if calls else 0):
        name, arguments = calls[turn % len(calls)]
        peers = [given for other, given in calls if other == name and len(given) == len(arguments)]
        with contextlib.suppress(Exception):
            changed = copy.deepcopy(arguments)
            for _ in range(rng.choice((1, 1, 2, 3))):
                place = rng.randrange(len(changed))
                changed[place] = _varied(changed[place], [given[place] for given in peers], rng)
            found.append((name, changed))
    return found


def _varied(value: Any, peers: list[Any], rng: random.Random) -> Any:
    """`peers` are the values that the tests give in its place."""
    peers = [each for each in peers if type(each) is type(value)] or [value]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        near = (value + 1, value - 1, value + rng.randint(-4, 4), value // 2, rng.choice(peers))
        return max(rng.choice(near), min(peers))
    if isinstance(value, float):
        return value * rng.choice((0.5, 0.9, 1.1, 2))
    if isinstance(value, (str, list, tuple)):
        items = _varied_items(list(value), [list(each) for each in peers], rng)
        return "".join(items) if isinstance(value, str) else type(value)(items)
    if isinstance(value, dict) and value:
        key = rng.choice(list(value))
        value[key] = _varied(value[key], [v for each in peers for v in each.values()], rng)
    elif is_ours(type(value)):
        return _varied_object(value, rng)
    return value


def _varied_items(items: list[Any], peers: list[list[Any]], rng: random.Random) -> list[Any]:
    known = [item for each in peers for item in each[:50]]
    if not known:
        return items
    is_fixed = len(peers) > 2 and len({len(each) for each in peers}) == 1
    place, move = rng.randrange(len(items) or 1), rng.randrange(2 if is_fixed else 6)
    if not items or move == 2:
        items.insert(place, copy.deepcopy(rng.choice(items or known)))
    elif move == 0:
        is_letter = isinstance(items[place], str)
        items[place] = rng.choice(known) if is_letter else _varied(items[place], known, rng)
    elif move == 1:
        other = rng.randrange(len(items))
        items[place], items[other] = items[other], items[place]
    elif move == 3 and len(items) > 1:
        del items[place]
    else:
        items = items[: place + 1] if move == 4 else items[place:]
    with contextlib.suppress(TypeError):
        if _are_sorted(peers):
            items.sort()
    return items


def _are_sorted(lists: list[list[Any]]) -> bool:
    return any(len(each) > 2 for each in lists) and all(each == sorted(each) for each in lists)


def _varied_object(value: Any, rng: random.Random) -> Any:
    """Another node of the same structure, or this one with a number or a link changed."""
    fields = vars(value)
    linked = [each for v in fields.values() for each in (v if isinstance(v, list) else [v])]
    linked = [each for each in linked if type(each) is type(value)]
    if linked and rng.random() < 0.7:
        other = rng.choice(linked)
        if rng.random() < 0.5:
            return other
        _varied_object(other, rng)
    elif linked:
        name = rng.choice([n for n, v in fields.items() if v is linked[0] or isinstance(v, list)])
        fields[name] = fields[name][1:] if isinstance(fields[name], list) else None
    return value
