"""Has CrossHair run a function symbolically, and gives the arguments of each path that it finds."""

from __future__ import annotations

import contextlib
import inspect
import typing
from typing import Any

import crosshair.core_and_libs  # noqa: F401  (it registers the models of the standard library)
from crosshair.core import ExceptionFilter, deep_realize, explore_paths
from crosshair.options import DEFAULT_OPTIONS
from crosshair.statespace import RootNode
from crosshair.tracers import NoTracing

from . import isolation, loading
from .recipes import NoRecipe, recipe_of


def solve(order: dict[str, Any], name: str, paths: int, send: isolation.Send) -> None:
    """Send a case for each path. It runs in a fork, and loads the module again without probes."""
    target = loading.Target(loading.load(order), name)
    hints = {}
    with contextlib.suppress(Exception):
        hints = typing.get_type_hints(target.function)
    listed = [p.replace(annotation=hints.get(p.name, p.annotation)) for p in target.parameters]
    if target.has_self:
        kind = inspect.Parameter.POSITIONAL_ONLY
        listed.insert(0, inspect.Parameter("self", kind, annotation=target.owner))
    watch = isolation.Watch()

    def call(given: inspect.BoundArguments) -> Any:
        with NoTracing():
            isolation.allow(4)
            watch.begin()
        return target.call(given.arguments.get("self"), *target.arranged(given.arguments))

    def ended(space: Any, given: inspect.BoundArguments, *_: Any) -> None:
        with ExceptionFilter():
            space.detach_path()
            real = deep_realize(dict(given.arguments))
            with NoTracing(), contextlib.suppress(NoRecipe):
                send(recipe_of(real))

    options = DEFAULT_OPTIONS.overlay(
        max_iterations=paths, max_uninteresting_iterations=paths // 3, per_path_timeout=3.0
    )
    signature = inspect.Signature(listed)
    with contextlib.suppress(isolation.Refused):
        list(explore_paths(call, signature, options, RootNode(), ended, lambda: None) or ())
