"""Gives a fork's random generators new seeds."""

from __future__ import annotations

import contextlib
import gc
import random
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_SEEDING = re.compile(r"(seed\w*|set_?(rng_)?state)\s*\(", re.IGNORECASE)


def renew_libraries() -> None:
    """Their global generators."""
    for name in ("numpy.random", "sympy.core.random", "torch"):
        if module := sys.modules.get(name):
            module.seed()


def renew_all() -> None:
    """The generators that cells have made, too."""
    random.seed()
    renew_libraries()
    numpy: Any = sys.modules.get("numpy.random")
    kinds = (random.Random, numpy.Generator, numpy.RandomState) if numpy else (random.Random,)
    each: Any
    for each in gc.get_objects():
        if not issubclass(type(each), kinds):
            continue
        if isinstance(each, random.Random):
            each.seed()
        else:
            bits = getattr(each, "bit_generator", None) or each._bit_generator
            bits.state = type(bits)().state


def marks() -> dict[str, int | None]:
    """Of the global generators' states. None is for one that has had no seed since its import."""
    found: dict[str, int | None] = {"random": hash(random.getstate())}
    if numpy := sys.modules.get("numpy.random"):
        is_new = getattr(numpy.mtrand._rand._bit_generator, "_seed_seq", None) is not None
        found["numpy.random"] = None if is_new else hash(tuple(map(bytes, numpy.get_state()[1:3])))
    return found


def renew_unseeded(cells: Iterable[str], at_start: dict[str, int | None]) -> None:
    """The generators that would differ in another run of `cells`, as far as that can be told."""
    code = "\n".join((*cells, *_own_modules()))
    if not _SEEDING.search(code):
        random.seed()
        renew_libraries()
    for name, mark in marks().items():
        if mark is None or mark == at_start.get(name):
            sys.modules[name].seed()
    numpy: Any = sys.modules.get("numpy.random")
    for each in gc.get_objects() if numpy else ():
        if issubclass(type(each), numpy.BitGenerator):
            seed = getattr(each._seed_seq, "entropy", 0)
            is_drawn = type(seed) is int and 2**100 < seed < 2**128  # as NumPy draws one
            if is_drawn and f"{seed}" not in code and f"{seed:x}" not in code.lower():
                each.state = type(each)().state


def _own_modules() -> Iterator[str]:
    installed = (f"{sys.prefix}/", f"{sys.base_prefix}/", __file__.rpartition("/kernels/")[0])
    for module in list(sys.modules.values()):
        with contextlib.suppress(Exception):
            path = object.__getattribute__(module, "__dict__")["__file__"]  # a lazy one stays so
            if path.endswith(".py") and not path.startswith(installed) and "-packages/" not in path:
                with open(path, errors="replace") as file:
                    yield file.read()
