"""Observes the edits that pass the tests, to tell a fix from a coincidence.

Each edit is run on new inputs, which resemble those that the tests give.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import copy
import dis
import doctest
import functools
import inspect
import itertools
import random
import sys
import types
import zlib
from typing import Any

from .batches import Batch
from .screening import FAILED, FUEL, PASSED, Screen, bounded
from .subject import codes_in, is_ours

Call = tuple[str, list[Any]]
"""A function's qualified name, and its arguments."""

_INPUTS = 120
_MOST_CALLS, _CALLS_A_TEST = 40, 4
_MOST_ITEMS = 500
_MOST_HANGS = 12


def variations(calls: list[Call], count: int) -> list[Call]:
    """New calls that resemble these, chosen repeatably. A trait such as sorted input is kept."""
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
    """A value near this one. `peers` are the values that the tests give in its place."""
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


def vet(screen: Screen, order: dict[str, Any], workers: int) -> dict[str, Any]:
    """Run each edit on new inputs: variations of the calls that tests make under `witness`."""
    edits, inputs = order["edits"], []

    def work(job: int) -> dict[str, Any]:
        if not inputs:
            inputs.append(variations(_calls(screen, order["witness"]), _INPUTS))
        unreached = _unreached(screen, edits[job])
        outputs = _outputs(screen, edits[job], inputs[0])
        return {"job": job, "unreached": unreached, "outputs": outputs, **_examples(screen)}

    found = Batch(len(edits), work, workers).run(order["seconds"], order["seconds"] / 2)
    return {"results": [each for each in found.values() if isinstance(each, dict)]}


def _functions(screen: Screen) -> dict[str, Any]:
    found = {each.__qualname__: each for each in screen.subject.functions}
    return {name: f for name, f in found.items() if not f.__name__.startswith(("test", "__"))}


def _observed(screen: Screen, number: int, install: Any, watcher: Any) -> None:
    def run() -> None:
        install(watcher)
        try:
            screen.subject.run(number)
        finally:
            install(None)

    bounded(run, FUEL[1] // 4, 0.2)
    install(None)


def _calls(screen: Screen, edit: list[Any]) -> list[Call]:
    """The calls that the tests make into the program, with copies of their arguments."""
    screen.apply(*edit)
    screen.run(screen.numbers[0], 0)  # a file that is run from the top has no functions before
    names = {each.__code__.co_name: name for name, each in _functions(screen).items()}
    path, found = screen.subject.path, []

    def watch(frame: Any, *_: Any) -> None:
        code, caller = frame.f_code, frame.f_back.f_code
        is_inner = caller.co_filename == path and not caller.co_name.startswith(("test", "<mod"))
        if code.co_filename == path and code.co_name in names and not is_inner:
            is_resumed = code.co_flags & inspect.CO_GENERATOR and id(frame) in begun
            begun.add(id(frame))
            if len(found) < limit and not is_resumed:
                with contextlib.suppress(Exception):
                    given = [frame.f_locals[n] for n in code.co_varnames[: code.co_argcount]]
                    found.append((names[code.co_name], copy.deepcopy(given)))

    for number in screen.numbers[:_MOST_CALLS]:
        begun: set[int] = set()
        limit = len(found) + max(_CALLS_A_TEST, _MOST_CALLS // len(screen.numbers))
        _observed(screen, number, sys.settrace, watch)
    return found


def _unreached(screen: Screen, edit: list[Any]) -> int:
    """How many lines of the program's functions no test runs."""
    screen.apply(*edit)
    path, seen = screen.subject.path, set()

    def watch(frame: Any, *_: Any) -> Any:
        if frame.f_code.co_filename != path:
            return None
        seen.add((frame.f_code.co_name, frame.f_lineno))
        return watch

    for number in screen.numbers[:200]:
        _observed(screen, number, sys.settrace, watch)
    codes = [code for each in screen.subject.functions for code in codes_in(each.__code__)]
    lines = {(c.co_name, line) for c in codes for _, line in dis.findlinestarts(c) if line}
    return len(lines - seen)


def _outputs(screen: Screen, edit: list[Any], calls: list[Call]) -> list[int]:
    """For each call a checksum of its result, or -1 if it raised, or -2 if it did not end."""
    screen.apply(*edit)
    functions, found = _functions(screen), []

    def run(name: str, arguments: list[Any]) -> None:
        result = functions[name](*(given := copy.deepcopy(arguments)))
        text = repr(_plain(given if result is None else result, {}))
        found.append(zlib.crc32(text.encode(errors="replace")))

    for number, call in enumerate(calls):
        verdict = bounded(functools.partial(run, *call), FUEL[1] // 2)
        found[number:] = found[number:] if verdict == PASSED else []
        found += [-1 if verdict == FAILED else -2] * (len(found) == number)
        if found.count(-2) >= _MOST_HANGS:
            break
    return found


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    """The value as plain data that does not depend on addresses in memory."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, (int, str, bytes, type(None))):
        return value
    if id(value) in seen or len(seen) > _MOST_ITEMS:
        return "again"
    if isinstance(value, dict):
        return sorted(repr(_plain(pair, seen)) for pair in value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(repr(_plain(each, seen)) for each in value)
    if isinstance(value, (list, tuple, range, collections.deque)) or hasattr(value, "__next__"):
        return [_plain(each, seen) for each in itertools.islice(value, _MOST_ITEMS)]
    seen[id(value)] = value
    return _plain(getattr(value, "__dict__", None), seen)


@functools.lru_cache(1)
def _documented(text: str) -> list[list[doctest.Example]]:
    found = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            with contextlib.suppress(ValueError):
                found.append(doctest.DocTestParser().get_examples(node.value))
    return found


def _examples(screen: Screen) -> dict[str, int]:
    """How many of the examples in the program's docstrings hold."""
    held = 0
    for module in screen.subject.modules[:1]:
        for examples in _documented(screen.subject.text):
            names = dict(vars(module))
            for example in examples[:20]:
                verdict = bounded(functools.partial(_check, example, names), FUEL[1])
                held += verdict == PASSED and bool(example.want)
    return {"examples": held}


def _check(example: doctest.Example, names: dict[str, Any]) -> None:
    if not example.want:
        exec(example.source, names)
        return
    result = eval(example.source, names)  # kpool: ignore[S307]
    result = list(result) if isinstance(result, types.GeneratorType) else result
    if repr(result) != example.want.strip() and result != ast.literal_eval(example.want.strip()):
        raise ValueError("the example does not hold")
