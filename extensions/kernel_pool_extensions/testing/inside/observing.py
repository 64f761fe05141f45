"""Makes the chosen calls on the real module, and describes all that each one does."""

from __future__ import annotations

import contextlib
import dis
import random
import sys
import time
from itertools import islice
from types import FrameType
from typing import Any

from . import isolation, loading, recipes
from .isolation import Progress
from .recipes import SCALARS, Form, NoRecipe, form, form_of, keyword

_MAX_TEXT, _MAX_ITEMS, _HEAD = 600, 100, 5
_CLOCKS = {
    *"time time_ns monotonic perf_counter process_time now today utcnow".split(),
    *"getpid getcwd localtime gmtime ctime".split(),
}
_REPEATS = 30


def observe(order: dict[str, Any]) -> dict[str, Any]:
    """For each case, list its distinct behaviours. A case that killed its process has none."""
    module, cases, progress = loading.load(order), order["cases"], Progress()
    places = list(range(len(cases)))[:: -1 if order["backwards"] else 1]
    found: list[list[Any]] = [[] for _ in cases]

    def work(send: isolation.Send) -> None:
        watch = isolation.Watch()
        for at in range(progress.read()[0], len(places)):
            progress.write(at + 1, 0)
            isolation.allow(5)
            send((places[at], _repeated(module, cases[places[at]], watch)))

    until, at = time.monotonic() + order["seconds"], -1
    while at < (at := progress.read()[0]) < len(places):
        for place, seen in isolation.in_fork(work, until, order["memory_mb"])[0]:
            found[place] = seen
    return {"seen": found, "paths": _paths_in_use(order)}


def _paths_in_use(order: dict[str, Any]) -> list[int]:
    """The indexes in `paths` of the folders that something was imported from."""
    homes = set()
    for name, module in list(sys.modules.items()):
        path, tail = str(getattr(module, "__file__", "")), "/" + name.replace(".", "/")
        homes |= {path.removesuffix(tail + ending) for ending in (".py", "/__init__.py")}
    return [at for at, path in enumerate(order["paths"]) if path in homes]


def _repeated(module: Any, case: dict[str, Any], watch: isolation.Watch) -> list[Any]:
    """Observe a case twice, in case the function keeps state, or more if it is random."""
    state, found = random.getstate(), []
    for turn in range(_REPEATS):
        if turn == 2 and random.getstate() == state:
            break
        watch.begin()
        seen = _observed(module, case, watch)
        if watch.why:
            return []
        found += [seen] * (seen not in found)
    return found[:4]


def _observed(module: Any, case: dict[str, Any], watch: isolation.Watch) -> dict[str, Any]:
    target = loading.Target(module, case["function"])
    forms = [case["receiver"] or form_of(None), *case["arguments"], *case["keywords"].values()]
    given = [recipes.build(recipes.from_form(each)) for each in forms]
    before, count = [*map(described, given)], 1 + len(case["arguments"])
    seen: dict[str, Any] = {"reads_clock": False}

    def on_call(frame: FrameType, event: str, function: Any) -> None:
        # Logging reads the clock too, so only the project's own reading counts.
        is_own = frame.f_code.co_filename.startswith(tuple(recipes.own_folders))
        if event == "c_call" and is_own and function.__name__ in _CLOCKS:
            is_method = not isinstance(function.__self__, (type, type(time)))
            seen["reads_clock"] |= not is_method

    watch.printed.text = ""
    sys.setprofile(on_call)
    try:
        result = target.call(given[0], given[1:count], dict(zip(case["keywords"], given[count:])))
    except BaseException as error:
        sys.setprofile(None)
        return {**seen, "how": target.how, "error": _error(error)}
    sys.setprofile(None)
    seen["printed"] = watch.printed.text if len(watch.printed.text) <= _MAX_TEXT else ""
    after = [*map(described, given)]
    changed = {at: new for at, (old, new) in enumerate(zip(before, after)) if old != new}
    return {**seen, "how": target.how, "result": described(result), "changed": changed}


def _error(error: BaseException) -> dict[str, Any]:
    """Describe an exception. Python's messages change by version, so only the project's
    are kept.
    """
    kind = next(k for k in type(error).__mro__ if k.__module__ == "builtins" or recipes.is_own(k))
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code, message = last.tb_frame.f_code, ""
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if is_raised and code.co_filename.startswith(tuple(recipes.own_folders)):
        with contextlib.suppress(Exception):
            message = str(error)[:120]
    place = f"{kind.__module__}:{kind.__qualname__}"
    return {"kind": form("name", place), "name": type(error).__name__, "message": message}


def described(value: Any) -> Form:
    return _Describer().form(value, 0)


class _Describer:
    """Describes a value as a form.

    A value with no literal is an `object`, and a very long one is `large`, with only its start.
    """

    def __init__(self) -> None:
        self._left = 3 * _MAX_ITEMS

    def form(self, value: Any, depth: int) -> Form:
        kind = type(value)
        self._left -= 1
        if kind is int and value.bit_length() > 400:
            return form("huge", "int", map(form_of, (value.bit_length(), value % 10**9)))
        if kind in (str, bytes) and len(value) > _MAX_TEXT:
            return form("large", kind.__name__, map(form_of, (len(value), value[:40])))
        if kind in SCALARS:
            return form_of(value)
        if depth > 6 or self._left < -_MAX_ITEMS:
            return form("object", kind.__name__)
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            inner = self.form(value.tolist(), depth + 1)
            return form("array", "", [inner]) if kind.__name__ == "ndarray" else inner
        if isinstance(value, (list, tuple, dict, set, frozenset)) and not recipes.is_own(kind):
            return self._collection(value, depth + 1)
        return self._exact(value) or self._object(value, depth + 1)

    def _collection(self, value: Any, depth: int) -> Form:
        name = type(value).__name__
        if len(value) > min(_MAX_ITEMS, max(self._left, _HEAD)):
            head = [self.form(value[:_HEAD], depth)] if type(value) in (list, tuple) else []
            return form("large", name, [form_of(len(value)), *head])
        if isinstance(value, (set, frozenset)):
            return self._exact(value) or form("large", name, [form_of(len(value))])
        if isinstance(value, dict):
            return form("dict", "", [self.form(x, depth) for pair in value.items() for x in pair])
        kind = "list" if isinstance(value, list) else "tuple"
        return form(kind, "", [self.form(each, depth) for each in value])

    def _exact(self, value: Any) -> Form | None:
        """The value's exact form, if its recipe builds an equal value, and otherwise None."""
        with contextlib.suppress(NoRecipe, Exception):
            made = form_of(recipe := recipes.recipe_of(value))
            is_rough = "'kind': 'float'" in repr(made) and recipes.is_own(type(value))
            if type(value) is complex:
                return made
            if not is_rough and len(repr(recipe)) < 2 * _MAX_TEXT:
                return made if (recipes.build(recipe) == value) is True else None
        return None

    def _object(self, value: Any, depth: int) -> Form:
        kind, parts = type(value), []
        if recipes.is_own(kind) and depth < 5:
            names = [
                *getattr(kind, "_fields", ()),
                *getattr(kind, "__slots__", ()),
                *getattr(value, "__dict__", ()),
            ]
            for name in islice((n for n in dict.fromkeys(names) if not n.startswith("_")), 12):
                with contextlib.suppress(Exception):
                    parts.append(keyword(name, self.form(getattr(value, name), depth)))
        return form("object", kind.__name__, parts)
