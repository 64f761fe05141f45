"""Gathers evidence on edits that pass the tests, by which to tell a fix from a coincidence."""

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
import sys
import types
import zlib
from typing import Any

from .forks import Batch
from .perturbing import Call, variations
from .screen import FAILED, FUEL, PASSED, Screen, bounded
from .subject import codes_in

_INPUTS = 120
_MOST_CALLS, _CALLS_A_TEST = 40, 4
_MOST_ITEMS = 500
_MOST_HANGS = 12


def vet(screen: Screen, order: dict[str, Any], workers: int) -> dict[str, Any]:
    """The inputs come from the calls that the tests make with the `witness` edit in place."""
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
    """Those that come into the program from outside it."""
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
    """As data that does not depend on addresses."""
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
