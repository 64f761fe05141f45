"""The layers that a project declares, in our settings or in import-linter's."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_pool import InvalidRequest


@dataclass(frozen=True)
class Layers:
    """From the top down. Modules that are joined by `|` share a layer and may not meet."""

    levels: Sequence[str]
    container: str = ""
    excused: Sequence[str] = ()

    def place(self, module: str) -> tuple[int, str] | None:
        members = (
            (level, f"{self.container}.{name}".strip("."))
            for level, names in enumerate(self.levels)
            for name in re.findall(r"[\w.]+", names)
        )
        inside = [each for each in members if f"{module}.".startswith(f"{each[1]}.")]
        return max(inside, key=lambda each: len(each[1]), default=None)


def contracts(table: Mapping[str, Any]) -> Iterator[Layers]:
    """Those of import-linter's that are about layers."""

    def listed(owner: Any, key: str) -> list[Any]:
        return (
            value if isinstance(owner, dict) and isinstance(value := owner.get(key), list) else []
        )

    for each in listed(table, "contracts"):
        if listed(each, "layers") and each.get("type") == "layers":
            levels, excused = (
                [*map(str, listed(each, key))] for key in ("layers", "ignore_imports")
            )
            yield from (
                Layers(levels, str(name), excused) for name in listed(each, "containers") or [""]
            )


def check_names(levels: Sequence[str], roots: Sequence[Path]) -> None:
    """A misspelt one would forbid nothing."""
    for name in (name for level in levels for name in re.findall(r"[\w.]+", level)):
        places = (root.joinpath(*name.split(".")) for root in roots)
        if not any(os.path.isdir(each) or os.path.isfile(f"{each}.py") for each in places):
            raise InvalidRequest(f"the layer {name} is no module in {roots[0]}; correct `layers`")
