"""Loads a package's public names on first use, so that each command pays only for its own."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def exports(
    package: str, homes: Mapping[str, str], extra: str = "", needs: tuple[str, ...] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`, which import each public name on first use.

    `homes` maps modules below the package to their names, parted by spaces. Each leading dot goes
    up one level. With an `extra`, a missing module raises InvalidRequest with the command that
    installs that extra. The modules in `needs` are checked first.
    """
    home_of = {name: module for module, names in homes.items() for name in names.split()}
    loaded = vars(sys.modules[package])

    def require(name: str, *modules: str) -> None:
        if extra:
            from .plugins import require_extra

            require_extra(extra, name, *modules)

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        require(name, *needs)
        try:
            loaded[name] = getattr(importlib.import_module(f".{home_of[name]}", package), name)
        except ModuleNotFoundError as error:
            require(name, str(error.name))
            raise
        return loaded[name]

    # `help` loads each name that is listed, which would fail without the extra.
    return load, lambda: sorted({*loaded, *(() if extra else home_of)})
