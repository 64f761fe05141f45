"""The child that collects the tests once, and then screens and vets the edits that it is sent."""

from __future__ import annotations

import gc
import os
import warnings
from typing import Any

from kernel_pool.sdk.inside import Fork

from .collecting import collect, repeatable, suits_pytest
from .forks import within
from .fuel import Tank
from .plain import Script, Test
from .screen import Screen, prepare_timers
from .subject import Rerun, Swapped, forget_project
from .survey import survey
from .vetting import vet

_MOST_WORKERS = 4
_MEGABYTES_A_WORKER = 256


def serve(order: dict[str, Any], parent: Fork) -> None:
    path, patience = order["test_path"], order["seconds"] / 4
    parent.limit_memory(order["memory"] // 2)
    failures: list[BaseException] = []

    def use(tests: list[Test]) -> None:
        try:
            _serve(Swapped(order, tests), order, parent)
        except BaseException as error:  # pytest would swallow it
            failures.append(error)

    if suits_pytest(path):
        collect(path, patience, lambda items: use([*map(repeatable, items)]), ["--assert=plain"])
    elif (script := Script(path)).only_defines and script.has_functions:
        try:
            with within(patience):
                script.load()
        except BaseException:  # kpool: ignore[S110]
            pass  # it is run from the top, below
        else:
            use(script.defined())
    if failures:
        raise failures[0]
    forget_project()
    _serve(Rerun(order), order, parent)


def _serve(subject: Any, order: dict[str, Any], parent: Fork) -> None:
    """It never returns."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, order["cpus"] or _MOST_WORKERS)
    parent.limit_memory(min(_MEGABYTES_A_WORKER, order["memory"] // (2 * workers)))
    warnings.simplefilter("ignore")
    gc.freeze()
    surveyed = survey(subject, order["seconds"] / 5, workers)
    Tank(0)
    subject.load()
    prepare_timers()
    screen = Screen(subject, surveyed, workers)
    parent.send(_merged([part for parts in surveyed for part in parts]))
    while True:
        request = parent.receive()
        if "witness" in request:
            parent.send(vet(screen, request, workers))
        else:
            parent.send(screen.batch(request["edits"], request["seconds"], request["grace"]))


def _merged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    kinds: dict[str, set[str]] = {}
    for part in parts:
        for place, found in part.pop("kinds").items():
            kinds.setdefault(place, set()).update(found)
    return {"tests": parts, "kinds": {place: sorted(each)[:12] for place, each in kinds.items()}}
