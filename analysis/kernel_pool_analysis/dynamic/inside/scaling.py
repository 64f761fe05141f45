"""Times one call at one size, with no tracer, and without the time that its input takes to make."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import io
import os
import pickle
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_BATCH, _ENOUGH, _BUILDING = 0.004, 0.5, 0.02  # seconds of the processor
_ROUNDS, _MOST_CALLS = 5, 1 << 16
_timings: list[dict[str, Any]] = []


def prepare(script: str | None) -> None:
    """Set a `script` up to run as if it were imported, so that its main block does not."""
    sys.dont_write_bytecode = True
    if script:
        sys.argv = [script]
        sys.path.insert(0, os.path.dirname(script))
        sys.modules["__profiled__"] = _shell().user_module
        _shell().user_ns.update(__name__="__profiled__", __file__=script)


def measure(size: int, build: Callable[[int], Any], call: Callable[[int, Any], Any]) -> None:
    """Time a call as the best of several rounds. An input that it changes is made anew
    each time.
    """
    call = _uncached(call, _shell().user_ns)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        began = time.process_time()
        data = build(size)
        building = time.process_time() - began
        before = _contents(data)
        rounds = [_round(call, size, [data])]
        is_reusable = before is not None and before == _contents(data)
        affordable = int(_BUILDING / max(building, 2e-6)) + 1
        most = _MOST_CALLS if is_reusable else affordable
        spent, calls = _cost(rounds[0]), 1
        while len(rounds) <= _ROUNDS and spent < _ENOUGH:
            calls = min(most, int(_BATCH / max(_cost(rounds[-1]), 1e-8)) + 1)
            # Several where they are cheap, or the processor would learn a small one by heart.
            new = min(calls, affordable - is_reusable)
            inputs = [build(size) for _ in range(new)] or [data]
            rounds.append(_round(call, size, (inputs * (calls // len(inputs) + 1))[:calls]))
            spent += _cost(rounds[-1]) * calls
    cpu, wall, _ = map(min, zip(*rounds))
    waits = all(_waited(each) for each in rounds)
    _timings.append({"cpu": cpu, "wall": wall, "waits": waits})


def take_timing() -> dict[str, Any]:
    return _timings.pop()


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def _uncached(call: Any, variables: dict[str, Any]) -> Any:
    """Wrap the call to empty `functools` caches first, or all calls but one would be lookups."""
    cached = type(functools.lru_cache(print))
    members = [
        each for kind in variables.values() if type(kind) is type for each in vars(kind).values()
    ]
    caches = [each for each in (*variables.values(), *members) if type(each) is cached]

    def afresh(size: int, data: Any) -> Any:
        for each in caches:
            each.cache_clear()
        return call(size, data)

    return afresh if caches else call


def _round(call: Any, size: int, inputs: list[Any]) -> tuple[float, float, float]:
    """Time one round. Gives a call's processor time, its wall time, and how often it waited."""
    collects = gc.isenabled()
    gc.disable()  # as timeit does: a collection's cost depends on all else that is alive
    try:
        switches = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        wall, cpu = time.perf_counter(), time.process_time()
        result = call(size, inputs[0])
        is_lazy = isinstance(result, Iterator) and not isinstance(result, io.IOBase)
        if is_lazy:
            collections.deque(result, 0)
        elif inspect.iscoroutine(result):
            result.close()
            raise TypeError("a coroutine cannot be timed; give a call that is not async")
        for data in inputs[1:]:
            result = call(size, data)
            if is_lazy:
                collections.deque(result, 0)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        switches = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - switches
    finally:
        if collects:
            gc.enable()
    return cpu / len(inputs), wall / len(inputs), switches / len(inputs)


def _waited(timing: tuple[float, float, float]) -> bool:
    """Whether the call slept or waited for I/O, rather than being held up by a busy machine."""
    cpu, wall, switches = timing
    return switches >= 1 and wall > 3 * cpu


def _cost(timing: tuple[float, float, float]) -> float:
    return timing[1] if _waited(timing) else timing[0]


def _contents(data: Any) -> bytes | None:
    """The input pickled, to tell whether a call changed it. It is never loaded."""
    try:
        return pickle.dumps(data, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return None
