"""Puts our code around a library's function, where no traceback, pickle or signature shows it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

Around = Callable[..., Any]
"""A wrapper. It gets the real function, and then the call's arguments."""

_HERE = __file__.rpartition("/")[0]


class _Function:
    """A wrapped function. Like a built-in one, it does not become a method in a class."""

    def __init__(self, real: Any, around: Around, module: str, name: str) -> None:
        self.__wrapped__, self._around, self._place = real, around, f"{module}:{name}"
        for each in ("__name__", "__qualname__", "__doc__"):
            setattr(self, each, getattr(real, each, None))
        self.__dict__.update(getattr(real, "__dict__", ()))

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        try:
            return self._around(self.__wrapped__, *arguments, **options)
        except BaseException as error:
            _drop_our_frames(error)
            raise

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        return __import__("pkgutil").resolve_name, (self._place,)


def _method(real: Any, around: Around) -> Any:
    @functools.wraps(real)
    def method(*arguments: Any, **options: Any) -> Any:
        try:
            return around(real, *arguments, **options)
        except BaseException as error:
            _drop_our_frames(error)
            raise

    return method


def _drop_our_frames(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_HERE):
        frames = frames.tb_next
    error.__traceback__ = frames


def wrap(owner: Any, name: str, around: Around) -> Any:
    """Replace a function of a module or a method of a class, and return what took its place."""
    real = getattr(owner, name)
    is_method = isinstance(owner, type)
    made = _method(real, around) if is_method else _Function(real, around, owner.__name__, name)
    setattr(owner, name, made)
    return made


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[Any], object]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "path"):  # it is a file's own, which no other module shares

            def exec_module(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                if change := self.waiting.pop(name, None):
                    _apply(change, module)

            loader.exec_module = exec_module
        return spec


_FINDER = _Finder()


def _apply(change: Callable[[Any], object], module: Any) -> None:
    """Patch a module. Skip one that lacks the attribute, such as another version or a namesake."""
    with contextlib.suppress(AttributeError):
        change(module)


def when_imported(name: str, change: Callable[[Any], object]) -> None:
    if name in sys.modules:
        _apply(change, sys.modules[name])
        return
    _FINDER.waiting[name] = change
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
